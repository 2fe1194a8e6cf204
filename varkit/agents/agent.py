"""A policy together with what is known about how it was trained."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from varkit.agents.history import TrainingReturns
from varkit.agents.library import Library, LibraryPolicy
from varkit.agents.model import Part
from varkit.config.settings import TrainConfig
from varkit.episodes.returns import Critic
from varkit.episodes.streams import Batching
from varkit.estimators import PolicyGradient
from varkit.policies import MLPPolicy, Policy
from varkit.policies.held import HeldNoisePolicy
from varkit.simulators import EnvSource, EnvSpec
from varkit.simulators.wrappers import FrameStack
from varkit.updates import Iterate
from varkit.updates.learner import Learner, Unforkable
from varkit.updates.normalizing import Scaler


@dataclass(frozen=True, eq=False)
class Origin:
    """An agent as its own library has it, before varkit fits it to the task. The code to paste needs this."""

    inputs: int
    """The size of its networks' input."""
    scaler: Scaler
    """Its normaliser, in the library's order of columns."""
    parts: tuple[Part, ...]
    """The entries of a Dict that those columns hold."""
    normalizer_file: Path | None
    """A file from which `VecNormalize.load` gives that normaliser."""
    unportable: tuple[str, ...]
    """The entries of its zip that another version of Python or of Stable-Baselines3 may fail to load."""


@dataclass(frozen=True, eq=False, repr=False)
class Agent:
    """A policy, with its environment and what is known about its training. Every probe takes one.

    `load_agent` returns it, with None in each field that the source does not give. Build one yourself to
    give a policy its settings once, and change one with `dataclasses.replace`.

    Examples:
        >>> from varkit.problems import tabular
        >>> agent = Agent(tabular().policy, "example", "varkit/Tabular-v0", horizon=3, gamma=0.9)
        >>> agent.env, agent.horizon
        ('varkit/Tabular-v0', 3)
    """

    policy: Policy
    """From observations to a distribution over actions."""
    name: str
    """What messages and results call it."""
    env: EnvSource | None = None
    """A Gymnasium id, or a function that makes the environment."""
    time_feature: bool = False
    """Whether the policy's input ends with 1 - t / horizon, which the simulator must append."""
    horizon: int | None = None
    """The most steps in an episode. None means the environment's time limit."""
    gamma: float | None = None
    """The discount that it was trained with."""
    gae_lambda: float | None = None
    """The lambda of its GAE."""
    batch_steps: int | None = None
    """The environment steps behind one update."""
    critic: Critic | None = None
    """(observations, time steps) -> values, in the environment's own reward units. It can be pickled."""
    bootstrap: bool = False
    """Whether the agent adds its critic's value where the time limit cuts an episode."""
    train_steps: int | None = None
    """The environment steps that it has been trained for."""
    previous_policy: Policy | None = None
    """The policy one update earlier."""
    estimator: PolicyGradient | None = None
    """The estimator of a varkit run, with its fitted baselines."""
    training: TrainConfig | None = None
    """The config of a varkit run."""
    action_bounds: tuple[np.ndarray, np.ndarray] | None = None
    """The low and high ends of the continuous actions in training. Other bounds mean another task."""
    notes: tuple[str, ...] = ()
    """What the user should know about how the agent was read, such as a retired id that was mapped."""
    batching: Batching | None = None
    """How the agent's library forms a batch. None for a varkit run, whose `training` says that."""
    learner: Learner | Iterate | Unforkable | None = None
    """What a trial needs to train it on: its settings, critic, optimiser state and running statistics."""
    origin: Origin | None = None
    """What it takes to load the agent in its own library again."""
    frame_stack: FrameStack | None = None
    """How the simulator must stack observations for the policy."""
    training_returns: TrainingReturns | None = None
    """What its last episodes of training returned. A probe says so if it measures something else."""

    library: Library | None = None
    """A copy of a live model. Where `learner` will not do, the library itself trains the forks."""

    def __post_init__(self) -> None:
        # `env` may be a whole spec. Its parts then go to their own fields, where `replace` can change each.
        spec = self.spec
        vars(self).update(
            env=spec.source,
            horizon=spec.horizon,
            time_feature=spec.time_feature,
            frame_stack=spec.frame_stack,
        )

    @property
    def spec(self) -> EnvSpec:
        """`env`, `horizon`, `time_feature` and `frame_stack` as one value."""
        spec = EnvSpec.of(self.env, self.horizon, self.time_feature)
        return replace(spec, frame_stack=self.frame_stack or spec.frame_stack)

    @property
    def inputs(self) -> int | None:
        """The size of the observations that its policy takes, where that is known."""
        policy = self.policy.mean if isinstance(self.policy, HeldNoisePolicy) else self.policy
        if isinstance(policy, MLPPolicy):
            return policy.network.sizes[0]
        return policy.derivatives.sample.shape[1] if hasattr(policy, "derivatives") else None

    def left_to_library(self, reason: str) -> "Agent":
        """With only its returns to measure, and only the library to train it."""
        assert self.library is not None
        policy: Any = LibraryPolicy(
            self.library, self.spec, self.policy.family, self.policy.parameters, reason
        )
        return replace(self, policy=policy, critic=None, learner=Unforkable(reason))

    def __repr__(self) -> str:
        policy, batching = self.policy, self.batching
        layers = f" {'-'.join(map(str, policy.network.sizes))}" if isinstance(policy, MLPPolicy) else ""
        batch = f"{self.batch_steps:,} steps" if self.batch_steps else "unknown"
        if batching and batching.n_envs and batching.n_steps:
            batch = f"{batching.n_envs:,} x {batching.n_steps:,} steps"
        rows = {
            "env": self.spec,
            "policy": f"{type(policy).__name__}{layers}, {len(policy.parameters):,} parameters",
            "gamma": "unknown" if self.gamma is None else f"{self.gamma:g}",
            "gae_lambda": "unknown" if self.gae_lambda is None else f"{self.gae_lambda:g}",
            "batch": batch,
            "critic": "none" if self.critic is None else "its own",
        }
        if self.notes:
            rows["notes"] = f"{len(self.notes)}, in .notes"
        return "\n".join([f"Agent {self.name!r}", *(f"  {key:<12}{text}" for key, text in rows.items())])
