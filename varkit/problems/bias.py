"""Test an estimator for bias, on a problem whose gradient is known exactly."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from varkit.baselines import Baseline
from varkit.config.probes import CompareConfig
from varkit.core.errors import UsageError
from varkit.core.seeding import stream
from varkit.core.threads import chunks, serial_blas
from varkit.episodes.rollout import collect
from varkit.estimators import Batch, Estimator, PolicyGradient, Weights, named_estimator, needs_of
from varkit.estimators.protocol import unshared
from varkit.problems import Problem, bounded, tabular
from varkit.results.formatting import percent
from varkit.simulators.spaces import bounds_of

FALSE_ALARM = 0.001
"""For each of the two tests."""
POWER = 0.9
EPISODES_AT_ONCE = 10_000


@dataclass(frozen=True)
class Verdict:
    """Biases are fractions of the true gradient's length."""

    verdict: Literal["unbiased", "rescaled", "biased"]
    """Unbiased: the test found no bias. Rescaled: the mean has the right direction, but another length."""
    slope: float
    slope_se: float
    off_axis_bias: float
    """The length of the mean's part across the gradient, with the sampling noise taken out."""
    off_axis_p: float
    smallest_rescaling: float
    """The distance of the slope from 1 that the test would see nine times in ten."""
    smallest_bias: float
    """Likewise for a bias across the gradient, in the direction where it is hardest to see."""

    def __str__(self) -> str:
        head = "no bias found" if self.verdict == "unbiased" else self.verdict
        return (
            f"{head}: slope {self.slope:.3f} (s.e. {self.slope_se:.3f}), off-axis bias "
            f"{self.off_axis_bias:.1%} (p = {self.off_axis_p:.2g}). The test would have seen a rescaling of "
            f"{percent(self.smallest_rescaling)} or an off-axis bias of {percent(self.smallest_bias)}, "
            "and may miss a smaller one."
        )


def check_estimator(
    estimator: Estimator | Baseline | str,
    problem: Problem | None = None,
    *,
    episodes: int = 8,
    replicates: int = 2000,
    seed: int = 0,
) -> Verdict:
    """Whether the estimator's mean, over batches of `episodes`, is the true gradient or a multiple of it.

    Each batch's gradient is paired with that under the exact value function, whose mean is known, and this
    takes most of the noise out of both tests.

    Args:
        estimator: An estimator, its name, or a `Baseline`, which is then cross-fitted on 4 folds.
        problem: The exact problem. Default: `tabular()`, or `bounded()` for an estimator that needs bounds.
        episodes: Episodes in a batch.
        replicates: Independent batches.
        seed: Fixes every number in the verdict.
    """
    CompareConfig(episodes=episodes, replicates=replicates, seed=seed)
    estimator = _as_estimator(estimator)
    if (needs := needs_of(estimator)).enough(episodes) != episodes:
        raise UsageError(
            f"the estimator cannot take {episodes} episodes: give `episodes={needs.enough(episodes)}`"
        )
    problem = problem or (bounded() if needs.bounds else tabular())
    truth = problem.episode_length * problem.gradient()
    if replicates < 10 * len(truth):
        raise UsageError(f"the test needs {10 * len(truth)} or more replicates on {problem.name}")
    with serial_blas():
        gradients, references = _replicates(estimator, problem, episodes, replicates, seed)
    # The reference is scaled to fit the estimator, so that a rescaled one is tested as finely.
    noise = references - truth
    fit = np.vdot(gradients - gradients.mean(axis=0), noise) / np.vdot(noise, noise)
    return _judge((gradients - fit * noise) / np.linalg.norm(truth), truth / np.linalg.norm(truth))


def _as_estimator(given: Estimator | Baseline | str) -> Estimator:
    if isinstance(given, str):
        return named_estimator(given)
    if hasattr(given, "weigh"):
        return given  # type: ignore[return-value]
    if not hasattr(given, "fit"):
        raise UsageError(f"{given!r} is no Estimator, Baseline or name")
    return PolicyGradient(given)


def _replicates(
    estimator: Estimator, problem: Problem, episodes: int, replicates: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """The estimator's gradient and the reference's on each batch, both (replicates, parameters)."""
    simulator, rng, pairs = problem.make_simulator(), stream(seed, "check"), []
    needs, bounds = needs_of(estimator), bounds_of(simulator.action_space)
    shown, size = 1 + needs.earlier_batch, needs.group_size
    for part in chunks(replicates, max(1, EPISODES_AT_ONCE // episodes)):
        data = collect(
            simulator, problem.policy, (part.stop - part.start) * shown * episodes, rng, group_size=size
        )
        for first in range(0, len(data.lengths), shown * episodes):
            current = unshared(estimator)
            for start in range(first, first + shown * episodes, episodes):
                batch = Batch(
                    data.select(start, start + episodes),
                    problem.policy,
                    problem.gamma,
                    problem.horizon,
                    1,
                    bounds,
                    size,
                )
                weights, current = current.weigh(batch, rng)
            exact = problem.value(batch.trajectories.observations, batch.trajectories.times)
            pairs.append((batch.gradient(weights), batch.gradient(Weights(batch.returns - exact))))
    return np.array([pair[0] for pair in pairs]), np.array([pair[1] for pair in pairs])


def _judge(samples: np.ndarray, direction: np.ndarray) -> Verdict:
    """A t test of the slope, and Hotelling's test of the rest, in units of the gradient's length."""
    n, along = len(samples), samples @ direction
    across = samples - np.outer(along, direction)
    # The floor is float32 rounding. It covers directions that no score has, such as a shift of all logits.
    floor = 1e-10 * np.square(samples).sum(axis=1).mean() + 1e-300
    variances, axes = np.linalg.eigh(np.cov(across.T))
    rank, variances = max(1, int((variances > floor).sum())), np.maximum(variances, floor)
    mean = across.mean(axis=0)
    p = stats.f.sf(n * ((mean @ axes) ** 2 / variances).sum() * (n - rank) / (rank * (n - 1)), rank, n - rank)
    slope, se = along.mean(), np.sqrt((along.var(ddof=1) + floor) / n)
    t = stats.t.isf(FALSE_ALARM / 2, n - 1)

    shifts = np.linspace(0, 30, 3001)
    seen = stats.ncx2.sf(stats.chi2.isf(FALSE_ALARM, rank), rank, shifts**2) >= POWER
    rescaled = abs(slope - 1) > t * se
    return Verdict(
        verdict="biased"
        if p < FALSE_ALARM or (rescaled and slope < t * se)
        else "rescaled"
        if rescaled
        else "unbiased",
        slope=float(slope),
        slope_se=float(se),
        off_axis_bias=float(np.sqrt(max(mean @ mean - variances.sum() / n, 0))),
        off_axis_p=float(p),
        smallest_rescaling=float((t + stats.norm.ppf(POWER)) * se),
        smallest_bias=float(shifts[seen][0] * np.sqrt(variances[-1] / n)),
    )
