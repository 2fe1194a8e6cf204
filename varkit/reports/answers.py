"""A report's verdict, and five answers about the gradient. Each says only what its intervals support."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from varkit.config.changes import change_of
from varkit.drawing.intervals import draw_intervals
from varkit.drawing.style import legend, panels
from varkit.probes.compare import figures as compare_figures
from varkit.probes.trial import figures as trial_figures
from varkit.probes.trial.summary import gains_table
from varkit.reports.evidence import Evidence, in_millions
from varkit.results.formatting import bound, listed, number, percent, show, show_mse
from varkit.results.tables import Table
from varkit.stats.estimate import Estimate

USEFUL_COSINE = 0.5
ROUNDING, SLIGHT, MUCH = 1e-12, 0.05, 0.2
SOURCES = ("trajectories", "actions", "states")
BASELINES = {
    "critic": "the agent's critic",
    "state": "a refitted critic",
    "ideal-state": "the ideal critic",
    "action": "a learned action baseline",
    "ideal-action": "the ideal action baseline",
}
share = partial(show, as_percent=True)
share_or_zero = partial(show, as_percent=True, may_be_zero=True)


@dataclass(frozen=True)
class Answer:
    question: str
    sentence: str
    figures: list[Callable[[], Figure]] = field(default_factory=list)
    table: Table | None = None
    note: str = ""


def answers_of(evidence: Evidence) -> list[Answer]:
    """The five answers, and then the verdict."""
    questions = (sources, critic, action_baseline, best_lambda, batch_size) if evidence.has_answers else ()
    return [answer(evidence) for answer in (*questions, verdict)]


def verdict(evidence: Evidence) -> Answer:
    """It comes from the trial alone, and begins with a contradiction, if there is one."""
    question, trial, first = "What to change first?", evidence.trial, evidence.contradiction
    if trial is None:
        advice = f"Cannot tell, since nothing could be tried: {evidence.no_trial}."
        return Answer(question, f"{first} {advice}".strip())
    table = gains_table(trial)
    return Answer(
        question,
        f"{first} {trial.attrs['advice'].removeprefix(first).strip()}".strip(),
        [partial(trial_figures.curves, trial)],
        Table("", table.header, [[label.replace(",", ", "), *rest] for label, *rest in table.rows]),
        "A gain is a fork's return on fresh episodes, less that of the unchanged fork with the same seed and "
        "length. Only the fresh seeds decide: the best of a search looks better than it is. Time is the "
        "library's for each step, against unchanged; a row with equal_time trained for the same time as "
        "unchanged. KL, clipped and the critic's error are those of a typical update.",
    )


def sources(evidence: Evidence) -> Answer:
    question, terms = "Where does the noise come from?", evidence.terms
    if terms is None or "unseen" in terms.attrs:
        return _cannot_tell(question, evidence, terms)
    baseline = _own_baseline(evidence)
    shares = terms["share"].sel(baseline=baseline)
    own = Estimate.of(shares.sel(signal="gae"))
    top = int(own.value.argmax())
    is_clear = (own.low[top] > np.delete(own.high, top)).all()
    sentence = f"Mainly from {SOURCES[top]}" if is_clear else "The data cannot tell which source is largest"
    sentence += f": {', '.join(f'{name} {share(own[i])}' for i, name in enumerate(SOURCES))}."
    if not own.resolved.all():
        last = int(np.flatnonzero(~own.resolved)[-1])
        advice = _budget_for(evidence, own[last])
        sentence += f" For {SOURCES[last]}, {advice[0].lower()}{advice[1:]}"
    elif not is_clear:
        sentence += " Four times the budget would halve the intervals."

    rows = [[name] for name in SOURCES]
    for signal in ("gae", "return"):
        for row, part in zip(rows, shares.sel(signal=signal), strict=True):
            row.append(share(part))
    return Answer(
        question,
        sentence,
        [partial(_shares, shares)],
        Table("", ["source", "share with GAE", "share with the return"], rows),
        f"These are shares of the variance that one step adds, under {BASELINES[baseline]}. "
        "Trajectories: what happens after the action. Actions: which action was drawn. States: which state "
        "was visited.",
    )


def _shares(shares: xr.DataArray) -> Figure:
    figure, ((ax,),) = panels(height=2.4)
    series = {"GAE": shares.sel(signal="gae"), "return": shares.sel(signal="return")}
    draw_intervals(ax, SOURCES, series, log=False)
    ax.set(ylabel="share of the variance")
    legend(figure)
    return figure


def critic(evidence: Evidence) -> Answer:
    question = "Is the agent's own critic helping?"
    result = evidence.batches if evidence.terms is None else evidence.terms
    if "unseen" in result.attrs:
        return _cannot_tell(question, evidence, result)
    if evidence.terms is None:
        removed = result["gae_variance_removed"].sel(gae_lambda=1.0)
        names = {"agent": BASELINES["critic"], "refitted": BASELINES["state"]}
        against_none = {names[name]: removed.sel(critic=name) for name in removed["critic"].values}
        against_own = {}
        note = (
            "The variance is that of the batch gradient. The ideal critic needs branches from saved states."
        )
    else:
        removed = result["removed"].sel(signal="return")
        present = [name for name in ("critic", "state", "ideal-state") if name in removed["baseline"]]
        against_none = {BASELINES[name]: removed.sel(baseline=name, against="none") for name in present}
        against_own = {
            BASELINES[name]: removed.sel(baseline=name, against=present[0]) for name in present[1:]
        }
        note = "The variance is that of one step, with the return as the signal. No baseline adds bias."

    own_name = next(iter(against_none))
    own = Estimate.of(against_none[own_name])
    if not evidence.agent.critic:
        sentence = f"The agent has no usable critic. A fitted one removes {share(own)} of the variance."
    elif not own.resolved and own.low > -SLIGHT and own.high < SLIGHT:
        sentence = f"No: against no baseline, it removes {share_or_zero(own)} of the variance."
    elif not own.resolved:
        sentence = (
            f"Cannot tell: it removes {share_or_zero(own)} of the variance. {_budget_for(evidence, own)}"
        )
    else:
        word = "Yes" if own.high > SLIGHT else "Barely"
        if against_own and Estimate.of(next(iter(against_own.values()))).low > MUCH:
            word = "Only in part" if own.high > SLIGHT else word
        word = "No, it does harm" if own.negative else word
        sentence = f"{word}: against no baseline, it removes {share(own)} of the variance."
    if against_own:
        further = [f"{name} would remove {_part(Estimate.of(x))}" for name, x in against_own.items()]
        sentence += f" Of what is left, {listed(further)}."

    rows = [
        [name, share(x), share(against_own[name]) if name in against_own else "-"]
        for name, x in against_none.items()
    ]
    table = Table("", ["baseline", "removes, against none", f"removes, against {own_name}"], rows)
    return Answer(question, sentence, [partial(_variance_left, against_none)], table, note)


def _part(fraction: Estimate) -> str:
    """As the object of a sentence."""
    if fraction.resolved:
        return share(fraction)
    return bound(fraction, as_percent=True) if np.isfinite(fraction.half_width) else "an unknown part"


def _variance_left(removed: Mapping[str, xr.DataArray]) -> Figure:
    """`removed` is the fraction of the variance that each baseline removes."""
    figure, ((ax,),) = panels(height=2.4)
    x = Estimate.of(np.array([np.zeros(4), *removed.values()]))
    draw_intervals(ax, ["no baseline", *removed], {"": Estimate(1 - x.value, x.se, 1 - x.high, 1 - x.low)})
    ax.set(ylabel="fraction of the variance left")
    legend(figure)
    return figure


def action_baseline(evidence: Evidence) -> Answer:
    question, terms = "What is the most that an action-dependent baseline could gain?", evidence.terms
    if terms is None or "unseen" in terms.attrs:
        return _cannot_tell(question, evidence, terms)
    removed = terms["removed"]
    ideal = Estimate.of(removed.sel(signal="gae", baseline="ideal-action", against="ideal-state"))
    learned = Estimate.of(removed.sel(signal="gae", baseline="action", against="state"))
    if ideal.resolved:
        sentence = f"A perfect one would remove {share(ideal)} of the variance that the ideal critic leaves."
    else:
        sentence = f"Its gain over the ideal critic is {share(ideal)}. {_budget_for(evidence, ideal)}"
    if np.abs(np.asarray(learned)).max() < ROUNDING:
        sentence += " A learned one found nothing to add to a refitted critic."
    elif learned.positive:
        sentence += f" A learned one removes {share(learned)} of what a refitted critic leaves,"
        sentence += " partly by mending that critic's own error."
    else:
        sentence += (
            f" A learned one is not shown to beat a refitted critic: it removes {share_or_zero(learned)}."
        )

    rows, names = [], ("state", "action", "ideal-state", "ideal-action")
    against_none = {BASELINES[x]: removed.sel(signal="return", baseline=x, against="none") for x in names}
    pairs = [("ideal-action", "ideal-state"), ("ideal-action", _own_baseline(evidence)), ("action", "state")]
    for baseline, against in pairs:
        pair = removed.sel(baseline=baseline, against=against)
        fractions = [share(pair.sel(signal=signal)) for signal in ("gae", "return")]
        rows.append([BASELINES[baseline], BASELINES[against], *fractions])
    return Answer(
        question,
        sentence,
        [partial(_variance_left, against_none)],
        Table("", ["baseline", "against", "removes with GAE", "removes with the return"], rows),
        "The sentence is for GAE, and the figure for the return. A baseline removes only noise from actions.",
    )


def best_lambda(evidence: Evidence) -> Answer:
    question = "Which GAE lambda has the least error at the agent's batch size?"
    if "unseen" in evidence.batches.attrs:
        return _cannot_tell(question, evidence, evidence.batches)
    grid, own = evidence.grid, evidence.settings["gae_lambda"]
    # The estimate of a small squared bias may be negative, which would favour the least certain one.
    error = np.maximum(*(grid[x].sel(stat="estimate").values for x in ("gae_mse", "gae_variance")))
    best = grid.isel(gae_lambda=int(error.argmin()))
    value, removed = float(best["gae_lambda"]), Estimate.of(best["gae_mse_removed"])
    if value == own:
        sentence = f"The agent's own lambda = {own:g} has the least estimated error: {_cell(best, 'mse')}."
    elif not removed.resolved:
        sentence = f"Cannot tell: lambda = {value:g} removes {share_or_zero(removed)} of the error"
        sentence += f" at the agent's {own:g}. {_budget_for(evidence, removed)}"
    else:
        is_bound = removed.positive and Estimate.of(best["gae_bias2"]).value < 0
        part = f"at least {percent(float(removed.low))}" if is_bound else share(removed)
        sentence = f"A lambda of {value:g}, which removes {part} of the error"
        sentence += f" at the agent's {own:g}. {_direction(evidence, best)}"

    columns = {"variance": "variance", "bias2": "bias²", "mse": "MSE", "slope": "slope", "cosine": "cosine"}
    rows = []
    for value in grid["gae_lambda"].values:
        name = f"{value:g} (own)" if value == own else f"{value:g}"
        rows.append([name, *(_cell(grid.sel(gae_lambda=value), column) for column in columns)])
    return Answer(
        question,
        sentence + _in_the_trial(evidence, ["gae_lambda"]),
        [partial(compare_figures.gae_lambda, evidence.per_step)],
        Table("", ["λ", *columns.values()], rows),
        "In a noisy batch, any shorter vector has less squared error. An optimiser that rescales its steps "
        "gains only where the cosine rises too.",
    )


def _cell(row: xr.Dataset, column: str) -> str:
    return show_mse(row["gae_mse"], row["gae_variance"]) if column == "mse" else show(row[f"gae_{column}"])


def _direction(evidence: Evidence, best: xr.Dataset) -> str:
    """Whether the lambda with the least error also points the gradient better."""
    slope, gain = Estimate.of(best["gae_slope"]), Estimate.of(best["gae_direction_removed"])
    if np.isinf(slope.high) or not np.isfinite(gain.low):
        advice = _budget_for(evidence, evidence.batches["gradient_norm2"])
        return f"It may only shorten the gradient: the true gradient is too uncertain to tell. {advice}"
    if not gain.resolved:
        relation = "cannot be told from"
    else:
        relation = "is better than" if gain.positive else "is worse than"
    along = show(slope, may_be_zero=True)
    return f"Its slope along the true gradient is {along}, and its direction {relation} the agent's."


def batch_size(evidence: Evidence) -> Answer:
    question = "What batch size gives a useful cosine with the true gradient?"
    if "unseen" in evidence.batches.attrs:
        return _cannot_tell(question, evidence, evidence.batches)
    own, steps = evidence.own, evidence.settings["batch_steps"]
    if Estimate.of(own["gae_cosine"]).resolved:
        curve = evidence.batches["gae_cosine"].isel(critic=0).sel(gae_lambda=evidence.settings["gae_lambda"])
        sentence = f"The agent's {steps:,} steps give a cosine of {show(own['gae_cosine'])}. "
        sentence += useful_batch(curve["batch"].values, Estimate.of(curve))
    else:
        sentence = "The cosine with the true gradient is unresolved."
        if (ceiling := float(Estimate.of(own["gae_own_cosine"]).high)) < 0.995:
            sentence += f" At the agent's {steps:,} steps it is at most {ceiling:.2g}."
        needed = Estimate.of(own["gae_noise_scale"] * USEFUL_COSINE**2 / (1 - USEFUL_COSINE**2))
        if needed.positive:
            size = show(needed) if needed.resolved else f"over {number(float(needed.low))}"
            sentence += f" Even with no bias, a cosine of {USEFUL_COSINE} would take {size} steps."
        sentence += f" {_budget_for(evidence, evidence.batches['gradient_norm2'])}"
    return Answer(
        question,
        sentence + _in_the_trial(evidence, ["n_steps", "num_steps", "batch_steps"]),
        [partial(compare_figures.cosine_by_batch, evidence.batches)],
        note=f"Useful means {USEFUL_COSINE} here. A larger batch is the mean of independent ones like "
        "the agent's; longer streams would also change the bias. The cosine with the estimator's own mean "
        "leaves out the bias, so it is an upper limit. The noise scale is the batch at which that cosine is "
        f"0.71. In steps, it is {show(own['gae_noise_scale'])}.",
    )


def useful_batch(sizes: np.ndarray, cosine: Estimate) -> str:
    """Where a cosine that rises with the batch size becomes useful. The grid's ends only bound that size."""

    def crossing(curve: np.ndarray) -> str:
        after = int(np.argmax(curve >= USEFUL_COSINE))
        if curve[after] < USEFUL_COSINE:
            return "no upper limit"
        if after == 0:
            return f"under {number(sizes[0])}"
        around = slice(after - 1, after + 1)
        size = np.exp(np.interp(USEFUL_COSINE, curve[around], np.log(sizes[around])))
        return number(float(f"{size:.2g}"))

    takes = f"A cosine of {USEFUL_COSINE} takes"
    if not (cosine.high >= USEFUL_COSINE).any():
        return f"No batch of up to {number(sizes[-1])} steps reaches {USEFUL_COSINE}, because of the bias."
    if cosine.low[0] >= USEFUL_COSINE:
        return f"{takes} fewer than {number(sizes[0])} steps, the smallest batch that was considered."
    if not (cosine.value >= USEFUL_COSINE).any():
        if cosine.high[0] >= USEFUL_COSINE:
            return f"The bias may keep every batch below {USEFUL_COSINE}."
        return f"{takes} at least {crossing(cosine.high)} steps, and the bias may put it out of reach."
    likely = crossing(cosine.value)
    if cosine.value[0] < USEFUL_COSINE:
        likely = f"about {likely}"
    return f"{takes} {likely} steps [{crossing(cosine.high)}, {crossing(cosine.low)}]."


def _in_the_trial(evidence: Evidence, keys: Collection[str]) -> str:
    """Ends an answer about the gradient's error with what training made of that setting."""
    if chosen := [f"{key}={value}" for key, value in evidence.recommendation.items() if key in keys]:
        return f" The advice sets {chosen[0]}."
    labels = [] if evidence.trial is None else evidence.trial["candidate"].values[1:].tolist()
    tried = {f"{key}={x}": None for label in labels for key, x in change_of(label).items() if key in keys}
    return f" The search tried {listed(list(tried))}, and the advice leaves that out." if tried else ""


def _cannot_tell(question: str, evidence: Evidence, result: xr.Dataset | None) -> Answer:
    """The answer without the three terms, or from a sample that lacks what the noise comes from."""
    if result is None:
        reason = f"because this needs branches from saved states. {evidence.no_terms}"
        return Answer(question, f"Cannot tell at any budget, {reason}")
    return Answer(question, f"Cannot tell. {result.attrs['unseen']} A larger budget may find more.")


def _own_baseline(evidence: Evidence) -> str:
    return "critic" if evidence.agent.critic else "state"


def _budget_for(evidence: Evidence, stats: Estimate | xr.DataArray) -> str:
    """What would resolve an estimate whose interval holds zero. Errors fall as the root of the budget."""
    x = Estimate.of(stats)
    value, reach = float(x.value), float(x.half_width)
    if not 0 < reach < np.inf:
        return f"Try a budget of {in_millions(10 * evidence.steps)}."
    if x.positive:
        return f"A budget of {in_millions(4 * evidence.steps)} would halve the intervals."
    if value > reach / 4:
        needed = in_millions(2 * evidence.steps * (reach / value) ** 2)
        return f"A budget of about {needed} would tell, if the estimate is near the truth."
    # An estimate near zero, or below it, is no guide.
    return f"A budget of about {in_millions(32 * evidence.steps)} would narrow the interval about sixfold."
