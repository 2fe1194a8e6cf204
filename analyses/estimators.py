"""Each estimator's variance and step gain, and what paired forks gain with it."""

import xarray as xr
from matplotlib.figure import Figure

from analyses.common import QUICK, WHOLE_EPISODES, Context
from analyses.forks import STANDARD, Start, fork_progress, progress_ratio, step_gain_ratio, step_gains
from varkit.drawing.intervals import by, draw_intervals
from varkit.drawing.style import WIDTH, legend, panels
from varkit.results.store import attributes

ROWS = {
    STANDARD: ("TD critic", 8),
    "gae_lambda=0.6": ("λ = 0.6", 8),
    "linear,gae_lambda=0.92": ("linear", 8),
    "folds=4": ("K=4", 8),
    "pooled": ("pooled", 8),
    "capg": ("CAPG", 8),
    "td-action": ("φ(s, a)", 8),
    "trajectory": ("trajectory-wise", 8),
    "td-action,ipg=true,scale=0.5,standardize=false": ("IPG, scale 0.5", 8),
    "td-action,ipg=true": ("IPG, standardised", 8),
    "rloo": ("RLOO", 4),
    "grpo": ("GRPO", 4),
}
"""Each estimator's label, and its seeds at each checkpoint."""
TRAINING = WHOLE_EPISODES | {
    "env": "HalfCheetah-v5",
    "estimator": "td,td-action",
    "max_kl": 0.08,
    "iterations": 50,
    "checkpoint_every": 5,
}
"""The run fits phi, so that the forks that use it need not start without one."""
ITERATIONS, UPDATES, BUDGET = (15, 50), 8, 600_000
OFF_THE_SCALE = ["IPG, standardised", "RLOO", "GRPO"]
"""Their variances are not drawn: RLOO's is thousands of times the rest, and the others have other units."""


def measure(context: Context) -> xr.Dataset:
    seeds = {name: count for name, (_, count) in ROWS.items()}
    training, iterations, updates, budget = TRAINING, ITERATIONS, UPDATES, BUDGET
    if context.quick:
        seeds = {STANDARD: 4, "td-action": 4}
        training, iterations, updates, budget = TRAINING | QUICK, (2,), 1, 10_000
    starts = [Start("HalfCheetah", x, training, "action_baseline=none") for x in iterations]
    work, results = context.work / "estimators", context.results
    progress = fork_progress(results / "estimators_forks.csv", work, starts, seeds, updates)
    measured = step_gains(results / "estimators_gains.csv", work, starts, list(seeds), budget)
    result = measured.assign(
        progress=progress,
        progress_ratio=progress_ratio(progress),
        progress_ratio_to_phi=progress_ratio(progress, "td-action"),
        summed_step_gain_ratio=step_gain_ratio(measured),
    )
    labels = {"estimator": [ROWS[x][0] for x in seeds], "checkpoint": [f"iteration {x}" for x in iterations]}
    return result.assign_coords(labels).assign_attrs(attributes("study", training, 0))


def draw(result: xr.Dataset) -> dict[str, Figure]:
    figure, ((variance,), (gain,)) = panels(2, 1, height=2.3, sharex=True)
    figure.set_figwidth(WIDTH)
    result = result.isel(estimator=slice(1, None))
    names = result["estimator"].values.tolist()
    ratios = result["change_variance_ratio"].where(~result["estimator"].isin(OFF_THE_SCALE))
    draw_intervals(variance, names, by(ratios, "checkpoint"), line=1)
    series = {"step gain": result["summed_step_gain_ratio"], "forks": result["progress_ratio"]}
    draw_intervals(gain, names, series, log=False, first=2, may_be_zero=True, line=1)
    variance.set(ylabel="variance / the TD critic's")
    gain.set(ylabel="gain / the TD critic's")
    legend(figure)
    return {"": figure}
