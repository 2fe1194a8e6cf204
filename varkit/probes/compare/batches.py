"""The agent's own batches, and the sums over them of its own gradient and of the grid of GAE lambda."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import ceil
from typing import Annotated

import numpy as np

from varkit.agents.agent import Agent
from varkit.agents.checkpoint import Checkpoint
from varkit.config.probes import BatchConfig, CompareConfig
from varkit.config.settings import MAX_BATCH_STEPS
from varkit.core.errors import UsageError
from varkit.core.progress import log
from varkit.core.threads import chunks
from varkit.episodes.returns import Critic, discounted_sums, td_errors
from varkit.episodes.streams import Batching, Streams
from varkit.estimators import Batch, Estimator, Undivided, Weights, needs_of
from varkit.estimators.own import OwnEstimator
from varkit.estimators.policy_gradient import as_clipped, weigh_last
from varkit.probes.compare import gradients
from varkit.probes.compare.moments import GradientSums
from varkit.probes.compare.rows import names_of
from varkit.stats.sketch import Sketch
from varkit.stats.sums import Sums
from varkit.updates.runs import batching_of_run

MOST_PASSES = 32
"""The batches measured in one ring, where each takes a pass of a torch module."""


@dataclass(frozen=True, eq=False)
class Signals:
    """The rows to measure: the reference, plain returns, and GAE for each critic and lambda."""

    reference: Critic
    """A frozen baseline, fitted on other episodes. Returns less it give an unbiased gradient."""
    critics: dict[str, tuple[Critic, bool]]
    """Each frozen critic, and whether it bootstraps at the time limit."""
    gae_lambdas: tuple[float, ...]

    def at(
        self, pool: Batch, rows: np.ndarray, steps_left: np.ndarray, reward_clip: float = np.inf
    ) -> np.ndarray:
        """(2 + critics x lambdas, n), at the pool's `rows`. GAE looks `steps_left` ahead."""
        data = pool.trajectories
        clipped = replace(data, rewards=np.clip(data.rewards, -reward_clip, reward_clip))
        reference = self.reference(data.observations, data.times)
        signals = [(pool.returns - reference)[rows], pool.returns[rows]]
        for critic, bootstrap in self.critics.values() if self.gae_lambdas else ():
            values = reference if critic is self.reference else critic(data.observations, data.times)
            errors = td_errors(clipped, values, pool.gamma, critic if bootstrap else None)[rows]
            signals += [discounted_sums(errors, steps_left, pool.gamma * x) for x in self.gae_lambdas]
        return np.array(signals)


@dataclass(frozen=True, eq=False)
class OwnSums(Sums):
    """Over the agent's own batches."""

    grid: GradientSums
    """Its rows are those of `Signals`, after the reference."""
    steps: np.ndarray
    episodes: np.ndarray
    lengths: Annotated[np.ndarray | None, "length"] = None
    """For streams: the episodes of each length."""
    run: GradientSums | None = None
    """For a varkit run: its estimator's gradient, as the one row and as the reference."""


def _sums(total: np.ndarray, norm2: np.ndarray, batches: float, pool: Batch, episodes: int) -> OwnSums:
    """The first row of `total` and of `norm2` is the reference's."""
    grid = GradientSums.of_rows(total, norm2, batches).compact()
    return OwnSums(grid, np.array(float(pool.trajectories.offsets[episodes])), np.array(float(episodes)))


def _as_scored(batch: Batch, estimator: Undivided | None) -> Batch:
    """The grid has the score that a run's estimator has."""
    return as_clipped(batch) if estimator and estimator.plain.capg else batch


@dataclass(frozen=True)
class RunStreams(Streams):
    """Those of a varkit run."""

    estimator: Undivided


def stream_sums(
    streams: Streams,
    signals: Signals,
    pool: Batch,
    horizon: int,
    rng: np.random.Generator,
    sketch: Sketch | None,
) -> OwnSums:
    """Each gradient is the mean over its batch's steps."""
    scored = _as_scored(pool, streams.estimator if isinstance(streams, RunStreams) else None)
    data, batching = scored.trajectories, streams.batching
    quick = gradients.factors(scored.policy, ceil(streams.steps / batching.keep_every))
    most = np.inf if quick or streams.steps > gradients.SMALL else MOST_PASSES
    windows = streams.windows(data.lengths, most, rng)
    weights = signals.at(pool, windows.rows.ravel(), windows.steps_left.ravel(), batching.reward_clip)
    weights = np.take_along_axis(weights.reshape(-1, *windows.rows.shape), windows.kept[None], axis=-1)
    if batching.centred:
        weights[2:] -= weights[2:].mean(axis=-1, keepdims=True)
    rows = np.take_along_axis(windows.rows, windows.kept, axis=-1)
    total, norm2 = gradients.batch_moments(
        scored.policy,
        data.observations[rows],
        data.actions[rows],
        weights / rows.shape[1],
        pool.threads,
        sketch,
    )
    share = windows.worth / len(rows)
    sums = _sums(share * total, share * norm2, windows.worth, pool, len(data.lengths))
    if isinstance(streams, RunStreams):
        run = _run_on_streams(streams, pool, windows.rows, rng, sketch)
        sums = replace(sums, run=run.map(lambda x: share * x))
    return replace(sums, lengths=np.bincount(data.lengths, minlength=horizon + 1))


def _run_on_streams(
    streams: RunStreams, pool: Batch, windows: np.ndarray, rng: np.random.Generator, sketch: Sketch | None
) -> GradientSums:
    """As in training, the batch before each one is the steps before it in the same streams."""
    data, total = pool.trajectories, None
    for rows in windows:
        batch, earlier = (
            replace(pool, trajectories=streams.segments(data, x))
            for x in (rows, (rows - streams.n_steps) % len(data))
        )
        gradient = _run_gradient(streams.estimator, batch, earlier, rng)
        one = GradientSums.of_rows(*gradients.kept([gradient] * 2, sketch))
        total = total + one if total else one
    assert total
    return total


@dataclass(frozen=True, eq=False)
class Episodes:
    """Batches of whole episodes: those of a varkit run, which has an estimator, or else `compare`'s."""

    count: int
    estimator: Undivided | None = None

    @classmethod
    def of_run(cls, estimator: Undivided, steps: int, length: float) -> "Episodes":
        return cls(needs_of(estimator).enough(steps / length), estimator)

    @property
    def group_size(self) -> int:
        return needs_of(self.estimator).group_size if self.estimator else 1

    def episodes_for(self, batches: int) -> int:
        if self.estimator and needs_of(self.estimator).earlier_batch:
            batches = max(batches, 2)
        return self.count * batches

    def fits(self, lengths: np.ndarray) -> bool:
        return True


def episode_sums(
    episodes: Episodes, signals: Signals, pool: Batch, rng: np.random.Generator, sketch: Sketch | None
) -> OwnSums:
    """Each gradient of the grid is the mean over its batch's episodes; the run's own, over its steps."""
    used = len(pool.trajectories.lengths) // episodes.count * episodes.count
    parts = [pool.trajectories.select(part.start, part.stop) for part in chunks(used, episodes.count)]
    total: np.ndarray | float = 0.0
    norm2: np.ndarray | float = 0.0
    estimator, run = episodes.estimator, None
    for index, data in enumerate(parts):
        batch = replace(pool, trajectories=data)
        weights = signals.at(batch, np.arange(len(data)), data.steps_left)
        if estimator and estimator.centred:
            weights[2:] -= weights[2:].mean(axis=-1, keepdims=True)
        scored = _as_scored(batch, estimator)
        rows, squares = gradients.kept((scored.gradient(Weights(row)) for row in weights), sketch)
        total, norm2 = total + rows, norm2 + squares
        if estimator:
            gradient = _run_gradient(estimator, batch, replace(pool, trajectories=parts[index - 1]), rng)
            one = GradientSums.of_rows(*gradients.kept([gradient] * 2, sketch))
            run = run + one if run else one
    return replace(_sums(np.asarray(total), np.asarray(norm2), len(parts), pool, used), run=run)


def _run_gradient(estimator: Undivided, batch: Batch, earlier: Batch, rng: np.random.Generator) -> np.ndarray:
    """The mean over the batch's steps."""
    plain = estimator.plain
    if plain.needs.earlier_batch:
        _, plain = plain.weigh(earlier, rng)
    weights = estimator.adjusted(weigh_last(plain, batch, rng)[0])
    return batch.jacobian.pullback(batch.cotangent(weights)) / len(batch.trajectories)


def batching_of(agent: Agent, config: BatchConfig) -> Batching | None:
    """The agent's streams, with what the config sets. None unless their length is known."""
    given = {"n_steps": config.n_steps, "n_envs": config.n_envs, "centred": config.normalize_advantage}
    given = {key: value for key, value in given.items() if value is not None}
    if given and agent.training is not None:
        raise UsageError(
            f"{agent.name} is a varkit run, whose config sets its batches: n_steps, n_envs and "
            "normalize_advantage do not apply"
        )
    batching = replace(agent.batching or Batching(), **given)  # type: ignore[arg-type]
    if batching.n_steps is None:
        if given:
            raise UsageError(f"{agent.name} does not say how long its streams are: give n_steps as well")
        return None
    if (steps := batching.n_steps * (batching.n_envs or 1)) > MAX_BATCH_STEPS:
        raise UsageError(f"n_steps x n_envs is a batch of {steps:,} steps, above {MAX_BATCH_STEPS:,}")
    return replace(batching, n_envs=batching.n_envs or 1)


def with_own_estimator(agent: Agent, config: CompareConfig, objects: Iterable[Estimator]) -> Agent:
    """A run that trained with the user's estimator gets it back, if that is one of the comparison's rows."""
    saved = agent.learner
    if agent.estimator or not isinstance(saved, Checkpoint) or not saved.own_digest:
        return agent
    names = {name.own for name in names_of(config).values()}
    offered = [OwnEstimator.named(name) for name in names if name] + [OwnEstimator.given(x) for x in objects]
    estimator = saved.named_again(offered)
    if estimator is None and saved.config.own_estimator in names - {None}:
        log.warning("%s has changed since the run, so there is no own_variance", saved.config.own_estimator)
    return replace(agent, estimator=estimator)


def own_batches(
    agent: Agent, config: BatchConfig, gae_lambda: float, lengths: np.ndarray
) -> Streams | Episodes | None:
    """How the agent forms its batches, where that is known. `lengths` are those of some episodes."""
    if batching := batching_of(agent, config):
        return Streams.of(batching, lengths)
    if agent.estimator is not None and agent.batch_steps:
        estimator = agent.estimator.undivided(gae_lambda)
        if agent.training and agent.training.streams:
            streams = Streams.of(batching_of_run(agent.training), lengths)
            return RunStreams(**vars(streams), estimator=estimator)
        return Episodes.of_run(estimator, agent.batch_steps, lengths.mean())
    return None
