"""The simulator for any Gymnasium environment: one copy a slot, stepped in a loop."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import gymnasium
import numpy as np
from gymnasium import spaces

from varkit.errors import RunError, UsageError
from varkit.simulators.instance import Instance, Method, State
from varkit.simulators.physics import describe_fault, in_range
from varkit.simulators.protocol import NotRestorable, Transition
from varkit.simulators.spaces import check_spaces, flat_dtype, flatten, native_actions
from varkit.simulators.trial import Trial


@dataclass(frozen=True)
class Reseed:
    """The point in a history at which a restore changed the noise."""

    seed: int


@dataclass(frozen=True)
class Snapshot:
    observation: np.ndarray
    elapsed: int
    state: State | None
    """The copied state; without one, restoring replays the history."""
    history: tuple[Any, ...]
    """The episode's seed, then each action and `Reseed` in turn."""


class GeneralSimulator:
    """A `Simulator` that restores by copying where a trial shows that to be exact, and else by replay."""

    def __init__(self, name: str, make: Callable[[], Any], first: gymnasium.Env, horizon: int) -> None:
        check_spaces(name, first.observation_space, first.action_space)
        self.name, self.horizon, self.steps = name, horizon, 0
        self._make, self._space = make, first.observation_space
        self.action_space: spaces.Box | spaces.Discrete = deepcopy(first.action_space)  # type: ignore[assignment]
        self.observation_size, self._dtype = spaces.flatdim(self._space), flat_dtype(self._space)
        self.hidden_state = bool(first.metadata.get("hidden_state"))
        self._made = WeakValueDictionary({id(first.unwrapped): first.unwrapped})
        self._instances = [Instance(first)]
        for layer in self._instances[0].layers.values():
            if getattr(layer, "update_running_mean", False):
                raise NotRestorable(
                    f"{type(layer).__name__} on {name} keeps updating its statistics, so an episode would "
                    "depend on the ones before it. Remove the wrapper, or load trained statistics into it "
                    "and set its `update_running_mean = False`"
                )
        # Each MuJoCo copy holds a model of several megabytes; more of the others would miss the cache.
        self.capacity = 128 if self._instances[0].models else 256
        self._instances.append(self._new_instance())
        self._histories: list[list[Any]] = [[] for _ in range(self.capacity)]
        self._elapsed = np.zeros(self.capacity, int)
        self._observations = np.zeros((self.capacity, self.observation_size), self._dtype)

    def _new_instance(self) -> Instance:
        env = self._make()
        if id(env.unwrapped) in self._made:
            raise UsageError(
                f"the env function returns the same {self.name} each time, and varkit needs separate "
                "copies: make the environment inside the function"
            )
        self._made[id(env.unwrapped)] = env.unwrapped
        return Instance(env)

    @cached_property
    def _method(self) -> Method | None:
        trial = Trial(self._new_instance, self.action_space, self.horizon)
        method = trial.choose(self._instances[0])
        self.steps += trial.steps
        return method

    @property
    def replays(self) -> bool:
        """The first use of this or of `snapshot` runs the trial, whose steps are counted."""
        return self._method is None

    @replays.setter
    def replays(self, replays: bool) -> None:
        """True forces replay from here on, for state that the trial would not notice."""
        if replays:
            self._method = None

    def _claim(self, count: int) -> None:
        if count > self.capacity:
            raise ValueError(f"{count} slots asked of a simulator that holds {self.capacity}")
        while len(self._instances) < count:
            self._instances.append(self._new_instance())

    def _start(self, slot: int, seed: int) -> Any:
        if self._instances[slot].worn:
            self._instances[slot].env.close()
            self._instances[slot] = self._new_instance()
        return self._instances[slot].reset(seed)

    def _flatten(self, observations: Sequence[Any]) -> np.ndarray:
        return flatten(self._space, observations, self.observation_size, self._dtype)

    def reset(self, seeds: np.ndarray) -> np.ndarray:
        count = len(seeds)
        self._claim(count)
        starts = np.asarray(seeds).tolist()
        observations = self._flatten([self._start(slot, seed) for slot, seed in enumerate(starts)])
        self._histories[:count] = [[seed] for seed in starts]
        self._observations[:count], self._elapsed[:count] = observations, 0
        return observations

    def step(self, slots: np.ndarray, actions: np.ndarray) -> Transition:
        if not len(slots):
            return Transition(self._observations[:0], np.empty(0), np.empty(0, bool), np.empty(0, bool))
        instances, histories, numbers = self._instances, self._histories, np.asarray(slots).tolist()
        native, elapsed = native_actions(self.action_space, actions), self._elapsed
        # The history gets its own copy, because an environment may write into its action.
        for slot, record in zip(numbers, list(native.copy()), strict=True):
            histories[slot].append(record)
        outcomes = [
            instances[slot].env.step(action) for slot, action in zip(numbers, list(native), strict=True)
        ]
        elapsed[slots] += 1
        self.steps += len(numbers)
        if instances[0].physics and self._is_broken(numbers):
            slot = next(slot for slot in numbers if self._is_broken([slot]))
            place = f"{self.name}, step {elapsed[slot]} of the episode in slot {slot}"
            raise RunError(f"{place}: {describe_fault(np.sum(instances[slot].warnings, axis=0))}")
        raw, rewards, terminations, truncations, _ = zip(*outcomes, strict=True)
        self._observations[slots] = observations = self._flatten(raw)
        return Transition(
            observations,
            np.array(rewards, float).reshape(len(numbers)),
            np.array(terminations, bool).reshape(len(numbers)),
            np.array(truncations, bool).reshape(len(numbers)) | (elapsed[slots] >= self.horizon),
        )

    def _is_broken(self, slots: list[int]) -> bool:
        counts = np.concatenate([view for slot in slots for view in self._instances[slot].warnings])
        motions = np.concatenate([view for slot in slots for view in self._instances[slot].motions])
        return bool(np.count_nonzero(counts)) or not in_range(motions).all()

    def snapshot(self, slots: np.ndarray) -> list[Any]:
        return [self._snapshot(slot) for slot in np.asarray(slots).tolist()]

    def _snapshot(self, slot: int) -> Snapshot:
        observation, elapsed = self._observations[slot].copy(), int(self._elapsed[slot])
        if self._method is None:
            return Snapshot(observation, elapsed, None, tuple(self._histories[slot]))
        try:
            return Snapshot(observation, elapsed, self._instances[slot].save(self._method), ())
        except Exception as error:
            raise NotRestorable(
                f"{self.name} could be copied early in an episode, but not after step {elapsed} ({error}). "
                "Give it a get_state() and a set_state(state) method"
            ) from error

    def restore(self, snapshots: Sequence[Any], seeds: np.ndarray) -> np.ndarray:
        self._claim(len(snapshots))
        for slot, (snapshot, seed) in enumerate(zip(snapshots, np.asarray(seeds).tolist(), strict=True)):
            if snapshot.state is None:
                self._replay(slot, snapshot)
                self._instances[slot].reseed(seed)
            else:
                self._instances[slot].load(snapshot.state, seed)
            self._histories[slot] = [*snapshot.history, Reseed(seed)]
            self._observations[slot], self._elapsed[slot] = snapshot.observation, snapshot.elapsed
        return self._observations[: len(snapshots)].copy()

    def _replay(self, slot: int, snapshot: Snapshot) -> None:
        seed, *events = snapshot.history
        observation = self._start(slot, seed)
        instance = self._instances[slot]
        for event in events:
            if isinstance(event, Reseed):
                instance.reseed(event.seed)
            else:
                observation = instance.env.step(event.copy())[0]
        self.steps += snapshot.elapsed
        if not np.array_equal(self._flatten([observation])[0], snapshot.observation):
            raise NotRestorable(
                f"{self.name} cannot be copied, and the same seed and {snapshot.elapsed} actions led to "
                "another observation. Make reset(seed) set all of its state and draw all noise from "
                "self.np_random"
            )

    def close(self) -> None:
        for instance in self._instances:
            instance.env.close()
