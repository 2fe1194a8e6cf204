"""What a baseline is fitted on, and what it must answer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from varkit.policies import Policy


@dataclass(frozen=True, eq=False)
class Steps:
    """n steps of whole episodes, each with the target to fit."""

    observations: np.ndarray
    """(n, observation size)."""
    times: np.ndarray
    """(n,): counted from 0 in each episode."""
    actions: np.ndarray
    targets: np.ndarray
    """(n,): the discounted return for a state baseline; what that leaves for an action baseline."""
    policy: Policy
    gamma: float
    horizon: int

    def without(self, rows: slice) -> "Steps":
        names = ("observations", "times", "actions", "targets")
        return replace(self, **{name: np.delete(getattr(self, name), rows, axis=0) for name in names})


class Baseline(Protocol):
    """b(s, t). It never sees the action or the reward of a step that it predicts."""

    def fit(self, steps: Steps, rng: np.random.Generator) -> "Baseline":
        """A new, fitted baseline, which may start from this one. This one must not change."""

    def predict(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        """(n,). Before any fit, zeros will do."""


@runtime_checkable
class FitsFolds(Protocol):
    """A baseline that can fit all its folds at once."""

    def fit_folds(self, steps: Steps, folds: Sequence[slice]) -> list[Baseline]:
        """For each fold, what `fit` would give on all the other rows."""


class Control(NamedTuple):
    values: np.ndarray
    """phi(s, a), (n,)."""
    correction: np.ndarray
    """(n, k): its mean over actions must be d E_a[phi] / d eta, for the policy's outputs eta."""


class ActionBaseline(Protocol):
    """phi(s, a), with the correction that keeps the gradient unbiased."""

    def fit(self, steps: Steps, rng: np.random.Generator) -> "ActionBaseline":
        """A new, fitted baseline, which may start from this one. This one must not change."""

    def control(
        self, policy: Policy, observations: np.ndarray, times: np.ndarray, actions: np.ndarray
    ) -> Control: ...


def sums_of_others(parts: np.ndarray) -> np.ndarray:
    """Row k is the sum of all rows but k. It is not the total less row k, whose rounding would leak in.

    >>> sums_of_others(np.array([1e20, 1.0, 2.0]))[0]
    np.float64(3.0)
    """
    others = np.zeros_like(parts)
    others[1:] += np.cumsum(parts[:-1], axis=0)
    others[:-1] += np.cumsum(parts[:0:-1], axis=0)[::-1]
    return others
