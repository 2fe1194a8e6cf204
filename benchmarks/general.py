"""A probe on an environment that Python steps: with the defaults, against one thread."""

from argparse import Namespace
from collections.abc import Iterator
from time import perf_counter

import numpy as np

import varkit
from varkit.results.tables import Table

ENV, SIZES, BUDGET = "BipedalWalker-v3", (24, 4), 600_000


def run(options: Namespace) -> Iterator[Table]:
    weight = np.random.default_rng(0).normal(size=SIZES) / 10
    policy = varkit.MLPPolicy.from_layers([(weight, np.zeros(SIZES[1]))], log_std=np.zeros(SIZES[1]))
    seconds, measure = [], varkit.decompose
    for threads in 1, None:
        started = perf_counter()
        measure(policy, ENV, horizon=100, budget=BUDGET, threads=threads)
        seconds.append(perf_counter() - started)
    row = [
        f"decompose, {BUDGET:,} steps of {ENV}",
        *(f"{x:.0f} s" for x in seconds),
        f"{seconds[0] / seconds[1]:.2f}",
    ]
    yield Table("A Python environment", ["Work", "One thread", "Default", "Ratio"], [row])
