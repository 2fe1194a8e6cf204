"""Dynamic programming against a list of every episode of a tiny MDP."""

from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest

from varkit.problems import tabular

STATES, ACTIONS, HORIZON = 2, 3, 3
PROBLEM = tabular(states=STATES, actions=ACTIONS, horizon=HORIZON, gamma=0.8)
ONE_HOT = np.eye(STATES, dtype=np.float32)


def critic(observations, times):
    return np.cos(3 * observations[:, 0].astype(float) + times) + 1


def phi(observations, times, actions):
    return np.sin(2 * observations[:, 1].astype(float) + times + actions)


def log_policy(parameters):
    table = parameters.astype(float).reshape(STATES + 1, ACTIONS)
    logits = table[:-1] + table[-1]
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


THETA = PROBLEM.policy.parameters
PI = np.exp(log_policy(THETA))
SCORES = np.stack([log_policy(THETA + h) - log_policy(THETA - h) for h in 1e-5 * np.eye(9)], -1) / 2e-5


def episodes(state, time=0):
    """(probability, [(state, action, mean reward, next state or None), ...]) for each way to go on."""
    if state is None or time == HORIZON:
        yield 1.0, []
        return
    for action in range(ACTIONS):
        for outcome, after in enumerate([*range(STATES), None]):
            step = state, action, PROBLEM.dynamics.rewards[state, action, outcome], after
            chance = PI[state, action] * PROBLEM.dynamics.transitions[state, action, outcome]
            yield from ((chance * p, [step, *rest]) for p, rest in episodes(after, time + 1))


def all_steps(critic=None, gae_lambda=1.0, bootstrap=False):
    """A row for each step of each episode: its probability p, reward r, signal y and y's reward noise."""
    values = np.zeros((HORIZON + 1, STATES))
    for t in range(HORIZON + bootstrap if critic else 0):
        values[t] = critic(ONE_HOT, np.full(STATES, t))
    rows = []
    for first, chance in enumerate(PROBLEM.dynamics.initial):
        for p, steps in episodes(first):
            deltas = [
                r + (0 if after is None else PROBLEM.gamma * values[t + 1, after]) - values[t, s]
                for t, (s, _, r, after) in enumerate(steps)
            ]
            for t, (s, a, r, _) in enumerate(steps):
                decay = (PROBLEM.gamma * gae_lambda) ** np.arange(len(steps) - t)
                noise = PROBLEM.dynamics.reward_std**2 * decay @ decay
                rows.append((t, s, a, chance * p, r, decay @ deltas[t:], noise))
    return pd.DataFrame(rows, columns=["t", "s", "a", "p", "r", "y", "noise"])


def given(steps, values, *keys):
    """E[values | keys] at each row, for values (rows, k)."""
    groups = [steps[key].to_numpy() for key in keys]
    p = steps[["p"]].to_numpy()
    total, mass = (pd.DataFrame(x).groupby(groups).transform("sum").to_numpy() for x in (p * values, p))
    return total / mass


SIGNALS = [
    {},
    {"critic": critic, "gae_lambda": 0.6},
    {"critic": critic, "gae_lambda": 0.6, "bootstrap": True},
]


@pytest.fixture(scope="module", params=SIGNALS, ids=["return", "gae", "bootstrapped"])
def enumerated(request):
    return request.param, all_steps(**request.param)


def test_length_return_and_values():
    steps = all_steps()
    observations, times, y = ONE_HOT[steps.s], steps.t.to_numpy(), steps[["y"]].to_numpy()
    assert PROBLEM.episode_length == pytest.approx(steps.p.sum(), rel=1e-12)
    assert PROBLEM.episode_return == pytest.approx(steps.p @ steps.r, rel=1e-12)
    np.testing.assert_allclose(PROBLEM.value(observations, times), given(steps, y, "t", "s")[:, 0])
    q = PROBLEM.action_value(observations, times, steps.a.to_numpy())
    np.testing.assert_allclose(q, given(steps, y, "t", "s", "a")[:, 0])


def test_gradient(enumerated):
    signal, steps = enumerated
    episode_sum = (steps.p * steps.y).to_numpy() @ SCORES[steps.s, steps.a]
    np.testing.assert_allclose(PROBLEM.episode_length * PROBLEM.gradient(**signal), episode_sum, atol=1e-9)


@pytest.mark.parametrize("baseline", [None, "ideal-state", "optimal-state", "ideal-action", phi])
@pytest.mark.parametrize(("scale", "times"), [(1.0, range(HORIZON)), (0.3, range(1, HORIZON))])
def test_terms(enumerated, baseline, scale, times):
    signal, steps = enumerated
    steps = steps[steps.t.isin(times)]
    y, u, d = steps[["y"]].to_numpy(), SCORES[steps.s, steps.a], steps.p.to_numpy() / steps.p.sum()
    w = (u * u).sum(1, keepdims=True)
    b = {
        None: 0,
        "ideal-state": given(steps, y, "t", "s"),
        "optimal-state": given(steps, y * w, "t", "s") / given(steps, w, "t", "s"),
        "ideal-action": given(steps, y, "t", "s", "a"),
        phi: phi(ONE_HOT[steps.s], steps.t.to_numpy(), steps.a.to_numpy())[:, None],
    }[baseline]
    estimate = scale * (y - b) * u + given(steps, b * u, "t", "s")
    at_action, at_state, g = (
        given(steps, estimate, "t", "s", "a"),
        given(steps, estimate, "t", "s"),
        d @ estimate,
    )
    expected = [
        d @ ((estimate - at_action) ** 2).sum(1) + scale**2 * d @ (w[:, 0] * steps.noise),
        d @ ((at_action - at_state) ** 2).sum(1),
        d @ ((at_state - g) ** 2).sum(1),
        g @ g,
        ((g - d @ (y * u)) ** 2).sum(),
    ]
    terms = PROBLEM.terms(baseline=baseline, scale=scale, times=times, **signal)
    np.testing.assert_allclose(astuple(terms), expected, rtol=1e-8, atol=1e-14)
