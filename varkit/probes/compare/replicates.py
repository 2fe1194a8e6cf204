"""One group of replicate batches: every row's gradient on the same batches, beside an unbiased reference."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from time import perf_counter
from typing import Annotated, NamedTuple

import numpy as np

from varkit.core.seeding import stream
from varkit.episodes.rollout import collect
from varkit.episodes.streams import Streams
from varkit.episodes.trajectories import Trajectories
from varkit.estimators import Batch, Estimator, Needs, Weights, held_out_values, needs_of
from varkit.policies import Policy
from varkit.probes.compare.cosine import FoldSteps
from varkit.probes.compare.gradients import kept
from varkit.probes.compare.moments import GradientSums
from varkit.probes.compare.own import Episodes, OwnSums, Signals, episode_sums, stream_sums
from varkit.probes.subject import Subject
from varkit.probes.unseen import Seen, tally
from varkit.stats.sketch import Sketch
from varkit.stats.sums import Sums


class ReplicateOrder(NamedTuple):
    """Some of a group's replicates, sampled side by side."""

    group: int
    first: int
    replicates: int


@dataclass(frozen=True, eq=False)
class Details(Sums):
    """What is measured of an estimator beside its gradient."""

    seconds: np.ndarray
    error: np.ndarray
    """The squared error of its state baseline, over `error_steps` steps that it has not seen."""
    error_steps: np.ndarray
    cosine: np.ndarray
    """Between its folds' natural steps, over `cosines` batches."""
    cosines: np.ndarray


@dataclass(frozen=True, eq=False)
class BatchSums(Sums):
    """Over replicate batches. A row is an estimator."""

    gradients: GradientSums
    details: Annotated[Details, "row"]
    steps: np.ndarray
    episode_return: np.ndarray
    """Of each batch's mean."""


@dataclass(frozen=True, eq=False)
class ComparisonSums(Sums):
    measured: BatchSums
    seen: Seen
    own: OwnSums | None


@dataclass(frozen=True, eq=False)
class Replication:
    """All that the groups share. Calling it with an order runs that group."""

    subject: Subject
    estimators: dict[str, Estimator]
    signals: Signals
    own: Streams | Episodes | None
    """The batches of the GAE grid and of the agent's own gradient, if either is wanted."""
    episodes: int
    episode_length: float
    horizon: int
    """The time limit that the baselines are told of, which the environment may set itself."""
    fold_steps: tuple[int, float] | None
    """The conjugate-gradient steps and the damping with which to compare the folds' natural steps."""
    seed: int
    sketch: Sketch | None

    @cached_property
    def needs(self) -> list[Needs]:
        return [needs_of(estimator) for estimator in self.estimators.values()]

    def __call__(self, order: ReplicateOrder) -> ComparisonSums:
        """The sums over the order's replicates."""
        agent, needs = self.subject.agent, self.needs
        lagged, held_out = any(x.earlier_batch for x in needs), any(x.held_out for x in needs)
        measured = self._sample(order, "measured", agent.policy, self.episodes)
        earlier = self._sample(
            order, "earlier", agent.previous_policy or agent.policy, lagged * self.episodes
        )
        fresh = self._sample(order, "held out", agent.policy, held_out * max(1, self.episodes // 8))
        assert measured is not None

        def replicate(index: int) -> BatchSums:
            before, beside = (x and _part(x, index, order.replicates) for x in (earlier, fresh))
            batch = _part(measured, index, order.replicates)
            return self._replicate(batch, before, beside, (order.group, order.first + index))

        total = sum(map(replicate, range(1, order.replicates)), start=replicate(0))
        total = replace(total, gradients=total.gradients.compact())
        return ComparisonSums(total, tally(measured), self._own_sums(order, measured))

    def _stream(self, order: ReplicateOrder, name: str) -> np.random.Generator:
        return stream(self.seed, name, order.group, *[order.first] * (order.first > 0))

    def _sample(self, order: ReplicateOrder, name: str, policy: Policy, episodes: int) -> Batch | None:
        """That many episodes for each replicate, or None for none."""
        if not episodes:
            return None
        subject = self.subject
        data = collect(subject.simulator, policy, episodes * order.replicates, self._stream(order, name))
        return Batch(data, policy, subject.gamma, self.horizon, subject.threads)

    def _own_sums(self, order: ReplicateOrder, measured: Batch) -> OwnSums | None:
        """From the measured episodes, and as many more as give one of the agent's batches a replicate."""
        if (own := self.own) is None:
            return None
        data, rng = measured.trajectories, self._stream(order, "own")
        missing = own.episodes_for(order.replicates) - len(data.lengths)
        while missing > 0 or not own.fits(data.lengths):
            more = self.subject.sample(missing if missing > 0 else ceil(len(data.lengths) / 2), rng)
            data, missing = Trajectories.join([data, more.trajectories]), 0
        pool = replace(measured, trajectories=data)
        if isinstance(own, Streams):
            return stream_sums(own, self.signals, pool, self.subject.horizon, rng, self.sketch)
        return episode_sums(own, self.signals, pool, rng, self.sketch)

    def _replicate(
        self, batch: Batch, earlier: Batch | None, fresh: Batch | None, name: tuple[int, int]
    ) -> BatchSums:
        data, details = batch.trajectories, []
        unbiased = batch.returns - self.signals.reference(data.observations, data.times)
        rows = [kept([batch.gradient(Weights(unbiased))], self.sketch)]
        folds = (
            FoldSteps(batch, *self.fold_steps, bool(self.sketch)) if self.fold_steps and not name[1] else None
        )
        for estimator, needs in zip(self.estimators.values(), self.needs, strict=True):
            # Every row draws the same numbers, so that adding a row changes no other.
            rng, started = stream(self.seed, "fit", *name), perf_counter()
            if earlier is not None and needs.earlier_batch:
                _, estimator = estimator.weigh(earlier, rng)
                started = perf_counter()
            weights, fitted = estimator.weigh(batch, rng)
            seconds = perf_counter() - started
            rows.append(kept([batch.gradient(weights)], self.sketch))
            cosine = np.nan
            if folds and needs.folds and needs.folds > 1:
                cosine = folds.cosine(weights, needs.folds, stream(self.seed, "folds", *name))
            error, steps = _held_out_error(batch, weights, fitted, fresh if needs.held_out else None)
            details.append((seconds, error, steps, np.nan_to_num(cosine), np.isfinite(cosine)))

        gradients, norm2 = map(np.concatenate, zip(*rows, strict=True))
        return BatchSums(
            GradientSums.of_rows(gradients, norm2),
            Details(*np.array(details, np.float64).T, leading=("row",)),
            steps=np.array(float(len(data))),
            episode_return=data.episode_returns.mean(),
        )


def _part(pool: Batch, index: int, count: int) -> Batch:
    size = len(pool.trajectories.lengths) // count
    return replace(pool, trajectories=pool.trajectories.select(index * size, (index + 1) * size))


def _held_out_error(
    batch: Batch, weights: Weights, fitted: Estimator, fresh: Batch | None
) -> tuple[float, int]:
    """The summed squared error of the state baseline on steps that it has not seen, and their number."""
    values = weights.values
    if fresh is not None:
        batch, values = fresh, held_out_values(fitted, fresh.trajectories)
    return (0.0, 0) if values is None else (float(np.square(batch.returns - values).sum()), len(values))
