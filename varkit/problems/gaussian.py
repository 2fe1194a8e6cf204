"""Quadratic functions of Gaussian vectors.

A quadratic function of x is a symmetric matrix F, a form: f(x) = (x, 1)' F (x, 1).
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.linalg import block_diag


def with_one(x: np.ndarray) -> np.ndarray:
    """(..., d) -> (..., d + 1), in float64."""
    return np.concatenate([x, np.ones((*x.shape[:-1], 1))], axis=-1)


def apply_form(form: np.ndarray, x: np.ndarray) -> np.ndarray:
    """f(x) for points (..., d), with one form or a form for each point."""
    x = with_one(x)
    return np.einsum("...i,...i->...", np.einsum("...i,...ij->...j", x, form, optimize=form.ndim == 2), x)


def fit_form(x: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The form closest, by least squares, to `values` (n,) at the points x (n, d)."""
    x = with_one(x)
    rows, columns = np.triu_indices(x.shape[1])
    upper = np.zeros((x.shape[1], x.shape[1]))
    upper[rows, columns] = np.linalg.lstsq(x[:, rows] * x[:, columns], values)[0]
    return (upper + upper.T) / 2


def hermite_rule(order: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes (n, size) and weights (n,) for a standard normal, exact to degree 2 order - 1 on each axis.

    Nodes with weights below 1e-20 are left out.
    """
    nodes, weights = (np.array(list(product(axis, repeat=size))) for axis in hermegauss(order))
    weights = weights.prod(1) / weights.prod(1).sum()
    return nodes[weights > 1e-20], weights[weights > 1e-20]


@dataclass(frozen=True, eq=False)
class GaussianMap:
    """A random map from x to y: (y, 1) = matrix (x, 1) + noise, with noise ~ N(0, covariance)."""

    matrix: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(cls, weights: np.ndarray, bias: np.ndarray, std: np.ndarray) -> "GaussianMap":
        """y = weights x + bias + std z, for a standard normal z."""
        matrix = block_diag(weights, 1.0)
        matrix[:-1, -1] = bias
        return cls(matrix, block_diag(np.diag(std**2), 0.0))

    def push(self, moments: np.ndarray) -> np.ndarray:
        """The second moments E[(y, 1) (y, 1)'], from those of x."""
        return self.matrix @ moments @ self.matrix.T + self.covariance

    def mean(self, form: np.ndarray) -> np.ndarray:
        """E[f(y) | x] as a form in x: L' F L + tr(F C), for the matrix L and the covariance C."""
        return self._pull(form, np.trace(form @ self.covariance))

    def variance(self, form: np.ndarray) -> np.ndarray:
        """Var(f(y) | x) as a form in x: 4 L' F C F L + 2 tr(F C F C)."""
        spread = form @ self.covariance @ form
        return self._pull(4 * spread, 2 * np.trace(spread @ self.covariance))

    def _pull(self, form: np.ndarray, constant: float) -> np.ndarray:
        pulled = self.matrix.T @ form @ self.matrix
        pulled[-1, -1] += constant
        return pulled
