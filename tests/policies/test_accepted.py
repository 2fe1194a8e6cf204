"""Each row of the table in docs/policies.md, through both probes, against autograd and quadrature."""

import re
from functools import partial
from itertools import product
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from torch import distributions as D
from torch import nn

import varkit
from tests.common import z_scores
from tests.policies import modules
from tests.policies.modules import GRID, PARTS, REAL, TWO, VECTOR, Case, Module, mlp
from varkit.agents.given import as_agent

PAGE = (Path(__file__).parents[2] / "docs/policies.md").read_text()
ROWS = re.findall(r"^\| \w[^|]*\| ([^|]*) \|", PAGE.split("## What is")[1], re.MULTILINE)[1:]
PARTED, SWITCHES = spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)


class Cards(gymnasium.Env):
    """One step: it shows one of three observations, and pays by that and by the action."""

    def __init__(self, space=VECTOR, actions=TWO, stake=1.0):
        self.observation_space, self.action_space, self.stake = space, actions, stake
        self.cards = cards(space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.card = self.draw()
        return self.cards[self.card], {}

    def draw(self):
        return int(self.np_random.integers(3))

    def step(self, action):
        return (
            self.cards[self.card],
            self.stake * float(reward(self.card, np.reshape(action, (1, -1)))[0]),
            True,
            False,
            {},
        )


class GlobalCards(Cards):
    def draw(self):
        return np.random.randint(3)  # noqa: NPY002


class MixedCards(Cards):
    def step(self, action):
        observation, paid, *rest = super().step(action)
        return observation, [paid, np.float32(paid), np.array([paid])][self.card], *rest


def cards(space, dealt={}):  # noqa: B006
    if repr(space) not in dealt:
        space.seed(0)
        dealt[repr(space)] = [space.sample() for _ in range(3)]
    return dealt[repr(space)]


def reward(card, actions):
    return 1 + (card - 0.5) * np.sin(2 * actions @ np.arange(1.0, actions.shape[1] + 1))


def nodes(space):
    """Every action of the policy, and the weight that makes a sum over them an integral."""
    if isinstance(space, spaces.Box):
        low, high = (-8, 8) if space is CLIPPED or np.isinf(space.low[0]) else (space.low[0], space.high[0])
        x, w = np.polynomial.legendre.leggauss(200 if space.shape == (1,) else 50)
        axes = [
            [(low + high + (high - low) * x) / 2] * space.shape[0],
            [(high - low) * w / 2] * space.shape[0],
        ]
        actions, weights = (np.array([*product(*axis)]) for axis in axes)
        return torch.tensor(actions).float(), weights.prod(1)
    sizes = [2, 2] if space is SWITCHES else space.nvec if space is PARTED else [space.n]
    return torch.tensor([*product(*map(range, sizes))]).float(), 1.0


def exact(case, stake):
    """The mean reward; and the variance of reward times score, within a card and in all."""
    (actions, weights), space, tensors = nodes(case.actions), case.actions, list(case.net.parameters())
    given = actions.double().numpy() + getattr(space, "start", 0)
    given = given.clip(space.low, space.high) if isinstance(space, spaces.Box) else given
    mean, square, gradients = 0, 0, []
    for card, observation in enumerate(cards(case.space)):
        parts = case.direct(case.prepare(observation))
        pairs = zip(parts, actions.T, strict=True) if isinstance(parts, list) else [(parts, actions)]
        log_probs = sum(d.log_prob(a).reshape(len(a), -1).sum(1) for d, a in pairs)
        basis = torch.eye(len(actions), dtype=log_probs.dtype)
        scores = torch.autograd.grad(log_probs, tensors, basis, allow_unused=True, is_grads_batched=True)
        scores = [
            torch.zeros(len(actions), t.numel()) if u is None else u
            for u, t in zip(scores, tensors, strict=True)
        ]
        u = torch.cat([u.reshape(len(actions), -1) for u in scores], dim=1).double().numpy()
        mass, paid = weights * log_probs.detach().double().exp().numpy() / 3, stake * reward(card, given)
        assert mass.sum() == pytest.approx(1 / 3, rel=1e-3)
        mean, square = mean + mass @ paid, square + (mass * paid**2) @ (u * u).sum(1)
        gradients.append(3 * (mass * paid) @ u)
    return mean, square - np.square(gradients).sum() / 3, square - np.square(np.mean(gradients, 0)).sum()


def of(make, outputs, actions):
    parts = {"body": mlp(3, outputs), "log_std": nn.Parameter(torch.tensor([-0.7]))}
    return Case(Module(lambda self, x: make(self.body(x), self.log_std.exp()), **parts), actions=actions)


def correlated(y, std):
    return D.MultivariateNormal(
        y[:, :2], scale_tril=torch.eye(2) * 2 * std + y[:, 2, None, None] * torch.ones(2, 2).tril(-1)
    )


def sb3(space=VECTOR, actions=TWO):
    kind = "MultiInputPolicy" if space is PLAIN_PARTS else "MlpPolicy"
    model = PPO(
        kind,
        Cards(space, actions),
        n_steps=8,
        batch_size=8,
        policy_kwargs={"net_arch": [4], "ortho_init": False},
    )
    policy = model.policy

    def direct(x):
        return policy.get_distribution(x).distribution

    return Case(
        model, policy, direct, space=space, actions=actions, prepare=lambda x: policy.obs_to_tensor(x)[0]
    )


CLIPPED, PLAIN_PARTS = spaces.Box(-0.3, 0.3, (1,)), spaces.Dict(position=VECTOR, facing=spaces.Discrete(4))
SQUASHED = partial(D.TransformedDistribution, transforms=D.TanhTransform())
PLAIN = partial(modules.flat, VECTOR)
POLICIES = {
    "`Categorical`": PLAIN,
    "`Normal`": partial(of, D.Normal, 1, REAL),
    "A state-dependent spread": partial(of, lambda y, _: D.Normal(y[:, :1], y[:, 1:].exp() / 2), 2, REAL),
    "A squashed Gaussian": partial(of, lambda y, std: SQUASHED(D.Normal(y, std)), 1, spaces.Box(-1, 1, (1,))),
    "`Beta`": partial(of, lambda y, _: D.Beta(*(2 + y.exp()).chunk(2, 1)), 2, spaces.Box(0, 1, (1,))),
    "`MultivariateNormal`": partial(of, correlated, 3, spaces.Box(-np.inf, np.inf, (2,))),
    "`MultiDiscrete`": partial(
        of, lambda y, _: [D.Categorical(logits=x) for x in y.split([2, 3], 1)], 5, PARTED
    ),
    "`MultiBinary`": partial(of, lambda y, _: D.Bernoulli(logits=y), 2, SWITCHES),
    "`Discrete` with a start": partial(
        of, lambda y, _: D.Categorical(logits=y), 3, spaces.Discrete(3, start=-1)
    ),
    "A bounded `Box`": partial(of, D.Normal, 1, CLIPPED),
    "Returns a distribution and a value": modules.with_value,
    "A discrete CleanRL agent": modules.cleanrl,
    "A continuous CleanRL agent": partial(modules.cleanrl, True),
    "Keeps tensors on itself": modules.keeping,
    "Double precision": modules.double,
    "Branches on its data": modules.branching,
    "Takes one observation at a time": modules.one_at_a_time,
    "Dropout and batch norm": modules.regularized,
    "A function with its parameters": modules.function,
    "Flattened": partial(modules.flat, PARTS),
    "A dict of tensors": modules.of_dict,
    "A tuple of tensors": modules.of_tuple,
    "A small grid, as floats": modules.convolving,
    "A small grid, as integers": partial(modules.embedding, GRID),
    "`MultiDiscrete` actions": partial(sb3, actions=PARTED),
    "`MultiBinary` actions": partial(sb3, actions=SWITCHES),
    "`MultiInputPolicy`": partial(sb3, PLAIN_PARTS),
    "A small grid under `MlpPolicy`": partial(sb3, spaces.Box(0, 255, (7, 7, 3), np.uint8)),
}
TASKS = {
    "Takes arguments": {"env": "Cards-v0", "env_kwargs": {"stake": 3.0}},
    "`module:id`": {"env": "dealer:Dealt-v0"},
    "Ends its own episodes": {"env": Cards, "horizon": None},
    "Draws from the global generators": {"env": GlobalCards},
    "Mixed types of reward": {"env": MixedCards},
}


@pytest.fixture
def registered(tmp_path, monkeypatch):
    entry = "tests.policies.test_accepted:Cards"
    (tmp_path / "dealer.py").write_text(f"import gymnasium\ngymnasium.register('Dealt-v0', {entry!r})")
    monkeypatch.chdir(tmp_path)
    gymnasium.register("Cards-v0", Cards)
    yield
    for name in ("Cards-v0", "Dealt-v0"):
        gymnasium.registry.pop(name, None)


def test_every_case_has_its_row():
    assert [*POLICIES, *TASKS] == ROWS


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("row", ROWS)
def test_a_row_gives_the_exact_variance(row, registered):
    torch.manual_seed(0)
    case = POLICIES.get(row, PLAIN)()
    task = {"env": partial(Cards, case.space, case.actions), "horizon": 1, "threads": 1} | TASKS.get(row, {})
    mean, action, variance = exact(case, task.get("env_kwargs", {}).get("stake", 1.0))

    terms = varkit.decompose(case.policy, **task, budget=1000)
    term = terms["variance"].sel(signal="return", baseline="none", term="action")
    assert z_scores(term, action) < 4 < z_scores(term, 3 * action)
    assert z_scores(terms["episode_return"], mean) < 4
    assert ("critic" in terms["baseline"]) == bool(case.value or isinstance(case.policy, PPO))

    # One Gaussian step's squared gradient is too heavy-tailed for a z-score from 30 small batches.
    options = {"folds": (), "same_batch": False, "gae_lambdas": (), "episodes": 32, "replicates": 30}
    batches = varkit.compare(case.policy, **task, **options)
    assert z_scores(32 * batches["variance"].sel(estimator="none"), variance) < 4


def test_the_examples():
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names := {"__name__": "builtins"})
    assert "critic" in names["terms"]["baseline"] and names["terms"].attrs["parameters"] == 5 * 32 + 33 * 2
    assert names["table"].attrs["parameters"] == 5 * 32 + 33 * 2


def test_the_recipe_for_cleanrls_normalisers():
    def make():
        return gymnasium.wrappers.NormalizeReward(
            gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))
        )

    envs, agent = gymnasium.vector.SyncVectorEnv([make]), modules.CleanRL(continuous=True)
    envs.reset(seed=0)
    seen = [envs.step(np.ones((1, 1), np.float32))[0] for _ in range(20)][-1]
    raw = envs.envs[0].unwrapped._get_obs()[None]
    names = {"envs": envs, "agent": agent, "torch": torch, "varkit": varkit}
    exec(re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)[0], names)
    measured = as_agent(names["policy"], "Pendulum-v1")
    scale = np.sqrt(envs.envs[0].return_rms.var)
    assert measured.policy.outputs(raw)[0, 0] == pytest.approx(
        agent.actor(torch.tensor(seen)).item(), rel=1e-4
    )
    assert measured.critic(raw, np.zeros(1)) == pytest.approx(
        scale * agent.critic(torch.tensor(seen)).item(), rel=1e-4
    )
    assert list(measured.policy.blocks) == ["actor_logstd", "actor.0", "actor.2"]


def test_a_part_of_text_is_refused_by_name():
    class Told(Cards):
        def __init__(self):
            super().__init__()
            self.observation_space = spaces.Dict(image=GRID, mission=spaces.Space(dtype=str))

    with pytest.raises(varkit.UsageError, match=r"'mission'.*FilterObservation\(env, \['image'\]\)"):
        varkit.decompose(PLAIN().policy, Told, horizon=1)
