"""Whether the trainer learns: with its defaults, and with each estimator."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import get_args

import xarray as xr

import varkit
from varkit.config.estimator_names import BaselineName
from varkit.results.formatting import number
from varkit.results.tables import Table

LAST = 5
"""The iterations over which a final return is averaged."""
ESTIMATORS = {name: {"baseline": name} for name in get_args(BaselineName)} | {
    "same-batch": {"same_batch": True},
    "action": {"action_baseline": "full"},
    "q-prop": {"action_baseline": "q-prop"},
    "ipg, fixed lambda": {"action_baseline": "q-prop", "ipg": True, "standardize": False, "scale": 0.5},
    "ipg, standardised": {"action_baseline": "q-prop", "ipg": True},
}


def _final(study: xr.Dataset) -> xr.DataArray:
    """The return in the last iterations before a million steps."""
    early = study["episode_return"].where(study["steps"] <= 1e6)
    return early.where(early.count("iteration") - early["iteration"] < LAST).mean("iteration")


def defaults(folder: Path) -> Table:
    grid = {"folds": [1, 4], "seed": [0, 1, 2]}
    mujoco = varkit.sweep({"grid": {"env": ["Hopper-v5", "HalfCheetah-v5"]} | grid}, folder / "mujoco")
    cart = varkit.sweep({"iterations": 20, "grid": {"env": ["CartPole-v1"]} | grid}, folder / "cart")
    rows = []
    for final in (x for task in (*_final(mujoco), *_final(cart)) for x in task):
        env, median = final["env"].item(), float(final.median())
        name, each = f"{env}, K={final['folds'].item()}", ", ".join(map(number, final.values))
        rows.append([name, each, number(median)])
    title = "Return with the defaults after a million steps; on CartPole-v1, after 20 iterations"
    return Table(title, ["Task", "Seeds 0 to 2", "Median"], rows)


def estimators(folder: Path) -> Table:
    cells = [{"name": name} | keys for name, keys in ESTIMATORS.items()]
    study = varkit.sweep(
        {"env": "HalfCheetah-v5", "folds": 4, "iterations": 25, "cells": cells}, folder / "estimators"
    )
    first, last = study["episode_return"].isel(iteration=0).values, _final(study).values
    rows = [[name, number(a), number(b)] for name, a, b in zip(ESTIMATORS, first, last, strict=True)]
    return Table(
        "HalfCheetah-v5 with each estimator, one seed",
        ["Estimator", "First return", "After 200,000 steps"],
        rows,
    )


def run(options: Namespace) -> Iterator[Table]:
    with TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)) / "learning"
        yield defaults(folder)
        yield estimators(folder)
