"""What the exact problems show of a row's bias.

GAE below lambda 1 is biased under any imperfect critic, and most rows share that bias with the agent. So the
test looks for bias beyond it. Standardising that all rows share is left out.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np

from varkit.baselines import FixedCritic, LinearBaseline, NeuralBaseline, TDBaseline, ZeroBaseline
from varkit.config.changes import Change
from varkit.episodes.returns import generalized_advantages
from varkit.estimators import Batch, Estimator, Needs, PolicyGradient, Weights, needs_of
from varkit.estimators.catalog import changed_estimator, run_estimator
from varkit.estimators.own import made_estimator
from varkit.probes.trial.forkers import StreamForker
from varkit.probes.trial.runs import RunForker
from varkit.problems.bias import Verdict, check_estimator
from varkit.stats.sums import Sums

VERDICTS = ("not tested", "unbiased", "rescaled", "biased")
REPLICATES = 200, 2000
"""The fewest and the most. Between them, they grow with the budget."""
COARSE = 0.1
"""A test that could miss a larger bias than this says so."""


@dataclass(frozen=True)
class Findings(Sums):
    """Of `check_estimator`."""

    verdict: np.ndarray
    """Its place in `VERDICTS`."""
    gae_lambda: np.ndarray
    """The verdict leaves out the bias of GAE at this lambda."""
    sizes: Annotated[np.ndarray, "size"]
    """The slope, the bias across the gradient, and the largest bias that the test could miss."""
    untested: np.ndarray
    """Problems on which the estimator raised an error."""

    def words(self, agents_lambda: float, on_streams: bool) -> tuple[str, str]:
        """For a table, and for a sentence."""
        verdict, gae_lambda = VERDICTS[self.verdict], float(self.gae_lambda)
        slope, across, missed = self.sizes
        where = f" (it raised an error on {self.untested} of the 3 exact problems)" if self.untested else ""
        if verdict == "not tested":
            return verdict, f"with its bias not tested{where}"
        if verdict == "biased":
            return verdict, f"is biased on the exact problems (slope {slope:.2f}, {across:.1%} off axis)"
        if missed > COARSE:
            where += f" (the test could miss a bias of {missed:.0%})"
        if verdict == "rescaled":
            whose = "the gradient's" if gae_lambda == 1 else "GAE's"
            times = f"{slope:.2f}" if slope > 0.05 else f"{slope:.2g}"
            return verdict, f"has {whose} direction and {times} times its length on the exact problems{where}"
        if gae_lambda not in (1, agents_lambda):
            return f"GAE's at {gae_lambda:g}", f"with the bias of GAE at lambda {gae_lambda:g}"
        if gae_lambda == 1 and on_streams:  # The problems' episodes are whole, and the agent's are cut.
            return (
                "bootstrap only",
                f"with no bias found beyond that of bootstrapping at a batch's end{where}",
            )
        if gae_lambda == 1:
            return "none found", f"with no bias found{where}"
        return "GAE's only", f"with no bias found beyond GAE's{where}"


@dataclass(frozen=True)
class _BeyondGAE:
    """The user's estimator, less GAE, plus returns. It is unbiased if the user's has the mean of GAE.

    With a `scale`, all that holds for this multiple of GAE, of returns and of the gradient.
    """

    own: Estimator
    gae_lambda: float
    scale: float = 1.0

    @property
    def needs(self) -> Needs:
        return needs_of(self.own)

    def weigh(self, batch: Batch, rng: np.random.Generator) -> tuple[Weights, "_BeyondGAE"]:
        columns = batch.rewards, batch.values, batch.next_values, batch.last
        added = batch.returns - batch.values - generalized_advantages(*columns, batch.gamma, self.gae_lambda)
        weights, own = self.own.weigh(batch, rng)
        return replace(weights, weights=weights.weights + self.scale * added), replace(self, own=own)


def on_exact_problems(forker: RunForker | StreamForker, change: Change) -> PolicyGradient:
    """The row's estimator, unfitted. A linear baseline stands in for a network, which is too slow to test."""
    had = forker.current(1)
    if isinstance(forker, RunForker):
        config = forker.config_with(change)
        estimator = run_estimator(config, made_estimator(own) if (own := config.own_estimator) else None)
        standardize = estimator.standardize and (estimator.ipg or not had["standardize"])
    else:
        keys = had | dict(change)
        name = keys.get("estimator") or "capg=false"
        estimator = changed_estimator(name, lambda inputs, times: np.zeros(len(times)), keys["gae_lambda"])
        standardize = estimator.standardize or any(change.get(x) for x in ("normalize_advantage", "norm_adv"))
    if isinstance(estimator.baseline, FixedCritic | NeuralBaseline | TDBaseline):
        # `check_estimator` gives the user's estimator a rough critic in the place of none.
        is_critic = estimator.own is not None and estimator.folds == 1 and not estimator.same_batch
        estimator = replace(estimator, baseline=ZeroBaseline() if is_critic else LinearBaseline())
    return replace(estimator, standardize=standardize)


def find_bias(gae_lambda: float, budget: int, seed: int, estimator: PolicyGradient) -> Findings:
    """`gae_lambda` is the agent's."""
    replicates = int(np.clip(budget // 500, *REPLICATES))
    if estimator.action_baseline or (estimator.own and needs_of(estimator.own).earlier_batch):
        replicates = REPLICATES[0]  # Each batch may fit a network.

    def check(tested: PolicyGradient) -> Verdict:
        return check_estimator(tested, episodes=needs_of(tested).enough(8), replicates=replicates, seed=seed)

    try:
        if (own := estimator.own) is None:
            return _findings(check(replace(estimator, gae_lambda=1.0)), estimator.gae_lambda)
        beyond = check(replace(estimator, own=_BeyondGAE(own, gae_lambda)))
        if beyond.verdict == "unbiased":
            return _findings(beyond, gae_lambda)
        plain = check(estimator)
        if plain.verdict != "unbiased" and (scale := _scale(plain, beyond)) > 0:
            undone = replace(estimator, own=_BeyondGAE(own, gae_lambda, scale), scale=estimator.scale / scale)
            if (found := check(undone)).verdict == "unbiased":
                return _findings(replace(found, verdict="rescaled", slope=scale), gae_lambda)
        return _findings(plain, 1.0)
    except Exception:  # The user's estimator may suit only the agent's own task.
        return Findings(*map(np.array, (0, 1.0, np.zeros(3), 3)))


def _scale(plain: Verdict, beyond: Verdict) -> float:
    """The estimator's slope over GAE's, on the problem that gives it best. 0 unless it is clearly above."""
    best = min((plain, *plain.others), key=lambda x: x.slope_se)
    [paired] = (x for x in (beyond, *beyond.others) if x.problem == best.problem)
    return best.slope / (1 + best.slope - paired.slope) if best.slope > best.smallest_rescaling else 0


def _findings(found: Verdict, gae_lambda: float) -> Findings:
    missed = max(max(x.smallest_bias, x.smallest_rescaling) for x in (found, *found.others))
    sizes = [found.slope, found.off_axis_bias, missed]
    return Findings(*map(np.array, (VERDICTS.index(found.verdict), gae_lambda, sizes, len(found.untested))))
