"""`own_variance` and the grid on an agent's own batches: against closed forms, a literal twin, and SB3."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import varkit
from tests.common import UNIT_GAUSSIAN, ActionIsReward, sample, z_scores
from tests.exact import Case
from tests.rollouts import rollout_variance
from varkit.episodes.rollout import collect
from varkit.episodes.streams import Batching, Streams
from varkit.estimators import Batch
from varkit.probes.compare import gradients
from varkit.probes.compare.tables import tables
from varkit.problems import lqg, tabular
from varkit.results import store

ONLY = {"folds": (), "same_batch": False, "threads": 1}


def gap(a, b):
    """In standard errors. Both must be precise enough for it to mean something."""
    a, b = np.asarray(a), np.asarray(b)
    assert np.hypot(a[1], b[1]) < 0.15 * b[0]
    return abs(a[0] - b[0]) / np.hypot(a[1], b[1])


def zero(observations, times):
    return np.zeros(len(times))


@pytest.mark.parametrize(
    ("batching", "variance", "slope"),
    [
        (Batching(2, 2, centred=False), 3, 1),
        (Batching(2, 2), (2 / 3 + 32 / 12) * 9 / 16, 0.75),
        (Batching(1, 11, keep_every=3), (2 / 3 + 32 / 12) * 9 / 16, 0.75),
    ],
    ids=["plain", "centred", "sub-sampled"],
)
def test_a_bandit_has_its_closed_form(batching, variance, slope):
    """Four steps of reward = action; test_compare derives the values."""
    agent = varkit.Agent(UNIT_GAUSSIAN, "bandit", ActionIsReward, critic=zero, batching=batching)
    result = varkit.compare(agent, episodes=400, replicates=50, gae_lambdas=(1,), **ONLY)
    own = result.sel(critic="agent", gae_lambda=0.95, batch=batching.n_envs * batching.n_steps)
    assert gap(result["own_variance"], [variance, 0]) < 4
    assert z_scores(own["gae_slope"], slope) < 4
    assert z_scores(own["gae_noise_scale"], own["batch"].item() * variance / slope**2) < 4
    assert own["gae_variance"][0] == pytest.approx(result["own_variance"][0].item())


def literal_variance(agent, problem, sets=40, batches=150):
    """Streams that start together and never stop, with GAE as a loop backwards through each batch."""
    (n_envs, n_steps), rng, results = (
        (agent.batching.n_envs, agent.batching.n_steps),
        np.random.default_rng(1),
        [],
    )
    run_in = 40 // n_steps + 1
    for _ in range(sets):
        streams = []
        for _ in range(n_envs):
            data = collect(problem.make_simulator(), agent.policy, (run_in + batches) * n_steps // 3, rng)
            ends = data.steps_left == 0
            following = np.where(
                ends[:, None], data.last_observations[data.episodes], np.roll(data.observations, -1, 0)
            )
            goes_on = ~ends | (agent.bootstrap & ~data.terminated[data.episodes])
            errors = np.clip(data.rewards, -agent.batching.reward_clip, agent.batching.reward_clip)
            errors += agent.gamma * goes_on * agent.critic(following, data.times + 1)
            errors -= agent.critic(data.observations, data.times)
            rows = np.arange(run_in * n_steps, (run_in + batches) * n_steps).reshape(batches, n_steps)
            advantages, carried = np.empty(rows.shape), 0
            for t in reversed(range(n_steps)):
                decay = agent.gamma * agent.gae_lambda * ~ends[rows[:, t]]
                carried = advantages[:, t] = errors[rows[:, t]] + decay * carried
            streams.append((advantages, data.observations[rows], data.actions[rows]))
        advantages, observations, actions = (np.concatenate(x, axis=1) for x in zip(*streams, strict=True))
        advantages -= agent.batching.centred * advantages.mean(axis=1, keepdims=True)
        scores = agent.policy.family.score(
            agent.policy.outputs(np.concatenate(observations)), np.concatenate(actions)
        )
        weighted = advantages[..., None] * scores.reshape(*advantages.shape, -1)
        size, inputs = agent.policy.family.size, np.dstack([observations, np.ones(advantages.shape)])
        layer = np.einsum("bti,btk->bik", inputs, weighted[..., :size]).reshape(batches, -1)
        results.append(np.hstack([layer, weighted[..., size:].sum(axis=1)]) / advantages.shape[1])
    spreads = np.square(results - np.mean(results, axis=(0, 1))).sum(axis=-1).mean(axis=-1)
    return spreads.mean(), spreads.std(ddof=1) / np.sqrt(sets)


@pytest.mark.parametrize(
    ("problem", "batching"),
    [
        (tabular(), Batching(1, 3)),
        (tabular(), Batching(6, 5, centred=False, reward_clip=1.0)),
        (lqg(), Batching(8, 5)),
        (lqg(), Batching(8, 3, centred=False)),
        (lqg(), Batching(2, 20)),
    ],
    ids=["one-stream", "clipped", "in-phase", "every-phase", "one-phase"],
)
def test_the_ring_matches_streams_that_start_together(problem, batching):
    agent = replace(Case(problem, bootstrap=True).agent, batching=batching)
    result = varkit.compare(agent, episodes=200, replicates=50, gae_lambdas=(), **ONLY)
    assert gap(result["own_variance"], literal_variance(agent, problem)) < 4


def test_streams_out_of_phase_would_fail_that_test(monkeypatch):
    agent = replace(Case(lqg(), bootstrap=True).agent, batching=Batching(8, 5))
    of = Streams.of
    monkeypatch.setattr(Streams, "of", lambda *given: replace(of(*given), period=1))
    result = varkit.compare(agent, episodes=200, replicates=50, gae_lambdas=(), **ONLY)
    assert gap(result["own_variance"], literal_variance(agent, lqg())) > 4


@pytest.mark.parametrize("seed", range(3))
def test_a_few_shorter_episodes_put_the_streams_out_of_phase(seed):
    """Ten steps of reward 0, then a bonus of 10; one episode in 300 ends at step 7.

    Eight streams of one step each are centred. In phase, all advantages are equal and the gradient is 0.
    Out of phase they are independent, with variance 9, and E|u|^2 = 3: so 3 x 9 x 7 / 8^2.
    """

    class Bonus(ActionIsReward):
        def reset(self, seeds):
            self.ends = np.where(seeds % 300, 10, 7)
            return super().reset(seeds)

        def step(self, slots, actions):
            step, times = super().step(slots, actions), self.times[slots]
            return step._replace(rewards=10.0 * (times == 10), terminated=times == self.ends[slots])

    agent = varkit.Agent(UNIT_GAUSSIAN, "bonus", lambda: Bonus(10), critic=zero, batching=Batching(8, 1))
    result = varkit.compare(agent, episodes=40, replicates=40, gae_lambdas=(), seed=seed, **ONLY)
    assert gap(result["own_variance"], [3 * 9 * 7 / 64, 0]) < 4
    assert "drifted out of phase" in result.attrs["notes"]


@given(st.integers(1, 5), st.integers(1, 12), st.lists(st.integers(1, 9), min_size=1, max_size=3))
def test_no_batch_holds_a_step_twice_or_looks_past_its_cut(n_envs, n_steps, kinds):
    rng = np.random.default_rng(0)
    streams = Streams.of(Batching(n_envs, n_steps), rng.choice(kinds, 100))
    lengths = rng.choice(kinds, streams.episodes_for(1))
    while not streams.fits(lengths):
        lengths = np.append(lengths, kinds)
    windows, episodes = streams.windows(lengths, np.inf, rng), np.repeat(np.arange(len(lengths)), lengths)
    assert all(len(set(rows)) == n_envs * n_steps for rows in windows.rows.tolist())
    assert (episodes[windows.rows + windows.steps_left] == episodes[windows.rows]).all()
    assert not windows.steps_left[:, n_steps - 1 :: n_steps].any()


@pytest.mark.parametrize("gaussian", [False, True])
def test_gram_matrices_give_the_norms_of_the_gradients(gaussian, monkeypatch):
    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=shape), rng.normal(size=shape[1])) for shape in [(3, 7), (7, 2)]]
    policy = varkit.MLPPolicy.from_layers(layers, ["tanh"], np.zeros(2) if gaussian else None)
    actions = rng.normal(size=(30, 5, 2)) if gaussian else rng.integers(2, size=(30, 5))
    given = policy, rng.normal(size=(30, 5, 3)), actions, rng.normal(size=(4, 30, 5))
    quick = gradients.batch_moments(*given)
    monkeypatch.setattr(gradients, "factors", lambda *_: False)
    for a, b in zip(quick, gradients.batch_moments(*given), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def short(name):
    return lambda: gymnasium.make(name, max_episode_steps=25)


@pytest.mark.parametrize(
    ("algorithm", "env", "n_envs", "normalize", "options"),
    [
        (A2C, "CartPole-v1", 8, None, {"n_steps": 5}),
        (A2C, "Pendulum-v1", 4, {"clip_reward": 0.3}, {"n_steps": 5}),
        (PPO, "Pendulum-v1", 8, None, {"n_steps": 10, "batch_size": 80, "n_epochs": 1}),
        (TRPO, "CartPole-v1", 8, {}, {"n_steps": 16, "sub_sampling_factor": 3}),
    ],
)
def test_it_is_the_variance_of_sb3s_own_rollouts(algorithm, env, n_envs, normalize, options):
    venv = make_vec_env(short(env), n_envs, seed=0)
    venv = venv if normalize is None else VecNormalize(venv, **normalize)
    model = algorithm("MlpPolicy", venv, seed=0, policy_kwargs={"net_arch": [8]}, **options).learn(500)
    with torch.no_grad():
        model.policy.value_net.weight.normal_()
    result = varkit.compare(model, short(env), episodes=20, replicates=50, gae_lambdas=(), **ONLY)
    span = -(-75 // options["n_steps"])
    assert gap(result["own_variance"], rollout_variance(model, 30, span, span)) < 4


@pytest.mark.parametrize("settings", [{"folds": 1}, {"folds": 3, "standardize": False}])
def test_a_run_has_its_own_estimator_on_its_own_batch(settings, tmp_path):
    options = {"iterations": 2, "batch_steps": 120, "policy_sizes": (4,), "gamma": 0.9} | settings
    varkit.train(env="varkit/LQG-v0", baseline="linear", streams=0, out=tmp_path, **options)
    agent, rng, found = varkit.load_agent(tmp_path), np.random.default_rng(0), []
    estimator, data = (
        replace(agent.estimator, standardize=False),
        sample(replace(lqg(), policy=agent.policy), 6000),
    )
    for first in range(0, 6000, 6):
        batch = Batch(data.trajectories.select(first, first + 6), agent.policy, 0.9, 20, bounds=data.bounds)
        weights, estimator = estimator.weigh(batch, rng)
        centred = weights.weights - agent.estimator.standardize * weights.weights.mean()
        found.append(batch.gradient(varkit.Weights(centred)) / 20)
    spreads = np.square(found - np.mean(found, axis=0)).sum(axis=1)
    result = varkit.compare(tmp_path, episodes=2, replicates=600, gae_lambdas=(), **ONLY)
    assert gap(result["own_variance"], [spreads.mean(), spreads.std() / np.sqrt(len(found))]) < 4


def test_streams_can_be_given_and_are_never_guessed(finished_run):
    agent, quick = Case(tabular()).agent, {"replicates": 30, "episodes": 2} | ONLY
    unknown = varkit.compare(replace(agent, batching=Batching()), **quick)
    assert "own_variance" not in unknown and "`n_steps=`" in unknown.attrs["notes"]
    told = varkit.compare(agent, n_steps=4, n_envs=3, normalize_advantage=False, **quick)
    read = varkit.compare(replace(agent, batching=Batching(3, 4, centred=False)), **quick)
    assert told["own_variance"].equals(read["own_variance"])
    assert store.settings_of(told)["batch_steps"] == 12
    blind = varkit.compare(replace(agent, critic=None), n_steps=4, **quick)
    assert "own_variance" not in blind and "critic is unknown" in blind.attrs["notes"]
    with pytest.raises(varkit.UsageError, match="give n_steps as well"):
        varkit.compare(agent, n_envs=3)
    with pytest.raises(varkit.UsageError, match="config sets its batches"):
        varkit.compare(finished_run, n_steps=3)


@pytest.mark.parametrize("streams", [0, 4])
def test_the_grid_of_a_run_has_its_clipped_action_score(streams, tmp_path):
    """Episodes of one step make streams and whole episodes the same, so a row is the grid's twin."""
    options = {"iterations": 1, "batch_steps": 20, "policy_sizes": (4,), "initial_std": 4.0}
    varkit.train(env="Pendulum-v1", horizon=1, streams=streams, standardize=False, out=tmp_path, **options)
    rows = ["standard", "standard,capg"]
    result = varkit.compare(tmp_path, episodes=20, replicates=600, estimators=rows, gae_lambdas=[1], **ONLY)
    cell = result["gae_variance"].sel(critic="agent", gae_lambda=1, batch=20)
    plain, clipped = result["variance"].sel(estimator=rows)
    assert gap(cell, clipped) < 4 < gap(cell, plain)
    assert "The row standard does not" in result.attrs["notes"]
    assert ["the rows' batch", "20 whole episodes"] in [row for x in tables(result) for row in x.rows]
