from dataclasses import dataclass

import numpy as np
import pytest

import varkit
from tests.common import SMALL_RUN, ActionIsReward, assert_same_numbers, last_state
from varkit.agents.checkpoint import list_checkpoints
from varkit.updates import Update, first_iterate, iterates
from varkit.updates.catalog import RULES
from varkit.updates.natural import surrogate


@dataclass(frozen=True)
class Momentum:
    rate: float
    decay: float = 0.5

    def update(self, policy, batch, weights, state, rng):
        velocity = self.decay * state.get("velocity", 0) + batch.gradient(weights)
        parameters = policy.parameters + self.rate * velocity
        _, kl = surrogate(policy, batch, weights, slice(0, len(batch.trajectories)))(parameters)
        return Update(parameters, {"velocity": velocity}, kl)


class ExactGradient:
    """Where the reward is the action, its gradient is 1 in the mean and 0 in the log standard deviation."""

    def weigh(self, batch, rng):
        steps = len(batch.trajectories)
        return varkit.Weights(np.zeros(steps), np.tile([1.0, 0.0], (steps, 1))), self


def test_a_rule_from_outside_runs_through_the_loop():
    """The velocity is 1, 1.5 and 1.75, and a unit Gaussian's shift by d has a KL of d^2 / 2."""
    config = varkit.TrainConfig(
        iterations=3, batch_steps=10, policy_sizes=(), normalize_observations=False, initial_std=1.0
    )
    simulator = ActionIsReward()
    first = first_iterate(config, simulator, ExactGradient())
    steps = list(iterates(config, Momentum(0.1), simulator, first, threads=1))
    shifts = np.array([0.1, 0.15, 0.175])
    assert [x.policy.outputs(np.zeros((1, 1)))[0, 0] for x, _ in steps] == pytest.approx(shifts.cumsum())
    assert [record["kl"] for _, record in steps] == pytest.approx(shifts**2 / 2, rel=1e-5)


def test_one_line_gives_a_rule_checkpoints_that_hold_its_state(tmp_path, monkeypatch):
    monkeypatch.setitem(RULES, "tnpg", lambda config: Momentum(0.01))
    whole = varkit.train(**SMALL_RUN, algo="tnpg", out=tmp_path)
    state = last_state(tmp_path)
    assert "rule.velocity" in state and whole["line_search_trials"].isnull().all()
    for path in [*list_checkpoints(tmp_path)[2:], tmp_path / "run.nc"]:
        path.unlink()
    assert_same_numbers(varkit.train(**SMALL_RUN, algo="tnpg", out=tmp_path), whole)
    assert last_state(tmp_path) == state
