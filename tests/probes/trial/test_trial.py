"""Trials of real agents, from Python and from the command line."""

import json
import re
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
import xarray as xr
from sb3_contrib import TRPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

import varkit
from tests.common import SMALL_RUN, Walk
from tests.probes.trial.common import TASK, saved
from varkit.cli import main
from varkit.probes.subject import Subject
from varkit.probes.trial import forks, probe
from varkit.probes.trial.code import how_to_apply
from varkit.problems import tabular

SMALL = {"steps": 512, "seeds": 6, "threads": 1}


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return saved(PPO, tmp_path_factory.mktemp("slow"), learning_rate=1e-6, n_epochs=2)


def recommended(result):
    return json.loads(result.attrs["recommendation"])


def test_forks_that_learn_nothing_have_the_policys_exact_return(slow):
    agent = varkit.load_agent(slow, env=TASK)
    result = varkit.trial(agent, candidates=["learning_rate=0"], steps=512, seeds=100, threads=1)
    logits = agent.policy.outputs(np.eye(agent.policy.network.sizes[0], dtype=np.float32))
    exact = replace(tabular(), policy=varkit.MLPPolicy.from_layers([(logits, 0 * logits[0])])).episode_return
    for found in (
        result["episode_return"].isel(candidate=1),
        result["training_return"].isel(candidate=1, step=4),
    ):
        assert abs(found.sel(stat="estimate") - exact) < 3 * found.sel(stat="se")
    assert result["kl"].sel(candidate="learning_rate=0.0", stat="high") == 0


@pytest.mark.parametrize(
    ("algorithm", "fault"),
    [(A2C, {"learning_rate": 1e-6}), (TRPO, {"target_kl": 1e-6, "n_critic_updates": 1})],
)
def test_the_search_mends_a_fault_and_sb3_takes_the_change(algorithm, fault, tmp_path):
    path = saved(algorithm, tmp_path, **fault)
    result = varkit.trial(path, TASK, budget=80_000, threads=1)
    change, key = recommended(result), next(iter(fault))
    assert change[key] > 100 * fault[key]
    assert 65_000 < result.attrs["simulator_steps"] <= 80_000
    # The gain rests on seeds that no other change saw.
    fresh = result["fork_return"].isel(seed=slice(-int(result["seeds"][0]), None))
    best = fresh[result["confirmed"]].squeeze()
    assert fresh.notnull().all("seed").sum() == fresh.notnull().any("seed").sum() == 2
    gain = result["gain"].sel(candidate=best["candidate"], stat="estimate")
    assert gain == pytest.approx(float((best - fresh[0]).mean()))
    model = algorithm.load(path, gymnasium.make(TASK), **change).learn(64)
    assert {key: getattr(model, key) for key in change} == change


class Exploding(Walk):
    """Its reward overflows under a huge action."""

    action_space = gymnasium.spaces.Box(-1e30, 1e30, (1,))

    def step(self, action):
        reward = -np.inf if abs(action[0]) > 2e6 else -abs(float(action[0]))
        return np.zeros(1, np.float32), reward, False, False, {}


@pytest.mark.parametrize("library", [True, False])
def test_a_fork_whose_actions_overflow_the_task_has_diverged(library, tmp_path):
    if library:
        A2C("MlpPolicy", Exploding(), n_steps=20, policy_kwargs={"net_arch": [4]}).save(
            tmp_path / "model.zip"
        )
    else:
        keys = {"horizon": 10, "iterations": 1, "batch_steps": 20, "baseline": "linear", "policy_sizes": [4]}
        varkit.train(env=Exploding, algo="a2c", streams=0, out=tmp_path, **keys)
    agent, wild = tmp_path / "model.zip" if library else tmp_path, "learning_rate=2,ent_coef=1000"
    options = {"horizon": 10, "steps": 100, "seeds": 6, "threads": 1}
    result = varkit.trial(agent, Exploding, candidates=[wild, "gamma=0.9"], **options)
    assert result["diverged"].values.tolist() == [0, 3, 0]
    assert result["fork_return"][1].isnull().all() and result["confirmed"][2]
    assert set(varkit.plots.figures(result)) == {"trial-curves", "trial-gains"}


def test_capg_is_refused_for_a_librarys_discrete_actions(slow):
    with pytest.raises(varkit.UsageError, match="never clipped"):
        varkit.trial(slow, TASK, candidates=["estimator=capg"], **SMALL)


def test_a_change_that_diverges_is_never_recommended(slow):
    result = varkit.trial(slow, TASK, candidates=["learning_rate=1e12", "learning_rate=0.03"], **SMALL)
    assert result["diverged"].values.tolist() == [0, 3, 0]
    assert recommended(result) == {"learning_rate": 0.03}


@pytest.mark.parametrize("candidates", [["gamma=0.9"], []])
@pytest.mark.parametrize("settings", ["learning_rate=1e+30", "batch_size=1", "n_steps=100000"])
def test_a_setting_for_all_forks_that_cannot_work_is_named(slow, settings, candidates, monkeypatch):
    monkeypatch.delattr(forks.Forks, "run")
    with pytest.raises(varkit.UsageError, match=re.escape(f"`settings='{settings}'`")) as error:
        varkit.trial(slow, TASK, settings=settings, candidates=candidates, **SMALL)
    assert "gamma" not in str(error.value)


def test_a_wild_setting_for_a_runs_forks_is_named(tmp_path):
    varkit.train(**SMALL_RUN | {"iterations": 1, "algo": "ppo", "folds": 1}, out=tmp_path)
    with pytest.raises(varkit.UsageError, match=r"learning_rate=1e\+30'` the agent diverges"):
        varkit.trial(tmp_path, settings="learning_rate=1e30", candidates=["gamma=0.9"], **SMALL)


def test_an_agent_that_diverges_as_it_is_gets_no_change_or_setting_blamed(tmp_path):
    path = saved(PPO, tmp_path, learning_rate=1e30)
    result = varkit.trial(path, TASK, settings="n_epochs=1", candidates=["gamma=0.9"], **SMALL)
    assert result.attrs["advice"].startswith("The unchanged agent diverged in 6 of 6 forks")
    assert result.attrs["verdict"] == "unknown" and "gamma" not in result.attrs["advice"]


def test_a_change_to_what_the_agent_has_already_is_not_tried(slow, finished_run):
    for agent, env, text in [
        (slow, TASK, "learning_rate=1e-6,ent_coef=0"),
        (slow, TASK, "target_kl=none"),
        (slow, TASK, "normalize_advantage=true"),
        (finished_run, None, "folds=4"),
        (finished_run, None, "estimator=linear"),
    ]:
        with pytest.raises(varkit.UsageError, match="changes nothing"):
            varkit.trial(agent, env, candidates=[text], **SMALL)
    result = varkit.trial(slow, TASK, candidates=["n_epochs=2", "n_epochs=1"], **SMALL)
    assert result["candidate"].values.tolist() == ["unchanged", "n_epochs=1"]
    assert "n_epochs=2 changes nothing" in result.attrs["notes"]


def test_the_mean_of_a_schedule_is_a_change(tmp_path):
    path = saved(PPO, tmp_path, learning_rate=LinearSchedule(0.5, 0, 1), n_epochs=1)
    assert varkit.trial(path, TASK, candidates=["learning_rate=0.25"], **SMALL).sizes["candidate"] == 2


def test_a_change_that_makes_no_difference_is_called_so(slow):
    result = varkit.trial(slow, TASK, candidates=["clip_range=0.4"], settings={"n_epochs": 1}, **SMALL)
    assert result.attrs["verdict"] == "keep" and "made no difference" in result.attrs["advice"]
    assert "Your settings here include n_epochs=1, which was not tested" in result.attrs["advice"]


def test_over_training_each_policy_keeps_its_confirmed_gain(slow, tmp_path):
    agents = [replace(varkit.load_agent(slow, env=TASK), train_steps=steps) for steps in (0, 100)]
    result = varkit.trial(agents, candidates=["learning_rate=0.03", "gamma=0.9"], **SMALL)
    [table] = probe.PROBE.tables(result)
    assert [row[1::2] for row in table.rows] == [["learning_rate=0.03", "yes, but it explores less"]] * 2
    assert len(varkit.plot(result, tmp_path)) == 2


def test_the_command_prints_saves_and_draws(slow, tmp_path, capsys):
    out = tmp_path / "trial.nc"
    flags = f"--env {TASK} --steps 512 --seeds 6 --out {out}"
    flags += " --try Learning-Rate=.03 --try n_steps=64,target_kl=none"
    assert main(["trial", str(slow), *flags.split(), "--set", "n_epochs=3"]) == 0
    assert "PPO.load(path, env, n_epochs=3, learning_rate=0.03)" in capsys.readouterr().out
    result = varkit.load(out)
    assert result["candidate"].values.tolist()[1:] == ["learning_rate=0.03", "n_steps=64,target_kl=none"]
    assert {path.stem for path in varkit.plot(result, tmp_path)} == {"trial-curves", "trial-gains"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidates": ["learnig_rate=1"]}, "did you mean 'learning_rate'"),
        ({"candidates": ["gamma=2"]}, "gamma = 2 is not allowed"),
        ({"candidates": ["0.001"]}, "write KEY=VALUE"),
        ({"candidates": ["gamma=0.9,gamma=0.8"]}, "twice"),
        ({"candidates": ["n_envs=2"]}, "same number of streams"),
        ({"candidates": ["batch_size=1"]}, "too few steps in a minibatch"),
        ({"candidates": [{"learning_rate": abs}]}, "must be a number"),
        ({"candidates": ["n_steps=4096"], "steps": 1000}, "less than one batch of 16,384"),
        ({"candidates": {"gamma": [0.9, 0.8]}}, "one candidate for each"),
        ({"budget": 5000}, "too small"),
    ],
)
def test_bad_input_is_refused_before_any_fork(slow, options, message, monkeypatch):
    monkeypatch.delattr(forks.Forks, "run")
    with pytest.raises(varkit.UsageError, match=message):
        varkit.trial(slow, TASK, **options)


def test_a_killed_trial_resumes_to_the_same_numbers(slow, tmp_path, monkeypatch):
    options = {"candidates": ["learning_rate=0.03", "gamma=0.5"], **SMALL}
    whole, work, calls = varkit.trial(slow, TASK, **options), forks._Work.__call__, []

    def counted(self, rows):
        calls.append(rows)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return work(self, rows)

    monkeypatch.setattr(forks._Work, "__call__", counted)
    with pytest.raises(KeyboardInterrupt):
        varkit.trial(slow, TASK, out=tmp_path / "trial.nc", **options)
    xr.testing.assert_identical(varkit.trial(slow, TASK, out=tmp_path / "trial.nc", **options), whole)
    assert len(calls) == 5


def test_the_work_of_another_agent_with_the_same_policy_is_not_resumed(slow):
    agent = varkit.load_agent(slow, env=TASK)
    other = replace(agent, learner=replace(agent.learner, settings={**agent.learner.settings, "n_epochs": 5}))
    subjects = [Subject.open(x, varkit.TrialConfig()) for x in (agent, other)]
    first, second = (repr(x.identity(x.sample(2, np.random.default_rng(0)))) for x in subjects)
    assert first != second


class Paid(Walk):
    """The wage is for an action that no short episode takes."""

    wage = 0.0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.wage * (action[0] < -9), *rest


def test_processes_change_no_number_and_are_not_used_where_they_would(slow, monkeypatch):
    monkeypatch.setattr(probe, "WORTH_PROCESSES", 0)
    monkeypatch.setattr(Paid, "wage", 100.0)
    options = {"candidates": ["learning_rate=0.03"], "steps": 256, "seeds": 6}
    paid = A2C("MlpPolicy", gymnasium.wrappers.TimeLimit(Paid(), 4), n_steps=64)
    with varkit.workers(1) as pool:
        started = []
        monkeypatch.setattr("varkit.studies.cluster.workers", lambda _: _Counting(pool, started))
        for agent, env, calls in (slow, TASK, 2), (paid, Paid, 1):
            started.clear()
            one, two = (varkit.trial(agent, env, horizon=3, threads=n, **options) for n in (1, 2))
            xr.testing.assert_identical(one, two)
            assert len(started) == calls


class _Counting:
    def __init__(self, pool, calls):
        self.pool, self.calls = pool, calls

    def __enter__(self):
        return lambda *task: self.calls.append(1) or self.pool(*task)

    def __exit__(self, *_):
        pass


def test_a_cleanrl_agent_is_asked_for_its_settings(tmp_path):
    agent, size = nn.Module(), gymnasium.spaces.flatdim(gymnasium.make(TASK).observation_space)
    torch.manual_seed(0)
    for name, outputs in {"critic": 1, "actor": gymnasium.make(TASK).action_space.n}.items():
        agent.add_module(name, nn.Sequential(nn.Linear(size, 8), nn.Tanh(), nn.Linear(8, outputs)))
    torch.save(agent.state_dict(), path := tmp_path / "ppo.cleanrl_model")
    with pytest.raises(varkit.UsageError, match=r"num_envs, learning_rate.*defaults of ppo\.py") as error:
        varkit.trial(path, TASK)
    usual = str(error.value).rpartition("settings='")[2].rstrip("'`")
    result = varkit.trial(
        path, TASK, settings=usual, candidates=["learning_rate=0.05,clip_vloss=false"], **SMALL
    )
    assert result.attrs["code"] == "--learning-rate 0.05 --no-clip-vloss"
    assert result.attrs["afresh"] and "not tried" not in result.attrs["advice"]
    result = varkit.trial(
        path, TASK, settings=usual, candidates=["learning_rate=0.05"], afresh=False, **SMALL
    )
    assert result.attrs["advice"].endswith("these flags start a new run, which was not tried.")


def test_a_run_is_forked_with_other_folds_and_estimators(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    varkit.train(**SMALL_RUN | {"iterations": 1, "max_kl": 1e-5}, out=tmp_path)
    result = varkit.trial(tmp_path, steps=600, seeds=6, budget=40_000, threads=1)
    assert {"folds=1", "baseline=td", "action_baseline=td"} < set(result["candidate"].values)
    assert recommended(result)["max_kl"] > 1e-3
    assert "starts a new run, which was not tried" in result.attrs["advice"]
    exec(result.attrs["code"], names := {})
    assert (
        json.loads(names["run"].attrs["config"]).items()
        >= {**recommended(result), "policy_sizes": [8]}.items()
    )
    for text, message in {"policy_sizes=4": "cannot change", "n_epochs=3": "would have no effect"}.items():
        with pytest.raises(varkit.UsageError, match=message):
            varkit.trial(tmp_path, candidates=[text])


def test_a_runs_line_to_paste_names_the_task_that_was_tried(tmp_path):
    varkit.train(
        env="Pendulum-v1", env_kwargs={"g": 2.0}, horizon=5, iterations=1, batch_steps=20, out=tmp_path
    )
    forker = probe.forker_of(varkit.load_agent(tmp_path, env_kwargs={"g": 3.0}), varkit.TrialConfig())
    assert "env_kwargs={'g': 3.0}" in how_to_apply(None, forker, {"folds": 2}, 100).code


@pytest.mark.parametrize("change", [{"folds": 2}, {"max_kl": 0.15}, {"batch_steps": 900}, {"capg": False}])
@pytest.mark.parametrize(
    "keys", [{}, {"max_kl": 0.2, "final_kl": 0.02}, {"max_kl": 0.15}, {"estimator": "mlp"}]
)
def test_the_line_to_paste_is_the_run_with_the_change_and_forks_hold_its_limit(
    keys, change, tmp_path, monkeypatch
):
    varkit.train(env="Pendulum-v1", horizon=5, iterations=2, batch_steps=20, **keys, out=tmp_path)
    agent = varkit.load_agent(tmp_path)
    forker, run = probe.forker_of(agent, varkit.TrialConfig()), agent.training
    assert forker.current(0)["max_kl"] == (run.final_kl or run.max_kl)
    monkeypatch.setattr(varkit, "train", lambda out, **given: varkit.TrainConfig(**given))
    constant = {"final_kl": None} if "max_kl" in change else {}
    exec(how_to_apply(None, forker, change, 100).code, names := {})
    assert names["run"] == replace(run, estimator=None, **change, **constant)


@pytest.mark.parametrize(("streams", "updates"), [(0, [5, 2, 1]), (50, [5, 2, 5])])
def test_a_runs_forks_learn_only_from_their_own_steps(streams, updates, tmp_path):
    """With whole episodes, 50 folds need a larger batch."""
    varkit.train(**SMALL_RUN | {"iterations": 1}, streams=streams, out=tmp_path)
    agent = varkit.load_agent(tmp_path)
    forker, simulator = (
        probe.forker_of(agent, varkit.TrialConfig()),
        varkit.simulators.make_simulator(agent.spec),
    )
    changes = [{}, {"batch_steps": 400}, {"folds": 50}]
    trained = forker.train(simulator, [(change, 0) for change in changes], 1000)
    assert [len(fork.log.updates) for fork in trained] == updates
