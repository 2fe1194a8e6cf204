"""The keys that stored configs have, and the defaults under which they were written.

A folder is recognised by reading its command again under each edition of the defaults. So:

- To change a default or a preset, put an `Edition` with the new values at the end of `RELEASED`.
- To add a field, put it in `ADDED`, with the value that describes all work done before it.
- To rename a field, give it `metadata={"stored": OLD_NAME}`. Nothing here changes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from varkit.config.estimator_names import read_name
from varkit.config.probes import CompareConfig, DecomposeConfig
from varkit.config.settings import TrainConfig, as_json, usual_updates
from varkit.config.validation import checked, named_fields
from varkit.core.errors import UsageError

C = TypeVar("C")
Keys = Mapping[str, Any]

FIRST: dict[type, Keys] = {
    TrainConfig: {
        "env": "Hopper-v5", "algo": "trpo", "folds": 1, "same_batch": False, "average": "gradient",
        "iterations": 125, "batch_steps": 8000, "max_kl": 0.05, "gamma": 0.99, "gae_lambda": None,
        "horizon": None, "baseline": "linear", "action_baseline": "none", "standardize": True, "scale": 1.0,
        "ipg": False, "baseline_sizes": [32, 32], "baseline_updates": 40, "baseline_epochs": None,
        "baseline_minibatch": 128, "baseline_rate": 0.003, "policy_sizes": [64, 64],
        "linear_last_layer": False, "initial_std": 1.0, "normalize_observations": True, "cg_steps": 10,
        "cg_damping": 0.1, "backtracks": 15, "probe_every": 0, "probes": [], "probe_budget": 1_000_000,
        "probe_replicates": 50, "probe_folds": [1, 2, 4], "checkpoint_every": 25, "preset": "default",
        "seed": 0,
    },
    DecomposeConfig: {
        "gamma": None, "gae_lambda": None, "horizon": None, "seed": 0, "budget": 2_000_000,
        "baseline": "horizon", "scales": [0.0, 0.1, 0.25, 0.5, 0.75, 1.0], "time_bins": 5, "precision": None,
        "precision_terms": ["trajectory", "action", "state"], "precision_signal": "return",
    },
    CompareConfig: {
        "gamma": None, "gae_lambda": None, "horizon": None, "seed": 0, "folds": [1, 2, 4], "same_batch": True,
        "episodes": 16, "replicates": 200, "baseline": None, "estimators": [],
        "gae_lambdas": [0.0, 0.5, 0.8, 0.9, 0.95, 0.98, 1.0], "batch_steps": None, "fold_cosine": True,
    },
}  # fmt: skip
"""The keys that every stored config has, with the defaults of 0.1.0. These never change."""
FIRST_PRESETS: dict[str, Keys] = {
    "paper": {
        "env": "varkit/RllabHopper-v0", "iterations": 500, "batch_steps": 5000, "max_kl": 0.08,
        "gae_lambda": 1.0, "baseline": "mlp", "baseline_updates": 10, "baseline_minibatch": 50,
        "baseline_rate": 0.001, "policy_sizes": [100, 50, 25], "linear_last_layer": True,
        "normalize_observations": False, "cg_damping": 1e-5,
    },
}  # fmt: skip
ADDED: dict[type, Keys] = {
    TrainConfig: {
        "learning_rate": None, "n_epochs": 10, "minibatch": 128, "clip_range": 0.2, "ent_coef": 0.0,
        "max_grad_norm": 0.5, "env_kwargs": None, "family": "gaussian", "take_every_step": False,
        "estimator": None, "pooled": False, "capg": False, "trajectory_control": False, "td_lambda": 0.8,
        "group_size": 4, "fisher_steps": None, "final_kl": None, "fit_critic": False,
        "probe_step_gain": False, "streams": 0, "initial_noise": 1.2,
    },
    DecomposeConfig: {"action_fit": "signal"},
    CompareConfig: {
        "n_steps": None, "n_envs": None, "normalize_advantage": None, "fit_steps": None, "settings": [],
        "changes": [], "step_gain": False, "ipg_scales": [],
    },
}  # fmt: skip
"""Each later key, with the value that a config stored without it has."""
SECOND: dict[type, Keys] = {
    TrainConfig: {
        "iterations": 250, "batch_steps": 4000, "max_kl": None, "baseline": "td", "baseline_sizes": [64, 64],
        "baseline_updates": None, "baseline_minibatch": 256, "baseline_rate": 0.002, "initial_std": None,
        "cg_steps": 20, "cg_damping": 0.3, "capg": None, "fisher_steps": 10_000,
    },
    DecomposeConfig: {"action_fit": "td"},
    CompareConfig: {},
}  # fmt: skip
"""The defaults that the release after 0.1.0 changed."""
SECOND_PAPER: Keys = {
    "baseline_sizes": [32, 32], "initial_std": 1.0, "cg_steps": 10, "capg": False, "fisher_steps": None,
    "take_every_step": True,
}  # fmt: skip
THIRD: dict[type, Keys] = {
    TrainConfig: {
        "gamma": 0.995, "cg_steps": 10, "cg_damping": 1.0, "td_lambda": 0.9, "streams": None,
        "initial_noise": 0.85, "fit_critic": None,
    },
    DecomposeConfig: {},
    CompareConfig: {},
}  # fmt: skip
"""Those that the next release changed."""
THIRD_PAPER: Keys = {"gamma": 0.99, "streams": 0, "td_lambda": 0.8, "initial_noise": 1.2}
DEPENDENT = ("max_kl", "final_kl", "baseline_updates")
"""Keys for which None asks for the default."""


@dataclass(frozen=True)
class Edition:
    """How a release filled in the keys that a command left out. A key that it lacks has today's default."""

    defaults: Mapping[type, Keys] = field(default_factory=dict)
    presets: Mapping[str, Keys] = field(default_factory=dict)
    original: bool = False
    """As in 0.1.0: folders have long names, and a study's runs keep the keys that they do not use."""
    own_critic: bool = False
    """Whether a study's probes get each run's own critic. Otherwise they fit one."""
    falling_kl: tuple[float, float] = 0.15, 0.02
    steps_for_update: int = 20
    """What it filled in for max_kl and final_kl, and the batch's steps for each of baseline_updates."""

    def config(self, kind: type[C], given: Keys) -> C:
        given, usual = named_fields(kind, given), dict(self.defaults.get(kind, {}))
        if kind is TrainConfig:
            usual |= self.presets.get(checked(kind, "preset", given.get("preset", "default")), {})
            if name := checked(kind, "estimator", given.get("estimator")):
                named = read_name(name, kind).over(given.get("folds"))
                usual = {key: x for key, x in usual.items() if key not in named}
            given = {key: x for key, x in given.items() if x is not None or key not in DEPENDENT}
            usual |= self._dependent(usual | given) if self.defaults else {}
        return kind(**named_fields(kind, usual) | given)

    def _dependent(self, keys: Keys) -> Keys:
        filled: dict[str, Any] = {}
        if keys["max_kl"] is None:
            filled["max_kl"], filled["final_kl"] = self.falling_kl
        if keys.get("baseline_updates", 0) is None:
            steps = checked(TrainConfig, "batch_steps", keys["batch_steps"])
            filled["baseline_updates"] = usual_updates(steps, self.steps_for_update)
        return filled


RELEASED: tuple[Edition, ...] = (
    Edition({kind: {**FIRST[kind], **ADDED[kind]} for kind in FIRST}, FIRST_PRESETS),
)
RELEASED += (
    Edition(
        {kind: {**keys, **SECOND[kind]} for kind, keys in RELEASED[0].defaults.items()},
        {"paper": {**FIRST_PRESETS["paper"], **SECOND_PAPER}},
    ),
)
RELEASED += (
    Edition(
        {kind: {**keys, **THIRD[kind]} for kind, keys in RELEASED[1].defaults.items()},
        {"paper": {**RELEASED[1].presets["paper"], **THIRD_PAPER}},
        own_critic=True,
        falling_kl=(0.2, 0.003),
        steps_for_update=50,
    ),
)
TODAY, ORIGINAL = Edition(own_critic=True), replace(RELEASED[0], original=True)
EDITIONS = (ORIGINAL, *RELEASED, TODAY)
"""Oldest first."""


def later_keys(kind: type) -> dict[str, Any]:
    return {key: ADDED[kind].get(key, x) for key, x in as_json(kind()).items() if key not in FIRST[kind]}


def identity(config: Any) -> dict[str, Any]:
    """What a config's name rests on. A later key counts only if it departs from what was done before it."""
    values = as_json(config)
    if type(config) not in FIRST:
        return values
    later = {key: values[key] for key, before in later_keys(type(config)).items() if values[key] != before}
    return {key: values[key] for key in FIRST[type(config)]} | later


def is_whole(keys: Keys) -> bool:
    """Whether these are all the settings of a run, as its record gives them."""
    return named_fields(TrainConfig, FIRST[TrainConfig]).keys() <= named_fields(TrainConfig, keys).keys()


def stored_config(stored: Keys, path: Path) -> TrainConfig:
    """The config that the file at `path` records. No key takes today's default."""
    if missing := [key for key in FIRST[TrainConfig] if key not in stored]:
        raise UsageError(f"cannot read {path}: its config lacks {', '.join(missing)}")
    values = later_keys(TrainConfig) | dict(stored)
    if unknown := values.keys() - as_json(TrainConfig()).keys():
        raise UsageError(f"{path} sets {', '.join(sorted(unknown))}, unknown to this varkit: upgrade it")
    return TrainConfig(**named_fields(TrainConfig, values))
