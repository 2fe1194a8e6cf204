"""Agents that the benchmarks train themselves, with the studies' trainer."""

from pathlib import Path
from tempfile import TemporaryDirectory

import varkit
from analyses.common import FALLING_KL, WHOLE_EPISODES

FIRST_SEED = {"HalfCheetah-v5": 5, "Hopper-v5": 10, "Walker2d-v5": 5, "Ant-v5": 5}
"""No setting was chosen on these seeds."""


def trained(env: str, seed: int, keep: Path | None, threads: int | None = None) -> varkit.Agent:
    """A finished run in `keep`/trained/ENV-SEED is used as it is."""
    with TemporaryDirectory() as scratch:
        folder = (keep or Path(scratch)) / "trained" / f"{env}-{seed}"
        varkit.train(env=env, seed=seed, threads=threads, out=folder, **WHOLE_EPISODES, **FALLING_KL)
        return varkit.load_agent(folder)
