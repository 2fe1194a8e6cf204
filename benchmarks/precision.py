"""The sampling variance of the two small terms at equal simulator steps: varkit against five rollouts."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np

import varkit
from benchmarks.five_rollouts import five_rollouts
from benchmarks.tools import HEADER, Arrays, needs_agents, repeats
from varkit.core.seeding import stream
from varkit.core.threads import serial_blas
from varkit.probes.subject import Subject
from varkit.results.formatting import number
from varkit.results.tables import Table

AGENTS = ("a2c/HalfCheetah-v3_1", "trpo/Hopper-v3_1", "trpo/Walker2d-v3_1")
TERMS = {"action": "Ideal-state action term", "state": "State term"}
RUNS, BUDGET = 30, 320_000
EPISODES, STATES = 8, 40
"""In each run of the five-rollout scheme."""
RESAMPLES = 4000
TITLE = "Sampling variance at equal simulator steps"


def _ours(agent: varkit.Agent, seed: int) -> Arrays:
    result = varkit.decompose(agent, budget=BUDGET, seed=seed, threads=1)
    terms = result["variance"].sel(signal="return", baseline="ideal-state", stat="estimate")
    return {term: terms.sel(term=term).values for term in TERMS} | {"steps": result.attrs["simulator_steps"]}


def _theirs(agent: varkit.Agent, seed: int) -> Arrays:
    with serial_blas(), closing(Subject.open(agent, varkit.DecomposeConfig(threads=1))) as subject:
        return five_rollouts(subject, EPISODES, STATES, stream(seed, "five rollouts"))


def _variance_per_step(runs: Arrays, term: str, rng: np.random.Generator) -> np.ndarray:
    """The spread between runs, or between the states in them, times the cost of one; then its bootstrap."""
    picks = np.vstack([np.arange(RUNS), rng.integers(RUNS, size=(RESAMPLES, RUNS))])
    values, steps = (runs[key][picks].reshape(len(picks), -1) for key in (term, "steps"))
    return values.var(axis=1, ddof=1) * steps.mean(axis=1)


def _text(gains: np.ndarray) -> str:
    low, high = np.quantile(gains[1:], [0.025, 0.975])
    return f"{number(gains[0])} times lower [{number(low)}, {number(high)}]"


def run(options: Namespace) -> Iterator[Table]:
    if options.agents is None:
        yield needs_agents(TITLE)
        return
    gains, rng = {term: [] for term in TERMS}, stream(0, "bootstrap")
    for name in AGENTS:
        agent = varkit.load_agent(options.agents / name)
        ours, theirs = (
            repeats(partial(scheme, agent), range(RUNS), options.keep, f"precision/{name}/{scheme.__name__}")
            for scheme in (_ours, _theirs)
        )
        for term in TERMS:
            gains[term].append(_variance_per_step(theirs, term, rng) / _variance_per_step(ours, term, rng))
    means = {term: np.exp(np.log(gains[term]).mean(axis=0)) for term in TERMS}
    rows = [[TERMS[t], "Five rollouts", _text(x)] for t, x in means.items()]
    yield Table(f"{TITLE}: the geometric mean over three agents", HEADER, rows)
    rows = [[name, *(_text(gains[term][i]) for term in TERMS)] for i, name in enumerate(AGENTS)]
    yield Table("For each agent", ["Agent", *TERMS.values()], rows)
