"""Run a policy on streams: slots that start a new episode whenever one ends, and go on between batches."""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import NamedTuple, Protocol

import numpy as np

from varkit.core.seeding import draw_seeds
from varkit.episodes.rollout import draw, play
from varkit.episodes.trajectories import Trajectories
from varkit.policies import Family, MLPPolicy, emitted
from varkit.simulators import Simulator
from varkit.simulators.faults import reset, restart


class Step(NamedTuple):
    """One step of some streams. Each array has a row for each."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    ended: np.ndarray
    terminated: np.ndarray
    times: np.ndarray
    seeds: np.ndarray
    outcomes: np.ndarray
    """The observations that the actions led to, before any restart."""


class Finished(NamedTuple):
    """An episode that has ended."""

    stream: int
    total: float
    length: int


class OpenStreams:
    """Streams in the first slots of a simulator. A stream's kth episode has its first seed plus k."""

    def __init__(self, simulator: Simulator, family: Family, seeds: np.ndarray) -> None:
        self.simulator, self.family, self.seeds = simulator, family, seeds.copy()
        self.slots = np.arange(len(seeds))
        self.times, self.returns = np.zeros(len(seeds), int), np.zeros(len(seeds))
        self.observations = np.array(reset(simulator, seeds), float)
        self._finished: list[Finished] = []

    def step(self, actions: np.ndarray, rows: slice | np.ndarray = slice(None)) -> Step:
        """`actions` are for the streams `rows`. The others wait."""
        slots, before = self.slots[rows], self.observations[rows].astype(np.float32)
        times, seeds = self.times[slots], self.seeds[slots]
        outcomes, rewards, terminated, truncated = play(
            self.simulator, slots, emitted(self.family, actions), times
        )
        self.observations[rows] = outcomes
        self.returns[rows] += rewards
        self.times[rows] += 1
        ended = terminated | truncated
        if np.count_nonzero(ended):
            self._restart(slots[ended])
        return Step(before, actions, rewards, ended, terminated, times, seeds, outcomes)

    def _restart(self, slots: np.ndarray) -> None:
        self._finished += map(Finished, slots.tolist(), self.returns[slots], self.times[slots])
        self.returns[slots], self.times[slots] = 0, 0
        self.seeds[slots] += 1
        self.observations[slots] = restart(self.simulator, slots, self.seeds[slots])

    def finished(self) -> list[Finished]:
        """The episodes that have ended since the last call."""
        episodes, self._finished = self._finished, []
        return episodes


def segments(steps: Sequence[Step]) -> Trajectories:
    """Successive steps of the same streams, stream by stream, and cut where an episode ends."""
    observations, actions, rewards, ended, terminated, times, seeds = (
        by_stream(np.array(column)) for column in list(zip(*steps, strict=True))[:-1]
    )
    last = ended.copy()
    last[len(steps) - 1 :: len(steps)] = True
    ends = np.flatnonzero(last)
    lengths, (streams, places) = np.diff(ends, prepend=-1), np.divmod(ends, len(steps))
    outcomes = [steps[place].outcomes[stream] for stream, place in zip(streams, places, strict=True)]
    return Trajectories(
        observations,
        actions,
        rewards,
        lengths,
        terminated[ends],
        np.array(outcomes, np.float32),
        seeds[ends],
        starts=times[ends - lengths + 1],
        streams=streams,
        cut=~ended[ends],
    )


def by_stream(x: np.ndarray) -> np.ndarray:
    """(steps, streams, ...) -> (streams x steps, ...)."""
    return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])


class Position(NamedTuple):
    """Where some streams are. Replaying it leads there again, in any environment that follows its seed."""

    seeds: np.ndarray
    """(streams,): of the episodes that are under way."""
    actions: list[np.ndarray]
    """Those that each of these episodes has had."""

    def select(self, rows: slice) -> "Position":
        return Position(self.seeds[rows], self.actions[rows])

    def after(self, data: Trajectories) -> "Position":
        """Where the streams are once they have gone on from here to give `data`."""
        assert data.streams is not None and data.starts is not None and data.cut is not None
        lasts = np.flatnonzero(np.diff(data.streams, append=-1))
        actions = []
        for earlier, last in zip(self.actions, lasts, strict=True):
            own = data.actions[data.offsets[last] : data.offsets[last + 1]]
            actions.append(np.concatenate([earlier[: data.starts[last]], own]) if data.cut[last] else own[:0])
        return Position(data.seeds[lasts] + ~data.cut[lasts], actions)


class Played(NamedTuple):
    data: Trajectories
    finished: list[Finished]
    """Stream by stream."""

    @classmethod
    def join(cls, parts: Sequence["Played"]) -> "Played":
        """The parts' streams, one part after the other."""
        datas, finished, first = [], [], 0
        for data, episodes in parts:
            assert data.streams is not None
            datas.append(replace(data, streams=data.streams + first))
            finished += [x._replace(stream=x.stream + first) for x in episodes]
            first += int(data.streams[-1]) + 1
        return cls(Trajectories.join(datas), finished)


class Play(Protocol):
    def __call__(self, position: Position, policy: MLPPolicy, noise: np.ndarray) -> Played:
        """The next steps of streams that are at `position`. `noise`, (steps, streams, ...), picks actions."""


def block_of(streams: int) -> int:
    """The streams that the policy reads in one product, whose rounding depends on its number of rows."""
    return gcd(streams, 2)


class Player:
    """A `Play` on one simulator, of which it needs sole use. It replays only a position that it is not at.

    `block` streams go through the policy together. So the streams give the same numbers however they are
    shared among players, as long as each has whole blocks.
    """

    def __init__(self, simulator: Simulator, block: int) -> None:
        self.simulator, self.block = simulator, block
        self._open: OpenStreams | None = None

    def run_in(
        self, policy: MLPPolicy, count: int, length: float, rng: np.random.Generator
    ) -> tuple[Position, int]:
        """New streams, and the steps that put them evenly out of phase over an episode's `length`.

        In phase, a batch would show the critic only a part of the episode.
        """
        self._open = streams = OpenStreams(self.simulator, policy.family, draw_seeds(rng, count))
        leads = np.arange(count) * round(length) // count
        taken: list[list[np.ndarray]] = [[] for _ in range(count)]
        for time in range(max(1, leads.max())):
            actions = self._act(policy, streams, policy.family.noise(rng, count))
            if len(rows := np.flatnonzero(leads > time)):
                streams.step(actions[rows], rows)
            for row in rows:
                taken[row].append(actions[row])
        streams.finished()
        shape, recent = (-1, *actions.shape[1:]), zip(taken, leads - streams.times, strict=True)
        arrays = [np.array(own[first:], actions.dtype).reshape(shape) for own, first in recent]
        return Position(streams.seeds.copy(), arrays), int(leads.sum())

    def _act(self, policy: MLPPolicy, streams: OpenStreams, noise: np.ndarray) -> np.ndarray:
        outputs = policy.outputs_in_blocks(streams.observations.astype(np.float32), self.block)
        return draw(policy.family, outputs, noise, streams.times)

    def _at(self, position: Position, family: Family) -> OpenStreams:
        streams, lengths = self._open, np.array([len(x) for x in position.actions])
        if streams and np.array_equal([streams.seeds, streams.times], [position.seeds, lengths]):
            return streams
        self._open = streams = OpenStreams(self.simulator, family, position.seeds)
        for time in range(lengths.max()):
            # An environment that does not follow its seed may end an episode sooner this time.
            if len(rows := np.flatnonzero((lengths > time) & (streams.times == time))):
                streams.step(np.array([position.actions[row][time] for row in rows]), rows)
        streams.finished()
        return streams

    def __call__(self, position: Position, policy: MLPPolicy, noise: np.ndarray) -> Played:
        streams = self._at(position, policy.family)
        steps = [streams.step(self._act(policy, streams, own)) for own in noise]
        return Played(segments(steps), sorted(streams.finished(), key=lambda episode: episode.stream))
