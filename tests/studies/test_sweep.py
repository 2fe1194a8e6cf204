import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import psutil
import pytest

import varkit
from tests.common import SMALL_RUN, assert_same_numbers, no_workers
from varkit.cli import main
from varkit.studies import read_study

STUDY = SMALL_RUN | {"iterations": 40, "checkpoint_every": 10, "grid": {"folds": [1, 2], "seed": [0, 1]}}
STUDY |= {"compare": {"replicates": 30, "episodes": 2, "folds": [2], "gae_lambdas": []}}


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """Made in this process, so workers that match it match a run without them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("varkit.studies.cluster.workers", no_workers)
        varkit.sweep(STUDY, folder := tmp_path_factory.mktemp("study"))
    return folder


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def test_a_study_loads_with_its_keys_as_dimensions(local):
    study = varkit.load(local)
    assert study["episode_return"].dims == ("folds", "seed", "iteration")
    assert (study["status"] == "complete").all()
    assert study["compare_variance"].sel(estimator="K=2").notnull().all()
    alone = varkit.train(**SMALL_RUN | {"iterations": 40, "folds": 2, "seed": 1})
    assert study["kl"].sel(folds=2, seed=1).values.tobytes() == alone["kl"].values.tobytes()


def test_a_killed_worker_and_a_killed_sweep_lose_nothing(local, tmp_path):
    code = f"import varkit; varkit.sweep({STUDY}, {str(tmp_path)!r}, workers=2)"

    def writer():
        """A worker that holds a run's lock."""
        for child in psutil.Process(sweep.pid).children(recursive=True):
            if any(file.path.endswith(".lock") and str(tmp_path) in file.path for file in child.open_files()):
                return child

    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True) as sweep:
        wait_for(lambda: list(tmp_path.glob("runs/*/checkpoints/000010.npz")))
        os.killpg(sweep.pid, signal.SIGKILL)
    assert (varkit.load(tmp_path)["status"] != "complete").any()
    with subprocess.Popen([sys.executable, "-c", code]) as sweep:
        wait_for(writer).kill()
    assert sweep.returncode == 0
    assert_same_numbers(varkit.load(tmp_path), varkit.load(local))


def test_a_separate_scheduler_and_workers_give_the_same_numbers(
    local, tmp_path, finished_run, terms, batches
):
    loopback = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard"]
    file = ["--scheduler-file", str(tmp_path / "scheduler.json")]
    worker = ["worker", "--nthreads", "1", "--no-nanny", "--local-directory", str(tmp_path)]
    with ExitStack() as stack:
        for arguments in ["scheduler", "--port", "0"], worker, worker:
            command = [sys.executable, "-m", "dask", *arguments, *loopback, *file]
            stack.callback(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)).kill)
        text = wait_for(lambda: (path := tmp_path / "scheduler.json").exists() and path.read_text())
        address = text.split('"address": "')[1].split('"')[0]
        with varkit.workers(scheduler=address) as mapper:
            mapper.client.wait_for_workers(2, timeout=120)
            assert_same_numbers(varkit.decompose(finished_run, budget=40_000, mapper=mapper), terms)
            assert_same_numbers(
                varkit.compare(finished_run, replicates=30, episodes=8, mapper=mapper), batches
            )
        assert_same_numbers(varkit.sweep(STUDY, tmp_path / "out", scheduler=address), varkit.load(local))


def test_the_default_cluster_listens_on_loopback_only():
    before = dict(os.environ)
    with varkit.workers(2):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        listening = [c.laddr.ip for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert len(listening) >= 5
    assert set(listening) == {"127.0.0.1"}
    assert dict(os.environ) == before


@pytest.mark.usefixtures("undrawn")
def test_a_grown_study_runs_only_what_is_new_despite_a_failure(local, tmp_path, capsys):
    out = shutil.copytree(local, tmp_path / "out")
    written = {path: path.stat().st_mtime_ns for path in out.glob("runs/*/**/*.n*")}
    (file := tmp_path / "study.toml").write_text(
        'env = "varkit/LQG-v0"\niterations = 40\nbatch_steps = 200\npolicy_sizes = [8]\nstreams = 16\n'
        "baseline = 'linear'\ncheckpoint_every = 10\n[grid]\nfolds = [1, 2, 50, 4]\nseed = [0]\n"
    )
    assert main(["sweep", str(file), "--out", str(out), "--workers", "1"]) == 1
    assert "Failed: LQG-v0_trpo_K50" in capsys.readouterr().out
    assert varkit.load(out)["status"].values.ravel().tolist() == [
        "complete",
        "complete",
        "failed",
        "complete",
    ]
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert all((out / f"summary.{suffix}").stat().st_size for suffix in ("csv", "md", "tex"))


def test_missing_and_damaged_runs_are_marked(local, tmp_path):
    out, names = shutil.copytree(local, tmp_path / "out"), list(read_study(STUDY).runs)
    shutil.rmtree(out / "runs" / names[0])
    os.truncate(out / "runs" / names[1] / "run.nc", 50)
    study = varkit.load(out).sel(seed=0)
    assert study["status"].values.tolist() == ["missing", "failed"]
    assert study["episode_return"].isnull().all()
    assert varkit.summarize(varkit.load(out))["seeds"].values.tolist() == [1, 1]


def test_another_studys_folder_is_refused(local):
    with pytest.raises(varkit.UsageError, match="holds another study"):
        varkit.sweep(STUDY | {"gamma": 0.5}, local)


@pytest.mark.usefixtures("in_process")
def test_progress_true_shows_the_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    study = varkit.sweep(SMALL_RUN | {"grid": {"seed": [0]}}, tmp_path, workers=1, progress=True)
    assert study["status"].values.tolist() == ["complete"]
    assert "runs" in capsys.readouterr().err
