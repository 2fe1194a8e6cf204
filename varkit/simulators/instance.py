"""One copy of a Gymnasium environment, and moving its state into another copy."""

import inspect
from copy import deepcopy
from dataclasses import dataclass
from enum import Flag, auto
from types import FunctionType
from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces

from varkit.simulators.contents import (
    contents,
    generators_in,
    is_constant,
    is_flat,
    is_generator,
    reseed,
    split_attributes,
)
from varkit.simulators.physics import SavedData, load_data, save_data


class Method(Flag):
    """How to copy a layer that has `get_state` and `set_state`. Other layers go by their attributes."""

    ATTRIBUTES = auto()
    HOOKS = auto()


class Link:
    """Stands in a saved state for the receiving copy's own object at `path`."""

    def __init__(self, path: str) -> None:
        self.path = path


@dataclass(frozen=True)
class State:
    """All that one copy held at one time. Layers and MuJoCo data are keyed by path."""

    attributes: dict[str, tuple[dict[str, Any], dict[str, Any]]]
    """For each layer, the attributes to share and those to copy."""
    hooked: dict[str, Any]
    """What `get_state` returned."""
    physics: dict[str, SavedData]
    generators: list[tuple[str, Any]]
    links: list[Link]
    constants: list[Any]
    """Objects inside the attributes to copy that can be shared."""
    flat: list[Any]
    """Containers inside them that need only a shallow copy."""


def _is_fixture(value: Any) -> bool:
    """Whether `value` belongs to its own copy for life: it is structure, or it is updated in place."""
    kinds = (gymnasium.Env, spaces.Space, FunctionType, mujoco.MjModel, mujoco.MjData)
    return isinstance(value, kinds) or is_generator(value) or type(value).__name__ == "MujocoRenderer"


def _is_default_generator(value: Any) -> bool:
    return type(value) is np.random.Generator and type(value.bit_generator) is np.random.PCG64


def _has_hooks(layer: Any) -> bool:
    """MuJoCo environments have a `set_state(qpos, qvel)`, which is not the hook."""
    try:
        inspect.signature(layer.get_state).bind()
        inspect.signature(layer.set_state).bind(None)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


class Instance:
    """A newly made environment with its wrappers. Each of these, and any environment inside, is a layer."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.env = env
        found = contents(env)
        self.size = len(found)
        self._fixtures = {path: value for path, value in found.items() if _is_fixture(value)}
        self.layers = self._of_type(gymnasium.Env)
        self.models = self._of_type(mujoco.MjModel)
        self.physics = self._of_type(mujoco.MjData)
        self.warnings = [data.warning.number for data in self.physics.values()]
        self.motions = [view for data in self.physics.values() for view in (data.qpos, data.qvel)]
        self.hooked = {path: layer for path, layer in self.layers.items() if _has_hooks(layer)}
        code = [*self.layers.values(), *self._of_type(FunctionType).values()]
        self._custom = any(
            not str(part.__module__).startswith(("gymnasium.", "varkit.")) and not is_constant(part)
            for part in code
        )
        self._generators = generators_in(found)
        self._worlds = [
            (layer, name, value)
            for layer in self.layers.values()
            for name, value in vars(layer).items()
            if type(value).__name__ == "b2World"
        ]
        self._used = False
        self._spares: dict[str, np.random.Generator] = {}

    def _of_type(self, kind: type) -> dict[str, Any]:
        return {path: value for path, value in self._fixtures.items() if isinstance(value, kind)}

    @property
    def worn(self) -> bool:
        """Whether `reset` keeps a used Box2D world, whose order of contacts depends on earlier episodes."""
        return self._used and any(getattr(layer, name) is world for layer, name, world in self._worlds)

    def reset(self, seed: int) -> Any:
        """Also seeds the generators that were made with the environment, which `reset` often leaves."""
        self._used = True
        reseed(self._generators, seed)
        return self.env.reset(seed=seed)[0]

    def reseed(self, seed: int) -> None:
        """Draw all later noise from `seed`. The salt keeps it apart from an episode with that seed."""
        reseed(generators_in(contents(self.env)), ~seed)

    def save(self, method: Method) -> State:
        """Raises whatever `deepcopy` does if a part cannot be copied."""
        layers = {
            path: split_attributes(layer)
            for path, layer in self.layers.items()
            if Method.ATTRIBUTES in method or path not in self.hooked
        }
        found = contents(self.env)
        memo: dict[int, Any] = {id(value): Link(path) for path, value in self._fixtures.items()}
        for path, value in found.items():
            if _is_default_generator(value):
                memo.setdefault(id(value), Link(f"{path} (later)"))
        links, constants, flat = list(memo.values()), [], []
        for path, value in found.items():
            if id(value) in memo:
                continue
            if is_constant(value):
                constants.append(memo.setdefault(id(value), value))
            elif is_flat(value):
                flat.append(memo.setdefault(id(value), value.copy()))
            elif isinstance(value, FunctionType | gymnasium.Env) and Method.ATTRIBUTES in method:
                raise TypeError(f"{path} was made after the environment, and cannot be copied")
        hooks = self.hooked if Method.HOOKS in method else {}
        return State(
            attributes={path: (shared, deepcopy(rest, memo)) for path, (shared, rest) in layers.items()},
            hooked={path: deepcopy(layer.get_state()) for path, layer in hooks.items()},
            physics={path: save_data(data, self._custom) for path, data in self.physics.items()},
            generators=[] if hooks else deepcopy(generators_in(found), memo),
            links=links,
            constants=constants,
            flat=flat,
        )

    def load(self, state: State, seed: int) -> None:
        """Take on `state`, which stays reusable, and draw all later noise from `seed`."""
        for path, saved in state.hooked.items():
            self.hooked[path].set_state(deepcopy(saved))
        memo = {id(link): self._resolve(link.path) for link in state.links}
        memo.update({id(value): value for value in state.constants})
        memo.update({id(value): value.copy() for value in state.flat})
        for path, (shared, rest) in state.attributes.items():
            attributes = vars(self.layers[path])
            attributes.clear()
            attributes.update(shared)
            for name, value in rest.items():
                attributes[name] = deepcopy(value, memo)
        for path, data in state.physics.items():
            load_data(self.physics[path], data)
        if state.hooked:  # `set_state` may have brought in generators of its own.
            self.reseed(seed)
        else:
            reseed([(path, deepcopy(value, memo)) for path, value in state.generators], ~seed)

    def _resolve(self, path: str) -> Any:
        if path in self._fixtures:
            return self._fixtures[path]
        if path not in self._spares:
            self._spares[path] = np.random.default_rng(0)
        return self._spares[path]
