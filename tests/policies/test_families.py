"""Families that the package does not know, on bandits whose reward is the action."""

import numpy as np
import pytest
from gymnasium import spaces
from scipy.special import expit, log_expit, logit

import varkit
from tests.common import ActionIsReward, z_scores
from varkit.baselines import NeuralActionBaseline, Steps
from varkit.networks import Network

P = 0.3
QUICK = {"folds": (), "same_batch": False, "gae_lambdas": (), "episodes": 4, "replicates": 400}


class Coin:
    """Two actions from one output, the logit of the second."""

    size = 2

    def fits(self, action_space):
        return action_space == spaces.Discrete(2)

    def noise(self, rng, *shape):
        return rng.logistic(size=shape)

    def sample(self, outputs, noise):
        return (outputs[..., 0] > noise).astype(int)

    def probabilities(self, outputs):
        return expit(outputs * np.array([-1.0, 1.0]))

    def log_prob(self, outputs, actions):
        return log_expit(outputs[..., 0] * (2 * actions - 1))

    def score(self, outputs, actions):
        return actions[..., None] - expit(outputs)

    def kl(self, old, new):
        return (self.probabilities(old) * np.log(self.probabilities(old) / self.probabilities(new))).sum(-1)

    def fisher(self, outputs, change):
        return expit(outputs) * expit(-outputs) * change


class Laplace:
    """A unit Laplace distribution around the one output."""

    size = 1

    def fits(self, action_space):
        return action_space.shape == (1,)

    def noise(self, rng, *shape):
        return rng.laplace(size=(*shape, 1))

    def sample(self, outputs, noise):
        return outputs + noise

    def log_prob(self, outputs, actions):
        return -np.abs(actions - outputs).sum(-1) - np.log(2)

    def score(self, outputs, actions):
        return np.sign(actions - outputs)

    def kl(self, old, new):
        return (np.abs(old - new) + np.expm1(-np.abs(old - new))).sum(-1)

    def fisher(self, outputs, change):
        return change


class Toss(ActionIsReward):
    action_space = spaces.Discrete(2)

    def step(self, slots, actions):
        return super().step(slots, actions[:, None])


def policy_of(family, output):
    return varkit.MLPPolicy(Network((1, 1), ()), family, np.array([0, output], np.float32))


COIN, LAPLACE = policy_of(Coin(), logit(P)), policy_of(Laplace(), 0)


@pytest.mark.parametrize(
    ("policy", "env", "gradient", "variance"),
    [(COIN, Toss, P * (1 - P), P * (1 - P) ** 3), (LAPLACE, ActionIsReward, 1, 1)],
)
def test_compare_matches_the_closed_form(policy, env, gradient, variance):
    """An episode's gradient is a (a - p) for the coin, and |a| for the Laplace."""
    result = varkit.compare(policy, env, **QUICK)
    assert "unseen" not in result.attrs
    assert z_scores(result["gradient_norm2"], gradient**2) < 4.5
    assert z_scores(result["variance"].sel(estimator="none"), variance / 4) < 4.5


def test_decompose_sums_over_enumerable_actions():
    result = varkit.decompose(COIN, Toss, budget=10_000)
    assert "unseen" not in result.attrs
    terms = result["variance"].sel(signal="return", baseline="none")
    assert z_scores(terms.sel(term="action"), P * (1 - P) ** 3) < 4.5


def test_a_nearly_certain_action_opens_the_limits():
    result = varkit.compare(policy_of(Coin(), 20), Toss, **QUICK | {"replicates": 30})
    assert "nearly deterministic" in result.attrs["unseen"]


def test_the_action_baselines_correction_is_the_slope_of_its_mean():
    """The mean is (1 - p) phi(0) + p phi(1), and p has the slope p (1 - p)."""
    steps = Steps(np.zeros((2, 1)), np.zeros(2, int), np.arange(2), np.array([0.0, 1.0]), COIN, 1.0, 1)
    phi = NeuralActionBaseline().fit(steps, np.random.default_rng(0))
    values, correction = phi.control(COIN, steps.observations, steps.times, steps.actions)
    assert values[1] > values[0]
    assert correction == pytest.approx(np.full((2, 1), P * (1 - P) * (values[1] - values[0])))


def test_what_does_not_fit_is_refused():
    with pytest.raises(varkit.UsageError, match="or enumerable actions, not Laplace"):
        varkit.compare(LAPLACE, ActionIsReward, estimators=["action"], **QUICK)
    with pytest.raises(varkit.UsageError, match="has actions"):
        varkit.compare(COIN, ActionIsReward, **QUICK)
