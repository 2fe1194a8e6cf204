"""Deciding whether the formulas are those of the environment that the registry makes."""

import inspect
import sys
import zlib
from typing import Any

import numpy as np
from gymnasium.envs import registration

from varkit.simulators.classic.arithmetic import rounds_alike
from varkit.simulators.classic.simulator import ClassicSimulator
from varkit.simulators.classic.tasks import TASKS, ClassicTask
from varkit.simulators.protocol import Simulator
from varkit.simulators.spaces import random_actions

EPISODES, LENGTH = 3, 16
"""The size of the comparison. Its steps are not counted."""


def classic_or(general: Simulator, entry: registration.EnvSpec) -> Simulator:
    """The formulas if they behave as `general` does, which was made from `entry` with no arguments."""
    task = TASKS.get(entry.id)
    if not task or entry.entry_point != task.entry_point or entry.kwargs or entry.additional_wrappers:
        return general
    if not (_is_untouched(task) and rounds_alike()):
        return general
    steps = general.steps
    same = _sample(ClassicSimulator(task, general)) == _sample(general)
    general.steps = steps
    return ClassicSimulator(task, general) if same else general


def _is_untouched(task: ClassicTask) -> bool:
    """Finds the changes that short episodes would miss, such as another goal or speed limit."""
    path, name = task.entry_point.split(":")
    module = sys.modules[path]
    kind: Any = getattr(module, name)

    def is_own(name: str) -> bool:
        function = getattr(kind, name, None) or getattr(module, name, None)
        return inspect.isfunction(function) and function.__globals__ is vars(module)

    if zlib.crc32(inspect.getsource(module).encode()) != task.checksum:
        return False
    if not all(map(is_own, ("__init__", "reset", "step", *task.functions))) or kind.__module__ != path:
        return False
    env = kind()
    return all(np.array_equal(getattr(env, key), value) for key, value in task.constants.items())


def _sample(simulator: Simulator) -> list[Any]:
    """The observations, rewards and endings of a few short episodes."""
    rng, slots = np.random.default_rng(0), np.arange(EPISODES)
    seen = [simulator.reset(slots).tolist()]
    for _ in range(LENGTH):
        step = simulator.step(slots, random_actions(simulator.action_space, rng, len(slots)))
        seen.append(np.column_stack(step).tolist())
        slots = slots[~(step.terminated | step.truncated)]
    return seen
