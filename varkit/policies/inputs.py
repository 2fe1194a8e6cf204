"""From varkit's flat observations to the tensors that a torch policy takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor


@dataclass(frozen=True)
class Form:
    """One way to give a batch of observations. Each call makes new tensors, which the policy may write to."""

    space: spaces.Space | None
    """None leaves them flat. A space undoes `gymnasium.spaces.flatten`, with its dicts, tuples and shapes."""
    real: torch.dtype
    long_arrays: bool = False
    """Whether a Box of integers or a MultiBinary is given as int64, and not as `real`."""
    long_choices: bool = False
    """Likewise for Discrete and MultiDiscrete."""

    def __call__(self, x: Tensor) -> Any:
        return x.to(self.real, copy=True) if self.space is None else self._shaped(self.space, x)

    def _shaped(self, space: spaces.Space, x: Tensor) -> Any:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            columns = x.split([spaces.flatdim(part) for part in _parts(space)], dim=1)
            parts = map(self._shaped, _parts(space), columns)
            return (
                dict(zip(space.keys(), parts, strict=True)) if isinstance(space, spaces.Dict) else (*parts,)
            )
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = [int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.ravel().tolist()
            indices = torch.stack([code.argmax(dim=1) for code in x.split(sizes, dim=1)], dim=1)
            choices = indices.reshape(len(x), *space.shape or ()) + torch.tensor(space.start.tolist())
            return choices if self.long_choices else choices.to(self.real)
        dtype = torch.int64 if self.long_arrays and _kind(space) == "array" else self.real
        return (x if space.shape is None else x.reshape(len(x), *space.shape)).to(dtype, copy=True)


def _parts(space: spaces.Dict | spaces.Tuple) -> list[spaces.Space]:
    return list(space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces)


def _kind(space: spaces.Space) -> str:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "choice"
    return "real" if space.dtype is None or space.dtype.kind == "f" else "array"


def _kinds(space: spaces.Space) -> set[str]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return set().union(*map(_kinds, _parts(space)))
    return {_kind(space)}


def forms(space: spaces.Space | None, real: torch.dtype, only: str | None) -> Iterator[Form]:
    """The forms that differ for this space, the flat one first. `only` is "flat", "shaped" or None."""
    vector = space is None or (_kinds(space) == {"real"} and len(space.shape or ()) == 1)
    if vector or only != "shaped":
        yield Form(None, real)
    if space is not None and not vector and only != "flat":
        types = [(False, True) if kind in _kinds(space) else (False,) for kind in ("array", "choice")]
        yield from (Form(space, real, *longs) for longs in product(*types))
