"""A Gaussian policy as the environment sees it: all actions past a bound are one event."""

from dataclasses import dataclass

import numpy as np
from scipy.special import erfcx, log_ndtr, ndtr

from varkit.policies.families import Family, Gaussian, joined
from varkit.policies.protocol import Jacobian, Policy

FAR = 38.0
"""In standard deviations. The normal density underflows beyond it."""


def _density(x: np.ndarray) -> np.ndarray:
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


def _hazard(x: np.ndarray) -> np.ndarray:
    """pdf(x) / cdf(x)."""
    return np.sqrt(2 / np.pi) / erfcx(-x / np.sqrt(2))


@dataclass(frozen=True)
class ClippedGaussian(Gaussian):
    """The distribution of clip(a). Its score is the usual one's mean, given the clipped action.

    See Fujita and Maeda (2018), *Clipped Action Policy Gradient*, arXiv:1802.07564. `kl` stays that of the
    unclipped actions.
    """

    low: tuple[float, ...] = (-1.0,)
    high: tuple[float, ...] = (1.0,)

    def _sides(self, actions: np.ndarray) -> np.ndarray:
        """-1 below the bounds, 0 within them and 1 above."""
        return (actions >= self.high).astype(np.int8) - (actions <= self.low)

    def _bounds(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In standard units."""
        mean, std = self.split(outputs.astype(np.float64))
        return np.clip((self.low - mean) / std, -FAR, FAR), np.clip((self.high - mean) / std, -FAR, FAR)

    def standardized(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return super().standardized(outputs.astype(np.float64), np.clip(actions, self.low, self.high))

    def pathwise(self, outputs: np.ndarray, actions: np.ndarray | None, slope: np.ndarray) -> np.ndarray:
        if actions is not None:
            return super().pathwise(outputs, actions, slope * (self._sides(actions) == 0))
        (low, high), std = self._bounds(outputs), self.split(outputs)[1]
        return joined(slope * (ndtr(high) - ndtr(low)) / std, slope * (_density(low) - _density(high)))

    def log_prob(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        z = self.standardized(outputs, actions)
        sides = np.broadcast_to(self._sides(actions), z.shape)
        each = -z * z / 2 - outputs[..., self.size :] - np.log(2 * np.pi) / 2
        each[sides != 0] = log_ndtr(-(sides * z)[sides != 0])
        return each.sum(-1)

    def score(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        z = self.standardized(outputs, actions)
        sides = np.broadcast_to(self._sides(actions), z.shape)
        slope, past = z.copy(), sides != 0
        slope[past] = sides[past] * _hazard(-sides[past] * z[past])
        return joined(slope / self.split(outputs.astype(np.float64))[1], slope * z - ~past)

    def fisher(self, outputs: np.ndarray, change: np.ndarray) -> np.ndarray:
        (low, high), std = self._bounds(outputs), self.split(outputs.astype(np.float64))[1]
        inside = ndtr(high) - ndtr(low)
        means, mixed, spreads = inside.copy(), np.zeros_like(inside), 2 * inside
        # The upper bound is the lower bound of the mirrored action.
        for sign, x in (1, low), (-1, -high):
            density, reach = _density(x), x + _hazard(x)
            means += density * reach
            mixed += sign * density * (x * reach + 1)
            spreads += density * x * (x * reach + 1)
        shift, stretch = change[..., : self.size] / std, change[..., self.size :]
        return joined((means * shift + mixed * stretch) / std, mixed * shift + spreads * stretch)


@dataclass(frozen=True, eq=False)
class Rescored:
    """A `Policy` with the same outputs, read by another family."""

    policy: Policy
    family: Family

    @property
    def parameters(self) -> np.ndarray:
        return self.policy.parameters

    @property
    def blocks(self) -> dict[str, slice]:
        return self.policy.blocks

    def outputs(self, observations: np.ndarray) -> np.ndarray:
        return self.policy.outputs(observations)

    def linearize(self, observations: np.ndarray, threads: int = 1) -> Jacobian:
        return self.policy.linearize(observations, threads)
