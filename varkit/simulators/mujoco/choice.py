"""Deciding whether the batched formulas are those of the user's own environment.

Short episodes would miss a change that shows late, so they are only the last test. First the code must be
Gymnasium's own, and all that this code reads must be plain data that every copy shares.
"""

import inspect
import pickle
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from copy import copy, deepcopy
from functools import cache
from types import ModuleType
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces

from varkit.simulators.general.copies import COPIES
from varkit.simulators.general.simulator import wrapper_limit
from varkit.simulators.mujoco import stock
from varkit.simulators.mujoco.batched import BatchedSimulator
from varkit.simulators.mujoco.physics import quiet_loading
from varkit.simulators.spaces import random_actions

EPISODES, LENGTH = 2, 30
"""The size of the comparison. Its steps are not counted."""

_PACKAGE = "gymnasium.envs.mujoco."
_NEUTRAL = {
    *(
        f"gymnasium.wrappers.common:{name}"
        for name in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics")
    ),
    "stable_baselines3.common.monitor:Monitor",
}
"""Wrappers that at most cut an episode at a fixed step."""
_CLASS_DATA = {"metadata", "render_mode", "spec", "_np_random", "_np_random_seed", "EXT"}
_CALLBACKS = ("passive", "control", "contactfilter", "sensor", "act_dyn", "act_gain", "act_bias")
_STATEFUL = mujoco.mjtEnableBit.mjENBL_SLEEP.value | mujoco.mjtEnableBit.mjENBL_IPC.value


def batched_for(
    name: str, first: gymnasium.Env, make: Callable[[int], Any], horizon: int, threads: int
) -> BatchedSimulator | None:
    """The batched simulator, if it behaves as `first` and `make`'s other copies do. `first` is not played."""
    # The general simulator meets the same fault, if it is one, and reports it.
    with suppress(Exception), ExitStack() as stack:
        if not _is_known(first) or first.metadata.get("hidden_state"):
            return None
        copies = [stack.enter_context(closing(make(seed))) for seed in range(1, COPIES)]
        reading, separate = _reading(first), len({id(env.unwrapped) for env in (first, *copies)}) == COPIES
        if not (separate and all(_is_known(env) and _reading(env) == reading for env in copies)):
            return None
        task = stock.task_of(type(first.unwrapped).__module__.removeprefix(_PACKAGE), _setup(first))
        with quiet_loading():
            if _plays_alike(BatchedSimulator(name, task, horizon, 1), copies[0]):
                stack.callback(first.close)
                return BatchedSimulator(name, task, horizon, threads)
    return None


def _is_known(env: Any) -> bool:
    """Whether `env` runs no code but that which the formulas follow."""
    kind = type(env)
    if f"{kind.__module__}:{kind.__qualname__}" in _NEUTRAL:
        return _is_unpatched(env) and _is_known(env.env)
    if not kind.__module__.startswith(_PACKAGE):
        return False
    modules = [sys.modules.get(base.__module__) for base in kind.__mro__[:2]]
    return (
        all(module and _is_unedited(module) for module in modules)
        and getattr(modules[0], kind.__qualname__, None) is kind
        and _is_unpatched(env)
        and env.render_mode != "human"
        and not (env.model.nplugin or env.model.opt.enableflags & _STATEFUL)
        and not any(getattr(mujoco, f"get_mjcb_{name}")() for name in _CALLBACKS)
        and inspect.isbuiltin(mujoco.mj_step)
        and all(map(_is_plain, [env.frame_skip, *_arguments(env).values()]))
    )


@cache
def checksum(module: ModuleType) -> int:
    """Of its source, less the docstrings."""
    return zlib.crc32(re.sub(r'(?s)""".*?"""', "", inspect.getsource(module)).encode())


def _is_unedited(module: ModuleType) -> bool:
    helpers = [name for name in ("mass_center",) if hasattr(module, name)]
    return checksum(module) == stock.CHECKSUMS.get(module.__name__.removeprefix(_PACKAGE)) and all(
        _is_written_in(module, name, getattr(module, name)) for name in helpers
    )


def _is_written_in(module: ModuleType, qualname: str, value: Any) -> bool:
    """Asks the code itself, since `functools.wraps` gives a replacement the original's names."""
    function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
    return (
        inspect.isfunction(function)
        and function.__globals__ is vars(module)
        and function.__code__.co_qualname == qualname
    )


def _is_unpatched(layer: gymnasium.Env) -> bool:
    """Whether no method or property was replaced, on the object or on any of its classes."""
    members = [
        (kind, name, value)
        for kind in type(layer).__mro__
        if kind.__module__ not in ("builtins", "typing")
        for name, value in vars(kind).items()
        if inspect.isfunction(value) or not (name in _CLASS_DATA or name.startswith("__"))
    ]
    return not any(map(callable, vars(layer).values())) and all(
        _is_written_in(sys.modules[kind.__module__], f"{kind.__qualname__}.{name}", value)
        for kind, name, value in members
    )


def _is_plain(value: Any, nested: bool = True) -> bool:
    """A number, a flag, a name or a range: no object that could compute its value, such as a schedule."""
    if nested and type(value) in (tuple, list, np.ndarray):
        return np.shape(value) == (2,) and all(_is_plain(x, False) for x in value)
    return type(value) in (bool, int, float, str, np.bool_, np.int32, np.int64, np.float32, np.float64)


def _arguments(env: Any) -> dict[str, Any]:
    """Each class keeps its arguments under their own names, with an underscore."""
    held = vars(env)
    return {name: held[f"_{name}"] for name in inspect.signature(type(env)).parameters if f"_{name}" in held}


def _setup(env: gymnasium.Env) -> stock.Setup:
    core: Any = env.unwrapped
    origin = np.array(core.init_qpos), np.array(core.init_qvel)
    return stock.Setup(deepcopy(_arguments(core)), copy(core.model), core.frame_skip, origin)


def _bounds(box: Any) -> list[Any]:
    """A Box's own `==` allows for rounding."""
    return [box.dtype, box.low.tolist(), box.high.tolist()]


def _reading(env: gymnasium.Env) -> list[Any]:
    """Equal for two known environments only if they are the same task."""
    parts = [pickle.dumps(part) for part in _setup(env)]
    return [type(env.unwrapped), wrapper_limit(env), env.observation_space, _bounds(env.action_space), *parts]


def _plays_alike(simulator: BatchedSimulator, env: gymnasium.Env) -> bool:
    """Whether the spaces are the same, and so are a few short episodes, to the last bit."""
    seen, size = env.observation_space, simulator.observation_size
    if not (isinstance(seen, spaces.Box) and seen.shape == (size,) and seen.dtype == np.float64):
        return False
    if _bounds(env.action_space) != _bounds(simulator.action_space):
        return False
    rng, slot = np.random.default_rng(0), np.arange(1)
    for seed in range(EPISODES):
        if not np.array_equal(simulator.reset(slot + seed)[0], env.reset(seed=seed)[0]):
            return False
        for action in random_actions(simulator.action_space, rng, min(LENGTH, simulator.horizon)):
            step = simulator.step(slot, action[None])
            outcome: Any = env.step(action)
            if not all(map(np.array_equal, (part[0] for part in step[:3]), outcome)):
                return False
            if step.terminated[0]:
                break
    return True
