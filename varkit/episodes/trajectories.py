"""Episodes, or segments of them, stored end to end."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

PER_STEP = ("observations", "actions", "rewards")


@dataclass(frozen=True, eq=False)
class Trajectories:
    """E episodes end to end, with n steps in all. A row is one step.

    They are whole, unless they come from streams. Each is then a segment: it may begin within an episode, and
    the end of the batch may cut it.

    Args:
        observations: (n, observation size), float32.
        actions: (n, action size), or (n,) for one discrete choice. They are as sampled, before any clipping
            or squashing: `varkit.policies.emitted` squashes them.
        rewards: (n,).
        lengths: (E,), the steps of each episode.
        terminated: (E,), False where only a time limit, or the end of the batch, stopped the episode.
        last_observations: (E, observation size), what followed each episode's last action.
        seeds: (E,), each episode's reset seed, from which its actions replay it, unless it is one of a group.
        starts: (E,), the time step at which each segment begins. None for whole episodes.
        streams: (E,), ascending: the stream that each segment is from. None for whole episodes.
        cut: (E,), True where a segment's episode goes on after the batch. None for whole episodes.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    last_observations: np.ndarray
    seeds: np.ndarray
    starts: np.ndarray | None = None
    streams: np.ndarray | None = None
    cut: np.ndarray | None = None

    def __repr__(self) -> str:
        shapes = f"observations {self.observations.shape}, actions {self.actions.shape}"
        return f"<Trajectories: {len(self.lengths):,} episodes, {len(self):,} steps, {shapes}>"

    def __len__(self) -> int:
        return len(self.rewards)

    @cached_property
    def offsets(self) -> np.ndarray:
        """(E + 1,): episode e is the rows offsets[e]:offsets[e + 1]."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @cached_property
    def episodes(self) -> np.ndarray:
        """(n,): each row's episode."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def times(self) -> np.ndarray:
        """(n,): each row's time step."""
        first_rows = self.offsets[:-1] if self.starts is None else self.offsets[:-1] - self.starts
        return np.arange(len(self)) - first_rows[self.episodes]

    @cached_property
    def steps_left(self) -> np.ndarray:
        """(n,): how many rows of the same episode follow."""
        return self.offsets[1:][self.episodes] - 1 - np.arange(len(self))

    @property
    def episode_returns(self) -> np.ndarray:
        """(E,): undiscounted."""
        return np.add.reduceat(self.rewards, self.offsets[:-1])

    def select(self, start: int, stop: int) -> "Trajectories":
        """The episodes start .. stop - 1."""
        rows, episodes = slice(self.offsets[start], self.offsets[stop]), slice(start, stop)
        parts = {}
        for name in self._columns():
            parts[name] = getattr(self, name)[rows if name in PER_STEP else episodes]
        return Trajectories(**parts)

    @classmethod
    def join(cls, parts: list["Trajectories"]) -> "Trajectories":
        """The episodes of all the parts, in order."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            **{name: np.concatenate([getattr(x, name) for x in parts]) for name in parts[0]._columns()}
        )

    def _columns(self) -> list[str]:
        return [x.name for x in fields(self) if getattr(self, x.name) is not None]
