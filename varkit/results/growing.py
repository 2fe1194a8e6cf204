"""A series that gains results. Joining all of them again after each would take quadratic time."""

from collections.abc import Callable, Mapping

import xarray as xr

Join = Callable[[Mapping[int, xr.Dataset]], xr.Dataset]


def grown(earlier: xr.Dataset | None, results: Mapping[int, xr.Dataset], join: Join, dim: str) -> xr.Dataset:
    """`join(results)`, where `earlier` is what it gave, along `dim`, for the first few of them."""
    if earlier is None:
        return join(results)
    # The last of those is joined again, with the attributes of all: `join` refuses what does not line up.
    (key, last), *new = list(results.items())[earlier.sizes[dim] - 1 :]
    if not new:
        return earlier
    later = join({key: last.assign_attrs(earlier.attrs), **dict(new)}).isel({dim: slice(1, None)})
    whole = xr.concat(
        [earlier, later], dim, coords="minimal", compat="override", join="outer", data_vars="all"
    )
    whole.attrs = later.attrs
    return whole
