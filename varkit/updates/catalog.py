"""The update rule of each `algo`."""

from collections.abc import Callable

from varkit.config.settings import TrainConfig
from varkit.core.errors import UsageError
from varkit.estimators.unused import Unused
from varkit.updates.clipped import Clipped
from varkit.updates.natural import NaturalGradient
from varkit.updates.optimizers import Adam, RMSprop
from varkit.updates.protocol import UpdateRule

_NATURAL, _FIRST_ORDER = (
    ("average", "max_kl", "final_kl", "cg_steps", "cg_damping", "fisher_steps"),
    ("learning_rate", "ent_coef", "max_grad_norm"),
)
USED = {
    "trpo": (*_NATURAL, "backtracks"),
    "tnpg": (*_NATURAL, "take_every_step"),
    "ppo": (*_FIRST_ORDER, "n_epochs", "minibatch", "clip_range"),
    "a2c": _FIRST_ORDER,
}
"""The training keys that each rule reads."""
RULE_KEYS = tuple(dict.fromkeys(key for keys in USED.values() for key in keys))


def learning_rate_of(config: TrainConfig) -> float:
    return config.learning_rate or (3e-4 if config.algo == "ppo" else 1e-3)


def _natural_gradient(config: TrainConfig, trials: int) -> NaturalGradient:
    folds = 1 if config.average == "gradient" or config.same_batch else config.folds
    assert config.max_kl is not None
    times = folds if config.average == "parameter-scaled" else 1
    schedule = config.final_kl and config.final_kl * times, config.iterations
    return NaturalGradient(
        config.max_kl * times,
        config.cg_steps,
        config.cg_damping,
        trials,
        folds,
        config.fisher_steps,
        *schedule,
    )


def _ppo(config: TrainConfig) -> Clipped:
    if config.action_baseline != "none":
        raise UsageError("PPO's clip cannot bound an action baseline's correction term: use a2c or trpo")
    shared = (learning_rate_of(config), config.max_grad_norm, config.ent_coef)
    return Clipped(Adam(), *shared, config.n_epochs, config.minibatch, config.clip_range)


RULES: dict[str, Callable[[TrainConfig], UpdateRule]] = {
    "trpo": lambda config: _natural_gradient(config, config.backtracks),
    "tnpg": lambda config: _natural_gradient(config, trials=0 if config.take_every_step else 1),
    "ppo": _ppo,
    "a2c": lambda config: Clipped(RMSprop(), learning_rate_of(config), config.max_grad_norm, config.ent_coef),
}


def build_rule(config: TrainConfig) -> UpdateRule:
    return RULES[config.algo](config)


def unused_by_rule(config: TrainConfig) -> dict[str, Unused]:
    reason = "TNPG tries only the full step"
    return {
        key: Unused(
            reason
            if (config.algo, key) == ("tnpg", "backtracks")
            else f"{config.algo.upper()} has no such setting",
            False if key == "take_every_step" else None,
        )
        for key in RULE_KEYS
        if key not in USED[config.algo]
    }
