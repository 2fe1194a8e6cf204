"""An agent's next update, made many times from one state: on other batches, and under other estimators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import NamedTuple

import numpy as np

from varkit.agents.model import NetworkCritic
from varkit.baselines import FixedCritic
from varkit.config.changes import Change
from varkit.core.errors import UsageError
from varkit.core.memory import row_chunks
from varkit.core.threads import chunks
from varkit.episodes.returns import generalized_advantages
from varkit.episodes.streams import Batching, Streams
from varkit.episodes.trajectories import Trajectories
from varkit.estimators import Batch, PolicyGradient, Weights, needs_of
from varkit.estimators.catalog import changed_estimator
from varkit.estimators.protocol import Values, require_bootstraps
from varkit.policies import MLPPolicy
from varkit.probes.subject import Subject
from varkit.probes.trial.forkers import StreamForker
from varkit.probes.trial.runs import RunForker
from varkit.simulators.protocol import baseline_horizon
from varkit.updates.loop import all_equal, rule_of
from varkit.updates.runs import batch_episodes, batching_of_run
from varkit.updates.settings import OPTIMIZERS, UpdateSettings, run_settings
from varkit.updates.stack import Generators, Samples, Stack

Practice = Callable[[int], list[Batch]]
"""Batches that are never measured, with that `Rule.group_size`."""
STREAMS = 0


class Rule(NamedTuple):
    """How a fork would weigh its next batch, and update."""

    estimator: PolicyGradient
    settings: UpdateSettings
    group_size: int = STREAMS
    """The whole episodes of its batches that share a start state; or `STREAMS`, if it has those."""


class Drawn(NamedTuple):
    episodes: Batch
    """All that were sampled, in the environment's own units."""
    batches: list[Batch]
    """Some of the agent's batches among them, as its estimator gets them."""
    worth: float
    """How many batches all the episodes make."""


def _practised(estimator: PolicyGradient, batches: list[Batch]) -> PolicyGradient:
    for index, batch in enumerate(batches):
        _, estimator = estimator.weigh(batch, np.random.default_rng(index))
    return estimator


def _from_ring(
    streams: Streams, subject: Subject, episodes: int, most: int, rng: np.random.Generator
) -> Drawn:
    """At most `most` batches of streams, in the environment's own units and with no critic."""
    pool = subject.sample(episodes, rng)
    while not streams.fits(pool.trajectories.lengths):
        more = subject.sample(ceil(episodes / 2), rng).trajectories
        pool = replace(pool, trajectories=Trajectories.join([pool.trajectories, more]))
    windows = streams.windows(pool.trajectories.lengths, most, rng)
    pool = replace(pool, horizon=baseline_horizon(subject.simulator, streams.mean_length))
    batches = [replace(pool, trajectories=streams.segments(pool.trajectories, rows)) for rows in windows.rows]
    return Drawn(pool, batches, windows.worth)


@dataclass(frozen=True, eq=False)
class OfRun:
    """A varkit run. Its gradient is the mean over a batch's episodes or, with streams, over its steps."""

    forker: RunForker
    streams: Streams | None
    reward_scale: float = 1.0

    @classmethod
    def of(cls, forker: RunForker, lengths: np.ndarray) -> "OfRun":
        config = forker.config_with({})
        return cls(forker, Streams.of(batching_of_run(config), lengths) if config.streams else None)

    @property
    def _count(self) -> int:
        config = self.forker.config_with({})
        return batch_episodes(config, self.forker.start.episode_length, self.forker.carried(config)[0])

    def episodes_for(self, batches: int, group_size: int = STREAMS) -> int:
        if self.streams and group_size == STREAMS:
            return self.streams.episodes_for(batches)
        return batches * self._count

    def units(self, batch: Batch) -> int:
        return len(batch.trajectories if self.streams else batch.trajectories.lengths)

    def rule(self, change: Change, practice: Practice) -> Rule:
        """What the run has not fitted is first fitted on `practice`. The critic stays the run's if it can."""
        config, old = self.forker.config_with(change), self.forker.start.estimator
        estimator, changed = self.forker.carried(config)
        needs = needs_of(estimator)
        group_size = STREAMS if config.streams else needs.group_size
        if needs.episodes > self._count and group_size == 1:
            raise UsageError(f"it needs {needs.episodes} episodes, and the run's batch has {self._count}")
        has_new_own = estimator.own is not None and estimator.own is not old.own
        if estimator.own and has_new_own and config.streams:
            require_bootstraps(estimator.own, practice(group_size)[0])
        if changed or has_new_own or (estimator.pooled and not old.pooled):
            practised = _practised(estimator, practice(group_size))
            keeps_critic = changed <= {"action_baseline"}
            estimator = replace(practised, fitted=estimator.fitted) if keeps_critic else practised
        return Rule(estimator, run_settings(config), group_size)

    def draw(
        self, subject: Subject, episodes: int, most: int, rng: np.random.Generator, group_size: int
    ) -> Drawn:
        if self.streams and group_size == STREAMS:
            return _from_ring(self.streams, subject, episodes, most, rng)
        count = ceil(self._count / group_size) * group_size
        pool = subject.sample(episodes // self._count * count, rng, group_size=group_size)
        horizon = baseline_horizon(subject.simulator, self.forker.start.episode_length)
        data = pool.trajectories
        parts = chunks(len(data.lengths), count)
        batches = [replace(pool, trajectories=data.select(x.start, x.stop), horizon=horizon) for x in parts]
        return Drawn(pool, batches[:most], len(parts))

    def steps(
        self, rule: Rule, batches: Sequence[Batch], weights: Sequence[Weights], rngs: Generators
    ) -> np.ndarray:
        """(batches, parameters)."""
        start, region, steps = self.forker.start, rule.settings.trust_region, []
        optimizer = OPTIMIZERS.get(self.forker.config_with({}).algo)
        moments = (start.moments or optimizer.start(len(start.policy.parameters))) if optimizer else {}
        for batch, own, rng in zip(batches, weights, rngs, strict=True):
            stack = Stack.of(1, start.policy, optimizer, moments, threads=batch.threads)
            if not (region and all_equal(batch.trajectories)):
                samples = _samples(start.policy, [batch], [own])
                samples = samples._replace(folds=batch.folds(region.folds) if region else ())
                rule_of(rule.settings)(stack, samples, [rule.settings], [rng])
            steps.append(stack.actors[0] - start.policy.parameters)
        return np.array(steps)


@dataclass(frozen=True, eq=False)
class OfLibrary:
    """Another library's agent, with its normaliser frozen. Its gradient is the mean over a batch's steps."""

    forker: StreamForker
    streams: Streams
    fork_steps: int
    """The length of a fork, which decides whether a schedule starts again."""

    @classmethod
    def of(cls, forker: StreamForker, lengths: np.ndarray, fork_steps: int) -> "OfLibrary":
        scaler = forker.learner.scaler
        batching = Batching(forker.learner.n_envs, forker.plan({}, 0, fork_steps).settings(0).n_steps)
        if scaler.returns:
            scale = float(np.sqrt(scaler.returns.var + scaler.epsilon))
            batching = replace(batching, reward_scale=scale, reward_clip=scale * scaler.reward_clip)
        return cls(forker, Streams.of(batching, lengths), fork_steps)

    @property
    def reward_scale(self) -> float:
        return self.streams.batching.reward_scale

    @property
    def _critic(self) -> NetworkCritic:
        """Of normalised inputs, in scaled rewards."""
        learner = self.forker.learner
        return NetworkCritic(learner.critic, learner.critic.layers(learner.critic_parameters), None, 1.0)

    def episodes_for(self, batches: int, group_size: int = STREAMS) -> int:
        return self.streams.episodes_for(batches)

    def units(self, batch: Batch) -> int:
        return len(batch.trajectories)

    def rule(self, change: Change, practice: Practice) -> Rule:
        plan, critic = self.forker.plan(change, 0, self.fork_steps), self._critic
        settings = plan.settings(0)
        if settings.trust_region:  # Its passes train only the critic.
            settings = replace(settings, n_epochs=0)
        estimator = PolicyGradient(FixedCritic(critic), folds=1, gae_lambda=settings.gae_lambda)
        if plan.estimator:
            estimator = _practised(
                changed_estimator(plan.estimator, critic, settings.gae_lambda), practice(STREAMS)
            )
        return Rule(estimator, settings)

    def draw(
        self, subject: Subject, episodes: int, most: int, rng: np.random.Generator, group_size: int
    ) -> Drawn:
        drawn = _from_ring(self.streams, subject, episodes, most, rng)
        bootstrap = self.forker.plan({}, 0, self.fork_steps).settings(0).bootstrap
        return drawn._replace(batches=[self._scaled(batch, bootstrap) for batch in drawn.batches])

    def _scaled(self, batch: Batch, bootstrap: bool) -> Batch:
        """As `StreamCollector` would have given it."""
        data, policy, batching = batch.trajectories, self.forker.policy, self.streams.batching
        segments = replace(
            data,
            observations=policy.inputs(data.observations),
            rewards=np.clip(data.rewards, -batching.reward_clip, batching.reward_clip)
            / batching.reward_scale,
            last_observations=policy.inputs(data.last_observations),
        )
        assert data.cut is not None
        critic, stops = self._critic, data.terminated if bootstrap else ~data.cut
        after = np.where(stops, 0, critic(segments.last_observations, data.lengths))
        values = Values(critic(segments.observations, segments.times), after)
        return replace(batch, trajectories=segments, policy=replace(policy, normalizer=None), critic=values)

    def steps(
        self, rule: Rule, batches: Sequence[Batch], weights: Sequence[Weights], rngs: Generators
    ) -> np.ndarray:
        """(batches, parameters). The batches have one size, so several are one stack."""
        learner, settings = self.forker.learner, rule.settings
        policy = replace(self.forker.policy, normalizer=None)
        size, critic = len(policy.parameters), (learner.critic, learner.critic_parameters)
        moments = learner.moments or learner.optimizer.start(size + len(learner.critic_parameters))
        steps = []
        for part in row_chunks(len(batches), 4 * size):
            some, count = batches[part], len(batches[part])
            columns = ((x.rewards, x.values, x.next_values, x.last, x.gamma) for x in some)
            advantages = np.array([generalized_advantages(*x, settings.gae_lambda) for x in columns])
            samples = _samples(policy, some, weights[part])
            samples = samples._replace(values=np.array([x.values for x in some]), advantages=advantages)
            stack = Stack.of(count, policy, learner.optimizer, moments, critic, some[0].threads)
            rule_of(settings)(stack, samples, [settings] * count, rngs[part])
            steps.append(stack.actors - policy.parameters)
        return np.concatenate(steps)


def _samples(policy: MLPPolicy, batches: Sequence[Batch], weights: Sequence[Weights]) -> Samples:
    corrections = [x.correction for x in weights]
    return Samples(
        inputs=np.array([policy.inputs(x.trajectories.observations) for x in batches]),
        actions=np.array([x.trajectories.actions for x in batches]),
        weights=np.array([x.weights for x in weights]),
        correction=None if corrections[0] is None else np.array(corrections),
        family=weights[0].family,
    )
