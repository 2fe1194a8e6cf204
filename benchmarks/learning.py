"""What the trainer reaches with its defaults, and how fast, beside sb3-contrib and Tianshou's published runs.

sb3-contrib gets varkit's settings, as far as it has them, with `VecNormalize`.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from math import log
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import numpy as np

import varkit
from benchmarks.keeping import Job, digest, finish
from benchmarks.peer import Setup, action_dimensions, lean
from benchmarks.tools import chosen, seconds
from varkit.config.settings import as_json, kl_limit
from varkit.core.threads import available_cores, serial_blas
from varkit.estimators import build_estimator
from varkit.results.formatting import number, show
from varkit.results.tables import Table
from varkit.simulators import make_simulator
from varkit.stats.seeds import bootstrap
from varkit.updates.runs import first_iterate, first_std, iterates

TIANSHOU = {"Hopper-v5": 2609, "HalfCheetah-v5": 5784, "Walker2d-v5": 3827, "Ant-v5": 3258}
"""The better of its TRPO and PPO within a million steps on the v3 tasks: the best point of 10 seeds' mean."""
STEPS, SPANS = 1_000_000, 20
SEEDS = range(20, 30)
"""No default was chosen on these."""
PEER_SEEDS, FOLLOWING_SEEDS = SEEDS[:3], SEEDS[:5]
FOLLOWING = {"estimator": "benchmarks.following:Following", "streams": 16, "capg": True}
TIMED_ITERATIONS = 30


def _curve(ends: np.ndarray, counts: np.ndarray, returns: np.ndarray) -> list[float]:
    """The mean return in each of `SPANS` equal spans of the steps. A return is of `counts` episodes."""
    spans, kept = (ends - 1) * SPANS // STEPS, ends <= STEPS
    sums, totals = (np.bincount(spans[kept], x[kept], SPANS) for x in (returns * counts, counts))
    return (sums / totals).tolist()


def _ours(env: str, seed: int, **options: Any) -> dict[str, Any]:
    run = varkit.train(env=env, seed=seed, threads=1, **options)
    return {"curve": _curve(*(run[x].values for x in ("steps", "episodes", "episode_return")))}


def _peer(env: str) -> Setup:
    config, dimensions = varkit.TrainConfig(), action_dimensions(env)
    critic_steps = config.baseline_updates * config.baseline_minibatch
    settings = {
        "n_steps": config.batch_steps // config.streams,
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
    return Setup("trpo", env, config.streams, settings, normalize=True)


def _train_peer(env: str, seed: int, iterations: int) -> list[tuple[int, int, float]]:
    """Its KL limit falls as varkit's does. Gives each episode's last step, 1, and its return."""
    episodes, config, dimensions = [], varkit.TrainConfig(), action_dimensions(env)

    def record(local: dict[str, Any], _: dict[str, Any]) -> bool:
        ended = [x["episode"] for x in local["infos"] if "episode" in x]
        episodes.extend((model.num_timesteps, 1, x["r"]) for x in ended)
        done = (model.num_timesteps - 1) // config.batch_steps
        model.target_kl = kl_limit(config.max_kl, config.final_kl, config.iterations, done) / dimensions
        return True

    with lean():
        model = _peer(env).new(seed)
        model.learn(iterations * config.batch_steps, record)
    return episodes


def _theirs(env: str, seed: int) -> dict[str, Any]:
    ends, counts, returns = np.transpose(_train_peer(env, seed, varkit.TrainConfig().iterations))
    return {"curve": _curve(ends.astype(int), counts, returns)}


def _curves(keep: Path, name: str, work: Callable[..., Any], tasks: list[str], seeds: range) -> np.ndarray:
    """(tasks, seeds, spans). Each run has one core."""
    folder = keep / "learning" / digest(as_json(varkit.TrainConfig()))
    jobs = [Job(folder / f"{name}-{x}-{seed}.json", partial(work, x, seed)) for seed in seeds for x in tasks]
    if available_cores() > 1:
        with varkit.workers() as mapper:
            list(mapper(Job.result, jobs))
    return np.reshape([x["curve"] for x in finish(jobs)], (len(seeds), len(tasks), SPANS)).swapaxes(0, 1)


def _mean(values: np.ndarray) -> str:
    return show(bootstrap(values, partial(np.mean, axis=-1)))


def _returns(keep: Path, tasks: list[str]) -> Table:
    rows = []
    for env, curves in zip(tasks, _curves(keep, "varkit", _ours, tasks, SEEDS), strict=True):
        half, whole = (curves[:, end - 2 : end].mean(axis=1) for end in (SPANS // 2, SPANS))
        spread = f"{number(whole.min())} to {number(whole.max())}"
        best = number(curves.mean(axis=0).max())
        rows.append([env, _mean(half), _mean(whole), spread, best, number(TIANSHOU[env])])
    header = ["Task", "400,000 to 500,000 steps", "900,000 to a million", "Its range", "Best point"]
    return Table(f"Return with the defaults, on {len(SEEDS)} seeds", [*header, "Tianshou's"], rows)


def _against(keep: Path, tasks: list[str], name: str, work: Callable[..., Any], seeds: range) -> Table:
    """Another trainer's returns beside the default's on the same seeds."""
    rows = []
    both = _curves(keep, "varkit", _ours, tasks, seeds), _curves(keep, name, work, tasks, seeds)
    for env, ours, other in zip(tasks, *both, strict=True):
        last, overall = (other - ours)[:, -2:].mean(axis=1), (other - ours).mean(axis=1)
        finals = [number(x[:, -2:].mean()) for x in (ours, other)]
        rows.append([env, *finals, _mean(last), _mean(overall)])
    header = ["Task", "Default, last tenth", name, "Difference", "Difference over the whole run"]
    return Table(f"Return of {name}, on {len(seeds)} seeds", header, rows)


def _first_iterations(env: str, seed: int) -> list[dict[str, float]]:
    """The records of the start of a default run."""
    config, threads = varkit.TrainConfig(env=env, seed=seed), available_cores()
    with serial_blas(), closing(make_simulator(env, threads=threads)) as simulator:
        later = iterates(
            config, simulator, first_iterate(config, simulator, build_estimator(config)), threads
        )
        return [record for _, record in islice(later, TIMED_ITERATIONS)]


def _times(keep: Path, tasks: list[str]) -> Table:
    """The two take turns on each seed. varkit has all cores, and sb3-contrib one, on which it is faster."""
    rows, steps = [], TIMED_ITERATIONS * varkit.TrainConfig().batch_steps
    for env in tasks:
        rates, shares = [], []
        for seed in PEER_SEEDS:
            started, records = perf_counter(), _first_iterations(env, seed)
            ours = records[-1]["steps"] / (perf_counter() - started)
            rates.append((ours, steps / seconds(partial(_train_peer, env, seed, TIMED_ITERATIONS))))
            shares += [[x[f"{part}_seconds"] for part in ("sample", "fit", "update")] for x in records]
        ratios, parts = np.divide(*np.transpose(rates)), 1000 * np.median(shares, axis=0)
        speeds = [f"{x:,.0f}" for x in np.median(rates, axis=0).round(-2)]
        ratio = f"{np.median(ratios):.1f} ({ratios.min():.1f} to {ratios.max():.1f})"
        rows.append([env, *speeds, ratio, ", ".join(f"{x:.0f}" for x in parts)])
    header = ["Task", "Steps a second", "sb3-contrib's", "Ratio", "ms to sample, fit and update"]
    return Table(f"The first {TIMED_ITERATIONS} iterations, on {len(PEER_SEEDS)} seeds", header, rows)


PARTS = {
    "times": _times,
    "returns": _returns,
    "peer": partial(_against, name="sb3-contrib", work=_theirs, seeds=PEER_SEEDS),
    "following": partial(_against, name="following", work=partial(_ours, **FOLLOWING), seeds=FOLLOWING_SEEDS),
}


def run(options: Namespace) -> Iterator[Table]:
    parts, asked = chosen(options.parts, list(PARTS)), chosen(options.cases, list(TIANSHOU))
    with TemporaryDirectory() as scratch:
        for name in filter(parts.__contains__, PARTS):
            yield PARTS[name](options.keep or Path(scratch), [x for x in TIANSHOU if x in asked])
