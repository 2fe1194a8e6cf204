"""Environments without a time limit, and rewards and flags of any type."""

import pickle
from functools import partial

import numpy as np
import pytest
import torch
import xarray as xr
from gymnasium import wrappers
from numpy.testing import assert_array_equal

import varkit
from tests.simulators.common import Walk, draw, follow
from varkit.config.probes import ProbeConfig
from varkit.core.errors import UsageError
from varkit.probes.subject import Subject
from varkit.problems import tabular
from varkit.problems.simulation import ProblemEnv
from varkit.results import store
from varkit.simulators import make_simulator

POLICY = varkit.MLPPolicy.from_layers([(np.zeros((1, 1), "f4"), np.zeros(1, "f4"))], [], np.zeros(1), None)


class Counted(Walk):
    def __init__(self, days=6, truncates=False):
        super().__init__()
        self.days, self.truncates = days, truncates

    def reset(self, **options):
        self.day = 0
        return super().reset(**options)

    def step(self, action):
        self.day += 1
        over = self.day == self.days
        return *super().step(action)[:2], over and not self.truncates, over and self.truncates, {}


@pytest.fixture
def patience(monkeypatch):
    monkeypatch.setattr("varkit.simulators.general.simulator.PATIENCE", 30)
    return 30


@pytest.mark.parametrize("truncates", [False, True])
def test_an_episode_runs_to_its_own_end_or_is_an_error_and_is_never_cut(truncates, patience):
    def episode(days, horizon=None):
        simulator = make_simulator(partial(Counted, days, truncates), horizon=horizon)
        simulator.reset(np.arange(1))
        return follow(simulator, 0, draw(simulator, patience + 5))

    assert episode(patience)[-1, -2:].any() and len(episode(patience + 1, patience + 2)) == patience + 1
    with pytest.raises(UsageError, match=r"Counted has no time limit.*after 30 steps: give `horizon=`"):
        episode(patience + 1)


def test_no_command_cuts_an_episode_on_a_worker_or_elsewhere(patience, tmp_path):
    subject = Subject.open(varkit.Agent(POLICY, "agent", Walk), ProbeConfig())
    for work in (
        partial(pickle.loads(pickle.dumps(subject)).sample, 1, np.random.default_rng(0)),
        partial(varkit.decompose, POLICY, Walk),
        partial(varkit.compare, POLICY, Walk),
        partial(varkit.train, env=Walk, out=tmp_path / "run"),
    ):
        with pytest.raises(UsageError, match=f"not ended after {patience} steps"):
            work()
    assert not list(tmp_path.iterdir())


def test_the_time_feature_needs_a_limit():
    with pytest.raises(UsageError, match="time feature needs: give `horizon=`"):
        make_simulator(Counted, time_feature=True)


@pytest.mark.parametrize("baseline", ["linear", "horizon"])
def test_training_is_that_with_the_episodes_length_as_the_horizon(baseline):
    options = {"env": Counted, "baseline": baseline, "folds": 2, "iterations": 2, "batch_steps": 120}
    ours, given = varkit.train(**options), varkit.train(**options, horizon=6)
    for name in ("episode_return", "explained_variance", "kl"):
        assert_array_equal(ours[name], given[name])


def test_the_probes_are_those_with_the_episodes_length_as_the_horizon():
    env = partial(Counted, 4)
    terms = partial(varkit.decompose, POLICY, env, budget=5000, time_bins=4)
    batches = partial(varkit.compare, POLICY, env, replicates=30, episodes=4, folds=[2], gae_lambdas=[])
    ours = terms()
    assert ours["time_stop"].values.tolist() == [1, 2, 3, 4] and store.settings_of(ours)["horizon"] is None
    # The baselines are the same. The samples are not, since the checks spend other shares of the budget.
    assert ours.attrs["fingerprint"] == terms(horizon=4).attrs["fingerprint"]
    xr.testing.assert_equal(batches()["variance"], batches(horizon=4)["variance"])


def test_episodes_of_any_length_give_the_exact_terms():
    """An episode ends at each step with a chance of 0.02 or more, and few outlast the fitting episodes."""
    problem = tabular(horizon=300, gamma=0.9)
    agent = varkit.Agent(
        problem.policy, "agent", partial(ProblemEnv, problem.dynamics), gamma=0.9, bootstrap=True,
        critic=lambda observations, times: np.ones(len(times)),
    )  # fmt: skip
    found = varkit.decompose(agent, budget=30_000)["variance"].sel(signal="return", baseline="none")
    for term in ("trajectory", "action", "state"):
        estimate, se = (float(found.sel(term=term, stat=stat)) for stat in ("estimate", "se"))
        assert abs(estimate - getattr(problem.terms(), term)) < 4 * se


FORMS = (
    float, np.float32, np.array, lambda x: np.array([x]), lambda x: np.array([[x]]), lambda x: [x],
    torch.tensor, lambda x: torch.tensor([x], requires_grad=True), int,
)  # fmt: skip


class Mixed(Counted):
    """The type of the reward and of the flags depends on the state."""

    def __init__(self, forms=FORMS):
        super().__init__(days=12)
        self.pick = lambda number: forms[number % len(forms)]

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        number = round(10 * reward)
        flags = (np.array([x]) if number % 2 else x for x in (terminated, truncated))
        return observation, self.pick(number)(float(number)), *flags, info


def test_rewards_and_flags_of_mixed_types_are_read_and_do_not_force_replay():
    mixed, plain = make_simulator(Mixed), make_simulator(partial(Mixed, [float]))
    slots, actions = np.arange(40), draw(plain, 40)
    assert_array_equal(mixed.reset(slots), plain.reset(slots))
    for _ in range(12):
        ours, theirs = mixed.step(slots, actions), plain.step(slots, actions)
        assert_array_equal(np.column_stack(ours), np.column_stack(theirs))
    assert ours.terminated.all() and not mixed.replays


def test_such_rewards_do_not_blind_the_check_of_the_copies():
    class Sharing(Mixed):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.array([[self.hidden[0]]]), *rest

        def reset(self, *, seed=None, options=None, board=[0]):  # noqa: B006
            self.hidden, board[0] = board, seed % 1000
            return super().reset(seed=seed)

    with pytest.raises(UsageError, match="not independent"):
        make_simulator(Sharing)


@pytest.mark.parametrize("reward", [np.ones(2), None, torch.ones(2), "much"])
def test_a_reward_that_is_not_one_number_is_refused(reward):
    simulator = make_simulator(lambda: wrappers.TransformReward(Counted(), lambda _: reward))
    simulator.reset(np.arange(1))
    with pytest.raises(UsageError, match="one number as the reward"):
        follow(simulator, 0, draw(simulator, 1))
