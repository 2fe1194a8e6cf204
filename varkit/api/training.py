"""Training, as users call it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import xarray as xr

from varkit.api.arguments import entry_point
from varkit.config.settings import TrainConfig
from varkit.core.progress import Progress, reporting
from varkit.estimators import Estimator
from varkit.runs import run


@entry_point(TrainConfig, env="EnvSource", env_kwargs="Mapping[str, Any] | None")
def train(
    config: TrainConfig | None = None,
    *,
    out: str | Path | None = None,
    estimator: Estimator | str | None = None,
    progress: bool | Progress = False,
    **options: Any,
) -> xr.Dataset:
    """Train a policy by TRPO, TNPG, PPO or A2C with a K-fold baseline.

    `env` may also be a function that makes an environment. An option that the run would not use is refused.

    Args:
        out: A folder for the checkpoints and `run.nc`. The same call then resumes the run, with the defaults
            that it began with. A run with an environment function cannot be resumed, since nothing shows
            that it is unchanged.
        estimator: A name such as "pooled,capg", which stands for some of the options; or, in the place of
            those, "module:Class" or an `Estimator`.

    Returns:
        The record of the run along `iteration`, with the results of its probes.

    Examples:
        >>> import varkit
        >>> run = varkit.train(env="varkit/LQG-v0", folds=2, iterations=3, batch_steps=200)
        >>> run["episode_return"].sizes["iteration"]
        3
    """
    with reporting(progress) as shown:
        return run.train(config, out=out, estimator=estimator, progress=shown, **options)
