"""Unbiased quadratic forms at one state, from M actions with R rollouts each.

With q_i = E[Y | x, a_i], all that matters at a state is a quadratic form in q, weighted by the scores'
Gram matrix G_ij = u_i . u_j. `products` estimates L = q q'; a design turns G and L into expectations
over actions. Leading axes broadcast, and the last one or two are the actions.
"""

from dataclasses import dataclass

import numpy as np


def products(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From signals (..., M, R): L, unbiased for q q', and each action's variance over rollouts.

    L = mean(y) mean(y)' - C / R averages Y_ir Y_jr' over distinct streams r and r'. So it is unbiased
    even when the actions share each stream's random numbers.
    """
    streams = y.shape[-1]
    mean = y.mean(axis=-1)
    centred = y - mean[..., None]
    covariance = centred @ centred.swapaxes(-1, -2) / (streams - 1)
    return outer(mean, mean) - covariance / streams, diagonal(covariance)


def outer(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """(a b' + b a') / 2."""
    product = a[..., :, None] * b[..., None, :]
    return (product + product.swapaxes(-1, -2)) / 2


def diagonal(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("...ii->...i", matrix)


@dataclass(frozen=True)
class Sampled:
    """M >= 4 actions drawn independently from the policy."""

    def mean(self, x: np.ndarray) -> np.ndarray:
        return x.mean(axis=-1)

    def advantages2(self, products: np.ndarray) -> np.ndarray:
        """Unbiased for (q_i - V)^2: the mean of (q_i - q_k)(q_i - q_n) over distinct k, n other than i."""
        m, own = products.shape[-1], diagonal(products)
        rows = products.sum(axis=-1) - own
        return own - 2 * rows / (m - 1) + (rows.sum(axis=-1, keepdims=True) - 2 * rows) / ((m - 1) * (m - 2))

    def mean_norm2(self, gram: np.ndarray, products: np.ndarray) -> np.ndarray:
        """Unbiased for |E_a (q - V) u|^2: the mean of G_ij (q_i - q_k)(q_j - q_n), all indices distinct."""
        m = gram.shape[-1]
        g, q = (x * (1 - np.eye(m)) for x in (gram, products))
        g_rows, q_rows = g.sum(axis=-1), q.sum(axis=-1)
        pairs = np.einsum("...ij,...ij->...", g, q) + g_rows.sum(axis=-1) * q_rows.sum(axis=-1) / (
            (m - 1) * (m - 2)
        )
        return (pairs - 2 * np.einsum("...i,...i->...", g_rows, q_rows) / (m - 2)) / (m * (m - 3))


@dataclass(frozen=True, eq=False)
class Enumerated:
    """Every discrete action once. The same three expectations are then exact sums."""

    probabilities: np.ndarray
    """(n, M)."""

    def mean(self, x: np.ndarray) -> np.ndarray:
        return (self.probabilities * x).sum(axis=-1)

    def _centred(self, products: np.ndarray) -> np.ndarray:
        """(q - V)(q - V)'."""
        with_value = np.einsum("...ij,...j->...i", products, self.probabilities)
        return (
            products
            - with_value[..., None]
            - with_value[..., None, :]
            + self.mean(with_value)[..., None, None]
        )

    def advantages2(self, products: np.ndarray) -> np.ndarray:
        return diagonal(self._centred(products))

    def mean_norm2(self, gram: np.ndarray, products: np.ndarray) -> np.ndarray:
        weighted = self._centred(products) * outer(self.probabilities, self.probabilities)
        return np.einsum("...ij,...ij->...", gram, weighted)


Design = Sampled | Enumerated


def state_forms(
    design: Design, gram: np.ndarray, fisher: np.ndarray, y: np.ndarray, levels: np.ndarray, phi: np.ndarray
) -> dict[str, np.ndarray]:
    """One signal's quantities at n states, each (blocks, n).

    gram (blocks, n, M, M); fisher = E_a |u|^2 (blocks, n); y (levels, n, M, R) is the signal less the state
    baseline b, cut at each level; `levels` (levels, n) mixes the cuts; phi (n, M) is the action baseline
    less b.
    """
    squares, variances = products(y)
    squares, variances, mean = (
        np.einsum("ln,ln...->n...", levels, x) for x in (squares, variances, y.mean(axis=-1))
    )
    controls, norms = outer(phi, phi), diagonal(gram)
    ideal = design.mean(norms * design.advantages2(squares))

    # b* - V = Cov(q, w) / F, and moving a block's baseline by that changes its term by this form in w - F.
    spread, total = norms - fisher[..., None], np.maximum(fisher.sum(axis=0), 1e-150)
    whole = spread.sum(axis=0) / total[:, None]
    shift = fisher[..., None, None] * outer(whole, whole) - 2 * outer(whole, spread)
    return {
        "noise": design.mean(norms * variances),
        "left_by_state": design.mean(norms * diagonal(squares)),
        "left_by_ideal": ideal,
        "left_by_optimal": ideal + design.mean_norm2(shift, squares),
        "mean2": design.mean_norm2(gram, squares),
        "residual_mean2": design.mean_norm2(gram, squares - 2 * outer(mean, phi) + controls),
        "control_mean2": design.mean_norm2(gram, controls),
    }
