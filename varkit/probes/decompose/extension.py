"""Adding steps to a stored decomposition, which is sound only if both measure the very same thing."""

import hashlib
from dataclasses import fields, replace
from typing import Any

import numpy as np
import xarray as xr

from varkit.config.editions import later_keys
from varkit.config.env_kwargs import as_typed, storable
from varkit.config.probes import DecomposeConfig
from varkit.core.errors import UsageError
from varkit.estimators import Batch
from varkit.policies import Categorical
from varkit.probes.decompose.models import Models
from varkit.probes.decompose.shard import MOST_ENUMERATED, Sharding
from varkit.probes.fitting import PILOT_EPISODES
from varkit.results import store

MAY_DIFFER = ("agent", "budget", "precision", "precision_terms", "precision_signal", "scales")
"""The settings that an extension may change."""


def fingerprint_of(batch: Batch, models: Models) -> str:
    """Changes with the policy, the environment, the critic or a baseline."""
    data = batch.trajectories.select(0, PILOT_EPISODES)
    inputs = (data.observations, data.times)
    parts = [batch.policy.parameters, data.observations, data.rewards, models.critic(*inputs)]
    parts += [b.predict(*inputs) for b in models.states]
    parts += [phi.control(batch.policy, *inputs, data.actions).values for phi in models.actions]
    return hashlib.sha256(b"".join(np.asarray(part).tobytes() for part in parts)).hexdigest()[:16]


def first_budget(stored: xr.Dataset) -> int:
    if stored.attrs.get("kind") != "decompose" or "sums" not in stored:
        raise UsageError("only a whole result of decompose, for one agent, can be extended")
    return int(stored.attrs["first_budget"])


def _settings(stored: xr.Dataset) -> dict[str, Any]:
    return later_keys(DecomposeConfig) | store.settings_of(stored)


def extension_config(stored: xr.Dataset) -> DecomposeConfig:
    """The settings from which an extension starts: the stored ones, less any precision."""
    budget, before = first_budget(stored), _settings(stored)
    kept = {field.name: before[field.name] for field in fields(DecomposeConfig) if field.name in before}
    return replace(DecomposeConfig(**kept), budget=budget, precision=None)


def require_same_design(stored: xr.Dataset, design: Sharding, batch: Batch) -> None:
    """A result without the attribute `seen` drew no rare actions, and knew no cut but the horizon."""
    if "seen" in stored.attrs:
        return
    data, family = batch.trajectories, batch.policy.family
    if design.exploration or (isinstance(family, Categorical) and family.size > MOST_ENUMERATED):
        fault = "could miss this policy's rare actions"
    elif (data.lengths[~data.terminated] < batch.horizon).any():
        fault = "did not allow for an environment that truncates its own episodes"
    else:
        return
    raise UsageError(f"cannot extend the result: the varkit that made it {fault}. Measure it afresh")


def require_extensible(stored: xr.Dataset, settings: dict[str, Any], fingerprint: str) -> None:
    before = _settings(stored)
    now = settings.get("env_kwargs") or {}
    if missing := {key: x for key, x in (before.get("env_kwargs") or {}).items() if now.get(key) != x}:
        raise UsageError(
            "cannot extend a result whose env_kwargs differ from these. varkit keeps its numbers, flags and "
            "single words, but no path or object that only a stored file names. If you trust this result's, "
            f"give {as_typed(storable(missing) or {})}"
        )
    for key, value in ({"env_kwargs": None} | settings).items():
        if key not in MAY_DIFFER and before.get(key) != value:
            raise UsageError(
                f"cannot extend a result whose {key} is {before.get(key)!r} with {key} = {value!r}"
            )
    if stored.attrs["fingerprint"] != fingerprint:
        raise UsageError(
            "cannot extend the result: the same seed gave other episodes or baselines, so the agent, the "
            "environment, a package's version or the kind of processor has changed"
        )
