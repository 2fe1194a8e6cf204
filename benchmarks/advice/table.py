"""The scores, from whatever has been run."""

from collections.abc import Iterator

import numpy as np

from benchmarks.advice import advisers
from benchmarks.advice.advisers import ARMS, REPORT, SEARCH, SQUARED, UNDONE
from benchmarks.advice.judge import SPANS, Gain, Trainee
from benchmarks.peer import Settings
from varkit.results.formatting import number
from varkit.results.tables import Table

MISSING = "-"
Gains = dict[str, Gain]


def _settings(changes: Settings | None) -> str:
    if changes is None:
        return MISSING
    return ", ".join(f"{key}={x:g}" for key, x in changes.items()) or "none"


def _gain(gain: Gain | None) -> str:
    if gain is None:
        return MISSING
    if gain.low == gain.high:
        return "diverged" if gain.value == -np.inf else number(gain.value)
    verdict = ", gain" * (gain.low > 0) + ", loss" * (gain.high < 0)
    return f"{number(gain.value)} [{number(gain.low)}, {number(gain.high)}]{verdict}"


def _gains(trainee: Trainee, seeds: int) -> Gains:
    fork_steps, arms = advisers.said(trainee)
    return {arm: x for arm, changes in arms.items() if (x := trainee.gain(changes, fork_steps, seeds))}


def _advice(trainee: Trainee) -> list[str]:
    case, arms, advice = trainee.case, advisers.said(trainee)[1], advisers.report(trainee).read()
    found = advice and advisers.search(trainee, advice).read()
    return [
        case.name,
        str(case.base),
        f"{case.healthy_steps + case.faulty_steps:,}",
        ", ".join(f"{key}={x:g}, for {case.fix[key]:g}" for key, x in case.fault.items()) or "none",
        *(_settings(arms.get(arm)) for arm in (REPORT, SQUARED, SEARCH)),
        f"{advice['seconds']:.0f} s" if advice else MISSING,
        str(found["runs"]) if found else MISSING,
    ]


def _judged(trainee: Trainee, gains: Gains, seeds: int) -> list[str]:
    unchanged = trainee.returns({}, advisers.said(trainee)[0], seeds)
    level = MISSING if unchanged is None else number(unchanged.mean())
    return [trainee.case.name, level, *(_gain(gains.get(arm)) for arm in ARMS)]


def score(arm: str, faulty: list[Gains], healthy: list[Gains]) -> list[str]:
    """A share of the true fix's gain means something only where that gain is resolved."""
    faults, everyone = ([x for x in cases if arm in x] for cases in (faulty, faulty + healthy))
    shares = [x[arm].value / x[UNDONE].value for x in faults if UNDONE in x and x[UNDONE].low > 0]
    return [
        arm,
        f"{sum(x[arm].low > 0 for x in faults)} of {len(faults)}",
        f"{sum(x[arm].high < 0 for x in everyone)} of {len(everyone)}",
        f"{np.mean(shares):.0%} ({len(shares)} of {len(faults)})" if shares else MISSING,
    ]


def tables(trainees: list[Trainee], seeds: int) -> Iterator[Table]:
    for group in dict.fromkeys(x.case.group for x in trainees):
        judged = [(x, _gains(x, seeds)) for x in trainees if x.case.group == group]
        yield Table(
            f"The {group} group: the advice",
            ["Case", "Agent", "Steps trained", "Fault", *ARMS[1:], "Report's CPU time", "Search's runs"],
            [_advice(x) for x, _ in judged],
        )
        yield Table(
            f"The {group} group: gain in SB3 after {SPANS} times the trial's steps, on {seeds} seeds",
            ["Case", "Return unchanged", *ARMS],
            [_judged(x, gains, seeds) for x, gains in judged],
        )
        faulty, healthy = ([g for x, g in judged if bool(x.case.fault) == has] for has in (True, False))
        yield Table(
            f"The {group} group: the score",
            [
                "Adviser",
                "Resolved gains, of faults",
                "Resolved losses, of all",
                "Mean share of the fix",
            ],
            [score(arm, faulty, healthy) for arm in ARMS],
        )
