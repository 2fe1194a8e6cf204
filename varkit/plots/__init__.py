"""Figures of results. Drawing never measures."""

from varkit.plots.catalog import figures, plot
from varkit.plots.style import panels, save_figure, styled

__all__ = ["figures", "panels", "plot", "save_figure", "styled"]
