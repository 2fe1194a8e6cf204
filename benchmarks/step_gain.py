"""The step gain on a real agent: whether its intervals hold, and how much steadier its reference is."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import varkit
from analyses.common import WHOLE_EPISODES
from benchmarks.real_coverage import HEADER, held_row
from benchmarks.tools import Arrays, chosen, repeats
from tests.exact import measured_changes
from varkit.baselines import NeuralBaseline
from varkit.config.probes import ProbeConfig
from varkit.probes.compare.reference import fit_reference
from varkit.probes.fitting import thorough_regressor
from varkit.probes.subject import Subject
from varkit.results.formatting import show
from varkit.results.tables import Table
from varkit.stats.jackknife import positive_interval, totals

ITERATIONS = {"Hopper-v5": 30, "HalfCheetah-v5": 30, "Acrobot-v1": 10}
CHANGES, BUDGET, RUNS = ["gae_lambda=0.6"], 170_000, 16
PUBLISHED = ("trpo/Hopper-v3_1", "a2c/HalfCheetah-v3_1")
STEPS = 100_000
"""To fit the references on, and as many to measure them on."""


def _early_run(env: str, keep: Path) -> varkit.Agent:
    folder = keep / "step_gain" / env
    varkit.train(env=env, iterations=ITERATIONS[env], max_kl=0.05, out=folder, threads=1, **WHOLE_EPISODES)
    return varkit.load_agent(folder)


def _gains(agent: varkit.Agent, seed: int) -> Arrays:
    result = measured_changes(agent, CHANGES, BUDGET, seed=seed)
    return {name: x.values for name, x in result.items() if "stat" in x.dims}


def _coverage_rows(runs: Arrays) -> Iterator[list[str]]:
    """The truth is the mean of the runs, so this checks the width."""
    for name in ("step_gain", "undiscounted_step_gain", "change_variance"):
        means = runs[name][..., 0].mean(axis=0)
        for index, change in enumerate(["standard", *CHANGES]):
            yield held_row(f"{name}, {change}", runs[name][:, index])
            if index:
                ratios = runs[f"{name}_ratio"][:, index]
                yield held_row(f"{name}_ratio, {change}", ratios, truth=means[index] / means[0])


def _reference_variances(agent: varkit.Agent) -> Arrays:
    """Each episode's squared distance from the mean, under the plain and the controlled reference."""
    subject, rng = Subject.open(agent, ProbeConfig(threads=1)), np.random.default_rng(0)
    count = int(STEPS / subject.sample(10, rng).trajectories.lengths.mean())
    fitting, pool = subject.sample(count, rng), subject.sample(count, rng)
    critic = NeuralBaseline(thorough_regressor(fitting), horizon_aware=True).fit(fitting.steps, rng)
    controlled, gradients = fit_reference(fitting, 0), []
    for index in range(count):
        data = pool.trajectories.select(index, index + 1)
        batch = varkit.Batch(data, pool.policy, pool.gamma, pool.horizon, bounds=pool.bounds)
        plain = varkit.Weights(batch.returns - critic.predict(data.observations, data.times))
        gradients.append([batch.gradient(plain), batch.gradient(controlled.weigh(batch, rng)[0])])
    return {"squares": np.square(gradients - np.mean(gradients, axis=0)).sum(axis=-1)}


def run(options: Namespace) -> Iterator[Table]:
    wanted = chosen(options.cases, ["reference", "coverage"])
    with TemporaryDirectory() as scratch:
        keep = options.keep or Path(scratch)
        agents = {f"{env}, early": _early_run(env, keep) for env in ITERATIONS}
    if "reference" in wanted:
        rows = []
        agents |= {name: varkit.load_agent(options.agents / name) for name in PUBLISHED if options.agents}
        for name, agent in agents.items():
            found = repeats(_reference_variances, [agent], options.keep, f"step_gain/reference/{name}")
            plain, controlled = totals(found["squares"][0]).T
            rows.append([name, show(positive_interval(controlled / plain))])
        yield Table("The controlled reference", ["Agent", "Its variance over the plain reference's"], rows)
    if "coverage" in wanted:
        runs = repeats(
            partial(_gains, agents["Hopper-v5, early"]), range(RUNS), options.keep, "step_gain/runs"
        )
        yield Table(f"An early Hopper run, with a budget of {BUDGET:,}", HEADER, list(_coverage_rows(runs)))
