"""Each library's settings, under its own names and with its own defaults, and the update that they mean."""

from dataclasses import dataclass
from math import inf
from typing import Protocol

from varkit.config.settings import BatchSteps, Count, CountOrZero, Fraction, NotNegative, Positive


@dataclass(frozen=True)
class Recipe:
    """One update, in terms that all the libraries share. Infinity switches a limit off."""

    n_steps: int
    gamma: float
    gae_lambda: float
    learning_rate: float
    normalize_advantage: bool
    batch_size: int
    n_epochs: int = 1
    """Passes over the batch. With a trust region they train only the critic."""
    clip_range: float = inf
    clip_range_vf: float = inf
    ent_coef: float = 0.0
    vf_coef: float = 1.0
    max_grad_norm: float = inf
    target_kl: float = inf
    trust_region: "TRPO | None" = None
    cleanrl: bool = False
    """As CleanRL: the larger of the clipped and plain value losses, a test of the KL only after each epoch,
    and no value added at a time limit."""


class Dialect(Protocol):
    def recipe(self, n_envs: int) -> Recipe: ...


@dataclass(frozen=True)
class PPO:
    learning_rate: NotNegative = 3e-4
    n_steps: BatchSteps = 2048
    batch_size: BatchSteps | None = 64
    n_epochs: Count = 10
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    clip_range: NotNegative = 0.2
    clip_range_vf: Positive | None = None
    normalize_advantage: bool = True
    ent_coef: float = 0.0
    vf_coef: NotNegative = 0.5
    max_grad_norm: NotNegative = 0.5
    target_kl: NotNegative | None = None

    def recipe(self, n_envs: int) -> Recipe:
        given = {key: x for key, x in vars(self).items() if x is not None}
        return Recipe(**{"batch_size": n_envs * self.n_steps, **given})


@dataclass(frozen=True)
class A2C:
    learning_rate: NotNegative = 7e-4
    n_steps: BatchSteps = 5
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 1.0
    normalize_advantage: bool = False
    ent_coef: float = 0.0
    vf_coef: NotNegative = 0.5
    max_grad_norm: NotNegative = 0.5

    def recipe(self, n_envs: int) -> Recipe:
        return Recipe(batch_size=n_envs * self.n_steps, **vars(self))


@dataclass(frozen=True)
class TRPO:
    learning_rate: NotNegative = 1e-3
    n_steps: BatchSteps = 2048
    batch_size: BatchSteps = 128
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    normalize_advantage: bool = True
    target_kl: Positive = 0.01
    n_critic_updates: CountOrZero = 10
    cg_max_steps: Count = 15
    cg_damping: NotNegative = 0.1
    line_search_shrinking_factor: Fraction = 0.8
    line_search_max_iter: Count = 10
    sub_sampling_factor: Count = 1

    def recipe(self, n_envs: int) -> Recipe:
        shared = (self.n_steps, self.gamma, self.gae_lambda, self.learning_rate, self.normalize_advantage)
        return Recipe(*shared, self.batch_size, self.n_critic_updates, trust_region=self)


@dataclass(frozen=True)
class CleanRL:
    """The arguments of ppo.py and ppo_continuous_action.py. `anneal_lr` is a schedule of the rate."""

    learning_rate: NotNegative = 3e-4
    anneal_lr: bool = True
    num_steps: BatchSteps = 128
    num_minibatches: Count = 4
    update_epochs: Count = 4
    gamma: Fraction = 0.99
    gae_lambda: Fraction = 0.95
    clip_coef: NotNegative = 0.2
    clip_vloss: bool = True
    norm_adv: bool = True
    ent_coef: float = 0.0
    vf_coef: NotNegative = 0.5
    max_grad_norm: NotNegative = 0.5
    target_kl: NotNegative | None = None

    def recipe(self, n_envs: int) -> Recipe:
        return Recipe(
            n_steps=self.num_steps,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            learning_rate=self.learning_rate,
            normalize_advantage=self.norm_adv,
            batch_size=n_envs * self.num_steps // self.num_minibatches,
            n_epochs=self.update_epochs,
            clip_range=self.clip_coef,
            clip_range_vf=self.clip_coef if self.clip_vloss else inf,
            ent_coef=self.ent_coef,
            vf_coef=self.vf_coef / 2,
            max_grad_norm=self.max_grad_norm,
            target_kl=inf if self.target_kl is None else self.target_kl,
            cleanrl=True,
        )


DIALECTS: dict[str, type[Dialect]] = {kind.__name__: kind for kind in (PPO, A2C, TRPO, CleanRL)}
