"""RestoreTrial episodes of one copy, as tables that can be compared."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from varkit.simulators.general.instance import Instance
from varkit.simulators.general.outcomes import fits, misfit
from varkit.simulators.spaces import ActionSpace, native_actions, random_actions

LONGEST = 1000
"""The most steps in a trial episode."""


class Player:
    """Makes copies, plays fixed random actions in them, and counts the steps. Closes what it has made."""

    def __init__(self, make: Callable[[int], Instance], sample: Instance, horizon: int) -> None:
        self._make, self._space, self._actions = make, sample.env.observation_space, sample.env.action_space
        self.longest, self.steps = min(horizon, LONGEST), 0
        self._made: list[Instance] = []

    def make(self, seed: int = 0) -> Instance:
        """A new copy, whose constructor finds the global generators at `seed`."""
        self._made.append(self._make(seed))
        return self._made[-1]

    def usable(self, instance: Instance) -> Instance:
        return self.make() if instance.worn else instance

    def actions(self, seed: int, count: int) -> np.ndarray:
        assert isinstance(self._actions, ActionSpace)
        drawn = random_actions(self._actions, np.random.default_rng(seed), min(count, self.longest))
        return native_actions(self._actions, drawn)

    def _row(self, observation: Any, *outcome: Any) -> np.ndarray:
        return np.hstack((np.asarray(spaces.flatten(self._space, observation)), *outcome))

    def start(self, instance: Instance, seed: int) -> np.ndarray:
        """A row of the observation, the reward, and the terminated and truncated flags."""
        if not fits(self._space, observation := instance.reset(seed)):
            raise misfit(self._space, [observation])
        return self._row(observation, 0.0, 0.0, 0.0)

    def go_on(
        self, instance: Instance, actions: np.ndarray, before_step: Callable[[int], None] | None = None
    ) -> np.ndarray:
        """A row for each action, NaN after the episode's end.

        An error ends the episode too: an environment may reject actions that its agent never takes.
        """
        rows = np.full((len(actions), spaces.flatdim(self._space) + 3), np.nan)
        with suppress(Exception):
            for t, action in enumerate(actions.copy()):
                if before_step:
                    before_step(t)
                self.steps += 1
                observation, *outcome = instance.step(action)
                rows[t] = self._row(observation, *outcome)
                if rows[t, -2:].any():
                    break
        return rows

    def play(
        self, instance: Instance, seed: int, length: int, before_step: Callable[[int], None] | None = None
    ) -> np.ndarray:
        """The episode whose start and actions follow from `seed`."""
        instance = self.usable(instance)
        first = self.start(instance, seed)
        return np.vstack((first, self.go_on(instance, self.actions(seed, length), before_step)))

    def close(self) -> None:
        while self._made:
            self._made.pop().env.close()


def is_over(rows: np.ndarray) -> bool:
    """Whether the episode ended within `rows`."""
    return bool(rows[-1:, -2:].any())


def unequal(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left != right) & ~(np.isnan(left) & np.isnan(right))
