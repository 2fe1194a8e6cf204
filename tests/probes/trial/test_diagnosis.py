"""Each planted fault is found by its own check, and a gain that is only less noise is refused."""

import json
from contextlib import closing
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

import varkit
from varkit.probes.subject import Subject
from varkit.probes.trial.diagnosis import diagnose
from varkit.probes.trial.forks import Forks
from varkit.probes.trial.probe import forker_of, started
from varkit.probes.trial.summary import tables
from varkit.results.series import along_checkpoints


class Aim(gymnasium.Env):
    """Four steps, each of which asks for `slope` times the observation."""

    def __init__(self, inputs=1.0, cost=1.0, bounds=(-2, 2), slope=1.0):
        self.inputs, self.cost, self.slope = inputs, cost, slope
        self.observation_space, self.action_space = (
            spaces.Box(-inputs, inputs, (1,)),
            spaces.Box(*bounds, (1,)),
        )

    def look(self):
        self.x = self.np_random.uniform(-1, 1)
        return np.float32([self.inputs * self.x])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look(), {}

    def step(self, action):
        self.time, miss = self.time + 1, float(action[0]) - self.slope * self.x
        return self.look(), -self.cost * miss**2, self.time == 4, False, {}


def agent_of(task, algorithm=PPO, steps=0, **options):
    options = {"n_steps": 16, "learning_rate": 3e-3, "policy_kwargs": {"net_arch": [8]}, "seed": 0} | options
    model = algorithm("MlpPolicy", make_vec_env(lambda: Aim(**task), 16), **options)
    return varkit.load_agent(model.learn(steps), env=lambda: Aim(**task))


def checks_of(agent):
    config = varkit.TrialConfig(horizon=4, threads=1)
    with closing(Subject.open(agent, config)) as subject:
        runner = SimpleNamespace(
            subject=subject,
            pilot=subject.sample(50, np.random.default_rng(0)),
            steps=0,
            total=lambda name, kind, work, pieces: work([row for rows in pieces for row in rows]),
        )
        forks = Forks(runner, started(forker_of(agent, config), runner, config), 512, 0)
        forks.run([], 1)
        return list(diagnose(forks))


def faults_of(agent):
    return " ".join(check.fault for check in checks_of(agent))


@pytest.mark.parametrize(
    ("task", "options", "words"),
    [
        ({"inputs": 1000.0}, {}, "observations are too large"),
        ({"inputs": 0.001}, {}, "observations are too small"),
        ({"cost": 1000.0}, {}, "norm clip"),
        ({"cost": 1000.0}, {}, "rewards are so large"),
        ({"cost": 1e-4}, {}, "rewards are so small"),
        ({"bounds": (5, 35)}, {}, "do not fit the task's bounds"),
        ({"bounds": (-100, 100)}, {}, "explores very little"),
        ({}, {"ent_coef": 2.0}, "ever more random"),
        ({}, {"learning_rate": 1e-6}, "far too small"),
        ({}, {"learning_rate": 1.0}, "updates are far too large"),
        ({}, {"learning_rate": lambda left: 3e-3 * left, "steps": 512}, "schedule is spent"),
        ({}, {"gamma": 0.5}, "gamma is unusual"),
    ],
)
def test_a_fault_is_found_where_it_is_planted_and_not_elsewhere(task, options, words, healthy):
    assert words in faults_of(agent_of(task, **options)) and words not in healthy


@pytest.fixture(scope="module")
def healthy():
    return faults_of(agent_of({}))


def test_a_far_discount_is_first_moved_half_of_the_way():
    (check,) = (check for check in checks_of(agent_of({}, gamma=0.5)) if "gamma is unusual" in check.fault)
    halfway, default = (remedy["gamma"] for remedy in check.remedies)
    # Half of the way from a horizon of 2 steps to one of 100 is their geometric mean.
    assert 1 / (1 - halfway) == pytest.approx(200**0.5, rel=0.05) and default == 0.99


def test_a_normaliser_cures_tiny_rewards_since_it_does_not_enlarge_the_critics_errors():
    agent = agent_of({"cost": 1e-5}, A2C, n_steps=8)
    options = {"steps": 4096, "seeds": 6, "budget": 62_000, "threads": 1}
    result = varkit.trial(agent, horizon=4, candidates=["norm_reward=true"], **options).sel(stat="estimate")
    assert result["episode_return"][1] > 0.5 * result["episode_return"][0]
    assert "as quick as CartPole" in result.attrs["notes"]


def test_a_gain_that_is_only_less_noise_is_not_recommended():
    """The mean action is the best from the start, as standing still seems on MountainCarContinuous."""
    agent = agent_of({"slope": 0.0}, A2C, learning_rate=2e-3, n_steps=8)
    result = varkit.trial(agent, horizon=4, budget=55_000, threads=1)
    assert result["gain"].sel(stat="low")[result["confirmed"]].item() > 0
    assert json.loads(result.attrs["change"]) == {} and "nearly all that it gains" in result.attrs["advice"]
    [table] = tables(along_checkpoints({0: result}))
    assert table.rows[0][-1] == "yes, but it explores less"


def test_the_cure_of_a_grave_fault_is_recommended_although_it_only_lessens_the_noise():
    agent = agent_of({"slope": 0.0, "cost": 1e6}, learning_rate=2e-3, n_epochs=4)
    result = varkit.trial(agent, horizon=4, budget=55_000, threads=1)
    assert "norm_reward" in json.loads(result.attrs["change"])
    assert "nearly all that it gains" in result.attrs["advice"]


def test_a_short_sighted_agent_is_told_so_even_if_no_fork_gains():
    model = PPO("MlpPolicy", make_vec_env("Pendulum-v1", 16), n_steps=16, n_epochs=1, gamma=0.3, seed=0)
    advice = varkit.trial(model, horizon=20, budget=70_000, threads=1).attrs["advice"]
    assert "gamma=0.3 looks about 1.4 steps ahead, in episodes of 20." in advice
    assert "set gamma=0.99 (now 0.3)" in advice and "--afresh" in advice


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        ("norm_obs=false", "not allowed"),
        ("rescale_actions=true,estimator=capg", "together with an estimator"),
    ],
)
def test_a_change_of_scale_that_cannot_be_made_is_refused(candidate, message):
    with pytest.raises(varkit.UsageError, match=message):
        varkit.trial(agent_of({}), horizon=4, candidates=[candidate])
