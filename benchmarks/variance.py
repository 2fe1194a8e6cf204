"""Each estimator's variance over the standard one's: GAE at the agent's lambda, under its own critic."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import varkit
from benchmarks.tools import Arrays, chosen, needs_agents, repeats
from benchmarks.trained import FIRST_SEED, trained
from varkit.results.formatting import number, show
from varkit.results.tables import Table
from varkit.stats.estimate import Estimate
from varkit.stats.seeds import exponential, logarithm

PUBLISHED = (
    "a2c/HalfCheetah-v3_1", "ppo/Ant-v3_1", "ppo/Hopper-v3_1", "trpo/Ant-v3_1", "trpo/Hopper-v3_1",
    "trpo/Walker2d-v3_1",
)  # fmt: skip
TRAINED = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5")
"""By varkit with its defaults, after the estimators were chosen."""
BEST = "td,gae,frozen,trajectory,capg"
ROWS = (
    "standard,capg",
    "linear,gae,folds=1",
    "linear,gae",
    "linear,gae,pooled",
    "td,gae,frozen",
    "td,gae,frozen,td-action",
    "td,gae,frozen,trajectory",
    "td,gae,frozen,capg",
    BEST,
    "rloo",
)
EPISODES, REPLICATES, FIT_STEPS = 4, 60, 300_000
TITLE = "Variance over that of the standard estimator"


def _measure(source: Path | str, keep: Path | None) -> Arrays:
    agent = trained(source, FIRST_SEED[source], keep, threads=1) if isinstance(source, str) else source
    result = varkit.compare(
        agent, estimators=["standard", *ROWS], folds=(), same_batch=False, gae_lambdas=(), fold_cosine=False,
        episodes=EPISODES, replicates=REPLICATES, fit_steps=FIT_STEPS, threads=1,
    )  # fmt: skip
    against = result.sel(estimator=list(ROWS), versus="standard")
    unit = result["variance"].sel(estimator="standard", stat="estimate")
    return {
        "ratio": against["variance_ratio"].values,
        "bias": (against["bias2_difference"] / unit).sel(estimator=BEST).values,
        "fit_steps": np.array(result.attrs["fit_steps"]),
    }


def _geometric_mean(ratios: np.ndarray) -> Estimate:
    """Over these very agents (agents, rows, stat): its interval holds only their sampling errors."""
    logs = logarithm(Estimate.of(ratios), squares=True)
    value, se = logs.value.mean(axis=0), np.linalg.norm(logs.se, axis=0) / len(ratios)
    down, up = (np.linalg.norm(x - logs.value, axis=0) / len(ratios) for x in (logs.low, logs.high))
    return exponential(Estimate(value, se, value - down, value + up))


def run(options: Namespace) -> Iterator[Table]:
    if options.agents is None:
        yield needs_agents(TITLE)
        return
    groups = {"published": [options.agents / x for x in PUBLISHED], "trained": list(TRAINED)}
    groups = {name: x for name, x in groups.items() if name in chosen(options.cases, list(groups))}
    work = partial(_measure, keep=options.keep)
    found = {name: repeats(work, x, options.keep, f"variance/{name}") for name, x in groups.items()}
    ratios = {name: x["ratio"] for name, x in found.items()}
    if "published" in ratios:
        ratios["published, less A2C's"] = ratios["published"][1:]
    means = [_geometric_mean(x) for x in ratios.values()]
    rows = [[name, *(show(x[i]) for x in means)] for i, name in enumerate(ROWS)]
    yield Table(f"{TITLE}: geometric means", ["Estimator", *ratios], rows)
    rows = [
        [
            agent,
            show(ratio[ROWS.index("standard,capg")]),
            show(ratio[ROWS.index(BEST)]),
            show(bias),
            number(steps),
        ]
        for name, x in found.items()
        for agent, ratio, bias, steps in zip(
            PUBLISHED if name == "published" else TRAINED, x["ratio"], x["bias"], x["fit_steps"], strict=True
        )
    ]
    header = [
        "Agent",
        "standard,capg",
        BEST,
        "Its added bias², over the standard variance",
        "Steps fitted on",
    ]
    yield Table("For each agent", header, rows)
