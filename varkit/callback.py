"""A Stable-Baselines3 callback that probes during training. Importing it needs SB3."""

from pathlib import Path
from typing import Any

import xarray as xr
from stable_baselines3.common.callbacks import BaseCallback

from varkit.api.measure import run_probe
from varkit.config.validation import named_fields
from varkit.core.errors import NotSaved, UsageError
from varkit.core.progress import Progress, log
from varkit.core.seeding import draw_seeds, stream
from varkit.probes.catalog import probe_named
from varkit.results import series, store
from varkit.results.delivery import deliver
from varkit.simulators import EnvSource
from varkit.simulators.general.global_noise import seeded_globals


class ProbeCallback(BaseCallback):
    """Measures the first policy, one about each `every` steps, and the last. Training stays bit-identical.

    Only the first measurement can stop the training. A later failure, or one to write `out`, is logged.

    Args:
        every: Training steps between measurements.
        out: A .nc file, rewritten after each measurement.
        probe: "decompose", "compare", or the name of one that you have registered.
        env: As in `load_agent`; needed only if the model's environment cannot be rebuilt.
        overwrite: Whether `out` may exist already.
        progress: As in `decompose`, for each measurement.
        **options: The probe's options, such as `budget` and `seed`.

    Examples:
        >>> from stable_baselines3 import A2C
        >>> callback = ProbeCallback(every=1000, budget=1e4, horizon=10)
        >>> model = A2C("MlpPolicy", "CartPole-v1", seed=0).learn(10, callback)
        >>> callback.result.sizes["checkpoint"]
        2
    """

    def __init__(
        self,
        every: int,
        out: str | Path | None = None,
        *,
        probe: str = "decompose",
        env: EnvSource | None = None,
        overwrite: bool = False,
        progress: bool | Progress = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self._probe = probe_named(probe)
        if not every >= 1:
            raise UsageError(f"every must be a number of steps from 1, not {every!r}")
        if out is not None:
            store.require_netcdf_name(Path(out))
            store.require_writable(Path(out), overwrite)
        self._config = self._probe.config(**named_fields(self._probe.config, options))
        self._config.require_used()
        self._every, self._out, self._env, self._progress = every, out, env, progress
        self._results: dict[int, xr.Dataset] = {}
        self._failures: list[str] = []
        self._due = 0

    @property
    def result(self) -> xr.Dataset:
        """The measurements so far, along `checkpoint`, with a `train_steps` coordinate."""
        if not self._results:
            raise UsageError("nothing has been measured yet: pass the callback to model.learn")
        return _series(self._results).assign_attrs(
            {"failures": "\n".join(self._failures)} if self._failures else {}
        )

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
        try:
            with seeded_globals(seed):
                measured = run_probe(
                    self._probe,
                    self.model,
                    self._env,
                    config=self._config,
                    progress=self._progress,
                    seed=seed,
                )
            results = self._results | {steps: measured}
            _series(results)  # One that does not line up with the others must not spoil them.
        except Exception as error:
            # The first measurement comes before any training, so stopping there loses nothing.
            if not self._results:
                raise
            log.warning("no measurement at step %d: %s: %s", steps, type(error).__name__, error)
            self._failures.append(f"step {steps} is left out: {error}")
        else:
            self._results = results
        self._save()

    def _save(self) -> None:
        if self._out is not None:
            try:
                content = store.as_netcdf(result := self.result)
                deliver(lambda path: {path: content}, Path(self._out), True, result)
            except NotSaved as error:
                log.warning("%s. Training goes on, and the callback's `result` has every measurement", error)


def _series(results: dict[int, xr.Dataset]) -> xr.Dataset:
    return series.along_checkpoints(dict(enumerate(results.values())))
