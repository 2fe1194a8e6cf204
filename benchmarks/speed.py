"""Each kind of work, timed side by side with what it is measured against."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib.resources import files
from pathlib import Path

import gymnasium
import numpy as np
import torch
from sb3_contrib import TRPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import varkit
from benchmarks import forks
from benchmarks.bare import Recorder
from benchmarks.peer import action_dimensions
from benchmarks.tools import HEADER, chosen, seconds, side_by_side
from varkit.config.settings import train_config
from varkit.core.seeding import named_rng
from varkit.core.threads import available_cores, serial_blas
from varkit.episodes.rollout import collect, collect_with_noise, revisit
from varkit.estimators import build_estimator
from varkit.policies import MLPPolicy
from varkit.probes.decompose import branching
from varkit.probes.decompose.models import fit_models
from varkit.probes.subject import Subject
from varkit.results.tables import Table
from varkit.simulators import EnvSpec, make_simulator
from varkit.simulators.make import kind_of
from varkit.simulators.mujoco.physics import quiet_loading
from varkit.updates import Iterate, first_iterate, iterates

TASKS = ("HalfCheetah-v5", "Hopper-v5")
THREADS = available_cores()
BATCH, ENVIRONMENTS, SEEDS = 50_000, 50, 3
Rows = Iterator[list[str]]


def _first_iterate(config: varkit.TrainConfig) -> Iterate:
    return first_iterate(config, make_simulator(config.env), build_estimator(config))


def _paper_policy(env: str) -> MLPPolicy:
    return _first_iterate(train_config({"preset": "paper", "env": env})).policy


def _against_bare(text: str, env: str, work: Callable[[varkit.Simulator], object]) -> list[str]:
    recorder, simulator = Recorder(env, THREADS), make_simulator(env, threads=THREADS)
    work(recorder)
    ours, bare = side_by_side(partial(work, simulator), recorder.replay)
    measured = f"{bare / ours:.0%} ({recorder.steps / ours:,.0f} steps/s)"
    return [f"{text}, {env}", "Bare mujoco.batch", measured]


def physics(env: str) -> Rows:
    policy, rng = _paper_policy(env), named_rng(0, "speed")
    subject = Subject.open(varkit.Agent(policy, "first policy", env), varkit.DecomposeConfig())
    episodes = int(BATCH / subject.sample(10, rng).trajectories.lengths.mean())
    yield _against_bare("Sampling", env, lambda simulator: collect(simulator, policy, episodes, named_rng(0)))

    batch = subject.sample(episodes // 5, rng)
    models = fit_models(subject, batch, varkit.DecomposeConfig(), rng)
    data, noise = collect_with_noise(subject.simulator, policy, episodes // 5, rng)
    rows = np.sort(rng.integers(len(data), size=64))
    depths = branching.draw_depths(64, branching.cut_steps(subject.gamma, subject.horizon), rng)
    origins = branching.Origins(data, noise, rows, revisit(subject.simulator, data, rows), depths)
    outputs = policy.outputs(data.observations[rows])[:, None]
    actions = policy.family.sample(outputs, policy.family.noise(rng, 64, 4))
    actions[:, 0] = data.actions[rows]

    def branch(simulator: varkit.Simulator) -> None:
        subject._simulator = simulator
        branching.branch(subject, models, origins, actions, np.zeros(64, int), 4, named_rng(0))

    yield _against_bare("Branching", env, branch)


def _heavier(env: str) -> gymnasium.Env:
    made = gymnasium.make(env)
    made.unwrapped.model.body_mass[1] *= 1.01
    return made


def variants(env: str) -> Rows:
    """Each is close to the stock task, so that the physics costs the same. Making the simulator counts."""
    policy, folder = _paper_policy(env), tempfile.TemporaryDirectory()
    episodes = int(BATCH / collect(make_simulator(env), policy, 10, named_rng(0)).lengths.mean())
    source = {"HalfCheetah-v5": "half_cheetah.xml", "Hopper-v5": "hopper.xml"}[env]
    text, path = (files("gymnasium.envs.mujoco") / "assets" / source).read_text(), Path(folder.name, source)
    path.write_text(text.replace('gear="120"', 'gear="121"').replace('gear="200.0"', 'gear="201"'))
    with quiet_loading():
        live = varkit.load_agent(PPO("MlpPolicy", _heavier(env), device="cpu")).spec
    specs = {
        "Stock": EnvSpec(env),
        "A changed argument": EnvSpec(env, {"ctrl_cost_weight": 0.05}),
        "Own XML": EnvSpec(env, {"xml_file": str(path)}),
        "The v4 id": EnvSpec(env.replace("v5", "v4")),
        "Made by a function": EnvSpec.of(partial(_heavier, env)),
        "From a live model": live,
    }
    steps, kinds = {}, {}

    def sample(name: str) -> None:
        simulator = make_simulator(specs[name], threads=THREADS)
        steps[name], kinds[name] = len(collect(simulator, policy, episodes, named_rng(0))), kind_of(simulator)

    with folder:
        times = side_by_side(*(partial(sample, name) for name in specs))
    (_, stock), *others = ((name, steps[name] / time) for name, time in zip(specs, times, strict=True))
    for name, rate in others:
        measured = f"{rate / stock:.0%} ({rate:,.0f} steps/s, {kinds[name]})"
        yield [f"{name}, {env}", "The stock v5 id", measured]


def _iteration(config: varkit.TrainConfig) -> Callable[[], dict[str, float]]:
    simulator, first = make_simulator(config.env, threads=THREADS), _first_iterate(config)
    return lambda: next(iterates(config, simulator, first, THREADS))[1]


def _trpo_rates(env: str, seed: int) -> np.ndarray:
    """Steps a second: with the usual share of the steps in the Fisher matrix, with all, and the peer's."""
    settings = {"preset": "paper", "env": env, "seed": seed, "folds": 1, "batch_steps": BATCH}
    ours = [
        _iteration(train_config(settings | {"baseline_minibatch": BATCH // 10, "fisher_steps": steps}))
        for steps in (varkit.TrainConfig().fisher_steps, None)
    ]
    paper, dimensions = varkit.TrainConfig(preset="paper"), action_dimensions(env)
    with quiet_loading():
        peer = TRPO(
            "MlpPolicy",
            make_vec_env(env, ENVIRONMENTS, seed=seed),
            n_steps=BATCH // ENVIRONMENTS,
            batch_size=BATCH // 10,
            n_critic_updates=1,
            cg_max_steps=10,
            target_kl=paper.max_kl / dimensions,
            cg_damping=paper.cg_damping / dimensions,
            gae_lambda=1.0,
            policy_kwargs={"net_arch": {"pi": [100, 50, 25], "vf": [32, 32]}},
            seed=seed,
        )
    with serial_blas():
        steps = [iteration()["sampled_steps"] for iteration in ours]
    rates, threads = [], torch.get_num_threads()
    for peer_threads in (1, THREADS):
        torch.set_num_threads(peer_threads)
        with serial_blas():
            own = steps / side_by_side(*ours, rounds=1)
        rates.append((*own, BATCH / seconds(lambda: peer.learn(BATCH))))
    torch.set_num_threads(threads)
    return np.max(rates, axis=0)


def trpo(env: str) -> Rows:
    """Both have the same KL limit and damping, and take 10 conjugate-gradient steps, and
    10 Adam steps of 5,000 samples on the baseline.

    On each seed, each side has the better of two iterations. The peer's are with one torch thread and all.
    """
    *own, theirs = np.transpose([_trpo_rates(env, seed) for seed in range(SEEDS)])
    texts = f"{varkit.TrainConfig().fisher_steps:,} steps in the Fisher matrix", "all of them"
    for text, ours in zip(texts, own, strict=True):
        low, middle, high = np.percentile(ours / theirs, [0, 50, 100])
        rates = f"{np.median(ours):,.0f} against {np.median(theirs):,.0f} steps/s"
        measured = f"{middle:.1f} times ({low:.1f} to {high:.1f}; {rates})"
        yield [f"TRPO iteration, {env}, {text}", "sb3-contrib TRPO", measured]


def general(env: str, episodes: int) -> Rows:
    def make() -> gymnasium.Env:
        return gymnasium.Wrapper(gymnasium.make(env))  # Which no fast path takes.

    policy, simulator, rng = _paper_policy(env), make_simulator(make), named_rng(0, "speed")
    with quiet_loading():
        vector = gymnasium.vector.SyncVectorEnv([make] * 16)
    steps = len(collect(simulator, policy, episodes, named_rng(0)))

    def theirs() -> None:
        (observations, _), left = vector.reset(seed=0), steps
        while left > 0:
            actions = policy.family.sample(policy.outputs(observations), policy.family.noise(rng, 16))
            observations, _, terminated, truncated, _ = vector.step(np.clip(actions, -1, 1))
            left -= 16 - np.count_nonzero(terminated | truncated)  # An ended copy's next turn is a reset.

    ours, other = side_by_side(lambda: collect(simulator, policy, episodes, named_rng(0)), theirs, rounds=15)
    yield [f"General path, {env}", "SyncVectorEnv", f"{other / ours:.2f} times"]


def folds() -> Rows:
    one, eight = side_by_side(
        *(
            _iteration(varkit.TrainConfig(env=TASKS[0], baseline="linear", batch_steps=8000, folds=k))
            for k in (1, 8)
        ),
        rounds=9,
    )
    yield ["Iteration with K=8 and the linear baseline", "K=1", f"{eight / one:.2f} times the time"]


def start_up() -> Rows:
    command = [sys.executable, "-X", "importtime", "-m", "varkit", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    elapsed = seconds(partial(subprocess.run, command, capture_output=True))
    measured = f"{'Imports' if 'torch' in imports else 'No'} torch; {elapsed:.1f} s"
    yield ["varkit --help", "", measured]


SHORT_NAMES = dict(zip(("cheetah", "hopper"), TASKS, strict=True))
ONE_BLAS_THREAD = {
    **{f"physics-{name}": partial(physics, env) for name, env in SHORT_NAMES.items()},
    **{f"variants-{name}": partial(variants, env) for name, env in SHORT_NAMES.items()},
    "general-cartpole": partial(general, "CartPole-v1", 1000),
    "general-cheetah": partial(general, "HalfCheetah-v5", 16),
    "folds": folds,
}
PARTS = ONE_BLAS_THREAD | {f"trpo-{name}": partial(trpo, env) for name, env in SHORT_NAMES.items()}
PARTS |= {"start-up": start_up}


def run(options: Namespace) -> Iterator[Table]:
    rows, asked = [], chosen(options.parts, [*PARTS, "forks"])
    for name in filter(asked.__contains__, PARTS):
        with serial_blas() if name in ONE_BLAS_THREAD else nullcontext():
            rows += PARTS[name]()
    if rows:
        yield Table(f"Speed on {THREADS} cores", HEADER, rows)
    if "forks" in asked:
        with tempfile.TemporaryDirectory() as scratch:
            yield forks.speed(Path(scratch))
