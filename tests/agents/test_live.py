"""A live SB3 model: a snapshot that changes nothing, and no stock id for an environment that is not."""

import pickle
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.wrappers import RescaleAction, TimeLimit
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from varkit.agents import load_agent
from varkit.errors import UsageError

pendulum = partial(gymnasium.make, "Pendulum-v1")


def test_snapshot_changes_nothing_and_stays_frozen(train):
    model = train(normalize={})

    def state():
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()  # noqa: NPY002
        env = model.env.venv.envs[0].unwrapped
        weights = model.policy.parameters_to_vector()
        return pickle.dumps((generators, weights, model.env.obs_rms, env.state, env.np_random))

    before = state()
    agent = load_agent(model)
    assert state() == before
    frozen = pickle.dumps((agent.policy.parameters, agent.policy.normalizer, agent.critic.layers))
    model.learn(32)
    assert pickle.dumps((agent.policy.parameters, agent.policy.normalizer, agent.critic.layers)) == frozen


@pytest.mark.parametrize("env", ["LunarLander-v3", "BipedalWalker-v3", "MountainCar-v0", "Reacher-v5"])
def test_stock_environment_is_known_after_use(train, env):
    assert load_agent(train(env)).env == env


def test_arguments_time_limit_and_time_feature_are_kept():
    agent = load_agent(A2C("MlpPolicy", TimeFeatureWrapper(pendulum(g=3.0, max_episode_steps=50))))
    assert pickle.loads(pickle.dumps(agent.env))().unwrapped.g == 3.0
    assert (agent.horizon, agent.time_feature) == (50, True)


def test_shortest_time_limit_wins():
    assert load_agent(A2C("MlpPolicy", TimeLimit(pendulum(max_episode_steps=50), 900))).horizon == 50


def heavy_pendulum():
    env = pendulum()
    env.unwrapped.m = 2.0
    return env


def heavy_hopper():
    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.body_mass[1] *= 2
    return env


ALTERED = {
    "RescaleAction": lambda: RescaleAction(pendulum(), np.float32(-1), np.float32(1)),
    "TimeFeatureWrapper": lambda: TimeFeatureWrapper(pendulum(), test_mode=True),
    "VecFrameStack": lambda: VecFrameStack(DummyVecEnv([pendulum]), 2),
    "differ from one another": lambda: DummyVecEnv([pendulum, partial(pendulum, g=3.0)]),
    "did not build": PendulumEnv,
    "no time limit": lambda: pendulum().unwrapped,
    "a changed m": heavy_pendulum,
    "a changed MuJoCo model": heavy_hopper,
}


@pytest.mark.parametrize("cause", ALTERED)
def test_altered_environment_must_be_given(cause):
    model = A2C("MlpPolicy", ALTERED[cause]())
    with pytest.raises(UsageError, match=f"{cause}.*env="):
        load_agent(model)
    assert load_agent(model, env=ALTERED[cause]).env is ALTERED[cause]


def test_reloaded_model_that_lost_its_normaliser(normalized, save, tmp_path):
    with pytest.raises(UsageError, match="normalizer="):
        load_agent(PPO.load(save(normalized, tmp_path), pendulum()))


def test_other_objects_are_refused():
    with pytest.raises(UsageError, match="not a dict"):
        load_agent({})
