"""The time that Stable-Baselines3 takes for a step, from counts. With no clock, a trial can be repeated.

The constants are microseconds on one core. `make bench NAMES=forks` checks them.
"""

from collections.abc import Iterable
from math import ceil

from varkit.updates.settings import UpdateSettings

TASK_STEP, CLASSIC_STEP = 130, 25
"""Hopper's and CartPole's. The second stands for any unknown task, so that no cost is understated."""
TASK_STEPS = {
    CLASSIC_STEP: ("CartPole", "Pendulum", "MountainCar", "MountainCarContinuous"),
    50: ("Acrobot", "InvertedPendulum", "Reacher", "HalfCheetah", "Pusher"),
    90: ("Swimmer", "InvertedDoublePendulum"),
    TASK_STEP: ("Hopper", "Walker2d", "LunarLander", "LunarLanderContinuous"),
    250: ("BipedalWalker", "BipedalWalkerHardcore", "Ant", "Humanoid", "HumanoidStandup"),
}
ALL_STREAMS_STEP = 260
"""The policy's forward pass and the bookkeeping, which the streams share."""
MINIBATCH = 1500
SAMPLE_AND_PRODUCT = 2.4e-4
CRITIC_ONLY = 0.45
"""TRPO's passes over its critic, against PPO's over both networks."""
FISHER_PRODUCT = 0.6


def task_step_of(names: Iterable[str]) -> float | None:
    """From a task's id and the names of its classes. None unless it is one of Gymnasium's.

    >>> task_step_of(["mine-v0", "RescaleAction", "InvertedPendulumEnv"]), task_step_of(["Hopper-v5"])
    (50, 130)
    """
    tasks = {name.partition("-")[0].removesuffix("Env") for name in names}
    return next((step for step, known in TASK_STEPS.items() if tasks.intersection(known)), None)


def relative_cost(
    changed: UpdateSettings,
    unchanged: UpdateSettings,
    n_envs: int,
    products: int,
    task_step: float = TASK_STEP,
) -> float:
    """The time for one environment step under `changed`, over that under `unchanged`.

    `products` are the multiplications in a sample's forward pass: for MLPs, their parameters. Every pass
    counts, even if `target_kl` stops early.

    >>> from varkit.updates.learner import PPO
    >>> round(relative_cost(PPO(n_epochs=68).settings(1), PPO().settings(1), 1, 10_000), 1)
    3.3
    """
    new, old = (task_step + _microseconds(x, n_envs, products) for x in (changed, unchanged))
    return new / old


def _microseconds(settings: UpdateSettings, n_envs: int, products: int) -> float:
    batch = settings.n_steps * n_envs
    arithmetic = SAMPLE_AND_PRODUCT * batch * products
    update = settings.n_epochs * (ceil(batch / (settings.batch_size or batch)) * MINIBATCH + arithmetic)
    if region := settings.trust_region:
        update = CRITIC_ONLY * update + FISHER_PRODUCT * (region.cg_steps + 3) * (MINIBATCH + arithmetic)
    return ALL_STREAMS_STEP / n_envs + update / batch
