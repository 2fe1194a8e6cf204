"""What `Report.code` needs to train as a fork did, and Stable-Baselines3 lacks."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import DiagGaussianDistribution
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from varkit.agents.inputs import LAYOUTS


class _ObservationWrapper(VecEnvWrapper):
    """Applies `observe` to every observation, an episode's last included."""

    def observe(self, observations: Any, times: np.ndarray) -> Any:
        raise NotImplementedError

    def reset(self) -> Any:
        self._times = np.zeros(self.num_envs, int)
        return self.observe(self.venv.reset(), self._times)

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        self._times += 1
        for index in np.flatnonzero(dones):
            info = infos[index]
            info["terminal_observation"] = self.observe(info["terminal_observation"], self._times[index])
        self._times[dones] = 0
        return self.observe(observations, self._times), rewards, dones, infos


class VecTimeFeature(_ObservationWrapper):
    """Appends 1 - t / horizon to each observation, as sb3-contrib's `TimeFeatureWrapper` does."""

    def __init__(self, venv: VecEnv, horizon: int) -> None:
        space: Any = venv.observation_space
        box: Any = space["observation"] if isinstance(space, spaces.Dict) else space
        low, high = np.append(box.low, 0).astype(box.dtype), np.append(box.high, 1).astype(box.dtype)
        timed: spaces.Space = spaces.Box(low, high, dtype=box.dtype)
        if isinstance(space, spaces.Dict):
            timed = spaces.Dict(list((space.spaces | {"observation": timed}).items()))
        super().__init__(venv, timed)
        self._horizon = horizon

    def observe(self, observations: Any, times: np.ndarray) -> Any:
        if isinstance(observations, dict):
            return observations | {"observation": self.observe(observations["observation"], times)}
        left = np.expand_dims(1 - times / self._horizon, -1)
        return np.concatenate([observations, left.astype(observations.dtype)], axis=-1)


class VecRetiredLayout(_ObservationWrapper):
    """Lays out the observations of a v5 MuJoCo task as its v2 and v3 did, with the zeros that v5 leaves out.

    Without `contacts`, contact forces are zero too, as they were for most agents of those versions.
    """

    def __init__(self, venv: VecEnv, env_id: str, contacts: bool) -> None:
        self._layout, self._contacts = LAYOUTS[env_id], contacts
        super().__init__(venv, spaces.Box(-np.inf, np.inf, (self._layout.size,), np.float64))

    def observe(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        layout = self._layout
        retired = np.zeros((*observations.shape[:-1], layout.size))
        retired[..., np.delete(np.arange(layout.size), layout.removed)] = observations
        if not self._contacts:
            retired[..., layout.contacts] = 0
        return retired


class VecRescaleAction(VecEnvWrapper):
    """Takes actions between -1 and 1, and stretches them to the environment's bounds."""

    def __init__(self, venv: VecEnv) -> None:
        box: Any = venv.action_space
        self._middle, self._reach = (box.high + box.low) / 2, (box.high - box.low) / 2
        super().__init__(venv, action_space=spaces.Box(-1, 1, box.shape, box.dtype))

    def reset(self) -> Any:
        return self.venv.reset()

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(self._middle + self._reach * actions)

    def step_wait(self) -> Any:
        return self.venv.step_wait()


@torch.no_grad()
def absorb_norm_obs(model: Any) -> None:
    """Changes the first layers, so that behind its new VecNormalize the model acts as it did without."""
    env, policy = model.get_vec_normalize_env(), model.policy
    networks = policy.mlp_extractor
    for layer in [*networks.policy_net, policy.action_net][0], [*networks.value_net, policy.value_net][0]:
        layer.bias += layer.weight @ torch.as_tensor(env.obs_rms.mean).to(layer.weight)
        layer.weight *= torch.as_tensor(np.sqrt(env.obs_rms.var + env.epsilon)).to(layer.weight)


@torch.no_grad()
def absorb_norm_reward(model: Any) -> None:
    """Shrinks the critic's values as the model's new VecNormalize shrinks the rewards.

    It never enlarges them, since the critic of tiny rewards is mostly error. TRPO's optimiser starts anew: it
    remembers the critic's unclipped gradients in the old units, which would hold the critic still.
    """
    env = model.get_vec_normalize_env()
    for parameter in model.policy.value_net.parameters():
        parameter /= max(float(np.sqrt(env.ret_rms.var + env.epsilon)), 1)
    if hasattr(model, "n_critic_updates"):
        model.policy.optimizer.state.clear()


class ClippedGaussianDistribution(DiagGaussianDistribution):
    """Gives a policy the `capg` estimator: an action past a bound has the probability of the whole tail.

    See Fujita and Maeda (2018), *Clipped Action Policy Gradient*, arXiv:1802.07564.
    """

    def __init__(self, action_space: spaces.Box) -> None:
        super().__init__(action_space.low.size)
        self._bounds = torch.as_tensor(np.array([action_space.low.ravel(), action_space.high.ravel()]))

    def log_prob(self, actions: torch.Tensor) -> torch.Tensor:
        normal, (low, high) = self.distribution, self._bounds.to(actions)
        z = (actions.clamp(low, high) - normal.mean) / normal.stddev
        tail = torch.special.log_ndtr(torch.where(actions <= low, z, -z))
        is_inside = (low < actions) & (actions < high)
        return torch.where(is_inside, normal.log_prob(actions), tail).sum(dim=-1)
