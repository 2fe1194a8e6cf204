"""The built-in estimators, from a config or by name."""

import re
from typing import Any, get_args

from varkit.baselines import (
    Baseline,
    LinearBaseline,
    MeanBaseline,
    NeuralActionBaseline,
    NeuralBaseline,
    Regressor,
    ZeroBaseline,
)
from varkit.config.editions import RELEASED
from varkit.config.settings import BaselineName, TrainConfig
from varkit.config.validation import field_name, from_text, nearest
from varkit.core.errors import UsageError
from varkit.estimators.policy_gradient import PolicyGradient
from varkit.estimators.unused import NETWORK_KEYS, require_used, unused_by_estimator

VALUE_FUNCTIONS = ("linear", "mlp", "horizon")
"""The baselines that estimate V, and so can serve as GAE's critic."""
KEYS = (
    "baseline",
    "folds",
    "same_batch",
    "gae_lambda",
    "action_baseline",
    "standardize",
    "scale",
    "ipg",
    "linear_last_layer",
    *NETWORK_KEYS,
)
"""The training keys that describe an estimator."""
NAMED: dict[str, dict[str, Any]] = {name: {"baseline": name} for name in get_args(BaselineName)} | {
    "action": {"action_baseline": "full"},
    "q-prop": {"action_baseline": "q-prop"},
    "ipg": {"action_baseline": "q-prop", "standardize": True, "ipg": True},
    "ipg-unbiased": {"action_baseline": "q-prop", "standardize": True},
}


def build_estimator(config: TrainConfig) -> PolicyGradient:
    """The unfitted estimator that a run with this config trains with."""
    regressor = Regressor(
        hidden=config.baseline_sizes,
        linear_last=config.linear_last_layer,
        updates=config.baseline_updates,
        epochs=config.baseline_epochs,
        minibatch=config.baseline_minibatch,
        rate=config.baseline_rate,
    )
    baselines: dict[str, Baseline] = {
        "none": ZeroBaseline(),
        "constant": MeanBaseline(),
        "time": MeanBaseline(by_time=True),
        "leave-one-out": MeanBaseline(by_time=True),
        "linear": LinearBaseline(),
        "mlp": NeuralBaseline(regressor),
        "horizon": NeuralBaseline(regressor, horizon_aware=True),
        "optimal": NeuralBaseline(regressor, horizon_aware=True, score_weighted=True),
    }
    action = NeuralActionBaseline(
        regressor, linearized=config.action_baseline == "q-prop", timed=config.baseline != "mlp"
    )
    usual_lambda = 0.95 if config.baseline in VALUE_FUNCTIONS else 1.0
    return PolicyGradient(
        baseline=baselines[config.baseline],
        folds=1 if config.same_batch else None if config.baseline == "leave-one-out" else config.folds,
        same_batch=config.same_batch,
        action_baseline=None if config.action_baseline == "none" else action,
        gae_lambda=usual_lambda if config.gae_lambda is None else config.gae_lambda,
        scale=config.scale,
        standardize=config.standardize,
        ipg=config.ipg,
    )


def named_estimator(name: str, strict: bool = True) -> PolicyGradient:
    """Plain returns and a 4-fold linear baseline, changed by a comma-separated list of names and keys.

    A key that the estimator would not use is refused, unless `strict` is off.

    >>> estimator = named_estimator("q-prop,ipg=true,scale=0.5")
    >>> estimator.ipg, estimator.scale, estimator.folds
    (True, 0.5, 4)
    """
    changes: dict[str, Any] = {}
    keys = []
    for part in name.lower().replace(" ", "").split(","):
        key, is_pair, text = part.partition("=")
        if is_pair:
            keys.append(key := _estimator_key(key))
            more = {key: _value(key, text)}
        elif key in NAMED:
            more = NAMED[key]
        else:
            raise UsageError(f"unknown estimator {key!r}; {nearest(key, NAMED)}")
        for key, value in more.items():
            # `ipg,standardize=false` adjusts what the name stands for.
            adjusts = is_pair and key in ("standardize", "ipg") and keys.count(key) == 1
            if strict and not adjusts and changes.get(key, value) != value:
                raise UsageError(f"{name!r} sets {key} to both {changes[key]!r} and {value!r}")
        changes |= more
    plain = {"baseline": "linear", "folds": 4, "gae_lambda": 1.0, "standardize": False}
    # A name labels stored rows, so what it stands for does not follow the trainer's defaults.
    config = RELEASED[0].config(TrainConfig, plain | changes)
    if strict:
        require_used(config, [*keys, "baseline"], unused_by_estimator(config))
    return build_estimator(config)


def _estimator_key(key: str) -> str:
    if (name := field_name(TrainConfig, key)) not in KEYS:
        raise UsageError(f"{name} is a training key, but it does not change the estimator")
    return name


def _value(key: str, text: str) -> Any:
    return layer_sizes(text) if key == "baseline_sizes" else from_text(text)


def layer_sizes(text: str) -> tuple[Any, ...]:
    """Commas part the keys, so layers are written as in a run's name: 8, 64-64 or none."""
    return () if text == "none" else tuple(map(from_text, re.split("[-x]", text)))
