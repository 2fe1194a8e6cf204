"""From varkit's flat observations to the tensors that a torch policy takes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from varkit.core.errors import UsageError
from varkit.policies.returned import close

TYPES: dict[str, tuple[torch.dtype | None, ...]] = {
    "flags": (torch.bool, torch.int64, None),
    "switches": (torch.int64, None, torch.bool),
    "integers": (torch.int64, None),
    "choices": (torch.int64, None),
}
"""For each kind of part, the types to try, its own first. None is the floating type."""
Keys = tuple[Any, ...]
"""The way to a part of an observation."""


@dataclass(frozen=True)
class Form:
    """One way to give a batch of observations. Each call makes new tensors, which the policy may write to."""

    space: spaces.Space | None
    """None leaves them flat. A space undoes `gymnasium.spaces.flatten`, with its dicts, tuples and shapes."""
    real: torch.dtype
    types: Mapping[Keys, torch.dtype] = field(default_factory=dict)
    """Of the parts that are not given as `real`."""
    orders: Mapping[Keys, Keys] = field(default_factory=dict)
    """The keys of the dicts that are not given in the space's order."""

    def __call__(self, x: Tensor) -> Any:
        return x.to(self.real, copy=True) if self.space is None else self._shaped(self.space, x, ())

    def _shaped(self, space: spaces.Space, x: Tensor, at: Keys) -> Any:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            parts = _parts(space)
            columns = x.split([spaces.flatdim(part) for part in parts.values()], dim=1)
            made = {k: self._shaped(parts[k], y, (*at, k)) for k, y in zip(parts, columns, strict=True)}
            if isinstance(space, spaces.Tuple):
                return (*made.values(),)
            return {key: made[key] for key in self.orders.get(at, made)}
        dtype = self.types.get(at, self.real)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = [int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.ravel().tolist()
            indices = torch.stack([code.argmax(dim=1) for code in x.split(sizes, dim=1)], dim=1)
            return (indices.reshape(len(x), *space.shape or ()) + torch.tensor(space.start.tolist())).to(
                dtype
            )
        return (x if space.shape is None else x.reshape(len(x), *space.shape)).to(dtype, copy=True)


def _parts(space: spaces.Dict | spaces.Tuple) -> dict[Any, spaces.Space]:
    return dict(space.spaces if isinstance(space, spaces.Dict) else enumerate(space.spaces))


def _walk(space: spaces.Space, seen: Any, at: Keys = ()) -> Iterator[tuple[Keys, spaces.Space, Any]]:
    """Each space within, with its part of an observation, if one was seen."""
    yield at, space, seen
    for key, part in _parts(space).items() if isinstance(space, spaces.Dict | spaces.Tuple) else ():
        yield from _walk(part, None if seen is None else seen[key], (*at, key))


def _kind(space: spaces.Space, seen: Any) -> str | None:
    """A key of `TYPES`. Integers from 0 to 1 are flags if the environment gives them as such."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return "choices"
    if space.dtype is None or space.dtype.kind == "f":
        return None
    if space.dtype.kind == "b" or np.asarray(seen).dtype.kind == "b":
        return "flags"
    binary = not isinstance(space, spaces.Box) or ((space.low == 0) & (space.high == 1)).all()
    return "switches" if binary else "integers"


def _orders(space: spaces.Space, seen: Any) -> dict[Keys, Keys]:
    orders: dict[Keys, Keys] = {}
    for at, part, value in _walk(space, seen):
        if isinstance(part, spaces.Dict) and value is not None:
            keys = tuple(key for key in value if key in part.spaces)
            orders |= {at: keys} if keys != tuple(part.spaces) else {}
    return orders


def forms(
    space: spaces.Space | None, real: torch.dtype, only: str | None, seen: Sequence[Any] = ()
) -> Iterator[Form]:
    """The forms that differ: the flat one, and then the shaped ones, from the space's own types on.

    `only` is "flat", "shaped" or None. `seen` holds observations as the environment gave them.
    """
    if space is None or only == "flat":
        yield Form(None, real)
        return
    kinds = {at: kind for at, part, x in _walk(space, next(iter(seen), None)) if (kind := _kind(part, x))}
    vector = len(space.shape or ()) == 1 and kinds.get(()) != "choices"
    if (vector and not kinds) or (not vector and only != "shaped"):
        yield Form(None, real)
    if vector and not kinds:
        return
    orders: list[dict[Keys, Keys]] = [{}]
    for observation in seen:
        if (order := _orders(space, observation)) not in orders:
            orders.append(order)
    present = [kind for kind in TYPES if kind in kinds.values()]
    for order, types in product(orders, product(*(TYPES[kind] for kind in present))):
        chosen = {at: types[present.index(kind)] for at, kind in kinds.items()}
        yield Form(space, real, {at: dtype for at, dtype in chosen.items() if dtype}, order)


def require_one_reading(runs: Sequence[tuple[Form, Tensor]], who: str) -> None:
    """Of the forms that run, each with its results and in the order of `forms`, the first must be right."""
    form, result = runs[0]
    best: dict[str, tuple[Form, Tensor]] = {}
    for run in runs:
        best.setdefault(repr((run[0].space is None, run[0].orders)), run)
    for other, results in best.values():
        if close(results, result):
            continue
        if form.space is None or other.space is None:
            raise UsageError(
                f"{who} runs on flattened observations and on the environment's own, with different results. "
                "Say which it takes with `varkit.TorchPolicy(policy, observations='flat')` or 'shaped'"
            )
        keys = next(iter(other.orders.values()))
        raise UsageError(
            f"{who} depends on the order of its observation's keys. The environment gives {list(keys)}, but "
            "its space, which vector environments follow, or another of its steps has another order. Take "
            f"the parts by name, as in `torch.cat([obs[key] for key in {list(keys)}], -1)`, in the order "
            "that it was trained on"
        )
    for other, results in runs:
        # `~mask` runs on integers too, though nobody means that. Sums run on floats, and mean the integers.
        at = [
            k for k, dtype in other.types.items() if (form.types.get(k), dtype) == (torch.int64, torch.bool)
        ]
        if at and not close(results, result) and all(at[0] in each.types for each, _ in runs):
            raise UsageError(
                f"{who} gives other results on {'.'.join(map(str, at[0])) or 'its observations'} as bool "
                "than as the environment's integers, as `~mask` does. Convert within it, as `~mask.bool()`"
            )
