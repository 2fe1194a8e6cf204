"""Figures of results. Drawing never measures."""

from varkit.plots.catalog import figures, plot
from varkit.plots.intervals import draw_intervals
from varkit.plots.style import COLORS, DASHES, legend, panels, save_figure, styled

__all__ = [
    "COLORS",
    "DASHES",
    "draw_intervals",
    "figures",
    "legend",
    "panels",
    "plot",
    "save_figure",
    "styled",
]
