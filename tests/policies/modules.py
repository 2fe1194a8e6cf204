"""Torch policies in the shapes that people write, each with its distribution worked out apart from varkit."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical, Normal

import varkit

VECTOR, TWO, REAL = spaces.Box(-2, 2, (3,)), spaces.Discrete(2), spaces.Box(-np.inf, np.inf, (1,))
GRID = spaces.Box(0, 10, (7, 7, 3), np.uint8)
PARTS = spaces.Dict(position=spaces.Box(-1, 1, (2,)), facing=spaces.Discrete(4, start=1))
PAIR = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)])


def mlp(inputs=3, outputs=2):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))


class Module(nn.Module):
    """The given layers and parameters, and `code(self, x)` as its forward pass."""

    def __init__(self, code, **parts):
        super().__init__()
        self.code = code
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.code(self, x)


def logits(code, **parts):
    return Module(lambda self, x: Categorical(logits=code(self, x)), **parts)


def over(body):
    return logits(lambda self, x: self.body(x), body=body)


class CleanRL(nn.Module):
    def __init__(self, continuous):
        super().__init__()
        self.critic, self.actor = mlp(3, 1), mlp(3, 1 if continuous else 2)
        self.actor_logstd = nn.Parameter(torch.full((1, 1), -0.3)) if continuous else None

    def spread(self, x):
        if self.actor_logstd is None:
            return Categorical(logits=self.actor(x))
        mean = self.actor(x)
        return Normal(mean, self.actor_logstd.expand_as(mean).exp())

    def get_value(self, x):
        return self.critic(x)

    def get_action_and_value(self, x, action=None):
        probs = self.spread(x)
        action = probs.sample() if action is None else action
        log_prob, entropy = (y.reshape(len(x), -1).sum(1) for y in (probs.log_prob(action), probs.entropy()))
        return action, log_prob, entropy, self.critic(x)


@dataclass
class Case:
    policy: Any
    net: nn.Module | None = None
    """Holds the parameters. By default, the policy."""
    direct: Any = None
    """From a batch of one observation to its distribution. By default, the policy."""
    value: Any = None
    space: spaces.Space = field(default_factory=lambda: VECTOR)
    actions: spaces.Space = field(default_factory=lambda: TWO)
    prepare: Any = None
    """From one of the environment's observations to that batch. By default, flattened float32."""

    def __post_init__(self):
        self.net = self.policy if self.net is None else self.net
        self.direct = self.direct or self.policy
        self.prepare = self.prepare or (lambda x: batch(spaces.flatten(self.space, x)))


def batch(x, dtype=torch.float32):
    return torch.tensor(np.array([x]), dtype=dtype)


def with_value():
    def code(self, x):
        features = self.trunk(x).tanh()
        return Categorical(logits=self.head(features)), self.worth(features).squeeze()

    net = Module(code, trunk=nn.Linear(3, 5), worth=nn.Linear(5, 1), head=nn.Linear(5, 2))
    return Case(net, direct=lambda x: net(x)[0], value=lambda x: net(x)[1])


def cleanrl(continuous=False):
    net = CleanRL(continuous)
    return Case(net, direct=net.spread, value=net.critic, actions=REAL if continuous else TWO)


def keeping():
    def code(self, x):
        self.latest = self.body(x)
        self.history.append(Categorical(logits=self.latest))
        return self.history[-1]

    (net := Module(code, body=mlp(), history=[]))(torch.ones(2, 3))
    return Case(net)


def double():
    return Case(over(mlp()).double(), prepare=lambda x: batch(x, torch.float64))


def branching():
    def code(self, x):
        return torch.stack([self.left(row) if row[0] < 0 else self.right(row) for row in x])

    return Case(logits(code, left=mlp(), right=mlp()))


def one_at_a_time():
    return Case(logits(lambda self, x: self.body(x if x[:, 0] > 0 else -x).squeeze(), body=mlp()))


def normed():
    layers = nn.Linear(3, 5), nn.LayerNorm(5), nn.ReLU(inplace=True), nn.Linear(5, 5), nn.ELU(inplace=True)
    return Case(over(nn.Sequential(*layers, nn.Linear(5, 2, bias=False))))


def regularized():
    net = over(nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Linear(5, 2)))
    net(torch.randn(9, 3))
    first, norm, _, last = net.body

    def direct(x):
        scaled = (first(x) - norm.running_mean) / (norm.running_var + norm.eps).sqrt()
        return Categorical(logits=last(scaled * norm.weight + norm.bias))

    return Case(net, direct=direct)


def function():
    net, temperature = mlp(), torch.tensor(1.5, requires_grad=True)

    def act(x):
        return Categorical(logits=net(x / 2) / temperature)

    named = nn.ParameterDict({"temperature": nn.Parameter(temperature)})
    temperature = named["temperature"]
    return Case(varkit.TorchPolicy(act, [temperature, *net.parameters()]), nn.ModuleList([named, net]), act)


def of_dict():
    def code(self, x):
        return self.body(torch.cat([x["position"], self.table(x["facing"])], dim=1))

    return Case(
        logits(code, table=nn.Embedding(5, 2), body=mlp(4)),
        space=PARTS,
        prepare=lambda x: {"position": batch(x["position"]), "facing": batch(x["facing"], torch.int64)},
    )


def of_tuple():
    net = logits(lambda self, x: self.body(torch.column_stack(x)), body=mlp())
    return Case(net, space=PAIR, prepare=lambda x: tuple(map(batch, x)))


def convolving():
    body = nn.Sequential(nn.Conv2d(3, 2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(18, 2))
    return Case(
        logits(lambda self, x: self.body(x.permute(0, 3, 1, 2) / 10), body=body), space=GRID, prepare=batch
    )


def embedding(space=GRID):
    body = nn.Sequential(nn.Embedding(11, 2), nn.Flatten(), nn.Linear(2 * int(np.prod(space.shape)), 2))
    return Case(over(body), space=space, prepare=lambda x: batch(x, torch.int64))


def flat(space):
    return Case(over(mlp(spaces.flatdim(space))), space=space)
