"""Train forks, and measure each one's return on fresh episodes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import ceil
from typing import Annotated

import numpy as np

from varkit.config.changes import UNCHANGED, Change, text_of
from varkit.core.seeding import draw_seeds, stream
from varkit.episodes.rollout import collect
from varkit.policies import Gaussian
from varkit.probes.runner import Runner
from varkit.probes.subject import Subject
from varkit.probes.trial.forker import Forker
from varkit.stats.sums import Sums
from varkit.updates.forks import SPANS, Trained

PLACEBO = "seed"
"""A change of this key changes only a fork's random numbers."""
TEST_SHARE = 0.2
"""The steps of a fork's fresh episodes, over those of its training."""
TEST_EPISODES = 3, 200


@dataclass(frozen=True)
class Outcomes(Sums):
    """A piece of work fills in its own forks, and leaves zeros for the rest."""

    returns: Annotated[np.ndarray, "fork"]
    curves: Annotated[np.ndarray, "fork", "span"]
    medians: Annotated[np.ndarray, "fork", "figure"]
    diverged: Annotated[np.ndarray, "fork"]


def label_of(change: Change) -> str:
    return text_of(change) or UNCHANGED


def without_placebo(change: Change) -> Change:
    return {key: x for key, x in change.items() if key != PLACEBO}


def fork_cost(steps: float, episode_length: float) -> float:
    """About the simulator steps that one fork takes."""
    return steps + max(TEST_SHARE * steps, TEST_EPISODES[0] * episode_length)


class _Unscored(Gaussian):
    """A spread too small for scores still gives a return."""

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        mean, std = self.split(outputs)
        return mean + std * noise


@dataclass(frozen=True, eq=False)
class _Work:
    subject: Subject
    forker: Forker
    steps: int
    forks: Sequence[tuple[Change, int]]
    episode_length: float

    def __call__(self, rows: Sequence[int]) -> Outcomes:
        count, forks = len(self.forks), [self.forks[row] for row in rows]
        sums = Outcomes(np.zeros(count), np.zeros((count, SPANS)), np.zeros((count, 3)), np.zeros(count, int))
        trained = self.forker.train(self.subject.simulator, forks, self.steps)
        for row, fork, (_, seed) in zip(rows, trained, forks, strict=True):
            sums.curves[row], sums.medians[row], sums.diverged[row] = (
                fork.log.curve,
                fork.log.medians,
                fork.diverged,
            )
            sums.returns[row] = self._test(fork, seed)
        return sums

    def _test(self, fork: Trained, seed: int) -> float:
        """The number of episodes is fixed before any is seen, so their mean is unbiased."""
        length = fork.log.last_length or self.episode_length
        count = int(np.clip(TEST_SHARE * self.steps / length, *TEST_EPISODES))
        policy = fork.policy
        if type(policy.family) is Gaussian:
            policy = replace(policy, family=_Unscored(policy.family.size))
        return float(
            collect(self.subject.simulator, policy, count, stream(seed, "test")).episode_returns.mean()
        )


@dataclass
class Forks:
    """All the forks so far. Seeds are numbered from 0, and "unchanged" runs with each."""

    runner: Runner
    forker: Forker
    steps: int
    seed: int
    changes: dict[str, Change] = field(default_factory=dict)
    outcomes: dict[str, dict[int, Outcomes]] = field(default_factory=dict)
    """By label, then by seed."""

    def run(self, changes: Sequence[Change], seeds: int) -> range:
        """These, and the unchanged agent, each with that many new seeds. It returns their numbers."""
        batch, numbers = {label_of(x): x for x in ({}, *changes)}, range(self.seeds, self.seeds + seeds)
        cells = [(label, number) for label in batch for number in numbers]
        forks = [self._fork(batch[label], number) for label, number in cells]
        subject, length = self.runner.subject, float(self.runner.pilot.trajectories.lengths.mean())
        # An even number of pieces keeps two cores busy to the end.
        count = min(2 * ceil(len(forks) / self.forker.side_by_side(subject.simulator) / 2), len(forks))
        pieces = [rows.tolist() for rows in np.array_split(np.arange(len(forks)), count)]
        work = _Work(subject, self.forker, self.steps, forks, length)
        sums = self.runner.total(f"seeds {numbers.start} on", Outcomes, work, pieces)
        for row, (label, number) in enumerate(cells):
            self.outcomes.setdefault(label, {})[number] = sums.isel(fork=row)
        self.changes |= batch
        return numbers

    def _fork(self, change: Change, number: int) -> tuple[Change, int]:
        placebo = [change[PLACEBO]] if PLACEBO in change else []
        seed = int(draw_seeds(stream(self.seed, "fork", number, *placebo), 1)[0])
        return without_placebo(change), seed

    @property
    def seeds(self) -> int:
        return len(self.outcomes.get(UNCHANGED, ()))

    @property
    def count(self) -> int:
        return sum(map(len, self.outcomes.values()))

    def diverged(self, label: str) -> int:
        return sum(int(x.diverged) for x in self.outcomes[label].values())
