"""Where the studies run, and how they avoid running anything twice."""

import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

import varkit
from varkit.studies import read_study

HERE = Path(__file__).parent
QUICK = {"iterations": 2, "batch_steps": 80, "horizon": 10, "checkpoint_every": 1}
WHOLE_EPISODES = {
    "streams": 0, "gamma": 0.99, "td_lambda": 0.8, "baseline_updates": 200, "cg_steps": 20, "cg_damping": 0.3,
    "initial_noise": 1.2,
}  # fmt: skip
FALLING_KL = {"max_kl": 0.15, "final_kl": 0.02}
"""The studies' own trainer. Its batches are whole episodes, which every estimator can take."""


@dataclass(frozen=True)
class Context:
    work: Path
    """Holds the runs and their checkpoints, which are not committed."""
    results: Path
    quick: bool = False
    scheduler: str | None = None
    train: bool = True

    def settings(self, name: str, quick: Mapping[str, Any]) -> dict[str, Any]:
        """A TOML file's settings. In quick mode, `quick` overrides those of the file and of its cells."""
        settings = tomllib.loads((HERE / f"{name}.toml").read_text())
        if "grid" in settings or "cells" in settings:
            settings = settings if "preset" in settings else WHOLE_EPISODES | FALLING_KL | settings
        if not self.quick:
            return settings
        cells = [{key: quick.get(key, x) for key, x in cell.items()} for cell in settings.get("cells", [])]
        grid = {key: quick.get("grid", {}).get(key, x) for key, x in settings.get("grid", {}).items()}
        return settings | dict(quick) | {key: x for key, x in [("cells", cells), ("grid", grid)] if x}

    def sweep(self, name: str, quick: Mapping[str, Any], skip: Collection[str] = ()) -> xr.Dataset:
        study = read_study(self.settings(name, QUICK | dict(quick)))
        skip = skip if self.train else study.runs
        return varkit.sweep(study, self.work / name, scheduler=self.scheduler, skip=skip)

    def records(
        self, name: str, variables: list[str], quick: Mapping[str, Any], also_skip: Collection[str] = ()
    ) -> xr.Dataset:
        """Some variables of a study's complete runs. The stored ones are kept, and are not run again."""
        path = self.results / f"{name}_runs.nc"
        stored = varkit.load(path) if path.exists() else None
        held = [] if stored is None else stored["run"].values[stored["status"].values == "complete"].tolist()
        study = self.sweep(name, quick, [*held, *also_skip])
        complete = study["status"] == "complete"
        records = study[[x for x in variables if x in study]].where(complete).astype(np.float32)
        if stored is not None:
            # A run's name holds a digest of its config, so a changed study never takes up old numbers.
            before = _digests(stored["run"].where(stored["status"] == "complete", ""))
            before = before.reindex_like(complete, fill_value="")
            same = (before == _digests(study["run"])) & (before != "")
            kept = stored.drop_vars(["run", "status"]).reindex(complete.indexes).where(same)
            records, complete = records.combine_first(kept).reindex(complete.indexes), complete | same
        records = records.assign(run=study["run"], status=study["status"].where(~complete, "complete"))
        records.attrs = study.attrs
        if complete.any():
            save_extract(records, path)
        return records

    def checkpoint(self, name: str, run: xr.Dataset, iteration: int) -> Path:
        return self.work / name / "runs" / run["run"].item() / "checkpoints" / f"{iteration:06}.npz"

    def once(
        self, name: str, probe: Callable[..., xr.Dataset], *arguments: Any, **options: Any
    ) -> xr.Dataset:
        """A probe's result, kept beside the runs so that an interrupted study goes on from it."""
        if not (path := self.work / f"{name}.nc").exists():
            with varkit.workers(scheduler=self.scheduler) as mapper:
                varkit.save(probe(*arguments, mapper=mapper, **options), path)
        return varkit.load(path)


def _digests(names: xr.DataArray) -> xr.DataArray:
    return names.astype(str).str[-8:]


def save_extract(result: xr.Dataset, path: Path) -> None:
    """Without `simulator_steps`, which would count only the runs that the work folder holds just now."""
    attrs = {key: x for key, x in result.attrs.items() if key != "simulator_steps"}
    varkit.save(result.drop_attrs(deep=False).assign_attrs(attrs), path)


def task(env: str) -> str:
    return env.removeprefix("varkit/Rllab").split("-v")[0]
