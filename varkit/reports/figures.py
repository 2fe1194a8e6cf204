"""The figures that only a report has."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from varkit.drawing.intervals import draw_intervals
from varkit.drawing.style import legend, panels
from varkit.stats.estimate import Estimate


def variance_left(removed: Mapping[str, Any]) -> Figure:
    """`removed` is the fraction of the variance that each baseline removes."""
    figure, ((ax,),) = panels(height=2.4)
    x = Estimate.of([np.zeros(4), *removed.values()])
    left = Estimate(1 - x.value, x.se, 1 - x.high, 1 - x.low)
    draw_intervals(ax, ["no baseline", *removed], {"": left})
    ax.set(ylabel="fraction of the variance left")
    legend(figure)
    return figure
