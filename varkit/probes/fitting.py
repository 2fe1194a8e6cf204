"""The episodes and the networks from which a probe learns its baselines. It never measures on them."""

from dataclasses import replace

import numpy as np

from varkit.baselines import Regressor
from varkit.estimators import Batch
from varkit.probes.subject import Subject
from varkit.trajectories import Trajectories

PILOT_EPISODES = 10
FIT_SHARE = 0.1
MAX_FIT_STEPS = 500_000


def with_more_episodes(subject: Subject, pilot: Batch, budget: float, rng: np.random.Generator) -> Batch:
    """The pilot, and enough further episodes to make up the share of `budget` that fitting gets."""
    steps = min(FIT_SHARE * budget, MAX_FIT_STEPS) - len(pilot.trajectories)
    if (episodes := int(steps / pilot.trajectories.lengths.mean())) < 1:
        return pilot
    return replace(
        pilot,
        trajectories=Trajectories.join([pilot.trajectories, subject.sample(episodes, rng).trajectories]),
    )


def thorough_regressor(batch: Batch, effort: float = 1.0) -> Regressor:
    """About five passes over the data, so that fitting stays a small part of the probe's time."""
    updates = int(effort * np.clip(len(batch.trajectories) / 50, 200, 8000))
    return Regressor(hidden=(64, 64), updates=updates, minibatch=256, rate=0.005, thorough=True)
