"""Driving simulators and environments with fixed random actions."""

import threading
from unittest.mock import patch

import gymnasium
import numpy as np

from varkit.simulators import make_simulator
from varkit.simulators.mujoco import rllab
from varkit.simulators.mujoco.physics import quiet_loading
from varkit.simulators.spaces import random_actions

ROBOTS = ("Hopper", "Walker2d", "HalfCheetah", "Swimmer", "Ant", "Humanoid")
GYMNASIUM_TASKS = (*(f"{robot}-v{version}" for robot in ROBOTS for version in (4, 5)), "InvertedPendulum-v5")
BATCHED_TASKS = (*(name for name in GYMNASIUM_TASKS if name.endswith("v5")), "Ant-v4", *rllab.TASKS)


def make_general(factory, **options):
    """The general simulator, also for a task that could be batched."""
    with patch("varkit.simulators.make.batched_for", return_value=None):
        return make_simulator(factory, **options)


def gym_make(env_id, **kwargs):
    with quiet_loading():
        return gymnasium.make(env_id, **kwargs)


def draw(simulator, count, seed=0, scale=1):
    """`count` actions. A scale above 1 takes continuous ones out of bounds."""
    return random_actions(simulator.action_space, np.random.default_rng(seed), count) * scale


def follow(simulator, slot, actions):
    """One slot's steps until its episode ends, as rows of (*observation, reward, terminated, truncated)."""
    rows = []
    for action in actions:
        step = simulator.step(np.array([slot]), action[None])
        rows.append(np.column_stack(step)[0])
        if step.terminated[0] or step.truncated[0]:
            break
    return np.array(rows)


def follow_env(env, actions):
    """The same rows from a Gymnasium environment."""
    rows, space = [], env.action_space
    for action in actions:
        if isinstance(space, gymnasium.spaces.Box):
            action = np.clip(action.reshape(space.shape), space.low, space.high)
        observation, *rest, _ = env.step(action)
        rows.append([*gymnasium.spaces.flatten(env.observation_space, observation), *rest])
        if rest[1] or rest[2]:
            break
    return np.array(rows, float)


class Walk(gymnasium.Env):
    """A point that the action and `noise()` move. Tests override one method to plant a fault."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self):
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def noise(self):
        return self.np_random.normal()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = 0.0
        return np.array([self.x]), {}

    def step(self, action):
        self.x += float(action[0]) + float(self.noise())
        return np.array([self.x]), self.x, False, False, {}


class Still(Walk):
    def noise(self):
        return 0.0


class Locked(Still):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()
