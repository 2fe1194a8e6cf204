"""Agents that the benchmarks train themselves, with varkit's defaults."""

from pathlib import Path
from tempfile import TemporaryDirectory

import xarray as xr

import varkit

FIRST_SEED = {"HalfCheetah-v5": 5, "Hopper-v5": 10, "Walker2d-v5": 5, "Ant-v5": 5}
"""No default was chosen on these seeds, or on the four after each."""


def trained_run(env: str, seed: int, keep: Path, threads: int | None = None) -> tuple[xr.Dataset, Path]:
    """Its record and its folder. A finished run in `keep`/trained/ENV-SEED is used as it is."""
    folder = keep / "trained" / f"{env}-{seed}"
    return varkit.train(env=env, seed=seed, threads=threads, out=folder), folder


def trained(env: str, seed: int, keep: Path | None, threads: int | None = None) -> varkit.Agent:
    with TemporaryDirectory() as scratch:
        return varkit.load_agent(trained_run(env, seed, keep or Path(scratch), threads)[1])
