"""Work on environments that Python steps: with the defaults, against one thread."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import numpy as np

import varkit
from benchmarks.tools import chosen, seconds
from varkit.results.tables import Table

ENV, SIZES, BUDGET = "BipedalWalker-v3", (24, 4), 600_000
ITERATIONS = 130
"""Enough that no episode outlasts a twentieth of the run, which would take further episodes."""


def decompose(threads: int | None) -> None:
    weight = np.random.default_rng(0).normal(size=SIZES) / 10
    policy = varkit.MLPPolicy.from_layers([(weight, np.zeros(SIZES[1]))], log_std=np.zeros(SIZES[1]))
    varkit.decompose(policy, ENV, horizon=100, budget=BUDGET, threads=threads)


def train(env: str, threads: int | None) -> None:
    varkit.train(env=env, iterations=ITERATIONS, threads=threads)


PARTS = {
    "decompose": (f"decompose, {BUDGET:,} steps of {ENV}", decompose),
    **{
        name: (f"train, {ITERATIONS} iterations of {env}", partial(train, env))
        for name, env in (("walker", ENV), ("lander", "LunarLander-v3"), ("acrobot", "Acrobot-v1"))
    },
}


def run(options: Namespace) -> Iterator[Table]:
    rows, asked = [], chosen(options.parts, list(PARTS))
    varkit.train(env=ENV, iterations=1)  # The imports are not timed.
    for text, work in (part for name, part in PARTS.items() if name in asked):
        one, default = (seconds(partial(work, threads)) for threads in (1, None))
        rows.append([text, f"{one:.0f} s", f"{default:.0f} s", f"{one / default:.2f}"])
    yield Table("Python environments", ["Work", "One thread", "Default", "Ratio"], rows)
