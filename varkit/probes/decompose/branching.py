"""Rollouts from restored states, with common random numbers and random stopping.

Late steps cost as much as early ones and tell less. So all rollouts of a state are cut at a random
level, and the value function stands in for the rest. Level k is reached with probability 2^-k. For any
statistic f, the sum over the levels reached of 2^k (f_k - f_{k-1}) has the mean of the uncut f, however
wrong the value function is.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from varkit.core.seeding import draw_seeds
from varkit.episodes.rollout import advance, draw
from varkit.policies import emitted
from varkit.probes.decompose.exploring import Exploration, ratios
from varkit.probes.decompose.models import Models
from varkit.probes.subject import Subject

MAX_LEVELS = 48
FIRST_CUTS = (0.3, 0.6, 1.1)
"""In units of 1 / (1 - gamma) steps. After these, the chance to go on falls as fast as the discount."""


def cut_steps(gamma: float, horizon: int) -> np.ndarray:
    """The number of steps after which each level ends. The last cuts nothing."""
    if gamma == 1:
        return np.array([horizon])
    later = FIRST_CUTS[-1] + np.log(2) * np.arange(1, MAX_LEVELS)
    cuts = np.unique(np.maximum(np.round(np.append(FIRST_CUTS, later) / (1 - gamma)), 1))
    return np.append(cuts[cuts < horizon].astype(int), horizon)


def expected_steps(remaining: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """The mean length of a rollout that would otherwise take `remaining` steps."""
    return np.interp(
        remaining, [0, *cuts], [0, *np.cumsum(np.diff(cuts, prepend=0) * 0.5 ** np.arange(len(cuts)))]
    )


def draw_depths(count: int, cuts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.minimum(rng.geometric(0.5, count), len(cuts)) - 1


def level_weights(depths: np.ndarray) -> np.ndarray:
    """(levels, n): the coefficient of each f_k in the telescoping sum.

    >>> level_weights(np.array([0, 2])).T
    array([[ 1.,  0.,  0.],
           [-1., -2.,  4.]])
    """
    level = np.arange(depths.max() + 2)[:, None]
    return -np.diff(np.where(level <= depths, 2.0**level, 0), axis=0) + 0.0


def branch(
    subject: Subject,
    models: Models,
    snapshots: Sequence[Any],
    times: np.ndarray,
    actions: np.ndarray,
    streams: int,
    depths: np.ndarray,
    rng: np.random.Generator,
    exploration: Exploration | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Both signals, cut at each level: (2, levels, n, M, R), for n states and their actions (n, M, ...).

    Stream r of a state gives the same policy and environment noise to all its actions, and to nothing else.
    Also gives the likelihood ratio of each rollout's later actions up to each cut, (levels, n, M, R).
    """
    simulator, policy, gamma = subject.simulator, subject.agent.policy, subject.gamma
    (n, m), cuts = actions.shape[:2], cut_steps(gamma, subject.horizon)[: depths.max() + 1]
    state, _, stream = (index.ravel() for index in np.indices((n, m, streams)))
    stream = stream + streams * state
    observations = simulator.restore(
        [snapshots[i] for i in state.tolist()], draw_seeds(rng, n * streams)[stream]
    )
    observations, chosen = (
        observations.astype(np.float32),
        actions.reshape(n * m, *actions.shape[2:]).repeat(streams, 0),
    )

    slots, now = np.arange(len(state)), times[state]
    values = models.critic(observations, now)
    sums = np.repeat([[0.0], [0.0], [1.0]], len(slots), axis=1)  # The return, GAE and the ratio.
    signals, level = np.empty((3, len(cuts), len(slots))), 0
    for k in range(cuts[-1]):
        step = advance(simulator, slots, emitted(policy.family, chosen), now)
        observations, now = step.observations.astype(np.float32), now + 1
        alive = ~(step.terminated | step.truncated)
        following = models.critic(observations, now) * (~step.terminated if models.bootstrap else alive)
        sums[0, slots] += gamma**k * step.rewards
        sums[1, slots] += (gamma * models.gae_lambda) ** k * (step.rewards + gamma * following - values)
        if k + 1 == cuts[level]:
            signals[:, level] = sums
            signals[0, level, slots] += gamma ** (k + 1) * models.value(observations, now) * alive
            alive &= depths[state[slots]] > level
            level += 1
        values = following
        if not alive.all():
            slots, observations, now, values = (x[alive] for x in (slots, observations, now, values))
            if not len(slots):
                break
        first, last = stream[slots[0]] // streams * streams, (state[slots[-1]] + 1) * streams
        noise = policy.family.noise(rng, last - first)[stream[slots] - first]
        outputs = policy.outputs(observations)
        tilted = exploration.tilt(outputs, now) if exploration else outputs
        chosen = draw(policy.family, tilted, noise, now)
        if exploration:
            sums[2, slots] *= ratios(exploration.family, outputs, tilted, chosen)
    signals[:, level:] = sums[:, None]
    signals = signals.reshape(3, len(cuts), n, m, streams)
    return signals[:2], signals[2]
