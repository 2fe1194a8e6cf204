"""How a study scales with its workers, and how long a large one takes to load."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import varkit
from benchmarks.features import copied_study
from benchmarks.tools import HEADER, seconds
from varkit.results.tables import Table

STUDY = {
    "preset": "paper",
    "env": "varkit/RllabCheetah-v0",
    "iterations": 60,
    "grid": {"folds": [1, 4], "seed": [0, 1, 2, 3]},
}
RUNS = 1000


def workers(folder: Path) -> list[str]:
    one, two = (seconds(lambda n=n: varkit.sweep(STUDY, folder / str(n), workers=n)) for n in (1, 2))
    measured = f"{one / two:.2f} times ({one:.0f} s, then {two:.0f} s)"
    return ["Eight runs on two workers", "One worker", measured]


def loading(folder: Path) -> list[str]:
    study = copied_study(folder, RUNS, iterations=500, probed=False)
    elapsed = seconds(lambda: varkit.load(study))
    return [f"Loading {RUNS:,} runs", "", f"{elapsed:.1f} s"]


def run(options: Namespace) -> Iterator[Table]:
    with TemporaryDirectory() as scratch:
        yield Table("Studies", HEADER, [workers(Path(scratch)), loading(Path(scratch))])
