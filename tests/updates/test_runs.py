from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import A2C

import varkit
from tests.common import (
    SMALL_RUN,
    UNIT_GAUSSIAN,
    ActionIsReward,
    Walk,
    assert_same_numbers,
    last_state,
    sample,
)
from varkit.agents.checkpoint import list_checkpoints, read_checkpoint
from varkit.config.editions import TODAY
from varkit.config.estimator_names import NAMED
from varkit.core import memory
from varkit.core.errors import Diverged
from varkit.episodes.rollout import Order, collect, collect_together
from varkit.estimators import Weights
from varkit.networks import Normalizer
from varkit.probes.trial.probe import forker_of
from varkit.problems import lqg
from varkit.runs.unused import without_unused
from varkit.simulators import make_simulator
from varkit.updates import trust_region
from varkit.updates.normalizing import Running, renormalized
from varkit.updates.settings import run_settings
from varkit.updates.stack import Samples, Stack
from varkit.updates.trust_region import OUTCOMES, Surrogate, mean_cosine


@pytest.mark.parametrize("folds", [1, 4])
def test_cartpole_is_solved(folds):
    run = varkit.train(env="CartPole-v1", folds=folds, iterations=16, batch_steps=4000)
    assert run["episode_return"].max() >= 475


@pytest.mark.parametrize(
    "options",
    [
        *({"estimator": name} for name in NAMED),
        {"same_batch": True},
        {"estimator": "q-prop,ipg=true,standardize=false,scale=0.5"},
        {"algo": "tnpg"},
        {"folds": 1},
        {"average": "parameter"},
        {"average": "parameter-scaled"},
        {"preset": "paper"},
        {"streams": 0},
    ],
    ids=str,
)
def test_every_estimator_and_algorithm_learns(options):
    shared = {"env": "varkit/LQG-v0", "iterations": 12, "batch_steps": 1000, "policy_sizes": (8,)}
    config = varkit.TrainConfig(**shared, baseline_updates=10, **{"folds": 4} | options)
    run = varkit.train(without_unused(config, TODAY))
    first, last = run.isel(iteration=0), run.isel(iteration=-1)
    assert last["episode_return"] - first["episode_return"] > 4 * np.hypot(
        first["episode_return_se"], last["episode_return_se"]
    )
    if options.get("average") != "parameter-scaled":
        assert run["kl"].max() <= config.max_kl


def test_a_batch_of_equal_episodes_leaves_the_policy_alone():
    run = varkit.train(env="MountainCar-v0", horizon=20, iterations=2, batch_steps=200)
    assert [OUTCOMES[int(x)] for x in run["line_search"].values] == ["zero-gradient"] * 2
    assert not run["kl"].any()


def test_the_recorded_kl_is_that_between_the_checkpoints(tmp_path):
    """On an environment with one state, that is a single closed form."""
    run = varkit.train(env=ActionIsReward, iterations=2, batch_steps=40, checkpoint_every=1, out=tmp_path)
    outputs = [
        read_checkpoint(path).policy.outputs(np.zeros((1, 1)))[0] for path in list_checkpoints(tmp_path)
    ]
    (m0, s0), (m1, s1) = outputs[1:]
    assert run["kl"][1] == pytest.approx(
        s1 - s0 + (np.exp(2 * s0) + (m0 - m1) ** 2) / (2 * np.exp(2 * s1)) - 0.5, rel=1e-3
    )


@pytest.mark.parametrize(("average", "factor"), [("parameter", 1), ("parameter-scaled", 4)])
def test_the_fold_cosine_predicts_the_kl_of_parameter_averaging(average, factor):
    options = {"max_kl": 1e-4, "cg_damping": 1e-6, "policy_sizes": (), "iterations": 20, "batch_steps": 800}
    run = varkit.train(env="varkit/LQG-v0", folds=4, average=average, **options)
    assert ((run["fold_kl"] > 0.6e-4 * factor) & (run["fold_kl"] <= 1e-4 * factor)).all()
    # A step is sized on its own fold's states, and the realised KL is that on all states.
    ratio = run["kl"] / (run["fold_kl"] * (1 / 4 + 3 / 4 * run["fold_cosine"]))
    assert ratio.median() == pytest.approx(1, abs=0.15)


def test_tnpg_discards_a_step_that_trpo_cuts_back(tmp_path):
    options = SMALL_RUN | {"max_kl": 30.0, "cg_damping": 1e-5, "iterations": 1, "initial_std": 1.0}
    trpo, tnpg = (varkit.train(**options, algo=algo, out=tmp_path / algo) for algo in ("trpo", "tnpg"))
    assert trpo["line_search_trials"].item() > 1
    assert [OUTCOMES[run["line_search"].item()] for run in (trpo, tnpg)] == ["accepted", "kl-exceeded"]
    before, after = (read_checkpoint(path).policy for path in list_checkpoints(tmp_path / "tnpg"))
    assert before.parameters.tobytes() == after.parameters.tobytes()


def test_tnpg_can_take_every_step_and_does_so_under_the_papers_preset():
    options = SMALL_RUN | {"max_kl": 30.0, "cg_damping": 1e-5, "iterations": 1, "algo": "tnpg"}
    assert varkit.train(**options)["kl"].item() == 0
    run = varkit.train(**options, take_every_step=True)
    assert run["line_search"].item() == 0 and run["kl"].item() > 30
    assert run_settings(varkit.TrainConfig(algo="tnpg", preset="paper")).trust_region.tries == 0


def test_the_kl_limit_falls_by_default_and_a_given_one_stays(monkeypatch):
    limits, search = [], trust_region.line_search
    monkeypatch.setattr(trust_region, "line_search", lambda *x: limits.append(x[3]) or search(*x))
    for keys in {}, {"max_kl": 0.01}, {"max_kl": 0.01, "final_kl": 0.06}:
        varkit.train(**SMALL_RUN, **keys)
    assert limits == pytest.approx(np.linspace([0.2, 0.01, 0.01], [0.003, 0.01, 0.06], 6).T.ravel())
    usual = varkit.TrainConfig()
    assert (replace(usual, seed=1).final_kl, replace(usual, max_kl=0.01).final_kl) == (0.003, None)


def test_a_fisher_matrix_from_some_steps_gives_nearly_the_same_step():
    batch = sample(lqg(), 1000)
    weights = batch.returns - lqg().value(batch.steps.observations, batch.steps.times)
    samples = Samples(batch.steps.observations[None], batch.steps.actions[None], weights[None])

    def step(fisher_steps):
        config = varkit.TrainConfig(max_kl=0.01, cg_steps=10, cg_damping=0, fisher_steps=fisher_steps)
        stack = Stack.of(1, batch.policy, None, {})
        trust_region.update(stack, samples, [run_settings(config)], [np.random.default_rng(0)])
        return stack.actors[0] - batch.policy.parameters

    whole, some = step(None), step(4000)
    assert 0.995 < mean_cosine(np.array([whole, some]), batch.jacobian.fisher_product) < 1 - 1e-7


def test_the_default_batch_grows_to_hold_the_folds():
    run = varkit.train(env="varkit/LQG-v0", baseline="linear", folds=250, iterations=1)
    assert run["episodes"].item() == 250


@pytest.mark.parametrize(
    ("keys", "flag"),
    [({"batch_steps": 10**7}, "batch_steps"), ({"policy_sizes": (4096,) * 3}, "policy_sizes")],
)
def test_a_run_that_cannot_fit_in_memory_is_refused_before_it_begins(keys, flag, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2e9)
    with pytest.raises(varkit.UsageError, match=f"would fit. Lower `{flag}=`"):
        varkit.train(**SMALL_RUN | keys, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_surrogates_gradient_is_the_estimators():
    batch, rng = sample(lqg(), 5), np.random.default_rng(0)
    weights, policy = Weights(batch.returns, rng.normal(size=batch.scores.shape)), batch.policy
    samples = Samples(batch.steps.observations, batch.steps.actions, weights.weights, weights.correction)
    evaluate, step = Surrogate(policy, samples), 1e-3 * rng.normal(size=len(policy.parameters))
    assert evaluate.gradient() / 5 == pytest.approx(batch.gradient(weights))
    up, down = (evaluate((policy.parameters + sign * step).astype(np.float32))[0] for sign in (1, -1))
    assert (up - down) / 2 == pytest.approx(batch.gradient(weights) @ step / 20, rel=1e-2)


def test_a_new_normaliser_leaves_the_policy_as_it_was():
    policy = replace(lqg().policy, normalizer=Normalizer(np.array([1.0, -2.0]), np.array([2.0, 0.5])))
    x = np.random.default_rng(0).normal(size=(9, 2))
    changed = renormalized(policy, Normalizer(np.array([0.3, 4.0]), np.array([1.0, 3.0])))
    assert changed.outputs(x) == pytest.approx(policy.outputs(x), abs=1e-5)


def test_running_moments_are_those_of_all_the_rows():
    x = np.random.default_rng(0).normal(100, 0.1, (30, 2))
    running = Running.of(x[:1]).added(x[1:12]).added(x[12:])
    np.testing.assert_allclose([running.mean, running.var], [x.mean(0), x.var(0)])


def test_the_seed_fixes_the_numbers_whatever_the_threads():
    train = partial(varkit.train, preset="paper", iterations=2, batch_steps=4500)
    assert_same_numbers(first := train(threads=1), train(threads=2))
    assert not first["kl"].equals(train(seed=1)["kl"])


def test_probes_leave_the_training_bit_identical(finished_run, tmp_path):
    probes = {"probes": ["decompose", "compare"], "probe_budget": 8000, "probe_replicates": 30}
    probed, plain = (
        varkit.train(**SMALL_RUN, probe_every=4, **probes, out=tmp_path),
        varkit.load(finished_run),
    )
    assert probed["probe_iteration"].values.tolist() == [0, 4, 6]
    assert probed["variance"].dims == ("probe_iteration", "signal", "baseline", "term", "stat")
    assert probed["compare_variance"].sel(estimator="K=4").notnull().all()
    assert_same_numbers(probed[list(plain.data_vars)], plain)
    assert last_state(tmp_path) == last_state(finished_run)
    assert varkit.load(tmp_path).identical(probed)


def test_a_nan_stops_the_run_and_keeps_the_last_checkpoint(tmp_path):
    checked = make_simulator(partial(Walk, [0]), horizon=10).steps
    env = partial(Walk, [0], poisoned=checked + 80 + 3 * 40 + 10)
    with pytest.raises(
        varkit.RunError, match="iteration 4: the reward from Walk is NaN or infinite at step 2"
    ):
        varkit.train(env=env, horizon=10, batch_steps=40, streams=0, checkpoint_every=1, out=tmp_path)
    assert read_checkpoint(list_checkpoints(tmp_path)[-1]).iteration == 3
    assert varkit.load(tmp_path).sizes["iteration"] == 3


def test_a_nan_from_the_policy_is_named():
    policy = replace(lqg().policy, parameters=np.full(8, np.nan, np.float32))
    with pytest.raises(varkit.RunError, match="the policy's output is NaN or infinite at step 0"):
        varkit.compare(policy, "varkit/LQG-v0")


def forks_of(folder, changes, env=None, steps=600):
    agent = varkit.load_agent(folder, env=env)
    forker = forker_of(agent, varkit.TrialConfig())
    forks = [(forker.checked(change), seed) for seed, change in changes.items()]
    return forker.train(make_simulator(agent.spec), forks, steps)


@pytest.mark.parametrize("streams", [0, 4])
def test_a_runs_fork_does_not_depend_on_those_beside_it(streams, tmp_path):
    varkit.train(**SMALL_RUN, streams=streams, out=tmp_path)
    wild = {"algo": "ppo", "learning_rate": 1e30}
    collapsing = {"algo": "a2c", "learning_rate": 2.5}
    changes = dict(
        enumerate([{}, {"batch_steps": 300}, wild, collapsing, {"estimator": "rloo"}, {"algo": "ppo"}])
    )
    together = forks_of(tmp_path, changes)
    assert [fork.diverged for fork in together] == [False, False, True, True, False, False]
    for (seed, change), fork in zip(changes.items(), together, strict=True):
        [alone] = forks_of(tmp_path, {seed: change})
        np.testing.assert_array_equal(alone.policy.parameters, fork.policy.parameters)


def test_orders_that_do_not_fit_side_by_side_get_the_same_episodes():
    simulator, policy = lqg().make_simulator(), lqg().policy
    simulator.capacity = 6
    orders = [Order(policy, count, np.random.default_rng(count)) for count in (2, 3, 8, 5)]
    for order, data in zip(orders, collect_together(simulator, orders), strict=True):
        alone = collect(simulator, policy, order.episodes, np.random.default_rng(order.episodes))
        np.testing.assert_array_equal(data.rewards, alone.rewards)


@pytest.mark.parametrize("library", [False, True])
def test_a_rare_nan_reward_in_a_trial_is_the_tasks_fault(library, tmp_path):
    if library:
        A2C("MlpPolicy", TimeLimit(Walk(), 10), n_steps=40).save(tmp_path / "model.zip")
    else:
        varkit.train(
            env=Walk, horizon=10, iterations=1, batch_steps=40, baseline="linear", streams=4, out=tmp_path
        )
    agent, rare = tmp_path / "model.zip" if library else tmp_path, partial(Rarely, [0])
    options = {"horizon": 10, "steps": 400, "seeds": 6, "budget": 7000, "threads": 1}
    with pytest.raises(varkit.RunError, match="the reward from Rarely is NaN or infinite at step"):
        varkit.trial(agent, rare, candidates=["gamma=0.9"], **options)


class Rarely(Walk):
    """Only one reward is NaN. It comes late enough for a changed fork to meet it."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.nan if self.counter[0] == 5500 else reward, *rest


def test_an_overflow_under_huge_actions_is_the_policys_fault():
    policy = replace(UNIT_GAUSSIAN, parameters=np.float32([0, 0, 20]))
    with np.errstate(all="ignore"), pytest.raises(Diverged, match="actions have grown"):
        collect(Overflowing(), policy, 2, np.random.default_rng(0))


class Overflowing(ActionIsReward):
    def step(self, slots, actions):
        return super().step(slots, np.exp(np.abs(actions)))
