"""VecNormalize for a stack of forks, each with running statistics of its own."""

import numpy as np

from varkit.networks import Normalizer
from varkit.updates.streamed.learner import Running, Scaler


class _Moments:
    """A `Running` for each fork: (forks, 1, ...), so that it broadcasts over the streams."""

    def __init__(self, start: Running, forks: int) -> None:
        self.mean, self.var = (np.tile(x, (forks, 1, *[1] * np.ndim(x))).astype(float) for x in start[:2])
        self.samples = start.samples

    def add(self, x: np.ndarray) -> None:
        if isinstance(self.samples, float) and self.samples == np.inf:
            return
        self.samples = self.samples + (count := x.shape[1])  # An array where only some columns move.
        offsets = x - self.mean
        shift = np.add.reduce(offsets, axis=1, keepdims=True) / self.samples
        offsets *= offsets
        self.mean += shift
        self.var *= 1 - count / self.samples
        self.var += np.add.reduce(offsets, axis=1, keepdims=True) / self.samples - shift * shift


class Scaling:
    """Observations are (forks, streams, size), and rewards (forks, streams)."""

    def __init__(self, scaler: Scaler, forks: int, streams: int) -> None:
        self._scaler, self._sums = scaler, np.zeros((forks, streams))
        self._observations, self._returns = (
            None if x is None else _Moments(x, forks) for x in (scaler.observations, scaler.returns)
        )

    def see(self, observations: np.ndarray) -> None:
        if self._observations:
            self._observations.add(observations)

    def inputs(self, observations: np.ndarray) -> np.ndarray:
        normalizer = self.normalizer()
        return observations.astype(np.float32) if normalizer is None else normalizer(observations)

    def normalizer(self, fork: int | None = None) -> Normalizer | None:
        """That of one fork, or of the stack."""
        if (moments := self._observations) is None:
            return None
        mean, var = (x if fork is None else x[fork, 0] for x in (moments.mean, moments.var))
        return Normalizer(mean, np.sqrt(var + self._scaler.epsilon), self._scaler.observation_clip)

    def rewards(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Scaled, after the statistics have taken them in."""
        if self._returns is None:
            return rewards
        self._sums = self._sums * self._scaler.gamma + rewards
        self._returns.add(self._sums)
        self._sums[ended] = 0
        clip = self._scaler.reward_clip
        return np.minimum(
            np.maximum(rewards / np.sqrt(self._returns.var + self._scaler.epsilon), -clip), clip
        )
