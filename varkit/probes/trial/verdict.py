"""What a trial shows. Only the gain on the fresh seeds decides it."""

import json

import numpy as np
import xarray as xr

from varkit.config.changes import UNCHANGED, text_of
from varkit.probes.trial.forks import Forks
from varkit.results.formatting import number, show
from varkit.stats.estimate import Estimate

SMALL_AGAINST_RETURN, SMALL_AGAINST_PROGRESS = 0.1, 0.25
"""A gain is ruled out as small if it is below either fraction: of the return, or of what unchanged gained."""


def verdict_of(result: xr.Dataset, forks: Forks, best: str | None) -> dict[str, str]:
    """The attributes `verdict`, `advice`, `recommendation` and `code`."""
    returns, forker, steps = result["fork_return"].values, forks.forker, forks.steps
    verdict, recommendation = "unknown", {}
    if best is None:
        advice = "Keep your settings: every change that was tried made a fork diverge."
        verdict = "keep"
    elif np.nanmin(returns) == np.nanmax(returns):
        advice = (
            f"Cannot tell: after {steps:,} steps every fork had the same return, {number(returns[0, 0])}. "
            "Unless that is the best there is, the agent needs longer forks or a denser reward."
        )
    else:
        gain, change = Estimate.of(result["gain"].sel(candidate=best)), forks.changes[best]
        usual = float(result["episode_return"].sel(candidate=UNCHANGED, stat="estimate"))
        progress = usual - float(result["start_return"].sel(stat="estimate"))
        small = max(SMALL_AGAINST_RETURN * abs(usual), SMALL_AGAINST_PROGRESS * progress)
        words = {key: f"{key}={x}" for key, x in change.items()}
        gained, tried = f"{show(gain, may_be_zero=True)} of return on fresh seeds", len(forks.changes) - 1
        subject = ", ".join(words.values())
        subject = f"the best of {tried} changes, {subject}," if tried > 1 else subject
        if forks.diverged(best):
            verdict, advice = "keep", f"Keep your settings: {subject} made a fork diverge."
        elif gain.positive:
            verdict, recommendation = "change", {**forker.given, **change}
            *others, last = (f"{text} (now {forker.now(key, steps)})" for key, text in words.items())
            parts = f"{', '.join(others)} and {last}" if others else last
            advice = f"Set {parts}. Over {steps:,} steps that gained {gained}."
        elif _made_no_difference(result, best):
            verdict, advice = "keep", f"Keep your settings: {subject} made no difference to any fork."
        elif gain.high <= small and _could_show_a_gain(result, gain):
            bound = f" by more than {number(float(gain.high))}" if gain.high > 0 else ""
            advice = (
                f"Keep your settings: nothing tried was shown to do better{bound}. Over {steps:,} steps, "
            )
            verdict, advice = "keep", f"{advice}{subject} gained {gained}."
        else:
            advice = (
                f"Cannot tell at this budget. Over {steps:,} steps, {subject} gained {gained}. Keep your "
                "settings, or give four times the budget."
            )
    if forker.given and not recommendation:
        advice += f" Your settings here include {text_of(forker.given)}, which was not tested itself."
    code = forker.code(recommendation, steps) if recommendation else ""
    return {"verdict": verdict, "advice": advice, "recommendation": json.dumps(recommendation), "code": code}


def _made_no_difference(result: xr.Dataset, best: str) -> bool:
    """Returns that vary with the seed, and are the same under both."""
    gain, usual = result["gain"].sel(candidate=best), result["episode_return"].sel(candidate=UNCHANGED)
    return bool((gain == 0).all() and usual.sel(stat="se") > 0)


def _could_show_a_gain(result: xr.Dataset, gain: Estimate) -> bool:
    """Not if no stream reached the end of an episode, or if only the search ever found a rare reward."""
    unchanged = result.sel(candidate=UNCHANGED, stat="estimate")
    is_best = unchanged["episode_return"] >= result["fork_return"].max()
    return bool(unchanged["training_return"].notnull().any() and (gain.se > 0 or gain.negative or is_best))
