"""A run on streams: its batches, its folds, its resuming and its processes."""

import logging
import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import varkit
from tests.common import SMALL_RUN, ActionIsReward, assert_same_numbers, last_state, sample
from varkit.agents.checkpoint import list_checkpoints
from varkit.baselines import LinearBaseline
from varkit.episodes.playing import Played, Player, block_of
from varkit.estimators import Batch, PolicyGradient
from varkit.estimators.protocol import require_bootstraps
from varkit.problems import lqg, tabular
from varkit.runs import spreading
from varkit.simulators import make_simulator
from varkit.studies import read_study


def batches(problem, streams, steps, count, seed=0):
    player, rng = Player(problem.make_simulator(), block_of(streams)), np.random.default_rng(seed)
    position, _ = player.run_in(problem.policy, streams, problem.horizon, rng)
    for _ in range(count):
        played = player(position, problem.policy, problem.policy.family.noise(rng, steps, streams))
        position = position.after(played.data)
        yield played, position


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.sampled_from([tabular(), lqg()]), st.integers(1, 5), st.integers(1, 30))
def test_the_segments_join_to_episodes_that_their_seeds_and_actions_replay(problem, streams, steps):
    played = [x for x, _ in batches(problem, streams, steps, 2 + 50 // steps)]
    episodes = {}
    for data in (x.data for x in played):
        assert np.array_equal(np.bincount(data.streams, data.lengths), [steps] * streams)
        for index, seed in enumerate(data.seeds):
            episodes.setdefault(seed, []).append(data.select(index, index + 1))
    finished = [(x.total, x.length) for each in played for x in each.finished]
    whole = {seed: parts for seed, parts in episodes.items() if not parts[0].starts and not parts[-1].cut}
    assert whole
    for seed, parts in whole.items():
        simulator, data = problem.make_simulator(), type(parts[0]).join(parts)
        seen, slot, total = simulator.reset(np.array([seed])), np.array([0]), 0.0
        for time in range(len(data)):
            assert data.times[time] == time and np.array_equal(
                seen[0].astype(np.float32), data.observations[time]
            )
            seen, reward, terminated, truncated = simulator.step(slot, data.actions[time : time + 1])
            total += reward[0]
        assert (terminated | truncated) and terminated == data.terminated[-1]
        assert np.array_equal(seen[0].astype(np.float32), data.last_observations[-1])
        assert (total, len(data)) in finished


def test_streams_start_evenly_out_of_phase():
    [(played, _)] = batches(lqg(), 4, 5, 1)
    assert sorted(played.data.times) == list(range(20))


@pytest.mark.parametrize("problem", [tabular(), lqg()], ids=["tabular", "lqg"])
def test_new_players_that_share_the_streams_give_the_same_batch(problem):
    [(_, position), (expected, _)] = batches(problem, 6, 7, 2)
    rng = np.random.default_rng(0)
    Player(problem.make_simulator(), 2).run_in(problem.policy, 6, problem.horizon, rng)
    _, noise = (problem.policy.family.noise(rng, 7, 6) for _ in range(2))
    shares = [
        Player(problem.make_simulator(), 2)(position.select(rows), problem.policy, noise[:, rows])
        for rows in (slice(0, 2), slice(2, 6))
    ]
    joined = Played.join(shares)
    assert joined.finished == expected.finished
    for name in expected.data._columns():
        np.testing.assert_array_equal(getattr(joined.data, name), getattr(expected.data, name))


def gradient_errors(problem, estimator, count):
    """In standard errors: with the true value put in at each cut, and as the run has it."""
    gradients, rng = [], np.random.default_rng(1)
    for (data, _), _ in batches(problem, 4, 6, count):
        batch = Batch(data, problem.policy, problem.gamma, problem.horizon)
        weights, estimator = estimator.weigh(batch, rng)
        times, errors = data.starts + data.lengths, np.zeros(len(data.lengths))
        for index in np.flatnonzero(data.cut):
            fit = estimator.fitted[data.streams[index] * len(estimator.fitted) // 4]
            state = data.last_observations[index : index + 1], times[index : index + 1]
            errors[index] = (problem.value(*state) - fit.predict(*state)).item()
        mended = weights.weights + problem.gamma ** (data.steps_left + 1) * errors[data.episodes]
        gradients.append(
            [batch.jacobian.pullback(x[:, None] * batch.scores) for x in (mended, weights.weights)]
        )
    # Successive batches are correlated, so the unit is a block of them. The first is a run-in.
    blocks = np.reshape(gradients, (41, -1, 2, len(problem.policy.parameters))).mean(axis=1)[1:] / len(data)
    along = blocks @ problem.gradient() / (problem.gradient() @ problem.gradient())
    z = (blocks.mean(axis=0) - problem.gradient()) / (blocks.std(axis=0, ddof=1) / 40**0.5)
    return np.abs(z).max(axis=1), along.mean(axis=0), along.std(axis=0, ddof=1) / 40**0.5


@pytest.mark.parametrize("options", [{"folds": 2}, {"folds": 4, "pooled": True}], ids=str)
def test_folds_of_streams_add_no_bias_to_that_of_the_value_at_a_cut(options):
    z, slope, se = gradient_errors(tabular(), PolicyGradient(LinearBaseline(), **options), 2050)
    assert z[0] < 4 and abs(slope[0] - 1) < 3 * se[0] < 0.15


def test_a_fit_on_the_same_streams_is_biased():
    _, slope, se = gradient_errors(tabular(), PolicyGradient(LinearBaseline(), same_batch=True), 410)
    assert slope[0] < 1 - 5 * se[0]


@pytest.mark.parametrize(
    "options",
    [
        {"env": "Hopper-v5", "baseline": "td", "folds": 1},
        {"env": "CartPole-v1", "pooled": True},
        {"env": "MountainCarContinuous-v0", "horizon": 50, "family": "tanh", "streams": 5},
        {"env": "LunarLander-v3", "algo": "ppo"},
    ],
    ids=lambda options: options["env"],
)
def test_a_run_resumes_in_the_middle_of_its_episodes(options, tmp_path):
    unbroken = varkit.train(**SMALL_RUN | options, out=tmp_path)
    state, checkpoints = last_state(tmp_path), list_checkpoints(tmp_path)
    assert any(len(x) for x in varkit.load_agent(checkpoints[1]).learner.position.actions)
    for path in checkpoints[2:]:
        path.unlink()
    assert_same_numbers(varkit.train(**SMALL_RUN | options, out=tmp_path), unbroken)
    assert last_state(tmp_path) == state


class Drift(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (2,))

    def __init__(self, home=None):
        self.bonus = float(home not in (None, os.getpid()))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=2).astype(np.float32)
        return self.x, {}

    def step(self, action):
        self.x = np.clip(self.x + 0.3 * action, -9, 9)
        return self.x, self.bonus - float(self.x @ self.x), self.np_random.random() < 0.05, False, {}


@pytest.mark.parametrize("same_there", [True, False])
def test_processes_change_no_number_and_never_run_another_task(same_there, monkeypatch, caplog):
    env = partial(Drift, None if same_there else os.getpid())
    train = partial(varkit.train, env=env, horizon=30, batch_steps=200, iterations=4, streams=6)
    alone, here, play = train(threads=1), [], Player.__call__
    monkeypatch.setattr(spreading, "WORTH_SPREADING", 0)
    monkeypatch.setattr(Player, "__call__", lambda *x: here.append(1) or play(*x))
    with caplog.at_level(logging.INFO, "varkit"):
        assert_same_numbers(train(threads=2), alone)
    assert len(here) == (1 if same_there else 4)
    assert ("other processes differ" in caplog.text) != same_there


def test_a_batch_in_which_no_episode_ends_keeps_the_last_return():
    run = varkit.train(env="varkit/LQG-v0", streams=1, batch_steps=8, iterations=60).isel(iteration=slice(6))
    assert run["episodes"].values.tolist() == [0, 0, 1, 0, 1, 0]
    assert np.diff(run["episode_return"]).astype(bool).tolist() == [False, True, False, True, False]
    assert run["steps"].values.tolist() == [8 * 20 + 8 * count for count in range(1, 7)]


@pytest.mark.parametrize(
    ("keys", "streams"),
    [
        ({}, 16),
        ({"baseline": "linear", "folds": 20}, 20),
        ({"batch_steps": 25_000}, 100),
        *(({"estimator": name}, 0) for name in ("rloo", "none", "time", "optimal", "mine:Own")),
        ({"gae_lambda": 1}, 0),
        ({"preset": "paper"}, 0),
    ],
    ids=str,
)
def test_only_an_estimator_that_bootstraps_gets_streams_by_default(keys, streams):
    assert varkit.TrainConfig(**keys).streams == streams
    if "preset" not in keys:
        assert replace(varkit.TrainConfig(), **keys).streams == streams


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"baseline": "rloo", "folds": 1}, "needs whole episodes"),
        ({"baseline": "time"}, "needs whole episodes"),
        ({"folds": 5}, "K = 5 folds need at least as many streams"),
        ({"env": "LunarLander-v3", "streams": 300}, "can run 256 streams"),
        ({"streams": 20, "batch_steps": 10}, "cannot come from 20 streams"),
    ],
)
def test_what_streams_cannot_serve_is_refused(keys, message, tmp_path):
    with pytest.raises(varkit.UsageError, match=message):
        varkit.train(**SMALL_RUN | {"streams": 4} | keys, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


class Cliff(gymnasium.Env):
    """Each step earns 1, and action 1 ends the episode. So a policy's return is known exactly."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), 1.0, bool(action), False, {}


def test_the_return_is_the_policys_although_its_episodes_outlast_the_run(tmp_path):
    """The episodes that end in a batch are those that fell early."""
    keys = {"horizon": 400, "iterations": 24, "batch_steps": 160, "max_kl": 0.2, "checkpoint_every": 1}
    run, ratios = varkit.train(env=Cliff, out=tmp_path, **keys), []
    for index, path in list(enumerate(list_checkpoints(tmp_path)))[12:24]:
        [logits] = varkit.load_agent(path, env=Cliff).policy.outputs(np.zeros((1, 1), np.float32))
        exact = (softmax(logits)[0] ** np.arange(400)).sum()
        assert exact > 200
        ratios.append(float(run["episode_return"][index]) / exact)
    assert abs(np.mean(ratios) - 1) < 4 * np.std(ratios, ddof=1) / np.sqrt(12) + 0.01 < 0.4
    tested = (run["episodes"] * run["episode_length"])[12:].sum()
    assert run.attrs["simulator_steps"] >= run["steps"][-1] + tested


def test_the_budget_that_assess_asks_for_is_enough(tmp_path):
    varkit.train(env="varkit/LQG-v0", batch_steps=32, iterations=1, policy_sizes=[4], out=tmp_path)
    assess = partial(varkit.assess, tmp_path, estimators=["gae_lambda=0.5"], threads=1)
    with pytest.raises(varkit.UsageError, match="give about") as refusal:
        assess(budget=1000)
    assess(budget=int(str(refusal.value).split()[-1].replace(",", "")), steps=64, seeds=6)


def test_a_trial_pays_for_the_run_in_from_its_budget(tmp_path):
    """Here a fork's run-in is longer than its training."""
    varkit.train(env="Pendulum-v1", batch_steps=320, iterations=1, out=tmp_path)
    result = varkit.trial(tmp_path, candidates=["gamma=0.9"], budget=70_000, threads=1)
    assert 50_000 < result.attrs["simulator_steps"] <= 70_000


class Whole:
    def weigh(self, batch, rng):
        return varkit.Weights(batch.trajectories.episode_returns[batch.trajectories.episodes]), self


class Myopic:
    def weigh(self, batch, rng):
        return varkit.Weights(batch.rewards), self


def test_an_estimator_that_would_lose_the_rewards_after_a_cut_is_refused(finished_run):
    name, few = f"{__name__}:Whole", {"folds": (), "gae_lambdas": (), "replicates": 30, "episodes": 4}
    with pytest.raises(varkit.UsageError, match="Whole takes episodes to be whole"):
        varkit.compare(finished_run, changes=[name], **few)
    with pytest.raises(varkit.UsageError, match="Whole takes episodes to be whole"):
        varkit.trial(finished_run, candidates=[f"estimator={name}"], steps=208, budget=30_000, threads=1)
    with pytest.raises(varkit.UsageError, match="Whole takes episodes to be whole"):
        varkit.train(env="varkit/LQG-v0", estimator=Whole(), streams=4, iterations=1)
    require_bootstraps(Myopic(), sample(lqg(), 3))


def test_a_simulator_that_cannot_restart_trains_on_whole_episodes(tmp_path):
    varkit.train(env=ActionIsReward, iterations=1, batch_steps=40, out=tmp_path)
    assert varkit.load_agent(tmp_path, env=ActionIsReward).training.streams == 0


def test_the_cells_of_a_study_all_take_the_streams_that_one_needs():
    def streams(**grid):
        return [x.streams for x in read_study({"grid": grid}).runs.values()]

    assert streams(estimator=["td", "linear"]) == [16, 16]
    assert streams(estimator=["td", "rloo"]) == streams(gae_lambda=[0.9, 1]) == [0, 0]
    assert streams(streams=[0, 8]) == [0, 8]
    assert streams(folds=[1, 20]) == [20, 20] and streams(batch_steps=[4000, 8000]) == [16, 32]


@pytest.mark.parametrize(("env", "folds"), [("varkit/LQG-v0", 1), ("varkit/Tabular-v0", 2)])
def test_own_variance_is_that_of_the_batches_that_the_run_would_get(env, folds, tmp_path):
    """The slow twin plays real streams, where `compare` cuts them from whole episodes."""
    options = {"env": env, "folds": folds, "streams": 4, "batch_steps": 120, "iterations": 2}
    varkit.train(**SMALL_RUN | options, capg=False, out=tmp_path)
    agent, rng, gradients = varkit.load_agent(tmp_path), np.random.default_rng(0), []
    simulator, estimator = make_simulator(env), replace(agent.estimator, standardize=False)
    frozen = SimpleNamespace(make_simulator=lambda: simulator, policy=agent.policy, horizon=simulator.horizon)
    for (data, _), _ in batches(frozen, 4, 30, 1505):
        batch = Batch(data, agent.policy, agent.gamma, simulator.horizon)
        weights, estimator = estimator.weigh(batch, rng)
        centred = replace(weights, weights=weights.weights - weights.weights.mean())
        gradients.append(batch.jacobian.pullback(batch.cotangent(centred)) / len(data))
    squares = np.square(gradients[5:] - np.mean(gradients[5:], axis=0)).sum(axis=1)
    result = varkit.compare(agent, folds=(), same_batch=False, gae_lambdas=(), replicates=800, episodes=1)
    estimate, se = result["own_variance"].values[:2]
    assert result.attrs["batches"] == "4 streams of 30 steps, advantages centred"
    assert abs(estimate - squares.mean()) < 3.5 * np.hypot(se, squares.std() / 1500**0.5) < 0.35 * estimate
