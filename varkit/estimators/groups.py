"""Baselines from the other episodes that share a start state: RLOO, Dr. GRPO and GRPO."""

from dataclasses import dataclass

import numpy as np

from varkit.core.errors import UsageError
from varkit.episodes.returns import mean_and_spread
from varkit.estimators.protocol import Batch


@dataclass(frozen=True)
class GroupBaseline:
    """An episode's return, less the mean of its group's.

    At step t, an episode's return is its rewards so far plus its discounted rewards to come. So at gamma 1
    every step has the episode's total, as published; below 1, RLOO's mean is still varkit's gradient.

    Args:
        size: G, the episodes that share a start state.
        leave_out: Take the mean of the others, as RLOO does (Ahmadian et al., 2024, arXiv:2402.14740). The
            whole group's mean gives (G - 1) / G of that: Dr. GRPO (Liu et al., 2025, arXiv:2503.20783).
        divide: Then divide by the group's sample standard deviation, as GRPO does (Shao et al., 2024,
            arXiv:2402.03300). Start states with little spread then count for more.
    """

    size: int = 4
    leave_out: bool = True
    divide: bool = False

    def __post_init__(self) -> None:
        if self.size < 2:
            raise UsageError(f"a group needs at least 2 episodes, not {self.size}")

    def advantages(self, batch: Batch) -> np.ndarray:
        """(n,)."""
        if batch.group_size != self.size:
            raise UsageError(f"the batch has groups of {batch.group_size} episodes, not {self.size}")
        data, parts = batch.trajectories, []
        for rows in batch.folds(len(data.lengths) // self.size):
            place = data.episodes[rows] % self.size, data.times[rows]
            rewards, returns = np.zeros((2, self.size, place[1].max() + 1))
            rewards[place], returns[place] = data.rewards[rows], batch.returns[rows]
            returns[:, 1:] += rewards.cumsum(axis=1)[:, :-1]
            mean, spread = mean_and_spread(returns)
            unit = spread * np.sqrt(self.size / (self.size - 1)) if self.divide else 1.0
            parts.append(((returns - mean) / unit)[place])
        return np.concatenate(parts) * (self.size / (self.size - 1) if self.leave_out else 1)
