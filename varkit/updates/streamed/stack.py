"""The actors and critics of several forks as one array, so that one product serves them all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from varkit import networks
from varkit.networks import Layers, Tape
from varkit.policies import MLPPolicy
from varkit.updates.optimizers import Moments
from varkit.updates.streamed.dialects import Recipe
from varkit.updates.streamed.learner import Learner


@dataclass(frozen=True, eq=False)
class Stack:
    """F forks. An update changes its arrays in place. Inputs are (F, n, size), already normalised."""

    policy: MLPPolicy
    """Gives the actors' shape and family."""
    learner: Learner
    parameters: np.ndarray
    """(F, n): the policy's, then the critic's."""
    moments: Moments

    @classmethod
    def of(cls, policy: MLPPolicy, learner: Learner, forks: int) -> "Stack":
        parameters = np.concatenate([policy.parameters, learner.critic_parameters], dtype=np.float32)
        optimized = learner.critic_parameters if learner.algo == "TRPO" else parameters
        moments = learner.moments or learner.optimizer.start(len(optimized))
        stacked = {name: np.tile(x, (forks, 1)) for name, x in moments.items()}
        return cls(replace(policy, normalizer=None), learner, np.tile(parameters, (forks, 1)), stacked)

    def __getitem__(self, forks: slice) -> "Stack":
        """A view."""
        moments = {name: x[forks] for name, x in self.moments.items()}
        return replace(self, parameters=self.parameters[forks], moments=moments)

    @cached_property
    def actors(self) -> np.ndarray:
        return self.parameters[:, : len(self.policy.parameters)]

    @cached_property
    def critics(self) -> np.ndarray:
        return self.parameters[:, len(self.policy.parameters) :]

    @cached_property
    def _actor_layers(self) -> Layers:
        return self.policy.network.layers(self.actors)

    @cached_property
    def _critic_layers(self) -> Layers:
        return self.learner.critic.layers(self.critics)

    @cached_property
    def log_std(self) -> np.ndarray:
        """(F, 1, size): empty unless the actors are Gaussian."""
        return self.actors[:, None, self.policy.network.spans[-1].stop :]

    def heads(self, inputs: np.ndarray) -> np.ndarray:
        """The logits, or the means."""
        return self.policy.network.apply(self._actor_layers, inputs)

    def outputs(self, heads: np.ndarray) -> np.ndarray:
        if not self.log_std.size:
            return heads
        return np.concatenate([heads, self.log_std.repeat(heads.shape[1], axis=1)], axis=-1)

    def values(self, inputs: np.ndarray) -> np.ndarray:
        return self.learner.critic.apply(self._critic_layers, inputs)[..., 0]

    def record_actors(self, inputs: np.ndarray) -> Tape:
        return self.policy.network.record(self._actor_layers, inputs)

    def record_critics(self, inputs: np.ndarray) -> Tape:
        return self.learner.critic.record(self._critic_layers, inputs)

    def pull_actors(self, tape: Tape, cotangent: np.ndarray) -> list[np.ndarray]:
        """The parts of the gradient (F, .) of sum(cotangent * outputs)."""
        size, cotangent = tape.outputs.shape[-1], cotangent.astype(np.float32)
        parts = networks.gradient_parts(self._actor_layers, tape, np.ascontiguousarray(cotangent[..., :size]))
        return [*parts, cotangent[..., size:].sum(axis=1)]

    def pull_critics(self, tape: Tape, cotangent: np.ndarray) -> list[np.ndarray]:
        return networks.gradient_parts(self._critic_layers, tape, cotangent[..., None].astype(np.float32))


def column(recipes: Sequence[Recipe], name: str) -> np.ndarray:
    """One setting of each fork, (F, 1)."""
    return np.array([[getattr(recipe, name)] for recipe in recipes], float)
