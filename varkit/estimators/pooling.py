"""The previous batch, kept so that this batch's folds can be fitted on it too."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from varkit.baselines.protocol import COLUMNS, Steps
from varkit.core.reprs import short_repr


@dataclass(frozen=True, eq=False)
class Earlier:
    """The columns of `Steps`. Before the first batch there are none."""

    observations: np.ndarray | None = None
    times: np.ndarray | None = None
    actions: np.ndarray | None = None
    targets: np.ndarray | None = None

    __repr__ = short_repr

    @classmethod
    def of(cls, steps: Steps) -> "Earlier":
        return cls(*(getattr(steps, name) for name in COLUMNS))

    def after(self, steps: Steps) -> Steps:
        """`steps`, and then these."""
        if self.times is None:
            return steps
        both: dict[str, Any] = {x: np.concatenate([getattr(steps, x), getattr(self, x)]) for x in COLUMNS}
        return replace(steps, **both)
