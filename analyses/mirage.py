"""The terms over training, beside those of Tucker et al. and in their units: per policy parameter."""

from itertools import pairwise

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from analyses.common import HERE, Context
from varkit.plots import COLORS, draw_intervals, legend, panels

SIZES = {"HalfCheetah": (17, 6), "Humanoid": (348, 17)}
"""Each task's observations and actions."""
SERIES = {
    "trajectory": ("none", "trajectory", "trajectory"),
    "action, no baseline": ("none", "action", "action_none"),
    "action, learned b(s)": ("state", "action", "action_learned_state"),
    "action, learned φ(s, a)": ("action", "action", None),
    "action, ideal V(s)": ("ideal-state", "action", None),
    "state": ("none", "state", None),
}
"""Each line's baseline and term, and its column in the published figures."""


def _parameters(cell: str) -> int:
    observations, actions = SIZES[cell.partition(",")[0]]
    return sum((m + 1) * n for m, n in pairwise([observations, 64, 64, actions])) + actions


def measure(context: Context) -> xr.Dataset:
    quick = {"probe_every": 0, "probes": ["decompose"], "probe_budget": 2500, "horizon": 3}
    runs = context.records("mirage", ["variance", "removed", "probe_episode_return", "train_steps"], quick)
    parameters = xr.DataArray(list(map(_parameters, runs["cell"].values)), dims="cell")
    return runs[["probe_episode_return", "train_steps"]].assign(variance=runs["variance"] / parameters)


def _figure(result: xr.Dataset, signal: str) -> Figure:
    published = pd.read_csv(HERE / "mirage_published.csv", comment="#")
    cells = [cell for cell in result["cell"].values if result["variance"].sel(cell=cell).notnull().any()]
    figure, axes = panels((len(cells) + 1) // 2, 2, height=2.7)
    for ax, cell in zip(axes.flat, cells, strict=False):
        run = result.sel(cell=cell, signal=signal).dropna("probe_iteration", subset=["train_steps"])
        series = {name: run["variance"].sel(baseline=b, term=term) for name, (b, term, _) in SERIES.items()}
        draw_intervals(ax, run["train_steps"].values / 1e6, series, joined=True)
        if signal == "return" and len(theirs := published[published["cell"] == cell]):
            quoted = theirs[[column for _, _, column in SERIES.values() if column]].to_numpy()
            for values, color in zip(quoted.T, COLORS, strict=False):
                ax.plot(theirs["train_steps"] / 1e6, values, color=color, linewidth=5, alpha=0.25)
            ax.plot([], [], color="0.4", linewidth=5, alpha=0.25, label="Tucker et al.")
            ax.set_ylim(min(*ax.get_ylim(), quoted.min() / 2), max(*ax.get_ylim(), 2 * quoted.max()))
        ax.set(title=f"{cell} value function", xlabel="training (million steps)")
    for ax in axes[:, 0]:
        ax.set(ylabel="variance per parameter (reward²)")
    legend(figure)
    return figure


def draw(result: xr.Dataset) -> dict[str, Figure]:
    return {f"_{signal}": _figure(result, signal) for signal in ("return", "gae")}
