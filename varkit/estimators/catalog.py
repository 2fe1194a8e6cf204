"""The estimators, from a config or by name."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from varkit.baselines import (
    ActionBaseline,
    AdvantageModel,
    Baseline,
    LinearBaseline,
    MeanBaseline,
    NeuralActionBaseline,
    NeuralBaseline,
    Regressor,
    TDBaseline,
    ZeroBaseline,
)
from varkit.config.editions import RELEASED
from varkit.config.estimator_names import GROUP_BASELINES, Name, read_name
from varkit.config.settings import TrainConfig
from varkit.estimators.clipping import ClippedScores
from varkit.estimators.groups import GroupBaseline
from varkit.estimators.own import made_estimator
from varkit.estimators.policy_gradient import PolicyGradient
from varkit.estimators.protocol import Estimator
from varkit.estimators.unused import require_used, unused_by_estimator

USUAL_LAMBDA = {"linear": 0.95, "mlp": 0.95, "horizon": 0.95, "td": 0.92}
VALUE_FUNCTIONS = tuple(USUAL_LAMBDA)
"""The baselines that estimate V, and so can serve as GAE's critic."""
PLAIN = {"baseline": "linear", "folds": 4, "gae_lambda": 1.0, "standardize": False}
"""What a name changes, outside training."""
PLAIN_TD = {
    "baseline_sizes": (64, 64),
    "baseline_epochs": 12,
    "baseline_minibatch": 256,
    "baseline_rate": 0.002,
}
"""Likewise, where the name has a network that is fitted by temporal differences."""


def build_estimator(config: TrainConfig) -> PolicyGradient:
    """The unfitted estimator that this config's keys describe. It never imports what `estimator` names."""
    regressor = Regressor(
        hidden=config.baseline_sizes,
        linear_last=config.linear_last_layer,
        updates=config.baseline_updates or 0,
        epochs=config.baseline_epochs,
        minibatch=config.baseline_minibatch,
        rate=config.baseline_rate,
    )
    steady = replace(regressor, relu=True, steady=True)
    baselines: dict[str, Baseline] = {
        "constant": MeanBaseline(),
        "time": MeanBaseline(by_time=True),
        "leave-one-out": MeanBaseline(by_time=True),
        "linear": LinearBaseline(),
        "mlp": NeuralBaseline(regressor),
        "horizon": NeuralBaseline(regressor, horizon_aware=True),
        "optimal": NeuralBaseline(regressor, horizon_aware=True, score_weighted=True),
        "td": TDBaseline(NeuralBaseline(steady, horizon_aware=True), config.td_lambda),
    }
    actions: dict[str, ActionBaseline] = {
        "full": NeuralActionBaseline(regressor, timed=config.baseline != "mlp"),
        "q-prop": NeuralActionBaseline(regressor, linearized=True, timed=config.baseline != "mlp"),
        "td": AdvantageModel(steady),
    }
    scaling: dict[str, Any] = {
        "capg": bool(config.capg),
        "scale": config.scale,
        "standardize": config.standardize,
    }
    if config.baseline in GROUP_BASELINES:
        group = GroupBaseline(config.group_size, config.baseline == "rloo", config.baseline == "grpo")
        return PolicyGradient(folds=1, group=group, **scaling)
    folds = 1 if config.same_batch else None if config.baseline == "leave-one-out" else config.folds
    return PolicyGradient(
        baseline=baselines.get(config.baseline, ZeroBaseline()),
        folds=folds,
        same_batch=config.same_batch,
        pooled=config.pooled and "pooled" not in unused_by_estimator(config),
        action_baseline=actions.get(config.action_baseline),
        trajectory_control=config.trajectory_control,
        gae_lambda=USUAL_LAMBDA.get(config.baseline, 1.0) if config.gae_lambda is None else config.gae_lambda,
        ipg=config.ipg,
        **scaling,
    )


def own_estimator(config: TrainConfig) -> Estimator | None:
    """The user's estimator, if the config names one. That imports a module: give it no stored config."""
    name = config.own_estimator
    return None if name is None else estimator_of(Name({"capg": config.capg}, own=name))


def named_estimator(name: str, strict: bool = True) -> Estimator:
    """Plain returns and a 4-fold linear baseline, changed by a comma-separated list of names and keys.

    A key that the estimator would not use is refused, unless `strict` is off. `module:Class` is an estimator
    of your own.

    >>> estimator = named_estimator("q-prop,ipg=true,scale=0.5")
    >>> estimator.ipg, estimator.scale, estimator.folds
    (True, 0.5, 4)
    """
    return estimator_of(read_name(name, TrainConfig, strict), strict)


def estimator_of(name: Name, strict: bool = True, start: Mapping[str, Any] = {}) -> Estimator:
    """`start` holds the keys in which the name starts from something other than `PLAIN`."""
    if name.own:
        estimator = made_estimator(name.own)
        return ClippedScores(estimator) if name.keys.get("capg") else estimator
    keys = {**PLAIN, **start, **name.keys}
    if "td" in (keys["baseline"], keys.get("action_baseline")):
        keys = PLAIN_TD | ({"baseline_epochs": None} if "baseline_updates" in keys else {}) | keys
    # A name labels stored rows, so what it stands for does not follow the trainer's defaults.
    config = RELEASED[0].config(TrainConfig, keys)
    if strict:
        parts = [key for key in ("pooled", "action_baseline") if key in name.keys]
        require_used(config, [*name.spelled, *parts, "baseline"], unused_by_estimator(config))
    return build_estimator(config)
