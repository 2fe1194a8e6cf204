"""Agents that the benchmarks train themselves, with varkit's defaults."""

from pathlib import Path
from tempfile import TemporaryDirectory

import varkit


def trained(env: str, seed: int, keep: Path | None) -> varkit.Agent:
    """A finished run in `keep`/trained/ENV-SEED is used as it is."""
    with TemporaryDirectory() as scratch:
        folder = (keep or Path(scratch)) / "trained" / f"{env}-{seed}"
        varkit.train(env=env, seed=seed, out=folder)
        return varkit.load_agent(folder)
