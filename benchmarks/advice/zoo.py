"""RL Zoo's tuned settings and search ranges, from DLR-RM/rl-baselines3-zoo.

The settings are those of hyperparams/*.yml, and the ranges those of rl_zoo3/hyperparams_opt.py.
"""

from optuna.distributions import CategoricalDistribution as OneOf
from optuna.distributions import FloatDistribution as Between
from torch import nn

from benchmarks.peer import Setup

WIDE = {"log_std_init": -2, "ortho_init": False, "activation_fn": nn.ReLU, "net_arch": [256, 256]}
TUNED = [
    Setup(
        "ppo",
        "Hopper-v5",
        1,
        {
            "n_steps": 512,
            "batch_size": 32,
            "n_epochs": 5,
            "learning_rate": 9.80828e-5,
            "gamma": 0.999,
            "gae_lambda": 0.99,
            "ent_coef": 0.00229519,
            "vf_coef": 0.835671,
            "max_grad_norm": 0.7,
            "policy_kwargs": WIDE,
        },
        normalize=True,
    ),
    Setup("ppo", "BipedalWalker-v3", 32, {"n_steps": 2048, "gamma": 0.999, "clip_range": 0.18}, True),
    Setup("trpo", "Walker2d-v5", 2, {"n_steps": 1024, "cg_max_steps": 25, "n_critic_updates": 20}, True),
    Setup("ppo", "Swimmer-v5", 1, {"n_steps": 2048, "gamma": 0.9999}, True),
    Setup("a2c", "HalfCheetah-v5", 1, {}, True),
    Setup("a2c", "Walker2d-v5", 1, {}, True),
    Setup(
        "trpo",
        "LunarLander-v3",
        2,
        {"n_steps": 512, "cg_damping": 0.01, "gae_lambda": 0.98, "n_critic_updates": 15},
    ),
]

_LENGTHS = [32, 64, 128, 256, 512, 1024, 2048]
_A2C = {
    "n_steps": OneOf(_LENGTHS),
    "1-gamma": Between(1e-4, 0.03, log=True),
    "1-gae_lambda": Between(1e-4, 0.1, log=True),
    "learning_rate": Between(1e-5, 2e-3, log=True),
    "ent_coef": Between(1e-8, 0.1, log=True),
    "max_grad_norm": Between(0.3, 2),
}
RANGES = {
    "a2c": _A2C,
    "ppo": {
        **_A2C,
        "batch_size": OneOf([32, 64, 128, 256, 512]),
        "clip_range": OneOf([0.1, 0.2, 0.3, 0.4]),
        "n_epochs": OneOf([1, 5, 10, 20]),
    },
    "trpo": {
        "n_steps": OneOf([8, 16, *_LENGTHS]),
        "batch_size": OneOf([8, 16, 32, 64, 128, 256, 512]),
        "gamma": OneOf([0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 0.9999]),
        "gae_lambda": OneOf([0.8, 0.9, 0.92, 0.95, 0.98, 0.99, 1.0]),
        "learning_rate": Between(1e-5, 1, log=True),
        "n_critic_updates": OneOf([5, 10, 20, 25, 30]),
        "cg_max_steps": OneOf([5, 10, 20, 25, 30]),
        "target_kl": OneOf([0.001, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1]),
    },
}
"""Without the network's shape and activation, which a trained agent cannot change."""


def tuned(algorithm: str, env: str, n_envs: int) -> Setup:
    """On `n_envs` environments, as the agent has. A tuned batch keeps its size."""
    setup = next(x for x in TUNED if (x.algorithm, x.env) == (algorithm, env))
    settings = dict(setup.settings)
    if "n_steps" in settings:
        settings["n_steps"] = settings["n_steps"] * setup.n_envs // n_envs
    return setup._replace(n_envs=n_envs, settings=settings)
