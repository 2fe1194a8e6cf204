"""The agents: SB3's defaults on larger tasks, tasks in awkward units, and one wrong setting."""

from typing import Any, NamedTuple

from benchmarks.advice import zoo
from benchmarks.advice.tasks import rescaled
from benchmarks.peer import Settings, Setup

K = 1024
DEFAULT_BUDGET = 4_500_000


class Case(NamedTuple):
    name: str
    group: str
    """The search has never been tuned on "held-out"."""
    base: Setup
    fault: Settings
    """A wrong setting, if one is planted."""
    healthy_steps: int
    """Trained first, without that setting."""
    faulty_steps: int
    afresh: Setup | None = None
    """The ceiling, where that is a new agent. Otherwise the ceiling is to undo the fault."""
    judge_steps: int = 64 * K
    search_steps: int = 16 * K
    """Of one of Optuna's trials."""
    budget: int = 2_000_000
    """The report's."""

    @property
    def settings(self) -> Settings:
        return self.base.settings | self.fault

    @property
    def age(self) -> int:
        return self.healthy_steps + self.faulty_steps

    @property
    def ceiling(self) -> Setup | Settings:
        """Empty for an agent that is well tuned already."""
        return self.afresh or {key: self.base.settings[key] for key in self.fault}


def _defaults(name: str, group: str, algorithm: str, env: str, n_envs: int) -> Case:
    base, tuned = Setup(algorithm, env, n_envs, {}), zoo.tuned(algorithm, env, n_envs)
    return Case(name, group, base, {}, 24 * K, 0, tuned, 250_000, 32 * K, budget=DEFAULT_BUDGET)


def _scale(name: str, group: str, sound: Setup, **units: object) -> Case:
    """The usual cure is a normaliser, or for actions the task's own bounds."""
    base = sound._replace(env=rescaled(name, sound.env, **units))
    cured = sound if "actions" in units else base._replace(normalize=True)
    return Case(name, group, base, {}, 8 * K, 0, cured)


def _mujoco(*parts: Any) -> Case:
    """A smaller budget is meant only for classic control."""
    return Case(*parts, budget=DEFAULT_BUDGET)


def _ppo(env: str, normalize: bool = False, **changes: float) -> Setup:
    settings = {"learning_rate": 1e-3, "n_steps": 64, "batch_size": 256, "n_epochs": 4, "clip_range": 0.2}
    return Setup("ppo", env, 16, settings | SHARED | {"ent_coef": 0.0, "vf_coef": 0.5} | changes, normalize)


def _a2c(env: str, normalize: bool = False, **changes: float) -> Setup:
    settings = {"learning_rate": 1e-3, "n_steps": 8, "gae_lambda": 1.0, "ent_coef": 0.0, "vf_coef": 0.5}
    return Setup("a2c", env, 16, SHARED | settings | changes, normalize)


def _trpo(env: str, normalize: bool = False, **changes: float) -> Setup:
    settings = {"learning_rate": 1e-3, "n_steps": 128, "batch_size": 256, "n_critic_updates": 5}
    return Setup("trpo", env, 16, settings | SHARED | {"target_kl": 0.02} | changes, normalize)


SHARED = {"gamma": 0.99, "gae_lambda": 0.95}
PENDULUM = {"gamma": 0.9, "learning_rate": 2e-3}
CASES = [
    _defaults("hopper", "tuning", "ppo", "Hopper-v5", 4),
    _defaults("walker", "tuning", "trpo", "Walker2d-v5", 4),
    _defaults("bipedal", "tuning", "ppo", "BipedalWalker-v3", 4),
    _scale("large-costs", "tuning", _ppo("Pendulum-v1", **PENDULUM), rewards=1000),
    _scale("raw-cart", "tuning", _ppo("CartPole-v1"), observations=(1000, [2400, 0, 0, 0])),
    _scale("wide-torque", "tuning", _ppo("Pendulum-v1", True, **PENDULUM), actions=(-100, 100)),
    _defaults("cheetah", "tuning", "a2c", "HalfCheetah-v5", 8),
    _scale("tiny-rewards", "tuning", _a2c("CartPole-v1"), rewards=1e-4),
    _scale("raw-reacher", "tuning", _trpo("Reacher-v5", gamma=0.9), observations=(100, 500)),
    _scale("percent-force", "tuning", _ppo("InvertedPendulum-v5", True), actions=(0, 100)),
    _scale("huge-costs", "tuning", _trpo("Acrobot-v1"), rewards=10_000),
    _defaults("swimmer", "held-out", "ppo", "Swimmer-v5", 4),
    _defaults("lander", "held-out", "trpo", "LunarLander-v3", 4),
    _defaults("a2c-walker", "held-out", "a2c", "Walker2d-v5", 8),
    _scale("costly-reach", "held-out", _ppo("Reacher-v5", gamma=0.9), rewards=10_000),
    _scale("faint-inputs", "held-out", _ppo("Pendulum-v1", **PENDULUM), observations=(0.001, 0)),
    _scale("narrow-force", "held-out", _a2c("InvertedDoublePendulum-v5", True), actions=(-0.01, 0.01)),
    Case("small-step", "first", _ppo("CartPole-v1"), {"learning_rate": 1e-5}, 0, 8 * K),
    _mujoco(
        "large-step", "first", _ppo("InvertedPendulum-v5", True), {"learning_rate": 0.05}, 48 * K, 16 * K
    ),
    Case("one-epoch", "first", _ppo("Pendulum-v1", True, **PENDULUM), {"n_epochs": 1}, 0, 16 * K),
    Case("much-entropy", "first", _a2c("CartPole-v1"), {"ent_coef": 0.5}, 64 * K, 32 * K),
    Case("large-batch", "first", _a2c("Acrobot-v1", True), {"n_steps": 128}, 0, 16 * K),
    Case("small-kl", "first", _trpo("Pendulum-v1", True, **PENDULUM), {"target_kl": 1e-3}, 0, 16 * K),
    _mujoco("short-sight", "first", _trpo("InvertedPendulum-v5", True), {"gamma": 0.7}, 0, 16 * K),
    Case("tuned-ppo", "first", _ppo("Acrobot-v1", True), {}, 96 * K, 0),
    Case("tuned-trpo", "first", _trpo("CartPole-v1"), {}, 24 * K, 0),
    Case("tight-clip", "second", _ppo("CartPole-v1")._replace(n_envs=8), {"clip_range": 0.005}, 0, 8 * K),
    Case("low-lambda", "second", _trpo("CartPole-v1"), {"gae_lambda": 0.0}, 0, 8 * K),
    Case("long-sight", "second", _ppo("Pendulum-v1", True, **PENDULUM), {"gamma": 0.999}, 0, 24 * K),
    Case("slow-critic", "second", _trpo("Pendulum-v1", True, **PENDULUM), {"learning_rate": 1e-5}, 0, 16 * K),
    _mujoco("late-entropy", "second", _ppo("Reacher-v5", True, gamma=0.9), {"ent_coef": 0.2}, 64 * K, 16 * K),
    _mujoco(
        "large-kl", "second", _trpo("InvertedDoublePendulum-v5", True), {"target_kl": 1.0}, 48 * K, 16 * K
    ),
    Case("heavy-critic", "second", _a2c("CartPole-v1"), {"vf_coef": 50.0}, 0, 8 * K),
    Case("tuned-a2c", "second", _a2c("Acrobot-v1", True), {}, 64 * K, 0),
    Case("tuned-swing", "second", _ppo("Pendulum-v1", True, **PENDULUM), {}, 96 * K, 0),
    _mujoco("long-rollout", "third", _ppo("InvertedPendulum-v5", True), {"n_steps": 1024}, 0, 16 * K),
    Case("timid-a2c", "third", _a2c("Acrobot-v1", True), {"learning_rate": 3e-5}, 0, 8 * K),
    Case("tight-region", "third", _trpo("Acrobot-v1", True), {"target_kl": 1e-4}, 0, 8 * K),
    Case("late-bonus", "third", _ppo("CartPole-v1"), {"ent_coef": 0.5}, 32 * K, 16 * K),
    Case("late-myopia", "third", _trpo("Pendulum-v1", True, **PENDULUM), {"gamma": 0.5}, 48 * K, 16 * K),
    Case("narrow-clip", "third", _ppo("Pendulum-v1", True, **PENDULUM), {"clip_range": 0.01}, 16 * K, 8 * K),
    Case("tuned-acrobot", "third", _trpo("Acrobot-v1", True), {}, 64 * K, 0),
]
