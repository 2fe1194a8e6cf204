"""Finding what an environment holds, and reseeding the random generators among it."""

import hashlib
import logging
import random
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

_ATOMS = (type(None), int, float, complex, str, bytes, range, slice, type, Enum, PurePath, ModuleType)
_NUMPY_ATOMS = (np.number, np.bool_, np.dtype, np.ufunc)
_RECORDS = frozenset(
    ("spec", "_cached_spec", "metadata", "_metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs")
)
_GLOBAL_GENERATORS = (np.random.random.__self__, random.random.__self__)  # type: ignore[attr-defined]


@cache
def _is_atom(kind: type) -> bool:
    return issubclass(kind, (*_ATOMS, *_NUMPY_ATOMS, logging.Logger))


def is_constant(value: Any) -> bool:
    """Whether copies of an environment can share `value`, because nothing can change it."""
    kind: type = type(value)
    if _is_atom(kind):
        return True
    if kind is np.ndarray:
        return not value.flags.writeable and (value.base is None or is_constant(value.base))
    if kind is FunctionType:
        return value.__closure__ is None and is_constant(value.__defaults__)
    return kind in (tuple, frozenset) and all(map(is_constant, value))


def is_flat(value: Any) -> bool:
    """Whether `value` is a container that its own `copy` method copies in full."""
    return type(value) in (list, deque, set) and all(map(_is_atom, set(map(type, value))))


def split_attributes(env: gymnasium.Env) -> tuple[dict[str, Any], dict[str, Any]]:
    """One layer's attributes: those that can be shared, and the rest.

    Gymnasium's records of how the layer was made are shared, and so is toy text's transition table.
    """
    table = "P" if type(env).__module__.startswith("gymnasium.envs.toy_text.") else None
    shared, rest = {}, {}
    for name, value in vars(env).items():
        if name in _RECORDS or name == table or is_constant(value):
            shared[name] = value
        else:
            rest[name] = value
    return shared, rest


def is_generator(value: Any) -> bool:
    """A space counts too, since wrappers draw from it with `sample`."""
    kinds = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random, spaces.Space)
    if isinstance(value, kinds):
        return value not in _GLOBAL_GENERATORS and not isinstance(value, random.SystemRandom)
    return type(value).__name__ == "Generator" and hasattr(value, "manual_seed")


def _children(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, gymnasium.Env):
        return sorted(split_attributes(value)[1].items())
    if isinstance(value, spaces.Space):
        return [("spaces", getattr(value, "spaces", None))]
    if is_constant(value) or is_flat(value) or is_generator(value):
        return ()
    if isinstance(value, dict):
        return [(key if is_constant(key) else index, item) for index, (key, item) in enumerate(value.items())]
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, np.ndarray):
        return enumerate(value.flat) if value.dtype == object else ()
    if isinstance(value, MethodType | BuiltinFunctionType):
        return [("self", value.__self__)]
    if isinstance(value, partial):
        return [("func", value.func), ("args", value.args), ("keywords", value.keywords)]
    if isinstance(value, FunctionType):
        held = [("defaults", value.__defaults__)]
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is still empty.
                held.append((name, cell.cell_contents))
        return held
    slots = getattr(type(value), "__slots__", ())
    return sorted(
        {**{name: getattr(value, name, None) for name in slots}, **getattr(value, "__dict__", {})}.items()
    )


def contents(env: gymnasium.Env) -> dict[str, Any]:
    """Every object that `env` reaches, itself included, once each, under its shortest path.

    A path such as "env.env.np_random" names the same part in every copy of the environment.
    """
    found: dict[str, Any] = {"env": env}
    seen, queue = {id(env)}, deque(found.items())
    while queue:
        path, value = queue.popleft()
        for key, child in _children(value):
            if not _is_atom(type(child)) and id(child) not in seen:  # type: ignore[arg-type]
                seen.add(id(child))
                child_path = f"{path}.{key}"
                while child_path in found:
                    child_path += "'"
                found[child_path] = child
                queue.append((child_path, child))
    return found


def reseed(generators: Iterable[tuple[str, Any]], seed: int) -> None:
    """Give each (path, generator), in place, a stream that depends on `seed` and its path alone."""
    for path, generator in generators:
        entropy = int.from_bytes(hashlib.blake2b(f"{seed} {path}".encode(), digest_size=32).digest())
        if isinstance(generator, spaces.Space):
            generator = generator.np_random
        if isinstance(generator, np.random.Generator):
            generator = generator.bit_generator
        if type(generator) is np.random.PCG64:
            # Writing the state costs a fifth of making a generator.
            state: Any = {"state": entropy >> 128, "inc": entropy % 2**128 | 1}
            generator.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
        elif isinstance(generator, np.random.BitGenerator):
            generator.state = type(generator)(entropy).state
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(
                np.random.RandomState(type(generator._bit_generator)(entropy)).get_state(False)
            )
        elif isinstance(generator, random.Random):
            generator.seed(entropy)
        else:
            generator.manual_seed(entropy % 2**63)


def generators_in(found: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(path, value) for path, value in found.items() if is_generator(value)]
