"""Names that depend on a config alone."""

import hashlib
import json
import re
from itertools import accumulate
from typing import Any

from varkit.config.editions import TODAY, Edition, identity
from varkit.config.settings import TrainConfig, as_json
from varkit.config.validation import label

MAX_NAME = 60
"""Before the seed and the digest. A study's deepest file then leaves over 100 of Windows' 260 characters."""
ORIGINAL_MAX_NAME = 100


def run_name(config: TrainConfig, edition: Edition = TODAY) -> str:
    """A folder's name: the first keys that differ from the edition's defaults, and a digest of all.

    >>> run_name(TrainConfig(env="varkit/LQG-v0", max_kl=0.01))[:-9]
    'LQG-v0_trpo_K1_max_kl=0.01_seed0'
    """
    values, usual = as_json(config), as_json(edition.config(TrainConfig, {"preset": config.preset}))
    usual["preset"] = "default"
    usual |= {key: values[key] for key in ("env", "algo", "folds", "seed")}
    changed = [f"{key}={label(x)}" for key, x in (config.env_kwargs or {}).items()]
    changed += filter(None, [(values.pop("estimator") or "").replace(",", "-").replace(":", "-")])
    del values["env_kwargs"]
    if values["final_kl"] is None:  # It goes with a max_kl that was given.
        del values["final_kl"]
    changed += [f"{key}={label(x)}" for key, x in values.items() if x != usual[key]]
    parts = [re.split("[/:]", config.env)[-1], config.algo, f"K{config.folds}", *changed]
    parts = [re.sub(r"[^\w.=-]", "", part, flags=re.ASCII) for part in parts]
    if edition.original:
        readable = "_".join(parts)[:ORIGINAL_MAX_NAME]
    else:
        # A value that was cut short would read as another.
        starts = accumulate(parts, "{}_{}".format)
        readable = max((x for x in starts if len(x) <= MAX_NAME), key=len, default=parts[0][:MAX_NAME])
    return f"{readable}_seed{config.seed}_{digest(config)}"


def digest(config: Any) -> str:
    return hashlib.sha256(json.dumps(identity(config), sort_keys=True).encode()).hexdigest()[:8]
