"""Each family beside `torch.distributions`, with autograd for every derivative."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as D

from varkit.policies import Categorical, Gaussian, MultiBernoulli, MultiCategorical, family_of
from varkit.policies.distributions import family_for, outputs_of
from varkit.simulators.spaces import native_actions, random_actions

CASES = {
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
    old, new, change = rng.normal(size=(3, 20, k))
    x, actions = torch.tensor(old, requires_grad=True), family.sample(old, family.noise(rng, 20))
    parts, taken = make(x), torch.tensor(actions, dtype=torch.float64)
    log_prob = sum(p.log_prob(a) for p, a in zip(parts, taken.T if len(parts) > 1 else [taken], strict=True))

    def kl(to):
        return sum(map(D.kl_divergence, make(torch.tensor(old)), make(to)))

    assert agree(family.log_prob(old, actions), log_prob)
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
