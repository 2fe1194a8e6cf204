"""Names that depend on a config alone."""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

from varkit.config import TrainConfig, as_json, train_config

MAX_NAME = 100


def run_name(config: TrainConfig) -> str:
    """A folder's name that depends on the config alone: what differs from the preset, and a digest of all.

    >>> run_name(TrainConfig(env="varkit/LQG-v0", max_kl=0.01))[:-9]
    'LQG-v0_trpo_K1_max_kl=0.01_seed0'
    """
    values, usual = as_json(config), as_json(train_config({"preset": config.preset}))
    usual |= {key: values[key] for key in ("env", "algo", "folds", "seed")} | {"preset": "default"}
    changed = [f"{key}={label(value)}" for key, value in values.items() if value != usual[key]]
    parts = [re.split("[/:]", config.env)[-1], config.algo, f"K{config.folds}", *changed]
    readable = re.sub(r"[^\w.=-]", "", "_".join(parts), flags=re.ASCII)[:MAX_NAME]
    return f"{readable}_seed{config.seed}_{digest(values)}"


def label(value: Any) -> str:
    """A config value as short text.

    >>> label((64, 64)), label(True)
    ('64-64', 'true')
    """
    if isinstance(value, list | tuple):
        return "-".join(map(label, value)) or "none"
    return value if isinstance(value, str) else str(value).lower()


def digest(values: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
