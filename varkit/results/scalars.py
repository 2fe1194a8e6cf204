"""A result as a flat dict, for a logger."""

from collections.abc import Collection

import numpy as np
import xarray as xr

from varkit.stats.estimate import Estimate


def scalars(result: xr.Dataset, without: Collection[str] = ()) -> dict[str, float]:
    """Each estimate and its limits, but for the variables that have one of the dimensions `without`.

    >>> x = Estimate([2.0], 0.5, 1.0, 3.0).variable("slope", "1", "row").assign_coords(row=["K=4"])
    >>> scalars(xr.Dataset({"slope": x}))
    {'slope/K=4': 2.0, 'slope_low/K=4': 1.0, 'slope_high/K=4': 3.0}
    """
    found = {}
    for name, stats in result.data_vars.items():
        if "stat" not in stats.dims or any(dim in without for dim in stats.dims):
            continue
        x, labels = Estimate.of(stats), [stats[dim].values for dim in stats.dims if dim != "stat"]
        for index in np.ndindex(x.value.shape):
            place = "".join(f"/{each[i]}" for each, i in zip(labels, index, strict=True))
            for ending, values in (("", x.value), ("_low", x.low), ("_high", x.high)):
                found[f"{name}{ending}{place}"] = float(values[index])
    return found
