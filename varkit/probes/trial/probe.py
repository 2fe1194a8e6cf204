"""Fork the agent, find the change under which it learns fastest, and confirm that on fresh seeds."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, lcm

import numpy as np
import xarray as xr
from gymnasium import spaces

from varkit.agents.agent import Agent
from varkit.agents.inputs import observation_space_of
from varkit.config.changes import UNCHANGED, Change, change_of, text_of
from varkit.config.probes import TrialConfig
from varkit.config.settings import MIN_SEEDS
from varkit.config.validation import checked
from varkit.core.errors import BudgetTooSmall, UsageError
from varkit.core.progress import log
from varkit.core.seeding import named_rng
from varkit.estimators.own import named_code
from varkit.probes.protocol import Figures, Probe
from varkit.probes.runner import Runner
from varkit.probes.trial.code import how_to_apply
from varkit.probes.trial.cost import task_step_of
from varkit.probes.trial.forkers import StreamForker
from varkit.probes.trial.forks import (
    PLACEBO,
    TEST_EPISODES,
    TEST_SHARE,
    Forker,
    Forks,
    fork_cost,
    fresh_returns,
    label_of,
    without_marks,
)
from varkit.probes.trial.library import LibraryForker
from varkit.probes.trial.runs import RunForker, own_names
from varkit.probes.trial.search import Search, changes_something, ranking
from varkit.probes.trial.starts import Start, statistics_of
from varkit.probes.trial.summary import tables, trial_dataset
from varkit.probes.trial.verdict import checks_as_json, verdict_of
from varkit.simulators import Simulator
from varkit.simulators.make import classes_of
from varkit.simulators.spaces import bounds_of
from varkit.updates import Iterate
from varkit.updates.learner import Learner, Unforkable

WORTH_PROCESSES = 300_000
"""Steps. Starting the processes takes a few seconds."""
CHOICE_FORKS, FRESH_SEEDS, USUAL_BUDGET = 52, 12, 1_500_000
"""What given changes want up to that budget. Of a larger one, part goes on more forks and part on longer."""
SEARCH_FORKS, SEARCH_SEEDS, SEARCH_BUDGET = 40, 8, 3_500_000
"""The same for a search, whose fresh seeds each cost more."""
FEWEST_SEARCH_FORKS = 18
LONGER = 4
"""A search's best change is confirmed over this many times the steps of its other forks."""
LONG_ENOUGH = 100_000
"""Steps that show a gait. A confirmation that would be a little shorter takes fewer forks instead."""
LONG_TEST_SHARE, GAIN_SHARE = 0.08, 0.06
"""Of a confirming fork's steps for its fresh episodes, and of the budget for the step gain."""
SHORTEST = 1000
"""The fewest steps of a fork, unless the user chooses them."""
MOST = 4
"""Short forks leave steps for more of them, up to this many times the usual number."""
MARGIN = 1.04
"""Episodes lengthen as forks learn."""
NORMALIZER_STEPS, NORMALIZER_SHARE = 10_000, 0.03
"""A new normaliser's statistics come from that many steps, or from that share of a small budget."""
START_EPISODES, ARM_EPISODES = 500, 1000
"""The further episodes that a spare budget buys: of the agent as it is, and of each confirmed arm's forks.
With few, no episode may show a rare fall, and the interval would leave that out."""


def forker_of(agent: Agent, config: TrialConfig) -> Forker:
    if agent.library and isinstance(agent.learner, Unforkable):
        return LibraryForker.of_library(agent, agent.library, config)
    if isinstance(agent.learner, Learner):
        return StreamForker.of(agent, agent.learner, config)
    if isinstance(agent.learner, Iterate):
        return RunForker.of(agent, agent.learner, config)
    if agent.learner is not None:
        raise UsageError(f"{agent.name} cannot be trained on: {agent.learner.reason}")
    raise UsageError(
        f"{agent.name} is a bare policy. A trial needs its way of training too, which an agent from "
        "Stable-Baselines3, CleanRL or a varkit run has"
    )


def measure(runner: Runner, config: TrialConfig) -> xr.Dataset:
    subject, pilot = runner.subject, runner.pilot.trajectories
    forker = started(checked_forker(subject.agent, config), runner, config)
    changes, notes = _candidates(forker, config)
    length = float(pilot.lengths.mean())
    plan = plan_for(config, forker, changes, runner.steps, length)
    # The share of the further episodes that the forks leave room for. Their lengths vary, so some is kept.
    wanted = (START_EPISODES + 2 * ARM_EPISODES) * length
    share = min(0.8 * (config.budget - plan.budget) / wanted, 1)
    runner.budget = budget = plan.budget + int(share * wanted)
    before = subject.simulator.steps
    require_stable_settings(subject.agent, config, subject.simulator)
    runner.steps += subject.simulator.steps - before
    log.info("about %d forks of up to %s steps", plan.search_forks + 2 * plan.fresh_seeds, f"{plan.steps:,}")
    usual = min(int(2 * TEST_SHARE * plan.search_steps / length), START_EPISODES)
    start = np.append(pilot.episode_returns, _start_returns(runner, usual - len(pilot.lengths)))
    if not changes or any("norm_obs" in x for x in (forker.given, *changes)):
        forker = with_more_observations(forker, runner, plan.budget, config.seed)
    if budget >= WORTH_PROCESSES:
        runner.use_all_cores()

    forks, checks = Forks(runner, forker, plan.search_steps, config.seed, config.max_cost), []
    if changes:
        best = _best_of(forks, changes, plan.search_forks)
    else:
        search = Search(forks, plan.search_forks, int(GAIN_SHARE * plan.budget))
        best, checks = search.best(), search.checks
        forks.steps, forks.test_share, forks.noiseless = plan.steps, LONG_TEST_SHARE, True
    label, fresh = None, range(0)
    if best is not None:
        label, seeds = label_of(best), config.seeds or plan.seeds_left(forks, best, length)
        fresh = forks.run([best, forks.timed(best)], seeds, spare=share * 2 * ARM_EPISODES * length)
    start = np.append(start, _start_returns(runner, int(share * START_EPISODES)))

    result = trial_dataset(forks, label, fresh, start)
    budget_binds = config.seeds is None and plan.budget > config.budget / 2
    remedy = "give four times the budget" if budget_binds else f"try {4 * len(fresh)} seeds"
    verdict, faults, advice, change = verdict_of(result, forks, label, remedy, checks)
    paste = how_to_apply(subject, forker, change, plan.steps)
    settings = forker.current(plan.steps)
    if forker.given:
        notes.append(f"All forks, the unchanged too, have {text_of(forker.given)}.")
    attributes = runner.attributes(
        config,
        *notes,
        *forker.notes(plan.steps),
        budget=budget,
        unchanged=settings,
        gamma=settings["gamma"],
        gae_lambda=settings["gae_lambda"],
    )
    return result.assign_attrs(
        attributes,
        verdict=verdict,
        advice=" ".join(filter(None, [runner.contradiction, faults, advice, paste.caveat])),
        faults=faults,
        recommendation=json.dumps(paste.recommendation),
        change=json.dumps(change),
        checks=checks_as_json(checks, forks, change),
        afresh=int(isinstance(forker, StreamForker) and forker.start.afresh),
        code=paste.code,
        fork_steps=plan.steps,
    )


def started(forker: Forker, runner: Runner, config: TrialConfig) -> Forker:
    """With the start that the trial asks for, and what it takes to change the task's scales."""
    if not isinstance(forker, StreamForker):
        return forker
    agent, learner = runner.subject.agent, forker.learner
    afresh = learner.algo == "CleanRL" if config.afresh is None else config.afresh
    if afresh:
        learner = replace(learner, moments=None, progress=None)
    bounds = bounds_of(runner.subject.simulator.action_space)
    start = Start.of(runner.pilot.trajectories, learner.scaler, afresh=afresh, bounds=bounds)
    is_as_seen = agent.origin and agent.inputs in (None, agent.origin.inputs) and not agent.frame_stack
    space = observation_space_of(agent.spec) if is_as_seen and start.observations else None
    if not (isinstance(space, spaces.Box) and len(space.shape) == 1):
        start = replace(start, observations=None)
    names = [agent.spec.id or "", *(x.__name__ for x in classes_of(runner.subject.simulator))]
    return replace(forker, learner=learner, start=start, task_step=task_step_of(names))


def with_more_observations(forker: Forker, runner: Runner, budget: int, seed: int) -> Forker:
    """A new normaliser goes on updating, so one batch would overturn the statistics of a few short episodes.

    An input that an episode keeps, such as a goal, would then shift under the policy.
    """
    subject, pilot = runner.subject, runner.pilot.trajectories
    steps = min(NORMALIZER_STEPS, NORMALIZER_SHARE * budget, subject.held_steps) - len(pilot)
    episodes = int(steps / pilot.lengths.mean())
    if not isinstance(forker, StreamForker) or forker.start.observations is None or episodes < 1:
        return forker
    more = subject.sample(episodes, named_rng(seed, "normaliser")).trajectories
    runner.steps += len(more)
    observations = statistics_of(np.concatenate([pilot.observations, more.observations]))
    return replace(forker, start=replace(forker.start, observations=observations))


def checked_forker(agent: Agent, config: TrialConfig) -> Forker:
    """Refuses `settings` that the agent cannot train under, by name."""
    forker = forker_of(agent, config)
    if getattr(config, "afresh", None) and not isinstance(forker, StreamForker):
        raise UsageError(
            "`afresh=` needs an agent from Stable-Baselines3 or CleanRL. For new varkit runs, use a sweep"
        )
    try:
        forker.checked({})
    except UsageError as error:
        if not config.settings:
            raise
        raise UsageError(f"`settings='{config.settings[0]}'` cannot be used: {error}") from None
    return forker


def require_stable_settings(agent: Agent, config: TrialConfig, simulator: Simulator) -> None:
    """One update shows `settings` that are wildly wrong, before the budget is spent and a change blamed."""

    def diverges(config: TrialConfig) -> bool:
        forker = forker_of(agent, config)
        forker.side_by_side(simulator)  # It refuses more streams than the simulator has slots.
        [fork] = forker.train(simulator, [({}, 0)], forker.batch_steps({}))
        return fork.diverged

    if not (config.settings and diverges(config)):
        return
    with suppress(UsageError):  # The agent may lack settings that only the user's supply.
        if diverges(replace(config, settings=())):
            return
    raise UsageError(
        f"under `settings='{config.settings[0]}'` the agent diverges in its first update, before any change "
        "is tried"
    )


def _candidates(forker: Forker, config: TrialConfig) -> tuple[list[Change], list[str]]:
    """The distinct changes to try, and a note on each candidate that is left out since it changes nothing."""
    changes, idle = {}, []
    for text in config.candidates:
        change = change_of(text)
        placebo = {PLACEBO: checked(TrialConfig, "seed", change.pop(PLACEBO))} if PLACEBO in change else {}
        change = {**forker.checked(change), **placebo}
        if changes_something(forker, change):
            changes[label_of(change)] = change
        else:
            idle.append(f"{text} changes nothing: the unchanged agent has that already")
    if idle and not changes:
        raise UsageError(idle[0])
    return list(changes.values()), [f"{reason}. It is left out." for reason in idle]


def _start_returns(runner: Runner, episodes: int) -> np.ndarray:
    """The returns of that many more episodes of the agent as it is."""
    if episodes <= 0:
        return np.empty(0)
    subject, length = runner.subject, runner.pilot.trajectories.lengths.mean()
    before = subject.simulator.steps
    returns = fresh_returns(subject, subject.agent.policy, episodes, length, runner.rng)
    runner.steps += subject.simulator.steps - before
    return returns


def _best_of(forks: Forks, changes: list[Change], count: int) -> Change | None:
    """From about `count` forks. None if all diverge."""
    if len(changes) == 1:
        return changes[0]
    forks.run(changes, count // (len(changes) + 1))
    return next(iter(ranking(forks)), None)


@dataclass(frozen=True)
class Plan:
    """How a budget is divided into forks."""

    budget: int
    """The steps that it should take."""
    search_steps: int
    steps: int
    """Of each fork that looks for the best change, and of each that confirms it."""
    search_forks: int
    fresh_seeds: int

    def seeds_left(self, forks: Forks, best: Change, episode_length: float) -> int:
        """The fresh seeds that the budget allows, once the earlier forks have shown their cost."""
        arms, spent = 2.0, forks.runner.steps
        if forks.timed(best) != best:
            arms += 1 / forks.forker.cost(best) + TEST_SHARE
        if not forks.count:
            return max(MIN_SEEDS, int(2 * self.fresh_seeds / arms))
        long = _long_cost(self.steps, episode_length) + forks.forker.run_in
        cost = long if forks.noiseless else spent / forks.count
        return max(MIN_SEEDS, int((self.budget - spent) / (arms * MARGIN * cost)))


def _long_cost(steps: float, episode_length: float) -> float:
    """About the simulator steps of a fork that confirms a search's change, with its noiseless episodes."""
    return steps + 1.25 * max(LONG_TEST_SHARE * steps, TEST_EPISODES[0] * episode_length)


def _search_cost(forker: Forker, short: float, long: float, length: float, forks: int, seeds: int) -> float:
    """The diagnosis costs about as much as four more forks at most."""
    searching = (forks + 4) * (fork_cost(short, length) + forker.run_in)
    confirming = 2 * seeds * (_long_cost(long, length) + forker.run_in)
    return MARGIN * (searching + confirming) / (1 - GAIN_SHARE)


def least_budget(forker: Forker, spent: int, episode_length: float) -> int:
    """For a search. The pilot's episodes stand for others, which may be longer."""
    steps = 1.3 * max(forker.batch_steps({}), SHORTEST / 2)
    cost = _search_cost(forker, steps, LONGER * steps, 1.5 * episode_length, FEWEST_SEARCH_FORKS, MIN_SEEDS)
    return 2 * spent + ceil(cost)


def plan_for(
    config: TrialConfig, forker: Forker, changes: list[Change], spent: int, episode_length: float
) -> Plan:
    """Forks are as long as the budget allows. Where a batch is large they are fewer, since each needs two."""
    if not changes:
        return _plan_search(config, forker, spent, episode_length)
    growth = min(max(config.budget / USUAL_BUDGET, 1) ** 0.4, 2)
    fresh, rows = config.seeds or round(growth * FRESH_SEEDS), len(changes) + 1 if len(changes) > 1 else 0
    each = max(3, min(fresh // 2, round(growth * CHOICE_FORKS) // (len(changes) + 1)))
    # Each fresh seed trains two forks: the best change, and the unchanged agent.
    fewest, wanted = 3 * rows + 2 * (config.seeds or MIN_SEEDS), each * rows + 2 * fresh
    affordable = int(((config.budget - spent) / MARGIN / wanted - forker.run_in) / (1 + TEST_SHARE))
    steps = _fork_steps(config, forker, changes, affordable)

    cost = MARGIN * (fork_cost(steps, episode_length) + forker.run_in)
    count = int((config.budget - spent) / cost)
    if count < fewest:
        raise BudgetTooSmall(config.budget, spent + cost * fewest)
    if config.seeds is None:
        count = min(count, MOST * wanted)
        fresh = min(max(MIN_SEEDS, count * fresh // wanted), MIN_SEEDS + (count - fewest) // 2)
    else:
        count = min(count, wanted)
    search_forks = 0 if len(changes) == 1 else count - 2 * fresh
    return Plan(min(config.budget, spent + ceil(count * cost)), steps, steps, search_forks, fresh)


def _plan_search(config: TrialConfig, forker: Forker, spent: int, episode_length: float) -> Plan:
    left, batch = config.budget - spent, forker.batch_steps({})

    def cost(short: int, forks: int, seeds: int) -> float:
        long = config.steps or LONGER * short
        return _search_cost(forker, short, long, episode_length, forks, config.seeds or seeds)

    def counts(scale: float) -> tuple[int, int]:
        return max(int(scale * SEARCH_FORKS), FEWEST_SEARCH_FORKS), max(
            round(scale * SEARCH_SEEDS), MIN_SEEDS
        )

    if config.steps:
        short = max(_fork_steps(config, forker, [], 0) // LONGER, batch)
    else:
        growth = min(max(config.budget / SEARCH_BUDGET, 1) ** 0.4, 2)
        affordable = LONG_ENOUGH * left / cost(LONG_ENOUGH, *counts(growth))
        batches = max(int(affordable / batch), ceil(SHORTEST / 2 / batch))
        if LONGER * affordable > 0.75 * LONG_ENOUGH:
            batches = max(batches, ceil(LONG_ENOUGH / LONGER / batch))
        if cost(2 * batch, *counts(0)) <= left:
            batches = max(batches, 2)
        short = batches * batch
    scales = np.linspace(1 if config.seeds else MOST, 0, 81)
    if (scale := next((x for x in scales if cost(short, *counts(x)) <= left), None)) is None:
        raise BudgetTooSmall(config.budget, spent + cost(short, *counts(0)))
    forks, seeds = counts(scale)
    budget = spent + int(cost(short, forks, seeds))
    return Plan(budget, short, config.steps or LONGER * short, forks, config.seeds or seeds)


def _fork_steps(config: TrialConfig, forker: Forker, changes: list[Change], affordable: int) -> int:
    batches = {label_of(change): forker.batch_steps(without_marks(change)) for change in ({}, *changes)}
    largest = max(batches.values())
    if config.steps is not None:
        if config.steps >= largest:
            return config.steps
        cause = max(batches, key=batches.__getitem__)
        if cause == UNCHANGED and config.settings:
            cause = f"`settings='{config.settings[0]}'`"
        raise UsageError(f"`steps=` is {config.steps:,}, less than one batch of {largest:,} steps ({cause})")
    # Where it can, the length holds whole batches of every size.
    steps, unit = max(affordable, 2 * largest, SHORTEST), lcm(*batches.values())
    rounded = unit * round(steps / unit)
    return rounded if abs(rounded / steps - 1) < 0.13 else steps // largest * largest


def _own_code(config: TrialConfig) -> str:
    return " ".join(map(named_code, own_names(config)))


def _figures(result: xr.Dataset) -> Figures:
    from varkit.probes.trial.figures import figures_of  # Matplotlib is slow to import.

    return figures_of(result)


PROBE = Probe("trial", TrialConfig, measure, tables, _figures, effort=("budget", 100_000), code=_own_code)
