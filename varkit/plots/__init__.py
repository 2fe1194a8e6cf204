"""Figures of results. Drawing never measures."""

from varkit.plots.catalog import figures, plot
from varkit.plots.curves import draw_band
from varkit.plots.intervals import draw_intervals
from varkit.plots.style import COLORS, legend, panels, save_figure, styled

__all__ = [
    "COLORS",
    "draw_band",
    "draw_intervals",
    "figures",
    "legend",
    "panels",
    "plot",
    "save_figure",
    "styled",
]
