"""Finite Markov decision processes, solved by dynamic programming."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gymnasium import spaces
from scipy.special import ndtri, softmax

from varkit.policies import MLPPolicy
from varkit.problems.protocol import Problem, check_settings, check_times
from varkit.problems.signal import Signal
from varkit.problems.terms import Grid, linear_scores


@dataclass(frozen=True, eq=False)
class FiniteDynamics:
    """S states and A actions. A step has S + 1 outcomes: a next state or, last, termination in place."""

    initial: np.ndarray
    """(S,) probabilities."""
    transitions: np.ndarray
    """(S, A, S + 1) probabilities."""
    rewards: np.ndarray
    """(S, A, S + 1): the mean reward, given the outcome."""
    reward_std: float
    """Of the normal noise that is added to each reward."""

    draws = 2

    def make_spaces(self) -> tuple[spaces.Discrete, spaces.Discrete]:
        states, actions, _ = self.transitions.shape
        return spaces.Discrete(states), spaces.Discrete(actions)

    def start(self, uniforms: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.cumsum(self.initial)[:-1], uniforms[0], side="right")

    def advance(
        self, states: np.ndarray, actions: np.ndarray, uniforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        size = len(self.initial)
        pairs = np.ravel_multi_index((states, actions.ravel()), self.transitions.shape[:2])
        outcomes = (self._thresholds.take(pairs, axis=1) <= uniforms[0]).sum(0)
        rewards = self.rewards.take(pairs * (size + 1) + outcomes) + self.reward_std * ndtri(uniforms[1])
        terminated = outcomes == size
        return np.where(terminated, states, outcomes), rewards, terminated

    def observe(self, states: np.ndarray) -> np.ndarray:
        return np.eye(len(self.initial), dtype=np.float32).take(states, axis=0)

    @cached_property
    def _thresholds(self) -> np.ndarray:
        """(S, S A): the cumulative probabilities of the outcomes, for each pair of state and action."""
        return np.cumsum(self.transitions, axis=-1)[..., :-1].reshape(-1, len(self.initial)).T.copy()


@dataclass(frozen=True, eq=False)
class FiniteProblem(Problem):
    """A softmax policy, linear in the one-hot state, in a finite MDP."""

    name: str
    gamma: float
    horizon: int
    policy: MLPPolicy
    dynamics: FiniteDynamics

    def __post_init__(self) -> None:
        check_settings(self.gamma, self.horizon)

    @property
    def episode_length(self) -> float:
        return float(self.visits.sum())

    @property
    def episode_return(self) -> float:
        rewards = np.vecdot(self.dynamics.transitions, self.dynamics.rewards)
        return float(self.visits.sum(0) @ np.vecdot(self._probabilities, rewards))

    def value(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        values = np.vecdot(self._probabilities, self._action_values)
        return values[check_times(times, self.horizon), np.argmax(observations, axis=-1)]

    def action_value(self, observations: np.ndarray, times: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self._action_values[
            check_times(times, self.horizon), np.argmax(observations, axis=-1), actions
        ]

    def rules(self, signal: Signal, times: Sequence[int]) -> Sequence[Iterable[Grid]]:
        pi = self._probabilities
        observations, actions = np.eye(len(pi)), np.indices(pi.shape)[1]
        scores = linear_scores(observations, np.eye(pi.shape[1]) - pi[:, None])
        mean, variance = self.moments(signal)
        return [
            [Grid(t, observations, self.visits[t], actions, pi, scores, mean[t], variance[t]) for t in times]
        ]

    @cached_property
    def _probabilities(self) -> np.ndarray:
        """pi(a | s), (S, A)."""
        [(weights, bias)] = self.policy.layers
        return softmax(weights.astype(np.float64) + bias, axis=-1)

    @cached_property
    def visits(self) -> np.ndarray:
        """P(an episode is in state s at time t), (horizon, S)."""
        chain = np.einsum("sa,san->sn", self._probabilities, self.dynamics.transitions[..., :-1])
        visits = [self.dynamics.initial]
        for _ in range(self.horizon - 1):
            visits.append(visits[-1] @ chain)
        return np.array(visits)

    @cached_property
    def _action_values(self) -> np.ndarray:
        return self.moments(Signal())[0]

    def moments(self, signal: Signal) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of Y given (t, s, a), each (horizon + 1, S, A) and 0 at the horizon.

        They follow backwards in time from those of Y given the next state, by the law of total variance:
        Y_t = r_t + gamma c_t+1 - c_t + gamma lambda Y_t+1.
        """
        pi, dynamics, decay = self._probabilities, self.dynamics, self.gamma * signal.gae_lambda
        critic = [signal.values(np.eye(len(pi)), t, self.horizon) for t in range(self.horizon + 1)]
        mean, variance = np.zeros((2, self.horizon + 1, *pi.shape))
        for t in reversed(range(self.horizon)):
            next_mean, next_variance = mixture(pi, mean[t + 1], variance[t + 1])
            future = np.append(self.gamma * critic[t + 1] + decay * next_mean, 0)
            mean[t], variance[t] = mixture(
                dynamics.transitions,
                dynamics.rewards + future - critic[t][:, None, None],
                dynamics.reward_std**2 + np.append(decay**2 * next_variance, 0),
            )
        return mean, variance


def mixture(weights: np.ndarray, means: np.ndarray, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of a mixture whose components lie along the last axis."""
    mean = np.vecdot(weights, means)
    return mean, np.vecdot(weights, variances + (means - mean[..., None]) ** 2)
