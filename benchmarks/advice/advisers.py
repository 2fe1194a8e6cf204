"""What each adviser says about an agent."""

from functools import partial
from time import process_time
from typing import Any

import gymnasium

import varkit
from benchmarks.advice.judge import Trainee
from benchmarks.advice.rivals import by_squared_error, random_search
from benchmarks.keeping import Job, digest
from benchmarks.peer import MODEL, Settings

BUDGET, MUJOCO_BUDGET = 2_000_000, 3_000_000
"""Episodes of 1,000 steps leave a trial too little of the first."""
FORK_STEPS = 16_384
"""For the judge, until a report has given its own."""
SEARCH_TIME = 2
"""The random search's CPU time, as a multiple of the report's."""
UNDONE, REPORT, SQUARED, SEARCH = ARMS = ("Fault undone", "varkit", "Squared error", "Random search")


def report(trainee: Trainee) -> Job:
    return Job(trainee.folder / "advice.json", partial(_report, trainee))


def _report(trainee: Trainee) -> dict[str, Any]:
    case, folder, make = trainee.case, trainee.folder, varkit.report  # Its imports are not timed.
    budget = MUJOCO_BUDGET if "mujoco" in str(gymnasium.spec(case.base.env).entry_point) else BUDGET
    started = process_time()
    page = make(
        folder / MODEL, case.base.env, budget=budget, threads=1, out=folder / "report.html", overwrite=True
    )
    return {
        "seconds": process_time() - started,
        "changes": dict(page.recommendation),
        "fork_steps": int(page.trial.attrs["fork_steps"]),
        "squared_error": by_squared_error(page.batches, case.settings["n_steps"]),
    }


def search(trainee: Trainee, advice: dict[str, Any]) -> Job:
    limits = advice["fork_steps"], SEARCH_TIME * advice["seconds"]
    return Job(trainee.folder / f"search-{digest(limits)}.json", partial(random_search, trainee, *limits))


def said(trainee: Trainee) -> tuple[int, dict[str, Settings]]:
    """The trial's length, and each arm's changes, as far as they are known."""
    arms = {UNDONE: trainee.case.fix} if trainee.case.fault else {}
    if not (advice := report(trainee).read()):
        return FORK_STEPS, arms
    arms |= {REPORT: advice["changes"], SQUARED: advice["squared_error"]}
    if found := search(trainee, advice).read():
        arms[SEARCH] = found["changes"]
    return advice["fork_steps"], arms
