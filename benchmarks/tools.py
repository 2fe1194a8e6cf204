"""Timing, and repeats that spread over the cores and can be resumed."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import varkit
from varkit.results.tables import Table

Arrays = dict[str, np.ndarray]
HEADER = ["Work", "Against", "Measured"]


def chosen(asked: Sequence[str] | None, known: Sequence[str]) -> set[str]:
    """All that are known, unless some are asked for."""
    if unknown := set(asked or ()) - set(known):
        raise SystemExit(f"unknown name {unknown.pop()}; choose from {', '.join(known)}")
    return set(asked or known)


def needs_agents(title: str) -> Table:
    return Table(title, ["Not run"], [["give --agents, a copy of DLR-RM/rl-trained-agents"]])


def seconds(function: Callable[[], Any]) -> float:
    started = perf_counter()
    function()
    return perf_counter() - started


def side_by_side(*functions: Callable[[], Any], rounds: int = 3) -> np.ndarray:
    """Each function's median time. They take turns, so that a change in the machine's speed meets all."""
    return np.median([[seconds(function) for function in functions] for _ in range(rounds)], axis=0)


def command_seconds(*arguments: object) -> float:
    """What a `varkit` command takes, in a process of its own."""
    command = [sys.executable, "-m", "varkit", *map(str, arguments)]
    return seconds(lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True))


def repeats(function: Callable[[Any], Arrays], items: Sequence[Any], keep: Path | None, name: str) -> Arrays:
    """The function's arrays for each item, stacked."""
    paths = [keep / name / f"{index}.npz" if keep else None for index in range(len(items))]
    results = {i: dict(np.load(path)) for i, path in enumerate(paths) if path and path.exists()}
    if missing := [i for i in range(len(items)) if i not in results]:
        with varkit.workers() as mapper:
            for index, result in zip(missing, mapper(function, [items[i] for i in missing]), strict=True):
                results[index] = result
                if path := paths[index]:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    np.savez(path, **result)
    return {key: np.array([results[i][key] for i in range(len(items))]) for key in results[0]}
