"""What the trainer reaches with its defaults, beside Tianshou's published TRPO and sb3-contrib's run here.

Every run has one core. sb3-contrib gets varkit's settings, as far as it has them, with `VecNormalize`.
"""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from math import log
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

import varkit
from benchmarks.keeping import Job, digest
from benchmarks.peer import Setup, action_dimensions, lean
from benchmarks.tools import chosen, seconds
from benchmarks.trained import FIRST_SEED, trained_run
from varkit.config.settings import as_json, kl_limit
from varkit.estimators import build_estimator
from varkit.results.formatting import number, show
from varkit.results.tables import Table
from varkit.stats.seeds import bootstrap
from varkit.updates.runs import first_std

TIANSHOU = {"Hopper-v5": 2046, "HalfCheetah-v5": 4471, "Walker2d-v5": 3827, "Ant-v5": 2867}
"""Its TRPO after at most a million steps on the v3 tasks: the best point of the mean curve of 10 seeds."""
STEPS, SPANS = 1_000_000, 20
SEEDS, PEER_SEEDS = 5, 1
PEER_STREAMS = 16
TIMED_STEPS = 24_000


def _curve(ends: np.ndarray, lengths: np.ndarray, returns: np.ndarray) -> list[float]:
    """The mean return in each of `SPANS` equal spans of the steps, over episodes or batches' means."""
    spans, kept = (ends - 1) * SPANS // STEPS, ends <= STEPS
    sums, counts = (np.bincount(spans[kept], x[kept], SPANS) for x in (returns * lengths, lengths))
    return (sums / counts).tolist()


def _ours(keep: Path, env: str, seed: int) -> dict[str, Any]:
    run, _ = trained_run(env, seed, keep, threads=1)
    return {"curve": _curve(*(run[x].values for x in ("steps", "episodes", "episode_return")))}


def _peer(env: str, streams: int) -> Setup:
    config = varkit.TrainConfig()
    dimensions = action_dimensions(env)
    critic_steps = config.baseline_updates * config.baseline_minibatch
    settings = {
        "n_steps": config.batch_steps // streams,
        "batch_size": config.baseline_minibatch,
        "n_critic_updates": round(critic_steps / config.batch_steps),
        "learning_rate": config.baseline_rate,
        "gamma": config.gamma,
        "gae_lambda": build_estimator(config).gae_lambda,
        "target_kl": config.max_kl / dimensions,
        "cg_max_steps": config.cg_steps,
        "cg_damping": config.cg_damping / dimensions,
        "policy_kwargs": {
            "net_arch": {"pi": list(config.policy_sizes), "vf": list(config.baseline_sizes)},
            "log_std_init": log(first_std(config, dimensions)),
        },
    }
    return Setup("trpo", env, streams, settings, normalize=True)


def _theirs(env: str, seed: int) -> dict[str, Any]:
    episodes, config, dimensions = [], varkit.TrainConfig(), action_dimensions(env)

    def record(local: dict[str, Any], _: dict[str, Any]) -> bool:
        ended = [x["episode"] for x in local["infos"] if "episode" in x]
        episodes.extend((model.num_timesteps, 1, x["r"]) for x in ended)
        done = min(model.num_timesteps // config.batch_steps, config.iterations - 1)
        model.target_kl = kl_limit(config.max_kl, config.final_kl, config.iterations, done) / dimensions
        return True

    with lean():
        model = _peer(env, PEER_STREAMS).new(seed)
        model.learn(STEPS, record)
    ends, counts, returns = np.transpose(episodes)
    return {"curve": _curve(ends.astype(int), counts, returns)}


def _returns(keep: Path, tasks: list[str]) -> Table:
    names = {"varkit": digest(as_json(varkit.TrainConfig()))}
    names["peer"] = digest([_peer(env, PEER_STREAMS).settings for env in TIANSHOU])
    jobs = {
        (side, env, seed): Job(
            keep / f"learning/{names[side]}/{side}-{env}-{FIRST_SEED[env] + seed}.json",
            partial(work, env, FIRST_SEED[env] + seed),
        )
        for side, work, seeds in (("varkit", partial(_ours, keep), SEEDS), ("peer", _theirs, PEER_SEEDS))
        for seed in range(seeds)
        for env in tasks
    }
    with varkit.workers() as mapper:
        results = dict(zip(jobs, mapper(Job.result, list(jobs.values())), strict=True))
    rows = []
    for env in tasks:
        ours, theirs = (
            np.array([x["curve"] for key, x in results.items() if key[:2] == (side, env)])
            for side in ("varkit", "peer")
        )
        half, whole = (
            bootstrap(ours[:, end - 2 : end].mean(axis=1), partial(np.mean, axis=-1))
            for end in (SPANS // 2, SPANS)
        )
        best = [number(np.nanmax(x.mean(axis=0))) for x in (ours, theirs)]
        rows.append([env, show(half), show(whole), *best, number(TIANSHOU[env])])
    header = [
        "Task",
        "400,000 to 500,000 steps",
        "900,000 to a million",
        "Best point",
        "sb3-contrib's",
        "Tianshou's",
    ]
    return Table(f"Return with the defaults: {SEEDS} seeds, and {PEER_SEEDS} of sb3-contrib", header, rows)


def _times(keep: Path, tasks: list[str]) -> Table:
    """varkit's whole run, on all cores. sb3-contrib's pace hardly changes, so it runs a part."""
    rows = []
    for env in tasks:
        started, run = perf_counter(), varkit.train(env=env)
        ours, steps, paces = perf_counter() - started, int(run["steps"][-1]), []
        side_by_side = round(float(run["episodes"].median()))
        for streams in side_by_side, PEER_STREAMS:
            with lean():
                model = _peer(env, streams).new()
                paces.append(seconds(partial(model.learn, TIMED_STEPS)) / model.num_timesteps)
        ratios = [f"{pace * steps / ours:.1f} times" for pace in paces]
        rows.append(
            [env, f"{ours * STEPS / steps:.0f} s", f"{ratios[0]} ({side_by_side} streams)", ratios[1]]
        )
    header = ["Task", "A million steps", "sb3-contrib, as many side by side", f"With {PEER_STREAMS} streams"]
    return Table("Time with the defaults", header, rows)


def run(options: Namespace) -> Iterator[Table]:
    parts, asked = chosen(options.parts, ["returns", "times"]), chosen(options.cases, list(TIANSHOU))
    with TemporaryDirectory() as scratch:
        for name, table in ("returns", _returns), ("times", _times):
            if name in parts:
                yield table(options.keep or Path(scratch), [x for x in TIANSHOU if x in asked])
