"""The step gain against each library's own update, and the rows of changes against what they must equal."""

import pickle
from copy import deepcopy
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import varkit
from tests.common import SMALL_RUN, assert_same_numbers, sample, z_scores
from tests.exact import Case, measured_changes
from varkit.api.results import tables_of
from varkit.episodes.returns import generalized_advantages
from varkit.probes.compare.batches import Signals
from varkit.probes.compare.reference import fit_reference
from varkit.probes.compare.steps import STREAMS, OfLibrary
from varkit.probes.runner import Site
from varkit.probes.subject import Subject
from varkit.probes.trial.probe import checked_forker
from varkit.problems import cliff, lqg, tabular
from varkit.simulators import make_simulator
from varkit.stats.estimate import Estimate
from varkit.updates.runs import iterates

HORIZON, ROWS = 5, "tests.probes.compare.test_step_gain"
SIDES = np.array([[-1.0], [1.0]], np.float32)
ONLY = {"folds": (), "same_batch": False, "gae_lambdas": (), "replicates": 30, "threads": 1}


class Linear(gymnasium.Env):
    """The observation x is -1 or 1 at random, and the reward is 1 + (3 + 2 x) times the action."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Box(-99, 99, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.side = 0, int(self.np_random.random() < 0.5)
        return SIDES[self.side].copy(), {}

    def step(self, action):
        reward = 1 + (1 + 4 * self.side) * float(action[0])
        self.time, self.side = self.time + 1, int(self.np_random.random() < 0.5)
        return SIDES[self.side].copy(), reward, False, self.time == HORIZON, {}


def gain_and_kl(old, new):
    """Exact, from the Gaussians' means and log standard deviations (2, 2) at the two observations."""
    shift, stretch = (new - old).astype(float).T
    kl = stretch + (np.exp(-2 * stretch) * (1 + shift**2 * np.exp(-2 * old[:, 1])) - 1) / 2
    return HORIZON * np.mean([1, 5] * shift), kl.mean()


def assert_agrees(stats, gains):
    estimate, se = stats.values[:2]
    error = np.hypot(se, gains.std() / np.sqrt(len(gains)))
    assert abs(estimate - gains.mean()) < 3.5 * error < 0.3 * estimate


def library_updates(model, count):
    """The gain and the KL divergence of that many of its updates, each from the same state."""
    policy, env, found = model.policy, model.get_vec_normalize_env(), []
    inputs = torch.as_tensor(env.normalize_obs(SIDES) if env else SIDES)

    def outputs():
        normal = policy.get_distribution(inputs).distribution
        return torch.cat([normal.loc, normal.scale.log()], dim=1).detach().numpy()

    state, old = deepcopy((policy.state_dict(), policy.optimizer.state_dict())), outputs()
    for _ in range(count):
        model.learn(model.n_steps * model.n_envs, reset_num_timesteps=False)
        found.append(gain_and_kl(old, outputs()))
        policy.load_state_dict(state[0])
        policy.optimizer.load_state_dict(deepcopy(state[1]))
    return np.array(found).T


def trained(algorithm, normalize=False, **options):
    env = make_vec_env(Linear, 8, seed=0)
    env = VecNormalize(env, clip_reward=1.2) if normalize else env
    model = algorithm("MlpPolicy", env, seed=0, n_steps=4, policy_kwargs={"net_arch": []}, **options).learn(
        160
    )
    env.training = False
    return model


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        (PPO, {"batch_size": 16, "n_epochs": 2, "learning_rate": 0.01, "ent_coef": 0.1, "normalize": True}),
        (A2C, {"learning_rate": 0.01, "gamma": 0.5}),
        (TRPO, {"n_critic_updates": 1, "batch_size": 32, "sub_sampling_factor": 2, "gamma": 0.5}),
    ],
)
def test_it_is_the_gain_of_the_librarys_own_update(algorithm, options):
    model = trained(algorithm, **options)
    result = measured_changes(varkit.load_agent(model, env=Linear), ["gae_lambda=0"], 20_000)
    gains, kls = library_updates(model, 100)
    for name in "step_gain", "undiscounted_step_gain":
        assert_agrees(result[name].sel(change="standard"), gains)
    assert_agrees(result["step_kl"].sel(change="standard"), kls)
    model.rollout_buffer.gae_lambda = 0
    gains, other_kls = library_updates(model, 60)
    assert_agrees(
        result["step_gain"].sel(change="gae_lambda=0"), gains * np.sqrt(kls.mean() / other_kls.mean())
    )


@pytest.mark.parametrize("streams", [0, 5])
def test_it_is_the_gain_of_a_runs_own_tnpg_update(streams, tmp_path):
    options = {"algo": "tnpg", "baseline": "linear", "policy_sizes": (), "batch_steps": 40, "max_kl": 0.02}
    varkit.train(env=Linear, iterations=2, streams=streams, out=tmp_path, **options)
    agent, simulator = varkit.load_agent(tmp_path, env=Linear), make_simulator(Linear)
    result, found = measured_changes(agent, ["folds=4"], 20_000), {}
    for folds in 1, 4:
        start = replace(
            agent.learner,
            position=None,
            estimator=replace(agent.estimator, folds=folds, fitted=agent.estimator.fitted * folds),
        )
        configs = (replace(agent.training, iterations=3, seed=seed) for seed in range(150))
        policies = [next(iterates(config, simulator, start))[0].policy for config in configs]
        found[folds] = np.array(
            [gain_and_kl(agent.policy.outputs(SIDES), x.outputs(SIDES)) for x in policies]
        ).T
    assert_agrees(result["step_gain"].sel(change="standard"), found[1][0])
    equal_kl = np.sqrt(found[1][1].mean() / found[4][1].mean())
    assert_agrees(result["step_gain"].sel(change="folds=4"), found[4][0] * equal_kl)


def test_a_streams_batch_has_the_advantages_of_the_gae_grid():
    """Episodes that terminate, time out and span batches, with scaled and clipped rewards."""

    def env():
        return gymnasium.make("CartPole-v1", max_episode_steps=20)

    model = A2C("MlpPolicy", VecNormalize(make_vec_env(env, 3, seed=0), clip_reward=0.1), n_steps=7, seed=0)
    agent = varkit.load_agent(model.learn(200), env=env)
    subject, config = Subject.open(agent, varkit.TrialConfig(threads=1)), varkit.TrialConfig()
    trainer = OfLibrary.of(checked_forker(agent, config), np.array([19, 20]), 21)
    rule, rng = trainer.rule({"gae_lambda": 0.7}, None), np.random.default_rng(0)
    pool, batches, _ = trainer.draw(subject, 30, 100, deepcopy(rng), STREAMS)
    subject.sample(30, rng)
    windows = trainer.streams.windows(pool.trajectories.lengths, 100, rng)
    signals = Signals(agent.critic, {"agent": (agent.critic, True)}, (0.7,))
    expected = signals.at(pool, windows.rows.ravel(), windows.steps_left.ravel(), agent.batching.reward_clip)[
        2
    ]
    found = np.concatenate([rule.estimator.weigh(batch, rng)[0].weights for batch in batches])
    assert 0 < pool.trajectories.terminated.mean() < 1 and agent.batching.reward_clip < 1
    np.testing.assert_allclose(found * trainer.reward_scale, expected, atol=1e-4)


class Copy:
    def advantages(self, batch, rng):
        columns = batch.rewards, batch.values, batch.next_values, batch.last
        return generalized_advantages(*columns, batch.gamma, 0.95)

    def weigh(self, batch, rng):
        return varkit.Weights(self.advantages(batch, rng)), self


class Noisy(Copy):
    def advantages(self, batch, rng):
        plain = super().advantages(batch, rng)
        return plain + 10 * plain.std() * rng.normal(size=len(plain))


class Silent(Copy):
    def advantages(self, batch, rng):
        return 0 * batch.rewards


class Standardised(Copy):
    def advantages(self, batch, rng):
        plain = super().advantages(batch, rng)
        return plain / plain.std()


class Broken(Copy):
    def advantages(self, batch, rng):
        return batch.advantages


@pytest.fixture(scope="module")
def ppo():
    return varkit.load_agent(trained(PPO, batch_size=16, n_epochs=2, ent_coef=0.01), env=Linear)


@pytest.mark.parametrize("kind", ["streams", "episodes"])
def test_a_copy_gets_ratios_of_one_and_noise_is_worse(kind, ppo, finished_run):
    agent, names = ppo if kind == "streams" else finished_run, ["Copy", "Noisy", "Silent", "Standardised"]
    result = varkit.compare(
        agent, changes=[f"{ROWS}:{x}" for x in names], episodes=200 if kind == "streams" else 40, **ONLY
    )
    standard, copy, noisy, silent, unitless = (result.isel(change=x) for x in range(5))
    for name in "change_variance_ratio", "change_slope_ratio", "step_gain_ratio":
        assert copy[name].values.tolist() == [1, 0, 1, 1]
    assert noisy["change_variance_ratio"].sel(stat="low") > 1
    assert noisy["step_gain_difference"].sel(stat="high") < 0
    assert not silent["step_gain"].any()
    assert unitless["change_variance"].isnull().all() and unitless["step_gain"].notnull().all()
    # The two come from other code and other episodes.
    ours, theirs = standard["change_variance"].values, result["own_episode_variance"].values
    assert abs(ours[0] - theirs[0]) < 4 * np.hypot(ours[1], theirs[1]) < theirs[0]


def test_an_agent_that_has_stopped_learning_has_no_ratio(ppo):
    result = measured_changes(ppo, ["gae_lambda=0"], 5000, settings="learning_rate=0")
    assert not result["step_gain"].any() and not result["step_kl"].any()
    assert not Estimate.of(result["step_gain_ratio"]).resolved.any()


def test_each_k_each_lambda_and_each_scale_is_a_row(finished_run, undrawn, tmp_path):
    grid = {"folds": (1,), "gae_lambdas": (0.5,), "ipg_scales": (0.5,), "step_gain": True}
    result = varkit.compare(finished_run, changes=["rloo,standardize=false"], episodes=4, **ONLY | grid)
    names = ["standard", "folds=1", "gae_lambda=0.5", "ipg,scale=0.5", "rloo,standardize=false"]
    assert result["change"].values.tolist() == names
    assert result["change_bias"].values.tolist() == [""] * 5
    assert names in [[row[0] for row in table.rows] for table in tables_of(result)]
    assert "step-gain" in {path.stem for path in varkit.plot(result, tmp_path)}


def test_only_a_run_on_whole_episodes_has_rows_that_are_unbiased_by_construction(tmp_path):
    varkit.train(**SMALL_RUN, streams=0, standardize=False, out=tmp_path)
    result = varkit.compare(tmp_path, changes=["rloo", "gae_lambda=1"], episodes=4, **ONLY)
    assert result["change_bias"].values.tolist() == ["", "unbiased", "unbiased"]
    with pytest.raises(varkit.UsageError, match="folds=16: it needs 16 episodes"):
        varkit.compare(tmp_path, changes=["folds=16"], **ONLY)


def test_what_cannot_be_measured_is_named(ppo, finished_run):
    agent = Case(tabular()).agent
    result = varkit.compare(agent, step_gain=True, **ONLY)
    assert "step_gain" not in result and "is a bare policy" in result.attrs["notes"]
    result = varkit.compare(ppo, step_gain=True, **ONLY | {"folds": (16,)})
    assert "no step gain for folds=16: folds=16 needs 16 streams" in result.attrs["notes"]
    for given, name, message in [
        (finished_run, "folds=17", "folds=17: K = 17 folds need at least as many streams"),
        (agent, "capg", "is a bare policy"),
        (ppo, "rloo", "rloo: .*streams"),
        (ppo, f"{ROWS}:Broken", "Broken raised AttributeError"),
    ]:
        with pytest.raises(varkit.UsageError, match=message):
            varkit.compare(given, changes=[name], **ONLY)
    with pytest.raises(varkit.UsageError, match="too small for an interval"):
        measured_changes(ppo, [], 1000)


def test_neither_workers_nor_further_rows_change_a_number(ppo):
    def elsewhere(function, items):
        return map(pickle.loads(pickle.dumps(function)), items)

    here = measured_changes(ppo, ["gae_lambda=0"], 5000)
    there = measured_changes(ppo, ["standardize=false", "gae_lambda=0"], 5000, Site(mapper=elsewhere))
    assert_same_numbers(here, there.drop_sel(change="standardize=false"))
    assert here.attrs["simulator_steps"] == there.attrs["simulator_steps"] == pytest.approx(5000, rel=0.05)


@pytest.mark.parametrize("problem", [lqg(), cliff()], ids=["lqg", "cliff"])
def test_the_controlled_reference_is_unbiased(problem):
    reference, batch = fit_reference(sample(problem, 600), 0), sample(problem, 6000, seed=1)
    parts = [replace(batch, trajectories=batch.trajectories.select(x, x + 30)) for x in range(0, 6000, 30)]
    controlled = np.array([x.gradient(reference.weigh(x, None)[0]) for x in parts])
    stats = np.stack([controlled.mean(axis=0), controlled.std(axis=0) / np.sqrt(len(parts))], axis=-1)
    assert z_scores(stats, problem.episode_length * problem.gradient()).max() < 4.5


def test_a_comparison_with_the_controlled_reference_has_the_exact_biases():
    case = Case(lqg())
    result = varkit.compare(case.agent, fit_steps=21_000, **ONLY | {"gae_lambdas": (0, 1), "replicates": 200})
    problem, grid = case.problem, result.sel(critic="agent", batch=1000)
    g = problem.episode_length * problem.gradient()
    means = [problem.gradient(critic=case.agent.critic, gae_lambda=x) for x in grid["gae_lambda"].values]
    assert z_scores(result["gradient_norm2"], g @ g) < 4
    assert z_scores(grid["gae_slope"], problem.episode_length * np.array(means) @ g / (g @ g)).max() < 4
    plain = varkit.compare(case.agent, fit_steps=19_000, **ONLY | {"replicates": 200})
    assert result["gradient_norm2"].sel(stat="se") < 0.9 * plain["gradient_norm2"].sel(stat="se")
