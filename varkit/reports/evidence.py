"""The three measurements behind a report."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import xarray as xr

from varkit.agents.record import Agent
from varkit.results import store
from varkit.results.formatting import number
from varkit.stats.estimate import Estimate


@dataclass(frozen=True, eq=False)
class Evidence:
    agent: Agent
    terms: xr.Dataset | None
    """None where the environment cannot be restored."""
    refusal: str
    batches: xr.Dataset
    assumptions: tuple[str, ...] = ()
    trial: xr.Dataset | None = None
    no_trial: str = ""
    """Why there is none."""

    @property
    def datasets(self) -> dict[str, xr.Dataset]:
        """By the probe's name."""
        return {x.attrs["kind"]: x for x in (self.terms, self.batches, self.trial) if x is not None}

    @property
    def recommendation(self) -> dict[str, Any]:
        return {} if self.trial is None else dict(json.loads(self.trial.attrs["recommendation"]))

    @cached_property
    def settings(self) -> dict[str, Any]:
        return store.settings_of(self.batches)

    @property
    def steps(self) -> int:
        return sum(int(x.attrs["simulator_steps"]) for x in self.datasets.values())

    @property
    def notes(self) -> list[str]:
        said = [x.attrs["notes"].splitlines() for x in (self.terms, self.batches) if x is not None]
        return list(dict.fromkeys(chain(*said, self.assumptions)))

    @property
    def trial_notes(self) -> list[str]:
        said = [] if self.trial is None else self.trial.attrs["notes"].splitlines()
        return [note for note in said if note not in self.notes]

    @cached_property
    def per_step(self) -> xr.Dataset:
        """The comparison, with GAE's errors as those of the mean over a batch's steps, like own_variance."""
        length = float(self.batches["episode_length"].sel(stat="estimate"))
        return self.batches.assign(self.batches[["gae_variance", "gae_bias2", "gae_mse"]] / length**2)

    @property
    def grid(self) -> xr.Dataset:
        """Over GAE's lambda, at the agent's own batch size and under its own critic, if it has one."""
        return self.per_step.sel(batch=self.settings["batch_steps"]).isel(critic=0)

    @property
    def own(self) -> xr.Dataset:
        """At all of the agent's own settings."""
        return self.grid.sel(gae_lambda=self.settings["gae_lambda"])

    def budget_for(self, stats: Estimate | xr.DataArray) -> str:
        """What would resolve an estimate whose interval holds zero. Errors fall as the root of the budget."""
        x = Estimate.of(stats)
        value, reach = float(x.value), float(x.half_width)
        if not np.isfinite(reach) or not reach > 0:
            return f"Try a budget of {in_millions(10 * self.steps)}."
        if x.positive:
            return f"A budget of {in_millions(4 * self.steps)} would halve the intervals."
        # A negative estimate is no guide, since most of these quantities cannot be negative.
        needed = in_millions(2 * self.steps * (reach / max(value, reach / 4)) ** 2)
        if value > reach / 4:
            return f"A budget of about {needed} would tell, if the estimate is near the truth."
        return f"A budget of about {needed} would narrow the interval about sixfold."


def in_millions(count: float) -> str:
    return f"{number(float(f'{count / 1e6:.2g}'))} million steps"
