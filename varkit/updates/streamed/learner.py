"""All that another library's agent needs, beside its policy, to train on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from varkit.core.reprs import short_repr
from varkit.networks import Network
from varkit.updates.optimizers import Moments, Optimizer


class Schedule(NamedTuple):
    """A setting that is piecewise linear in the fraction of the run that is done.

    >>> Schedule((0, 1), (0.2, 0.0)).at(0.75)
    0.05
    """

    done: tuple[float, ...]
    values: tuple[float, ...]

    def at(self, done: float) -> float:
        return float(f"{np.interp(done, self.done, self.values):.12g}")


class Running(NamedTuple):
    """A mean and a variance that each step adds to. With infinitely many samples they are frozen."""

    mean: np.ndarray
    var: np.ndarray
    samples: float | np.ndarray


@dataclass(frozen=True, eq=False)
class Scaler:
    """What VecNormalize does to observations and rewards. The default does nothing."""

    observations: Running | None = None
    """Each is (observation size,)."""
    returns: Running | None = None
    """Of discounted sums of past rewards, whose standard deviation divides the rewards. Each is ()."""
    gamma: float = 0.99
    """The discount of those sums. It is the wrapper's own, and does not follow the agent's."""
    epsilon: float = 1e-8
    observation_clip: float | np.ndarray = 10.0
    reward_clip: float = 10.0


@dataclass(frozen=True, eq=False)
class Learner:
    algo: str
    """A key of `dialects.DIALECTS`: PPO, A2C, TRPO or CleanRL."""
    settings: Mapping[str, Any]
    """In the library's own names. Those that the source does not give are left out."""
    n_envs: int | None
    critic: Network
    critic_parameters: np.ndarray
    """It reads the policy's normalised inputs, and gives values in scaled rewards."""
    optimizer: Optimizer
    moments: Moments | None = None
    """Over the policy's parameters and then the critic's; for TRPO, only the latter. None before any step."""
    scaler: Scaler = field(default_factory=Scaler)
    schedules: Mapping[str, Schedule] = field(default_factory=dict)
    """The settings that change over a run. They are not in `settings`."""
    progress: tuple[int, int] | None = None
    """The steps that the run has taken, and those that it was to take."""
    held: tuple[str, ...] = ()
    """The settings that loading the agent would give another value. A recommendation must name them."""
    notes: tuple[str, ...] = ()
    """What was assumed, for a trial's result."""

    __repr__ = short_repr


class Unforkable(NamedTuple):
    """Stands for the learner of an agent that can be measured, but not trained on."""

    reason: str
