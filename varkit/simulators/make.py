"""From what the user names to the simulator that fits it."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs import registration

from varkit.core.errors import UsageError
from varkit.core.importing import fault_of
from varkit.core.progress import log
from varkit.core.registry import PROBLEMS
from varkit.simulators.classic import TASKS as CLASSIC_TASKS
from varkit.simulators.classic import classic_or
from varkit.simulators.general.generators import seeded_globals
from varkit.simulators.general.simulator import GeneralSimulator, wrapper_limit
from varkit.simulators.mujoco import rllab
from varkit.simulators.mujoco.batched import BatchedSimulator
from varkit.simulators.mujoco.physics import quiet_loading
from varkit.simulators.mujoco.stock import batched_for
from varkit.simulators.protocol import NotRestorable, Simulator, traits_of
from varkit.simulators.spec import (
    EnvSource,
    EnvSpec,
    Factory,
    doubts,
    explained,
    newest_id,
    positive_count,
    text_for_numbers,
    unshared,
)
from varkit.simulators.wrappers import StackedSimulator, TimedSimulator, innermost

_KINDS = {
    "varkit.simulators.mujoco.": "batched",
    "varkit.simulators.classic": "classic",
    "varkit.problems.": "exact",
    "varkit.simulators.": "general",
}


def make_simulator(
    env: EnvSource, *, horizon: int | None = None, threads: int = 1, time_feature: bool = False
) -> Simulator:
    """The fastest simulator that is certain to behave as `env` does.

    It refuses an environment whose copies are not independent or not one task. Finding that out takes
    a few episodes, which count in `steps`; Gymnasium's own tasks need none.

    Args:
        env: A Gymnasium id, or a function that makes a new environment or a `Simulator`.
        horizon: The most steps in an episode. Default: the environment's time limit. It replaces the limit
            of an id, and can only lower that of a function's environment. Without either, the environment
            must end each episode itself.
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
    simulator = any_simulator(EnvSpec.of(env, horizon, time_feature), positive_count("threads", threads))
    if evidence := remembers(simulator):
        simulator.close()
        raise NotRestorable(f"{evidence}. As it is, only a live Stable-Baselines3 model gets a trial in it")
    return simulator


def remembers(simulator: Simulator) -> str:
    """What shows that its episodes depend on the ones before them, or "". Its own are then of no use."""
    return getattr(innermost(simulator), "remembers", "")


def any_simulator(spec: EnvSpec, threads: int = 1) -> Simulator:
    """`make_simulator`, also for a task that `remembers`."""
    if spec.factory is not None:
        simulator = _from_factory(spec.factory, spec, spec.factory, threads)
    else:
        simulator = _from_registry(spec, threads)
    if spec.time_feature and traits_of(simulator).open_ended and not spec.horizon:
        raise UsageError(f"{simulator.name} has no time limit, which the time feature needs: give `horizon=`")
    horizon = _within(simulator.name, spec.horizon, simulator.horizon) or simulator.horizon
    if spec.time_feature or horizon < simulator.horizon:
        simulator = TimedSimulator(simulator, horizon, spec.time_feature)
    if spec.frame_stack:
        simulator = StackedSimulator(simulator, spec.frame_stack)
    return simulator


def is_simulator(candidate: object) -> bool:
    """Looks at the methods alone, since reading `replays` can take steps."""
    return all(hasattr(candidate, name) for name in ("reset", "step", "snapshot", "restore", "capacity"))


def has_room(simulator: Simulator, streams: int) -> bool:
    """Whether it can run that many streams. The user's own simulator need not be able to."""
    return not streams or (hasattr(innermost(simulator), "restart") and streams <= simulator.capacity)


def kind_of(simulator: Simulator) -> str:
    """Which simulator runs, as a result's attribute `simulator` names it.

    >>> [kind_of(make_simulator(env, horizon=9)) for env in ("Hopper-v4", "CartPole-v1", "FrozenLake-v1")]
    ['batched', 'classic', 'general']
    """
    module = type(innermost(simulator)).__module__
    return next((kind for home, kind in _KINDS.items() if module.startswith(home)), "own")


def classes_of(simulator: Simulator) -> list[type]:
    """Those whose code runs in a step, outermost first."""
    simulator = innermost(simulator)
    return simulator.classes if isinstance(simulator, GeneralSimulator) else [type(simulator)]


def _within(name: str, horizon: int | None, limit: int | None) -> int | None:
    if horizon and limit and horizon > limit:
        raise UsageError(
            f"horizon {horizon} is above the time limit of {limit} that {name} sets itself: "
            "lower `horizon=`, or raise the limit where the environment is made"
        )
    return horizon or limit


def _from_registry(spec: EnvSpec, threads: int) -> Simulator:
    entry, arguments = spec.resolved()
    limit, task = entry.max_episode_steps, rllab.TASKS.get(entry.id)
    # The formulas of the paper's and the classic tasks are those of the default arguments.
    changed = arguments or entry.kwargs or entry.additional_wrappers
    if task and limit and not changed and rllab.is_entry_point(entry.entry_point, task):
        return BatchedSimulator(entry.id, task, limit, threads)
    if entry.entry_point in PROBLEMS and not entry.additional_wrappers:
        build: Any = registration.load_env_creator(PROBLEMS[str(entry.entry_point)])
        with explained(entry.id, build, arguments):
            simulator = build(**entry.kwargs | arguments).make_simulator()
        if limit == spec.horizon:
            return simulator
    # The simulator counts steps itself. TimeLimit stays only where a registered wrapper may look for it.
    wrapped_limit = limit if entry.additional_wrappers else None
    bare = replace(entry, max_episode_steps=wrapped_limit, order_enforce=False, disable_env_checker=True)
    try:
        general = _from_factory(
            partial(gymnasium.make, bare), replace(spec, arguments=arguments), _creator(entry), threads, limit
        )
    except ImportError as error:
        hint = "" if newest_id(entry) == entry.id else f" The current version is {newest_id(entry)}."
        raise UsageError(f"{entry.id} cannot be made: {str(error).rstrip('.')}.{hint}") from error
    return classic_or(general, entry, bool(changed)) if limit else general


def _creator(entry: registration.EnvSpec) -> Any:
    if not isinstance(entry.entry_point, str):
        return entry.entry_point
    try:
        return registration.load_env_creator(entry.entry_point)
    except gymnasium.error.DependencyNotInstalled as error:
        raise _lacking(error) from error
    except Exception as error:
        raise ImportError(f"cannot import {entry.entry_point!r}: {fault_of(error)}") from error


def _lacking(error: Exception) -> UsageError:
    extra = "Box2D environments need varkit's box2d extra: pip install box2d pygame-ce"
    return UsageError(extra if "box2d" in str(error).lower() else str(error))


def _from_factory(
    factory: Factory, spec: EnvSpec, maker: Any, threads: int, limit: int | None = None
) -> Simulator:
    """`maker` is the function or the class that takes the spec's arguments in the end."""
    called = spec.bare_id or getattr(maker, "__name__", "the env function")

    def build() -> Any:
        try:
            return factory(**unshared(dict(spec.arguments)))
        except gymnasium.error.DependencyNotInstalled as error:
            raise _lacking(error) from error
        except gymnasium.error.Error as error:
            raise UsageError(f"the environment cannot be made: {error}") from error

    def make(seed: int = 0) -> Any:
        with quiet_loading(), seeded_globals(seed), explained(called, maker, spec.arguments):
            return build()

    worded = text_for_numbers(called, maker, spec.arguments)
    first = make()
    if not isinstance(first, gymnasium.Env):
        if is_simulator(first):
            return first
        raise UsageError(f"the env function must return a gymnasium.Env or a Simulator, not {first!r}")
    if worded:  # Such an argument is seldom used before the first step.
        with seeded_globals(0), explained(called, maker, spec.arguments), closing(make()) as spare:
            spare.reset(seed=0)
            spare.action_space.seed(0)
            spare.step(spare.action_space.sample())
    entry = first.unwrapped.spec
    name = entry.id if entry else type(first.unwrapped).__name__
    horizon = _within(name, spec.horizon, wrapper_limit(first, limit))
    batched = batched_for(name, first, make, horizon, threads)
    if spec.factory and name in CLASSIC_TASKS:
        log.info("%s runs on the slower, general simulator, since a function makes it", name)
    simulator = batched or GeneralSimulator(name, make, first, horizon)
    simulator.notes += doubts(name, maker, spec.arguments)
    return simulator
