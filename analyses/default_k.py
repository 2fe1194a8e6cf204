"""Whether folds lower the variance or change the return, under the TD critic."""

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

import varkit
from analyses.common import Context, task
from varkit.drawing.intervals import draw_intervals
from varkit.drawing.style import legend, panels
from varkit.stats.estimate import Estimate
from varkit.stats.seeds import geometric_mean

ROWS = ["TD critic", "K=4", "pooled", "φ(s, a)", "IPG"]
"""The estimators of whole_runs.toml."""
FITS = {"K=1": "folds=1", "K=2": "folds=2", "K=4": "folds=4", "pooled": "pooled"}
SETTINGS = {
    ("TD critic", "GAE"): "gae,{}",
    ("TD critic", "return"): "{}",
    ("linear", "GAE"): "linear,gae,{}",
    ("linear", "return"): "linear,{}",
}
STAGES, REPLICATES = {"early": 25, "late": 100}, 30
QUICK = {"baseline_updates": 2, "horizon": 3, "env": "HalfCheetah-v5", "grid": {"seed": [0, 1]}}


def study_of(context: Context) -> xr.Dataset:
    return context.sweep("whole_runs", QUICK).assign_coords(estimator=ROWS)


def _fit_names(pattern: str) -> list[str]:
    """A comparison's own rows are the run's baseline under the return."""
    return [name if pattern == "{}" and name != "pooled" else pattern.format(x) for name, x in FITS.items()]


def _compared(context: Context, run: xr.Dataset, iteration: int) -> xr.Dataset:
    names = [x for pattern in SETTINGS.values() for x in _fit_names(pattern)]
    return context.once(
        f"default_k/{task(run['env'].item())}-{run['seed'].item()}-{iteration}",
        varkit.compare,
        context.checkpoint("whole_runs", run, iteration),
        estimators=[x for x in names if not x.startswith("K=")],
        same_batch=False,
        episodes=4,
        replicates=REPLICATES,
        fit_steps=100 if context.quick else 50_000,
        gae_lambdas=(),
        fold_cosine=False,
        seed=run["seed"].item(),
    )


def _by_k(tables: list[xr.Dataset]) -> xr.DataArray:
    def ratios(table: xr.Dataset) -> xr.DataArray:
        names = map(_fit_names, SETTINGS.values())
        parts = [table["variance_ratio"].sel(estimator=x, versus=x[0]) for x in names]
        return xr.DataArray(np.array(parts), dims=("setting", "fit", "stat"))

    each = Estimate.of(xr.concat(map(ratios, tables), "seed").transpose(..., "seed", "stat"))
    mean = geometric_mean(each, np.ones(each.value.shape, bool), squares=True)
    return mean.variable("variance over that of K=1", "1", "setting", "fit")


def measure(context: Context) -> xr.Dataset:
    study, stages, tasks = study_of(context), {"late": 2} if context.quick else STAGES, []
    for env in study["env"].values:
        runs = [study.sel(env=env, seed=seed).isel(estimator=0) for seed in study["seed"].values]
        each = [_by_k([_compared(context, x, iteration) for x in runs]) for iteration in stages.values()]
        tasks.append(xr.concat(each, "stage"))
    summary = varkit.summarize(study, by="estimator")
    others = (study["sample_seconds"] + study["update_seconds"]).sum("iteration")
    cost = (study["fit_seconds"].sum("iteration") / others).median("seed")
    variables = {
        "by_k": xr.concat(tasks, "env"),
        "final": summary["matched"],
        "gain": summary["matched_less_first"],
        "cost": cost.assign_attrs(long_name="time to fit and weigh, over the time to sample and update"),
    }
    coords = {"stage": list(stages), "setting": [", ".join(x) for x in SETTINGS], "fit": list(FITS)}
    result = xr.Dataset(variables, coords, study.attrs)
    return result.assign_coords(env=list(map(task, study["env"].values)))


def draw(result: xr.Dataset) -> dict[str, Figure]:
    figure, axes = panels(result.sizes["env"], len(SETTINGS), height=2.0, sharex=True)
    names = list(FITS)[1:]
    for row, env in zip(axes, result["env"].values, strict=True):
        for ax, setting in zip(row, result["setting"].values, strict=True):
            ratios = result["by_k"].sel(env=env, setting=setting, fit=names)
            draw_intervals(ax, names, {x: ratios.sel(stage=x) for x in ratios["stage"].values}, line=1)
            ax.set(title=setting if env == result["env"][0] else "")
        row[0].set(ylabel=f"{env}\nvariance / that of K=1")
    legend(figure)
    return {"": figure}
