"""The general simulator: stepping, and restoring by copy, by hooks and by replay."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from numpy.testing import assert_array_equal

from tests.simulators.common import Locked, Still, draw, follow, follow_env, gym_make, make_general
from varkit.simulators import check_simulator, make_simulator
from varkit.simulators.spaces import flat_observations

MUJOCO = "Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum Pusher"
COPIED = [f"{name}-v5" for name in [*MUJOCO.split(), "Reacher", "Swimmer", "Walker2d"]] + [
    "varkit/RllabHopper-v0",
    "Acrobot-v1",
    "CartPole-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
    "CliffWalking-v1",
    "Taxi-v4",
]
REPLAYED = ["BipedalWalker-v3", "BipedalWalkerHardcore-v3"]


def assert_branches_like_the_original(factory, replays, lead=4, horizon=50, scale=1):
    """For environments with no noise after the reset."""
    simulator, env = make_general(factory, horizon=horizon), factory()
    actions = draw(simulator, horizon, scale=scale)
    first = simulator.reset(np.array([5, 6]))
    assert_array_equal(first[1], spaces.flatten(env.observation_space, env.reset(seed=6)[0]))
    expected = follow_env(env, actions)
    assert_array_equal(follow(simulator, 1, actions[:lead]), expected[:lead])
    snapshots = simulator.snapshot(np.array([1])) * 3
    assert simulator.replays == replays
    follow(simulator, 0, actions[::-1])
    for slot in (0, 2):
        before = simulator.steps
        assert_array_equal(simulator.restore(snapshots, np.arange(3))[slot], expected[lead - 1, :-3])
        assert simulator.steps - before == 3 * lead * replays
        assert_array_equal(follow(simulator, slot, actions[lead:]), expected[lead:])


@pytest.mark.parametrize("env_id", COPIED + REPLAYED)
def test_restore_continues_as_gymnasium_does(env_id):
    scale = 0.1 if env_id.startswith("Inverted") else 1
    assert_branches_like_the_original(
        lambda: gym_make(env_id, max_episode_steps=50), env_id in REPLAYED, scale=scale
    )


def test_box2d_does_not_remember_earlier_episodes():
    """BipedalWalker keeps its world across resets, and then orders its contacts differently."""
    simulator = make_simulator("BipedalWalkerHardcore-v3")
    actions = draw(simulator, 80)
    for seed in range(6):
        env = gym_make("BipedalWalkerHardcore-v3")
        env.reset(seed=seed)
        simulator.reset(np.array([seed]))
        assert_array_equal(follow(simulator, 0, actions), follow_env(env, actions))


def frozen_normaliser(env):
    env = wrappers.NormalizeObservation(env)
    env.obs_rms.mean += 0.5
    env.update_running_mean = False
    return env


def rewarded_by_closure(env):
    return wrappers.TransformReward(env, lambda reward: reward + env.unwrapped.data.qpos[1])


class PaidBeforeTheStep(gymnasium.Wrapper):
    def step(self, action):
        data = self.unwrapped.data
        pay = data.geom_xpos[-1, 2] + data.ncon
        observation, _, *rest = self.env.step(action)
        return observation, pay, *rest


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.FrameStackObservation(env, 3),
        lambda env: wrappers.TimeAwareObservation(env),
        lambda env: wrappers.TimeAwareObservation(env, flatten=False),
        lambda env: wrappers.DelayObservation(env, 2),
        lambda env: wrappers.RescaleAction(env, np.float32(0), np.float32(3)),
        lambda env: wrappers.RecordEpisodeStatistics(wrappers.ClipReward(wrappers.ClipAction(env), -1, 0.5)),
        frozen_normaliser,
        rewarded_by_closure,
        PaidBeforeTheStep,
    ],
)
def test_wrappers_are_copied(wrap):
    assert_branches_like_the_original(lambda: wrap(gym_make("HalfCheetah-v5", max_episode_steps=50)), False)


class ChangesItsModel(gymnasium.Wrapper):
    """Changes the model at each reset, in a way that shows only late in the episode."""

    def reset(self, *, seed=None, options=None):
        self.unwrapped.model.geom_rgba[0, 0] = seed // 6
        return self.env.reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + rest[1] * self.unwrapped.model.geom_rgba[0, 0], *rest


class Aliased(Still):
    """A copy of a view is no longer a view, which here shows only at step 40."""

    def reset(self, *, seed=None, options=None):
        self.both = np.zeros(2)
        self.first = self.both[:1]
        return super().reset(seed=seed)

    def noise(self):
        self.first += 1
        return self.both[0] == 40


class WatchesMuJoCo(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.pose = env.unwrapped.data.qpos[:2]

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + rest[1] * self.pose[0], *rest


class WritesIntoItsAction(Locked):
    def step(self, action):
        action *= 0.5
        return super().step(action)


class Hooked(Locked):
    def get_state(self):
        return self.x

    def set_state(self, state):
        self.x = state


class HalfHooked(Still):
    """Its hooks leave out a counter that matters only at step 40."""

    get_state, set_state = Hooked.get_state, Hooked.set_state

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return super().reset(seed=seed)

    def noise(self):
        self.t += 1
        return self.t == 40


@pytest.mark.parametrize(
    ("make", "replays"),
    [
        (Locked, True),
        (Aliased, True),
        (WritesIntoItsAction, True),
        (lambda: ChangesItsModel(gym_make("Swimmer-v5", max_episode_steps=50)), True),
        (lambda: WatchesMuJoCo(gym_make("Swimmer-v5", max_episode_steps=50)), True),
        (Hooked, False),
        (HalfHooked, False),
    ],
)
def test_the_way_of_restoring_fits_the_environment(make, replays):
    assert_branches_like_the_original(lambda: wrappers.TimeLimit(make(), 50), replays)


def test_toy_text_tables_are_shared_and_not_copied():
    simulator = make_simulator("Taxi-v4")
    simulator.reset(np.arange(2))
    simulator.restore(simulator.snapshot(np.array([0])) * 2, np.arange(2))
    first, second = (instance.env.unwrapped.P for instance in simulator._instances)
    assert first is second


def test_replay_can_be_forced():
    simulator = make_simulator(lambda: gym_make("Pendulum-v1"), time_feature=True)
    simulator.replays = True
    simulator.reset(np.arange(1))
    follow(simulator, 0, draw(simulator, 3))
    simulator.restore(simulator.snapshot(np.arange(1)), np.arange(1))
    assert simulator.steps == 6


def test_no_automatic_reset_adds_a_false_step():
    simulator, rewards = make_simulator(lambda: gym_make("CartPole-v1"), horizon=3), []
    for seed in (0, 1):
        simulator.reset(np.array([seed]))
        rows = follow(simulator, 0, np.arange(10) % 2)
        assert rows[:, -1].tolist() == [0, 0, 1]
        rewards += rows[:, -3].tolist()
    assert rewards == [1.0] * 6
    assert simulator.steps == 6


@pytest.mark.parametrize(
    ("space", "given", "seen"),
    [
        (spaces.Discrete(3, start=-1), [0, 2], [[-1], [1]]),
        (spaces.Box(0, 2, (2, 2)), [[-1, 0.5, 1, 3]] * 2, [[0, 0.5, 1, 2]] * 2),
        (spaces.Box(0, 2, ()), [[3.0], [1.0]], [[2], [1]]),
    ],
)
def test_actions_arrive_in_the_space_and_observations_are_flattened(space, given, seen):
    class Echo(gymnasium.Env):
        action_space = space
        observation_space = spaces.Dict(a=spaces.Box(-9, 9, space.shape), b=spaces.Discrete(2, start=5))

        def reset(self, *, seed=None, options=None):
            return {"a": np.zeros(space.shape), "b": 5}, {}

        def step(self, action):
            assert space.contains(np.asarray(action))
            return {"a": action, "b": 6}, 0, False, False, {}

    simulator = make_simulator(Echo, horizon=2)
    simulator.reset(np.arange(2))
    assert simulator.step(np.arange(2), np.array(given)).observations.tolist() == [[*a, 0, 1] for a in seen]


def test_the_manuals_examples_run():
    text = (Path(__file__).parents[3] / "docs" / "environments.md").read_text()
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, scope)
    assert not make_simulator(scope["Tank"], horizon=100).replays
    del scope["Tank"].get_state
    assert make_simulator(scope["Tank"], horizon=100).replays
    check_simulator(scope["Tank"], horizon=100)


def test_observations_take_their_spaces_dtype_as_in_vector_environments():
    space, raw = spaces.Box(0, 9, (2,), np.int64), [np.array([1.7, 2.2])]
    assert flat_observations(space, raw, 2, np.dtype("f4")).tolist() == [
        spaces.flatten(space, raw[0]).tolist()
    ]
