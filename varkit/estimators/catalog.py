"""The estimators, from a config or by name, and the keys that each has no use for."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from varkit.baselines import (
    ActionBaseline,
    AdvantageModel,
    Baseline,
    FixedCritic,
    LinearBaseline,
    MeanBaseline,
    NeuralActionBaseline,
    NeuralBaseline,
    Regressor,
    TDBaseline,
    ZeroBaseline,
)
from varkit.config.editions import RELEASED
from varkit.config.estimator_names import (
    GROUP_BASELINES,
    KEYS,
    NETWORK_KEYS,
    SCALING_KEYS,
    SIGNAL_KEYS,
    VALUE_FUNCTIONS,
    Name,
    read_name,
)
from varkit.config.settings import TrainConfig
from varkit.core.errors import UsageError
from varkit.episodes.returns import Critic
from varkit.estimators.own import made_estimator
from varkit.estimators.policy_gradient import GroupBaseline, PolicyGradient
from varkit.estimators.protocol import Estimator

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
    if config.own_estimator:
        config = critic_config(config)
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
        gae_lambda=_usual_lambda(config) if config.gae_lambda is None else config.gae_lambda,
        ipg=config.ipg,
        **scaling,
    )


def _usual_lambda(config: TrainConfig) -> float:
    if config.baseline == "td":
        return 0.8 if config.streams else 0.92
    return 0.95 if config.baseline in VALUE_FUNCTIONS else 1.0


def has_critic(estimator: PolicyGradient) -> bool:
    """Whether its state baseline estimates V."""
    baseline = estimator.baseline
    if isinstance(baseline, NeuralBaseline):
        return not baseline.score_weighted
    return isinstance(baseline, TDBaseline | LinearBaseline)


def run_estimator(config: TrainConfig, own: Estimator | None) -> PolicyGradient:
    """That of a new run. The user's `own` gets the critic that the config's built-in estimator would have."""
    if own is None:
        return build_estimator(config)
    if not config.own_estimator:  # It was given as an object, and is complete.
        return PolicyGradient(folds=1, own=own)
    if not config.fit_critic:
        return PolicyGradient(folds=1, capg=bool(config.capg), own=own)
    if isinstance(own, PolicyGradient):  # It has baselines of its own.
        return PolicyGradient(folds=1, own=own, **{key: getattr(config, key) for key in SCALING_KEYS})
    return replace(build_estimator(config), own=own)


def named_estimator(name: str, strict: bool = True) -> PolicyGradient:
    """Plain returns and a 4-fold linear baseline, changed by a comma-separated list of names and keys.

    A key that the estimator would not use is refused, unless `strict` is off. `module:Class` is an estimator
    of your own.

    >>> estimator = named_estimator("q-prop,ipg=true,scale=0.5")
    >>> estimator.ipg, estimator.scale, estimator.folds
    (True, 0.5, 4)
    """
    return estimator_of(read_name(name, TrainConfig, strict), strict)


def changed_estimator(name: str, critic: Critic, gae_lambda: float) -> PolicyGradient:
    """GAE under an agent's own critic, changed by a name.

    The critic stays, unless the name has a baseline. Folds with no baseline are folds of a linear one.
    """
    read = read_name(name, TrainConfig)
    estimator = estimator_of(read, start={"gae_lambda": gae_lambda})
    if estimator.group:
        raise UsageError(f"{name} needs whole episodes that share a start state, and this agent has streams")
    if read.keys == {"baseline": "none"}:  # It has nothing to fit, so it needs no folds.
        return replace(estimator, folds=1)
    if read.own or "baseline" in read.keys:
        return with_critic(estimator, critic)
    if estimator.action_baseline:
        return replace(estimator, baseline=FixedCritic(critic))
    if read.keys.keys() & {"folds", "pooled", "same_batch"}:
        return estimator
    return replace(estimator, baseline=FixedCritic(critic), folds=1)


def lacks_critic(estimator: Estimator) -> bool:
    """Whether it is, or holds, an estimator of the user's own that has been given no critic."""
    if isinstance(estimator, PolicyGradient):
        return estimator.own is not None and isinstance(estimator.baseline, ZeroBaseline)
    return True


def with_critic(estimator: Estimator, critic: Critic) -> PolicyGradient:
    """An estimator that `lacks_critic` gets this one, frozen. Any other is returned as it is."""
    if not isinstance(estimator, PolicyGradient):
        return PolicyGradient(FixedCritic(critic), folds=1, own=estimator)
    return replace(estimator, baseline=FixedCritic(critic)) if lacks_critic(estimator) else estimator


def estimator_of(name: Name, strict: bool = True, start: Mapping[str, Any] = {}) -> PolicyGradient:
    """`start` holds the keys in which the name starts from something other than `PLAIN`.

    The user's own estimator has no critic yet, unless the name describes one.
    """
    if name.own is None:
        return _built_in(name, strict, start)
    own, critic_keys = made_estimator(name.own), [key for key in name.keys if key not in SCALING_KEYS]
    if isinstance(own, PolicyGradient):
        if critic_keys:
            raise UsageError(f"{critic_keys[0]} would have no effect: {name.own} takes its place")
        plain = _built_in(name, strict, {})
        return replace(own, **{key: getattr(plain, key) for key in name.keys})
    if name.keys.get("baseline") == "none":
        raise UsageError(f"{name.own} is given a critic, so its baseline cannot be none")
    return replace(_built_in(name, strict, {} if critic_keys else {"baseline": "none", "folds": 1}), own=own)


def _built_in(name: Name, strict: bool, start: Mapping[str, Any]) -> PolicyGradient:
    keys = {**PLAIN, **start, **name.keys}
    if "td" in (keys["baseline"], keys.get("action_baseline")):
        keys = PLAIN_TD | keys
        if "baseline_updates" in keys and "baseline_epochs" not in name.keys:
            keys["baseline_epochs"] = None
    # A name labels stored rows, so what it stands for does not follow the trainer's defaults.
    config = RELEASED[0].config(TrainConfig, keys)
    if strict:
        parts = [key for key in ("pooled", "action_baseline") if key in name.keys]
        require_used(config, [*name.spelled, *parts, "baseline"], unused_by_estimator(config))
    return build_estimator(config)


class Unused(NamedTuple):
    reason: str
    instead: Any = None
    """The value that says what is done. None for the key's default."""


def unused_by_estimator(config: TrainConfig) -> dict[str, Unused]:
    if not config.own_estimator:
        return _unused_by_built_in(config) | {"fit_critic": Unused("the estimator is not your own", False)}
    reason = f"{config.own_estimator} takes its place"
    if not config.fit_critic:
        return _all_but(("capg", "linear_last_layer"), reason)
    unused = _unused_by_built_in(critic_config(config)) | dict.fromkeys(SIGNAL_KEYS, Unused(reason))
    if config.baseline in GROUP_BASELINES:
        unused["baseline"] = Unused(reason)
    return unused


def critic_config(config: TrainConfig) -> TrainConfig:
    """Without the keys whose place the user's own estimator takes."""
    usual = {key: getattr(TrainConfig, key) for key in SIGNAL_KEYS}
    if config.baseline in GROUP_BASELINES:
        usual["baseline"] = TrainConfig.baseline
    return replace(config, **usual)


def _unused_by_built_in(config: TrainConfig) -> dict[str, Unused]:
    if config.baseline in GROUP_BASELINES:
        kept = ("baseline", "group_size", "capg", "standardize", "scale")
        unused = _all_but(kept, f"{config.baseline} fits nothing, and takes whole returns")
        return unused | {"gae_lambda": unused["gae_lambda"]._replace(instead=1.0)}
    unused = {"group_size": Unused(f"the baseline {config.baseline!r} takes no groups")}
    if config.baseline != "td":
        unused["td_lambda"] = Unused(
            f"the baseline {config.baseline!r} is not fitted by temporal differences"
        )
    has_action = config.action_baseline != "none"
    if not (has_action or config.baseline in ("mlp", "horizon", "optimal", "td")):
        reason = Unused(f"the baseline {config.baseline!r} is not a network")
        unused |= dict.fromkeys((*NETWORK_KEYS, "linear_last_layer"), reason)
    elif config.baseline_epochs is not None:
        unused["baseline_updates"] = Unused("baseline_epochs takes its place")
    if config.baseline == "none" and not has_action:
        unused |= {"folds": Unused("there is no baseline to fit", 1)}
        unused |= {"same_batch": Unused("there is no baseline to fit", False)}
    elif config.same_batch:
        unused["folds"] = Unused("same_batch fits on the whole batch", 1)
        if config.baseline == "leave-one-out":
            unused["baseline"] = Unused("same_batch leaves no episode out, so the baseline is 'time'", "time")
    elif config.baseline == "leave-one-out":
        unused["folds"] = Unused("leave-one-out makes each episode a fold", 1)
    has_folds = config.baseline == "leave-one-out" or (config.folds > 1 and "folds" not in unused)
    if config.same_batch or not has_folds:
        unused["pooled"] = Unused("it needs a baseline with 2 or more folds", False)
    return unused


def _all_but(kept: Collection[str], reason: str) -> dict[str, Unused]:
    unused = {key: Unused(reason) for key in KEYS if key not in kept}
    return unused | {"folds": Unused(reason, 1)}


def require_used(config: TrainConfig, keys: Collection[str], unused: Mapping[str, Unused]) -> None:
    for key in keys:
        if key in unused and (unused[key].instead is None or getattr(config, key) != unused[key].instead):
            raise UsageError(f"{key} = {getattr(config, key)!r} would have no effect: {unused[key].reason}")
