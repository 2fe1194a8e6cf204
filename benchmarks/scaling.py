"""The time and the peak memory of a command at its usual size and at ten times that."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.tools import HEADER, in_process
from varkit.results.tables import Table


def run(options: Namespace) -> Iterator[Table]:
    rows = []
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        agent = folder / "train-5000"
        cases = {
            "train": (
                ["--env", "HalfCheetah-v5", "--folds", "4", "--iterations", "5", "--batch-steps"],
                5000,
                "batch",
            ),
            "decompose": ([agent, "--budget"], 500_000, "budget"),
            "compare": ([agent, "--horizon", "200", "--episodes", "4", "--replicates"], 50, "replicates"),
        }
        for command, (flags, size, what) in cases.items():
            (_, time, memory), (_, long, large) = (
                in_process(command, *flags, n, "--out", folder / f"{command}-{n}") for n in (size, 10 * size)
            )
            measured = f"{long / time:.1f} times the time; {memory:.0f} MB, then {large:.0f} MB"
            rows.append([f"{command}, {what} {10 * size:,}", f"{size:,}", measured])
    yield Table("Ten times the size, on HalfCheetah-v5", HEADER, rows)
