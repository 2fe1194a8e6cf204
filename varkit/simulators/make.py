"""From what the user names to the simulator that fits it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs import registration

from varkit.core.errors import UsageError
from varkit.core.registry import PROBLEMS
from varkit.simulators.classic.choice import classic_or
from varkit.simulators.general.global_noise import seeded_globals
from varkit.simulators.general.simulator import GeneralSimulator, wrapper_limit
from varkit.simulators.mujoco import rllab, stock
from varkit.simulators.mujoco.batched import BatchedSimulator
from varkit.simulators.mujoco.physics import quiet_loading
from varkit.simulators.protocol import Simulator
from varkit.simulators.spec import EnvSource, EnvSpec, newest_id, positive_count
from varkit.simulators.timed import TimedSimulator

BATCHED_TASKS = stock.TASKS | rllab.TASKS


def make_simulator(
    env: EnvSource, *, horizon: int | None = None, threads: int = 1, time_feature: bool = False
) -> Simulator:
    """The fastest simulator that is certain to behave as `env` does.

    It refuses an environment whose copies are not independent or not one task. Finding that out takes
    a few episodes, which count in `steps`; Gymnasium's own tasks need none.

    Args:
        env: A Gymnasium id, or a function that makes a new environment or a `Simulator`.
        horizon: The most steps in an episode. Default: the environment's time limit. It replaces the limit
            of an id, and can only lower that of a function's environment.
        threads: How many threads step a batched MuJoCo task. It changes no number.
        time_feature: Whether to append 1 - t / horizon to the observations.

    Returns:
        A simulator with no episode begun. Close it after use.

    Raises:
        UsageError: If the environment cannot be made, or is of a kind that varkit cannot measure.

    Examples:
        >>> make_simulator("cartpole-v1", horizon=50, time_feature=True).observation_size
        5
    """
    spec, threads = EnvSpec.of(env, horizon, time_feature), positive_count("threads", threads)
    if spec.is_custom:
        simulator = _from_factory(spec, spec.horizon)
    else:
        simulator = _from_registry(spec.registered(), spec.horizon, threads)
    horizon = _within(simulator.name, spec.horizon, simulator.horizon)
    if spec.time_feature or horizon < simulator.horizon:
        return TimedSimulator(simulator, horizon, spec.time_feature)
    return simulator


def is_simulator(candidate: object) -> bool:
    """Looks at the methods alone, since reading `replays` can take steps."""
    return all(hasattr(candidate, name) for name in ("reset", "step", "snapshot", "restore", "capacity"))


def _within(name: str, horizon: int | None, limit: int | None) -> int:
    if limit is None:
        if horizon is None:
            raise UsageError(f"{name} has no time limit: give `horizon=`, the most steps in an episode")
        return horizon
    if horizon is not None and horizon > limit:
        raise UsageError(
            f"horizon {horizon} is above the time limit of {limit} that {name} sets itself: "
            "lower `horizon=`, or raise the limit where the environment is made"
        )
    return horizon or limit


def _from_registry(entry: registration.EnvSpec, horizon: int | None, threads: int) -> Simulator:
    limit = horizon or entry.max_episode_steps
    task = BATCHED_TASKS.get(entry.id)
    if task and entry.entry_point == task.entry_point and not entry.kwargs and not entry.additional_wrappers:
        return BatchedSimulator(entry.id, task, _within(entry.id, None, limit), threads)
    if entry.entry_point in PROBLEMS and not entry.additional_wrappers and not entry.max_episode_steps:
        problem: Any = registration.load_env_creator(PROBLEMS[str(entry.entry_point)])(**entry.kwargs)
        return problem.make_simulator()
    # The simulator counts steps itself. TimeLimit stays only where a registered wrapper may look for it.
    wrapped_limit = limit if entry.additional_wrappers else None
    bare = replace(entry, max_episode_steps=wrapped_limit, order_enforce=False, disable_env_checker=True)
    try:
        return classic_or(_from_factory(partial(gymnasium.make, bare), horizon, limit), entry)
    except ImportError as error:
        hint = "" if newest_id(entry) == entry.id else f" The current version is {newest_id(entry)}."
        raise UsageError(f"{entry.id} cannot be made: {str(error).rstrip('.')}.{hint}") from error


def _from_factory(factory: Callable[[], Any], horizon: int | None, limit: int | None = None) -> Simulator:
    """Always the general path: nothing proves that a function's next environment is the stock one."""

    def make(seed: int = 0) -> Any:
        try:
            with quiet_loading(), seeded_globals(seed):
                return factory()
        except gymnasium.error.DependencyNotInstalled as error:
            extra = "Box2D environments need varkit's box2d extra: pip install box2d pygame-ce"
            raise UsageError(extra if "box2d" in str(error).lower() else str(error)) from error
        except gymnasium.error.Error as error:
            raise UsageError(f"the environment cannot be made: {error}") from error

    first = make()
    if not isinstance(first, gymnasium.Env):
        if is_simulator(first):
            return first
        raise UsageError(f"the env function must return a gymnasium.Env or a Simulator, not {first!r}")
    entry = first.unwrapped.spec
    name = entry.id if entry else type(first.unwrapped).__name__
    return GeneralSimulator(name, make, first, _within(name, horizon, wrapper_limit(first, limit)))
