"""The time that whole commands take at their defaults."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import varkit
from benchmarks.tools import command_seconds
from varkit.results.tables import Table


def run(options: Namespace) -> Iterator[Table]:
    with TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)) / "commands"
        varkit.train(env="HalfCheetah-v5", baseline="linear", folds=4, iterations=25, out=folder / "run")
        compare = ["compare", folder / "run", "--folds", 1, 2, 4, 8, "--overwrite"]
        commands = {
            "demo": ["demo", "--out", folder / "demo"],
            "train on HalfCheetah-v5": ["train", "--env", "HalfCheetah-v5", "--out", folder / "default"],
            "compare, K = 1, 2, 4, 8 on HalfCheetah-v5": [*compare, "--out", folder / "compare.nc"],
        }
        if options.agents:
            page = ["--overwrite", "--out", folder / "report.html"]
            commands["report on trpo/Hopper-v3_1"] = ["report", options.agents / "trpo/Hopper-v3_1", *page]
        rows = [[text, f"{command_seconds(*arguments):.0f} s"] for text, arguments in commands.items()]
    yield Table("Whole commands", ["Command", "Time"], rows)
