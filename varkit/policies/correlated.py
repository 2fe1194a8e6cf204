"""A Gaussian with a full covariance."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from varkit.policies.families import floats_of, joined, require_resolved


@dataclass(frozen=True)
class CorrelatedGaussian:
    """Normal actions (..., size) = mean + L z, where L = diag(d) U and U is lower triangular with ones.

    eta is the means, then log d, then U's entries below the diagonal, row by row. Where those are 0, d is the
    standard deviations.
    """

    size: int

    def fits(self, action_space: spaces.Space) -> bool:
        return floats_of(action_space) == self.size

    def _below(self, outputs: np.ndarray) -> np.ndarray:
        matrix = np.zeros((*outputs.shape[:-1], self.size, self.size))
        matrix[(..., *np.tril_indices(self.size, -1))] = outputs[..., 2 * self.size :]
        return matrix

    def split(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and L, in float64."""
        mean, logs = (outputs[..., i : i + self.size].astype(np.float64) for i in (0, self.size))
        return mean, np.exp(logs)[..., None] * (np.eye(self.size) + self._below(outputs))

    def noise(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return rng.standard_normal((*shape, self.size), dtype=np.float32)

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        mean, factor = self.split(outputs)
        require_resolved(mean, _diagonal(factor))
        return mean + (factor @ noise[..., None])[..., 0]

    def standardized(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        mean, factor = self.split(outputs)
        return (_inverse(factor) @ (actions - mean)[..., None])[..., 0]

    def pathwise(self, outputs: np.ndarray, actions: np.ndarray | None, slope: np.ndarray) -> np.ndarray:
        _, factor = self.split(outputs)
        z = np.zeros_like(slope) if actions is None else self.standardized(outputs, actions)
        by_mean = (slope[..., None, :] @ _inverse(factor))[..., 0, :]
        return self._pulled(factor, by_mean, by_mean[..., :, None] * z[..., None, :])

    def _pulled(self, factor: np.ndarray, by_mean: np.ndarray, by_factor: np.ndarray) -> np.ndarray:
        """A derivative with respect to eta, from those with respect to the mean and L."""
        by_unit = _diagonal(factor)[..., None] * by_factor
        return joined(by_mean, (by_factor * factor).sum(-1), by_unit[(..., *np.tril_indices(self.size, -1))])

    def log_prob(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        z, logs = self.standardized(outputs, actions), outputs[..., self.size : 2 * self.size]
        return -(z * z / 2 + logs + np.log(2 * np.pi) / 2).sum(-1)

    def score(self, outputs: np.ndarray, actions: np.ndarray) -> np.ndarray:
        z = self.standardized(outputs, actions)
        return self.pathwise(outputs, actions, z) - self.entropy_gradient(outputs)

    def kl(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        mean, factor = self.split(old)
        ratio, shift = _inverse(self.split(new)[1]) @ factor, self.standardized(new, mean)
        return (((ratio**2).sum(-1) + shift**2 - 1) / 2 - np.log(_diagonal(ratio))).sum(-1)

    def fisher(self, outputs: np.ndarray, change: np.ndarray) -> np.ndarray:
        """The metric is |L^-1 d mean|^2 + |A|^2 + |diag A|^2, where A = L^-1 dL."""
        (_, factor), size = self.split(outputs), self.size
        inverse = _inverse(factor)
        moved = change[..., size : 2 * size, None] * factor + _diagonal(factor)[..., None] * self._below(
            change
        )
        by_mean = inverse.swapaxes(-1, -2) @ (inverse @ change[..., :size, None])
        by_factor = inverse.swapaxes(-1, -2) @ (inverse @ moved * (1 + np.eye(size)))
        return self._pulled(factor, by_mean[..., 0], by_factor)

    def entropy_gradient(self, outputs: np.ndarray) -> np.ndarray:
        counts = [self.size, self.size, outputs.shape[-1] - 2 * self.size]
        return np.broadcast_to(np.repeat([0.0, 1.0, 0.0], counts), outputs.shape)


def _diagonal(matrices: np.ndarray) -> np.ndarray:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def _inverse(lower: np.ndarray) -> np.ndarray:
    """By substitution, which leaves exact zeros above the diagonal, and raises nothing at a wild step."""
    inverse = np.zeros_like(lower)
    for i, unit in enumerate(np.eye(lower.shape[-1])):
        known = (lower[..., i, None, :i] @ inverse[..., :i, :])[..., 0, :]
        inverse[..., i, :] = (unit - known) / lower[..., i, i, None]
    return inverse
