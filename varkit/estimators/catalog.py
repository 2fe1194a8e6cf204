"""The built-in estimators, from a config or by name."""

from dataclasses import replace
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
from varkit.config import BaselineName, TrainConfig
from varkit.errors import UsageError
from varkit.estimators.policy_gradient import PolicyGradient
from varkit.validation import field_name, from_text, nearest

VALUE_FUNCTIONS = ("linear", "mlp", "horizon")
"""The baselines that estimate V, and so can serve as GAE's critic."""
KEYS = (
    "folds",
    "same_batch",
    "gae_lambda",
    "action_baseline",
    "standardize",
    "scale",
    "ipg",
    "linear_last_layer",
)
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
        folds=None if config.baseline == "leave-one-out" else config.folds,
        same_batch=config.same_batch,
        action_baseline=None if config.action_baseline == "none" else action,
        gae_lambda=usual_lambda if config.gae_lambda is None else config.gae_lambda,
        scale=config.scale,
        standardize=config.standardize,
        ipg=config.ipg,
    )


def named_estimator(name: str) -> PolicyGradient:
    """Plain returns and a 4-fold linear baseline, changed by a comma-separated list of names and keys.

    >>> estimator = named_estimator("q-prop,ipg=true,scale=0.5")
    >>> estimator.ipg, estimator.scale, estimator.folds
    (True, 0.5, 4)
    """
    changes: dict[str, Any] = {}
    for part in name.lower().replace(" ", "").split(","):
        key, is_pair, text = part.partition("=")
        if is_pair:
            changes[_estimator_key(key)] = from_text(text)
        elif key in NAMED:
            changes |= NAMED[key]
        else:
            raise UsageError(f"unknown estimator {key!r}; {nearest(key, NAMED)}")
    plain = TrainConfig(baseline="linear", folds=4, gae_lambda=1.0, standardize=False)
    return build_estimator(replace(plain, **changes))


def _estimator_key(key: str) -> str:
    name = field_name(TrainConfig, key)
    if name not in KEYS and not name.startswith("baseline"):
        raise UsageError(f"{name} is a training key, but it does not change the estimator")
    return name
