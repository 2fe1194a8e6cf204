"""What a run records: its settings, its dataset and its table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from varkit.agents.checkpoint import Checkpoint
from varkit.config.settings import TrainConfig, as_json
from varkit.config.validation import field_name
from varkit.estimators import Estimator
from varkit.results import store
from varkit.results.formatting import number
from varkit.results.tables import Table
from varkit.runs.unused import replaced_by_estimator
from varkit.updates import RECORDS
from varkit.updates.trust_region import OUTCOMES

COUNTS = ("episodes", "sampled_steps", "steps", "line_search")


def recorded_settings(config: TrainConfig, own_estimator: Estimator | None) -> dict[str, Any]:
    if own_estimator is None:
        return as_json(config)
    replaced = replaced_by_estimator(config)
    kept = {key: x for key, x in as_json(config).items() if field_name(TrainConfig, key) not in replaced}
    return kept | {"estimator": type(own_estimator).__name__}


def run_dataset(
    last: Checkpoint, settings: dict[str, Any], probed: Sequence[xr.Dataset], simulator: str
) -> xr.Dataset:
    """The run up to `last`, with each probe's estimates along `probe_iteration`."""
    variables = {}
    for name, (long_name, units) in RECORDS.items():
        values = last.history[name].astype(np.int64 if name in COUNTS else np.float64)
        variables[name] = ("iteration", values, {"long_name": long_name, "units": units})
    run = xr.Dataset(variables, {"iteration": np.arange(1, last.iteration + 1)})
    run["line_search"].attrs |= {"flag_values": np.arange(len(OUTCOMES)), "flag_meanings": " ".join(OUTCOMES)}
    for estimates in probed:
        run = run.merge(estimates, join="outer", compat="no_conflicts")
    steps = sum(int(x.attrs["simulator_steps"]) for x in probed)
    complete = int(last.iteration == last.config.iterations)
    run.attrs = store.attributes(
        "train", settings, last.steps + steps, complete=complete, simulator=simulator
    )
    return run


def run_table(run: xr.Dataset) -> Table:
    shown = np.unique(np.linspace(0, run.sizes["iteration"] - 1, 5).round().astype(int))
    names = {"iteration": "iteration", "steps": "steps", "episode_return": "return", "kl": "KL"}
    names |= {"explained_variance": "explained variance"}
    values = [[float(run[name][i]) for name in names] for i in shown]
    return Table(
        "Training", list(names.values()), [["-" if np.isnan(x) else number(x) for x in v] for v in values]
    )
