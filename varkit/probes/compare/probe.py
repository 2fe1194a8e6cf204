"""`compare`: choose the rows, fit the frozen reference, run the replicate batches, and sum up."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache, partial
from math import gcd
from typing import Any

import numpy as np
import xarray as xr

from varkit.agents.agent import Agent
from varkit.agents.checkpoint import Checkpoint
from varkit.baselines import NeuralBaseline
from varkit.config.editions import RELEASED
from varkit.config.probes import CompareConfig, ForkConfig, TrialConfig
from varkit.config.settings import MAX_BATCH_STEPS, MAX_BUDGET, MIN_UNITS, TrainConfig
from varkit.core.errors import UsageError
from varkit.core.memory import require_memory
from varkit.core.seeding import named_rng
from varkit.core.threads import chunks
from varkit.episodes.returns import time_limit
from varkit.episodes.streams import Streams
from varkit.estimators import Batch, Estimator, PolicyGradient, needs_of
from varkit.estimators.policy_gradient import as_clipped
from varkit.policies.held import HeldNoisePolicy
from varkit.probes.compare.batches import (
    Episodes,
    RunStreams,
    Signals,
    batching_of,
    own_batches,
    with_own_estimator,
)
from varkit.probes.compare.changes import Changes
from varkit.probes.compare.held import measure_held
from varkit.probes.compare.reference import fit_reference
from varkit.probes.compare.replicates import ComparisonSums, ReplicateOrder, Replication
from varkit.probes.compare.rows import (
    Row,
    Units,
    as_trained,
    baseline_name,
    first_fitted,
    is_unbiased,
    own_code,
    rows_of,
)
from varkit.probes.compare.summary import GROUPS, comparison_dataset
from varkit.probes.compare.tables import tables
from varkit.probes.fitting import FIT_SHARE, thorough_regressor
from varkit.probes.protocol import Figures, Probe
from varkit.probes.runner import Runner
from varkit.probes.trial.probe import checked_forker
from varkit.probes.unseen import open_limits
from varkit.results.comparable import UNBIASED, UNITLESS
from varkit.results.formatting import counted, number
from varkit.stats.sketch import Sketch
from varkit.updates import batch_episodes

RARE = 0.02
WORTH_CONTROL = 20_000
"""The fewest steps to fit the controlled reference on."""
STEPS_AT_ONCE = 100_000
BATCHES = tuple(int(digit * 10**power) for power in range(1, 8) for digit in (1, 2, 5))


def measure(
    runner: Runner, config: CompareConfig, *, estimators: Mapping[str, Estimator] | None = None
) -> xr.Dataset:
    subject = runner.subject
    if isinstance(policy := subject.agent.policy, HeldNoisePolicy):
        if estimators or config.estimators or config.changes or config.step_gain:
            raise UsageError(f"{subject.agent.name}: {policy.refusal}: leave out estimators and changes")
        return measure_held(runner, config, policy)
    rows = rows_of(subject.agent, config, subject.gae_lambda, estimators or {})
    agent = with_own_estimator(subject.agent, config, (estimators or {}).values())
    design, fitting, units = _design(runner, agent, config, rows)
    changes, notes = _changes(runner, config, fitting)
    unitless = [label for label, row in rows.items() if units.lacked_by(row.estimator)]
    own = design.own
    own_is_unitless = (
        isinstance(own, Episodes | RunStreams) and own.estimator and units.lacked_by(own.estimator.plain)
    )
    sums = runner.totals("group", ComparisonSums, design, _orders(design, config.replicates))
    if isinstance(own, Streams):
        # One episode of another length is enough to put a stream out of phase for good.
        period = gcd(own.period, *np.flatnonzero(_lengths(sums)).tolist())
        if period != own.period:
            design = replace(design, own=replace(own, period=period))
            sums = runner.totals("drifting", ComparisonSums, design, _orders(design, config.replicates))
    more = xr.Dataset()
    if changes:
        more = changes.measure(runner, config.replicates * config.episodes * design.episode_length)
    result = _result(runner, design, config, sums, *notes, *more.attrs.get("notes", "").splitlines())
    result = result.assign({name: x for name, x in more.items() if "stat" in x.dims})
    result["variance"].attrs[UNITLESS] = json.dumps(unitless)
    result["bias2"].attrs[UNBIASED] = json.dumps(
        [x for x, row in design.estimators.items() if is_unbiased(row)]
    )
    for name in ("own_variance", "own_episode_variance") if own_is_unitless else ():
        result[name].attrs["units"] = "1"
    fit_steps = len(fitting.trajectories)
    return result.assign_attrs(fit_steps=fit_steps, k_baseline=baseline_name(subject.agent, config))


def _changes(runner: Runner, config: CompareConfig, fitting: Batch) -> tuple[Changes | None, list[str]]:
    """Those to measure, or else a note on why there can be none."""
    if not (config.changes or config.step_gain):
        return None, []
    trial, grid = TrialConfig(**{x.name: getattr(config, x.name) for x in fields(ForkConfig)}), []
    if config.step_gain:
        grid += [f"folds={count}" for count in sorted(config.folds)]
        grid += [f"gae_lambda={value:g}" for value in sorted(config.gae_lambdas)]
        grid += [f"ipg,scale={scale:g}" for scale in sorted(config.ipg_scales)]
    try:
        forker = checked_forker(runner.subject.agent, trial)
        return Changes.of(runner, forker, config.changes, fitting, config.seed, optional=grid), []
    except UsageError as error:
        if config.changes or config.settings:
            raise
        return None, [f"The step gain is left out: {error}."]


def _lengths(sums: ComparisonSums) -> np.ndarray:
    """The episodes of each length, in all the agent's streams."""
    assert sums.own is not None and sums.own.lengths is not None
    return sums.own.lengths.sum(axis=0)


def _design(
    runner: Runner, agent: Agent, config: CompareConfig, rows: dict[str, Row]
) -> tuple[Replication, Batch, Units]:
    """The design, the episodes that its frozen parts were fitted on, and the test of a row's units."""
    subject, pilot, rng = runner.subject, runner.pilot, runner.rng
    length = pilot.trajectories.lengths.mean()
    own_of = partial(own_batches, agent, config, subject.gae_lambda)
    _require_within_limits(config, length, own_of(pilot.trajectories.lengths))
    _require_memory(config, pilot, own_of(pilot.trajectories.lengths))
    if any(needs_of(row.estimator).group_size > 1 for row in rows.values()):
        subject.require_restorable()
    measured = config.replicates * config.episodes * length
    fitting = runner.fitting(config.fit_steps / FIT_SHARE if config.fit_steps else measured)
    fitting = replace(fitting, horizon=time_limit(fitting.trajectories, fitting.horizon))
    baseline = NeuralBaseline(thorough_regressor(fitting), horizon_aware=True)
    reference = baseline.fit(fitting.steps, rng).predict
    own = own_of(fitting.trajectories.lengths)

    @cache
    def sample(group_size: int) -> Batch:
        batch = subject.sample(config.episodes, named_rng(config.seed, "units"), group_size=group_size)
        runner.steps += len(batch.trajectories)
        return replace(batch, horizon=fitting.horizon)

    units = Units(sample, reference)
    rows = {label: replace(x, estimator=as_trained(x.estimator, agent, units)) for label, x in rows.items()}
    critics = {"agent": (agent.critic, agent.bootstrap)} if agent.critic else {}
    if config.gae_lambdas:
        lambdas = tuple(sorted({*config.gae_lambdas, subject.gae_lambda}))
        signals = Signals(reference, critics | {"refitted": (reference, False)}, lambdas)
    else:
        signals = Signals(reference, critics, (subject.gae_lambda,) if isinstance(own, Streams) else ())
    wanted = config.gae_lambdas or isinstance(own, Episodes | RunStreams) or (own and agent.critic)
    training = agent.training or RELEASED[0].config(TrainConfig, {})
    design = Replication(
        subject=subject,
        estimators=first_fitted(rows, fitting, config.seed),
        signals=signals,
        own=(own or Episodes(config.episodes)) if wanted else None,
        episodes=config.episodes,
        episode_length=length,
        horizon=fitting.horizon,
        fold_steps=(training.cg_steps, training.cg_damping) if config.fold_cosine else None,
        seed=config.seed,
        sketch=Sketch.of(agent.policy.blocks, config.seed),
        controlled=fit_reference(fitting, config.seed)
        if len(fitting.trajectories) >= WORTH_CONTROL
        else None,
    )
    return design, fitting, units


def _require_within_limits(config: CompareConfig, length: float, own: Streams | Episodes | None) -> None:
    steps = config.episodes * length
    if steps > MAX_BATCH_STEPS:
        raise UsageError(
            f"{config.episodes:,} episodes make a batch of {steps:,.0f} steps, above {MAX_BATCH_STEPS:,}"
        )
    own_steps = own.episodes_for(config.replicates) * length if own else 0
    if max(steps * config.replicates, own_steps) > MAX_BUDGET:
        raise UsageError(
            f"{config.replicates:,} replicates take over {MAX_BUDGET:,} steps, which is the limit"
        )


def _require_memory(config: CompareConfig, pilot: Batch, own: Streams | Episodes | None) -> None:
    """A batch is held whole: a few copies of its observations, and of the policy's outputs."""
    data = pilot.trajectories
    step = 16 * data.observations.shape[1] + 32 * pilot.policy.outputs(data.observations[:1]).shape[1]
    require_memory(
        config.episodes, "episodes in a batch", step * data.lengths.mean(), advice="Lower `episodes=`"
    )
    if own:
        steps = own.steps if isinstance(own, Streams) else own.count * data.lengths.mean()
        require_memory(steps, "steps in the agent's own batch", step)


def _orders(design: Replication, replicates: int) -> list[list[ReplicateOrder]]:
    """Each group's pieces. One is never smaller than the least that the agent's own batches need."""
    count, own = min(GROUPS, replicates), design.own
    each = max(design.episodes, own.episodes_for(replicates) / replicates if own else 0)
    room = min(STEPS_AT_ONCE, design.subject.piece_steps() / 2) / design.episode_length
    at_once = max(1, int(max(room, own.episodes_for(1) if own else 0) / each))
    sizes = np.diff(np.arange(count + 1) * replicates // count).tolist()
    return [
        [ReplicateOrder(group, part.start, part.stop - part.start) for part in chunks(size, at_once)]
        for group, size in enumerate(sizes)
    ]


def _result(
    runner: Runner, design: Replication, config: CompareConfig, sums: ComparisonSums, *of_changes: str
) -> xr.Dataset:
    subject, own = design.subject, design.own
    agent, streams = subject.agent, own if isinstance(own, Streams) else None
    own_steps = streams.steps if streams else agent.batch_steps
    sizes = {*BATCHES, own_steps, config.batch_steps} if config.gae_lambdas else set()
    result = comparison_dataset(design, sums, np.array(sorted(filter(None, sizes))))
    settings: dict[str, Any] = {"batch_steps": config.batch_steps or own_steps}
    if streams:
        batching = streams.batching
        settings |= {"n_steps": streams.n_steps, "n_envs": streams.n_envs}
        settings["normalize_advantage"] = batching.centred
    notes = _drift_notes(streams, _lengths(sums)) if streams else []
    if batching_of(agent, config) and not agent.critic:
        notes.append("The agent's critic is unknown, so the variance of its own batch is not measured.")
    elif agent.batching and not streams:
        notes.append(
            "The agent does not say how long its streams are, so these batches are whole episodes, which "
            "are not its own. Give `n_steps=` and `n_envs=`."
        )
    elif agent.training and agent.training.own_estimator and not agent.estimator:
        name = agent.training.own_estimator
        notes.append(f"The run trained with {name}. For its own_variance, give that again in `estimators=`.")
    has_capg = agent.estimator and agent.estimator.capg and as_clipped(runner.pilot) is not runner.pilot
    if has_capg and "standard" in design.estimators:
        notes.append("The run scores the clipped action. The row standard does not; standard,capg does.")
    notes += [design.sketch.note()] if design.sketch else []
    more = {"lagged_on": "the previous policy" if agent.previous_policy else "the same policy"}
    if own:
        more["batches"] = _describe(own)
    result.attrs = runner.attributes(config, *notes, *of_changes, **settings) | more
    return open_limits(result, sums.seen.map(lambda x: x.sum(axis=0), leading=()))


def _drift_notes(streams: Streams, lengths: np.ndarray) -> list[str]:
    """`lengths` counts the episodes of each length."""
    count, others = int(lengths.sum()), int(lengths.sum() - lengths.max())
    if streams.n_envs == 1 or streams.batching.staggered or lengths.argmax() == 1 or others > RARE * count:
        return []
    if streams.period == lengths.argmax():
        return [f"All {count:,} episodes had the same length, so the streams are taken to stay in phase."]
    return [
        f"Only {others:,} of {count:,} measured episodes had an unusual length. The streams are taken to "
        "have drifted out of phase, as in a long run. While they are in phase, the variance may differ."
    ]


def _describe(own: Streams | Episodes) -> str:
    """What the GAE grid and `own_variance` rest on."""
    if isinstance(own, Episodes):
        parts = [counted(own.count, "whole episode")]
        if own.estimator and own.estimator.centred:
            parts.append("advantages centred")
        return ", ".join(parts)
    batching = own.batching
    parts = [f"{counted(own.n_envs, 'stream')} of {own.n_steps:,} steps"]
    if batching.centred:
        parts.append("advantages centred")
    if batching.keep_every > 1:
        parts.append(f"one step in {batching.keep_every} kept")
    if batching.reward_clip < np.inf:
        parts.append(f"rewards clipped at {number(batching.reward_clip)}")
    return ", ".join(parts)


def _figures(result: xr.Dataset) -> Figures:
    from varkit.probes.compare.figures import figures_of  # Matplotlib is slow to import.

    return figures_of(result)


def _in_training(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    own = batch_episodes(config, checkpoint.episode_length, checkpoint.estimator or PolicyGradient(folds=1))
    episodes = max([own, *config.probe_folds])
    options = {"folds": config.probe_folds, "episodes": episodes, "replicates": config.probe_replicates}
    return options | {"step_gain": config.probe_step_gain}


PROBE = Probe(
    "compare",
    CompareConfig,
    measure,
    tables,
    _figures,
    _in_training,
    training_keys=("probe_replicates", "probe_folds", "probe_step_gain"),
    effort=("replicates", MIN_UNITS),
    pilot_stream="reference",
    code=own_code,
)
