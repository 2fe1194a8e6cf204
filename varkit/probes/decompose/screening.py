"""Which states to branch from.

A few states carry most of the noise. They are drawn more often, and weighted back by their known
chances. The chances may depend on anything in the sampled episodes, their futures included, because
branches are fresh: given the episodes, the weighted sum is unbiased for the sum over all their steps.
"""

import numpy as np

from varkit.core.memory import row_chunks
from varkit.episodes.returns import discounted_sums, td_errors
from varkit.estimators import Batch
from varkit.probes.decompose.models import Models

UNIFORM, SURPRISE, RESIDUAL = 0.4, 0.45, 0.15
"""Shares of the draws. The uniform one keeps every weight below 2.5, so that a poor screen costs little."""
FRESH_ACTIONS = 2
CHUNK = 16_384


def screen(
    batch: Batch, models: Models, norms: np.ndarray, reach: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """How often to draw each step, with mean 1.

    `norms` is each step's squared score norm times its episode's weight, and `reach` its state's weight.
    Surprise is the squared TD errors just ahead, which mark a stumble or a fall, times the usual size of
    a score there. The residual is the step's own share of the total variance.
    """
    data = batch.trajectories
    values = models.value(data.observations, data.times)
    surprise = discounted_sums(td_errors(data, values, batch.gamma) ** 2, data.steps_left, batch.gamma**5)
    surprise *= norms + reach * _fresh_norms(batch, rng)
    residual = norms * (batch.returns - values) ** 2
    return UNIFORM + SURPRISE * _mean_one(surprise) + RESIDUAL * _mean_one(residual)


def _fresh_norms(batch: Batch, rng: np.random.Generator) -> np.ndarray:
    """The summed squared score norms of a few more actions at each step."""
    family, norms = batch.policy.family, np.zeros(len(batch.trajectories))
    for rows in row_chunks(len(norms), family.size, CHUNK):
        jacobian = batch.policy.linearize(batch.trajectories.observations[rows])
        for noise in family.noise(rng, FRESH_ACTIONS, len(jacobian.outputs)):
            actions = family.sample(jacobian.outputs, noise)
            norms[rows] += jacobian.norms(family.score(jacobian.outputs, actions)).sum(axis=0)
    return norms


def _mean_one(x: np.ndarray) -> np.ndarray:
    return (x + 1e-300) / (x.mean() + 1e-300)


def draw_rows(rates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows, each drawn `rates` times on average: one from each unit of the rates' running total.

    >>> draw_rows(np.array([1.0, 0.0, 2.0]), np.random.default_rng(0))
    array([0, 2, 2])
    """
    ends = np.cumsum(rates)
    points = np.arange(np.ceil(ends[-1]))
    points += rng.random(len(points))
    return np.searchsorted(ends, points[points < ends[-1]], side="right")
