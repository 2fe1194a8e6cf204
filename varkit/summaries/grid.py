"""A study's keys, and the one along which its cells are compared."""

from typing import Any

import xarray as xr

from varkit.config.env_kwargs import KEY
from varkit.config.validation import label, nearest
from varkit.core.errors import UsageError

COMPARED = "compared"
"""The attribute of a summary that names the compared key."""


def varied_keys(cells: xr.DataArray) -> list[str]:
    return [str(dim) for dim, size in cells.sizes.items() if dim != "seed" and size > 1]


def compared_key(varied: list[str], by: str | None) -> str | None:
    """`by`; or K; or the last key, and one that changes the task only if there is no other.

    >>> compared_key(["baseline", "env"], None), compared_key(["folds", "algo"], None)
    ('baseline', 'folds')
    """
    if by is not None and by not in varied:
        mend = nearest(by, varied) if varied else "nothing varies in it but the seed"
        raise UsageError(f"`by=` must be a key with several values in the study, which {by!r} is not; {mend}")
    ranked = sorted(varied, key=lambda key: (key == "folds", key.partition(".")[0] not in ("env", KEY)))
    return by or (ranked[-1] if ranked else None)


def first_value(values: xr.DataArray | xr.Dataset, key: str) -> Any:
    """What the key's other values are compared with."""
    labels = values[key].values.tolist()
    return 1 if key == "folds" and 1 in labels else labels[0]


def at_first(values: xr.DataArray, key: str) -> xr.DataArray:
    return values.sel({key: first_value(values, key)}, drop=True)


def is_later(values: xr.DataArray, key: str) -> xr.DataArray:
    return values[key] != first_value(values, key)


def own_dim(values: xr.DataArray, name: str) -> str:
    """A probe's dimension, which a grid key of the same name has renamed."""
    return f"probe_{name}" if f"probe_{name}" in values.dims else name


def caption(key: str, value: Any) -> str:
    if key in ("env", "algo", "cell", "estimator"):
        return str(value).removeprefix("varkit/")
    return f"{'K' if key == 'folds' else key} = {label(value)}"


def first_caption(summary: xr.Dataset, key: str) -> str:
    return f"{'K' if key == 'folds' else key} = {label(first_value(summary, key))}"


def differ(sizes: xr.DataArray) -> bool:
    """Whether counts of steps are further apart than whole episodes make them by chance."""
    return bool(sizes.count() and sizes.max() > 1.1 * sizes.min())
