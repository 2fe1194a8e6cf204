"""What to change, from the trial alone, and what the other measurements add to it."""

from collections.abc import Collection
from functools import partial

import xarray as xr

from varkit.config.changes import UNCHANGED, change_of
from varkit.probes.trial import figures
from varkit.probes.trial.tables import gains
from varkit.reports.answers import Answer
from varkit.reports.evidence import Evidence
from varkit.results.formatting import number, percent, show
from varkit.stats.estimate import Estimate

QUESTION = "What to change first?"
LAMBDA_KEYS, BATCH_KEYS = ("gae_lambda",), ("n_steps", "num_steps", "batch_steps")


def what_to_change(evidence: Evidence) -> Answer:
    if (trial := evidence.trial) is None:
        return Answer(QUESTION, f"Cannot tell, since nothing could be tried: {evidence.no_trial}.")
    return Answer(
        QUESTION,
        trial.attrs["advice"],
        [partial(figures.curves, trial), partial(figures.gains, trial)],
        gains(trial),
        "Each fork trains on by the agent's own algorithm, for the same number of environment steps. A gain "
        "is the return on fresh episodes, less that of the unchanged fork with the same seed. Only the fresh "
        "seeds decide: the best of a search looks better than it is. A short trial can favour a smaller "
        "step or less exploration than is best later on.",
    )


def why(evidence: Evidence) -> str:
    """How the updates differ under the confirmed change, and how noisy the agent's gradient is."""
    if (trial := evidence.trial) is None:
        return ""
    means, sentences = trial.sel(stat="estimate"), []
    rows = {"As it is": means.sel(candidate=UNCHANGED)}
    if evidence.recommendation:
        rows["With the change"] = means.isel(candidate=int(trial["confirmed"].values.argmax()))
    for name, row in rows.items():
        kl, clipped, error = (float(row[x]) for x in ("kl", "clip_fraction", "critic_error"))
        parts = [f"an update moves the policy by a KL of {number(kl)}"]
        parts += [f"{percent(clipped)} of the batch is clipped"] * (clipped >= 0)
        parts += [f"the critic's error is {number(100 * error)}% of its targets' variance"] * (error >= 0)
        sentences.append(f"{name}, {', '.join(parts[:-1])}{', and ' * (len(parts) > 1)}{parts[-1]}.")
    if "unseen" not in evidence.batches.attrs:
        scale, batch = Estimate.of(evidence.own["gae_noise_scale"]), evidence.settings["batch_steps"]
        size = show(scale) if scale.resolved else f"more than {number(max(float(scale.low), 0))}"
        if scale.resolved or scale.low > 0:
            sentences.append(
                f"Its gradient's noise equals its signal in a batch of {size} steps; its own has {batch:,}."
            )
    return " ".join(sentences)


def in_the_trial(evidence: Evidence, keys: Collection[str]) -> str:
    """Ends an answer about the gradient's error, which would otherwise read as advice."""
    if evidence.trial is None:
        return "That is the gradient's error, and not advice: only a trial shows what learns faster."
    if chosen := [f"{key}={x}" for key, x in evidence.recommendation.items() if key in keys]:
        return f"For learning, follow the verdict: at equal environment steps it sets {chosen[0]}."
    tried = _tried(evidence.trial, keys)
    outcome = f"the trial tried {' and '.join(tried)}, and" if tried else "the trial"
    return f"That is not advice: at equal environment steps, {outcome} confirmed no change of it."


def _tried(trial: xr.Dataset, keys: Collection[str]) -> list[str]:
    labels = trial["candidate"].values[1:].tolist()
    return [label for label in labels if change_of(label).keys() <= set(keys)]
