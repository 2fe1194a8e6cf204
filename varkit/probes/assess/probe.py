"""Measure each estimator on the exact problems, on the agent's own batches, and by training forks with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import process_time
from typing import cast

import numpy as np
import xarray as xr

from varkit.config.changes import UNCHANGED, Change
from varkit.config.estimator_names import STANDARD, read_name
from varkit.config.probes import AssessConfig, TrialConfig
from varkit.config.settings import MIN_SEEDS, MIN_UNITS, TrainConfig
from varkit.core.errors import BudgetTooSmall, RunError, UsageError
from varkit.core.importing import fault_of
from varkit.core.progress import log
from varkit.core.seeding import named_rng
from varkit.estimators import Estimator
from varkit.estimators.own import GIVEN, named_code, with_objects
from varkit.probes.assess.exact import Findings, find_bias, on_exact_problems
from varkit.probes.assess.summary import assessment, restate, tables
from varkit.probes.compare.changes import Changes, change_named, least_steps
from varkit.probes.fitting import FIT_SHARE
from varkit.probes.protocol import Figures, Probe
from varkit.probes.runner import Runner
from varkit.probes.subject import Subject
from varkit.probes.trial.forkers import StreamForker
from varkit.probes.trial.forks import Forker, Forks, fork_cost, fresh_returns, label_of
from varkit.probes.trial.probe import MARGIN, SHORTEST, WORTH_PROCESSES, checked_forker
from varkit.probes.trial.runs import RunForker, own_names
from varkit.probes.trial.search import changes_something
from varkit.simulators import Simulator
from varkit.stats.sums import Sums
from varkit.updates.loop import Trained

FROZEN_SHARE = 0.2
"""Of the budget. The forks get the rest, since they resolve last."""
MORE_TESTING = 0.4
"""Further steps of fresh episodes, over those of a fork's training. With only a trial's, most of a fork's
noise on HalfCheetah is the luck of those episodes."""
USUAL_SEEDS, MOST_SEEDS = 12, 1000
LONGEST, LONGEST_BATCHES = 50_000, 12
"""Forks are no longer than the greater of these, in steps and in batches. A further budget buys seeds."""


@dataclass(frozen=True)
class _Rows:
    """Trains forks under the user's objects, in any process, and names the row that raises an error."""

    forker: Forker
    objects: Mapping[str, Estimator]

    def side_by_side(self, simulator: Simulator) -> int:
        return self.forker.side_by_side(simulator)

    def train(self, simulator: Simulator, forks: Sequence[tuple[Change, int]], steps: int) -> list[Trained]:
        try:
            with with_objects(self.objects):
                return self.forker.train(simulator, forks, steps)
        except RunError:
            raise
        except Exception as error:  # The user's estimator may raise anything.
            if len(forks) > 1:  # Trained alone, each shows whether it is to blame.
                return [self.train(simulator, [fork], steps)[0] for fork in forks]
            raise UsageError(f"a fork with {label_of(forks[0][0])} raised {fault_of(error)}") from error


@dataclass(frozen=True)
class _Start(Sums):
    """Episodes of the agent as it is."""

    mean_return: np.ndarray
    steps: np.ndarray
    seconds: np.ndarray


def _start(subject: Subject, seed: int, episodes: int, length: float, number: int) -> _Start:
    before, started = subject.simulator.steps, process_time()
    returns = fresh_returns(subject, subject.agent.policy, episodes, length, named_rng(seed, "start", number))
    return _Start(
        returns.mean(), np.array(subject.simulator.steps - before), np.array(process_time() - started)
    )


def measure(
    runner: Runner, config: AssessConfig, objects: Mapping[str, Estimator] | None = None
) -> xr.Dataset:
    """`objects` are the user's estimators, under the names that stand for them in the config."""
    config.require_used()
    with with_objects(objects or {}):
        return _measure(runner, config, objects or {})


def _measure(runner: Runner, config: AssessConfig, objects: Mapping[str, Estimator]) -> xr.Dataset:
    subject, length = runner.subject, float(runner.pilot.trajectories.lengths.mean())
    forker = checked_forker(subject.agent, _as_trial(config))
    changes, twins = _changes(forker, config.estimators)
    assert isinstance(forker, RunForker | StreamForker)
    forker.side_by_side(subject.simulator)  # It refuses more streams than the simulator has slots.
    plan = partial(_plan, config, forker, list(changes.values()), length)
    frozen_budget = max(FROZEN_SHARE * config.budget, MIN_UNITS * forker.batch_steps({}))
    steps, _ = plan(max(frozen_budget, least_steps(runner, forker) / (1 - FIT_SHARE)), config.steps)
    design = Changes.of(runner, forker, list(changes), runner.fitting(frozen_budget), config.seed, steps)
    frozen_budget = max(frozen_budget, runner.steps + design.least_steps)
    steps, seeds = plan(frozen_budget, steps)
    log.info("%d forks of %s steps for each estimator", seeds, f"{steps:,}")
    if config.budget >= WORTH_PROCESSES and not objects:
        runner.use_all_cores()
    frozen = design.measure(runner, frozen_budget - runner.steps)

    settings = forker.current(steps)
    check = partial(find_bias, settings["gae_lambda"], config.budget, config.seed)
    tested = [[on_exact_problems(forker, change)] for change in changes.values()]
    findings = runner.totals("exact problems", Findings, check, tested)
    on_streams = [
        isinstance(forker, StreamForker) or bool(forker.config_with(x).streams) for x in changes.values()
    ]
    words = [findings.isel(group=row).words(settings["gae_lambda"], x) for row, x in enumerate(on_streams)]

    episodes = round(_testing_steps(steps, length) / length)
    play = partial(_start, subject, config.seed, episodes, length)
    start = runner.totals("start", _Start, play, [[number] for number in range(seeds)])
    forks = Forks(runner, cast(Forker, _Rows(forker, objects)), steps, config.seed)
    forks.run(list(changes.values()), seeds, spare=MORE_TESTING * steps * seeds * len(changes))
    outcomes = [list(forks.outcomes[label_of(change)].values()) for change in changes.values()]

    sampling = forker.batch_steps({}) * start.seconds.sum() / start.steps.sum()
    result = assessment(frozen, words, outcomes, start.mean_return, sampling, steps)
    result = result.sel(estimator=list(twins.values())).assign_coords(estimator=list(twins))
    notes = [f"{name} is the same as {twin} on this agent." for name, twin in twins.items() if name != twin]
    for name, own in zip(changes, on_streams, strict=True):
        if on_streams[0] and not own:
            notes.append(f"{name} needs whole episodes, so its batches are those, and not the run's streams.")
    if forker.given:
        notes.append(f"All rows, the standard too, have {label_of(forker.given)}.")
    attributes = runner.attributes(
        config, *notes, *frozen.attrs["notes"].splitlines(), gamma=settings["gamma"], unchanged=settings
    )
    result = result.assign(name=("estimator", list(twins)), spent=runner.steps).assign_attrs(attributes)
    return restate(result, config.reference, config.labels)


def _as_trial(config: AssessConfig) -> TrialConfig:
    """That which forks the agent in the same way."""
    keys = ("gamma", "gae_lambda", "horizon", "n_steps", "n_envs", "normalize_advantage", "settings")
    named = [f"estimator={own}" for name in config.estimators if (own := read_name(name, TrainConfig).own)]
    return TrialConfig(**{key: getattr(config, key) for key in keys}, candidates=tuple(named))


def _changes(forker: Forker, names: Sequence[str]) -> tuple[dict[str, Change], dict[str, str]]:
    """The distinct changes by name; and for every name, the first that makes the same change."""
    changes, twins, firsts = {STANDARD: change_named(forker, STANDARD)}, {}, {UNCHANGED: STANDARD}
    for name in (STANDARD, *names):
        try:
            change = change_named(forker, name)
        except UsageError as error:
            raise UsageError(f"{name}: {error}") from None
        label = label_of(change) if changes_something(forker, change) else UNCHANGED
        twins[name] = firsts.setdefault(label, name)
        changes.setdefault(twins[name], change)
    if len(changes) == 1:
        raise UsageError(f"{names[0]} changes nothing: the agent has that already")
    return changes, twins


def _testing_steps(steps: int, length: float) -> float:
    """Of the fresh episodes of a fork that trains for `steps`."""
    return fork_cost(steps, length) - steps + MORE_TESTING * steps


def _plan(
    config: AssessConfig,
    forker: Forker,
    changes: list[Change],
    length: float,
    frozen: float,
    steps: int | None,
) -> tuple[int, int]:
    """The steps of each fork, unless they are given, and the seeds that fit in what `frozen` steps leave."""
    batch, left = max(map(forker.batch_steps, changes)), config.budget - frozen
    # A run's fork may first fit what is new in its estimator on a spare batch, and run its streams in.
    spare = isinstance(forker, RunForker) * batch * (len(changes) - 1) + forker.run_in * len(changes)

    def seed_cost(steps: int) -> float:
        """A fork for each row, and episodes of the agent as it is."""
        return MARGIN * (len(changes) * steps + (len(changes) + 1) * _testing_steps(steps, length) + spare)

    if steps is None:
        steps = max(LONGEST // batch, LONGEST_BATCHES) * batch
        while (config.seeds or USUAL_SEEDS) * seed_cost(steps) > left and steps - batch >= max(
            2 * batch, SHORTEST
        ):
            steps -= batch
    if steps < batch:
        raise UsageError(f"`steps=` is {steps:,}, less than one batch of {batch:,} steps")
    if (needed := (config.seeds or MIN_SEEDS) * seed_cost(steps)) > left:
        raise BudgetTooSmall(config.budget, max(frozen + needed, needed / (1 - FROZEN_SHARE)))
    return steps, config.seeds or min(int(left / seed_cost(steps)), MOST_SEEDS)


def _own_code(config: AssessConfig) -> str:
    names = own_names(_as_trial(config))
    return " ".join(named_code(name) for name in names if not name.startswith(GIVEN))


def _figures(result: xr.Dataset) -> Figures:
    from varkit.probes.assess.figures import draw  # Matplotlib is slow to import.

    return {"assessment": draw}


PROBE = Probe("assess", AssessConfig, measure, tables, _figures, code=_own_code)
