"""Small SB3 agents, and ways to put them on disk."""

import io
import json
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from varkit.agents import load_agent


def _train(env="Pendulum-v1", algorithm=PPO, normalize=None, wrapper=None, callback=None, **policy):
    """64 steps of training, then noise on every weight, so that none is at a special value."""
    venv = make_vec_env(env, 2, seed=0, wrapper_class=wrapper)
    if normalize is not None:
        venv = VecNormalize(venv, **normalize)
    options = {PPO: {"batch_size": 32, "n_epochs": 1}}.get(algorithm, {})
    if algorithm.__name__ == "TRPO":
        options = {"batch_size": 32, "n_critic_updates": 1, "cg_max_steps": 2}
    policy = {"net_arch": [8, 8], "ortho_init": False} | policy
    model = algorithm(
        "MlpPolicy", venv, n_steps=16, gamma=0.97, gae_lambda=0.9, seed=0, policy_kwargs=policy, **options
    )
    model.learn(64, callback=callback)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def _save(model, folder, statistics="vecnormalize.pkl"):
    model.save(folder / "model.zip")
    if statistics and model.get_vec_normalize_env():
        model.get_vec_normalize_env().save(folder / statistics)
    return folder / "model.zip"


def _save_zoo(model, folder, env="Pendulum-v1", args=None, **config):
    (folder / env).mkdir()
    model.save(folder / f"{env}.zip")
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().save(folder / env / "vecnormalize.pkl")
        config = {"normalize": True} | config
    args = {"algo": "ppo", "env": env, "env_kwargs": None} | (args or {})
    for name, settings in {"args": args, "config": config | {"policy": "MlpPolicy"}}.items():
        (folder / env / f"{name}.yml").write_text(yaml.dump(OrderedDict(settings)))
    return folder


def _rewrite(path, data=None, weights=None, **members):
    """Change entries of a zip's `data`, its weights, or whole members."""
    with zipfile.ZipFile(path) as archive:
        content = {name: archive.read(name) for name in archive.namelist()} | members
    content["data"] = json.dumps(json.loads(content["data"]) | (data or {}))
    if weights is not None:
        torch.save(weights, buffer := io.BytesIO())
        content["policy.pth"] = buffer.getvalue()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in content.items():
            archive.writestr(name, member)


def _assert_matches(agent, model, raw=None, ours=None):
    """Log-probabilities, values and the gradient, against SB3's. varkit sees `ours` in place of `raw`."""
    rng = np.random.default_rng(0)
    if raw is None:
        raw = 3 * rng.standard_normal((50, *model.observation_space.shape), np.float32)
    wrapper = model.get_vec_normalize_env()
    inputs = torch.as_tensor(wrapper.normalize_obs(raw) if wrapper else raw)
    observations = raw if ours is None else ours
    policy, jacobian = agent.policy, agent.policy.linearize(observations)
    actions = policy.family.sample(jacobian.outputs, policy.family.noise(rng, len(raw)))
    weights = rng.standard_normal(len(raw))

    values, log_probs, _ = model.policy.evaluate_actions(inputs, torch.as_tensor(actions))
    ours_log_probs = policy.family.log_prob(policy.outputs(observations), actions)
    np.testing.assert_allclose(ours_log_probs, log_probs.detach(), atol=2e-5)
    values = values.detach().numpy()[:, 0]
    values = wrapper.unnormalize_reward(values) if wrapper else values
    ours_values = agent.critic(observations, np.zeros(len(raw)))
    np.testing.assert_allclose(ours_values, values, atol=1e-5 * np.abs(values).max())

    model.policy.zero_grad()
    (torch.as_tensor(weights) * log_probs).sum().backward()
    used = {name: p.grad.numpy().T for name, p in model.policy.named_parameters() if p.grad is not None}
    expected = [used[name] for name in sorted(used, key=lambda name: name == "log_std")]
    if ours is not None and raw.ndim == 2:
        expected[0] = expected[0][expected[0].any(axis=1)]
    gradient = jacobian.pullback(weights[:, None] * policy.family.score(jacobian.outputs, actions))
    if ours is not None and raw.ndim == 2:
        first = gradient[: policy.layers[0][0].size].reshape(policy.layers[0][0].shape)
        gradient = np.append(first[first.any(axis=1)], gradient[first.size :])
    expected = np.concatenate([part.ravel() for part in expected])
    np.testing.assert_allclose(gradient, expected, atol=1e-5 * np.abs(expected).max())


def _assert_steps_alike(agent, model, env):
    """A step of the learner's optimiser against one of SB3's, which changes `model`.

    Each parameter's gradient is a function of its value, so the test needs to know no layout.
    """
    learner, critic_only = agent.learner, agent.learner.algo == "TRPO"

    def vector(agent):
        parts = [agent.policy.parameters, agent.learner.critic_parameters]
        return np.concatenate(parts[critic_only:])

    for name, parameter in model.policy.named_parameters():
        parameter.grad = None if critic_only and "value" not in name else torch.sin(9 * parameter.data) / 100
    model.policy.optimizer.param_groups[0]["lr"] = 0.1
    model.policy.optimizer.step()
    ours, moments = vector(agent), {key: value.copy() for key, value in learner.moments.items()}
    learner.optimizer.step(ours, np.sin(9 * ours) / 100, moments, 0.1)
    np.testing.assert_allclose(ours, vector(load_agent(model, env=env)), rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="session")
def assert_steps_alike():
    return _assert_steps_alike


@pytest.fixture(scope="session")
def train():
    return _train


@pytest.fixture(scope="session")
def plain():
    return _train()


@pytest.fixture(scope="session")
def normalized():
    return _train(normalize={})


@pytest.fixture
def save():
    return _save


@pytest.fixture
def save_zoo():
    return _save_zoo


@pytest.fixture
def rewrite():
    return _rewrite


@pytest.fixture
def assert_matches():
    """Where the layouts differ, rows of the first layer with no gradient are left out on both sides."""
    return _assert_matches
