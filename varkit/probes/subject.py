"""An agent in its environment, with every setting of a probe decided."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from varkit.agent import Agent
from varkit.config import ProbeConfig
from varkit.errors import UsageError
from varkit.estimators import Batch
from varkit.policies import MLPPolicy, family_of
from varkit.rollout import collect
from varkit.simulators import EnvSource, Simulator, make_simulator
from varkit.threads import available_cores

DEFAULT_GAMMA, DEFAULT_LAMBDA = 0.99, 0.95


@dataclass(eq=False)
class Subject:
    """It can be pickled: a copy makes its own single-threaded simulator when it first needs one."""

    agent: Agent
    gamma: float
    gae_lambda: float
    horizon: int
    threads: int
    _simulator: Simulator | None = None

    @classmethod
    def open(cls, agent: Agent, config: ProbeConfig) -> "Subject":
        if agent.env is None:
            raise UsageError(f"{agent.name} names no environment: give one with --env (env= in Python)")
        horizon, threads = config.horizon or agent.horizon, config.threads or available_cores()
        if agent.time_feature and config.horizon not in (None, agent.horizon or _time_limit(agent.env)):
            raise UsageError(
                f"{agent.name} observes the time left, so another horizon would change its policy"
            )
        simulator = make_simulator(
            agent.env, horizon=horizon, threads=threads, time_feature=agent.time_feature
        )
        gamma = next(g for g in (config.gamma, agent.gamma, DEFAULT_GAMMA) if g is not None)
        gae_lambda = next(x for x in (config.gae_lambda, agent.gae_lambda, DEFAULT_LAMBDA) if x is not None)
        _require_fit(agent, simulator)
        return cls(agent, gamma, gae_lambda, simulator.horizon, threads, simulator)

    @property
    def simulator(self) -> Simulator:
        if self._simulator is None:
            assert self.agent.env is not None
            self._simulator = make_simulator(
                self.agent.env, horizon=self.horizon, time_feature=self.agent.time_feature
            )
        return self._simulator

    def sample(self, episodes: int, rng: np.random.Generator) -> Batch:
        data = collect(self.simulator, self.agent.policy, episodes, rng)
        return Batch(data, self.agent.policy, self.gamma, self.horizon, self.threads)

    def description(self) -> dict[str, Any]:
        """What a result's config records beside the probe's own settings."""
        names = {"agent": self.agent.name, "env": self.simulator.name}
        return names | {"gamma": self.gamma, "gae_lambda": self.gae_lambda, "horizon": self.horizon}

    def attributes(self) -> dict[str, Any]:
        agent = self.agent
        trained = {} if agent.train_steps is None else {"train_steps": agent.train_steps}
        return {"parameters": len(agent.policy.parameters), "notes": "\n".join(agent.notes)} | trained

    def close(self) -> None:
        if self._simulator is not None:
            self._simulator.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_simulator": None, "threads": 1}


def _time_limit(env: EnvSource) -> int:
    with closing(make_simulator(env)) as simulator:
        return simulator.horizon


def _require_fit(agent: Agent, simulator: Simulator) -> None:
    policy, wanted = agent.policy, family_of(simulator.action_space)
    advice = "give the environment that it was trained in, wrappers and all, with --env (env= in Python)"
    if isinstance(policy, MLPPolicy) and policy.network.sizes[0] != simulator.observation_size:
        raise UsageError(
            f"{agent.name} takes {policy.network.sizes[0]} inputs, but {simulator.name} gives "
            f"{simulator.observation_size}: {advice}"
        )
    if policy.family != wanted:
        raise UsageError(
            f"{agent.name} has actions {policy.family}, but {simulator.name} needs {wanted}: {advice}"
        )
    if agent.action_bounds is not None and isinstance(space := simulator.action_space, spaces.Box):
        low, high = (np.ravel(bound) for bound in agent.action_bounds)
        if not (np.allclose(low, space.low.ravel()) and np.allclose(high, space.high.ravel())):
            raise UsageError(
                f"{agent.name} acts between {low} and {high}, but {simulator.name} has {space}: {advice}"
            )
