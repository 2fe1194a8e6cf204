"""A Stable-Baselines3 callback that probes during training. Importing it needs SB3."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from stable_baselines3.common.callbacks import BaseCallback

from varkit import measure, store
from varkit.config import CompareConfig, DecomposeConfig
from varkit.errors import BudgetTooSmall, UsageError
from varkit.progress import log
from varkit.seeding import draw_seeds, stream
from varkit.simulators import EnvSource
from varkit.validation import named_fields, nearest

CONFIGS = {"decompose": DecomposeConfig, "compare": CompareConfig}


class ProbeCallback(BaseCallback):
    """Measures the first policy, one about each `every` steps, and the last. Training stays bit-identical.

    Args:
        out: A .nc file, rewritten after each measurement. It must not exist yet.
        probe: "decompose" or "compare".
        env: As in `load_agent`; needed only if the model's environment cannot be rebuilt.
        options: The probe's settings, such as budget and seed.
    """

    def __init__(
        self,
        every: int,
        out: str | Path | None = None,
        *,
        probe: str = "decompose",
        env: EnvSource | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if probe not in CONFIGS:
            raise UsageError(f"unknown probe {probe!r}; {nearest(probe, CONFIGS)}")
        if not every >= 1:
            raise UsageError(f"every must be a number of steps from 1, not {every!r}")
        if out is not None:
            store.require_writable(Path(out), overwrite=False)
        self._config = CONFIGS[probe](**named_fields(CONFIGS[probe], options))
        self._every, self._out, self._probe, self._env = every, out, getattr(measure, probe), env
        self._results: dict[int, xr.Dataset] = {}
        self._due = 0

    @property
    def result(self) -> xr.Dataset:
        """The measurements so far, along `checkpoint`, with a `train_steps` coordinate."""
        if not self._results:
            raise UsageError("nothing has been measured yet: pass the callback to model.learn")
        return store.series(dict(enumerate(self._results.values())))

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps >= self._due:
            self._measure()

    def _on_training_end(self) -> None:
        self._measure()

    def _measure(self) -> None:
        steps = self.model.num_timesteps
        self._due = (steps // self._every + 1) * self._every
        seed = int(draw_seeds(stream(self._config.seed, "callback", steps), 1)[0])
        with _global_generators_kept():
            try:
                self._results[steps] = self._probe(self.model, self._env, config=self._config, seed=seed)
            except BudgetTooSmall as error:
                if not self._results:
                    raise
                log.warning("no measurement at step %d: %s", steps, error)
        if self._out is not None:
            store.save(self.result, self._out)


@contextmanager
def _global_generators_kept() -> Iterator[None]:
    """SB3 draws from the global generators, and so may the user's environment while it is probed."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
