"""From a trial's forks to its Dataset."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from varkit.config.changes import UNCHANGED
from varkit.probes.trial.forks import Forks
from varkit.stats.estimate import Estimate
from varkit.stats.jackknife import interval, totals
from varkit.updates.forks import SPANS

SKEW_MARGIN = 0.7
"""The usual correction. Returns are bounded, and the gains of a change that does nothing are symmetric."""
FIGURES = {
    "kl": ("realised KL divergence of an update", "nat"),
    "clip_fraction": ("fraction of a batch whose ratio ends outside the clip range", "1"),
    "critic_error": ("the critic's squared error, over the variance of its targets", "1"),
}


def mean_of(values: Sequence[float] | np.ndarray) -> Estimate:
    """Of independent values, less any NaN. Fewer than three give no interval."""
    x = np.asarray(values, float)
    if len(x := x[~np.isnan(x)]) < 3:
        return Estimate(x.mean() if len(x) else np.nan, np.nan, np.nan, np.nan)
    if not np.ptp(x):
        return Estimate(x[0], 0, x[0], x[0])
    return interval(totals(x) / totals(np.ones(len(x))), margin=SKEW_MARGIN)


def trial_dataset(forks: Forks, best: str | None, fresh: range, start: np.ndarray) -> xr.Dataset:
    """`best` and "unchanged" ran with the `fresh` seeds, and their estimates come from those alone."""
    labels = list(forks.outcomes)
    returns = np.full((len(labels), forks.seeds), np.nan)
    used = []
    for row, (label, by_seed) in enumerate(forks.outcomes.items()):
        returns[row, list(by_seed)] = [x.returns for x in by_seed.values()]
        used.append(list(fresh) if best and label in (best, UNCHANGED) else list(by_seed))
    own = [[forks.outcomes[label][seed] for seed in seeds] for label, seeds in zip(labels, used, strict=True)]
    gains = [mean_of(row[seeds] - returns[0, seeds]) for row, seeds in zip(returns, used, strict=True)]
    curves = [[mean_of([x.curves[span] for x in each]) for span in range(SPANS)] for each in own]
    finals = [mean_of([float(x.returns) for x in each]) for each in own]
    variables = {
        "gain": Estimate.of(gains).variable("return less that of unchanged", "reward", "candidate"),
        "episode_return": Estimate.of(finals).variable("return on fresh episodes", "reward", "candidate"),
        "start_return": mean_of(start).variable("return before any training", "reward"),
        "training_return": Estimate.of(curves).variable("return in training", "reward", "candidate", "step"),
    }
    confirmed = Estimate.of(gains).map(lambda x: np.where(np.array(labels) == best, x, np.nan))
    variables["confirmed_gain"] = confirmed.variable("gain on fresh seeds", "reward", "candidate")
    for index, (name, texts) in enumerate(FIGURES.items()):
        medians = [mean_of([x.medians[index] for x in each]) for each in own]
        variables[name] = Estimate.of(medians).variable(*texts, "candidate")
    plain = {
        "fork_return": (("candidate", "seed"), returns, "each fork's return on fresh episodes", "reward"),
        "confirmed": ("candidate", [x == best for x in labels], "whether it ran on the fresh seeds", "1"),
        "seeds": ("candidate", list(map(len, used)), "seeds behind its estimates", "1"),
        "diverged": ("candidate", list(map(forks.diverged, labels)), "forks that diverged", "1"),
    }
    for name, (dims, values, text, units) in plain.items():
        variables[name] = xr.DataArray(np.array(values), dims=dims, attrs={"long_name": text, "units": units})
    middles = (np.arange(SPANS) + 0.5) * forks.steps / SPANS
    return xr.Dataset(
        variables,
        {
            "candidate": labels,
            "seed": np.arange(forks.seeds),
            "step": (
                "step",
                middles,
                {"long_name": "a fork's steps, at the middle of the span", "units": "steps"},
            ),
        },
    )
