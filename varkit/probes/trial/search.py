"""The search for the change that is worth confirming: diagnose, try the remedies, then vary the best."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from varkit.config import validation
from varkit.config.changes import UNCHANGED, Change
from varkit.config.settings import MIN_UNITS
from varkit.core.errors import BudgetTooSmall, Diverged, UsageError
from varkit.probes.compare.changes import measure_changes
from varkit.probes.trial import diagnosis
from varkit.probes.trial.diagnosis import Check
from varkit.probes.trial.forkers import StreamForker
from varkit.probes.trial.forks import STEPS, Forker, Forks, Outcomes, label_of, without_marks
from varkit.probes.trial.runs import RunForker
from varkit.results.formatting import show

SEEDS = 2
"""Each candidate's, before the finalists get the forks that are left."""
FINALISTS = 3
REMEDIES_SHARE, VARIATIONS_SHARE, PRUNING_SHARE = 0.45, 0.7, 0.85
"""The share of the forks that may be spent by the end of each round."""
PENALTY = 1.2
"""Each setting that no diagnosis called for must multiply a change's lead by this. A pile of bold settings
can win a short trial by a little, and then ruin a longer run."""
PENALTY_IF_CALLED_FOR, NORMALIZER_BONUS = 1.02, 1.1
"""A normaliser pays later than a search can see, so it also gets half a standard error."""
NORMALIZERS = {"norm_obs", "norm_reward"}
MUCH = 0.3
"""A fraction of the best lead."""
LAMBDAS = 0.5, 0.8, 0.9, 0.98


@dataclass
class Search:
    """About `count` forks, and `gain_steps` simulator steps for the step gain."""

    forks: Forks
    count: int
    gain_steps: int
    checks: list[Check] = field(default_factory=list)
    _called_for: set[str] = field(default_factory=set)

    def best(self) -> Change | None:
        """None if every change diverged."""
        forks, seeds = self.forks, range(max(SEEDS, self.count // 24))
        forks.run_on([], range(len(seeds) + 1))
        self.checks = diagnosis.diagnose(forks)
        usual = self._possible(diagnosis.usual_changes(forks, self.checks))
        self.checks += diagnosis.common_practice(usual)
        self.checks = [
            x._replace(remedies=self._possible(x.remedies) if x.fault else []) for x in self.checks
        ]

        self._try(self._remedies(), seeds, REMEDIES_SHARE)
        # A remedy is trusted if it is one for the scales, or did much on its own.
        leads = _leads(forks)
        enough = MUCH * max([0, *leads.values()])
        for check in self.checks:
            for change in check.remedies:
                if check.name in diagnosis.SCALES or leads.get(forks.label(change), 0) > enough:
                    self._called_for |= change.keys()
        self._try(self._variations(), seeds, VARIATIONS_SHARE)

        # The best two together, and the leader without each of its parts, may join the finalists.
        ranked = self.ranking(doubt=0)
        self._try([{**ranked[1], **ranked[0]}] if len(ranked) > 1 else [], seeds, 1)
        self._try(self._pruned(), seeds, PRUNING_SHARE)
        # A lead that may be luck gets the seeds to show that it is not.
        leader = self.ranking()[:1]
        finalists = [*leader, *(x for x in self.ranking(doubt=0) if x not in leader)][:FINALISTS]
        more = (self.count - forks.count + 1) // (len(finalists) + 1)
        forks.run_on(list(map(forks.timed, finalists)), range(len(seeds) + more))
        leads = _leads(forks)
        for index, check in enumerate(self.checks):
            lead = max((leads.get(forks.label(x), 0) for x in check.remedies), default=0)
            self.checks[index] = check._replace(lead=lead)
        return next(iter(self.ranking()), None)

    def _try(self, changes: Iterable[Change], seeds: range, share: float) -> None:
        """As many of them as there is room for. A slow change trains only for as long as unchanged takes."""
        new = [x for x in self._possible(changes) if self.forks.label(x) not in self.forks.outcomes]
        room = max(0, int(share * self.count - self.forks.count) // len(seeds))
        self.forks.run_on(list(map(self.forks.timed, new[:room])), seeds)

    def _remedies(self) -> Iterator[Change]:
        """Each fault's first remedy, those for the scales together, and then the other remedies."""
        each = [check.remedies for check in self.checks if check.remedies]
        yield from (remedies[0] for remedies in each)
        named = [x.remedies[0] for x in self.checks if x.remedies and x.name in diagnosis.SCALES]
        yield {key: x for change in named[::-1] for key, x in change.items()}
        for rank in (1, 2):
            yield from (remedies[rank] for remedies in each if len(remedies) > rank)
        yield from self.forks.forker.alternatives

    def _variations(self) -> Iterator[Change]:
        """The leader, or else the unchanged agent, with one more change. The likeliest come first."""
        forks, leads = self.forks, _leads(self.forks)
        is_grave = any(x.grave and x.remedies and x.name in diagnosis.SCALES for x in self.checks)
        winners = [x for x in self.ranking() if is_grave or leads[forks.label(x)] > 0]
        leader, knobs = winners[0] if winners else {}, forks.forker.knobs
        current = forks.forker.current(forks.steps) | dict(leader)

        def turned(key: str, notches: float) -> list[Change]:
            return [{key: knobs[key].turned(current[key], notches)}] if key in knobs else []

        [batch] = [key for key, knob in knobs.items() if knob is STEPS] or [""]
        step = [change for x in diagnosis.update_size(forks, leader) for change in x.remedies[:1]]
        screened = self._screen_lambda()
        # Common practice may show nothing until the leader has mended a larger fault.
        usual = [change for x in self.checks if x.name == diagnosis.USUAL for change in x.remedies[::-1]]
        others = [
            *({key: x for key, x in change.items() if key not in leader} for change in usual),
            *(x for x in winners[1:] if not x.keys() & leader.keys()),
            *step,
            *(turned("gae_lambda", -0.5) if screened is None else screened),
            *turned("gamma", -0.6),
            *turned(batch, -1),
            *turned("gamma", 1),
            *(x for key in leader for way in (0.6, -0.6) for x in turned(key, way)),
            *(x for way in (1, -1) for key in knobs for x in turned(key, way)),
        ]
        return ({**leader, **change} for change in others)

    def _pruned(self) -> Iterator[Change]:
        """The leader less one setting, those that no check called for first. A normaliser stays."""
        for leader in self.ranking()[:1]:
            for key in sorted(leader, key=self._called_for.__contains__):
                if key not in NORMALIZERS:
                    yield {other: x for other, x in leader.items() if other != key}

    def _screen_lambda(self) -> list[Change] | None:
        """The lambda with a larger step gain than the agent's, if there is one. None if it cannot tell."""
        forks, forker = self.forks, self.forks.forker
        goes_on = isinstance(forker, RunForker) or (type(forker) is StreamForker and not forker.start.afresh)
        if not goes_on or self.gain_steps < 2 * MIN_UNITS * forker.batch_steps({}):
            return None
        changes = self._possible({"gae_lambda": x} for x in LAMBDAS)
        try:
            names = list(map(label_of, changes))
            result = measure_changes(forks.runner, forker, names, self.gain_steps, forks.seed, forks.steps)
        except (BudgetTooSmall, Diverged):
            return None
        gains = result["step_gain_difference"].isel(change=slice(1, None))
        best = int(np.argmax(gains.sel(stat="estimate").fillna(-np.inf).values)) if changes else None
        if best is None or not gains[best].sel(stat="low") > 0:
            return None
        own, more = (show(x, may_be_zero=True) for x in (result["step_gain"][0], gains[best]))
        reading = (
            f"An update gains {own} of discounted return to first order, and {more} more with {names[best]}."
        )
        self.checks.append(
            Check("Step gain", reading, "Another GAE lambda gives better steps.", [changes[best]])
        )
        self._called_for |= changes[best].keys()
        return [changes[best]]

    def ranking(self, doubt: float = 1) -> list[Change]:
        """Best first, without those that diverged. A grave fault of scale must be mended, if it can be.

        Its remedy may first cost the agent what it has learnt, so only the confirmation can judge it.
        `doubt` is the standard errors of lead that a setting must add if no check named it.
        """
        leads = _leads(self.forks)
        changes = {label: without_marks(self.forks.changes[label]) for label in leads}
        # Huge updates win a short race, and seldom a long one.
        kls = {label: self.forks.mean(label, "medians", 0) for label in (UNCHANGED, *leads)}
        wild = {x for x in leads if kls[x] > max(diagnosis.LARGE_KL, 2 * kls[UNCHANGED])}
        leads = {label: lead for label, lead in leads.items() if label not in wild} or leads
        for check in self.checks:
            if check.grave and check.remedies and check.name in diagnosis.SCALES:
                mending = [x for x in leads if check.remedies[0].items() <= changes[x].items()]
                leads = {label: leads[label] for label in mending} or leads
        noise = _noise(self.forks)
        errors = {x: doubt * noise / len(self.forks.outcomes[x]) ** 0.5 for x in leads}
        leads = {x: self._trusted(changes[x], lead, errors[x]) for x, lead in leads.items()}
        return [changes[label] for label in sorted(leads, key=lambda label: -leads[label])]

    def _trusted(self, change: Change, lead: float, error: float) -> float:
        """The part of a change's lead that is likely to last."""
        bold, normalizers = len(change.keys() - self._called_for), len(change.keys() & NORMALIZERS)
        trust = NORMALIZER_BONUS**normalizers / PENALTY**bold / PENALTY_IF_CALLED_FOR ** (len(change) - bold)
        return (trust * lead if lead > 0 else lead) + (normalizers / 2 - bold) * error

    def _possible(self, changes: Iterable[Change]) -> list[Change]:
        """Those that are distinct, change something, can be applied, and leave a fork one batch or more."""
        forker, kept = self.forks.forker, {}
        for change in changes:
            try:
                change = forker.checked(change)
            except UsageError:
                continue
            change = {
                key: change[key] for key in sorted(change) if changes_something(forker, {key: change[key]})
            }
            # A run's forks enlarge a batch that is too small for its folds, where a new run would refuse it.
            size = forker.batch_steps(change)
            if change and size <= min(self.forks.steps, 1.1 * change.get("batch_steps", size)):
                kept[label_of(change)] = change
        return list(kept.values())


def ranking(forks: Forks) -> Sequence[Change]:
    """Best first, without those that diverged."""
    leads = _leads(forks)
    return [forks.changes[label] for label in sorted(leads, key=lambda label: -leads[label])]


def _leads(forks: Forks) -> dict[str, float]:
    """Each change's lead over unchanged, seed by seed. A mean over few seeds counts for a little less."""
    # A diverged fork may have no return.
    unchanged = {seed: np.nan_to_num(_score(x)) for seed, x in forks.outcomes[UNCHANGED].items()}
    return {
        label: sum(_score(x) - unchanged[seed] for seed, x in by_seed.items()) / (len(by_seed) + 0.5)
        for label, by_seed in forks.outcomes.items()
        if label != UNCHANGED and not forks.diverged(label)
    }


def _noise(forks: Forks) -> float:
    """The usual standard deviation of a change's score between seeds."""
    scores = ([_score(x) for x in by_seed.values()] for by_seed in forks.outcomes.values())
    spreads = [np.std(x, ddof=1) for x in scores if len(x) > 1 and np.isfinite(x).all()]
    return float(np.median(spreads)) if spreads else 0.0


def _score(fork: Outcomes) -> float:
    """The last training episodes cost nothing, and steady the ranking. No reported gain uses them."""
    last = fork.curves[-2:]
    last = last[~np.isnan(last)]
    return float((fork.returns + last.sum() / 2) / (1 + len(last) / 2))


def changes_something(forker: Forker, change: Change) -> bool:
    """Whether a checked change sets anything to another value than the unchanged agent has."""
    # A constant in the place of a schedule is a change, also where it is the schedule's mean.
    return any(forker.now(key, 1) not in (str(x), validation.label(x)) for key, x in change.items())
