"""The task of a live Stable-Baselines3 model, read from its vector environment without touching it."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gymnasium
import mujoco
import numpy as np

from varkit.agents.tasks import Task
from varkit.simulators.physics import quiet_loading

_NEUTRAL_VECTOR = {"VecCheckNan", "VecMonitor", "VecNormalize", "VecVideoRecorder"}
_NEUTRAL = {
    "stable_baselines3.common.monitor:Monitor",
    "gymnasium.wrappers.common:RecordEpisodeStatistics",
    "gymnasium.wrappers.rendering:RecordVideo",
}
_TIME_FEATURE = "sb3_contrib.common.wrappers.time_feature:TimeFeatureWrapper"


def task_of(venv: Any) -> Task:
    if venv is None:
        return Task()
    *wrappers, base = _chain(venv, "venv")
    names = [type(wrapper).__name__ for wrapper in wrappers]
    unknown = [name for name in names if name not in _NEUTRAL_VECTOR]
    unknown += ["a second VecNormalize"] * (names.count("VecNormalize") > 1)
    unknown += [type(base).__name__] * (type(base).__name__ not in ("DummyVecEnv", "SubprocVecEnv"))
    if unknown:
        return Task(obstacles=tuple(unknown))
    task, *others = (_slot_task(base, slot) for slot in range(base.num_envs))
    if any(repr(other) != repr(task) for other in others):
        return Task(obstacles=("environments that differ from one another",))
    if task.id is None or task.obstacles or not hasattr(base, "envs"):
        return task
    return replace(task, obstacles=_edits(base.envs, task))


def _chain(outer: Any, link: str) -> Iterator[Any]:
    """A wrapper, and all that lies inside it."""
    yield outer
    if link in vars(outer):
        yield from _chain(vars(outer)[link], link)


def _slot_task(base: Any, slot: int) -> Task:
    [spec] = base.get_attr("spec", slot)
    stock = gymnasium.registry.get(spec.id) if spec else None
    if stock is None or stock.entry_point != spec.entry_point:
        return Task(obstacles=("an environment that gymnasium.make did not build",))
    limit = spec.max_episode_steps
    wrappers = [wrapper.entry_point for wrapper in spec.additional_wrappers]
    wrappers = [name for name in wrappers if name not in _NEUTRAL]
    obstacles = []
    # A spec shows only the outermost time limit, and a shorter one inside it would win.
    if hasattr(base, "envs"):
        layers = _chain(base.envs[slot], "env")
        limits = [layer._max_episode_steps for layer in layers if type(layer) is gymnasium.wrappers.TimeLimit]
        limit = min(limits, default=None)
    elif limit and stock.max_episode_steps and limit > stock.max_episode_steps:
        obstacles.append("a longer time limit")
    if limit is None and stock.max_episode_steps:
        obstacles.append("no time limit")
    time_feature = (
        wrappers == [_TIME_FEATURE]
        and base.get_attr("_max_steps", slot) == [limit]
        and base.get_attr("_test_mode", slot) == [False]
    )
    if not time_feature:
        obstacles += [f"the wrapper {name.rpartition(':')[2]}" for name in wrappers]
    arguments = {
        key: value
        for key, value in spec.kwargs.items()
        if key != "render_mode" and (key not in stock.kwargs or repr(value) != repr(stock.kwargs[key]))
    }
    horizon = None if limit == stock.max_episode_steps else limit
    return Task(spec.id, arguments, horizon, time_feature, tuple(obstacles))


def _edits(envs: list[gymnasium.Env], task: Task) -> tuple[str, ...]:
    """Constants of one of Gymnasium's own tasks that were set by hand, such as `env.unwrapped.gravity`."""
    if not type(envs[0].unwrapped).__module__.startswith("gymnasium.envs."):
        return ()
    with warnings.catch_warnings(action="ignore"), quiet_loading():
        fresh = gymnasium.make(str(task.id), **task.arguments)
    stock = _constants(fresh.unwrapped)
    fresh.close()
    used = [_constants(env.unwrapped) for env in envs]
    return tuple(f"a changed {key}" for key in stock if any(env.get(key) != stock[key] for env in used))


def _constants(env: gymnasium.Env) -> dict[str, Any]:
    constants: dict[str, Any] = {key: value for key, value in vars(env).items() if isinstance(value, float)}
    if isinstance(model := getattr(env, "model", None), mujoco.MjModel):
        content = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
        mujoco.mj_saveModel(model, buffer=content)
        constants |= {"MuJoCo model": content.tobytes(), "frame_skip": vars(env)["frame_skip"]}
    return constants
