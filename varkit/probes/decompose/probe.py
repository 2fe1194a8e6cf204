"""`decompose`: fit the baselines, run waves of shards up to the budget or the precision, and sum up."""

from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import xarray as xr

from varkit.agents.checkpoint import Checkpoint
from varkit.config.probes import DecomposeConfig
from varkit.config.settings import MIN_UNITS, as_json
from varkit.core.errors import BudgetTooSmall
from varkit.core.progress import WORTH_TELLING, log
from varkit.core.seeding import named_rng
from varkit.episodes.returns import shares_before_cut
from varkit.estimators import Batch
from varkit.probes import unseen
from varkit.probes.decompose.exploring import Exploration
from varkit.probes.decompose.extension import (
    fingerprint_of,
    first_budget,
    require_extensible,
    require_same_design,
)
from varkit.probes.decompose.gradients import pair_sums, require_room
from varkit.probes.decompose.importance import survey
from varkit.probes.decompose.models import Fit, Models, fit_models
from varkit.probes.decompose.schedule import FIRST_WAVE, LATER_WAVES, Costs
from varkit.probes.decompose.shard import Layout, Shard, Sharding, ShardOrder, in_parts
from varkit.probes.decompose.summary import mismatch, tables, terms_dataset
from varkit.probes.decompose.sums import TermSums
from varkit.probes.protocol import Figures, Probe
from varkit.probes.runner import Runner
from varkit.results.formatting import duration
from varkit.stats.estimate import Estimate
from varkit.stats.sketch import Sketch

OWN_SECONDS_PER_STEP = 4e-6
"""About what the probe's networks add to the cost of sampling."""
FIT_SECONDS_PER_INPUT = 2e-3
"""About the least that fitting the baselines takes, however small the budget."""


def measure(
    runner: Runner,
    config: DecomposeConfig,
    *,
    fit: Fit = fit_models,
    extend: xr.Dataset | None = None,
) -> xr.Dataset:
    # An extension repeats the first call's fit, so that both measure the same baselines.
    subject, fit_budget = runner.subject, config.budget if extend is None else first_budget(extend)
    require_room(subject.agent.policy, runner.pilot.trajectories.observations)
    Costs.of(subject, runner.pilot, fit_budget).require(fit_budget, runner.steps)
    batch = runner.fitting(fit_budget)
    costs, spent = Costs.of(subject, batch, config.budget), runner.steps
    if config.budget - spent < costs.least:
        raise BudgetTooSmall(config.budget, costs.least + spent)
    extension = 0 if extend is None else int(extend.attrs["extensions"]) + 1
    seconds = (runner.seconds_per_step + OWN_SECONDS_PER_STEP) * (config.budget - spent)
    sketch = Sketch.of(subject.agent.policy.blocks, config.seed, extension)
    if not sketch and (config.precision or seconds > WORTH_TELLING):
        _tell_time(config, seconds)
    inputs = batch.trajectories.observations.shape[1]
    if (seconds := FIT_SECONDS_PER_INPUT * inputs) > WORTH_TELLING:
        log.info("fitting baselines to %s inputs takes about %s", f"{inputs:,}", duration(seconds))

    models = fit(subject, batch, config, named_rng(config.seed, "fit"))
    usual_sizes, spread = survey(batch, models, named_rng(config.seed, "survey"))
    costs = costs.given_spread(spread, config.budget - spent)
    settings = as_json(config) | subject.description()
    fingerprint = fingerprint_of(batch, models)
    design = Sharding(
        subject,
        models,
        _time_edges(batch, config.time_bins),
        config.seed,
        _critic_shares(replace(batch, horizon=subject.horizon), models),
        Exploration.of(batch),
        usual_sizes,
        sketch,
    )
    if extend is not None:
        require_same_design(extend, design, batch)
        require_extensible(extend, settings, fingerprint)
    del batch
    ledger = _Ledger(design, config, extend)
    shards, layout = _sample(ledger, costs, extension, runner)

    sums, seen = ledger.totals(shards)
    counts = {"episodes": sums.episode_count, "states": sums.state_count}
    if min(counts.values()) < MIN_UNITS:
        raise BudgetTooSmall(config.budget, config.budget * MIN_UNITS / max(min(counts.values()), 1))
    result = ledger.summary(sums).assign(sums=sums.variable())
    more: dict[str, Any] = {
        "fingerprint": fingerprint,
        "first_budget": fit_budget,
        "extensions": extension,
        "actions": layout.actions,
        "streams": layout.draws,
        "seen": seen.as_json(),
    }
    if config.precision:
        more["precision_reached"] = int(_relative_error(config, result, seen) <= config.precision)
    notes = subject.signal_notes() + ([design.sketch.note()] if design.sketch else [])
    result.attrs = runner.attributes(config, *notes) | counts | more
    if extend is not None:
        result.attrs["simulator_steps"] += ledger.earlier_steps
    return unseen.open_limits(result, seen, mismatch(sums))


def _tell_time(config: DecomposeConfig, seconds: float) -> None:
    log.info("expected time: %s %s", "at most about" if config.precision else "about", duration(seconds))


def _timed(design: Sharding, config: DecomposeConfig, steps: int, order: ShardOrder) -> Shard:
    """A large policy's gradients cost far more than its sampling, so its first shard tells the time."""
    before, started = design.subject.simulator.steps, perf_counter()
    shard = design(order)
    if design.sketch and order.name[1] == 0:
        seconds = (perf_counter() - started) * steps / (design.subject.simulator.steps - before)
        if seconds > WORTH_TELLING:
            _tell_time(config, seconds)
    return shard


def _critic_shares(batch: Batch, models: Models) -> np.ndarray:
    """A critic that bootstraps also counts rewards past the time limit, which the return signal lacks."""
    if models.bootstrap and batch.gamma < 1:
        return shares_before_cut(batch.trajectories, batch.gamma, batch.horizon)
    return np.ones(batch.horizon)


def _time_edges(batch: Batch, spans: int) -> np.ndarray:
    """Spans with about equal numbers of steps; or every time step, if as many are asked for."""
    if spans >= batch.horizon:
        return np.arange(batch.horizon + 1)
    inner = np.quantile(batch.trajectories.times, np.arange(1, spans) / spans).round().astype(int)
    return np.unique([0, *inner, batch.horizon])


@dataclass(frozen=True, eq=False)
class _Ledger:
    """Takes the sum of this call's shards to the terms."""

    design: Sharding
    config: DecomposeConfig
    earlier: xr.Dataset | None
    """The result that is being extended."""

    @property
    def earlier_steps(self) -> int:
        return 0 if self.earlier is None else int(self.earlier.attrs["simulator_steps"])

    def totals(self, shards: Shard) -> tuple[TermSums, unseen.Seen]:
        terms, seen, steps = shards.terms, shards.seen, shards.terms.isel(signal=0, part=0).steps
        sketch = self.design.sketch
        blocks = sketch.parts if sketch else self.design.subject.agent.policy.blocks.values()
        products = pair_sums(shards.gradients, steps, [slice(None), *blocks], bool(sketch))
        terms = replace(
            terms, products=terms.products + in_parts(products, after=len(self.design.time_edges) - 1)
        )
        if self.earlier is not None:
            terms += TermSums.of(self.earlier["sums"])
            if "seen" in self.earlier.attrs:
                seen += unseen.Seen.from_json(self.earlier.attrs["seen"])
        return terms, seen

    def summary(self, sums: TermSums) -> xr.Dataset:
        blocks = list(self.design.subject.agent.policy.blocks)
        return terms_dataset(sums, blocks, self.design.time_edges, self.config.scales)


def _sample(ledger: _Ledger, costs: Costs, extension: int, runner: Runner) -> tuple[Shard, Layout]:
    """The sum of the waves, and the last one's layout.

    They run until the budget ends, or until the precision holds at two looks in a row.
    A rule that stopped at the first good look would favour samples that have missed the rare, noisy states.
    So each look has at least half as much data again as the one before, and must confirm it.
    """
    config, start, planned, confirmed = ledger.config, runner.steps, 0.0, 0
    most = np.inf if config.precision is None else 4 * costs.least
    total: Shard | None = None
    shards, own, layout = 0, config.budget - start, min(costs.layouts)
    while confirmed < 2:
        overrun = max((runner.steps - start) / planned, 0.5) if planned else 1.0
        steps = min((LATER_WAVES if planned else FIRST_WAVE) * (config.budget - runner.steps) / overrun, most)
        if planned and (steps < costs.smallest_wave(layout) or steps < 0.01 * (runner.steps - start)):
            break
        # With a precision the budget is only a bound, and any wave may be the last.
        layout = costs.layout(ledger.earlier_steps + (planned + steps if config.precision else own), own)
        orders = costs.wave(steps, layout, extension, shards, total.terms.episode_count if total else 0)
        wave = runner.total(f"wave-{shards}", Shard, partial(_timed, ledger.design, config, own), orders)
        total, shards = total + wave if total else wave, shards + len(orders)
        planned += steps
        if config.precision is not None:
            sums, seen = ledger.totals(total)
            shortfall = _relative_error(config, ledger.summary(sums), seen) / config.precision
            confirmed = confirmed + 1 if shortfall <= 1 else 0
            most = planned * float(np.clip(shortfall**2 - 1, 0.5, 2))
    assert total is not None
    return total, layout


def _relative_error(config: DecomposeConfig, result: xr.Dataset, seen: unseen.Seen) -> float:
    """The largest among the chosen terms. The error is taken from the interval's width, so skew counts."""
    supported = unseen.open_limits(result[["variance"]], seen)
    terms = supported["variance"].sel(
        signal=config.precision_signal, baseline="ideal-state", term=list(config.precision_terms)
    )
    x = Estimate.of(terms)
    with np.errstate(invalid="ignore", divide="ignore"):
        errors = np.where(x.high == x.low, 0, x.half_width / 1.96 / np.abs(x.value))
    return float(np.nan_to_num(errors, nan=np.inf).max())


def _figures(result: xr.Dataset) -> Figures:
    from varkit.probes.decompose.figures import figures_of  # Matplotlib is slow to import.

    return figures_of(result)


def _in_training(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.config
    return {
        "budget": config.probe_budget,
        "baseline": "mlp" if config.baseline == "mlp" else "horizon",
        "action_fit": "td" if "td" in (config.baseline, config.action_baseline) else "signal",
    }


PROBE = Probe(
    "decompose",
    DecomposeConfig,
    measure,
    tables,
    _figures,
    _in_training,
    training_keys=("probe_budget",),
    effort=("budget", 50_000),
    restores=True,
    pilot_stream="episodes",
)
