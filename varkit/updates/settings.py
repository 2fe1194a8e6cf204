"""The settings of one update, which serve every library, and those that a varkit run's config means."""

from dataclasses import dataclass
from math import inf

from varkit.config.settings import TrainConfig, kl_limit
from varkit.core.errors import UsageError
from varkit.estimators.catalog import Unused
from varkit.optimizers import Adam, Optimizer, RMSprop


@dataclass(frozen=True)
class TrustRegion:
    """The policy's step in TRPO and TNPG."""

    max_kl: float
    """The limit on each fold's step."""
    cg_steps: int
    cg_damping: float
    tries: int
    """Of the line search. With 1 this is TNPG, and with 0 the step is taken whatever it does."""
    shrink: float = 0.8
    """Each try is this fraction of the last."""
    folds: int = 1
    """The parts of the batch that each take a step of their own. The steps are then averaged."""
    fisher_steps: int | None = None
    """The most steps in a Fisher matrix. The gradient and the line search always have them all."""
    keep_every: int | None = None
    """With k, the batch is shuffled, and only every kth step is used."""
    mean_over_dimensions: bool = False
    """Whether the KL divergence of Gaussian or Bernoulli actions is their dimensions' mean, not their sum."""
    new_to_old: bool = False
    """Whether the limit is on KL(new || old), and not on KL(old || new)."""
    skip_equal_episodes: bool = False
    """Take no step if all episodes got the same rewards. The weights are then only the baseline's error."""


@dataclass(frozen=True)
class UpdateSettings:
    """One update. Infinity switches a limit off."""

    gamma: float
    n_steps: int
    """The steps that each stream adds to a batch, or about those in a varkit run's whole batch."""
    learning_rate: float
    gae_lambda: float = 1.0
    """Of the advantages under a critic that the update itself trains."""
    normalize_advantage: bool = False
    """Whether the weights are standardised in each minibatch."""
    batch_size: int | None = None
    """The steps in a minibatch. None is the whole batch."""
    n_epochs: int = 1
    """Passes over the batch. With a trust region they train only the critic."""
    clip_range: float = inf
    clip_range_vf: float = inf
    ent_coef: float = 0.0
    vf_coef: float = 1.0
    max_grad_norm: float = inf
    max_approx_kl: float = inf
    """The passes stop once a minibatch's estimate of the KL divergence is above this."""
    trust_region: TrustRegion | None = None

    even_minibatches: bool = False
    """Whether the minibatches are all about one size, and not full ones followed by the rest."""
    stop_after_epoch: bool = False
    """Whether the KL divergence is tested after each epoch's last step, and not before every step."""
    larger_value_loss: bool = False
    """Whether the critic's loss is the larger of the clipped and the plain one, and not the clipped."""
    bootstrap: bool = True
    """Whether a stream takes the critic's value where a time limit ends an episode."""
    normalizer_gamma: float | None = None
    """The discount of the reward normaliser, where it is not the normaliser's own."""


_NATURAL = ("average", "max_kl", "final_kl", "cg_steps", "cg_damping", "fisher_steps")
_FIRST_ORDER = ("learning_rate", "ent_coef", "max_grad_norm")
USED = {
    "trpo": (*_NATURAL, "backtracks"),
    "tnpg": (*_NATURAL, "take_every_step"),
    "ppo": (*_FIRST_ORDER, "n_epochs", "minibatch", "clip_range"),
    "a2c": _FIRST_ORDER,
}
"""The training keys that each rule reads."""
RULE_KEYS = tuple(dict.fromkeys(key for keys in USED.values() for key in keys))


OPTIMIZERS: dict[str, Optimizer] = {"ppo": Adam(), "a2c": RMSprop()}


def learning_rate_of(config: TrainConfig) -> float:
    return config.learning_rate or (3e-4 if config.algo == "ppo" else 1e-3)


def run_settings(config: TrainConfig, updates: int = 0) -> UpdateSettings:
    """Those of a run's update that follows `updates` others. Its estimator fits the critic."""
    shared = config.gamma, config.batch_steps, learning_rate_of(config)
    if config.algo in ("trpo", "tnpg"):
        return UpdateSettings(*shared, trust_region=_trust_region(config, updates))
    if config.algo == "a2c":
        return UpdateSettings(*shared, ent_coef=config.ent_coef, max_grad_norm=config.max_grad_norm)
    if config.action_baseline != "none":
        raise UsageError("PPO's clip cannot bound an action baseline's correction term: use a2c or trpo")
    return UpdateSettings(
        *shared,
        batch_size=config.minibatch,
        n_epochs=config.n_epochs,
        clip_range=config.clip_range,
        ent_coef=config.ent_coef,
        max_grad_norm=config.max_grad_norm,
        even_minibatches=True,  # Batches vary in size, so a last minibatch of a few steps would be usual.
    )


def max_kl_of(config: TrainConfig, updates: int) -> float:
    """A run's KL limit after that many updates. It stays at its last value."""
    assert config.max_kl is not None
    return kl_limit(config.max_kl, config.final_kl, config.iterations, min(updates, config.iterations - 1))


def _trust_region(config: TrainConfig, updates: int) -> TrustRegion:
    folds = 1 if config.average == "gradient" or config.same_batch else config.folds
    max_kl = max_kl_of(config, updates)
    if config.average == "parameter-scaled":
        max_kl *= folds
    tries = config.backtracks
    if config.algo == "tnpg":
        tries = 0 if config.take_every_step else 1
    return TrustRegion(
        max_kl,
        config.cg_steps,
        config.cg_damping,
        tries,
        folds=folds,
        fisher_steps=config.fisher_steps,
        skip_equal_episodes=True,
    )


def unused_by_rule(config: TrainConfig) -> dict[str, Unused]:
    reason = f"{config.algo.upper()} has no such setting"
    unused = {key: Unused(reason) for key in RULE_KEYS if key not in USED[config.algo]}
    if config.algo == "tnpg":
        unused["backtracks"] = Unused("TNPG tries only the full step")
    else:
        unused["take_every_step"] = Unused(reason, False)
    return unused
