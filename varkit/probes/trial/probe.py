"""Fork the agent, find the change under which it learns fastest, and confirm that on fresh seeds."""

import numpy as np
import xarray as xr

from varkit.agents.record import Agent
from varkit.config.changes import Change, change_of
from varkit.config.estimator_names import read_name
from varkit.config.probes import TrialConfig
from varkit.config.settings import TrainConfig
from varkit.config.validation import checked
from varkit.core.errors import UsageError
from varkit.core.progress import log
from varkit.estimators.own import named_code
from varkit.probes.protocol import Figures, Probe
from varkit.probes.runner import Runner
from varkit.probes.trial.forker import Forker
from varkit.probes.trial.forks import PLACEBO, TEST_EPISODES, TEST_SHARE, Forks, label_of
from varkit.probes.trial.plan import plan_for
from varkit.probes.trial.runs import RunForker
from varkit.probes.trial.search import ranking, search
from varkit.probes.trial.streams import StreamForker
from varkit.probes.trial.summary import trial_dataset
from varkit.probes.trial.tables import tables
from varkit.probes.trial.verdict import verdict_of
from varkit.updates import Iterate
from varkit.updates.streamed.learner import Learner

WORTH_PROCESSES = 300_000
"""Steps. Starting the processes takes a few seconds."""


def forker_of(agent: Agent, config: TrialConfig) -> Forker:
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


def _checked(forker: Forker, text: str) -> Change:
    change = change_of(text)
    placebo = {PLACEBO: checked(TrialConfig, "seed", change.pop(PLACEBO))} if PLACEBO in change else {}
    return {**forker.checked(change), **placebo}


def measure(runner: Runner, config: TrialConfig) -> xr.Dataset:
    forker, pilot = forker_of(runner.subject.agent, config), runner.pilot.trajectories
    changes = list({label_of(x := _checked(forker, text)): x for text in config.candidates}.values())
    plan = plan_for(config, forker, changes, runner.steps, float(pilot.lengths.mean()))
    runner.budget, forks = plan.budget, Forks(runner, forker, plan.steps, config.seed)
    log.info("about %d forks of %s steps", plan.search_forks + 2 * plan.fresh_seeds, f"{plan.steps:,}")
    start = pilot.episode_returns
    if (
        more := min(int(2 * TEST_SHARE * plan.steps / pilot.lengths.mean()), TEST_EPISODES[1]) - len(start)
    ) > 0:
        data = runner.subject.sample(more, runner.rng).trajectories
        start, runner.steps = np.append(start, data.episode_returns), runner.steps + len(data)
    if plan.budget >= WORTH_PROCESSES:
        runner.use_all_cores()
    best = changes or search(forks, plan.search_forks)[:1]
    if len(changes) > 1:
        forks.run(changes, plan.search_forks // (len(changes) + 1))
        best = ranking(forks)[:1]
    fresh = forks.run(best, config.seeds or plan.seeds_left(runner.steps, forks.count)) if best else range(0)
    label = label_of(best[0]) if best else None
    result = trial_dataset(forks, label, fresh, start)
    notes = forker.notes(plan.steps)
    settings = forker.current(plan.steps)
    own = {key: settings[key] for key in ("gamma", "gae_lambda")}
    attributes = runner.attributes(config, *notes, budget=plan.budget, unchanged=settings, **own)
    return result.assign_attrs(attributes | verdict_of(result, forks, label), fork_steps=plan.steps)


def _own_code(config: TrialConfig) -> str:
    names = (str(change_of(x).get("estimator", "")) for x in (*config.settings, *config.candidates))
    return " ".join(named_code(own) for x in names if x and (own := read_name(x, TrainConfig).own))


def _figures(result: xr.Dataset) -> Figures:
    from varkit.probes.trial.figures import figures_of  # Matplotlib is slow to import.

    return figures_of(result)


PROBE = Probe("trial", TrialConfig, measure, tables, _figures, effort=("budget", 100_000), code=_own_code)
