"""The five questions that explain the verdict. Each answer says only what its intervals support."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from varkit.probes.compare import figures as batches
from varkit.probes.decompose import figures as terms
from varkit.reports import figures
from varkit.reports.evidence import Evidence
from varkit.results.formatting import number, show
from varkit.results.tables import Table
from varkit.stats.estimate import Estimate

USEFUL_COSINE = 0.5
ROUNDING, SLIGHT = 1e-12, 0.05
SOURCES = {"trajectory": "trajectories", "action": "actions", "state": "states"}
BASELINES = {
    "critic": "the agent's critic",
    "state": "a refitted critic",
    "ideal-state": "the ideal critic",
    "optimal-state": "the optimal state baseline",
    "action": "a learned action baseline",
    "ideal-action": "the ideal action baseline",
}
share = partial(show, as_percent=True)
span = partial(show, as_percent=True, may_be_zero=True)


@dataclass(frozen=True)
class Answer:
    question: str
    sentence: str
    figures: list[Callable[[], Figure]] = field(default_factory=list)
    table: Table | None = None
    note: str = ""


def own_baseline(evidence: Evidence) -> str:
    return "critic" if evidence.agent.critic else "state"


def _no_branches(question: str, evidence: Evidence) -> Answer:
    return Answer(
        question,
        f"Cannot tell at any budget, because this needs branches from saved states. {evidence.refusal}",
    )


def unseen(question: str, result: xr.Dataset) -> Answer | None:
    """The only answer where the sample lacks what the gradient's noise comes from."""
    if "unseen" not in result.attrs:
        return None
    return Answer(question, f"Cannot tell. {result.attrs['unseen']} A larger budget may find more.")


def sources(evidence: Evidence) -> Answer:
    question = "Where does the noise come from?"
    if (result := evidence.terms) is None:
        return _no_branches(question, evidence)
    if blind := unseen(question, result):
        return blind
    baseline = own_baseline(evidence)
    shares = result["share"].sel(baseline=baseline)
    own, names = Estimate.of(shares.sel(signal="gae")), list(SOURCES.values())
    top = int(own.value.argmax())
    clear = (own.low[top] > np.delete(own.high, top)).all()
    sentence = f"Mainly from {names[top]}" if clear else "The data cannot tell which source is largest"
    sentence += f": {', '.join(f'{name} {share(own[i])}' for i, name in enumerate(names))}."
    if open_ := np.flatnonzero(~own.resolved).tolist():
        advice_ = evidence.budget_for(own[open_[-1]])
        sentence += f" For {names[open_[-1]]}, {advice_[0].lower()}{advice_[1:]}"
    elif not clear:
        sentence += " Four times the budget would halve the intervals."
    rows = [[name] for name in names]
    for signal in ("gae", "return"):
        variances = result["variance"].sel(baseline=baseline, signal=signal)
        for row, variance, part in zip(rows, variances, shares.sel(signal=signal), strict=True):
            row += [show(variance), share(part)]
    return Answer(
        question,
        sentence,
        [partial(terms.terms, result), partial(terms.terms_within, result, "gae", baseline)],
        Table("", ["source", "variance with GAE", "share", "variance with the return", "share"], rows),
        f"These are the parts of one step's gradient variance under GAE with {BASELINES[baseline]}. "
        "Trajectories: what happens after the action. Actions: which action was drawn. States: which state "
        "was visited.",
    )


def critic(evidence: Evidence) -> Answer:
    question = "Is the agent's own critic helping?"
    if blind := unseen(question, evidence.batches if evidence.terms is None else evidence.terms):
        return blind
    if evidence.terms is None:
        removed = evidence.batches["gae_variance_removed"].sel(gae_lambda=1.0)
        names = {"agent": BASELINES["critic"], "refitted": BASELINES["state"]}
        fractions = {names[name]: removed.sel(critic=name) for name in removed["critic"].values}
        further, note = {}, "The variance is that of the batch gradient. The ideal critic needs branches."
    else:
        removed = evidence.terms["removed"].sel(signal="return")
        present = [name for name in ("critic", "state", "ideal-state") if name in removed["baseline"]]
        fractions = {BASELINES[name]: removed.sel(baseline=name, against="none") for name in present}
        further = {BASELINES[name]: removed.sel(baseline=name, against=present[0]) for name in present[1:]}
        note = "The variance is that of one step, with the return as the signal. No baseline adds bias."
    name = next(iter(fractions))
    first = Estimate.of(fractions[name])
    if not evidence.agent.critic:
        sentence = f"The agent has no usable critic. A fitted one removes {share(first)} of the variance."
    elif not first.resolved:
        sentence = f"Cannot tell: it removes {span(first)} of the variance. {evidence.budget_for(first)}"
    else:
        verdict = "No, it does harm" if first.negative else "Yes" if first.high > SLIGHT else "Barely"
        sentence = f"{verdict}: against no baseline, it removes {share(first)} of the variance."
    if further:
        gains = [f"{key} would remove {share(x)}" for key, x in further.items()]
        sentence += f" Of what is left, {' and '.join(gains)}."
    rows = [[key, share(x), share(further[key]) if key in further else "-"] for key, x in fractions.items()]
    table = Table("", ["baseline", "removes, against none", f"removes, against {name}"], rows)
    return Answer(question, sentence, [partial(figures.variance_left, fractions)], table, note)


def action_baseline(evidence: Evidence) -> Answer:
    question = "What is the most that an action-dependent baseline could gain?"
    if evidence.terms is None:
        return _no_branches(question, evidence)
    if blind := unseen(question, evidence.terms):
        return blind
    removed, own = evidence.terms["removed"], own_baseline(evidence)
    pairs = [("ideal-action", "ideal-state"), ("ideal-action", own), ("action", "state")]
    ideal, _, learned = (Estimate.of(removed.sel(signal="gae", baseline=a, against=b)) for a, b in pairs)
    if not ideal.resolved:
        sentence = f"Its gain over the ideal critic is {share(ideal)}. "
        sentence += evidence.budget_for(ideal)
    else:
        sentence = f"A perfect one would remove {share(ideal)} of the variance that the ideal critic leaves."
    if np.abs([learned.value, learned.se, learned.low, learned.high]).max() < ROUNDING:
        sentence += " A learned one found nothing to add to a refitted critic."
    elif not learned.positive:
        sentence += f" A learned one is not shown to beat a refitted critic: it removes {span(learned)}."
    else:
        sentence += f" A learned one removes {share(learned)} of what a refitted critic leaves,"
        sentence += " partly by mending that critic's own error."
    rows = [
        [
            BASELINES[a],
            BASELINES[b],
            *(share(removed.sel(signal=s, baseline=a, against=b)) for s in ("gae", "return")),
        ]
        for a, b in pairs
    ]
    return Answer(
        question,
        sentence,
        [partial(terms.action_terms, evidence.terms)],
        Table("", ["baseline", "against", "removes with GAE", "removes with the return"], rows),
        "The sentence is for GAE. A baseline can remove only the action term, never the trajectory term.",
    )


def best_lambda(evidence: Evidence) -> Answer:
    question = "Which GAE lambda has the least error at the agent's batch size?"
    if blind := unseen(question, evidence.batches):
        return blind
    grid, own = evidence.grid, evidence.settings["gae_lambda"]
    best = grid.isel(gae_lambda=int(grid["gae_mse"].sel(stat="estimate").values.argmin()))
    value, slope = float(best["gae_lambda"]), Estimate.of(best["gae_slope"])
    removed, turned = Estimate.of(best["gae_mse_removed"]), Estimate.of(best["gae_direction_removed"])
    if value == own:
        sentence = f"The agent's own lambda = {own:g} has the least estimated error: {show(best['gae_mse'])}."
    elif not removed.resolved:
        sentence = (
            f"Cannot tell: lambda = {value:g} removes {span(removed)} of the error at the agent's {own:g}. "
        )
        sentence += evidence.budget_for(removed)
    else:
        sentence = (
            f"A lambda of {value:g}, which removes {share(removed)} of the error at the agent's {own:g}. "
        )
        if np.isinf(slope.high) or not np.isfinite(turned.low):
            sentence += (
                "That may be mere shrinkage: the true gradient is unresolved, and so is the slope along it. "
            )
            sentence += evidence.budget_for(evidence.batches["gradient_norm2"])
        else:
            verdict = "is better than" if turned.positive else "is worse than"
            verdict = verdict if turned.resolved else "cannot be told from"
            sentence += f"Its slope along the true gradient is {show(slope, may_be_zero=True)}, and its "
            sentence += f"direction {verdict} the agent's."
    columns = {"variance": "variance", "bias2": "bias²", "mse": "MSE", "slope": "slope", "cosine": "cosine"}
    rows = [
        [f"{x:g}" + " (own)" * bool(x == own), *(show(grid[f"gae_{c}"].sel(gae_lambda=x)) for c in columns)]
        for x in grid["gae_lambda"].values
    ]
    return Answer(
        question,
        sentence,
        [partial(batches.gae_lambda, evidence.per_step)],
        Table("", ["λ", *columns.values()], rows),
        "In a noisy batch, any shorter vector has less squared error. An optimiser that rescales its steps "
        "gains only where the cosine rises too.",
    )


def batch_size(evidence: Evidence) -> Answer:
    question = "What batch size gives a useful cosine with the true gradient?"
    if blind := unseen(question, evidence.batches):
        return blind
    own, batch = evidence.own, evidence.settings["batch_steps"]
    curve = evidence.batches["gae_cosine"].isel(critic=0).sel(gae_lambda=evidence.settings["gae_lambda"])
    if Estimate.of(own["gae_cosine"]).resolved:
        sentence = f"The agent's {batch:,} steps give a cosine of {show(own['gae_cosine'])}. {_reach(curve)}"
    else:
        needed = Estimate.of(own["gae_noise_scale"] * USEFUL_COSINE**2 / (1 - USEFUL_COSINE**2))
        ceiling = Estimate.of(own["gae_own_cosine"]).high
        size = show(needed) if np.isfinite(needed.high) else f"over {number(float(needed.low))}"
        sentence = (
            f"The cosine with the true gradient is unresolved, but at the agent's {batch:,} steps it is at "
            f"most {float(ceiling):.2g}. Even with no bias, a cosine of {USEFUL_COSINE} would take {size} "
            f"steps. {evidence.budget_for(evidence.batches['gradient_norm2'])}"
        )
    return Answer(
        question,
        sentence,
        [partial(batches.cosine_by_batch, evidence.batches)],
        note=f"Useful means {USEFUL_COSINE} here. A larger batch is the mean of independent ones like "
        "the agent's; longer streams would also change the bias. The cosine with the estimator's own mean "
        "leaves out the bias, so it is an upper limit. The noise scale, the batch at which it is 0.71, is "
        f"{show(own['gae_noise_scale'])} steps.",
    )


def _crossing(sizes: np.ndarray, cosines: np.ndarray) -> str | None:
    """The size, to two digits, at which a rising curve becomes useful."""
    if not (cosines >= USEFUL_COSINE).any():
        return None
    after = int(np.argmax(cosines >= USEFUL_COSINE))
    around = slice(max(after - 1, 0), after + 1)
    size = np.exp(np.interp(USEFUL_COSINE, cosines[around], np.log(sizes[around])))
    return number(float(f"{size:.2g}"))


def _reach(curve: xr.DataArray) -> str:
    sizes, cosine = curve["batch"].values, Estimate.of(curve)
    likely, surely, possibly = (_crossing(sizes, x) for x in (cosine.value, cosine.low, cosine.high))
    if possibly is None:
        return f"No number of such batches reaches {USEFUL_COSINE}, because of their bias."
    if likely is None:
        return f"A cosine of {USEFUL_COSINE} takes {possibly} steps or more; the bias may bar it."
    return (
        f"A cosine of {USEFUL_COSINE} takes about {likely} steps [{possibly}, {surely or 'no upper limit'}]."
    )
