"""How often each measure at a frozen policy orders two estimators as their forks do.

It reads analyses/results/instrument*.csv, and measures only what those lack.
"""

from argparse import Namespace
from collections.abc import Iterator
from itertools import combinations

import pandas as pd
import xarray as xr
from scipy import stats

from analyses.common import HERE, WHOLE_EPISODES
from analyses.forks import Start, fork_progress, step_gains
from varkit.results.formatting import number
from varkit.results.tables import Table

TASKS = {"HalfCheetah-v5": (10, 50), "Hopper-v5": (5, 40), "Pendulum-v1": (10, 35), "CartPole-v1": (2, 10)}
"""An early and a late iteration. At both, the runs still learn."""
TUNING = ("HalfCheetah-v5-trpo", "Hopper-v5-ppo", "Pendulum-v1-trpo", "CartPole-v1-ppo")
"""The runs on which details of the step gain may be chosen. The other four are held out."""
ESTIMATORS = {
    "standard": "standard",
    "gae_lambda=0": "λ=0",
    "gae_lambda=1": "λ=1",
    "linear,gae_lambda=0.92": "linear",
    "none,gae_lambda=0.92": "no critic",
    "time,gae_lambda=1": "time",
}
MEASURES = {
    "Variance": ("change_variance_ratio", -1),
    "Squared error": ("change_mse", -1),
    "Cosine": ("change_cosine", 1),
    "Step gain": ("step_gain", 1),
    "Undiscounted step gain": ("undiscounted_step_gain", 1),
}
"""Each with its variable, and with 1 if more is better."""
SEEDS, UPDATES, BUDGET = 8, 8, 600_000


def starts() -> Iterator[Start]:
    for env, iterations in TASKS.items():
        for algo in ("trpo", "ppo"):
            training = {"env": env, "algo": algo, "iterations": iterations[-1], "checkpoint_every": 1}
            training |= {"batch_steps": 2000, "baseline_updates": 100}
            if algo == "trpo":
                training["max_kl"] = 0.005 if env == "CartPole-v1" else 0.03
            for iteration in iterations:
                yield Start(f"{env}-{algo}", iteration, WHOLE_EPISODES | training)


def resolved_pairs(start: Start, progress: xr.DataArray, measured: xr.Dataset) -> Iterator[dict[str, object]]:
    """The pairs whose forks differ by a paired t-test at 5%, and whether each measure's estimate agrees."""
    for pair in combinations(ESTIMATORS, 2):
        test = stats.ttest_rel(*progress.sel(estimator=list(pair)).transpose("estimator", "seed").values)
        if test.pvalue < 0.05:
            better, worse = pair if test.statistic > 0 else reversed(pair)
            lead = (measured.sel(estimator=better) - measured.sel(estimator=worse)).sel(stat="estimate")
            agrees = {name: bool(sign * lead[variable] > 0) for name, (variable, sign) in MEASURES.items()}
            half = "tuning" if start.run in TUNING else "held out"
            yield {"checkpoint": start.name, "half": half, "better": better, "worse": worse} | agrees


def agreement(pairs: pd.DataFrame, by: str) -> Table:
    rows = [
        [name, str(len(part)), *(f"{part[x].sum()} ({part[x].mean():.0%})" for x in MEASURES)]
        for name, part in pairs.groupby(by, sort=False)
    ]
    return Table("Pairs that each measure orders as the forks do", [by.title(), "Pairs", *MEASURES], rows)


def misses(pairs: pd.DataFrame, progress: xr.DataArray, gains: xr.DataArray) -> Table:
    rows = []
    for pair in pairs[~pairs["Step gain"]].itertuples():
        at = {"checkpoint": pair.checkpoint, "estimator": [pair.better, pair.worse]}
        both = progress.sel(at).mean("seed") / UPDATES, gains.sel(at).sel(stat="estimate")
        texts = [" and ".join(map(number, x.values)) for x in both]
        rows.append([pair.checkpoint, pair.half, ESTIMATORS[pair.better], ESTIMATORS[pair.worse], *texts])
    header = ["Checkpoint", "Half", "Better", "Worse", "Forks' gain for each update", "Step gain"]
    return Table("Where the step gain is wrong", header, rows)


def run(options: Namespace) -> Iterator[Table]:
    work, results, every = (
        (options.keep or HERE.parent / "runs") / "instrument",
        HERE / "results",
        [*starts()],
    )
    seeds = dict.fromkeys(ESTIMATORS, SEEDS)
    progress = fork_progress(results / "instrument_forks.csv", work, every, seeds, UPDATES)
    measured = step_gains(results / "instrument_gains.csv", work, every, list(ESTIMATORS), BUDGET)
    pairs = pd.DataFrame(
        pair
        for x in every
        for pair in resolved_pairs(x, progress.sel(checkpoint=x.name), measured.sel(checkpoint=x.name))
    )
    yield agreement(pairs, "half")
    yield agreement(pairs, "checkpoint")
    yield misses(pairs, progress, measured["step_gain"])
