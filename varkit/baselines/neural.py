"""Neural state baselines: the plain MLP, the horizon-aware value function and the optimal baseline."""

from dataclasses import dataclass, field, replace

import numpy as np

from varkit.baselines.protocol import Steps
from varkit.baselines.regression import Regressor, with_time
from varkit.core.memory import row_chunks
from varkit.core.reprs import short_repr
from varkit.episodes.returns import time_left

CHUNK = 16_384


@dataclass(frozen=True, eq=False)
class NeuralBaseline:
    """An MLP fitted to returns by least squares."""

    regressor: Regressor = field(default_factory=Regressor)
    horizon_aware: bool = False
    """A value head plus a reward-rate head times the discounted time left. Time is an input too."""
    score_weighted: bool = False
    """Weight each step by its squared score norm w. The fit then tends to b* = E[w Y] / E[w], not to V."""
    gamma: float = 1.0
    horizon: int = 1

    __repr__ = short_repr

    def _design(self, observations: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ones = np.ones((len(times), 1), np.float32)
        if not self.horizon_aware:
            return observations, ones
        # The rate head counts the time already lost, so that it starts near 0, in units that suit targets of
        # spread 1. That only shifts a multiple of it into the value head.
        lost = 4 * (time_left(times, self.gamma, self.horizon) - 1)
        inputs = with_time(observations, times)
        return inputs, np.concatenate([ones, lost[:, None]], axis=1, dtype=np.float32)

    def fit(self, steps: Steps, rng: np.random.Generator) -> "NeuralBaseline":
        model = replace(self, gamma=steps.gamma, horizon=steps.horizon)
        weights = _score_norms(steps) if self.score_weighted else None
        inputs, heads = model._design(steps.observations, steps.times)
        return replace(model, regressor=self.regressor.fit(inputs, heads, steps.targets, rng, weights))

    def predict(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        if self.regressor.state is None:
            return np.zeros(len(times))
        return self.regressor.predict(*self._design(observations, times))


def _score_norms(steps: Steps) -> np.ndarray:
    norms = []
    for rows in row_chunks(len(steps.times), steps.policy.family.size, CHUNK):
        jacobian = steps.policy.linearize(steps.observations[rows])
        norms.append(jacobian.norms(steps.policy.family.score(jacobian.outputs, steps.actions[rows])).sum(0))
    return np.concatenate(norms)
