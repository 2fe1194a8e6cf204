"""How well a study's runs learned: over all iterations, as the K-fold paper measures it, and at the end."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from varkit.stats.estimate import Estimate
from varkit.stats.seeds import bootstrap, interquartile_mean
from varkit.summaries.grid import at_first, differ, is_later

MEAN = partial(np.mean, axis=-1)
FINAL = 0.1
"""The fraction of the steps over which a final return is taken."""


def return_variables(study: xr.Dataset, complete: xr.DataArray, by: str | None) -> dict[str, xr.DataArray]:
    returns = study["episode_return"].mean("iteration") if "episode_return" in study else complete * np.nan
    scores = returns.where(complete)
    seeds, squares = scores.count("seed"), ((scores - scores.mean("seed")) ** 2).sum("seed")
    variables = {
        "seeds": seeds.assign_attrs(long_name="complete runs", units="1"),
        **_measure("mean", scores, "mean return over iterations", by),
        "std": ((squares / (seeds - 1).where(seeds > 1)) ** 0.5).assign_attrs(
            long_name="standard deviation over seeds", units="reward"
        ),
        "iqm": _over_seeds(scores, "interquartile mean over seeds", interquartile_mean),
    }
    if "folds" in scores.dims and 1 in scores["folds"]:
        variables["difference"] = _over_seeds(_paired(scores, "folds"), "mean return less that of K = 1")
    if not {"episode_return", "steps", "sampled_steps"} <= set(study):
        return variables
    steps = study["steps"].where(complete).max("iteration")
    variables["steps"] = steps.mean("seed").assign_attrs(long_name="mean steps of a run", units="steps")
    variables |= _measure("final", _return_before(study, steps), "return in the last tenth of the steps", by)
    if by:
        common = steps.min([by, "seed"]).broadcast_like(steps).where(complete)
        text = "return in the last tenth of the steps that all compared runs took"
        variables |= _measure("matched", _return_before(study, common), text, by)
        variables["matched_steps"] = common.max("seed").assign_attrs(
            long_name="steps that all compared runs took", units="steps"
        )
    return variables


def ending(summary: xr.Dataset) -> tuple[str, xr.DataArray]:
    """The final return on which the cells can be compared, and its steps."""
    if "matched" in summary:
        excess = summary["steps"] / summary["matched_steps"]
        if differ(excess):
            return "matched", summary["matched_steps"]
    return "final", summary["steps"]


def _return_before(study: xr.Dataset, end: xr.DataArray) -> xr.DataArray:
    """Each batch counts by how many of its steps lie in the last tenth before `end`."""
    stop = study["steps"]
    start = stop - study["sampled_steps"]
    inside = (stop.clip(max=end) - start.clip(min=(1 - FINAL) * end)).clip(0)
    return (study["episode_return"] * inside).sum("iteration") / inside.sum("iteration").where(end.notnull())


def _measure(name: str, scores: xr.DataArray, text: str, by: str | None) -> dict[str, xr.DataArray]:
    variables = {name: _over_seeds(scores, text)}
    if by:
        text = f"{text}, less that at the first {by}"
        variables[f"{name}_less_first"] = _over_seeds(_paired(scores, by), text)
    return variables


def _paired(scores: xr.DataArray, key: str) -> xr.DataArray:
    return (scores - at_first(scores, key)).where(is_later(scores, key))


def _over_seeds(scores: xr.DataArray, text: str, statistic: Callable[..., Any] = MEAN) -> xr.DataArray:
    scores = scores.transpose(..., "seed")
    stats = Estimate.of(np.apply_along_axis(bootstrap, -1, scores.values, statistic))
    return stats.variable(text, "reward", *map(str, scores.dims[:-1]))
