"""Figures of training: one run, and the runs of a study."""

from collections.abc import Iterator
from itertools import product
from math import ceil

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy.special import stdtrit

from varkit.config.settings import kl_limit
from varkit.core.errors import UsageError
from varkit.drawing.style import COLORS, DASHES, UNCLIPPED, legend, panels, wrapped
from varkit.results import store
from varkit.summaries.grid import caption, compared_key, differ, varied_keys

LABELS = {"episode_return": "mean return (reward)", "kl": "realised KL (nat)"}
MAX_FACETS = 48


def learning_curve(run: xr.Dataset) -> Figure:
    figure, ((ax,),) = panels()
    x, mean = run["steps"] / 1e6, run["episode_return"]
    reach = stdtrit(run["episodes"].values - 1, 0.975) * run["episode_return_se"]
    ax.plot(x, mean, color=COLORS[0], marker="." if len(x) < 20 else "")
    ax.fill_between(
        x, mean - reach, mean + reach, color=COLORS[0], alpha=0.2, linewidth=0, label="95% interval"
    )
    ax.locator_params("x", nbins=5)
    ax.set(
        xlabel="training (million steps)",
        ylabel=LABELS["episode_return"],
        title=store.settings_of(run)["env"],
    )
    legend(figure)
    return figure


def kl(run: xr.Dataset) -> Figure:
    figure, ((ax,),) = panels()
    x, refused = run["iteration"], run["line_search"] > 0
    ax.plot(x, run["kl"], ".", color=COLORS[0], label="realised")
    if refused.any():
        ax.plot(x[refused], run["kl"][refused], "x", color=COLORS[3], label="a step was refused", **UNCLIPPED)
    if (settings := store.settings_of(run))["algo"] in ("trpo", "tnpg"):
        limit = kl_limit(settings["max_kl"], settings.get("final_kl"), settings["iterations"], x - 1)
        ax.plot(x, limit, color="0.3", linestyle="--", linewidth=0.8, label="limit")
    ax.set(xlabel="iteration", ylabel=LABELS["kl"], ylim=(0, None))
    ax.locator_params("x", integer=True)
    legend(figure)
    return figure


def study_curves(study: xr.Dataset, name: str = "episode_return", by: str | None = None) -> Figure:
    """A line for each value of the compared key, and a panel for each choice of the others.

    Where the cells' batches differ, their iterations cannot be compared, and the lines run along steps.
    """
    varied = varied_keys(study["status"])
    hue, runs = compared_key(varied, by), study[name]
    within = [dim for dim in runs.dims if dim not in varied]
    along_steps = {"steps", "sampled_steps"} <= set(study) and differ(study["sampled_steps"].mean(within))
    if along_steps:
        runs = runs.assign_coords(steps=study["steps"].mean([x for x in within if x != "iteration"]))
    facets = list(_facets(runs, [key for key in varied if key != hue]))
    if len(facets) > MAX_FACETS:
        raise UsageError(f"the study has {len(facets)} panels, above {MAX_FACETS}: plot a .sel() of it")
    columns = min(len(facets), 2 if len(facets) == 4 else 3)
    letters = 28 if columns == 3 else 46
    height = 2.2 + 0.15 * (max(len(title) for title, _ in facets) // letters)
    figure, axes = panels(ceil(len(facets) / columns), columns, height)
    for ax, (title, values) in zip(axes.flat, facets, strict=False):
        for index, (text, line) in enumerate(_facets(values, [hue] if hue else [], keep_empty=True)):
            line = line.assign_coords(iteration=line["steps"].values) if along_steps else line
            draw_band(ax, line, wrapped(text, 50) or "mean", index)
        title = title if len(title) <= letters else title.replace(", ", "\n")
        ax.set(title=wrapped(title, letters), xlabel="iteration")
        if along_steps:
            ax.set(xlabel="training steps")
            ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    for ax in axes[:, 0]:
        ax.set(ylabel=LABELS[name])
    for ax in axes.flat[len(facets) :]:
        ax.remove()
    if study.sizes.get("seed", 1) > 1:
        axes[0, 0].fill_between([], [], color="0.8", label="95% interval over seeds")
    legend(figure)
    return figure


def _facets(
    values: xr.DataArray, keys: list[str], keep_empty: bool = False
) -> Iterator[tuple[str, xr.DataArray]]:
    for choice in product(*(values[key].values.tolist() for key in keys)):
        part = values.sel(dict(zip(keys, choice, strict=True)))
        if keep_empty or part.notnull().any():
            yield ", ".join(map(caption, keys, choice)), part


def draw_band(ax: Axes, runs: xr.DataArray, name: str, index: int) -> None:
    """The mean over seeds, as far as every begun run has come: later, a few seeds would stand for all."""
    values = runs.transpose(..., "iteration").values.reshape(-1, runs.sizes["iteration"])
    if not len(values := values[np.isfinite(values).any(axis=1)]):
        return
    x, mean, color = runs["iteration"], values.mean(axis=0), COLORS[index % len(COLORS)]
    ax.plot(x, mean, color=color, linestyle=DASHES[index % len(DASHES)], linewidth=1, label=name)
    if (n := len(values)) > 1:
        reach = stdtrit(n - 1, 0.975) * values.std(axis=0, ddof=1) / np.sqrt(n)
        ax.fill_between(x, mean - reach, mean + reach, color=color, alpha=0.15, linewidth=0)
