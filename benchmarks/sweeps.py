"""How a study scales with its workers, and how long a large one takes to load."""

import shutil
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import varkit
from benchmarks.tools import HEADER, seconds
from varkit.results.tables import Table
from varkit.studies import manifest, read_study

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
    """Each run's record is a copy of one real run of 500 iterations."""
    run = {"env": "CartPole-v1", "horizon": 10, "batch_steps": 40, "iterations": 500, "checkpoint_every": 500}
    varkit.train(**run, out=folder / "one")
    study = read_study(run | {"grid": {"folds": [1, 2, 3, 4], "seed": range(RUNS // 4)}})
    manifest.write_manifest(folder / "study", study)
    for name in study.runs:
        (path := manifest.run_folder(folder / "study", name)).mkdir(parents=True)
        shutil.copy(folder / "one/run.nc", path)
    elapsed = seconds(lambda: varkit.load(folder / "study"))
    return [f"Loading {RUNS:,} runs", "", f"{elapsed:.1f} s"]


def run(options: Namespace) -> Iterator[Table]:
    with TemporaryDirectory() as scratch:
        yield Table("Studies", HEADER, [workers(Path(scratch)), loading(Path(scratch))])
