"""The probes of a study and of its runs: their seeds, their files, and their share of a dry run."""

import os
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import varkit
from tests.common import assert_same_numbers
from varkit.api.results import tables_of
from varkit.cli import commands, main
from varkit.core.errors import BudgetTooSmall
from varkit.plots import figures
from varkit.results import store
from varkit.studies import cluster, expected_seconds, prepare, timing

RUN = {"env": "varkit/LQG-v0", "horizon": 5, "iterations": 1, "batch_steps": 20, "policy_sizes": [3]}
STUDY = RUN | {"probe_every": 1, "probe_budget": 4000, "grid": {"folds": [2]}}
STUDY |= {"compare": {"at": [0, 1], "replicates": 30, "episodes": 2, "folds": [2], "gae_lambdas": []}}
TOML = 'env = "varkit/LQG-v0"\niterations = 1\nbatch_steps = 100\n'


@pytest.fixture(scope="module", autouse=True)
def in_this_process():
    pool = SimpleNamespace(outcomes=lambda function, items: enumerate(map(function, items)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster, "workers", lambda *_, **__: nullcontext(pool))
        yield


@pytest.fixture(scope="module")
def probed(tmp_path_factory, in_this_process):
    varkit.sweep(STUDY, folder := tmp_path_factory.mktemp("probed"))
    return folder


def test_no_two_checkpoints_share_a_probes_seed(probed):
    assert len({store.settings_of(varkit.load(path))["seed"] for path in probed.rglob("probes/*.nc")}) == 4


@pytest.mark.parametrize(("name", "status"), [("decompose-000000", "complete"), ("compare-*1", "partial")])
def test_a_cut_off_probe_is_made_again(probed, tmp_path, name, status):
    out = shutil.copytree(probed, tmp_path / "out")
    (path,) = out.glob(f"runs/*/probes/{name}.nc")
    others = {x: x.stat().st_mtime_ns for x in path.parent.glob("*.nc") if x != path}
    os.truncate(path, 1000)
    assert varkit.load(out)["status"].item() == status
    assert_same_numbers(varkit.sweep(STUDY, out), varkit.load(probed))
    assert_same_numbers(varkit.load(path), varkit.load(probed / path.relative_to(out)))
    assert {x: x.stat().st_mtime_ns for x in others} == others


def test_a_dry_run_counts_each_probe_that_is_left(probed, tmp_path, monkeypatch):
    """On a clock that only the probes move."""
    clock = [0.0]

    def measure(kind, config, *_):
        if kind == "decompose" and config.budget < 70_000:
            raise BudgetTooSmall(config.budget, 70_000)
        clock[0] += config.budget / 1e5 if kind == "decompose" else config.replicates / 10

    monkeypatch.setattr(timing, "probe_checkpoint", measure)
    monkeypatch.setattr(timing, "process_time", lambda: clock[0])
    study = STUDY | {"iterations": 50, "probe_every": 20, "probe_budget": 1e6, "compare": {"at": [25, 50]}}
    (seconds,) = expected_seconds(prepare(study, tmp_path)[1]).values()
    assert seconds == pytest.approx(4 * 10 + 2 * 20)
    assert clock[0] < 10

    out = shutil.copytree(probed, tmp_path / "out")
    assert list(expected_seconds(prepare(STUDY, out)[1]).values()) == [0]
    next(out.rglob("compare-*1.nc")).unlink()
    assert list(expected_seconds(prepare(STUDY, out)[1]).values()) == [pytest.approx(3)]


@pytest.mark.parametrize(
    ("text", "flags", "code", "message"),
    [
        ("[grid]\nseed = [0]", "--workers 0", 2, "workers must be"),
        ("[grid]\nseed = [0]", "--out run", 2, "holds a single run"),
        ("[grid]\nseed = [0]", "--out {probed}", 2, "holds another study"),
        ("[grid]\nseed = [0]\n[compare]\nestimators = ['qprop']", "", 2, "did you mean 'q-prop'"),
        ("streams = 4\n[grid]\nfolds = [50]", "", 1, "K = 50 folds need"),
        ("[grid]\nseed = [0]\n[decompose]\nbudget = 300", "", 1, "too small for an interval"),
        ("[grid]\nseed = [0]\n[compare]\nepisodes = 2", "", 1, "K=4 needs at least 4 episodes"),
    ],
)
def test_a_dry_run_refuses_what_the_sweep_would(
    probed, run_copy, monkeypatch, capsys, text, flags, code, message
):
    monkeypatch.chdir(run_copy.parent)
    (run_copy.parent / "study.toml").write_text(TOML + text)
    assert main(["sweep", "study.toml", "--dry-run", *flags.format(probed=probed).split()]) == code
    assert message in "".join(capsys.readouterr())
    assert not (run_copy.parent / "runs").exists()


def test_summaries_are_saved_before_they_are_printed(run_copy, monkeypatch):
    def fail(_):
        raise varkit.RunError("cannot print")

    monkeypatch.setattr(commands, "show_tables", fail)
    monkeypatch.chdir(folder := run_copy.parent)
    (folder / "study.toml").write_text(TOML + "[grid]\nseed = [0]")
    assert main(["sweep", "study.toml"]) == main(["summary", "run", "--out", "run.md"]) == 1
    assert (folder / "runs/study/summary.tex").exists()
    assert (folder / "run.md").exists()


def test_the_probes_get_the_runs_own_critic_and_the_ratios_are_against_it(tmp_path):
    sections = {"decompose": {"budget": 4000}, "compare": STUDY["compare"] | {"at": [1]}}
    study = varkit.sweep(RUN | {"grid": {"seed": [0]}} | sections, tmp_path)
    (run,) = tmp_path.glob("runs/*")
    for kind, variable, row in (
        ("decompose", "variance", "critic"),
        ("compare", "compare_variance", "standard"),
    ):
        (path,) = run.glob(f"probes/{kind}-*.nc")
        options = {key: x for key, x in sections[kind].items() if key != "at"}
        options |= {"seed": store.settings_of(varkit.load(path))["seed"]}
        options |= {"estimators": ["standard"]} if kind == "compare" else {}
        alone = getattr(varkit, kind)(run / "checkpoints/000001.npz", **options)["variance"]
        place = {"baseline" if kind == "decompose" else "estimator": row}
        np.testing.assert_allclose(study[variable].sel(place).squeeze(), alone.sel(place))
    titles = {table.title: table.header for table in tables_of(varkit.summarize(study))}
    assert any("own critic" in title for title in titles)
    assert any("over row standard" in header for header in titles.values())


def test_a_summary_has_the_step_gain_and_the_assessment(tmp_path):
    sections = {"compare": STUDY["compare"] | {"at": [1], "episodes": 16, "changes": ["gae_lambda=0"]}}
    sections["assess"] = {"estimators": ["folds=2"], "budget": 20_000, "steps": 40, "seeds": 6}
    study = varkit.sweep(RUN | {"baseline": "linear", "grid": {"seed": [0, 1]}} | sections, tmp_path)
    summary = varkit.summarize(study)
    for name in "compare_step_gain", "assess_return_gain":
        each = study[name].sel(stat="estimate")
        np.testing.assert_allclose(summary[name].sel(stat="estimate"), each.mean("seed"))
    compared, assessed = (x for x in tables_of(summary) if "own estimator" in x.title)
    assert [row[1] for row in compared.rows] == ["standard", "gae_lambda=0"]
    assert sorted(row[1] for row in assessed.rows) == ["folds=2", "standard"]
    ticks = figures(study)["assessment"].axes[0].get_xticklabels()
    assert sorted(x.get_text() for x in ticks) == ["folds=2", "standard"]
