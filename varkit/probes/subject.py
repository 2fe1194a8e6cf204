"""An agent in its environment, with every setting of a probe decided."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import joblib
import numpy as np
from gymnasium import spaces

from varkit.agents.agent import Agent
from varkit.agents.learners import INSTEAD
from varkit.agents.library import LibraryPolicy
from varkit.config.env_kwargs import as_recorded
from varkit.config.probes import CompareConfig, ProbeConfig, ReportConfig, TrialConfig
from varkit.core.errors import UsageError
from varkit.core.memory import require_memory
from varkit.core.seeding import named_rng
from varkit.core.threads import available_cores
from varkit.episodes.rollout import collect
from varkit.estimators import Batch
from varkit.policies import Family, Policy, emitted, family_of
from varkit.policies.held import HeldNoisePolicy
from varkit.results.formatting import listed, number
from varkit.simulators import EnvSpec, NotRestorable, Simulator, check_simulator, make_simulator, traits_of
from varkit.simulators.make import any_simulator, kind_of, remembers
from varkit.simulators.spaces import bounds_of
from varkit.updates.learner import Learner, Unforkable

DEFAULT_GAMMA, DEFAULT_LAMBDA = 0.99, 0.95
PIECE_SECONDS = 5
PARAMETER_BYTES = 80
"""About what a probe holds for each parameter of a large policy."""
WIDE, HELD_FLOATS = 512, 2**26
"""Where an observation is longer than the first, a probe holds only the second at a time."""
CONFIRMING_STEPS, CONFIRMING_EPISODES = 5000, (10, 200)
FAR = 50.0
"""An action at which every squashing has saturated."""


@dataclass(eq=False)
class Subject:
    """It can be pickled: a copy makes its own single-threaded simulator when it first needs one."""

    agent: Agent
    gamma: float
    gae_lambda: float
    horizon: int
    threads: int
    _simulator: Simulator | None = None
    _restores: bool = False
    open_ended: bool = False
    """Whether the environment ends each episode itself. `horizon` is then only a bound, and cuts nothing."""
    _other_horizon: bool = False
    """Whether the user asked for another horizon, and so for other returns than those of the training."""

    @classmethod
    def open(cls, agent: Agent, config: ProbeConfig) -> "Subject":
        require_memory(len(agent.policy.parameters), "parameters", PARAMETER_BYTES)
        if agent.env is None:
            raise UsageError(f"{agent.name} names no environment: give one with `env=`")
        spec, threads = agent.spec, config.threads or available_cores()
        if spec.time_feature and config.horizon not in (None, _own_horizon(spec)):
            raise UsageError(
                f"{agent.name} observes the time left, so another `horizon=` would change its policy"
            )
        simulator = _simulator_of(agent, config.horizon, threads)
        agent = _for_probe(agent, type(config), remembers(simulator))
        gamma = next(g for g in (config.gamma, agent.gamma, DEFAULT_GAMMA) if g is not None)
        gae_lambda = next(x for x in (config.gae_lambda, agent.gae_lambda, DEFAULT_LAMBDA) if x is not None)
        _require_fit(agent, simulator)
        subject = cls(agent, gamma, gae_lambda, simulator.horizon, threads, simulator)
        subject.open_ended = traits_of(simulator).open_ended
        subject._other_horizon = config.horizon not in (None, agent.horizon)
        return subject

    @property
    def refusal(self) -> str:
        """Why its gradient cannot be measured on independent episodes, or "". Its returns still can be."""
        return getattr(self.agent.policy, "refusal", "")

    @property
    def limit(self) -> int | None:
        """The `horizon` with which to make another simulator of this task."""
        return None if self.open_ended else self.horizon

    @property
    def simulator(self) -> Simulator:
        if self._simulator is None:
            self._simulator = _simulator_of(self.agent, self.limit)
            # A simulator's checks run at its first use. Their steps must not count towards a piece, or
            # the schedule would depend on where the pieces run.
            self._simulator.reset(np.zeros(1, int))
            if self._restores:
                self._simulator.snapshot(np.arange(1))
        return self._simulator

    def require_restorable(self) -> None:
        check_simulator(self.simulator)
        self._restores = True

    def piece_steps(self, budget: float = np.inf) -> int:
        """The steps in a piece of work: five to ten seconds' worth. No number may depend on the clock.

        A Python environment's speed is unknown, but people give a slow one a small budget.
        """
        speed = traits_of(self.simulator).nominal_speed
        return int(
            min(PIECE_SECONDS * speed if speed else np.clip(budget / 30, 10_000, 80_000), self.held_steps)
        )

    def contradiction(self, pilot: Batch, seed: int) -> str | None:
        """A sentence, if the agent does not return here what it did in training.

        A pilot that suggests so is confirmed on fresh episodes, which are the same in every probe.
        """
        record, first = self.agent.training_returns, pilot.trajectories
        if record is None or self._other_horizon or record.allows(first.episode_returns.mean()):
            return None
        count = int(np.clip(CONFIRMING_STEPS / first.lengths.mean(), *CONFIRMING_EPISODES))
        fresh = self.sample(count, named_rng(seed, "training returns")).trajectories
        return record.contradiction(fresh.episode_returns, fresh.lengths)

    @property
    def held_steps(self) -> float:
        """The most steps whose observations to hold at once, short of whole episodes and batches."""
        size = self.simulator.observation_size
        return np.inf if size <= WIDE else max(1, HELD_FLOATS // size)

    def identity(self, pilot: Batch) -> list[Any]:
        """What shows that two commands measure the same agent on the same task."""
        agent, data = self.agent, pilot.trajectories
        parts = [self.description(), agent.notes, repr((agent.batching, agent.bootstrap, agent.training))]
        parts.append(repr(agent.spec.arguments))
        parts.append(joblib.hash(agent.learner) if isinstance(agent.learner, Learner) else "")
        parts.append(
            agent.library.digest() if agent.library and isinstance(agent.learner, Unforkable) else ""
        )
        policies = [policy.parameters for policy in (agent.policy, agent.previous_policy) if policy]
        values = [np.asarray(agent.critic(data.observations, data.times))] if agent.critic else []
        episodes = [data.observations, data.actions, data.rewards, data.terminated]
        return [*parts, *policies, *values, *episodes]

    def sample(
        self, episodes: int, rng: np.random.Generator, policy: Policy | None = None, group_size: int = 1
    ) -> Batch:
        """Of the agent's policy, unless another is given."""
        policy, bounds = policy or self.agent.policy, bounds_of(self.simulator.action_space)
        data = collect(self.simulator, policy, episodes, rng, group_size=group_size)
        return Batch(data, policy, self.gamma, self.horizon, self.threads, bounds, group_size)

    def description(self) -> dict[str, Any]:
        """What a result's config records beside the probe's own settings."""
        names: dict[str, Any] = {"agent": self.agent.name, "env": self.simulator.name}
        if arguments := self.agent.spec.arguments:
            names["env_kwargs"] = as_recorded(arguments)
        return names | {"gamma": self.gamma, "gae_lambda": self.gae_lambda, "horizon": self.limit}

    def attributes(self, *notes: str) -> dict[str, Any]:
        agent = self.agent
        trained = {} if agent.train_steps is None else {"train_steps": agent.train_steps}
        changed = [
            f"This is measured with {key} = {getattr(self, key):g}, where the agent's own is {own:g}."
            for key in ("gamma", "gae_lambda", "horizon")
            if (own := getattr(agent, key)) not in (None, getattr(self, key))
        ]
        changed += _range_notes(agent.policy.family, self.simulator.action_space)
        notes = (*agent.notes, *traits_of(self.simulator).notes, *changed, *notes)
        facts = {"parameters": len(agent.policy.parameters), "simulator": kind_of(self.simulator)}
        return facts | {"notes": "\n".join(notes)} | trained

    def signal_notes(self) -> list[str]:
        """How one step's GAE, over whole episodes, differs from the signal that the agent learns from."""
        agent, batching = self.agent, self.agent.batching
        if not (batching or agent.estimator):
            return []
        ways = [] if agent.critic else ["does not use this critic, which varkit fitted"]
        if batching:
            cut = f"every {batching.n_steps:,} steps" if batching.n_steps else "at the end of each batch"
            ways.append(f"cuts its advantages {cut}")
            if batching.centred:
                ways.append("centres them")
            if batching.reward_clip < np.inf:
                ways.append(f"clips rewards at {number(batching.reward_clip)}")
        elif agent.estimator:
            if agent.training and agent.training.streams:
                ways.append("cuts its advantages at the end of each stream")
            grouped = "compares episodes that share a start state"
            ways.append(grouped if agent.estimator.group else "refits its baselines for each batch")
            if agent.estimator.standardize:
                ways.append("centres its advantages")
            if agent.estimator.capg:
                ways.append("scores the clipped action")
        return [
            "The three terms are those of plain returns, and of GAE to the end of the episode. Neither is "
            f"the agent's own signal: it {listed(ways)}. A comparison measures its own batches."
        ]

    def close(self) -> None:
        if self._simulator is not None:
            self._simulator.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_simulator": None, "threads": 1}


def _for_probe(agent: Agent, config: type, remembered: str) -> Agent:
    """Only a trial lets the library run an agent. `remembered` is what `remembers` found."""
    refusal, instead = (
        remembered or getattr(agent.policy, "refusal", ""),
        "`trial` and `report` take the live model",
    )
    if config in (TrialConfig, ReportConfig):
        is_left = remembered or isinstance(agent.policy, LibraryPolicy)
        return agent.left_to_library(refusal) if is_left else agent
    if refusal and (
        remembered or config is not CompareConfig or not isinstance(agent.policy, HeldNoisePolicy)
    ):
        raise (NotRestorable if remembered else UsageError)(f"{agent.name}: {refusal}. {instead}")
    if agent.library and isinstance(agent.learner, Unforkable):
        reason = f"{agent.learner.reason.removesuffix(INSTEAD)}So only {instead}"
        return replace(agent, library=None, learner=Unforkable(reason))
    return agent


def _simulator_of(agent: Agent, horizon: int | None, threads: int = 1) -> Simulator:
    if agent.library:  # It can play a task that remembers earlier episodes.
        return any_simulator(EnvSpec.of(agent.spec, horizon), threads)
    return make_simulator(agent.spec, horizon=horizon, threads=threads)


def _own_horizon(spec: EnvSpec) -> int:
    if spec.horizon:
        return spec.horizon
    with closing(make_simulator(spec)) as simulator:
        return simulator.horizon


def _range_notes(family: Family, space: spaces.Space) -> list[str]:
    """Many training loops stretch a tanh's or a Beta's action themselves, where varkit cannot see it."""
    if not (isinstance(space, spaces.Box) and space.is_bounded() and space.low.size == family.size):
        return []
    ends = np.sort(emitted(family, np.repeat([[-FAR], [FAR]], family.size, axis=1)), axis=0)
    low, high = space.low.ravel(), space.high.ravel()
    beyond = np.maximum(ends[0] - low, high - ends[1]) > 1e-3 * (high - low)
    if not (hasattr(family, "emit") and beyond.any()):
        return []
    i = beyond.argmax()
    return [
        f"The policy acts between {ends[0, i]:.3f} and {ends[1, i]:.3f}, where the environment takes "
        f"{low[i]:g} to {high[i]:g}. If your own loop rescales its actions, this measures another policy: "
        "add that AffineTransform to the distribution."
    ]


def _require_fit(agent: Agent, simulator: Simulator) -> None:
    policy, wanted = agent.policy, family_of(simulator.action_space)
    advice = "give the environment that it was trained in, wrappers and all, with `env=`"
    if agent.inputs not in (None, simulator.observation_size):
        frames, rest = divmod(agent.inputs or 0, simulator.observation_size)
        if agent.origin and not rest and not agent.frame_stack:
            advice += f". If it was trained under VecFrameStack, load it with `frame_stack={frames}`"
        raise UsageError(
            f"{agent.name} takes {agent.inputs} inputs, but {simulator.name} gives "
            f"{simulator.observation_size}: {advice}"
        )
    if not policy.family.fits(simulator.action_space):
        raise UsageError(
            f"{agent.name} has actions {policy.family}, but {simulator.name} needs {wanted}: {advice}"
        )
    if agent.action_bounds is not None and isinstance(space := simulator.action_space, spaces.Box):
        low, high = (np.ravel(bound) for bound in agent.action_bounds)
        if not (np.allclose(low, space.low.ravel()) and np.allclose(high, space.high.ravel())):
            raise UsageError(
                f"{agent.name} acts between {low} and {high}, but {simulator.name} has {space}: {advice}"
            )
