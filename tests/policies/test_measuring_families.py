"""Each kind of distribution through the probes and the trainer, on a task with exact answers."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as D

import varkit
from tests.common import ActionIsReward, last_state, z_scores
from varkit.agents.checkpoint import list_checkpoints, read_checkpoint
from varkit.networks import Network
from varkit.policies import MultiBernoulli, MultiCategorical, family_of
from varkit.policies.distributions import family_for
from varkit.simulators.protocol import Transition
from varkit.simulators.spaces import native_actions

GAMMA, LIMIT = 0.5, 4.5
BOX = spaces.Box(-9, 9, (2,))
QUICK = {"folds": (), "same_batch": False, "gae_lambdas": (), "episodes": 100, "replicates": 30}


def reward(actions):
    return np.cos(actions[:, 0] - 1) + np.sin(actions[:, 0] * actions[:, -1] / 2) + actions[:, -1] / 2


@dataclass
class Twice(ActionIsReward):
    """Two rounds of one bandit. The observation is the last reward, so a replay must repeat the action."""

    horizon: int = 2
    action_space: spaces.Space = None

    def step(self, slots, actions):
        rewards = reward(native_actions(self.action_space, actions).reshape(len(slots), -1).astype(float))
        step = super().step(slots, rewards[:, None])
        self.seen[slots] = rewards
        return Transition(rewards[:, None], rewards, step.terminated, step.truncated)

    def reset(self, seeds):
        return self.restore([(0, 0.0)] * len(seeds), seeds)

    def snapshot(self, slots):
        return list(zip(self.times[slots].tolist(), self.seen[slots].tolist(), strict=True))

    def restore(self, snapshots, seeds):
        self.times, self.seen = map(np.array, zip(*snapshots, strict=True))
        return self.seen[:, None].copy()


def constant(family, outputs):
    """Its first layer is dead, so that its gradient is the score of its outputs."""
    network = Network((1, 1, len(outputs)), ("relu",))
    return varkit.MLPPolicy(
        network, family, np.concatenate([[0, -1], 0 * np.array(outputs), outputs], dtype="f4")
    )


def read(make, start):
    """`make` must map eta to its distribution."""
    return constant(family_for(make(torch.tensor([start] * 2))), start)


def normal(x):
    return D.Normal(x[:, :2], x[:, 2:].exp())


def squashed(x):
    return D.TransformedDistribution(normal(x), [D.TanhTransform(), D.AffineTransform(0.5, 2.0)])


def beta(x):
    return D.TransformedDistribution(D.Beta(x[:, :2].exp(), x[:, 2:].exp()), D.AffineTransform(-2, 4))


def correlated(x):
    (first, second), below = x[:, 2:4].exp().T, x[:, 4]
    factor = torch.stack([first, 0 * first, second * below, second], dim=1)
    return D.MultivariateNormal(x[:, :2], scale_tril=factor.reshape(-1, 2, 2))


def heads(x):
    return [D.Categorical(logits=x[:, :3]), D.Categorical(logits=x[:, 3:])]


def switches(x):
    return D.Bernoulli(logits=x)


def grid(low, high):
    """Gauss-Legendre nodes in the plane, and their weights."""
    nodes, weights = np.polynomial.legendre.leggauss(60)
    nodes, weights = low + (high - low) * (nodes + 1) / 2, weights * (high - low) / 2
    return np.array(list(product(nodes, nodes))), np.outer(weights, weights).ravel()


def listed(*sizes):
    return np.array(list(np.ndindex(*sizes)), float), 1.0


def exact(make, start, actions, weights, played=lambda a: a):
    """By autograd on torch's own log-density of the actions."""
    theta = torch.tensor(start, dtype=torch.float64).repeat(len(actions), 1).requires_grad_()
    distribution, a = make(theta), torch.tensor(actions)
    if isinstance(distribution, list):
        logs = sum(part.log_prob(x) for part, x in zip(distribution, a.T, strict=True))
    else:
        logs = distribution.log_prob(a).reshape(len(a), -1).sum(1)
    p, u = weights * logs.exp().detach().numpy(), torch.autograd.grad(logs.sum(), theta)[0].numpy()
    assert p.sum() == pytest.approx(1, abs=1e-4)
    r, w = reward(played(actions)), np.square(u).sum(1)
    value, m2 = p @ r, np.square((p * r) @ u).sum()
    return {
        "return": 2 * value,
        "g2": 4 * m2,
        "trajectory": GAMMA**2 * (p @ w) * (p @ (r - value) ** 2) / 2,
        "none": p @ (w * ((r + GAMMA * value) ** 2 + r**2)) / 2 - m2,
        "ideal-state": p @ (w * (r - value) ** 2) - m2,
    }


START, FAR = [0.3, -0.4, -0.5, -0.8], [12.0, -0.4, 0.0, -0.8]
SHAPES, SKEW = [1.2, 0.9, 0.8, 1.5], [*START, 0.7]
OFFSET = spaces.MultiDiscrete([[3], [4]], start=[[-1], [2]])
LOGITS = [0.2, -0.3, 0.5, 0.1, -0.6, 0.4, 0.0]


def saturated():
    """tanh(12 + z) is 1 in float32, so the reference is the density before it."""
    nodes, weights = grid(-6, 6)
    return exact(normal, FAR, nodes * [1, 0.5] + [12, 0], weights / 2, lambda u: 0.5 + 2 * np.tanh(u))


KINDS = {
    "tanh": (squashed, START, BOX, lambda: exact(squashed, START, *grid(-1.5, 2.5))),
    "saturated": (squashed, FAR, BOX, saturated),
    "beta": (beta, SHAPES, BOX, lambda: exact(beta, SHAPES, *grid(-2, 2))),
    "correlated": (correlated, SKEW, BOX, lambda: exact(correlated, SKEW, *grid(-6, 6))),
    "heads": (
        heads,
        LOGITS,
        OFFSET,
        lambda: exact(heads, LOGITS, *listed(3, 4), lambda a: a + np.array([-1, 2])),
    ),
    "switches": (
        switches,
        START[:3],
        spaces.MultiBinary(3),
        lambda: exact(switches, START[:3], *listed(2, 2, 2)),
    ),
}


@pytest.mark.parametrize(("make", "start", "space", "truth"), KINDS.values(), ids=KINDS)
def test_the_probes_match_quadrature(make, start, space, truth):
    policy, env, truth = read(make, start), partial(Twice, action_space=space), truth()
    split = varkit.decompose(policy, env, gamma=GAMMA, budget=20_000, threads=1)
    terms = split["variance"].sel(signal="return")
    assert z_scores(split["episode_return"], truth["return"]) < LIMIT
    assert z_scores(terms.sel(term="trajectory", baseline="none"), truth["trajectory"]) < LIMIT
    for baseline in ("none", "ideal-state"):
        assert z_scores(terms.sel(term="action", baseline=baseline), truth[baseline]) < LIMIT
    batches = varkit.compare(policy, env, gamma=GAMMA, threads=1, **QUICK)
    assert z_scores(batches["gradient_norm2"], truth["g2"]) < LIMIT


@pytest.mark.parametrize(
    ("family", "make", "logits"),
    [
        (MultiBernoulli(4), switches, [-12.0, 11.0, -13.0, 12.0]),
        (MultiCategorical((3, 4)), heads, [0.0, -12.0, -11.0, -13.0, 0.0, -12.0, -11.0]),
    ],
)
def test_rare_choices_are_drawn_on_purpose(family, make, logits):
    env = partial(Twice, 1, spaces.MultiDiscrete(family.sizes))
    split = varkit.decompose(constant(family, logits), env, budget=20_000, threads=1)
    measured = split["variance"].sel(signal="return", term="action", baseline="ideal-state")
    ratio = measured / exact(make, logits, *listed(*family.sizes))["ideal-state"]
    assert z_scores(ratio, 1) < LIMIT
    assert ratio.sel(stat="se") < 0.2
    assert "nearly deterministic" in varkit.compare(constant(family, logits), env, **QUICK).attrs["unseen"]


def test_no_sum_runs_over_the_combinations_of_choices():
    """Of 2^70 actions' scores, each switch adds p (1 - p) to the mean square."""
    env = partial(Twice, 1, spaces.MultiBinary(70))
    split = varkit.decompose(constant(MultiBernoulli(70), np.zeros(70)), env, budget=10_000, threads=1)
    r = reward(listed(2, 2)[0])
    m2 = ((r[2] + r[3] - r[0] - r[1]) ** 2 + (r[1] + r[3] - r[0] - r[2]) ** 2) / 64
    measured = split["variance"].sel(signal="return", term="action", baseline="ideal-state")
    assert z_scores(measured, 70 / 4 * r.var() - m2) < LIMIT


@pytest.mark.parametrize(("bounds", "noted"), [((-1.5, 2.5), False), ((-9, 9), True)])
def test_actions_that_fill_only_part_of_their_bounds_are_noted(bounds, noted):
    env = partial(Twice, action_space=spaces.Box(*bounds, (2,)))
    notes = varkit.compare(read(squashed, START), env, **QUICK).attrs["notes"]
    assert ("acts between -1.500 and 2.500" in notes) == noted


TRAINED = [(name, spaces.Box(-1, 2, (2,))) for name in ("state-dependent", "correlated", "tanh", "beta")]


@pytest.mark.parametrize(
    ("name", "space"), [*TRAINED, ("gaussian", OFFSET), ("gaussian", spaces.MultiBinary((1, 2)))]
)
def test_each_family_learns_and_resumes(name, space, tmp_path):
    gymnasium.register(env := f"Twice{tmp_path.name}-v0", partial(Rounds, space), max_episode_steps=2)
    options = {
        "family": name,
        "iterations": 6,
        "batch_steps": 200,
        "policy_sizes": (4,),
        "checkpoint_every": 3,
    }
    run = varkit.train(env=env, out=tmp_path, action_baseline="full", threads=1, **options)
    returns, errors = (run[key].values[[0, -1]] for key in ("episode_return", "episode_return_se"))
    assert returns[1] - returns[0] > 3 * np.hypot(*errors)
    whole, last = last_state(tmp_path), list_checkpoints(tmp_path)[-1]
    assert read_checkpoint(last).policy.family == family_of(space, name)
    last.unlink()
    varkit.train(env=env, out=tmp_path, action_baseline="full", threads=1, **options)
    assert last_state(tmp_path) == whole
    del gymnasium.registry[env]


class Rounds(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space):
        self.action_space = space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(1, np.float32), reward(action.reshape(1, -1).astype(float)).item(), False, False, {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env": "CartPole-v1", "family": "tanh"}, "actions are discrete"),
        ({"env": "varkit/LQG-v0", "family": "beta"}, "needs bounds"),
        ({"env": "Pendulum-v1", "family": "beta", "initial_std": 0.5}, "starts uniform"),
    ],
)
def test_a_family_that_does_not_apply_is_refused(options, cause):
    with pytest.raises(varkit.UsageError, match=cause):
        varkit.train(iterations=1, **options)


class Stretched(torch.nn.Linear):
    def __init__(self, scale):
        super().__init__(1, 4)
        self.scale = scale

    def forward(self, x):
        steps = [D.TanhTransform(), D.AffineTransform(0, self.scale(self, x))]
        return D.TransformedDistribution(normal(super().forward(x)), steps)


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(
    ("scale", "cause"),
    [(lambda net, x: net.bias[0].exp(), "trainable"), (lambda net, x: 1.0 + (x > 0), "each observation")],
)
def test_bounds_that_move_are_refused(scale, cause, batched):
    """Their actions' support moves too, and a score knows nothing of that."""
    with pytest.raises(varkit.UsageError, match=cause):
        varkit.compare(varkit.TorchPolicy(Stretched(scale), batched=batched), partial(Twice, 2, BOX))
