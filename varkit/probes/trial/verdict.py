"""A trial's verdict: what is wrong, what was tried, and what it gained. Only the fresh seeds decide."""

import json
from collections.abc import Sequence

import numpy as np
import xarray as xr

from varkit.config.changes import UNCHANGED, Change, text_of
from varkit.probes.trial.diagnosis import DISCOUNT, SCALES, SPREAD, USUAL, Check
from varkit.probes.trial.forkers import StreamForker
from varkit.probes.trial.forks import EQUAL_TIME, Forks
from varkit.results.formatting import listed, number, show
from varkit.simulators.spaces import bounds_of
from varkit.stats.estimate import Estimate

SMALL_AGAINST_RETURN, SMALL_AGAINST_PROGRESS = 0.1, 0.25
"""A gain is ruled out as small if it is below either fraction: of the return, or of what unchanged gained."""
NARROWER = 0.75
"""The verdict says so if a change leaves less than this fraction of the unchanged forks' spread."""
ONLY_NOISE = 0.1
"""A search's gain comes from less noise alone if the mean action gains less than this fraction of it."""
MOST_FAULTS, MINOR = 3, 0.3
NO_CURE = "No change was shown to mend that"
DEEDS = {
    "rescale_actions": "rescale the actions from [-1, 1] to the task's bounds",
    "norm_obs": "normalise the observations",
    "norm_reward": "normalise the rewards",
}


def verdict_of(
    result: xr.Dataset, forks: Forks, best: str | None, remedy: str, checks: Sequence[Check]
) -> tuple[str, str, str, Change]:
    """The verdict ("change", "keep" or "unknown"), what is wrong, what to do, and the change to make.

    Args:
        best: The label of the change that ran on fresh seeds. None if all the changes diverged.
        remedy: What would narrow the interval, as in "try 24 seeds".
        checks: The diagnosis, if there was a search.
    """
    verdict, advice = _judge(result, forks, best, remedy, checks)
    faults = _named_faults(checks, forks, forks.changes[best] if best and verdict == "change" else {})
    if faults and verdict != "change":
        advice = advice.replace("Keep your settings, or ", "To tell, ").replace("Keep your settings", NO_CURE)
        if faults[0].remedies and faults[0].name in (*SCALES, DISCOUNT):
            usual = _in_words(forks, faults[0].remedies[0])
            advice += (
                f" The usual remedy is to {usual[0].lower()}{usual[1:]}, best from the start of a new run."
            )
        if _goes_on(forks):
            advice += " It may be too late for this checkpoint: give --afresh to try changes on new runs."
    wrong = " ".join(f"{check.fault} {check.reading}" for check in faults)
    if checks and not any(check.fault for check in checks):
        wrong = "None of the usual faults was found."
    if diverged := forks.diverged(UNCHANGED):
        under = f" under {text_of(forks.forker.given)}" if forks.forker.given else ""
        advice = f"The unchanged agent diverged in {diverged} of {forks.seeds} forks{under}. {advice}"
    if verdict == "change" and best:
        return verdict, wrong, advice, {**forks.forker.given, **forks.changes[best]}
    if given := forks.forker.given:
        advice += f" Your settings here include {text_of(given)}, which was not tested itself."
    return verdict, wrong, advice, {}


def _goes_on(forks: Forks) -> bool:
    """Whether they start from the checkpoint, where they could start afresh."""
    return isinstance(forks.forker, StreamForker) and not forks.forker.start.afresh


def _mended(check: Check, forks: Forks, change: Change) -> set[str]:
    """The keys of `change` that go the way of one of the check's remedies."""
    current, knobs = forks.forker.current(forks.steps), forks.forker.knobs

    def agree(key: str, remedy: float) -> bool:
        return key not in knobs or (remedy - current[key]) * (change[key] - current[key]) >= 0

    return {key for remedy in check.remedies for key, x in remedy.items() if key in change and agree(key, x)}


def _named_faults(checks: Sequence[Check], forks: Forks, change: Change) -> list[Check]:
    """The grave ones, and for each part of the change, the fault whose remedy did most, if that was much.

    Common practice is no cause, so a fault whose remedy did half as much comes before it.
    """
    named, explained = list[Check](), set[str]()
    for check in sorted(checks, key=lambda x: (not x.grave, -x.lead / (2 if x.name == USUAL else 1))):
        matters = not named or check.lead > MINOR * max(x.lead for x in named)
        mended = _mended(check, forks, change) if matters or check.grave else set()
        if check.fault and (check.grave or mended - explained):
            named.append(check)
            explained |= mended
    return named[:MOST_FAULTS]


def checks_as_json(checks: Sequence[Check], forks: Forks, change: Change) -> str:
    """For each: its name, its reading, its fault, and what came of that."""
    rows = []
    for check in checks:
        tried = [x for x in forks.changes.values() if _mended(check, forks, x)]
        outcome = "Its remedy was tried, and is not in the advice." if tried else "No remedy was tried."
        outcome = "The advice includes its remedy." if _mended(check, forks, change) else outcome
        rows.append([check.name, check.reading, check.fault, outcome if check.fault else ""])
    return json.dumps(rows)


def _in_words(forks: Forks, change: Change) -> str:
    """As orders, without the last full stop."""
    settings = []
    for key, value in change.items():
        if key == "log_std":
            settings.append(f"the actions' standard deviation to {np.exp(value):.2g} (log_std={value})")
        elif key == "estimator":
            settings.append(f"{key}={value}")
        elif key not in DEEDS:
            settings.append(f"{key}={value} (now {forks.forker.now(key, forks.steps)})")
    deeds = [text for key, text in DEEDS.items() if key in change]
    if "norm_obs" in change and "norm_reward" in change:
        deeds[-2:] = ["normalise the observations and rewards"]
    if settings:
        deeds.append(f"set {listed(settings)}")
    return ". ".join(deed[0].upper() + deed[1:] for deed in deeds)


def _judge_gain(result: xr.Dataset, forks: Forks, best: str, checks: Sequence[Check]) -> tuple[bool, str]:
    """Whether a change that gained is to be made, and what it pays in time and exploration."""
    change = forks.changes[best]
    row, timed, sentences = result.sel(candidate=best), forks.label(change), []
    if _goes_on(forks) and (change.get("norm_obs") is True or "rescale_actions" in change):
        sentences.append("The policy then acts differently at once, so its return may first fall.")
    stands = Estimate.of(row["confirmed_gain"]).positive and not forks.diverged(timed)
    if abs((cost := float(row["cost"])) - 1) > 0.15:
        sentences.append(f"Each step takes about {cost:.2g} times as long.")
    if timed != best:
        sentences.append(
            f"At equal time it gained {show(result['gain'].sel(candidate=timed), may_be_zero=True)}."
        )

    spread, usual = (float(result["spread"].sel(candidate=x, stat="estimate")) for x in (best, UNCHANGED))
    if spread < NARROWER * usual:
        is_continuous = bounds_of(forks.runner.subject.simulator.action_space) is not None
        sentences.append(
            f"It leaves less exploration: {'a standard deviation' if is_continuous else 'an entropy'} of "
            f"{spread:.2g}, against {usual:.2g} unchanged."
        )
        noiseless, gain = Estimate.of(row["noiseless_gain"]), Estimate.of(row["gain"])
        if noiseless.high < ONLY_NOISE * gain.value:
            rest = show(noiseless, may_be_zero=True)
            sentences.append(
                f"That is nearly all that it gains: without action noise, the gain is {rest}. "
                "If there is a reward that the agent has yet to find, it needs more exploration, not less."
            )
            # An agent that a grave fault has stalled keeps its first noise, and mending it narrows that.
            faults = (x for x in checks if x.fault and (x.grave or x.name == SPREAD))
            stands = stands and any(x.name == SPREAD or _mended(x, forks, change) for x in faults)
    return bool(stands), " ".join(sentences)


def _judge(
    result: xr.Dataset, forks: Forks, best: str | None, remedy: str, checks: Sequence[Check]
) -> tuple[str, str]:
    steps, returns = forks.steps, result["fork_return"].values
    if (best is None or forks.diverged(best)) and forks.diverged(UNCHANGED):
        return "unknown", "No change was shown to stop that. Try a much smaller step."
    if best is None:
        return "keep", "Keep your settings: every change that was tried made a fork diverge."
    if np.nanmin(returns) == np.nanmax(returns):
        return "unknown", (
            f"Cannot tell: after {steps:,} steps every fork had the same return, {number(returns[0, 0])}. "
            "Unless that is the best there is, the agent needs longer forks or a denser reward."
        )

    gain, change = Estimate.of(result["gain"].sel(candidate=best)), forks.changes[best]
    gained = f"gained {show(gain, may_be_zero=True)} of return on fresh seeds"
    name = ", ".join(text_of({key: value}) for key, value in change.items())
    tried = len({label.removesuffix(f",{EQUAL_TIME}=true") for label in forks.changes}) - 1
    subject = f"the best of {tried} changes, {name}," if tried > 1 else name
    if forks.diverged(best):
        return "keep", f"Keep your settings: {subject} made a fork diverge."
    if gain.positive:
        stands, price = _judge_gain(result, forks, best, checks)
        if not stands:
            return "keep", f"Keep your settings. Over {steps:,} steps, {subject} {gained}. {price}"
        found = f"That was the best of {tried} changes. Over {steps:,} steps it" if checks else ""
        found = found or f"Over {steps:,} steps that"
        return "change", f"{_in_words(forks, change)}. {found} {gained}. {price}".strip()

    small = _small_gain(result)
    others = _others(result, small)
    if _made_no_difference(result, best):
        return "keep", f"Keep your settings: {subject} made no difference to any fork.{others}"
    if gain.high <= small and _could_show_a_gain(result, gain):
        return "keep", f"Keep your settings. Over {steps:,} steps, {subject} {gained}.{others}"
    found = f"Over {steps:,} steps, {subject} {gained}"
    return "unknown", f"Cannot tell. {found}. Keep your settings, or {remedy}."


def _small_gain(result: xr.Dataset) -> float:
    unchanged = float(result["episode_return"].sel(candidate=UNCHANGED, stat="estimate"))
    progress = unchanged - float(result["start_return"].sel(stat="estimate"))
    return max(SMALL_AGAINST_RETURN * abs(unchanged), SMALL_AGAINST_PROGRESS * progress)


def _others(result: xr.Dataset, small: float) -> str:
    """The confirmed change's interval bounds no other's gain. This says what is known of those."""
    others = result.isel(candidate=slice(1, None))
    others = others.isel(candidate=others["fork_return"].isel(seed=-1).isnull().values)
    count = others.sizes["candidate"]
    ruled_out = (others["gain"].sel(stat="high") <= small) | (others["diverged"] > 0)
    if not count:
        return ""
    if (longest := int(others["trained_steps"].max())) < result["trained_steps"][0]:
        return f" The others ran for only {longest:,} steps, which does not rule them out."
    if ruled_out.all():
        return f" The search ruled out a gain above {number(small)} for the rest."
    rest = "the other one" if count == 1 else f"{count - int(ruled_out.sum())} of the other {count}"
    return f" That holds for this change alone: {rest} had too few seeds to rule out a gain."


def _made_no_difference(result: xr.Dataset, best: str) -> bool:
    """Returns that vary with the seed, and are the same under both."""
    gain, unchanged = result["gain"].sel(candidate=best), result["episode_return"].sel(candidate=UNCHANGED)
    return bool((gain == 0).all() and unchanged.sel(stat="se") > 0)


def _could_show_a_gain(result: xr.Dataset, gain: Estimate) -> bool:
    """Not if no stream reached the end of an episode, or if only the search ever found a rare reward."""
    unchanged = result.sel(candidate=UNCHANGED, stat="estimate")
    is_best = unchanged["episode_return"] >= result["fork_return"].max()
    return bool(unchanged["training_return"].notnull().any() and (gain.se > 0 or gain.negative or is_best))
