"""How often each 95% interval holds the true value, on the exact problems."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import xarray as xr

import varkit
from benchmarks.tools import Arrays, chosen, repeats
from tests.exact import GAE_LAMBDA, Case, measured_changes
from varkit.episodes.streams import Batching
from varkit.estimators import build_estimator
from varkit.networks import Network
from varkit.optimizers import Adam, RMSprop
from varkit.probes.compare.changes import TIMED_GROUPS, Changes, Order
from varkit.probes.protocol import Probe
from varkit.probes.runner import Runner
from varkit.probes.runner import run as run_probe
from varkit.probes.trial.probe import checked_forker
from varkit.problems import cliff, habit, lock, lqg, tabular
from varkit.results.tables import Table
from varkit.stats.estimate import Estimate
from varkit.updates import Iterate
from varkit.updates.learner import ALGORITHMS, Learner
from varkit.updates.normalizing import Running

REPEATS = 100
CASES = {make.__name__: Case(make()) for make in (tabular, lqg, cliff)}
RARE = {"habit": Case(habit()), "lock": Case(lock(length=9))}
MANY_ACTIONS = {"habit, 12 actions": Case(habit(actions=12))}
BUDGET, REPLICATES = 60_000, 30
"""Far below the defaults, so an interval has less to go on. The lock's reward is still found often enough."""
STREAMS = Batching(n_envs=4, n_steps=5)
SHOWN_BATCHES = [100, 1000, 100_000]
"""The grid's other sizes only multiply the same variance by other constants."""
GAIN_CASES = [("tabular", "PPO"), ("cliff", "A2C"), ("lqg", "TRPO"), ("cliff", "TNPG")]
CHANGES, GAIN_BUDGET, TRUE_BATCHES = ["gae_lambda=0", "gae_lambda=1"], 30_000, 3000


def _arrays(result: xr.Dataset) -> Arrays:
    return {name: x.values for name, x in result.data_vars.items() if "stat" in x.dims}


def _decompose(case: Case, seed: int) -> Arrays:
    result = case.decompose(seed=seed, budget=BUDGET)
    return _arrays(result) | {"time": result["time"].values}


def _compare(case: Case, seed: int) -> Arrays:
    result = varkit.compare(case.agent, replicates=REPLICATES, seed=seed, threads=1)
    # The refitted critic differs in each repeat, so only the agent's has one true value.
    return _arrays(result.sel(critic="agent", batch=SHOWN_BATCHES)) | {"lambdas": result["gae_lambda"].values}


def _streams(case: Case, seed: int) -> Arrays:
    agent = replace(case.agent, batching=STREAMS)
    result = varkit.compare(
        agent, folds=(), same_batch=False, gae_lambdas=(), replicates=REPLICATES, seed=seed, threads=1
    )
    return _arrays(result[["own_variance"]])


def _streams_coverage(case: Case, runs: Arrays) -> Arrays:
    return {name: coverage(stats, Estimate.of(stats).value.mean()) for name, stats in runs.items()}


def _columns(variance: np.ndarray, bias2: np.ndarray, slope: np.ndarray, g2: float) -> Arrays:
    off_axis = np.maximum(bias2 - (slope - 1) ** 2 * g2, 0)  # Where both are means over repeats, it can dip.
    cosine = slope * np.sqrt(g2 / (slope**2 * g2 + off_axis + variance))
    columns = {"variance": variance, "bias2": bias2, "mse": variance + bias2, "slope": slope}
    return columns | {"off_axis_bias2": off_axis, "rescaled_variance": variance / slope**2, "cosine": cosine}


def compare_truth(case: Case, runs: Arrays) -> Arrays:
    """Exact where theory gives it. The rest is the mean of an unbiased estimate over all the repeats."""
    p, mean = case.problem, {name: x[..., 0].mean(axis=0) for name, x in runs.items() if x.ndim > 1}
    g = p.episode_length * p.gradient()
    g2, steps = g @ g, varkit.CompareConfig().episodes * p.episode_length
    along = ((runs["slope"][..., 0] - 1) * runs["gradient_norm2"][:, None, 0]).mean(axis=0)
    same_batch = np.arange(len(along)) == 1
    rows = _columns(mean["variance"], mean["bias2"] * same_batch, 1 + along / g2 * same_batch, g2)

    lambdas = runs["lambdas"][0]
    means = p.episode_length * np.array([p.gradient(critic=case.agent.critic, gae_lambda=x) for x in lambdas])
    sizes = runs["episode_length"][:, 0] / p.episode_length
    per_step = (runs["gae_variance"][:, :, 0, 0] / sizes[:, None]).mean(axis=0) * SHOWN_BATCHES[0]
    variance, mean2 = per_step[:, None] / SHOWN_BATCHES, (means**2).sum(axis=1)
    grid = _columns(variance, ((means - g) ** 2).sum(axis=1)[:, None], (means @ g / g2)[:, None], g2)
    own, sine2 = lambdas.tolist().index(GAE_LAMBDA), 1 - grid["cosine"] * np.abs(grid["cosine"])
    differences = ("variance", "bias2", "mse", "rescaled_variance", "cosine")
    return (
        rows
        | {f"{name}_difference": rows[name][:, None] - rows[name] for name in differences}
        | {f"gae_{name}": values for name, values in grid.items()}
        | {name: mean[name] for name in ("baseline_error", "fold_cosine", "kl_fraction")}
        | {
            "variance_ratio": rows["variance"][:, None] / rows["variance"],
            "noise_scale": steps * rows["variance"] / (rows["slope"] ** 2 * g2 + rows["off_axis_bias2"]),
            "gradient_norm2": np.array(g2),
            "episode_return": np.array(p.episode_return),
            "episode_length": np.array(p.episode_length),
            "gae_noise_scale": per_step / mean2,
            "gae_own_cosine": np.sqrt(mean2[:, None] / (mean2[:, None] + variance)),
            "gae_variance_removed": 1 - per_step / steps / rows["variance"][0],
            "gae_variance_share": variance / grid["mse"],
            "gae_mse_removed": 1 - grid["mse"] / grid["mse"][own],
            "gae_direction_removed": 1 - sine2 / sine2[own],
        }
    )


def coverage(stats: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """For each cell, the fraction of its intervals that hold the truth. Cells fixed by definition are NaN."""
    x = Estimate.of(stats)
    with np.errstate(invalid="ignore"):
        # An interval with no width counts as a miss, unless it is right.
        wrong = np.abs(x.value - truth) > 1e-6 * np.abs(truth) + 1e-12
        given = np.isfinite(truth) & (
            (x.high - x.low > 1e-9 * np.abs(truth) + 1e-12) | (wrong & (x.high >= x.low))
        )
        held = (given & (x.low <= truth) & (truth <= x.high)).sum(axis=0) / given.sum(axis=0)
    return np.where(given.mean(axis=0) > 0.5, held, np.nan)


def _decompose_coverage(case: Case, runs: Arrays) -> Arrays:
    # A quantile can move a span's edge in a few repeats; their spans have other true values.
    edges, counts = np.unique(runs["time"], axis=0, return_counts=True)
    like = xr.Dataset(coords={"time": edges[counts.argmax()], "scale": list(varkit.DecomposeConfig().scales)})
    runs["variance_by_time"] = runs["variance_by_time"][(runs["time"] == like["time"].values).all(axis=1)]
    held = {name: coverage(runs[name], truth) for name, truth in case.truth(like).items()}
    terms = {
        f"variance: {term} term": held["variance"][..., i]
        for i, term in enumerate(("trajectory", "action", "state"))
    }
    return terms | {name: x for name, x in held.items() if name != "variance"}


def _compare_coverage(case: Case, runs: Arrays) -> Arrays:
    return {name: coverage(runs[name], truth) for name, truth in compare_truth(case, runs).items()}


def _text(held: np.ndarray) -> str:
    return "-" if np.isnan(held).all() else f"{100 * np.nanmean(held):.0f} ({100 * np.nanmin(held):.0f})"


def _learning(case: Case, algo: str) -> varkit.Agent:
    """The problem's own policy, about to take its first update. TNPG is a run; the others have streams."""
    p, policy = case.problem, case.problem.policy
    if algo == "TNPG":
        keys = {"baseline": "linear", "folds": 2, "gae_lambda": GAE_LAMBDA, "max_kl": 0.02, "cg_steps": 10}
        keys |= {"streams": 0, "cg_damping": 0.3}
        config = varkit.TrainConfig(
            algo="tnpg", gamma=p.gamma, batch_steps=round(8 * p.episode_length), **keys
        )
        seen = Running.of(np.zeros((1, policy.network.sizes[0])))
        start = Iterate(0, 0, policy, None, build_estimator(config), p.episode_length, seen)
        return replace(case.agent, training=config, estimator=start.estimator, learner=start)
    kind, critic = ALGORITHMS[algo], Network((policy.network.sizes[0], 1), ())
    settings = vars(kind()) | {"n_steps": 16, "gamma": p.gamma, "gae_lambda": GAE_LAMBDA}
    settings |= {"batch_size": 32, "n_epochs": 3, "ent_coef": 0.01} if algo == "PPO" else {}
    weights = critic.initial(np.random.default_rng(0), 1.0)
    learner = Learner(algo, settings, 4, critic, weights, RMSprop() if algo == "A2C" else Adam())
    return replace(case.agent, learner=learner)


def _gains(case: Case, algo: str, seed: int) -> Arrays:
    return _arrays(measured_changes(_learning(case, algo), CHANGES, GAIN_BUDGET, seed=seed))


def _true_gains(case: Case, algo: str, seed: int) -> Arrays:
    """The exact gradient, times the mean step on many other batches."""
    agent, p, found = _learning(case, algo), case.problem, {}

    def measure(runner: Runner, config: varkit.TrialConfig) -> xr.Dataset:
        changes = Changes.of(
            runner, checked_forker(agent, config), CHANGES, runner.fitting(GAIN_BUDGET), seed
        )
        order = Order(TIMED_GROUPS, 0, changes.trainer.episodes_for(TRUE_BATCHES), TRUE_BATCHES)
        sums = changes(order)
        steps = sums.rows.step / sums.gradients.batches * np.sqrt(sums.rows.kl[0] / sums.rows.kl)[:, None]
        for name, gamma in {"step_gain": p.gamma, "undiscounted_step_gain": 1.0}.items():
            gains = found[name] = p.episode_length * steps @ replace(p, gamma=gamma).gradient()
            found.update({f"{name}_ratio": gains / gains[0], f"{name}_difference": gains - gains[0]})
        return xr.Dataset()

    run_probe(Probe("truth", varkit.TrialConfig, measure), agent, varkit.TrialConfig(threads=1))
    return found


def _gain_table(options: Namespace) -> Table:
    held = {}
    for name, algo in GAIN_CASES:
        place, case = f"coverage/gain/{name}-{algo}", CASES[name]
        runs = repeats(partial(_gains, case, algo), range(REPEATS), options.keep, place)
        truth = repeats(partial(_true_gains, case, algo), [REPEATS], options.keep, f"{place}-truth")
        held[f"{name}, {algo}"] = {key: coverage(runs[key], x[0]) for key, x in truth.items()}
    rows = [[key, *(_text(each[key]) for each in held.values())] for key in truth]
    return Table(
        f"step gain: percent of {REPEATS} intervals that hold the truth (worst row)",
        ["Variable", *held],
        rows,
    )


def run(options: Namespace) -> Iterator[Table]:
    wanted = chosen(options.cases, ["gain", "compare", "streams", "decompose"])
    if "gain" in wanted:
        yield _gain_table(options)
    for probe, judge, cases in [
        (_compare, _compare_coverage, CASES | RARE),
        (_streams, _streams_coverage, CASES),
        (_decompose, _decompose_coverage, CASES | RARE | MANY_ACTIONS),
    ]:
        kind = probe.__name__.strip("_")
        if kind not in wanted:
            continue
        held = [
            judge(
                case, repeats(partial(probe, case), range(REPEATS), options.keep, f"coverage/{kind}/{name}")
            )
            for name, case in cases.items()
        ]
        yield Table(
            f"{kind}: percent of {REPEATS} intervals that hold the truth, mean over cells (worst cell)",
            ["Variable", *cases],
            [[name, *(_text(each[name]) for each in held)] for name in held[0]],
        )
