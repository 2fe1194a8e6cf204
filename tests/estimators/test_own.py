"""The user's estimator gets the agent's critic: in comparisons, in forks, in training and in the check."""

import pickle
import sys
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO

import varkit
from tests.common import assert_same_numbers, sample
from tests.updates.test_streams import HORIZON, N_STEPS, STREAMS, Drift, forked, saved_agent
from varkit.api.results import tables_of
from varkit.probes.trial.probe import forker_of
from varkit.problems import lqg
from varkit.simulators import make_simulator

MINE = """
import numpy as np
import varkit

BATCHES = []

class GAE:
    gae_lambda = 0.9

    def weigh(self, batch, rng):
        BATCHES.append(batch)
        errors = batch.rewards + batch.gamma * batch.next_values - batch.values
        advantages, later = np.zeros(len(errors)), 0.0
        for t in reversed(range(len(errors))):
            if batch.last[t]:
                later = 0.0
            advantages[t] = later = errors[t] + batch.gamma * self.gae_lambda * later
        return varkit.Weights(advantages, values=batch.values), self

class MonteCarlo(GAE):
    gae_lambda = 1.0

class Counting:
    lagged, seen = True, 0

    def weigh(self, batch, rng):
        following = Counting()
        following.seen = self.seen + 1
        return varkit.Weights(batch.returns * self.seen), following

class Standardised(GAE):
    def weigh(self, batch, rng):
        advantages = super().weigh(batch, rng)[0].weights
        return varkit.Weights((advantages - advantages.mean()) / (advantages.std() + 1e-8)), self

class OwnCritic:
    def weigh(self, batch, rng):
        return varkit.Weights(batch.trajectories.observations[:, 0]), self

class InPlace:
    def weigh(self, batch, rng):
        returns = batch.rewards
        for t in reversed(np.flatnonzero(~batch.last)):
            returns[t] += batch.gamma * returns[t + 1]
        return varkit.Weights(returns), self

def scaled():
    return varkit.PolicyGradient(standardize=True, folds=1)

class Alone:
    def weigh(self, batch, rng):
        return varkit.Weights(batch.returns)

class Column:
    def weigh(self, batch, rng):
        return varkit.Weights(batch.returns, values=batch.values[:, None]), self

class Short:
    def weigh(self, batch, rng):
        return varkit.Weights(batch.returns[1:]), self
"""
OPTIONS = {
    PPO: {"batch_size": 24, "n_epochs": 2, "learning_rate": 0.003},
    A2C: {},
    TRPO: {"batch_size": 36, "n_critic_updates": 1, "cg_max_steps": 4},
}
RUN = {"env": "Pendulum-v1", "horizon": 20, "iterations": 3, "batch_steps": 120, "policy_sizes": (4,)}
RUN |= {"baseline_sizes": (4,), "baseline_updates": 4, "threads": 1}
FEW = {"replicates": 30, "episodes": 4, "folds": (), "same_batch": False, "gae_lambdas": (), "threads": 1}


@pytest.fixture(autouse=True)
def mine(working_folder):
    (working_folder / "mine.py").write_text(MINE)
    return working_folder


def library_agent(folder, algorithm, env="Pendulum-v1"):
    """Its normaliser scales and clips its rewards, and it bootstraps at the time limit."""
    agent = saved_agent(folder, algorithm, env, True, OPTIONS[algorithm] | {"gae_lambda": 0.9})
    return replace(agent, horizon=HORIZON)


def ratio(table, row, versus):
    return float(table["variance_ratio"].sel(estimator=row, versus=versus, stat="estimate"))


def assert_same_move(start, first, second):
    moves = [fork.policy.parameters - start.parameters for fork in (first, second)]
    assert np.linalg.norm(moves[0] - moves[1]) < 1e-4 * np.linalg.norm(moves[0])


def run_forks(agent, changes, steps=500, **options):
    forker = forker_of(agent, varkit.TrialConfig(**options))
    with closing(make_simulator(agent.spec)) as simulator:
        return forker.train(simulator, [(forker.checked(change), 3) for change in changes], steps)


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
@pytest.mark.parametrize("algorithm", OPTIONS)
def test_forks_with_plain_gae_are_the_unchanged_ones(algorithm, env, mine):
    agent = library_agent(mine, algorithm, env)
    changes = [{}, {"estimator": "mine:GAE"}, {"estimator": "mine:MonteCarlo"}]
    unchanged, same, other = forked(agent, changes, 4 * STREAMS * N_STEPS)
    assert_same_move(agent.policy, unchanged, same)
    with pytest.raises(AssertionError):
        assert_same_move(agent.policy, unchanged, other)


@pytest.mark.parametrize("algorithm", OPTIONS)
def test_plain_gae_has_the_variance_of_the_standard_estimator(algorithm, mine):
    agent = library_agent(mine, algorithm)
    parts = ["", ",capg", ",standardize=true", ",frozen"]
    table = varkit.compare(agent, estimators=[x + y for x in ("standard", "mine:GAE") for y in parts], **FEW)
    for part in parts:
        assert ratio(table, "mine:GAE" + part, "standard" + part) == pytest.approx(1, abs=1e-5)
    assert ratio(table, "mine:GAE,standardize=true", "standard") != pytest.approx(1, abs=0.1)


def test_a_standardised_estimator_has_no_units_whatever_its_name(mine):
    names = ["standard,standardize=true", "mine:Standardised", "mine:scaled", "mine:OwnCritic", "mine:GAE"]
    table = varkit.compare(library_agent(mine, PPO), estimators=names, **FEW)
    assert ratio(table, "mine:Standardised", names[0]) == pytest.approx(1, abs=1e-5)
    varkit.save(table, "table.nc")
    table = varkit.load("table.nc")
    marked = [row[0].endswith("(no units)") for row in tables_of(table)[0].rows]
    assert marked == [False, True, True, True, False, False]
    ratios = varkit.plots.figures(table)["estimators"].axes[1]
    assert [x.get_text() for x in ratios.get_xticklabels()] == names[-2:]


def test_a_study_keeps_a_standardised_estimator_apart(mine, monkeypatch):
    pool = partial(map)
    pool.outcomes = lambda function, items: enumerate(map(function, items))
    monkeypatch.setattr("varkit.studies.cluster.workers", lambda *_, **__: nullcontext(pool))
    keys = {"env": "varkit/LQG-v0", "horizon": 5, "iterations": 1, "batch_steps": 40, "baseline": "linear"}
    keys["grid"] = {"estimator": ["mine:GAE", "mine:Standardised", "mine:scaled"]}
    keys["compare"] = {key: x for key, x in FEW.items() if key != "threads"}
    keys["compare"]["estimators"] = keys["grid"]["estimator"]
    summary = varkit.summarize(varkit.sweep(keys, mine / "study"))
    assert summary["own_units"].values.tolist() == ["reward", "1", "reward"]
    ratios = summary["compare_variance_ratio"].sel(versus="none", stat="estimate", estimator="mine:GAE")
    assert ratios.notnull().values.ravel().tolist() == [True, True, True, False, False]
    assert "mine:Standardised (no units)" in str([table.rows for table in tables_of(summary)])


def test_a_runs_own_variance_is_undivided_where_its_estimator_standardises():
    batch, inner = sample(lqg(), 4), varkit.PolicyGradient(standardize=True, folds=1)
    weights, _ = (
        varkit.PolicyGradient(folds=1, own=inner).undivided(1.0).weigh(batch, np.random.default_rng(0))
    )
    np.testing.assert_allclose(weights.weights, batch.returns - batch.returns.mean())


def test_an_estimator_that_sums_rewards_in_place_changes_no_other_row():
    table = varkit.compare(lqg().policy, lqg().name, estimators=["mine:InPlace", "scale=1,none"], **FEW)
    for row in "mine:InPlace", "scale=1,none":
        assert ratio(table, row, "none") == pytest.approx(1)


def test_a_comparison_shows_rewards_and_values_as_sb3_does(mine):
    agent = library_agent(mine, PPO)
    model = PPO.load(mine / "model.zip")
    with (mine / "vecnormalize.pkl").open("rb") as file:
        wrapper = pickle.load(file)
    varkit.compare(agent, estimators=["mine:GAE"], **FEW)
    batch = sys.modules["mine"].BATCHES[-1]
    data = batch.trajectories

    def values(observations):
        inputs, _ = model.policy.obs_to_tensor(wrapper.normalize_obs(observations))
        return model.policy.predict_values(inputs).detach().numpy()[:, 0]

    np.testing.assert_allclose(batch.values, values(data.observations), atol=1e-5)
    np.testing.assert_allclose(batch.next_values[batch.last], values(data.last_observations), atol=1e-5)
    cos, sin, speed = data.observations.T
    rewards = -(np.arctan2(sin, cos) ** 2 + 0.1 * speed**2 + 0.001 * np.clip(data.actions[:, 0], -2, 2) ** 2)
    np.testing.assert_allclose(batch.rewards, wrapper.normalize_reward(rewards), atol=1e-5)


def test_a_forks_batch_is_its_streams_cut_into_segments(mine):
    agent = library_agent(mine, A2C, partial(Drift, Discrete(4)))
    forked(agent, [{"estimator": "mine:GAE"}], 2 * STREAMS * N_STEPS)
    first, batch = sys.modules["mine"].BATCHES
    data, cut = batch.trajectories, slice(N_STEPS - 1, None, N_STEPS)
    assert batch.folds(STREAMS) == [slice(k * N_STEPS, (k + 1) * N_STEPS) for k in range(STREAMS)]
    assert batch.last[cut].all() and data.terminated.any() and not data.terminated.all()
    assert np.array_equal(batch.next_values[batch.last] == 0, data.terminated)
    # A stream goes on where the last batch left it, and a new episode starts at time 0.
    earlier = first.trajectories.times[cut]
    ended = (first.next_values[cut] == 0) | (earlier == HORIZON - 1)
    assert np.array_equal(data.times[::N_STEPS], np.where(ended, 0, earlier + 1))
    assert data.times.max() < HORIZON
    weights, _ = sys.modules["mine"].MonteCarlo().weigh(batch, None)
    np.testing.assert_allclose(batch.returns, weights.weights + batch.values)


def test_a_folds_baseline_has_seen_nothing_of_its_streams(mine):
    forked(library_agent(mine, A2C), [{"estimator": "mine:GAE"}], 2 * STREAMS * N_STEPS)
    batch, rng = sys.modules["mine"].BATCHES[-1], np.random.default_rng(0)
    rewards = batch.rewards.copy()
    rewards[:N_STEPS] += rng.normal(size=N_STEPS)
    changed = replace(batch, trajectories=replace(batch.trajectories, rewards=rewards))
    for name in "linear,folds=3", "time,folds=3":
        estimator = varkit.estimators.named_estimator(name)
        before, after = (estimator.weigh(x, rng)[0].values for x in (batch, changed))
        assert np.array_equal(before[:N_STEPS], after[:N_STEPS])
        assert not np.allclose(before[N_STEPS:], after[N_STEPS:])


@pytest.mark.parametrize(
    ("algorithm", "names"),
    [
        (PPO, ["capg", "folds=3", "pooled,folds=3,capg", "time,folds=1", "none", "mine:GAE,capg"]),
        (A2C, ["capg", "td-action,folds=3,baseline_updates=2"]),
        (TRPO, ["capg", "trajectory,folds=1,baseline_updates=2"]),
    ],
)
def test_each_name_changes_a_fork_whatever_is_beside_it(algorithm, names, mine):
    agent, steps = library_agent(mine, algorithm), 2 * STREAMS * N_STEPS
    agent.policy.log_std[:] = 1  # So that some actions are clipped.
    changes = [{"estimator": name} for name in names]
    unchanged, *together = forked(agent, [{}, *changes], steps)
    for change, fork in zip(changes, together, strict=True):
        assert not fork.diverged
        assert not np.allclose(fork.policy.parameters, unchanged.policy.parameters, atol=1e-6)
        assert np.array_equal(fork.policy.parameters, forked(agent, [change], steps)[0].policy.parameters)


def test_a_change_is_put_in_the_librarys_terms(mine):
    forker = forker_of(library_agent(mine, PPO), varkit.TrialConfig())
    change = {"estimator": "capg,gae_lambda=0.5", "folds": 3, "standardize": False}
    expected = {"estimator": "capg,folds=3", "gae_lambda": 0.5, "normalize_advantage": False}
    assert forker.checked(change) == expected
    assert forker.checked({"capg": True}) == {"estimator": "capg"}
    assert forker.checked({"capg": False}) == {}


def test_a_change_keeps_what_all_forks_were_given(mine):
    forker = forker_of(library_agent(mine, PPO), varkit.TrialConfig(settings="capg=true,folds=3"))
    assert forker.checked({"estimator": "mine:GAE"}) == {"estimator": "mine:GAE,capg"}
    assert forker.checked({"folds": 2}) == {"estimator": "capg,folds=2"}
    assert forker.checked({"capg": False}) == {"estimator": "folds=3,capg=false"}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("folds=4", "needs 4 streams"),
        ("rloo", "this agent has streams"),
        ("td-action,folds=2", "cannot bound"),
        ("scale=2", "scales the advantages itself"),
        ("mine:Alone", "must return the weights and the estimator"),
        ("mine:Short", "weights of shape"),
        ("mine:Column", "values of shape"),
    ],
)
def test_a_trial_names_what_is_wrong_with_an_estimator(name, message, mine):
    with pytest.raises(varkit.UsageError, match=message):
        varkit.trial(library_agent(mine, PPO), candidates=[f"estimator={name}"], steps=144, threads=1)


@pytest.mark.parametrize(
    "keys", [{}, {"algo": "ppo", "folds": 2}, {"algo": "a2c", "standardize": False, "streams": 0}]
)
def test_a_run_trains_forks_and_measures_plain_gae_as_its_own(keys, mine):
    keys = {"streams": 4} | keys
    built_in = varkit.train(**RUN, **keys, gae_lambda=0.9, out="built-in")
    own = varkit.train(**RUN, **keys, estimator="mine:GAE,capg", out="own")
    for name in "kl", "episode_return", "explained_variance":
        np.testing.assert_allclose(own[name], built_in[name], rtol=1e-4)

    agent = varkit.load_agent("built-in")
    unchanged, same = run_forks(agent, [{}, {"estimator": "mine:GAE"}])
    assert_same_move(agent.policy, unchanged, same)
    [named_again] = run_forks(varkit.load_agent("own"), [{}], settings="estimator=mine:GAE")
    assert_same_move(agent.policy, unchanged, named_again)

    tables = [varkit.compare(x, estimators=["standard", "mine:GAE"], **FEW) for x in ("built-in", "own")]
    assert ratio(tables[0], "mine:GAE", "standard") == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(tables[1]["own_variance"], tables[0]["own_variance"], rtol=1e-3)


def test_a_run_standardises_the_users_weights(mine):
    class Stretched:
        def weigh(self, batch, rng):
            return varkit.Weights(3 * batch.returns + 50), self

    options = {key: x for key, x in RUN.items() if not key.startswith("baseline")} | {"algo": "a2c"}
    plain = varkit.train(**options, baseline="none", capg=False)
    np.testing.assert_allclose(varkit.train(**options, estimator=Stretched())["kl"], plain["kl"], rtol=1e-4)
    raw = varkit.train(**options, estimator=Stretched(), standardize=False)
    assert not np.allclose(raw["kl"], plain["kl"], rtol=1e-2)
    assert_same_numbers(varkit.train(**options, estimator=Stretched(), fit_critic=False), raw)


def test_a_run_gets_its_estimator_back_only_by_name_and_unedited(mine):
    varkit.train(**RUN, estimator="mine:Counting", out="run")
    unnamed = varkit.compare("run", estimators=["mine:GAE"], **FEW)
    assert "own_variance" not in unnamed and "For its own_variance" in unnamed.attrs["notes"]
    forker = forker_of(varkit.load_agent("run"), varkit.TrialConfig(settings="estimator=mine:Counting"))
    assert forker.start.estimator.own.seen == 3 and not forker.given
    [built_in] = run_forks(
        varkit.load_agent("run"), [{"estimator": "td"}], settings="estimator=mine:Counting"
    )
    assert np.isfinite(built_in.log.medians[2])  # Counting gives no values, so it has no critic's error.

    (mine / "mine.py").write_text(MINE.replace("self.seen + 1", "self.seen + 22"))
    del sys.modules["mine"]
    with pytest.raises(varkit.UsageError, match="are not those of"):
        varkit.trial("run", settings="estimator=mine:Counting")
    assert "own_variance" not in varkit.compare("run", estimators=["mine:Counting"], **FEW)


def test_a_frozen_estimator_learns_once_and_an_agent_without_a_critic_lends_a_fitted_one(mine):
    names = ["mine:Counting,frozen", "mine:GAE"]
    table = varkit.compare(lqg().policy, lqg().name, estimators=names, **FEW)
    assert ratio(table, "mine:Counting,frozen", "none") == pytest.approx(1)
    assert ratio(table, "mine:GAE", "none") < 0.5


def test_the_check_gives_an_imperfect_critic():
    assert varkit.check_estimator("mine:MonteCarlo", lqg(), replicates=300).verdict == "unbiased"

    class OneStep(sys.modules["mine"].GAE):
        gae_lambda = 0.0

    assert varkit.check_estimator(OneStep(), lqg(), replicates=300).verdict == "biased"
    with pytest.raises(varkit.UsageError, match="no critic"):
        OneStep().weigh(sample(lqg(), 2), None)
