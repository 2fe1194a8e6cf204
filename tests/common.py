"""Small environments with known answers, and comparisons that many tests make."""

import tarfile
from contextlib import nullcontext
from dataclasses import dataclass

import gymnasium
import numpy as np
import xarray as xr
from gymnasium import spaces

from varkit.agents.checkpoint import list_checkpoints
from varkit.episodes.rollout import collect
from varkit.episodes.trajectories import Trajectories
from varkit.estimators import Batch
from varkit.policies import MLPPolicy
from varkit.simulators.protocol import Transition
from varkit.simulators.spaces import bounds_of

SMALL_RUN = {
    "env": "varkit/LQG-v0",
    "baseline": "linear",
    "folds": 4,
    "iterations": 6,
    "batch_steps": 200,
    "policy_sizes": (8,),
    "checkpoint_every": 2,
}
UNIT_GAUSSIAN = MLPPolicy.from_layers([(np.zeros((1, 1)), np.zeros(1))], log_std=np.zeros(1))
MEAN = 1
"""The place in UNIT_GAUSSIAN's parameters of its mean, given an observation of 0."""


@dataclass
class ActionIsReward:
    """A `Simulator` whose observation is 0 and whose reward is the action."""

    horizon: int = 1
    name, observation_size, capacity, replays, steps = "ActionIsReward", 1, 100_000, False, 0
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, seeds):
        return self.restore([0] * len(seeds), seeds)

    def step(self, slots, actions):
        self.times[slots] += 1
        self.steps += len(slots)
        never, over = np.zeros(len(slots), bool), self.times[slots] >= self.horizon
        return Transition(np.zeros((len(slots), 1)), actions[:, 0].astype(float), never, over)

    def snapshot(self, slots):
        return self.times[slots].tolist()

    def restore(self, snapshots, seeds):
        self.times = np.array(snapshots, int)
        return np.zeros((len(seeds), 1))

    def close(self):
        pass


class Walk(gymnasium.Env):
    """Earns its action, which is at most 0. From the `poisoned`th step of all its copies, rewards are NaN."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-10, 0, (1,))

    def __init__(self, counter=None, poisoned=np.inf):
        self.counter, self.poisoned = counter or [0], poisoned

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.counter[0] += 1
        reward = float(action[0]) if self.counter[0] < self.poisoned else np.nan
        return np.zeros(1, np.float32), reward, False, False, {}


class ThisProcess:
    def __call__(self, function, items):
        return map(function, items)

    def outcomes(self, function, items):
        return enumerate(map(function, items))


def no_workers(*_, **__):
    """In place of `cluster.workers`: a study's runs are made in this process."""
    return nullcontext(ThisProcess())


def episodes(rewards, terminated=True):
    """One episode for each list of rewards."""
    lengths, flat = np.array([len(r) for r in rewards]), np.concatenate(rewards).astype(float)
    zeros, count = np.zeros((len(flat), 1), np.float32), len(lengths)
    ended = np.broadcast_to(terminated, count)
    return Trajectories(zeros, zeros, flat, lengths, ended, np.zeros((count, 1), np.float32), np.zeros(count))


def sample(problem, count, seed=0, group_size=1):
    simulator, rng = problem.make_simulator(), np.random.default_rng(seed)
    data = collect(simulator, problem.policy, count, rng, group_size=group_size)
    bounds = bounds_of(simulator.action_space)
    return Batch(data, problem.policy, problem.gamma, problem.horizon, bounds=bounds, group_size=group_size)


def z_scores(stats, truth):
    """Errors in standard errors. A value with no error must match to rounding."""
    estimate, se = np.asarray(stats)[..., 0], np.asarray(stats)[..., 1]
    return np.abs(estimate - truth) / (se + 1e-6 * np.abs(truth) + 1e-9)


def assert_same_numbers(a, b):
    """All but the timings, bit for bit."""
    a, b = (x.drop_vars([name for name in x.data_vars if name.endswith("seconds")]) for x in (a, b))
    xr.testing.assert_equal(a, b)


def last_state(folder):
    """The arrays of a run's last checkpoint, less its timings and its config."""
    with np.load(list_checkpoints(folder)[-1]) as archive:
        return {k: x.tobytes() for k, x in archive.items() if not k.endswith(("seconds", "header"))}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def unpack(path, folder):
    with tarfile.open(path) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python has it from 3.11.4.
        archive.extractall(folder)
