"""How SB3 lays an observation out as its networks' inputs, from a live space or the `Inert` of one."""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from varkit.agents import files
from varkit.agents.pickles import Inert, fields_of, to_array, to_dict


class Part(NamedTuple):
    """The whole observation, or one entry of a Dict."""

    key: str | None
    shape: tuple[int, ...]
    """That of its one-hot codes, for a discrete space."""
    rows: np.ndarray
    """SB3's place in the part for each of varkit's inputs."""
    pixels: bool = False
    """Whether SB3 takes it for an image."""

    @property
    def size(self) -> int:
        return len(self.rows)


def parts_of(space: Any) -> tuple[Part, ...]:
    """In the order of the space's keys, which is that of both SB3's inputs and `gymnasium.spaces.flatten`."""
    fields = fields_of(space)
    entries = to_dict(fields["spaces"]) if "spaces" in fields else {None: space}
    return tuple(_part(key, fields_of(entry)) for key, entry in entries.items())


def spans_of(parts: tuple[Part, ...]) -> dict[str | None, np.ndarray]:
    """The columns of each part."""
    ends = np.cumsum([part.size for part in parts])
    return {part.key: np.arange(end - part.size, end) for part, end in zip(parts, ends, strict=True)}


def shape_of(fields: dict[str, Any]) -> tuple[int, ...]:
    return tuple(int(to_array(side)) for side in fields["_shape" if "_shape" in fields else "shape"])


def _part(key: str | None, fields: dict[str, Any]) -> Part:
    shape = shape_of(fields)
    if "nvec" in fields or ("n" in fields and not shape):
        rows = _one_hot_rows(fields.get("nvec", fields.get("n")), fields.get("start", 0))
        return Part(key, rows.shape, rows)
    files.require_small(8 * prod(shape))
    dtype = fields["dtype"]
    grid = len(shape) == 3 and (dtype.args[0] if isinstance(dtype, Inert) else dtype.str[1:]) == "u1"
    pixels = grid and (to_array(fields["low"]) == 0).all() and (to_array(fields["high"]) == 255).all()
    return Part(key, shape, np.arange(prod(shape)), bool(pixels))


def _one_hot_rows(sizes: Any, starts: Any) -> np.ndarray:
    """SB3 one-hot codes a discrete value itself, and varkit the value less the space's start.

    A value that SB3 cannot code gets a row that no other value uses.

    >>> _one_hot_rows(np.array([2, 3]), np.array([0, 1]))
    array([0, 1, 3, 4, 2])
    """
    sizes, starts = np.broadcast_arrays(*(to_array(x).astype(int).ravel() for x in (sizes, starts)))
    files.require_small(8 * int(sizes.sum()))
    blocks = np.split(np.arange(sizes.sum()), np.cumsum(sizes)[:-1])
    return np.concatenate([np.roll(block, -start) for block, start in zip(blocks, starts, strict=True)])


def as_vector(observations: Any) -> np.ndarray:
    """A batch of observations, Dict or not, in a form that does not depend on the order of keys."""
    entries = to_dict(observations) or {"": observations}
    return np.concatenate([to_array(entries[key]).ravel() for key in sorted(entries)])
