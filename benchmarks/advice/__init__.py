"""The report's advice on agents with planted faults, beside two rivals, with Stable-Baselines3 as the judge.

Each phase runs what it needs of the earlier ones, except that `judge` and `table` ask for no advice. Under
`--keep`, advice/CASE holds the agent, its report and SB3's runs. Remove its advice.json to ask again.
"""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.advice import advisers, table
from benchmarks.advice.cases import CASES
from benchmarks.advice.judge import Trainee
from benchmarks.keeping import Job, finish
from benchmarks.tools import chosen
from varkit.results.tables import Table

PHASES = ("agents", "advice", "judge", "rivals", "table")


def _runs(trainees: list[Trainee], names: tuple[str, ...], seeds: int) -> Iterator[Job]:
    for trainee in trainees:
        fork_steps, arms = advisers.said(trainee)
        for changes in ({}, *(arms[name] for name in names if name in arms)):
            yield from trainee.arm(changes, fork_steps, seeds)


def run(options: Namespace) -> Iterator[Table]:
    phases = chosen(options.parts, PHASES)
    names = chosen(options.cases, [*(x.name for x in CASES), *dict.fromkeys(x.group for x in CASES)])
    with TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)) / "advice"
        trainees = [Trainee(x, folder / x.name) for x in CASES if names & {x.name, x.group}]
        for trainee in trainees:
            trainee.check()
        if phases - {"table"}:
            finish(x.agent for x in trainees)
        if phases & {"advice", "rivals"}:
            reports = finish(map(advisers.report, trainees))
        if "judge" in phases:
            finish(_runs(trainees, (advisers.UNDONE, advisers.REPORT), options.seeds))
        if "rivals" in phases:
            finish(map(advisers.search, trainees, reports))
            finish(_runs(trainees, (advisers.SQUARED, advisers.SEARCH), options.seeds))
        if "table" in phases:
            yield from table.tables(trainees, options.seeds)
