"""Training on streams, as Stable-Baselines3 and CleanRL do. A stream is episodes end to end."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from varkit.core.errors import Diverged
from varkit.core.seeding import named_rng
from varkit.episodes.playing import OpenStreams, Step, by_stream, segments
from varkit.episodes.returns import generalized_advantages
from varkit.estimators import Batch
from varkit.estimators.catalog import changed_estimator
from varkit.estimators.protocol import Values
from varkit.policies import Gaussian, MLPPolicy
from varkit.simulators import Simulator
from varkit.simulators.protocol import baseline_horizon
from varkit.simulators.spaces import bounds_of
from varkit.updates.learner import Learner
from varkit.updates.loop import Fork, Iteration, Log, Rollout, Trained, train_forks
from varkit.updates.normalizing import StreamScaler
from varkit.updates.settings import UpdateSettings
from varkit.updates.stack import Samples, Stack, column

NOISE_STEPS = 256
"""The actions' noise is drawn for this many steps at once."""
LOGGED_UPDATES = 24
"""About how many of a fork's updates have their KL divergence and the like measured."""


class Plan(NamedTuple):
    """How one fork is to train."""

    settings: Callable[[int], UpdateSettings]
    """After that many steps."""
    seed: int
    """Forks with one seed share their episodes' seeds and their actions' noise."""
    estimator: str | None = None
    """A name that changes the agent's own estimator."""
    parameters: np.ndarray | None = None
    """The policy's and then the critic's, where it does not start from the agent's."""


@dataclass(eq=False)
class _Group:
    """Neighbouring forks whose updates have one shape, so that they are one stack."""

    rows: slice
    stack: Stack
    n_steps: int
    steps: list[Step] = field(default_factory=list)


def _shape_of(plan: Plan) -> tuple[int, int, int, str]:
    settings = plan.settings(0)
    return settings.n_steps, settings.batch_size or 0, settings.n_epochs, plan.estimator or ""


def train_on_streams(
    simulator: Simulator, policy: MLPPolicy, learner: Learner, plans: Sequence[Plan], steps: int
) -> list[Trained]:
    """A fork whose huge actions overflow the task has diverged, and ends there."""
    collector = StreamCollector(simulator, policy, learner, plans, steps)
    try:
        return train_forks(collector)
    except Diverged as error:
        if len(plans) > 1:  # Trained alone, each shows whether it is to blame.
            return [train_on_streams(simulator, policy, learner, [plan], steps)[0] for plan in plans]
        collector.forks[0].fault = error
        return collector.trained()


class StreamCollector:
    """A `Collector` that runs each fork's streams for `steps` steps in all, from a reset.

    The steps after a fork's last whole batch teach it nothing.
    """

    def __init__(
        self, simulator: Simulator, policy: MLPPolicy, learner: Learner, plans: Sequence[Plan], steps: int
    ) -> None:
        assert learner.n_envs is not None
        self.simulator, self.streams, self.length = simulator, learner.n_envs, steps // learner.n_envs
        self.places = sorted(range(len(plans)), key=lambda index: _shape_of(plans[index]))
        self.plans = [plans[index] for index in self.places]
        self.shape = len(plans), self.streams

        first = [plan.settings(0) for plan in self.plans]
        self.bootstrap = first[0].bootstrap
        optimized = len(learner.critic_parameters) + (0 if first[0].trust_region else len(policy.parameters))
        moments = learner.moments or learner.optimizer.start(optimized)
        critic = learner.critic, learner.critic_parameters
        self.stack = Stack.of(len(plans), policy, learner.optimizer, moments, critic)
        for row, plan in zip(self.stack.parameters, self.plans, strict=True):
            row[:] = row if plan.parameters is None else plan.parameters
        gammas = [learner.scaler.gamma if x.normalizer_gamma is None else x.normalizer_gamma for x in first]
        self.scaler = StreamScaler(learner.scaler, np.array(gammas)[:, None], self.streams)

        self.forks = [self._fork(index, first[index].gae_lambda, steps) for index in range(len(plans))]
        self.shufflers = [named_rng(plan.seed, "minibatches") for plan in self.plans]
        self.groups, shapes = [], [_shape_of(plan) for plan in self.plans]
        for shape in dict.fromkeys(shapes):
            rows = slice(shapes.index(shape), shapes.index(shape) + shapes.count(shape))
            self.groups.append(_Group(rows, self.stack[rows], n_steps=shape[0]))

    def _fork(self, index: int, gae_lambda: float, steps: int) -> Fork:
        plan, own = self.plans[index], self.stack[index : index + 1]

        def critic(inputs: np.ndarray, times: np.ndarray) -> np.ndarray:
            """It reads the stack, so it follows the training."""
            return own.values(inputs[None])[0]

        estimator = changed_estimator(plan.estimator, critic, gae_lambda) if plan.estimator else None
        return Fork(plan.seed, estimator, Log(steps))

    def __iter__(self) -> Iterator[Rollout]:
        family, actors = self.stack.policy.family, [named_rng(plan.seed, "actions") for plan in self.plans]
        firsts = [named_rng(plan.seed, "episodes").integers(2**62, size=self.streams) for plan in self.plans]
        streams = OpenStreams(self.simulator, family, np.concatenate(firsts))
        observations = streams.observations.reshape(*self.shape, -1)
        self.scaler.see(observations)
        self.inputs = self.scaler.inputs(observations)
        for time in range(self.length):
            if time % NOISE_STEPS == 0:
                noise = np.stack([family.noise(rng, NOISE_STEPS, self.streams) for rng in actors], axis=1)
            step = self._step(streams, noise[time % NOISE_STEPS])
            for slot, total, length in streams.finished():
                self.forks[slot // self.streams].log.episode((time + 1) * self.streams, total, length)
            for group in self.groups:
                group.steps.append(step)
                if len(group.steps) == group.n_steps:
                    yield self._rollout(group, (time + 1) * self.streams)
                    group.steps = []

    def _step(self, streams: OpenStreams, noise: np.ndarray) -> Step:
        """Its arrays are (forks, streams, ...), with the observations and the rewards scaled."""
        shape, inputs = self.shape, self.inputs
        actions = self._act(inputs, noise)
        step = streams.step(actions.reshape(-1, *actions.shape[2:]))
        rewards, ended, terminated, times, seeds = (column.reshape(shape) for column in step[2:-1])
        observations = streams.observations.reshape(*shape, -1)
        self.scaler.see(observations)
        self.inputs = outcomes = self.scaler.inputs(observations, inputs, new=ended)
        if np.count_nonzero(ended):
            outcomes = self.scaler.inputs(step.outcomes.reshape(*shape, -1), inputs)
        rewards = self.scaler.rewards(rewards, ended)
        return Step(inputs, actions, rewards, ended, terminated, times, seeds, outcomes)

    def _act(self, inputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        heads, family = self.stack.heads(inputs), self.stack.policy.family
        if isinstance(family, Gaussian):  # Its own `sample` would refuse all the forks for one's collapse.
            return heads + np.exp(self.stack.log_std) * noise
        return family.sample(heads, noise)

    def _rollout(self, group: _Group, steps_taken: int) -> Rollout:
        """The samples go step by step, and an estimator's batch stream by stream."""
        rows, stack, steps, size = group.rows, group.stack, group.steps, group.n_steps * self.streams
        settings = [plan.settings(steps_taken) for plan in self.plans[rows]]
        inputs = _by_fork(np.array([step.observations[rows] for step in steps] + [self.inputs[rows]]))
        values = stack.values(inputs)
        by_step = values.reshape(len(values), -1, self.streams).swapaxes(0, 1)

        ended = np.array([step.ended[rows] for step in steps])
        next_values = np.where(ended, 0, by_step[1:])
        if self.bootstrap:
            timed_out = ended & ~np.array([step.terminated[rows] for step in steps])
            for time in np.flatnonzero(timed_out.any(axis=(1, 2))):
                following = stack.values(steps[time].outcomes[rows])
                next_values[time][timed_out[time]] = following[timed_out[time]]
        rewards = np.array([step.rewards[rows] for step in steps])
        gamma, gae_lambda = column(settings, "gamma"), column(settings, "gae_lambda")
        advantages = _by_fork(
            generalized_advantages(rewards, by_step[:-1], next_values, ended, gamma, gae_lambda)
        )

        actions = _by_fork(np.array([step.actions[rows] for step in steps]))
        samples = Samples(
            inputs[:, :size], actions, advantages, values=values[:, :size], advantages=advantages
        )
        batch = partial(self._batch, group, settings, by_step[:-1], next_values)
        order = np.arange(size).reshape(self.streams, -1).T.ravel()
        return Rollout(self.forks[rows], stack, settings, self.shufflers[rows], samples, batch, order)

    def _batch(
        self,
        group: _Group,
        settings: Sequence[UpdateSettings],
        values: np.ndarray,
        next_values: np.ndarray,
        index: int,
    ) -> Batch:
        """That of the group's fork `index`. The values are (steps, forks, streams)."""
        fork = group.rows.start + index
        data = segments([Step._make(column[fork] for column in step) for step in group.steps])
        own, following = (by_stream(x[:, index]).astype(np.float64) for x in (values, next_values))
        length = self.forks[fork].log.last_length or group.n_steps
        return Batch(
            data,
            group.stack.actor(index),
            settings[index].gamma,
            baseline_horizon(self.simulator, length),
            bounds=bounds_of(self.simulator.action_space),
            critic=Values(own, following[data.offsets[1:] - 1]),
        )

    def updated(self, iteration: Iteration) -> None:
        """Log the KL divergence, the clipped fraction and the critic's error of some of the updates."""
        forks, stack, settings, _, samples, *_ = iteration.rollout
        if forks[0].updates % max(1, self.length // settings[0].n_steps // LOGGED_UPDATES):
            return
        assert samples.values is not None and samples.advantages is not None
        family, before = stack.policy.family, replace(stack, parameters=iteration.before)
        old, new = (x.outputs(x.heads(samples.inputs)) for x in (before, stack))
        change = np.expm1(family.log_prob(new, samples.actions) - family.log_prob(old, samples.actions))
        clip = column(settings, "clip_range")
        clipped = np.where(clip < np.inf, np.abs(change) > clip, np.nan).mean(axis=1)
        errors = samples.advantages.var(axis=1) / (samples.values + samples.advantages).var(axis=1)
        for fork, *figures in zip(forks, family.kl(old, new).mean(axis=1), clipped, errors, strict=True):
            fork.log.update(*figures)

    def trained(self) -> list[Trained]:
        trained = []
        for index in np.argsort(self.places).tolist():
            policy = replace(self.stack.actor(index), normalizer=self.scaler.normalizer(index))
            trained.append(Trained(policy, self.forks[index].log, self.forks[index].fault is not None))
        return trained


def _by_fork(x: np.ndarray) -> np.ndarray:
    """(steps, forks, streams, ...) -> (forks, steps x streams, ...)."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])
