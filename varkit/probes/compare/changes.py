"""Changes of the agent's own estimator, on its own batches: the error of each, and its step gain.

The step gain is E[g . step]: the return that one update gains to first order, with each row's steps scaled to
the mean KL divergence of the agent's own. The steps of each group meet the g of all the other groups.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from math import ceil
from time import process_time
from typing import Annotated, NamedTuple

import numpy as np
import xarray as xr

from varkit.config.changes import Change
from varkit.config.estimator_names import read_name
from varkit.config.settings import MIN_UNITS, TrainConfig
from varkit.core.errors import BudgetTooSmall, Diverged, UsageError
from varkit.core.importing import fault_of
from varkit.core.seeding import named_rng
from varkit.estimators import Batch, Weights
from varkit.estimators.frozen import Frozen
from varkit.estimators.policy_gradient import weigh_last
from varkit.policies import MLPPolicy
from varkit.probes.compare.gradients import kept
from varkit.probes.compare.moments import GradientSums, Moments
from varkit.probes.compare.reference import fit_reference
from varkit.probes.compare.rows import Units, is_unbiased
from varkit.probes.compare.steps import STREAMS, Drawn, OfLibrary, OfRun, Rule
from varkit.probes.compare.summary import GROUPS, NEVER_NEGATIVE, columns
from varkit.probes.fitting import FIT_SHARE
from varkit.probes.runner import Runner
from varkit.probes.subject import Subject
from varkit.probes.trial.forkers import StreamForker
from varkit.probes.trial.forks import Forker
from varkit.probes.trial.runs import RunForker
from varkit.probes.unseen import Seen, open_limits, tally
from varkit.stats.estimate import Estimate, declare_never_negative
from varkit.stats.jackknife import cross_sums, interval, pair_totals, positive_interval, ratio_to, totals
from varkit.stats.sketch import Sketch, sketch_errors
from varkit.stats.sums import Sums

STANDARD = "standard"
UPDATED = 0.25
"""The share of the batches that each row weighs and updates on. Most of the noise is g's, which gets all."""
STEPS_FOR_BATCH = 200
"""The fewest sampled steps for each such batch, since a tiny batch still takes its time."""
PRACTICE_STEPS, PRACTICE_BATCHES = 20_000, (2, 50)
TIMED_GROUPS = 8


class Order(NamedTuple):
    group: int
    piece: int
    episodes: int
    batches: int


@dataclass(frozen=True, eq=False)
class RowSums(Sums):
    step: Annotated[np.ndarray, "parameter"]
    kl: np.ndarray
    weighing: np.ndarray
    updating: np.ndarray
    """CPU seconds."""


@dataclass(frozen=True, eq=False)
class ChangeSums(Sums):
    """Over the agent's batches. Those that were measured stand for all that the episodes make."""

    gradients: GradientSums
    rows: Annotated[RowSums, "row"]
    references: Annotated[np.ndarray, "return", "parameter"]
    """The episodes' summed gradients: with the agent's discount, and with none."""
    episodes: np.ndarray
    units: np.ndarray
    """The episodes or the steps, whichever the agent's gradient is a mean over."""
    timed: np.ndarray
    seen: Seen


@dataclass(frozen=True, eq=False)
class Changes:
    """All that the groups share. Calling it with an order gives that piece's sums."""

    subject: Subject
    trainer: OfRun | OfLibrary
    rules: dict[str, Rule]
    unitless: list[bool]
    references: dict[float, Frozen]
    """By discount."""
    episode_length: float
    seed: int
    sketch: Sketch | None
    notes: list[str]

    @classmethod
    def of(
        cls,
        runner: Runner,
        forker: Forker,
        names: Sequence[str],
        fitting: Batch,
        seed: int,
        fork_steps: int | None = None,
        optional: Sequence[str] = (),
    ) -> "Changes":
        """A name in `optional` that the agent cannot train with is left out, with a note."""
        subject, gamma, batch_steps = runner.subject, forker.current(1)["gamma"], forker.batch_steps({})
        agent, lengths = subject.agent, fitting.trajectories.lengths
        trainer = _trainer(agent.name, forker, lengths, fork_steps or batch_steps)
        earlier = replace(agent, policy=agent.previous_policy or agent.policy)

        @cache
        def practice(group_size: int) -> list[Batch]:
            count = _practice_batches(forker)
            source, rng = replace(subject, agent=earlier, gamma=gamma), named_rng(seed, "practice")
            drawn = trainer.draw(source, trainer.episodes_for(count, group_size), count, rng, group_size)
            runner.steps += len(drawn.episodes.trajectories)
            return drawn.batches

        alone = STREAMS if trainer.streams else 1
        units = Units(
            lambda size: practice(size if size > 1 else alone)[0], lambda inputs, times: np.zeros(len(times))
        )
        rules, unitless, notes = {}, [], forker.notes(fork_steps or batch_steps)
        for name in dict.fromkeys([STANDARD, *optional, *names]):
            try:
                with _naming(name):
                    rules[name] = trainer.rule(change_named(forker, name), practice)
                    unitless.append(units.lacked_by(replace(rules[name].estimator, standardize=False)))
            except UsageError as error:
                if name in (STANDARD, *names):
                    raise
                notes.append(f"There is no step gain for {error}.")
        references = {x: fit_reference(replace(fitting, gamma=x), seed) for x in {1.0, gamma}}
        sketch = Sketch.of(agent.policy.blocks, seed)
        return cls(subject, trainer, rules, unitless, references, float(lengths.mean()), seed, sketch, notes)

    @property
    def least_steps(self) -> float:
        return MIN_UNITS * self.trainer.episodes_for(1) * self.episode_length

    def measure(self, runner: Runner, steps: float) -> xr.Dataset:
        """On about that many steps."""
        least, batch_steps = self.trainer.episodes_for(1), self.trainer.forker.batch_steps({})
        sizes = {x.group_size for x in self.rules.values()}
        episodes = steps / self.episode_length / (1 + UPDATED * (len(sizes) - 1))
        groups = int(np.clip(episodes // least, MIN_UNITS, GROUPS))
        room = max(least, self.subject.piece_steps() / 2 / self.episode_length)
        pieces = max(1, int(episodes / groups / room))
        each = max(least, int(episodes / groups / pieces))
        batches = ceil(each * self.episode_length / max(batch_steps / UPDATED, STEPS_FOR_BATCH))
        orders = [[Order(group, piece, each, batches) for piece in range(pieces)] for group in range(groups)]
        sums = runner.totals("changes", ChangeSums, self, orders)
        with np.errstate(all="ignore"):  # A ratio that the data cannot give is NaN or unbounded.
            result = _dataset(self, sums).assign_attrs(notes="\n".join(self.notes))
        return open_limits(result, sums.seen.map(lambda x: x.sum(axis=0), leading=()))

    def __call__(self, order: Order) -> ChangeSums:
        subject, trainer = replace(self.subject, gamma=self.rules[STANDARD].settings.gamma), self.trainer
        sizes = [x.group_size for x in self.rules.values()]
        drawn: dict[int, Drawn] = {}
        for size in dict.fromkeys(sizes):  # Episodes in groups are not independent, so they serve no others.
            episodes = trainer.episodes_for(order.batches, size) if drawn else order.episodes
            rng = named_rng(self.seed, f"changes in groups of {size or 1}", order.group, order.piece)
            drawn[size] = trainer.draw(subject, episodes, order.batches, rng, size)
        pool, _, worth = drawn[sizes[0]]
        count, references = len(pool.trajectories.lengths), []
        for gamma in (subject.gamma, 1.0):
            weights, _ = self.references[gamma].weigh(replace(pool, gamma=gamma), rng)
            references.append(kept([count * pool.gradient(weights)], self.sketch)[0][0])

        rows = []
        for (name, rule), size in zip(self.rules.items(), sizes, strict=True):
            with _naming(name):
                rows.append(self._row(rule, drawn[size].batches, order))
        gradients, norm2, means = zip(*rows, strict=True)
        units = trainer.units(pool)
        reference = references[0] * worth / units
        differences = worth * np.array(gradients) - reference
        return ChangeSums(
            GradientSums(reference, differences, worth * np.array(norm2), np.array(float(worth))).compact(),
            RowSums.stack(means, "row").map(lambda x: worth * x),
            np.array(references),
            episodes=np.array(count),
            units=np.array(units),
            timed=np.array(worth * _is_timed(order)),
            seen=tally(pool),
        )

    def _row(self, rule: Rule, batches: list[Batch], order: Order) -> tuple[np.ndarray, float, RowSums]:
        """The means over the batches: of the gradient, of its squared norm, and of the rest.

        Every row draws the same numbers, for its fits and for its minibatches.
        """

        def generators(name: str) -> list[np.random.Generator]:
            return [named_rng(self.seed, name, order.group, order.piece, x) for x in range(len(batches))]

        plain, weighing = replace(rule.estimator, standardize=False, scale=1.0), 0.0
        if _is_timed(order):  # With the fit for the next batch, which nothing else here needs.
            started = process_time()
            plain.weigh(batches[0], named_rng(self.seed, "timed"))
            weighing = process_time() - started
        pairs = zip(batches, generators("fit"), strict=True)
        weights, spreads = zip(*(rule.estimator.scaled(weigh_last(plain, *x)[0]) for x in pairs), strict=True)
        parts = zip(batches, weights, spreads, generators("kept"), strict=True)
        gradients, norm2 = kept((self._gradient(rule, *part) for part in parts), self.sketch)

        started = process_time()
        with np.errstate(all="ignore"):
            steps = self.trainer.steps(rule, batches, weights, generators("minibatches"))
        updating = (process_time() - started) / len(batches)
        if not np.isfinite(steps).all():
            raise Diverged("the update gave NaN parameters")
        kl = np.array(np.mean([_kl(batch, step) for batch, step in zip(batches, steps, strict=True)]))
        step = kept([steps.mean(axis=0, dtype=np.float64)], self.sketch)[0][0].astype(np.float32)
        return gradients.mean(axis=0), norm2.mean(), RowSums(step, kl, np.array(weighing), np.array(updating))

    def _gradient(
        self, rule: Rule, batch: Batch, weights: Weights, spread: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Centred where the agent centres it, but not divided by its spread, and in the task's own units."""
        region, size = rule.settings.trust_region, len(batch.trajectories)
        used = rng.permutation(size)[:: region.keep_every] if region and region.keep_every else slice(None)
        if rule.settings.normalize_advantage:
            weights = replace(weights, weights=weights.weights - weights.weights[used].mean())
        share = np.zeros((size, 1))
        share[used] = 1
        factor = spread * self.trainer.reward_scale / self.trainer.units(batch) / share.mean()
        return factor * batch.jacobian.pullback(share * batch.cotangent(weights))


@contextmanager
def _naming(row: str) -> Iterator[None]:
    """The user's estimator may raise anything."""
    try:
        yield
    except (UsageError, Diverged) as error:
        raise type(error)(f"{row}: {error}") from error
    except Exception as error:
        if ":" not in row:
            raise
        raise UsageError(f"{row} raised {fault_of(error)}") from error


def _is_timed(order: Order) -> bool:
    return order.group < TIMED_GROUPS and order.piece == 0


def _kl(batch: Batch, step: np.ndarray) -> float:
    """The mean over the batch's states, as training records it."""
    policy = batch.policy
    assert isinstance(policy, MLPPolicy)
    new = policy.with_parameters(policy.parameters + step).outputs(batch.trajectories.observations)
    return float(policy.family.kl(batch.jacobian.outputs.astype(np.float64), new.astype(np.float64)).mean())


def change_named(forker: Forker, name: str) -> Change:
    """What a trial's `estimator=name` changes."""
    return {} if name == STANDARD else forker.checked({"estimator": name})


def measure_changes(
    runner: Runner,
    forker: Forker,
    names: Sequence[str],
    budget: int,
    seed: int,
    fork_steps: int | None = None,
) -> xr.Dataset:
    """The agent's own estimator and each named change of it, along `change`, from `budget` steps in all.

    `fork_steps` is the length of a fork, which decides whether a schedule starts again.
    """
    before = runner.steps
    changes = Changes.of(runner, forker, names, runner.fitting(budget), seed, fork_steps)
    spent = runner.steps - before + len(runner.pilot.trajectories)
    if budget - spent < changes.least_steps:
        raise BudgetTooSmall(budget, (spent + changes.least_steps) / (1 - FIT_SHARE))
    return changes.measure(runner, budget - spent)


def _trainer(name: str, forker: Forker, lengths: np.ndarray, fork_steps: int) -> OfRun | OfLibrary:
    if type(forker) is RunForker:
        return OfRun.of(forker, lengths)
    if type(forker) is StreamForker:
        return OfLibrary.of(forker, lengths, fork_steps)
    raise UsageError(f"only its own library can update {name}, so it has no step gain")


def _practice_batches(forker: Forker) -> int:
    return int(np.clip(PRACTICE_STEPS / forker.batch_steps({}), *PRACTICE_BATCHES))


def least_steps(runner: Runner, forker: Forker) -> float:
    """About those that `Changes` practises and measures on, from the pilot alone."""
    lengths = runner.pilot.trajectories.lengths
    trainer = _trainer(runner.subject.agent.name, forker, lengths, forker.batch_steps({}))
    episodes = MIN_UNITS * trainer.episodes_for(1) + trainer.episodes_for(_practice_batches(forker))
    return episodes * float(lengths.mean())


def _gains(sums: ChangeSums, reference: np.ndarray, sketched: bool) -> np.ndarray:
    """The replicates (1 + G, rows) of the step gain. `reference` is (G, parameters)."""
    steps, gradient, batches = sums.rows.step, reference[:, None], sums.gradients.batches[:, None]
    cross = cross_sums(steps, gradient)
    if sketched:
        cross += sketch_errors(steps, gradient, batches[:, 0] > 0)
    gains = pair_totals(cross) / pair_totals(cross_sums(batches, sums.episodes[:, None]))[:, None]
    # Without any gradient, a step holds only momentum and the entropy bonus. Scaling those up means nothing.
    kl, has_gradient = totals(sums.rows.kl), sums.gradients.norm2.any(axis=0)
    return np.where(has_gradient & (kl > 0), gains * np.sqrt(kl[:, :1] / kl), 0)


def _dataset(design: Changes, sums: ChangeSums) -> xr.Dataset:
    per_episode = totals(sums.units) / totals(sums.episodes)
    moments = Moments.of(sums.gradients, bool(design.sketch)).scaled(per_episode)
    has_units = np.where(design.unitless, np.nan, 1)
    variance, along = moments.variance * has_units, moments.along * has_units
    variables = columns(moments, ("change",), "change_")
    for name in ("variance", "bias2", "mse", "slope", "off_axis_bias2", "bias_share"):
        variables[f"change_{name}"].values *= has_units[:, None]

    def add(name: str, estimate: Estimate, text: str, units: str = "1") -> None:
        variables[name] = estimate.variable(text, units, "change")

    rows, batches = sums.rows, totals(sums.gradients.batches)[:, None]
    weighing = totals(rows.weighing) / totals(sums.timed)[:, None]
    add(
        "change_variance_ratio", positive_interval(variance / variance[:, :1]), "variance over the standard's"
    )
    add("change_slope_ratio", ratio_to(along, 0), "slope over the standard's")
    add("change_seconds", interval(weighing), "CPU time to fit and weigh a batch", "s")
    add("step_seconds", interval(totals(rows.updating) / batches), "CPU time of the policy's update", "s")
    add("step_kl", interval(totals(rows.kl) / batches), "mean KL divergence of an unscaled step", "nat")
    replicates = {"variance": variance, "along": along, "g2": moments.g2}
    for index, name in enumerate(("step_gain", "undiscounted_step_gain")):
        gains = replicates[name] = _gains(sums, sums.references[:, index], bool(design.sketch))
        text = name.replace("_", " ")
        add(name, interval(gains), f"{text}: what one update gains to first order, at equal KL", "reward")
        add(f"{name}_ratio", ratio_to(gains, 0), f"{text} over the standard's")
        add(f"{name}_difference", interval(gains - gains[:, :1]), f"{text} less the standard's", "reward")
    stacked, dims = np.array(list(replicates.values())), ("quantity", "replicate", "change")
    variables["change_replicates"] = xr.DataArray(stacked, {"quantity": list(replicates)}, dims)
    bias = [_bias_by_construction(design, name) for name in design.rules]
    result = xr.Dataset(variables, {"change": list(design.rules), "change_bias": ("change", bias)})
    return declare_never_negative(result, NEVER_NEGATIVE)


def _bias_by_construction(design: Changes, name: str) -> str:
    """A stream's batch ends with the critic's value, so only whole episodes can be unbiased."""
    if design.trainer.streams is None and is_unbiased(design.rules[name].estimator):
        return "unbiased"
    if name == STANDARD:
        return ""
    read = read_name(name, TrainConfig)
    return "as standard" if read.own is None and read.keys.keys() == {"capg"} else ""
