"""Forks of an agent: what a trial needs to know to train them, and their returns on fresh episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from math import ceil, inf, log
from typing import Annotated, Any, Protocol

import numpy as np

from varkit.agents.library import LibraryPolicy
from varkit.config.changes import UNCHANGED, Change, text_of
from varkit.core.errors import Diverged
from varkit.core.seeding import draw_seeds, named_rng
from varkit.core.threads import chunks
from varkit.episodes.rollout import collect
from varkit.policies import Categorical, Gaussian, MLPPolicy, MultiBernoulli, MultiCategorical, Policy
from varkit.probes.runner import Runner
from varkit.probes.subject import Subject
from varkit.simulators import Simulator
from varkit.simulators.make import remembers
from varkit.stats.sums import Sums
from varkit.updates.loop import SPANS, Trained

PLACEBO = "seed"
"""A change of this key changes only a fork's random numbers."""
EQUAL_TIME = "equal_time"
"""With this key, a fork trains only for the time that its library would take over an unchanged one."""
TEST_SHARE = 0.2
"""The steps of a fork's fresh episodes, over those of its training."""
TEST_EPISODES = 3, 200
HELD_STEPS = 250_000
"""The most steps of fresh episodes that are held at once."""
SPREAD_STATES = 512


@dataclass(frozen=True)
class Knob:
    """The logarithmic scale along which a search changes a setting. A notch multiplies it by `factor`.

    >>> [LAMBDA.turned(0.95, x) for x in (-1, 1)], ENTROPY.turned(0, 1)
    ([0.8, 1.0], 0.02)
    """

    factor: float
    least: float
    most: float
    floor: float | None = None
    """What a setting at or below `least` becomes. Default: `least`."""
    whole: bool = False
    from_one: bool = False
    """Whether the scale, with its limits, is that of 1 - x. A notch up then divides that."""

    def _size(self, value: float) -> float:
        return max(1 - value if self.from_one else value, self.least)

    def turned(self, value: float, notches: float) -> Any:
        size = self._size(value) * self.factor ** (-notches if self.from_one else notches)
        if size <= 1.01 * self.least:
            size = self.least if self.floor is None else self.floor
        size = min(size, self.most)
        if self.whole:
            return round(size)
        size = float(f"{size:.2g}")
        return round(1 - size, 10) if self.from_one else size

    def notches(self, start: float, end: float) -> float:
        return log(self._size(end) / self._size(start), self.factor) * (-1 if self.from_one else 1)


RATE = Knob(6, 1e-7, 0.1)
KL = Knob(5, 1e-6, 0.5)
STEPS = Knob(4, 2, 1e7, whole=True)
PASSES = Knob(3, 1, 100, whole=True)
CLIP = Knob(2.5, 1e-3, 0.8)
ENTROPY = Knob(10, 0.002, 1, floor=0.0)
CRITIC_WEIGHT = Knob(8, 0.005, 100)
LAMBDA = Knob(4, 0.0125, 1, floor=0.0, from_one=True)
GAMMA = Knob(5, 0.001, 0.9, from_one=True)

KNOBS = {
    "learning_rate": RATE,
    "max_kl": KL,
    "n_steps": STEPS,
    "num_steps": STEPS,
    "batch_steps": STEPS,
    "gae_lambda": LAMBDA,
    "n_epochs": PASSES,
    "update_epochs": PASSES,
    "clip_range": CLIP,
    "clip_coef": CLIP,
    "ent_coef": ENTROPY,
    "vf_coef": CRITIC_WEIGHT,
    "n_critic_updates": PASSES,
    "baseline_updates": Knob(4, 1, 2000, whole=True),
    "gamma": GAMMA,
}
"""By the setting's name in any library. TRPO's `target_kl` is one too, but not PPO's."""


class Forker(Protocol):
    """Changes are in the names of the agent's own library. It can be pickled."""

    @property
    def given(self) -> Change:
        """What the user set in place of the agent's own settings. All forks have it."""

    @property
    def knobs(self) -> Mapping[str, Knob]: ...

    @property
    def alternatives(self) -> Sequence[Change]:
        """Changes to try that no knob gives."""

    @property
    def defaults(self) -> Change:
        """The library's."""

    @property
    def run_in(self) -> float:
        """The steps that put a fork's streams out of phase, before those that it learns from."""

    def current(self, steps: int) -> dict[str, Any]:
        """The settings of an unchanged fork of that length. A schedule counts as its mean."""

    def now(self, key: str, steps: int) -> str:
        """One of those in words."""

    def checked(self, change: Change) -> Change:
        """With its values tidied. It refuses what cannot be applied."""

    def batch_steps(self, change: Change) -> int: ...

    def cost(self, change: Change) -> float:
        """The library's time for a step, over that without the change. NaN where that is unknown."""

    def readings(self, simulator: Simulator, steps: int) -> Mapping[str, float]:
        """What only the trainer can tell the diagnosis, from about that many steps. It may be nothing."""

    def side_by_side(self, simulator: Simulator) -> int:
        """The most forks for one piece of work."""

    def train(self, simulator: Simulator, forks: Sequence[tuple[Change, int]], steps: int) -> list[Trained]:
        """Each fork is a change and a seed."""

    def notes(self, steps: int) -> list[str]: ...


@dataclass(frozen=True)
class Outcomes(Sums):
    """A piece of work fills in its own forks, and leaves zeros for the rest."""

    returns: Annotated[np.ndarray, "fork"]
    curves: Annotated[np.ndarray, "fork", "span"]
    medians: Annotated[np.ndarray, "fork", "figure"]
    diverged: Annotated[np.ndarray, "fork"]
    steps: Annotated[np.ndarray, "fork"]
    spreads: Annotated[np.ndarray, "fork"]
    noiseless: Annotated[np.ndarray, "fork"]
    """The return of a Gaussian policy's mean action, where that is asked for."""


def label_of(change: Change) -> str:
    return text_of(change) or UNCHANGED


def without_marks(change: Change) -> Change:
    return {key: x for key, x in change.items() if key not in (PLACEBO, EQUAL_TIME)}


def spread_of(policy: Policy, observations: np.ndarray) -> float:
    """How much it explores there: a Gaussian's typical standard deviation, or the entropy of choices."""
    family, outputs = policy.family, policy.outputs(observations)
    if isinstance(family, Gaussian):
        return float(np.exp(outputs[:, family.size :].mean()))
    if not isinstance(family, Categorical | MultiCategorical | MultiBernoulli):
        return np.nan
    outputs = outputs.repeat(ceil(SPREAD_STATES / len(outputs)), axis=0)
    actions = family.sample(outputs, family.noise(named_rng(0, "spread"), len(outputs)))
    return float(-family.log_prob(outputs, actions).mean())


def fork_cost(steps: float, episode_length: float) -> float:
    """About the simulator steps that one fork takes."""
    return steps + max(TEST_SHARE * steps, TEST_EPISODES[0] * episode_length)


def fresh_returns(
    subject: Subject, policy: Policy, episodes: int, length: float, rng: np.random.Generator
) -> np.ndarray:
    """(episodes,). `length` is about their mean."""
    parts = chunks(episodes, max(1, int(min(HELD_STEPS, subject.held_steps) / length)))
    batches = (collect(subject.simulator, policy, part.stop - part.start, rng) for part in parts)
    return np.concatenate([data.episode_returns for data in batches])


class _Unscored(Gaussian):
    """A spread too small for scores still gives a return."""

    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        mean, std = self.split(outputs)
        return mean + std * noise


class _Noiseless(Gaussian):
    def sample(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return self.split(outputs)[0]


@dataclass(frozen=True, eq=False)
class _Work:
    subject: Subject
    forker: Forker
    forks: Sequence[tuple[Change, int, int]]
    """Each is a change, a seed and its steps."""
    episode_length: float
    test_steps: float
    """Of each fork's fresh episodes."""
    more_steps: float
    """For more of those, beyond their usual limit."""
    states: np.ndarray | None
    """Where to measure the spread."""
    noiseless: bool

    def __call__(self, rows: Sequence[int]) -> Outcomes:
        count = len(self.forks)
        sums = Outcomes(
            np.zeros(count), np.zeros((count, SPANS)), np.zeros((count, 3)), *np.zeros((4, count))
        )
        for steps, group in groupby(rows, lambda row: self.forks[row][2]):
            own = list(group)
            trained = self.forker.train(self.subject.simulator, [self.forks[row][:2] for row in own], steps)
            for row, fork in zip(own, trained, strict=True):
                sums.curves[row], sums.medians[row], sums.steps[row] = fork.log.curve, fork.log.medians, steps
                sums.returns[row], sums.noiseless[row] = self._test(fork, self.forks[row][1])
                sums.diverged[row] = fork.diverged or np.isnan(sums.returns[row])
                sums.spreads[row] = self._spread(fork.policy)
        return sums

    def _spread(self, policy: Policy | LibraryPolicy) -> float:
        if isinstance(policy, LibraryPolicy):
            return policy.spread
        return np.nan if self.states is None else spread_of(policy, self.states)

    def _test(self, fork: Trained, seed: int) -> tuple[float, float]:
        """The mean return, and that without noise. NaN if the policy's actions overflow the task.

        The number of episodes is fixed before any is seen, so their mean is unbiased.
        """
        length, policy = fork.log.last_length or self.episode_length, fork.policy
        if remembers(self.subject.simulator):  # Paired forks must then play the same episodes.
            length = self.episode_length
        count = int(np.clip(self.test_steps / length, *TEST_EPISODES))
        count += int(self.more_steps / max(length, self.episode_length))

        def mean_return(policy: Policy, count: int) -> float:
            try:
                with np.errstate(all="ignore"):
                    return fresh_returns(self.subject, policy, count, length, named_rng(seed, "test")).mean()
            except Diverged:
                return np.nan

        if type(policy.family) is not Gaussian or not isinstance(policy, MLPPolicy):
            return mean_return(policy, count), np.nan
        sampled, plain = (replace(policy, family=x(policy.family.size)) for x in (_Unscored, _Noiseless))
        return mean_return(sampled, count), mean_return(plain, 1 + count // 4) if self.noiseless else np.nan


@dataclass
class Forks:
    """All the forks so far. Seeds are numbered from 0, and "unchanged" runs with each."""

    runner: Runner
    forker: Forker
    steps: int
    """Of the forks that run next."""
    seed: int
    max_cost: float = inf
    """A change that costs more is also judged at equal time."""
    test_share: float = TEST_SHARE
    noiseless: bool = False
    """Whether Gaussian forks also play some episodes without noise."""
    changes: dict[str, Change] = field(default_factory=dict)
    outcomes: dict[str, dict[int, Outcomes]] = field(default_factory=dict)
    """By label, then by seed."""

    def run(self, changes: Sequence[Change], seeds: int, spare: float = 0) -> range:
        """These, and the unchanged agent, each with that many new seeds. It returns their numbers.

        The forks share `spare` further steps of fresh episodes.
        """
        numbers = range(self.seeds, self.seeds + seeds)
        self.run_on(changes, numbers, spare)
        return numbers

    def run_on(self, changes: Sequence[Change], numbers: range, spare: float = 0) -> None:
        """Those of their forks, and of the unchanged agent's, that have not run with these seeds yet."""
        by_label = {label_of(change): change for change in ({}, *changes)}
        cells = [
            (x, number) for x in by_label for number in numbers if number not in self.outcomes.get(x, ())
        ]
        if not cells:
            return
        forks = [self._fork(by_label[label], number) for label, number in cells]
        subject, length = self.runner.subject, float(self.runner.pilot.trajectories.lengths.mean())
        # An even number of pieces keeps two cores busy to the end.
        count = min(2 * ceil(len(forks) / self.forker.side_by_side(subject.simulator) / 2), len(forks))
        pieces = [rows.tolist() for rows in np.array_split(np.arange(len(forks)), count)]
        tests = self.test_share * self.steps, spare / len(forks)
        work = _Work(subject, self.forker, forks, length, *tests, self._states, self.noiseless)
        sums = self.runner.total(f"forks {self.count} on", Outcomes, work, pieces)
        for row, (label, number) in enumerate(cells):
            self.outcomes.setdefault(label, {})[number] = sums.isel(fork=row)
        self.changes |= by_label

    def _fork(self, change: Change, number: int) -> tuple[Change, int, int]:
        placebo = [change[PLACEBO]] if PLACEBO in change else []
        seed = int(draw_seeds(named_rng(self.seed, "fork", number, *placebo), 1)[0])
        own = without_marks(change)
        return own, seed, int(self.steps / self.forker.cost(own)) if EQUAL_TIME in change else self.steps

    def timed(self, change: Change) -> Change:
        """Marked to run for equal time, if it is that slow."""
        is_slow = self.forker.cost(without_marks(change)) > self.max_cost
        return {**change, EQUAL_TIME: True} if is_slow else change

    def label(self, change: Change) -> str:
        """That under which a search runs it."""
        return label_of(self.timed(change))

    @cached_property
    def _states(self) -> np.ndarray | None:
        pilot = self.runner.pilot.trajectories
        return (
            None if self.runner.subject.refusal else pilot.observations[:: ceil(len(pilot) / SPREAD_STATES)]
        )

    @property
    def first_spread(self) -> float:
        return np.nan if self._states is None else spread_of(self.runner.subject.agent.policy, self._states)

    def mean(self, label: str, name: str, *index: int) -> float:
        """Of a field of `Outcomes`, over the seeds that have it."""
        values = np.array([getattr(x, name)[index] for x in self.outcomes[label].values()])
        values = values[~np.isnan(values)]
        return float(values.mean()) if len(values) else np.nan

    @property
    def seeds(self) -> int:
        return len(self.outcomes.get(UNCHANGED, ()))

    @property
    def count(self) -> int:
        return sum(map(len, self.outcomes.values()))

    def diverged(self, label: str) -> int:
        return sum(int(x.diverged) for x in self.outcomes[label].values())
