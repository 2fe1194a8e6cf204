"""Each feature as a user calls it, at any size, on tasks that varkit was not tuned on.

A process that is timed imports this module, so it imports nothing large until a feature needs it.
"""

import json
import re
import resource
import shutil
import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any, NamedTuple

import varkit

FACTOR = 10
LEAST_SECONDS = 0.5
"""Each size is repeated for so long, since one short call mostly times the first touch of its memory."""
TINY_RUN = {"env": "Pendulum-v1", "horizon": 10, "batch_steps": 200, "baseline": "linear"}
TINY_FLAGS = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in TINY_RUN.items())
TRAIN = "train --baseline linear --iterations 3"


class Call(NamedTuple):
    n: int
    """The size."""
    given: Path
    """The feature's input at that size."""
    out: Path
    """A new folder."""


def _command(line: str, call: Call) -> None:
    from varkit.cli import main

    if status := main([word.format(**call._asdict()) for word in line.split()]):
        raise RuntimeError(f"varkit {line} exited with {status}")


def command(line: str) -> Callable[[Call], None]:
    return partial(_command, line)


def _ppo(env: str, width: int = 64) -> Any:
    from stable_baselines3 import PPO

    network = {"net_arch": [width, width]}
    return PPO("MlpPolicy", env, n_steps=128, batch_size=128, n_epochs=1, policy_kwargs=network, seed=0)


@cache
def _agent(folder: Path, width: int) -> Path:
    _ppo("Pendulum-v1", width).save(path := folder / f"ppo-{width}.zip")
    return path


def agent(folder: Path, _: int) -> Path:
    return _agent(folder, 64)


def large_agent(folder: Path, parameters: int) -> Path:
    return _agent(folder, round((parameters / 2) ** 0.5))


@cache
def run_of(folder: Path, checkpoints: int) -> Path:
    varkit.train(
        **TINY_RUN, iterations=checkpoints - 1, checkpoint_every=1, out=folder / f"run-{checkpoints}"
    )
    return folder / f"run-{checkpoints}"


def short_run(folder: Path, _: int) -> Path:
    return run_of(folder, 2)


@cache
def default_run(folder: Path, _: int) -> Path:
    varkit.train(env="Pendulum-v1", horizon=20, batch_steps=400, iterations=2, out=folder / "default")
    return folder / "default"


def language_model(folder: Path, _: int) -> Path:
    """A tiny Llama, with 1,000 prompts."""
    from tests.lm.trainers import save_model

    rows = ({"prompt": " ".join(words), "target": 1} for words in islice(product("abc", repeat=7), 1000))
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    save_model(folder / "model")
    return folder


def study_file(folder: Path, runs: int) -> Path:
    keys = "".join(f"{key} = {value!r}\n" for key, value in (TINY_RUN | {"iterations": 5}).items())
    (path := folder / f"study-{runs}.toml").write_text(f"{keys}[grid]\nseed = {list(range(runs))}\n")
    return path


@cache
def _probed_run(folder: Path, iterations: int) -> tuple[Path, Path]:
    varkit.train(**TINY_RUN, iterations=iterations, checkpoint_every=iterations, out=folder / "one")
    varkit.compare(folder / "one", replicates=30, episodes=4, out=folder / "one.nc")
    return folder / "one/run.nc", folder / "one.nc"


@cache
def copied_study(folder: Path, runs: int, iterations: int = 50, probed: bool = True) -> Path:
    """A study over K and seeds, whose records are all copies of one real run's."""
    from varkit.studies import read_study
    from varkit.studies.folder import run_folder, write_manifest

    record, measured = _probed_run(folder, iterations)
    keys = {"iterations": iterations, "grid": {"folds": [1, 2], "seed": range(runs // 2)}}
    study = read_study(TINY_RUN | keys | ({"compare": {"replicates": 30, "episodes": 4}} if probed else {}))
    write_manifest(out := folder / f"study-{runs}", study)
    for name, config in study.runs.items():
        files = {"run.nc": record} | {x: measured for p in study.probes for x in p.files(config).values()}
        for file, source in files.items():
            (path := run_folder(out, name) / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, path)
    return out


def long_episodes(call: Call) -> None:
    batch = {"horizon": call.n, "batch_steps": 20 * call.n}
    varkit.train(env="MountainCarContinuous-v0", iterations=3, baseline="linear", **batch, out=call.out)


def long_terms(call: Call) -> None:
    varkit.decompose(call.given, horizon=call.n, budget=1000 * call.n, out=call.out / "terms.nc")


def candidates(call: Call) -> None:
    changes = [{"learning_rate": 1e-4 * (i + 1)} for i in range(call.n)]
    varkit.trial(
        call.given,
        "Pendulum-v1",
        horizon=50,
        candidates=changes,
        steps=512,
        seeds=6,
        out=call.out / "trial.nc",
    )


def estimators(call: Call) -> None:
    names = [f"gae_lambda={i / (2 * call.n)}" for i in range(call.n)]
    varkit.assess(call.given, estimators=names, steps=800, seeds=6, budget=60_000 * (call.n + 1))


def completions(call: Call) -> None:
    from transformers import AutoModelForCausalLM

    from tests.lm.trainers import count, rows, tokenizer
    from varkit.lm import compare

    model = AutoModelForCausalLM.from_pretrained(call.given / "model")
    compare(model, rows(), count, tokenizer=tokenizer(), completions=call.n, max_new_tokens=5)


def meter(call: Call) -> None:
    """It keeps every call, and logs after each tenth."""
    import torch
    from torch import nn

    network = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
    noise = varkit.NoiseMeter(network, window=None)
    for step, batch in enumerate(torch.randn(call.n, 16, 8)):
        noise.add(network(batch).square().flatten())
        if step % 10 == 0:
            noise.scalars()


def callback(call: Call) -> None:
    from varkit.callback import ProbeCallback

    measuring = ProbeCallback(128, call.out / "noise.nc", probe="meter")
    _ppo("CartPole-v1").learn(128 * call.n, measuring)


class Feature(NamedTuple):
    name: str
    axis: str
    size: int
    work: Callable[[Call], Any]
    given: Callable[[Path, int], Path] = lambda folder, _: folder
    """Makes the input for a size, in a folder that all features share. It is not timed."""


FEATURES = {
    "train-default": Feature(
        "varkit train",
        "iterations, by default",
        5,
        command("train --env InvertedDoublePendulum-v5 --iterations {n} --out {out}"),
    ),
    "train-streams": Feature(
        "varkit.train",
        "steps in a batch of streams",
        4000,
        lambda call: varkit.train(env="Reacher-v5", iterations=3, batch_steps=call.n, out=call.out),
    ),
    "train-batch": Feature(
        "varkit train",
        "steps in a batch",
        8000,
        command(TRAIN + " --env Acrobot-v1 --batch-steps {n} --out {out}"),
    ),
    "train-episodes": Feature("varkit.train", "steps in an episode", 400, long_episodes),
    "train-checkpoints": Feature(
        "varkit train",
        "iterations, each saved",
        10,
        command(f"train {TINY_FLAGS} --checkpoint-every 1" + " --iterations {n} --out {out}"),
    ),
    "train-probes": Feature(
        "varkit train",
        "iterations, each probed",
        2,
        command(f"train {TINY_FLAGS} --probe-every 1 --probe-budget 5000" + " --iterations {n} --out {out}"),
    ),
    "decompose-budget": Feature(
        "varkit decompose",
        "steps of budget",
        100_000,
        command("decompose {given} --env Pendulum-v1 --budget {n} --out {out}/terms.nc"),
        agent,
    ),
    "decompose-episodes": Feature("varkit.decompose", "steps in an episode", 50, long_terms, short_run),
    "decompose-checkpoints": Feature(
        "varkit decompose",
        "checkpoints",
        2,
        command("decompose {given}/checkpoints --budget 5000 --out {out}/terms.nc"),
        run_of,
    ),
    "compare-replicates": Feature(
        "varkit compare",
        "replicates",
        30,
        command("compare {given} --episodes 4 --replicates {n} --out {out}/table.nc"),
        short_run,
    ),
    "compare-episodes": Feature(
        "varkit.compare",
        "episodes in a batch",
        8,
        lambda call: varkit.compare(call.given, horizon=50, episodes=call.n, replicates=30),
        short_run,
    ),
    "trial-steps": Feature(
        "varkit trial",
        "steps of a fork",
        1024,
        command("trial {given} --env Pendulum-v1 --try gamma=0.9 --steps {n} --seeds 6 --out {out}/trial.nc"),
        agent,
    ),
    "trial-candidates": Feature("varkit.trial", "candidates", 4, candidates, agent),
    "report": Feature(
        "varkit report",
        "steps of budget",
        100_000,
        command("report {given} --env Pendulum-v1 --horizon 20 --budget {n} --out {out}/page.html"),
        agent,
    ),
    "report-episodes": Feature(
        "varkit.report",
        "steps in an episode",
        10,
        lambda call: varkit.report(
            call.given, "Pendulum-v1", horizon=call.n, budget=10_000 * call.n, out=call.out / "page.html"
        ),
        agent,
    ),
    "assess-budget": Feature(
        "varkit assess",
        "steps of budget",
        100_000,
        command("assess {given} --estimators gae_lambda=0.5 --budget {n} --out {out}/table.nc"),
        default_run,
    ),
    "assess-estimators": Feature("varkit.assess", "estimator", 1, estimators, default_run),
    "lm-prompts": Feature(
        "varkit lm",
        "prompts",
        64,
        command(
            "lm {given}/model --prompts {given}/prompts.jsonl --reward tests.lm.trainers:count "
            "--max-new-tokens 5 --prompt-count {n} --out {out}/lm.html"
        ),
        language_model,
    ),
    "lm-completions": Feature("varkit.lm.compare", "completions", 16, completions, language_model),
    "meter": Feature("varkit.NoiseMeter", "calls", 200, meter),
    "callback": Feature("ProbeCallback", "measurements", 5, callback),
    "check-estimator": Feature(
        "varkit.check_estimator",
        "replicates",
        200,
        lambda call: varkit.check_estimator("linear", replicates=call.n),
    ),
    "check-simulator": Feature(
        "varkit.check_simulator",
        "steps in an episode",
        1000,
        lambda call: varkit.check_simulator("InvertedPendulum-v5", horizon=call.n),
    ),
    "load-agent": Feature(
        "varkit.load_agent",
        "parameters",
        500_000,
        lambda call: varkit.load_agent(call.given, env="Pendulum-v1"),
        large_agent,
    ),
    "sweep": Feature("varkit sweep", "runs", 2, command("sweep {given} --out {out}"), study_file),
    "load": Feature("varkit.load", "runs", 6, lambda call: varkit.load(call.given), copied_study),
    "summary": Feature(
        "varkit summary", "runs", 6, command("summary {given} --out {out}/table.tex"), copied_study
    ),
    "export": Feature(
        "varkit.export",
        "runs",
        6,
        lambda call: varkit.export(varkit.load(call.given), call.out / "all.csv"),
        copied_study,
    ),
    "plot": Feature("varkit plot", "runs", 6, command("plot {given} --out {out}"), copied_study),
}


class Cost(NamedTuple):
    seconds: float
    cpu: float
    """Seconds, with those of the workers."""
    megabytes: float
    """This process's peak so far."""


def _cost(feature: Feature, n: int, given: str) -> Cost:
    def cpu() -> float:
        return process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with TemporaryDirectory() as out:
        started, used = perf_counter(), cpu()
        feature.work(Call(n, Path(given), Path(out)))
        seconds, used = perf_counter() - started, cpu() - used
    # The peak in getrusage includes the parent's.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return Cost(seconds, used, int(kilobytes) / 1024)


def _repeated(feature: Feature, n: int, given: str) -> list[Cost]:
    costs: list[Cost] = []
    while sum(x.seconds for x in costs) < LEAST_SECONDS:
        costs.append(_cost(feature, n, given))
    return costs


def main(name: str, record: str, small: str, large: str) -> None:
    """Write the costs of the small size from cold, of its repeats, and of the large size."""
    feature = FEATURES[name]
    cold, warm = _cost(feature, feature.size, small), _repeated(feature, feature.size, small)
    Path(record).write_text(json.dumps([[cold], warm, _repeated(feature, FACTOR * feature.size, large)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
