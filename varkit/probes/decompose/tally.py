"""The cells into which a shard's steps fall: a group of episodes, and a span of time."""

import numpy as np

from varkit.episodes.trajectories import Trajectories
from varkit.probes.decompose.models import SIGNALS

GROUPS = 64


class Tally:
    """Sums values by group, signal and part."""

    def __init__(self, data: Trajectories, groups: np.ndarray, time_edges: np.ndarray, blocks: int) -> None:
        """`groups` are those of the episodes."""
        self.groups, self.blocks, self.spans = groups, blocks, len(time_edges) - 1
        self.cells = np.digitize(data.times, time_edges[1:-1]) * GROUPS + groups[data.episodes]
        self._order = np.argsort(self.cells, kind="stable")
        self._starts = np.searchsorted(self.cells[self._order], np.arange(self.spans + 1) * GROUPS)

    @property
    def span_sizes(self) -> np.ndarray:
        return np.diff(self._starts)

    def rows_of(self, spans: range) -> np.ndarray:
        return self._order[self._starts[spans.start] : self._starts[spans.stop]]

    def by_group(self, rows: np.ndarray) -> list[tuple[int, np.ndarray]]:
        groups = self.cells[rows] % GROUPS
        return [(group, rows[groups == group]) for group in np.unique(groups).tolist()]

    def zeros(self) -> np.ndarray:
        return np.zeros((GROUPS, len(SIGNALS), 1 + self.blocks + self.spans))

    def of_steps(
        self, rows: np.ndarray | slice, values: np.ndarray, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """values (signals, blocks, n); or (signals, 1, n) for a count, which is the same in every block."""
        values = values if weights is None else values * weights
        counted = [
            [np.bincount(self.cells[rows], x, self.spans * GROUPS) for x in signal] for signal in values
        ]
        cells = np.reshape(counted, (*values.shape[:2], self.spans, GROUPS)).transpose(3, 0, 1, 2)
        sums = self.zeros()
        sums[..., 0] = cells.sum(axis=(2, 3))
        sums[..., 1 : 1 + self.blocks] = cells.sum(axis=3)
        sums[..., 1 + self.blocks :] = cells.sum(axis=2)
        return sums

    def of_episodes(self, values: np.ndarray) -> np.ndarray:
        sums = self.zeros()
        sums[..., 0] = np.bincount(self.groups, values, GROUPS)[:, None]
        return sums
