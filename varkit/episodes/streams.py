"""The batches of an agent that trains on streams, cut from independent whole episodes.

Under a frozen policy, a stream is such episodes end to end. So they are joined in a ring, and the streams
are set down around it from a random origin. No step is lost to a run-in, and no batch is a first one: a sum
over the ring, divided by its length, has the mean of streams that have run for a long time.
"""

from dataclasses import dataclass
from math import ceil, gcd

import numpy as np

from varkit.episodes.trajectories import Trajectories


@dataclass(frozen=True)
class Batching:
    """How an agent forms a batch: the next `n_steps` of `n_envs` streams of episodes."""

    n_envs: int | None = None
    n_steps: int | None = None
    """None where the source does not say."""
    centred: bool = True
    """Whether the batch's mean advantage is subtracted."""
    keep_every: int = 1
    """With k, the gradient uses a random kth of the batch's steps."""
    reward_clip: float = np.inf
    """The signal is made from rewards clipped to plus or minus this, in the environment's own units."""
    reward_scale: float = 1.0
    """What its normaliser divides rewards by."""
    staggered: bool = False
    """Whether the streams start evenly out of phase, as a varkit run's do, and not together."""


@dataclass(frozen=True, eq=False)
class Windows:
    """B batches of N steps, as rows of the ring."""

    rows: np.ndarray
    """(B, N): the first stream's `n_steps`, then the second's, and so on."""
    steps_left: np.ndarray
    """(B, N): the steps that follow before the episode ends or the batch cuts it."""
    kept: np.ndarray
    """(B, n): the columns that the gradient uses."""
    worth: float
    """The ring's length in batches."""


@dataclass(frozen=True)
class Streams:
    n_envs: int
    n_steps: int
    batching: Batching
    mean_length: float
    usual_length: float
    """The mean, over steps, of their episode's length."""
    period: int
    """The greatest common divisor of the episodes' lengths. The streams stay in phase up to it."""

    @classmethod
    def of(cls, batching: Batching, lengths: np.ndarray) -> "Streams":
        """`lengths` are those of other episodes than the measured ones."""
        assert batching.n_steps is not None
        period = int(np.gcd.reduce(lengths))
        usual = float(np.average(lengths, weights=lengths))
        return cls(batching.n_envs or 1, batching.n_steps, batching, float(lengths.mean()), usual, period)

    @property
    def steps(self) -> int:
        return self.n_envs * self.n_steps

    def episodes_for(self, batches: int) -> int:
        """A ring with that many batches, in which the streams of one batch lie episodes apart."""
        arc = max(batches * self.n_steps, 1.1 * self.n_steps + 2 * self.usual_length)
        return ceil(self.n_envs * arc / self.mean_length)

    def fits(self, lengths: np.ndarray) -> bool:
        """Whether no batch can hold a step twice."""
        return bool(lengths.sum() >= self.n_envs * (self.n_steps + np.median(lengths)))

    def windows(self, lengths: np.ndarray, most: float, rng: np.random.Generator) -> Windows:
        """Successive batches that go round the ring about once between them, or `most` of those.

        On a task of fixed length, streams keep the phases that they started with. Where lengths vary, their
        phases are independent, up to the lengths' common divisor.
        """
        size, period = int(lengths.sum()), gcd(self.period, *lengths.tolist())
        phases = rng.integers(max(1, int(np.median(lengths)) // period), size=self.n_envs)
        starts = (np.arange(self.n_envs) * size // self.n_envs // period + phases) * period
        if self.batching.staggered:
            starts += np.arange(self.n_envs) * period // self.n_envs
        grain = gcd(period, self.n_steps)
        starts += grain * rng.integers(size // grain)
        count = ceil(size / self.steps)
        batches = np.arange(count) if count <= most else rng.choice(count, int(most), replace=False)
        step = np.arange(self.n_steps)
        rows = (self.n_steps * batches[:, None, None] + starts[:, None] + step) % size
        ends = np.repeat(np.cumsum(lengths), lengths)
        steps_left = np.minimum(ends[rows] - 1 - rows, self.n_steps - 1 - step)
        kept = np.broadcast_to(np.arange(self.steps), (len(batches), self.steps))
        if (every := self.batching.keep_every) > 1:
            kept = rng.permuted(kept, axis=1)[:, ::every]
        return Windows(
            rows.reshape(-1, self.steps), steps_left.reshape(-1, self.steps), kept, size / self.steps
        )

    def segments(self, ring: Trajectories, rows: np.ndarray) -> Trajectories:
        """The batch that has these rows (N,) of the ring."""
        is_cut = np.arange(1, self.steps + 1) % self.n_steps == 0
        ends = np.flatnonzero(is_cut | (ring.steps_left[rows] == 0))
        last, lengths = rows[ends], np.diff(ends, prepend=-1)
        episodes, ended = ring.episodes[last], ring.steps_left[last] == 0
        following = ring.observations[(last + 1) % len(ring)]
        following[ended] = ring.last_observations[episodes[ended]]
        return Trajectories(
            observations=ring.observations[rows],
            actions=ring.actions[rows],
            rewards=ring.rewards[rows],
            lengths=lengths,
            terminated=ended & ring.terminated[episodes],
            last_observations=following,
            seeds=ring.seeds[episodes],
            starts=ring.times[last] - lengths + 1,
            streams=ends // self.n_steps,
            cut=~ended,
        )
