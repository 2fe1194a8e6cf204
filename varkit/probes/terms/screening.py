"""Which states to branch from.

A few states carry most of the noise. They are drawn more often, and weighted back by their known
chances. The chances may depend on anything in the sampled episodes, their futures included, because
branches are fresh: given the episodes, the weighted sum is unbiased for the sum over all their steps.
"""

import numpy as np

from varkit.estimators import Batch
from varkit.probes.terms.models import Models
from varkit.returns import discounted_sums, td_errors

UNIFORM_SHARE = 0.3


def screen(batch: Batch, models: Models, norms: np.ndarray) -> np.ndarray:
    """How often to draw each step, with mean 1. `norms` is each step's squared score norm."""
    data = batch.trajectories
    surprise = td_errors(data, models.value(data.observations, data.times), batch.gamma) ** 2
    score = discounted_sums(surprise, data.steps_left, 0.9 * batch.gamma**2)
    return UNIFORM_SHARE + (1 - UNIFORM_SHARE) * (score + 1e-300) / (score.mean() + 1e-300)


def draw_rows(rates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows, each drawn `rates` times on average: one from each unit of the rates' running total.

    >>> draw_rows(np.array([1.0, 0.0, 2.0]), np.random.default_rng(0))
    array([0, 2, 2])
    """
    ends = np.cumsum(rates)
    points = np.arange(np.ceil(ends[-1]))
    points += rng.random(len(points))
    return np.searchsorted(ends, points[points < ends[-1]], side="right")
