"""Finite states with bounded continuous actions, solved through the corners of the actions' box."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from gymnasium import spaces
from numpy.polynomial.legendre import leggauss
from scipy.stats import norm

from varkit.policies import MLPPolicy
from varkit.problems.finite import FiniteDynamics, FiniteProblem, mixture
from varkit.problems.protocol import Problem, check_settings, check_times
from varkit.problems.signal import Signal
from varkit.problems.terms import Grid, linear_scores

ORDERS = (24, 36)
"""Gauss-Legendre nodes on each of an action's three stretches: below, within and above its bounds."""
FAR = 9.0
"""Standard deviations past which the stretches outside the bounds end."""


def corner_chances(actions: np.ndarray) -> np.ndarray:
    """(..., 2) -> (..., 4): the nearer a corner of the box is to the clipped action, the likelier."""
    up = (np.clip(actions, -1, 1).astype(np.float64) + 1) / 2
    first, second = (np.stack([1 - up[..., i], up[..., i]], axis=-1) for i in range(2))
    return (first[..., :, None] * second[..., None, :]).reshape(*actions.shape[:-1], 4)


@dataclass(frozen=True, eq=False)
class BoundedDynamics:
    """An action in [-1, 1]^2 draws a corner, which is one of a finite MDP's four actions."""

    corners: FiniteDynamics

    draws = 3

    def make_spaces(self) -> tuple[spaces.Discrete, spaces.Box]:
        return self.corners.make_spaces()[0], spaces.Box(-1, 1, (2,))

    def start(self, uniforms: np.ndarray) -> np.ndarray:
        return self.corners.start(uniforms)

    def advance(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        drawn = (corner_chances(actions).cumsum(axis=1)[:, :-1] <= uniforms[2][:, None]).sum(axis=1)
        return self.corners.advance(states, drawn, uniforms)

    def observe(self, states: np.ndarray) -> np.ndarray:
        return self.corners.observe(states)


@dataclass(frozen=True, eq=False)
class BoundedProblem(Problem):
    """A Gaussian policy, linear in the one-hot state. Its states move as under a softmax over the corners."""

    name: str
    gamma: float
    horizon: int
    policy: MLPPolicy
    dynamics: BoundedDynamics

    def __post_init__(self) -> None:
        check_settings(self.gamma, self.horizon)

    @property
    def episode_length(self) -> float:
        return self._finite.episode_length

    @property
    def episode_return(self) -> float:
        return self._finite.episode_return

    def value(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self._finite.value(observations, times)

    def action_value(self, observations: np.ndarray, times: np.ndarray, actions: np.ndarray) -> np.ndarray:
        values = self._finite.moments(Signal())[0][
            check_times(times, self.horizon), np.argmax(observations, axis=-1)
        ]
        return np.vecdot(corner_chances(actions), values)

    def rules(self, signal: Signal, times: Sequence[int]) -> Sequence[Iterable[Grid]]:
        moments = self._finite.moments(signal)

        def grids(order: int) -> Iterable[Grid]:
            z, probabilities = self._nodes(order)
            actions, states = self._mean[:, None] + self._std * z, np.eye(len(z))
            scores = np.concatenate([linear_scores(states, z / self._std), z * z - 1], axis=-1)
            for t in times:
                given = mixture(corner_chances(actions), *(x[t][:, None] for x in moments))
                yield Grid(t, states, self._finite.visits[t], actions, probabilities, scores, *given)

        return [grids(order) for order in ORDERS]

    @cached_property
    def _mean(self) -> np.ndarray:
        [(weights, bias)] = self.policy.layers
        return weights.astype(np.float64) + bias

    @cached_property
    def _std(self) -> np.ndarray:
        return np.exp(self.policy.log_std.astype(np.float64))

    def _nodes(self, order: int) -> tuple[np.ndarray, np.ndarray]:
        """Standardised actions (S, m, 2) and their weights (S, m). No stretch spans a bound's kink."""
        x, w = leggauss(order)
        bounds = np.clip((np.array([-1, 1]) - self._mean[..., None]) / self._std[:, None], -FAR, FAR)
        ends = np.pad(bounds, [(0, 0), (0, 0), (1, 1)], constant_values=(-FAR, FAR))
        half = np.diff(ends)[..., None] / 2
        z = (ends[..., :-1, None] + half * (x + 1)).reshape(len(ends), 2, -1)
        weights = (half * w).reshape(z.shape) * norm.pdf(z)
        i, j = np.array(list(product(range(3 * order), repeat=2))).T
        return np.stack([z[:, 0, i], z[:, 1, j]], axis=-1), weights[:, 0, i] * weights[:, 1, j]

    @cached_property
    def _finite(self) -> FiniteProblem:
        z, probabilities = self._nodes(ORDERS[-1])
        chances = np.einsum("sm,smc->sc", probabilities, corner_chances(self._mean[:, None] + self._std * z))
        policy = MLPPolicy.from_layers([(np.log(chances), np.zeros(4))])
        return FiniteProblem(self.name, self.gamma, self.horizon, policy, self.dynamics.corners)
