"""A MuJoCo task as array formulas over many simulations at once."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import mujoco
import numpy as np

Fields = Mapping[str, np.ndarray]
"""MjData fields by name, each with a leading axis of n simulations."""

Scores = tuple[np.ndarray, np.ndarray]
"""Rewards, and whether each episode terminated."""

Noise = Callable[[np.random.Generator, int], np.ndarray]


@dataclass(frozen=True)
class MujocoTask:
    """Each formula treats the rows apart and uses no BLAS, so that a row never depends on the others."""

    build: Callable[[], mujoco.MjModel]
    frame_skip: int
    position_noise: Noise
    velocity_noise: Noise
    observe: Callable[[Fields], np.ndarray]
    """A new (n, observation_size) array."""
    forward: Callable[[Fields, mujoco.MjModel], np.ndarray]
    """(n,) forward positions, whose change over a step gives the speed. With `refresh`, the speeds."""
    score: Callable[[Fields, np.ndarray, np.ndarray], Scores]
    """From the fields, the speeds and the clipped float32 actions."""
    origin: tuple[np.ndarray, np.ndarray] | None = None
    """The qpos and qvel to which a reset adds its noise. Default: the model's own pose, at rest."""
    outputs: tuple[str, ...] = ()
    """The derived fields that the formulas read, beside qpos and qvel."""
    refresh: int = 0
    """The mjtStage up to which derived fields are computed again after a step."""
    contact_forces: bool = False
    """Whether the formulas also read `cfrc_ext`, which a step does not compute."""
    ends_on_fault: bool = False
    """Whether a broken state ends the episode, where otherwise it is an error."""


def uniform(scale: float) -> Noise:
    return lambda rng, size: rng.uniform(-scale, scale, size)


def normal(scale: float) -> Noise:
    return lambda rng, size: scale * rng.standard_normal(size)


def squares(rows: np.ndarray) -> np.ndarray:
    """The sum of squares of each row, in the rows' own precision."""
    return np.add.reduce(np.square(rows), axis=1)


def clip(values: np.ndarray, limit: float) -> np.ndarray:
    """`np.clip` to +-limit, at a third of its overhead."""
    return np.minimum(np.maximum(values, -limit), limit)
