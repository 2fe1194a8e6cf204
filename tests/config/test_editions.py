"""Stored work outlives the code. `unfinished.tar.xz` was written by varkit 0.1.0, and is never made again."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import field, fields, make_dataclass
from pathlib import Path

import numpy as np
import pytest

import varkit
from tests.common import SMALL_RUN, unpack
from varkit import TrainConfig, UsageError
from varkit.agents.checkpoint import HISTORY, STORED, list_checkpoints, read_checkpoint
from varkit.config.editions import ADDED, FIRST, RELEASED, TODAY
from varkit.config.settings import PRESETS, as_json
from varkit.config.validation import named_fields
from varkit.runs.folder import digest, run_name
from varkit.studies import read_study
from varkit.updates import RECORDS

ROOT = Path(__file__).parents[2]
RESUME = """
import contextlib, json, pathlib, types
import varkit
from varkit.studies import cluster
from varkit.cli import main

def outcomes(function, items):
    return enumerate(map(function, items))

cluster.workers = lambda *_, **__: contextlib.nullcontext(types.SimpleNamespace(outcomes=outcomes))
varkit.plot = lambda *_: []
assert varkit.TrainConfig().max_kl == 0.02 and varkit.CompareConfig().added == 1
assert main(json.loads(pathlib.Path("expected.json").read_text())["command"].split()) == 0
assert main(["sweep", "study.toml"]) == 0

(run,) = pathlib.Path("runs").glob("LQG*")
config = varkit.TrainConfig(
    env="varkit/LQG-v0", horizon=5, iterations=2, batch_steps=40, policy_sizes=[3], baseline="time",
    baseline_rate=0.01, probe_every=1, probes=["compare"], probe_replicates=30, probe_folds=[2],
)
varkit.train(config, out=run)
assert main(["train", "--max-kl", "0.02", *json.loads(open("expected.json").read())["command"].split()[1:],
             "--out", str(run)]) == 2
"""
LATER = {
    "config/settings.py": {
        "max_kl: Positive | None = None": "max_kl: Positive | None = 0.02",
        "baseline_minibatch: Count = 256": "baseline_minibatch: Count = 7",
        "    checkpoint_every: Count": '    added: int = 1\n    """New."""\n    checkpoint_every: Count',
    },
    "config/probes.py": {
        "    fold_cosine: bool = True": '    added: int = 1\n    """New."""\n    fold_cosine: bool = False',
        "budget: Budget = 2_000_000": "budget: Budget = 3_000_000",
        '"gae"] = "return"': '"gae"] = "gae"',
    },
    "baselines/linear.py": {
        "ridge: float = 1e-3": "ridge: float = 10.0",
        "coefficients: np": "weights: np",
        "coefficients=": "weights=",
        "self.coefficients": "self.weights",
    },
    "agents/checkpoint.py": {'"coefficients": "coefficients"': '"coefficients": "weights"'},
}
"""A later varkit: new fields, other defaults and a renamed attribute."""


@pytest.fixture
def unfinished(tmp_path):
    """A study with one run finished and one half done, and a half-done run under its default name."""
    unpack(ROOT / "tests/stored/format-1/unfinished.tar.xz", tmp_path / "work")
    return tmp_path / "work"


def written(folder):
    paths = [*folder.rglob("probes/*.nc"), *folder.rglob("*.npz"), *folder.rglob("config.json")]
    return {path: path.stat().st_mtime_ns for path in paths}


def test_old_work_resumes_after_fields_are_added_and_defaults_change(unfinished, tmp_path):
    later = shutil.copytree(ROOT / "varkit", tmp_path / "later/varkit")
    for name, changes in LATER.items():
        text = (later / name).read_text()
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new)
        (later / name).write_text(text)
    before, expected = written(unfinished), json.loads((unfinished / "expected.json").read_text())
    assert varkit.load(unfinished / "runs/study")["status"].values.tolist() == ["complete", "partial"]

    environment = os.environ | {"PYTHONPATH": str(later.parent)}
    done = subprocess.run(
        [sys.executable, "-c", RESUME], cwd=unfinished, env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert b"max_kl is 0.05 there and 0.02 here" in done.stderr

    after = written(unfinished)
    assert before.items() <= after.items()
    # Two last checkpoints, the run's last comparison, and three probes of the study's second run.
    assert len(after) - len(before) == 6
    (run,), study = unfinished.glob("runs/LQG*"), varkit.load(unfinished / "runs/study")
    assert (study["status"] == "complete").all()
    assert study["kl"].values == pytest.approx(np.array(expected["study"]), rel=1e-3)
    variance = study["compare_variance"].sel(estimator="K=2", stat="estimate")
    assert variance.sel(baseline="mlp").values.tolist() == expected["variance"]
    assert study["compare_variance"].sel(estimator="time,baseline_updates=3").notnull().all()
    assert varkit.results.store.read(run / "run.nc")["kl"].values == pytest.approx(expected["run"], rel=1e-3)


def test_an_old_study_that_grows_keeps_its_runs_and_its_probes(unfinished):
    out = unfinished / "runs/study"
    grown = dict(read_study(unfinished / "study.toml").written)
    grown["grid"] = grown["grid"] | {"seed": [0, 1]}
    _, jobs = varkit.studies.prepare(grown, out)
    assert [job.is_done() for job in jobs.values()] == [True, False, False, False]
    assert {path.name for path in (out / "runs").iterdir()} < jobs.keys()


@pytest.mark.parametrize("kind", FIRST)
def test_every_key_and_default_is_declared(kind):
    """If this fails, follow the steps at the top of varkit/config/editions.py."""
    assert as_json(kind()).keys() == FIRST[kind].keys() | ADDED[kind].keys()
    for given in [{"preset": name} for name in PRESETS] if kind is TrainConfig else [{}]:
        assert RELEASED[-1].config(kind, given) == TODAY.config(kind, given)


def test_every_attribute_in_a_checkpoint_is_declared():
    in_header_or_derived = {"activations", "_origin"}
    never_in_a_stored_estimator = {"own", "bootstrap", "reward_clip"}
    for kind, names in STORED.items():
        assert {x.name for x in fields(kind)} - in_header_or_derived - never_in_a_stored_estimator == set(
            names.values()
        )
    assert set(HISTORY) == RECORDS.keys()


def test_a_renamed_field_keeps_its_stored_name():
    kind = make_dataclass("Later", [("kl_limit", float, field(default=0.05, metadata={"stored": "max_kl"}))])
    assert as_json(kind(**named_fields(kind, {"max_kl": 0.1}))) == {"max_kl": 0.1}


def test_no_name_can_be_missing_from_a_checkpoint(unfinished, tmp_path):
    for run in [*unfinished.glob("runs/study/runs/*"), *unfinished.glob("runs/LQG*")]:
        arrays = dict(np.load(list_checkpoints(run)[-1]))
        for name in (x for x in arrays if not x.startswith(("estimator.fitted.1", "previous_policy.net"))):
            np.savez(tmp_path / "cut.npz", **{key: x for key, x in arrays.items() if key != name})
            with pytest.raises(
                UsageError, match=f"lacks '{name.replace('observation_sums', 'observations.mean')}'"
            ):
                read_checkpoint(tmp_path / "cut.npz")


def test_a_stored_config_with_a_key_too_few_or_too_many_is_refused(run_copy):
    record = json.loads((run_copy / "config.json").read_text())
    fewer = {key: x for key, x in record["config"].items() if key != "gae_lambda"}
    for config, message in (fewer, "lacks gae_lambda"), (record["config"] | {"new": 1}, "sets new.*upgrade"):
        (run_copy / "config.json").write_text(json.dumps(record | {"config": config}))
        with pytest.raises(UsageError, match=message):
            varkit.train(**SMALL_RUN, out=run_copy)


def test_the_analyses_stored_runs_are_still_those_of_their_studies():
    for path in (ROOT / "analyses/results").glob("*_runs.nc"):
        runs = read_study(ROOT / "analyses" / path.name.replace("_runs.nc", ".toml")).runs
        stored = set(varkit.load(path)["run"].values.ravel())
        assert {name[-8:] for name in stored} == set(map(digest, runs.values()))


def test_paths_are_short_enough_for_windows():
    """Windows allows 260 characters, and the user's own folder needs its share."""
    for top in "varkit", "tests", "analyses", "benchmarks", "docs", "figures":
        paths = (x.relative_to(ROOT) for x in (ROOT / top).rglob("*") if "__pycache__" not in x.parts)
        assert max(len(str(path)) for path in paths) <= 100
    name = run_name(TrainConfig(**SMALL_RUN, max_kl=0.0123456789, cg_steps=3, initial_std=0.5, seed=99))
    assert name.startswith("LQG-v0_trpo_K4_iterations=6_batch_steps=200_seed99_")
    assert len(run_name(TrainConfig(env="x" * 300, seed=99))) < 80


def test_the_second_release_keeps_the_defaults_that_depend_on_other_keys():
    def filled(**given):
        config = RELEASED[1].config(TrainConfig, given)
        return config.max_kl, config.final_kl, config.baseline_updates, config.streams

    assert filled() == filled(max_kl=None) == (0.15, 0.02, 200, 0)
    assert filled(max_kl=0.01, batch_steps=1000) == (0.01, None, 50, 0)
    assert filled(final_kl=0.1, baseline_updates=7) == (0.15, 0.1, 7, 0)
