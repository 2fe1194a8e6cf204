"""Returns, GAE and standardising, for episodes stored end to end."""

from collections.abc import Callable

import numpy as np

from varkit.episodes.trajectories import Trajectories

Critic = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""(observations, time steps) -> values."""


def discounted_sums(x: np.ndarray, steps_left: np.ndarray, discount: float) -> np.ndarray:
    """y_t = sum_k discount^k x_{t+k}, for k = 0 .. steps_left[t].

    Each pass doubles the span that y_t covers, and never reads past the end of an episode.

    >>> discounted_sums(np.ones(5), np.array([2, 1, 0, 1, 0]), 0.5)
    array([1.75, 1.5 , 1.  , 1.5 , 1.  ])
    """
    y, span, longest = x.astype(np.float64), 1, steps_left.max()
    while span <= longest:
        y[:-span] += np.where(steps_left[:-span] >= span, discount**span * y[span:], 0)
        span *= 2
    return y


def discounted_returns(data: Trajectories, gamma: float) -> np.ndarray:
    """The discounted reward from each step to the end of its episode."""
    return discounted_sums(data.rewards, data.steps_left, gamma)


def td_errors(
    data: Trajectories, values: np.ndarray, gamma: float, bootstrap: Critic | None = None
) -> np.ndarray:
    """delta_t = r_t + gamma V(x_{t+1}) - V(x_t), from `values` = V(x_t).

    After an episode's last step V is 0, unless a time limit alone ended it and `bootstrap` gives a value.
    """
    following = np.append(values[1:], 0.0)
    last = 0.0 if bootstrap is None else bootstrap(data.last_observations, data.lengths)
    following[data.offsets[1:] - 1] = np.where(data.terminated, 0.0, last)
    return data.rewards + gamma * following - values


def gae(
    data: Trajectories, values: np.ndarray, gamma: float, gae_lambda: float, bootstrap: Critic | None = None
) -> np.ndarray:
    """sum_k (gamma lambda)^k delta_{t+k}. At lambda = 1 without bootstrapping: the return minus V(x_t)."""
    return discounted_sums(td_errors(data, values, gamma, bootstrap), data.steps_left, gamma * gae_lambda)


def time_left(times: np.ndarray, gamma: float, horizon: int) -> np.ndarray:
    """The discounted time that is left, as a fraction of a whole episode's. Past the horizon, none."""
    times = np.minimum(times, horizon)
    if gamma == 1:
        return 1 - times / horizon
    return (1 - gamma ** (horizon - times)) / (1 - gamma**horizon)


def mean_and_spread(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What standardises x along its first axis. A spread that is only rounding counts as 1.

    >>> x = np.full(2048, 100.1, np.float32)
    >>> mean, spread = mean_and_spread(x)
    >>> float(np.abs((x - mean) / spread).max())
    0.0
    """
    mean = x.mean(axis=0, dtype=np.float64)
    spread = np.sqrt(np.square(x - mean).mean(axis=0))
    return mean, np.where(spread > 1e-6 * np.abs(mean) + 1e-30, spread, 1.0)
