"""The natural-gradient step and its line search, on flat vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

BACKTRACK = 0.8
OUTCOMES = ("accepted", "kl-exceeded", "no-gain", "zero-gradient", "bad-curvature")
"""How an update ends. All but the first leave the parameters as they were."""

Product = Callable[[np.ndarray], np.ndarray]


class Search(NamedTuple):
    """Where a line search ended."""

    parameters: np.ndarray
    outcome: str
    trials: int = 0
    kl: float = 0.0


def conjugate_gradient(product: Product, b: np.ndarray, steps: int) -> tuple[np.ndarray, float]:
    """x near A^-1 b, and x' A x. It stops at convergence, or at a direction without positive curvature."""
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    size = first = float(b @ b)
    curvature = 0.0
    for _ in range(steps):
        image = product(direction)
        if not 0 < (along := float(direction @ image)) < np.inf:
            break
        x += size / along * direction
        residual -= size / along * image
        # The directions are A-orthogonal, so x' A x is a sum over them and needs no further product.
        curvature += size * size / along
        size, previous = float(residual @ residual), size
        if size <= 1e-14 * first:
            break
        direction = residual + size / previous * direction
    return x, curvature


def natural_step(
    fisher: Product, gradient: np.ndarray, max_kl: float, steps: int, damping: float
) -> np.ndarray | str:
    """The step along F^-1 g whose quadratic KL is `max_kl`, or the reason why there is none.

    >>> natural_step(lambda v: v * [1, 4], np.ones(2), 0.01, 10, 0.0).round(6)
    array([0.126491, 0.031623])
    """
    if not gradient.any():
        return "zero-gradient"
    unit = gradient / np.abs(gradient).max()
    x, curvature = conjugate_gradient(lambda v: fisher(v) + damping * v, unit, steps)
    return x * np.sqrt(2 * max_kl / curvature) if 0 < curvature < np.inf else "bad-curvature"


def line_search(
    evaluate: Callable[[np.ndarray], tuple[float, float]],
    parameters: np.ndarray,
    step: np.ndarray,
    max_kl: float,
    trials: int,
    factor: float = BACKTRACK,
) -> Search:
    """The first of step, 0.8 step, ... within the limit and with a gain. `evaluate` gives (gain, KL)."""
    for trial in range(trials):
        candidate = (parameters + factor**trial * step).astype(parameters.dtype)
        gain, kl = evaluate(candidate)
        if kl <= max_kl and gain > 0:
            return Search(candidate, "accepted", trial + 1, kl)
    return Search(parameters, "no-gain" if kl <= max_kl else "kl-exceeded", trials)


def full_step(
    evaluate: Callable[[np.ndarray], tuple[float, float]], parameters: np.ndarray, step: np.ndarray
) -> Search:
    """The whole step, whatever its gain and its KL, unless it is so wild that the KL overflows."""
    candidate = (parameters + step).astype(parameters.dtype)
    _, kl = evaluate(candidate)
    return Search(candidate, "accepted", 1, kl) if np.isfinite(kl) else Search(parameters, "kl-exceeded", 1)


def mean_cosine(steps: np.ndarray, fisher: Product) -> float:
    """rho: the mean Fisher cosine between distinct rows of `steps`, leaving out those that are zero.

    The mean of K steps, each with a KL of delta, has a KL of delta (1/K + (1 - 1/K) rho) to second order.
    """
    steps = steps[steps.any(axis=1)]
    if len(steps) < 2:
        return np.nan
    gram = steps @ np.array([fisher(step) for step in steps]).T
    cosines = gram / np.sqrt(np.outer(np.diag(gram), np.diag(gram)))
    return float(cosines[~np.eye(len(steps), dtype=bool)].mean())
