"""What training on a fork leaves: its policy, and a log of how it went."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from varkit.policies import MLPPolicy

SPANS = 8
"""The equal spans of a fork's steps over which its training episodes are averaged."""


@dataclass
class Log:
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
    """Whether an update gave NaN or huge parameters. The policy is then the last one before it."""
