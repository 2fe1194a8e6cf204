"""Which of a config's keys a run has no use for. Such a key is refused, or left out of a study's run."""

from dataclasses import replace

from varkit.config.editions import EDITIONS, Edition, is_whole
from varkit.config.estimator_names import KEYS, SCALING_KEYS
from varkit.config.settings import TrainConfig
from varkit.estimators import Estimator, PolicyGradient
from varkit.estimators.catalog import Unused, require_used, unused_by_estimator
from varkit.probes.catalog import BUILT_IN, probe_named
from varkit.updates.settings import unused_by_rule


def unused_in_training(config: TrainConfig, discrete: bool = False) -> dict[str, Unused]:
    unused = unused_by_estimator(config) | unused_by_rule(config)
    if config.same_batch:
        unused["average"] = Unused("same_batch has no folds to average", "gradient")
    elif config.average != "gradient" and "average" not in unused:
        unused.pop("folds", None)
    if config.policy_sizes:
        unused.pop("linear_last_layer", None)
    if discrete:
        unused |= dict.fromkeys(
            ("family", "initial_std", "initial_noise"), Unused("the actions are discrete")
        )
    elif config.family == "beta":
        unused |= dict.fromkeys(("initial_std", "initial_noise"), Unused("a Beta policy starts uniform"))
    elif config.initial_std:
        unused["initial_noise"] = Unused("initial_std takes its place")
    if discrete or config.family in ("tanh", "beta"):
        unused["capg"] = Unused("no action is ever clipped", False)
    for name in BUILT_IN.keys() - config.probes:
        unused |= dict.fromkeys(
            probe_named(name).training_keys, Unused(f"{name} is not among the run's probes")
        )
    return unused


def replaced_by_estimator(config: TrainConfig) -> list[str]:
    """The keys whose place the user's own estimator takes."""
    kept = ["linear_last_layer"] if config.average == "gradient" else ["linear_last_layer", "folds"]
    if config.own_estimator:
        return [key for key in KEYS if key not in (*kept, *SCALING_KEYS)]
    return [key for key in (*KEYS, "fit_critic") if key not in kept]


def chosen_keys(config: TrainConfig) -> list[str]:
    """The keys that were given, less those which only spell out a default."""
    usual = [edition.config(TrainConfig, {"preset": config.preset}) for edition in EDITIONS]
    return [key for key in config.given if all(getattr(config, key) != getattr(x, key) for x in usual)]


def require_applied(config: TrainConfig, own: Estimator | None, discrete: bool) -> None:
    """A run's whole record is taken as it is, so that any stored run can be repeated."""
    whole, keys = is_whole(config.given), chosen_keys(config)
    if isinstance(own, PolicyGradient):
        reason = Unused(f"{config.own_estimator or 'the estimator given'} takes its place")
        unused = dict.fromkeys(replaced_by_estimator(config), reason)
        if own.folds == config.folds:
            unused.pop("folds", None)
        if not config.own_estimator:
            require_used(config, keys if whole else config.given, unused)
        elif not whole:
            require_used(config, keys, unused)
        keys = [key for key in keys if key != "folds"]
    if config.own_estimator and not config.fit_critic and config.given.get("standardize"):
        keys.append("standardize")  # It is the default, but here it does not say what is done.
    if not whole:
        require_used(config, keys, unused_in_training(config, discrete))


def without_unused(config: TrainConfig, edition: Edition) -> TrainConfig:
    """The same run, with nothing in its config that it does not apply."""
    usual, unused = edition.config(TrainConfig, {"preset": config.preset}), unused_in_training(config)
    keys = {key: getattr(usual, key) if x.instead is None else x.instead for key, x in unused.items()}
    # A built-in name only stands for keys, which the config now holds.
    return replace(config, **keys, estimator=config.own_estimator)
