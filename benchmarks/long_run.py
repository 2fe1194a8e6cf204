"""One long decomposition of a trained HalfCheetah policy, and the intervals of short ones against it."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import xarray as xr

import varkit
from benchmarks.tools import Arrays, chosen, repeats
from benchmarks.trained import trained
from varkit.probes.decompose.models import Models, fit_models
from varkit.probes.decompose.probe import PROBE as DECOMPOSE
from varkit.probes.fitting import MAX_FIT_STEPS
from varkit.probes.runner import Site
from varkit.probes.runner import run as run_one
from varkit.results.formatting import show
from varkit.results.tables import Table
from varkit.stats.estimate import Estimate

FIRST_BUDGET, SHORT_BUDGET, RUNS = 5_000_000, 400_000, 40
SECONDS, FILL = 300, 0.95
"""The time to spend, and the share of what is left of it that the second call plans for."""
CELLS = {
    "trajectory": ("state", "trajectory"),
    "action, no baseline": ("none", "action"),
    "action, learned state baseline": ("state", "action"),
    "action, learned action baseline": ("action", "action"),
    "action, ideal state baseline": ("ideal-state", "action"),
    "state": ("state", "state"),
}


def _cells(result: xr.Dataset) -> np.ndarray:
    """(cells, signals, stats)."""
    return np.array([result["variance"].sel(baseline=b, term=term) for b, term in CELLS.values()])


def _short(agent: varkit.Agent, models: Models, seed: int) -> Arrays:
    """With the long run's baselines, since other baselines would have other action terms."""
    config = varkit.DecomposeConfig(budget=SHORT_BUDGET, seed=seed, threads=1)
    return {"cells": _cells(run_one(DECOMPOSE, agent, config, fit=lambda *_: models))}


def _long(agent: varkit.Agent, path: Path | None) -> xr.Dataset:
    """A short call finds the pace, and an extension takes the time that is left."""
    started, marks = perf_counter(), []

    def mark(_: str, steps: int, __: int) -> None:
        marks.append((perf_counter(), steps))

    with varkit.workers() as mapper:
        called = perf_counter()
        result = run_one(DECOMPOSE, agent, varkit.DecomposeConfig(budget=FIRST_BUDGET), Site(mark, mapper))
        # The first mark follows the fit, which an extension repeats.
        (fitted, fit_steps), now = marks[0], perf_counter()
        pace = (result.attrs["simulator_steps"] - fit_steps) / (now - fitted)
        if (rest := FILL * pace * (SECONDS - (now - started) - (fitted - called))) > FIRST_BUDGET / 2:
            config = varkit.DecomposeConfig(budget=int(rest) + fit_steps)
            result = run_one(DECOMPOSE, agent, config, Site(mapper=mapper), extend=result)
    result.attrs["seconds"] = perf_counter() - started
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        varkit.save(result, path)
    return result


def _models(agent: varkit.Agent, result: xr.Dataset) -> Models:
    """Those of `result`. A small extension fits them again, and checks that they are the same."""
    fitted = []

    def fit(*arguments: Any) -> Models:
        fitted.append(fit_models(*arguments))
        return fitted[0]

    config = varkit.DecomposeConfig(budget=MAX_FIT_STEPS + SHORT_BUDGET)
    run_one(DECOMPOSE, agent, config, fit=fit, extend=result)
    return fitted[0]


def run(options: Namespace) -> Iterator[Table]:
    """`short` needs the long run, and makes it unless `--keep` has it."""
    parts, agent = chosen(options.parts, ("long", "short")), trained("HalfCheetah-v5", 5, options.keep)
    path = options.keep and options.keep / "long_run/long.nc"
    result = varkit.load(path) if path and path.exists() else _long(agent, path)
    long = Estimate.of(_cells(result))
    if "long" in parts:
        yield Table(
            f"One run of {result.attrs['simulator_steps']:,} steps in {result.attrs['seconds']:.0f} s; the "
            f"policy's return is {show(result['episode_return'])}",
            ["Term", "With the return", "Standard errors", "With GAE", "Standard errors"],
            [
                [name, *(text for x in cell for text in (show(x), f"{x.value / x.se:.1f}"))]
                for name, cell in zip(CELLS, long, strict=True)
            ],
        )
    if "short" not in parts:
        return
    each = partial(_short, agent, _models(agent, result))
    short = Estimate.of(repeats(each, range(1, RUNS + 1), options.keep, "long_run/short")["cells"])
    held = ((short.low <= long.value) & (long.value <= short.high)).sum(axis=0)
    yield Table(
        f"Intervals of {RUNS} runs of {SHORT_BUDGET:,} steps that hold the long run's estimate",
        ["Term", "With the return", "With GAE"],
        [
            [name, *(f"{n} ({n / RUNS:.0%})" for n in counts)]
            for name, counts in zip(CELLS, held, strict=True)
        ],
    )
