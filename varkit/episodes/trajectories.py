"""Whole episodes, stored end to end."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Trajectories:
    """E whole episodes end to end, with n steps in all. A row is one step.

    Args:
        observations: (n, observation size), float32.
        actions: (n, action size), or (n,) for one discrete choice. They are as sampled, before any clipping
            or squashing: `varkit.policies.emitted` squashes them.
        rewards: (n,).
        lengths: (E,), the steps of each episode.
        terminated: (E,), False where only a time limit ended the episode.
        last_observations: (E, observation size), what followed each episode's last action.
        seeds: (E,), each episode's reset seed, from which its actions replay it, unless it is one of a group.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    last_observations: np.ndarray
    seeds: np.ndarray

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
        return np.arange(len(self)) - self.offsets[self.episodes]

    @cached_property
    def steps_left(self) -> np.ndarray:
        """(n,): how many rows of the same episode follow."""
        return self.lengths[self.episodes] - 1 - self.times

    @property
    def episode_returns(self) -> np.ndarray:
        """(E,): undiscounted."""
        return np.add.reduceat(self.rewards, self.offsets[:-1])

    def select(self, start: int, stop: int) -> "Trajectories":
        """The episodes start .. stop - 1."""
        rows, episodes = slice(self.offsets[start], self.offsets[stop]), slice(start, stop)
        per_step = (self.observations, self.actions, self.rewards)
        per_episode = (self.lengths, self.terminated, self.last_observations, self.seeds)
        return Trajectories(*(x[rows] for x in per_step), *(x[episodes] for x in per_episode))

    @classmethod
    def join(cls, parts: list["Trajectories"]) -> "Trajectories":
        """The episodes of all the parts, in order."""
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate([getattr(p, name) for p in parts]) for name in cls.__dataclass_fields__))
