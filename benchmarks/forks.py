"""A trial's forks: whether they learn as SB3 does, whether its intervals hold, and how fast they are.

Under `--keep`, forks/PART/varkit holds varkit's side of each part. Remove it to measure again.
"""

import json
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Barrier
from time import perf_counter, process_time
from typing import Any

import numpy as np
import xarray as xr
from scipy import stats

import varkit
from benchmarks.keeping import Job, digest, finish
from benchmarks.peer import ALGORITHMS, APART, MODEL, Settings, Setup, lean, save
from benchmarks.tools import chosen
from varkit.config.changes import text_of
from varkit.core.threads import available_cores
from varkit.probes.trial.cost import CLASSIC_STEP
from varkit.probes.trial.probe import forker_of
from varkit.results.formatting import number
from varkit.results.tables import Table

PPO = {"learning_rate": 1e-3, "n_steps": 64, "batch_size": 256, "n_epochs": 4}
PLACEBOS = [{"seed": k} for k in range(1, 6)]
"""Unchanged, but for their random numbers."""
START = 2048
"""Steps that an agent trains before it is forked."""

CURVES = [
    (Setup("ppo", "CartPole-v1", 16, PPO), 4096),
    (Setup("a2c", "CartPole-v1", 16, {"n_steps": 8}), 8192),
    (Setup("trpo", "CartPole-v1", 16, {"n_steps": 64, "batch_size": 256, "n_critic_updates": 5}), 4096),
    (Setup("ppo", "Hopper-v5", 16, PPO, normalize=True), 8192),
]
"""Each with a third of its span, which ends while the return still climbs."""
CURVE_SEEDS, EPISODES = 10, 20

NULL = Setup("ppo", "CartPole-v1", 8, PPO)
TRIALS, NULL_STEPS, NULL_SEEDS, REAL_CHANGE = 100, 2048, 8, {"learning_rate": 3e-4}

TIMED = [Setup(algorithm, env, 1, {}) for env in ("CartPole-v1", "Hopper-v5") for algorithm in ALGORITHMS]
TIMED_STEPS, TIMED_SEEDS = 24_576, 24

COSTS = [
    (Setup("ppo", "Hopper-v5", 1, {}), {"n_epochs": 68}),
    (Setup("ppo", "Hopper-v5", 1, {}), {"batch_size": 512}),
    (Setup("ppo", "CartPole-v1", 16, PPO), {"n_epochs": 12}),
    (Setup("ppo", "CartPole-v1", 16, PPO), {"n_steps": 4}),
    (Setup("a2c", "Walker2d-v5", 8, {}), {"n_steps": 32}),
    (Setup("trpo", "Walker2d-v5", 4, {"n_steps": 512}), {"n_steps": 32}),
]


def _agent(setup: Setup, keep: Path) -> Path:
    folder = keep / "agents" / digest([setup, START])

    def train() -> dict[str, Any]:
        with lean():
            save(setup.new().learn(START), folder)
        return {"setup": setup}

    Job(folder / "agent.json", train).result()
    return folder


def _job(folder: Path, work: Any, setup: Setup, agent: Path, *arguments: Any) -> Job:
    path = folder / f"{agent.name}-{digest([work.__name__, arguments])}.json"
    return Job(path, partial(work, setup, agent, *arguments))


def _trial(setup: Setup, agent: Path, candidates: list[Settings], **options: int) -> xr.Dataset:
    return varkit.trial(agent / MODEL, setup.env, candidates=candidates, **{"threads": 1} | options)


def _our_returns(setup: Setup, agent: Path, steps: int, seeds: int) -> dict[str, Any]:
    result = _trial(setup, agent, PLACEBOS[:1], steps=steps, seeds=seeds)
    return {"returns": result["fork_return"].isel(candidate=0).dropna("seed").values.tolist()}


def _their_curve(setup: Setup, agent: Path, third: int, seed: int) -> dict[str, Any]:
    with lean():
        model, returns = setup.load(agent, {}, seed), []
        for part in range(3):
            model.learn(third, reset_num_timesteps=False)
            returns.append(setup.evaluate(model, EPISODES, seed + APART // 2 + part * EPISODES))
    return {"returns": returns}


def curves(keep: Path) -> Table:
    rows = []
    for setup, third in CURVES:
        agent, spans = _agent(setup, keep), [third, 2 * third, 3 * third]
        seeds = APART * np.arange(1, CURVE_SEEDS + 1)
        theirs = finish(_job(keep / "curves/sb3", _their_curve, setup, agent, third, int(x)) for x in seeds)
        ours = finish(_job(keep / "curves/varkit", _our_returns, setup, agent, x, CURVE_SEEDS) for x in spans)
        for steps, own, peer in zip(spans, ours, np.transpose([x["returns"] for x in theirs]), strict=True):
            both = own["returns"], peer
            z = stats.ttest_ind(*both, equal_var=False).statistic
            means = (f"{number(np.mean(x))} ± {number(float(f'{stats.sem(x):.2g}'))}" for x in both)
            rows.append([str(setup), f"{steps:,}", *means, f"{z:+.1f}"])
    title = f"Mean return of {CURVE_SEEDS} forks, with its standard error"
    return Table(title, ["Agent", "Steps", "varkit", "SB3", "Gap in standard errors"], rows)


def _verdict(
    setup: Setup, agent: Path, candidates: list[Settings], steps: int, seeds: int, seed: int
) -> dict[str, Any]:
    result = _trial(setup, agent, candidates, steps=steps, seeds=seeds, seed=seed)
    returns, confirmed = result["fork_return"], result["gain"].isel(candidate=result["confirmed"].values)
    return {
        "recommended": bool(json.loads(result.attrs["recommendation"])),
        "limits": confirmed.sel(stat=["low", "high"]).values.ravel().tolist(),
        "difference": float((returns.isel(candidate=1) - returns.isel(candidate=0)).mean()),
    }


def null(keep: Path) -> Table:
    """The real change's true gain is taken, for each trial, from the forks of all the others."""
    job = partial(_job, keep / "null/varkit", _verdict, NULL, _agent(NULL, keep))
    placebo, real = (
        finish(job(candidates, NULL_STEPS, NULL_SEEDS, seed) for seed in range(TRIALS))
        for candidates in (PLACEBOS, [REAL_CHANGE])
    )
    gains, rows = np.array([x["difference"] for x in real]), []
    for name, trials, truths in (
        (f"{len(PLACEBOS)} placebos", placebo, np.zeros(TRIALS)),
        (", ".join(f"{k}={x:g}" for k, x in REAL_CHANGE.items()), real, (gains.sum() - gains) / (TRIALS - 1)),
    ):
        limits = [(x["limits"], truth) for x, truth in zip(trials, truths, strict=True) if x["limits"]]
        held = sum(low <= truth <= high for (low, high), truth in limits)
        recommended = sum(x["recommended"] for x in trials)
        rows.append([name, number(truths.mean()), f"{recommended} of {TRIALS}", f"{held} of {len(limits)}"])
    title = f"{TRIALS} trials of {NULL_STEPS:,} steps a fork; {NULL}"
    return Table(title, ["Candidates", "True gain", "A change is recommended", "Interval holds it"], rows)


def _our_rate(setup: Setup, agent: Path, steps: int, seeds: int, cores: int) -> dict[str, Any]:
    """Only training steps count, but the time includes loading and the forks' evaluation."""
    _, started = varkit.trial, perf_counter()  # Its imports are not timed.
    result = _trial(setup, agent, PLACEBOS[:1], steps=steps, seeds=seeds, threads=cores)
    trained = int(result["fork_return"].count()) * int(result.attrs["fork_steps"])
    return {"rate": trained / (perf_counter() - started)}


def _their_fork(setup: Setup, agent: Path, steps: int, together: Barrier, seed: int) -> tuple[int, float]:
    with lean():
        model = setup.load(agent, {}, APART * seed)
        together.wait()
        started = perf_counter()
        return model.learn(steps).num_timesteps, perf_counter() - started


def _their_rate(setup: Setup, agent: Path, steps: int, cores: int) -> dict[str, Any]:
    """SB3 runs forks in turn, so one for each core gives its rate. Only `learn` is timed."""
    context = get_context("spawn")
    with context.Manager() as manager, context.Pool(cores) as pool:
        fork = partial(_their_fork, setup, agent, steps, manager.Barrier(cores))
        done, seconds = np.transpose(pool.map(fork, range(1, cores + 1), chunksize=1))
    return {"rate": done.sum() / seconds.max()}


def speed(keep: Path) -> Table:
    rows, cores = [], available_cores()
    for setup in TIMED:
        agent = _agent(setup, keep)
        jobs = (
            _job(keep / "speed/varkit", _our_rate, setup, agent, TIMED_STEPS, TIMED_SEEDS, cores),
            _job(keep / "speed/sb3", _their_rate, setup, agent, TIMED_STEPS, cores),
        )
        ours, theirs = (job.result()["rate"] for job in jobs)
        rows.append([str(setup), str(cores), f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}"])
    title = f"Training steps a second: {2 * TIMED_SEEDS} forks of {TIMED_STEPS:,} steps, at SB3's defaults"
    return Table(title, ["Agent", "Cores", "varkit", "SB3", "Ratio"], rows)


def _seconds(setup: Setup, agent: Path, change: Settings) -> dict[str, Any]:
    """SB3's CPU time for a step under the change, and unchanged just before and after it."""
    each = []
    with lean():
        for changes in ({}, change, {}):
            model, started = setup.load(agent, changes, APART), process_time()
            steps = model.learn(START).num_timesteps
            each.append((process_time() - started) / steps)
    return {"ratio": 2 * each[1] / (each[0] + each[2])}


def cost(keep: Path) -> Table:
    rows = []
    for setup, change in COSTS:
        agent = _agent(setup, keep)
        forker = forker_of(varkit.load_agent(agent / MODEL, env=setup.env), varkit.TrialConfig())
        if setup.env == "CartPole-v1":
            forker = replace(forker, task_step=CLASSIC_STEP)
        measured = _job(keep / "cost/sb3", _seconds, setup, agent, change).result()["ratio"]
        rows.append(
            [str(setup), str(setup.n_envs), text_of(change), f"{forker.cost(change):.2f}", f"{measured:.2f}"]
        )
    return Table(
        "The time for a step, over unchanged", ["Agent", "Streams", "Change", "varkit's count", "SB3"], rows
    )


def run(options: Namespace) -> Iterator[Table]:
    parts = {part.__name__: part for part in (curves, null, cost)}
    wanted = chosen(options.parts, list(parts))
    with TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)) / "forks"
        yield from (part(folder) for name, part in parts.items() if name in wanted)
