"""An `Agent` from a policy in any form that users have."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from varkit.agents.arguments import in_environment
from varkit.agents.load import is_series, load_agent
from varkit.agents.record import Agent
from varkit.agents.series import find_checkpoints
from varkit.core.errors import UsageError
from varkit.core.seeding import stream
from varkit.core.threads import serial_blas
from varkit.episodes.returns import Critic
from varkit.episodes.rollout import collect
from varkit.policies import Policy
from varkit.policies.function import TorchPolicy
from varkit.simulators import EnvSource, make_simulator
from varkit.simulators.timed import TimedSimulator

TRIAL_EPISODES, TRIAL_STEPS = 4, 16
"""The episodes, and the most steps of each, on whose observations a torch policy is checked."""


class Unreadable(NamedTuple):
    """Stands in a folder's series for a checkpoint that cannot be loaded."""

    error: UsageError


def load_series(folder: str | Path, **loading: Any) -> list[Agent | Unreadable]:
    """Each checkpoint of a folder, as `load_agent` reads it. One bad file spares the others."""
    agents: list[Agent | Unreadable] = []
    for path in find_checkpoints(folder):
        try:
            agents.append(load_agent(path, **loading))
        except UsageError as error:
            agents.append(Unreadable(error))
    return agents


def as_agents(
    policy: Any, env: EnvSource | None, horizon: int | None, critic: Critic | None
) -> list[Agent | Unreadable]:
    if is_series(policy):
        policy, env = load_series(policy, env=env), None
    sources = policy if isinstance(policy, list | tuple) else [policy]
    if not sources:
        raise UsageError("the list of agents is empty")
    agents = [x if isinstance(x, Unreadable) else as_agent(x, env, horizon, critic) for x in sources]
    # Results line up only if all have the same rows, and a run's first checkpoint has no critic yet.
    if all(isinstance(x, Unreadable) or x.critic for x in agents):
        return agents
    return [x if isinstance(x, Unreadable) else replace(x, critic=None) for x in agents]


def as_agent(
    policy: Any, env: EnvSource | None, horizon: int | None = None, critic: Critic | None = None
) -> Agent:
    if isinstance(policy, Agent):
        agent = in_environment(policy, env)
        agent = _adopted(agent, horizon) if _is_torch(agent.policy) else agent
    elif isinstance(policy, Policy):
        agent = Agent(policy, type(policy).__name__, env)
    elif _is_torch(policy):
        name = policy.name if isinstance(policy, TorchPolicy) else type(policy).__name__
        agent = _adopted(Agent(policy, name, env), horizon)
    elif callable(policy):
        raise UsageError("a function needs its parameters: pass `varkit.TorchPolicy(function, parameters)`")
    else:
        agent = load_agent(policy, env=env)
    return agent if critic is None else replace(agent, critic=critic, bootstrap=False)


def _is_torch(policy: object) -> bool:
    return isinstance(policy, TorchPolicy) or hasattr(policy, "named_parameters")


def _adopted(agent: Agent, horizon: int | None) -> Agent:
    """With a checked copy of its torch policy, and the critic that comes with that."""
    from varkit.policies.module import ModulePolicy  # Only this path needs torch, which is slow to import.

    if agent.env is None:
        raise UsageError("a torch module names no environment: give one with `env=`")
    _require_normalizer(agent)
    with serial_blas(), closing(make_simulator(agent.spec, horizon=horizon)) as simulator:
        spaces = getattr(simulator, "observation_space", None), simulator.action_space
        policy = ModulePolicy.wrap(agent.policy, simulator.reset(np.arange(TRIAL_EPISODES)), *spaces)
        if policy.family.fits(simulator.action_space):
            # First observations are often all the same, and would pass any check.
            short = TimedSimulator(simulator, min(simulator.horizon, TRIAL_STEPS), False)
            seen = collect(short, policy, TRIAL_EPISODES, stream(0, "adoption")).observations
            policy = ModulePolicy.wrap(agent.policy, seen, *spaces)
    return replace(
        agent, policy=policy, critic=agent.critic or policy.critic, notes=agent.notes + policy.notes
    )


def _require_normalizer(agent: Agent) -> None:
    """An env function may add the wrappers itself, and a log deviation that is still 0 is untrained."""
    log_std = getattr(agent.policy, "actor_logstd", None)
    bare = agent.spec.id and not agent.spec.id.lower().startswith("varkit/")
    if bare and log_std is not None and log_std.any() and hasattr(agent.policy, "get_action_and_value"):
        raise UsageError(
            "CleanRL's continuous script trains behind NormalizeObservation and NormalizeReward, and the "
            f"agent holds neither. On a bare {agent.spec.id} it would be another policy: apply their "
            "statistics in a function, and pass `varkit.TorchPolicy(function, agent)`. If it was trained "
            "without them, pass `varkit.TorchPolicy(agent)`"
        )
