"""Each family beside `torch.distributions`, with autograd for every derivative."""

import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import integrate, stats
from scipy.special import expit
from torch import distributions as D

from varkit.baselines import NeuralActionBaseline, Steps
from varkit.core.errors import UsageError
from varkit.networks import Network
from varkit.policies import (
    Beta,
    Categorical,
    CorrelatedGaussian,
    Gaussian,
    MLPPolicy,
    MultiBernoulli,
    MultiCategorical,
    TanhGaussian,
    emitted,
    family_of,
)
from varkit.policies.choices import chances
from varkit.policies.distributions import family_for, outputs_of
from varkit.simulators.spaces import native_actions, random_actions


def correlated(x):
    unit = torch.eye(3, dtype=x.dtype).repeat(len(x), 1, 1)
    unit[:, [1, 2, 2], [0, 0, 1]] = x[:, 6:]
    return [D.MultivariateNormal(x[:, :3], scale_tril=x[:, 3:6, None].exp() * unit)]


CASES = {
    "correlated": (CorrelatedGaussian(3), 9, correlated),
    "beta": (Beta(2), 4, lambda x: [D.Independent(D.Beta(x[:, :2].exp(), x[:, 2:].exp()), 1)]),
    "gaussian": (Gaussian(2), 4, lambda x: [D.Independent(D.Normal(x[:, :2], x[:, 2:].exp()), 1)]),
    "categorical": (Categorical(3), 3, lambda x: [D.Categorical(logits=x)]),
    "ragged": (
        MultiCategorical((2, 4, 3)),
        9,
        lambda x: [D.Categorical(logits=part) for part in x.split([2, 4, 3], 1)],
    ),
    "even": (
        MultiCategorical((3, 3)),
        6,
        lambda x: [D.Independent(D.Categorical(logits=x.reshape(-1, 2, 3)), 1)],
    ),
    "switches": (MultiBernoulli(3), 3, lambda x: [D.Independent(D.Bernoulli(logits=x), 1)]),
}
"""A family, the length of its outputs, and torch's distribution of each part of an action."""
each_case = pytest.mark.parametrize(("family", "k", "make"), CASES.values(), ids=CASES)


def slope(values, x):
    return torch.autograd.grad(values.sum(), x, create_graph=True)[0]


def agree(ours, theirs):
    return ours == pytest.approx(theirs.detach().numpy(), rel=1e-6, abs=1e-9)


@each_case
def test_a_family_agrees_with_torch(family, k, make):
    rng = np.random.default_rng(0)
    old, new, change = rng.normal(size=(3, 20, k)) / 2
    x, actions = torch.tensor(old, requires_grad=True), family.sample(old, family.noise(rng, 20))
    parts, taken = make(x), torch.tensor(actions, dtype=torch.float64)
    stretch = 0
    if isinstance(family, Beta):  # It keeps logits, and has their density.
        taken = taken.sigmoid()
        stretch = (taken * (1 - taken)).log().sum(1)
    log_prob = sum(p.log_prob(a) for p, a in zip(parts, taken.T if len(parts) > 1 else [taken], strict=True))

    def kl(to):
        return sum(map(D.kl_divergence, make(torch.tensor(old)), make(to)))

    assert agree(family.log_prob(old, actions), log_prob + stretch)
    assert agree(family.score(old, actions), slope(log_prob, x))
    assert agree(family.kl(old, new), kl(torch.tensor(new)))
    assert agree(family.fisher(old, change), slope(slope(kl(x), x) * torch.tensor(change), x))
    assert agree(family.entropy_gradient(old), slope(sum(p.entropy() for p in parts), x))
    assert family_for(parts) == family
    assert family.kl(old, outputs_of(parts).detach().numpy()) == pytest.approx(0, abs=1e-12)


@each_case
def test_samples_have_scores_of_mean_zero_and_the_fisher_matrix(family, k, make):
    rng, n = np.random.default_rng(0), 20_000
    outputs = rng.normal(size=(2, 1, k)).astype(np.float32) / 2
    scores = family.score(outputs, family.sample(outputs, family.noise(rng, 2, n)))
    excess = scores[..., None] * scores[..., None, :] - family.fisher(outputs, np.eye(k))[:, None]
    for x in (scores, excess):
        assert (np.abs(x.mean(axis=1)) <= 4.5 * x.std(axis=1) / np.sqrt(n) + 1e-6).all()


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([[2, 3], [4, 1]], start=[[-1, 5], [0, 2]]),
        spaces.MultiDiscrete([3, 2], np.uint8),
        spaces.MultiBinary((2, 3)),
        spaces.Discrete(3, start=-1),
    ],
)
def test_actions_reach_every_value_of_their_space_and_no_other(space):
    rng, family = np.random.default_rng(0), family_of(space)
    for actions in (
        random_actions(space, rng, 200),
        family.sample(np.zeros(family.size), family.noise(rng, 200)),
    ):
        native = native_actions(space, actions)
        assert all(map(space.contains, native))
        codes = np.array([spaces.flatten(space, action) for action in native])
        assert codes.any(axis=0).all()


@pytest.mark.parametrize("linearized", [False, True])
@each_case
def test_the_action_baselines_correction_restores_what_it_takes(family, k, make, linearized):
    rng, n = np.random.default_rng(0), 20_000
    outputs = rng.normal(size=k).astype(np.float32) / 2
    policy = MLPPolicy(Network((1, k), ()), family, np.append(0 * outputs, outputs))
    actions = family.sample(outputs, family.noise(rng, n))
    played = emitted(family, actions).reshape(n, -1)
    steps = Steps(np.zeros((n, 1)), np.zeros(n, int), actions, np.cos(played + 1).sum(1), policy, 1.0, 1)
    phi = NeuralActionBaseline(linearized=linearized).fit(steps, rng)
    values, correction = phi.control(policy, steps.observations, steps.times, actions)
    taken = (values - values.mean())[:, None] * family.score(outputs, actions)
    errors = (taken - correction).std(axis=0) / np.sqrt(n)
    assert (np.abs((taken - correction).mean(axis=0)) < 4.5 * errors).all()
    assert (np.abs(taken.mean(axis=0)) > 20 * errors).any()


@pytest.mark.parametrize(("a", "b"), [(1e-3, 1e-3), (0.02, 5), (300, 0.05), (1, 1), (1e6, 3e6)])
def test_a_beta_keeps_its_scores_at_the_edges(a, b):
    family, outputs, rng = Beta(1), np.log([a, b]), np.random.default_rng(0)
    actions = family.sample(outputs, noise := family.noise(rng, 20_000))
    scores = family.score(outputs, actions)
    for x in (scores, scores**2 - np.diag(family.fisher(outputs, np.eye(2)))):
        assert (np.abs(x.mean(axis=0)) < 4.5 * x.std(axis=0) / np.sqrt(len(x))).all()
    inner = np.abs(actions) < 15
    assert stats.beta.cdf(expit(actions[inner]), a, b) == pytest.approx(expit(noise[inner]), abs=1e-8)
    assert 0 < emitted(family, actions).min() <= emitted(family, actions).max() < 1
    moved = [
        expit(family.sample(outputs + step, noise[:200])) for step in 1e-6 * np.kron(np.eye(2), [[1], [-1]])
    ]
    std = stats.beta.std(a, b)
    slopes = np.hstack([moved[0] - moved[1], moved[2] - moved[3]]) / 2e-6 / std
    assert family.pathwise(outputs, actions[:200], np.ones((200, 1))) == pytest.approx(slopes, 1e-3, 1e-5)


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (4, 0.1), (-1, 3)])
def test_the_squashed_entropys_gradient(mean, std):
    def entropy(m, log_std):
        squash, normal = D.TanhTransform(), stats.norm.pdf

        def stretch(z):
            return normal(z) * squash.log_abs_det_jacobian(torch.tensor(m + np.exp(log_std) * z), None).item()

        return log_std + integrate.fixed_quad(np.vectorize(stretch), -8, 8, n=200)[0]

    outputs = np.array([mean, np.log(std)])
    slopes = [(entropy(*outputs + h) - entropy(*outputs - h)) / 2e-4 for h in 1e-4 * np.eye(2)]
    assert TanhGaussian(1).entropy_gradient(outputs) == pytest.approx(slopes, abs=1e-5)


class OwnTanh(D.Transform):
    domain, codomain, bijective = D.constraints.real, D.constraints.interval(-1, 1), True

    def _call(self, x):
        return x.tanh()


class Squashed(D.TransformedDistribution):
    def __init__(self, mean, std):
        super().__init__(D.Normal(mean, std), [OwnTanh(cache_size=1)])


MEAN = torch.linspace(-1, 1, 8).reshape(4, 2).requires_grad_()
NORMAL, UNIT, TANH = D.Normal(MEAN, 0.5), D.Normal(0.0, 1.0), D.TanhTransform()
STRETCH = D.AffineTransform(torch.tensor([1.0, 0.0]), torch.tensor([2.0, -3.0]))


@pytest.mark.parametrize(
    "distribution",
    [
        Squashed(MEAN, 0.5),
        D.Independent(D.TransformedDistribution(NORMAL, D.ComposeTransform([TANH, STRETCH])), 1),
        D.TransformedDistribution(UNIT, [D.AffineTransform(MEAN, MEAN.exp()), D.SigmoidTransform()]),
        D.TransformedDistribution(Squashed(MEAN, 0.5), STRETCH),
        D.TransformedDistribution(D.MultivariateNormal(MEAN, torch.tensor([[1, 0.5], [0.5, 2]])), TANH),
        D.TransformedDistribution(D.Independent(NORMAL, 1), D.StickBreakingTransform()),
        D.LogNormal(MEAN, 0.5),
        D.Normal(MEAN.reshape(4, 2, 1), 0.5),
    ],
)
def test_the_same_noise_gives_torchs_own_action(distribution):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        theirs = distribution.rsample().detach().reshape(4, -1).numpy()
        torch.manual_seed(0)
        noise = torch.randn(4, 2).numpy()
    family = pickle.loads(pickle.dumps(family_for(distribution)))
    ours = emitted(family, family.sample(outputs_of(distribution).detach().numpy(), noise))
    assert ours == pytest.approx(theirs, abs=1e-5)
    assert family.fits(spaces.Box(-9, 9, theirs.shape[1:]))


class Clamped(D.Normal):
    def sample(self, shape=()):
        return super().sample(shape).clamp(-1, 1)


@pytest.mark.parametrize(
    ("distribution", "cause"),
    [
        (D.TransformedDistribution(NORMAL, [TANH, D.AffineTransform(0, MEAN[0])]), "trainable"),
        (D.TransformedDistribution(NORMAL, [TANH, D.AffineTransform(0, MEAN.detach())]), "each observation"),
        (D.TransformedDistribution(NORMAL, D.AbsTransform()), "AbsTransform is not one-to-one"),
        (D.TransformedDistribution(D.Bernoulli(logits=MEAN), STRETCH), "transforms a Bernoulli"),
        (Clamped(MEAN, 1), "Clamped with its own sample"),
        (D.Laplace(MEAN, 1), "returns a Laplace"),
        ([NORMAL, D.Categorical(logits=MEAN)], "Normal, Categorical"),
        (D.MultivariateNormal(MEAN[..., None], torch.eye(1)), "2 MultivariateNormals"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(distribution, cause):
    with pytest.raises(UsageError, match=cause):
        family_for(distribution)


@pytest.mark.parametrize("kind", [D.Categorical, D.Bernoulli])
def test_a_probability_of_zero_is_a_mask(kind):
    distribution = kind(probs=torch.tensor([[0.0, 1.0]] * 2))
    table = chances(family_for(distribution), outputs_of(distribution).numpy())
    assert set(table.ravel()) == {0, 1}
