"""How a fork of another library's agent starts: from the checkpoint or afresh, and with which scales.

`KEYS` are the changes that are no settings of the library. The code to paste makes them around `load`.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy.signal import lfilter

from varkit.config.changes import Change
from varkit.config.validation import checked
from varkit.core.errors import UsageError
from varkit.core.seeding import named_rng
from varkit.episodes.trajectories import Trajectories
from varkit.networks import Network, Normalizer, absorb
from varkit.policies import Gaussian, MLPPolicy
from varkit.updates.learner import Learner
from varkit.updates.normalizing import Running, Scaler

FIRST_COUNT = 1e-4
"""That of a new VecNormalize."""


@dataclass(frozen=True)
class _Keys:
    norm_obs: Literal[True, "absorbed"]
    """A new normaliser of observations. With "absorbed", the first layers make up for it at the start."""
    norm_reward: Literal[True]
    """A new normaliser of rewards. The critic's last layer shrinks as they do, but never grows: the critic
    of tiny rewards is mostly error."""
    rescale_actions: Literal[True]
    """The policy's -1 and 1 are the task's bounds."""
    log_std: float
    """The spread that a Gaussian policy starts with."""


KEYS = tuple(_Keys.__annotations__)


@dataclass(frozen=True)
class Rescaled(Gaussian):
    """A Gaussian whose actions the task gets as middle + reach x action."""

    middle: np.ndarray
    reach: np.ndarray

    def emit(self, actions: np.ndarray) -> np.ndarray:
        return self.middle + self.reach * actions

    def in_task_units(self, policy: MLPPolicy) -> MLPPolicy:
        """The plain Gaussian policy that acts as this one does."""
        plain = replace(policy, family=Gaussian(self.size), parameters=policy.parameters.copy())
        weight, bias = plain.layers[-1]
        weight *= self.reach
        bias[:] = self.emit(bias)
        plain.log_std[:] += np.log(self.reach)
        return plain


@dataclass(frozen=True, eq=False)
class Start:
    """The default starts from the checkpoint, and allows none of `KEYS` but `log_std`."""

    afresh: bool = False
    observations: Running | None = None
    returns: Running | None = None
    """What new normalisers start from. None where the agent cannot be given one."""
    bounds: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def of(cls, pilot: Trajectories, scaler: Scaler, **fields: Any) -> "Start":
        """With the statistics of the agent's episodes, for each normaliser that it lacks."""
        episodes = np.split(pilot.rewards, pilot.offsets[1:-1])
        sums = np.concatenate([lfilter([1], [1, -scaler.gamma], rewards) for rewards in episodes])
        returns = Running(np.array(sums.mean()), np.array(sums.var() or 1.0), float(len(sums)))
        return cls(
            observations=None if scaler.observations else statistics_of(pilot.observations),
            returns=None if scaler.returns else returns,
            **fields,
        )

    def checked(self, policy: MLPPolicy, change: Change) -> Change:
        """The part of `change` that is in `KEYS`."""
        own = {key: checked(_Keys, key, change[key]) for key in KEYS if key in change}
        is_gaussian = isinstance(policy.family, Gaussian)
        is_bounded = self.bounds is not None and (np.abs(self.bounds) < 1e30).all()
        needs = {
            "norm_obs": (self.observations, "flat Box observations with no normaliser or frame stack yet"),
            "norm_reward": (self.returns, "rewards that are not normalised yet"),
            "rescale_actions": (is_gaussian and is_bounded, "continuous actions with finite bounds"),
            "log_std": (is_gaussian, "continuous actions"),
        }
        for key in own:
            if not needs[key][0]:
                raise UsageError(f"{key} needs {needs[key][1]}")
        if self.afresh and "norm_obs" in own:
            own["norm_obs"] = True
        return own

    def scaler(self, own: Scaler, change: Change) -> Scaler:
        """The agent's `own`, with the normalisers that the change adds."""
        observations = self.observations if "norm_obs" in change else own.observations
        returns = self.returns if "norm_reward" in change else own.returns
        if self.afresh:
            observations, returns = observations and _new(observations, own.frames), returns and _new(returns)
        return replace(own, observations=observations, returns=returns)

    def family(self, policy: MLPPolicy, change: Change) -> Any:
        if "rescale_actions" not in change or self.bounds is None:
            return policy.family
        low, high = self.bounds
        return Rescaled(len(low), (high + low) / 2, (high - low) / 2)

    def parameters(self, policy: MLPPolicy, learner: Learner, change: Change, seed: int) -> np.ndarray:
        """The policy's, and then the critic's."""
        actor, critic = policy.parameters.copy(), learner.critic_parameters.copy()
        log_std = actor[policy.network.spans[-1].stop :]
        if self.afresh:
            rng = named_rng(seed, "initialisation")
            _initialize(policy.network, actor, 0.01, learner.orthogonal, rng)
            _initialize(learner.critic, critic, 1.0, learner.orthogonal, rng)
            log_std[:] = learner.log_std_init
        if change.get("norm_obs") == "absorbed" and self.observations:
            mean, var, _ = self.observations
            old, new = (
                Normalizer(0 * mean, 1 + 0 * var),
                Normalizer(mean, np.sqrt(var + learner.scaler.epsilon)),
            )
            absorb(policy.network.layers(actor)[0], old, new)
            absorb(learner.critic.layers(critic)[0], old, new)
        if "norm_reward" in change and self.returns and not self.afresh:
            critic[learner.critic.spans[-1]] /= max(np.sqrt(self.returns.var + learner.scaler.epsilon), 1)
        if "log_std" in change:
            log_std[:] = change["log_std"]
        return np.concatenate([actor, critic])


def statistics_of(observations: np.ndarray) -> Running:
    """A column that has not varied yet keeps its scale, in case it does."""
    running = Running.of(observations.astype(float))
    return running._replace(var=np.where(running.var > 1e-12, running.var, 1))


def _new(running: Running, frames: int = 1) -> Running:
    """As in a new VecNormalize. Columns that it leaves alone, and muted ones, stay as they are."""
    samples, alone = running.samples, np.ndim(running.samples) > 0 and np.isinf(running.samples)
    # The simulator pads stacked frames with the old mean. At so small a count it has no other effect.
    mean = np.where(alone | (frames > 1), running.mean, 0.0)
    var = np.where(alone | np.isinf(running.var), running.var, 1.0)
    return Running(mean, var, np.where(alone, samples, FIRST_COUNT) if np.ndim(samples) else FIRST_COUNT)


def _initialize(
    network: Network, parameters: np.ndarray, last_gain: float, orthogonal: bool, rng: np.random.Generator
) -> None:
    """In place, as Stable-Baselines3 and CleanRL do; or without `orthogonal`, as `torch.nn.Linear` does."""
    gains = [2**0.5] * len(network.activations) + [last_gain]
    for (weight, bias), gain in zip(network.layers(parameters), gains, strict=True):
        if orthogonal:
            left, _, right = np.linalg.svd(rng.standard_normal(weight.shape), full_matrices=False)
            weight[:], bias[:] = gain * left @ right, 0
        else:
            limit = len(weight) ** -0.5
            weight[:], bias[:] = (rng.uniform(-limit, limit, x.shape) for x in (weight, bias))
