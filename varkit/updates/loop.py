"""The training loop: collect a batch, weigh its steps, update. It trains a run, or several forks at once.

A `Collector` gives whole episodes or streams. A fork's numbers never depend on the forks beside it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import NamedTuple, Protocol

import numpy as np

from varkit.core.errors import Diverged
from varkit.core.seeding import named_rng
from varkit.episodes.rollout import LARGEST
from varkit.episodes.trajectories import Trajectories
from varkit.estimators import Batch, PolicyGradient, Weights, needs_of
from varkit.policies import MLPPolicy
from varkit.updates import ppo, trust_region
from varkit.updates.settings import UpdateSettings
from varkit.updates.stack import Generators, Samples, Stack, Update, UpdateRule

LARGEST_LOG_STD = 30
SPANS = 8
"""The equal spans of a fork's steps over which its training episodes are averaged."""


@dataclass
class Log:
    """How a fork's training went."""

    steps: int
    episodes: list[tuple[int, float, float]] = field(default_factory=list)
    updates: list[tuple[float, float, float]] = field(default_factory=list)

    def episode(self, steps: int, total: float, length: float) -> None:
        """An episode, or a batch's mean one, that ended when the fork had taken `steps` steps."""
        self.episodes.append((min((steps - 1) * SPANS // self.steps, SPANS - 1), float(total), float(length)))

    def update(self, kl: float, clip_fraction: float, critic_error: float) -> None:
        self.updates.append((kl, clip_fraction, critic_error))

    @property
    def curve(self) -> np.ndarray:
        """(SPANS,): the mean return of the episodes that ended in each span; NaN where none did."""
        spans, totals, _ = np.reshape(self.episodes, (-1, 3)).T
        with np.errstate(invalid="ignore"):
            return np.divide(*(np.bincount(spans.astype(int), x, SPANS) for x in (totals, None)))

    @property
    def last_length(self) -> float | None:
        """The mean length of the last quarter of its episodes."""
        last = self.episodes[3 * len(self.episodes) // 4 :]
        return float(np.mean([length for *_, length in last])) if last else None

    @property
    def medians(self) -> np.ndarray:
        """(3,): over its updates, of the KL divergence, the clipped fraction and the critic's error."""
        columns = [x[np.isfinite(x)] for x in np.reshape(self.updates, (-1, 3)).T]
        return np.array([np.median(x) if len(x) else np.nan for x in columns])


class Trained(NamedTuple):
    policy: MLPPolicy
    log: Log
    diverged: bool = False
    """Whether its parameters or its actions became NaN or huge. It then has its last moderate parameters."""


@dataclass(eq=False)
class Fork:
    """One of the agents that train together. Its networks are a row of a `Stack`."""

    seed: int
    estimator: PolicyGradient | None
    """None is GAE under the stack's critic, which is worked out for all such forks at once."""
    log: Log
    updates: int = 0
    fault: Exception | None = None
    """Why it has diverged, if it has. Its parameters then stay as they were."""


class Rollout(NamedTuple):
    """The next batch of each fork of a stack."""

    forks: Sequence[Fork]
    stack: Stack
    settings: Sequence[UpdateSettings]
    rngs: Generators
    """For the update."""
    samples: Samples
    """Their weights are GAE under the stack's critic, or 0 if it has none."""
    batch: Callable[[int], Batch]
    """One fork's steps, as its estimator gets them."""
    order: np.ndarray | slice
    """The row of such a batch for each of the samples."""


class Iteration(NamedTuple):
    """One pass of the loop."""

    rollout: Rollout
    weights: list[Weights | None]
    """From each fork's estimator."""
    before: np.ndarray
    """The stack's parameters before the update."""
    updates: list[Update]
    seconds: tuple[float, float, float]
    """To sample, to weigh and to update."""


class Collector(Protocol):
    """Samples for some forks, and keeps all that they need to go on."""

    def __iter__(self) -> Iterator[Rollout]:
        """Each batch is sampled after the last one's update."""

    def updated(self, iteration: Iteration) -> None:
        """Take note of an update."""

    def trained(self) -> list[Trained]:
        """The forks as they are now."""


def learn(collector: Collector) -> Iterator[Iteration]:
    """Train until the collector has no more batches."""
    started = perf_counter()
    for rollout in collector:
        sampled = perf_counter()
        weights = [_weigh(rollout, index) for index in range(len(rollout.forks))]
        samples = _weighted(rollout, weights)
        weighed = perf_counter()

        before = rollout.stack.parameters.copy()
        updates = rule_of(rollout.settings[0])(rollout.stack, samples, rollout.settings, rollout.rngs)
        _undo_divergence(rollout, before)
        for fork in rollout.forks:
            fork.updates += 1
        seconds = sampled - started, weighed - sampled, perf_counter() - weighed
        iteration = Iteration(rollout, weights, before, updates, seconds)
        collector.updated(iteration)
        yield iteration
        started = perf_counter()


def train_forks(collector: Collector) -> list[Trained]:
    """A fork that diverges stops alone. A fault of the task stops them all."""
    with np.errstate(all="ignore"):  # A wild setting may overflow.
        for _ in learn(collector):
            pass
    return collector.trained()


def rule_of(settings: UpdateSettings) -> UpdateRule:
    return trust_region.update if settings.trust_region else ppo.update


def _weigh(rollout: Rollout, index: int) -> Weights | None:
    """One fork's weights. None leaves it those that its samples have."""
    fork, region = rollout.forks[index], rollout.settings[index].trust_region
    if fork.estimator is None or fork.fault:
        return None
    batch = rollout.batch(index)
    try:
        weights, fork.estimator = fork.estimator.weigh(batch, named_rng(fork.seed, "fit", fork.updates + 1))
        batch.check(weights)
    except Diverged as error:
        fork.fault = error
        return None
    if rollout.stack.critic and fork.updates == 0 and needs_of(fork.estimator).earlier_batch:
        # It has had no batch to learn from, where the agent's own critic has had many.
        own = np.empty(len(batch.trajectories))
        own[rollout.order] = rollout.samples.weights[index]
        return Weights(own, family=weights.family)
    if region and region.skip_equal_episodes and all_equal(batch.trajectories):
        return Weights(np.zeros(len(batch.trajectories)), values=weights.values)
    return weights


def all_equal(data: Trajectories) -> bool:
    """Whether several episodes all got the same rewards, as on a solved CartPole."""
    if data.streams is not None:
        return not (data.terminated.any() or np.ptp(data.rewards))
    if len(data.lengths) == 1 or np.ptp(data.lengths):
        return False
    return not np.ptp(data.rewards.reshape(len(data.lengths), -1), axis=0).any()


def _weighted(rollout: Rollout, weights: Sequence[Weights | None]) -> Samples:
    """The rollout's samples with the estimators' weights. The forks of a stack score in one way."""
    samples, order = rollout.samples, rollout.order
    if not any(weights):
        return samples
    factors, correction, family = samples.weights.copy(), None, None
    for fork, own in enumerate(weights):
        if own is None:
            continue
        factors[fork], family = own.weights[order], own.family
        if own.correction is not None:
            if correction is None:
                correction = np.zeros((len(weights), *own.correction.shape))
            correction[fork] = own.correction[order]
    return samples._replace(weights=factors, correction=correction, family=family)


def _undo_divergence(rollout: Rollout, before: np.ndarray) -> None:
    stack = rollout.stack
    sizes = np.abs(stack.parameters).max(axis=1).tolist()
    spreads = np.abs(stack.log_std).max(axis=(1, 2), initial=0).tolist()
    for index, fork in enumerate(rollout.forks):
        # A weight may be large already, to make up for the scale of its input.
        moderate = sizes[index] < LARGEST or sizes[index] < 2 * np.abs(before[index]).max()
        if not fork.fault and not (moderate and spreads[index] <= LARGEST_LOG_STD):
            fork.fault = Diverged("the update gave NaN or huge parameters: try smaller steps")
        if fork.fault:
            stack.parameters[index] = before[index]
