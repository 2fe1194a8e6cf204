"""Whether another process would measure the same task. It gets a module's source, not what was set in it."""

import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from varkit.core.progress import Mapper
from varkit.core.seeding import stream
from varkit.core.threads import serial_blas
from varkit.probes.subject import Subject

_INSTALLED = (
    *(sysconfig.get_path(x) for x in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)


def difference_elsewhere(mapper: Mapper, subject: Subject) -> str | None:
    """What differs where `mapper` runs its work, or None."""
    [(their_episodes, theirs)] = mapper(_observed, [subject])
    episodes, ours = _observed(subject)
    if changed := [name for name in theirs if ours.get(name, theirs[name]) != theirs[name]]:
        return f"{changed[0]} has another value there"
    return None if their_episodes == episodes else "the same seeds give other episodes there"


def _observed(subject: Subject) -> tuple[bytes, dict[str, str]]:
    """Two episodes may miss a setting that acts only on a rare event, so the settings are compared too."""
    with serial_blas():
        data = subject.sample(2, stream(0, "processes")).trajectories
    maker = subject.agent.spec.registered().entry_point if subject.agent.spec.id else None
    home = maker.partition(":")[0] if isinstance(maker, str) else ""
    values: dict[str, str] = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_users = isinstance(file, str) and not file.startswith(_INSTALLED) and "__main__" not in name
        if is_users or name == home:
            values |= dict(_plain_values(name, module, name, depth=2))
    return data.observations.tobytes() + data.rewards.tobytes(), values


def _plain_values(path: str, holder: Any, module: str, depth: int) -> Iterator[tuple[str, str]]:
    """Digests of the data in a module, in its classes and in its instances of them."""
    for key, value in list(getattr(holder, "__dict__", {}).items()):
        if str(key).startswith("__"):
            continue
        if _is_plain(value):
            yield f"{path}.{key}", joblib.hash(value if isinstance(value, np.ndarray) else repr(value))
        elif depth and module in (type(value).__module__, getattr(value, "__dict__", {}).get("__module__")):
            yield from _plain_values(f"{path}.{key}", value, module, depth - 1)


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | str | np.number | np.ndarray | None)
