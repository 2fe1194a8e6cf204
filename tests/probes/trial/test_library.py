"""Forks that the library trains, against the library's own `load` and `learn`."""

import pickle
import random
import re
import threading
from contextlib import closing, suppress
from functools import cache, partial
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
import torch
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv

import varkit
from tests.agents.models import KINDS, LENGTH, Days, Task
from varkit.agents.library import Library
from varkit.config.probes import TrialConfig
from varkit.probes.subject import Subject
from varkit.probes.trial.code import how_to_apply
from varkit.probes.trial.probe import forker_of, started
from varkit.simulators.general.generators import seeded_globals

CHANGE = {"learning_rate": 0.01, "n_steps": 4, "gae_lambda": 0.5}
STEPS, SEED = 32, 5
QUICK = {"candidates": [{"learning_rate": 0.1}], "steps": 64, "seeds": 6, "budget": 1600, "threads": 1}


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach().numpy()


def assert_fork_is_the_pasted_code(model, task, change, folder, afresh=False):
    model.save(folder / "model.zip")
    with closing(Subject.open(varkit.load_agent(model, env=task), TrialConfig())) as subject:
        runner = SimpleNamespace(subject=subject, pilot=subject.sample(10, np.random.default_rng(0)))
        forker = started(forker_of(subject.agent, TrialConfig()), runner, TrialConfig(afresh=afresh))
        change = forker.checked(change)
        [fork] = forker.train(subject.simulator, [(change, SEED)], STEPS)
        scope = {"path": folder / "model.zip", "env": DummyVecEnv([task] * 2)}
        exec(code := how_to_apply(subject, forker, change, STEPS).code, scope)
    theirs = scope["model"]
    theirs.env.seed(SEED)
    with seeded_globals(SEED):
        if afresh:  # The code's new networks, from the fork's seed.
            exec(re.search(r"model.policy = .*?\n\)", code, re.DOTALL)[0], scope)
        theirs.learn(STEPS)
    ours = fork.policy.library.load()
    assert type(ours) is type(theirs) is type(model) and np.abs(weights(ours) - weights(model)).max() > 1e-3
    # The code gives a normaliser's statistics to seven digits.
    np.testing.assert_allclose(
        weights(ours), weights(theirs), atol=1e-5 * bool(theirs.get_vec_normalize_env()), rtol=0
    )
    assert len(fork.log.updates) == STEPS // 2 // theirs.n_steps and len(fork.log.episodes) >= 6
    assert fork.log.medians[0] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_fork_trains_as_the_library_does_under_the_pasted_code(kind, tmp_path):
    assert_fork_is_the_pasted_code(*KINDS[kind](), CHANGE, tmp_path)


@pytest.mark.parametrize(
    ("kind", "change", "afresh"),
    [
        ("recurrent", {"norm_reward": True}, False),
        ("days", {"norm_obs": True, "norm_reward": True}, True),
        ("gSDE", {}, True),
    ],
)
def test_new_normalisers_and_networks(kind, change, afresh, tmp_path):
    assert_fork_is_the_pasted_code(*KINDS[kind](), change, tmp_path, afresh)


def test_the_logged_kl_is_that_after_the_update():
    model, task = KINDS["optimiser"](options={"n_steps": 256, "batch_size": 512, "learning_rate": 1.0})
    with closing(Subject.open(varkit.load_agent(model, env=task), TrialConfig())) as subject:
        [fork] = forker_of(subject.agent, TrialConfig()).train(subject.simulator, [({}, SEED)], 512)
    x = torch.rand(2000, 3, generator=torch.Generator().manual_seed(0)) * 9
    old, new = (each.policy.get_distribution(x).distribution for each in (model, fork.policy.library.load()))
    assert fork.log.medians[0] == pytest.approx(
        torch.distributions.kl_divergence(old, new).mean().item(), rel=0.3
    )


@pytest.mark.parametrize("kind", ["extractor", "masks", "gSDE"])
def test_a_forks_spread_is_that_of_its_actions(kind):
    model, task = KINDS[kind]()
    with closing(Subject.open(varkit.load_agent(model, env=task), TrialConfig())) as subject:
        change = {"learning_rate": 0.1, "n_steps": 64, "batch_size": 32}
        [fork] = forker_of(subject.agent, TrialConfig()).train(subject.simulator, [(change, SEED)], 128)
    policy, x = fork.policy.library.load().policy, torch.rand(500, 3) * 9
    if kind == "masks":
        masks = np.arange(3) != np.arange(500)[:, None] % 2
        truth = policy.get_distribution(x, masks).entropy().mean()
    else:
        x = torch.tensor(model.env.normalize_obs(x.numpy()))
        truth = policy.get_distribution(x).distribution.scale.log().mean().exp()
    assert fork.policy.spread == pytest.approx(truth.item(), rel=0.2)


def test_a_gain_that_is_bought_with_exploration_says_so():
    model, task = KINDS["optimiser"](task=partial(Task, falls=0), options={"gamma": 0.1})
    result = varkit.trial(model, task, **QUICK | {"candidates": [{"learning_rate": 2.0}]})
    assert "less exploration: an entropy of" in result.attrs["advice"]


def test_schedules_are_the_models_own(tmp_path):
    model, task = KINDS["subclass"](options={"learning_rate": LinearSchedule(0.01, 0.001, 1)})
    assert_fork_is_the_pasted_code(model, task, {"clip_range": 0.01, "n_epochs": 3}, tmp_path)


def state_of(model):
    envs = model.env.unwrapped.envs
    held = (
        weights(model),
        model.policy.optimizer.state_dict()["state"][0]["exp_avg"].numpy(),
        model.num_timesteps,
    )
    generators = np.random.get_state(), random.getstate(), torch.get_rng_state().numpy()  # noqa: NPY002
    return pickle.dumps([held, generators, [vars(env) for env in envs], model.get_vec_normalize_env()])


@cache
def days():
    model, task = KINDS["days"](wrap=KINDS["extractor"].keywords["wrap"])
    before = state_of(model)
    return model, before, varkit.trial(model, task, **QUICK)


def test_a_task_with_days_gets_a_paired_trial_that_leaves_all_as_it_was():
    model, before, result = days()
    assert state_of(model) == before
    # A day's pay varies widely between seeds, and the actions' by 2 a step at most.
    returns = result["fork_return"].values
    assert returns[0].std() > 2 * LENGTH > np.abs(returns[1] - returns[0]).max() > 0


def test_workers_change_no_number():
    def elsewhere(function, items):
        return [cloudpickle.loads(cloudpickle.dumps(function))(item) for item in reversed(items)][::-1]

    model, _, result = days()
    assert varkit.trial(model, Days, mapper=elsewhere, **QUICK)["fork_return"].equals(result["fork_return"])


def test_a_subclass_is_forked_as_itself():
    result = varkit.trial(*KINDS["subclass"](), **QUICK)
    assert result["gain"].sel(stat="high")[1] < 0 and "Contrary itself trained" in result.attrs["notes"]


@pytest.mark.parametrize("kind", ["masks", "gSDE"])
def test_fresh_episodes_have_the_return_that_varkit_measures(kind):
    agent = varkit.load_agent(*(made := KINDS[kind]())[:1], env=made[1])
    means = []
    for each in (agent, agent.left_to_library("")):
        with closing(Subject.open(each, TrialConfig())) as subject:
            returns = subject.sample(400, np.random.default_rng(0)).trajectories.episode_returns
        means.append((returns.mean(), returns.var() / len(returns)))
    (ours, our_variance), (theirs, their_variance) = means
    assert abs(ours - theirs) < 3.5 * (our_variance + their_variance) ** 0.5 < 0.2 * ours


def test_only_the_same_model_resumes():
    def digest(edit=lambda model: None):
        model, task = KINDS["recurrent"]()
        edit(model)
        return varkit.load_agent(model, env=task).library.digest()

    edits = [
        lambda model: setattr(model, "bonus", 1),
        lambda model: model.policy.value_net.bias.data.add_(1),
        lambda model: model.policy.value_net.bias.requires_grad_(False),
        lambda model: next(iter(model.policy.optimizer.state.values()))["exp_avg"].add_(1),
    ]
    assert digest() == digest() and len({digest(), *map(digest, edits)}) == 5


def test_a_killed_trial_resumes_only_with_the_same_model(tmp_path):
    def forks_trained(model, most=np.inf):
        count = 0

        def mapper(function, items):
            nonlocal count
            for item in items:
                count += isinstance(item, list)
                if count > most:
                    raise KeyboardInterrupt
                yield function(item)

        with suppress(KeyboardInterrupt):
            varkit.trial(
                model, Task, out=tmp_path / "trial.nc", mapper=mapper, **QUICK | {"steps": 16, "budget": 900}
            )
        return count

    model, _ = KINDS["optimiser"]()
    assert forks_trained(model, 10) == 11 and forks_trained(model, 1) == 2
    model.bonus = 1
    assert forks_trained(model, 2) == 3
    del model.bonus
    assert forks_trained(model) == 1


def test_a_wild_setting_diverges_and_other_errors_are_told():
    model, task = KINDS["extractor"]()
    with closing(Subject.open(varkit.load_agent(model, env=task), TrialConfig())) as subject:
        forker = forker_of(subject.agent, TrialConfig())
        assert forker.train(subject.simulator, [({"learning_rate": 1e4}, 0)], STEPS)[0].diverged
        with pytest.raises(varkit.UsageError, match="only its own settings"):
            forker.checked({"capg": True})
    model.train = lambda: 1 / 0
    with pytest.raises(varkit.RunError, match="PPO fails in a fork: ZeroDivisionError"):
        varkit.trial(model, task, **QUICK)


def test_refusals_say_what_to_do(tmp_path):
    model, task = KINDS["subclass"]()
    with pytest.raises(varkit.UsageError, match=r"overrides train.*only `trial` and `report`"):
        varkit.assess(model, task, estimators=["gae_lambda=0.5"])
    model.lock = threading.Lock()
    with pytest.raises(varkit.UsageError, match=r"cannot be copied.*take that off"):
        varkit.trial(model, task, **QUICK)
    for kind, cause in {"gSDE": "gSDE.*give the live model", "days": "live Stable-Baselines3 model"}.items():
        model, task = KINDS[kind](wrap=None)
        model.save(tmp_path / "model.zip")
        with pytest.raises(varkit.UsageError, match=cause):
            varkit.trial(tmp_path / "model.zip", task, **QUICK)


def test_the_cost_counts_each_use_of_a_convolutions_weights():
    from stable_baselines3 import PPO
    from stable_baselines3.common.envs import FakeImageEnv

    library = Library.of(PPO("CnnPolicy", FakeImageEnv(), n_steps=8, batch_size=8))
    convolutions = 20 * 20 * 32 * 8 * 8 + 9 * 9 * 64 * 32 * 4 * 4 + 7 * 7 * 64 * 64 * 3 * 3
    assert library.products == convolutions + 7 * 7 * 64 * 512 + 512 * 6
    assert all(Library.of(KINDS[kind]()[0]).products > 0 for kind in KINDS)
