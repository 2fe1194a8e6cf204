import subprocess
import sys
from dataclasses import dataclass

import pytest

import varkit
from tests.common import SMALL_RUN, contents
from varkit.cli import commands, main
from varkit.probes import catalog
from varkit.reports import page
from varkit.results import store

LQG = ["--env", "varkit/LQG-v0", "--iterations", "2", "--batch-steps", "200"]


@pytest.fixture(autouse=True)
def in_scratch(run_copy, monkeypatch):
    monkeypatch.chdir(run_copy.parent)


def refused(capsys, folder, arguments):
    """The one line with which a command exits with 2, having changed nothing."""
    before = contents(folder)
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert contents(folder) == before
    return line


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --env Hoper-v5", "did you mean Hopper-v5?"),
        ("train --flods 2", "did you mean '--folds'?"),
        ("train --folds 2.7", "folds = 2.7 is not allowed"),
        ("train --max-kl nan", "max_kl = nan is not allowed"),
        ("train --batch-steps 1e12", "less than or equal to 10000000"),
        ("train --horizon 1e9", "less than or equal to 100000"),
        ("train --env varkit/LQG-v0 --batch-steps 100 --folds 6 --streams 0", "at least 6 episodes"),
        ("train --env varkit/LQG-v0 --probe-every 5 --probe-budget 300", "too small for an interval"),
        (
            "train --env varkit/LQG-v0 --folds 4 --out run",
            "holds another run (iterations is 6 there and 250 here",
        ),
        ("train absent.toml", "cannot read absent.toml"),
        ("decompose run --budget 300", "too small for an interval"),
        ("decompose run --budget 1e15", "less than or equal to 100000000000"),
        ("decompose run --out run/run.nc", "run.nc exists"),
        ("decompose run --env CartPole-v1", "CartPole-v1"),
        ("decompose absent", "absent"),
        ("compare run --folds 1 32", "K=32 needs at least 32 episodes"),
        ("compare run --baseline leave-one-out", "has no K"),
        ("decompose run --precision-terms state", "no effect without --precision"),
        ("compare run --replicates 3", "greater than or equal to 30"),
        ("report run --out page.txt", "must end in .html"),
        ("plot run/config.json", "is not a netCDF file"),
        ("summary run --out table.xlsx", "must end in .csv"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message(capsys, tmp_path, command, message):
    assert message in refused(capsys, tmp_path, command.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flods = 2\n[grid]\nseed = [0]", "did you mean 'folds'?"),
        ("[grid]\nflods = [1]", "did you mean 'folds'?"),
        ("[gird]\nfolds = [1]", "did you mean 'grid'?"),
        ("[grid]\nfolds = [2.7]", "folds = 2.7 is not allowed"),
        ("[grid]\ngamma = [nan]", "gamma = nan is not allowed"),
        ("[grid]", "the grid is empty"),
        ("[grid]\nfolds = []", "one or more values"),
        ("folds = 2", "has no grid"),
        ("[grid]\nenv = ['Hoper-v5']", "did you mean Hopper-v5?"),
        (f"[grid]\nseed = {list(range(1000))}\nfolds = {list(range(1, 1000))}", "above the limit of 50,000"),
        ("[grid]\nseed = [0]\n[compare]\nat = [7]", "a checkpoint every 25"),
        ("[grid\n", "is not valid TOML"),
    ],
    ids=lambda x: x[:20],
)
def test_a_bad_study_exits_with_2_and_one_message(capsys, tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text)
    assert message in refused(capsys, tmp_path, ["sweep", "study.toml"])


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_fault_at_run_time_exits_with_1(capsys):
    assert main(["train", *LQG, "--initial-std", "1e200"]) == 1
    assert "NaN or" in capsys.readouterr().err


def test_flags_override_the_file_which_overrides_the_preset(tmp_path, capsys):
    (tmp_path / "mon été.toml").write_text('preset = "paper"\nfolds = 2\nmax_kl = 0.5\n')
    assert main(["train", "mon été.toml", *LQG, "--folds", "3", "--out", "à b"]) == 0
    settings = store.settings_of(varkit.load("à b"))
    assert (settings["folds"], settings["max_kl"], settings["cg_damping"]) == (3, 0.5, 1e-5)
    assert "à b/run.nc" in capsys.readouterr().out


def test_probes_write_what_python_gives_and_never_overwrite(capsys, terms):
    for _ in range(2):
        assert main(["decompose", "run", "--budget", "4e4"]) == 0
    assert "ideal-state" in capsys.readouterr().out
    assert varkit.load("decompose-2.nc")["variance"].equals(terms["variance"])
    assert main(["decompose", "run", "--extend", "decompose.nc", "--budget", "2e4"]) == 0
    assert varkit.load("decompose.nc").attrs["simulator_steps"] > 55_000
    assert main(["compare", "run", "--folds", "1", "8", "--replicates", "30", "--estimators", "time"]) == 0
    assert varkit.load("compare.nc")["estimator"].values.tolist() == [
        "none",
        "same-batch",
        "K=1",
        "K=8",
        "time",
    ]


def test_the_demo_writes_its_datasets_and_figures(monkeypatch, tmp_path, undrawn):
    monkeypatch.setattr(commands, "DEMO_RUN", varkit.TrainConfig(**SMALL_RUN))
    monkeypatch.setattr(commands, "DEMO_BUDGET", 10_000)
    assert main(["demo"]) == 0
    names = {path.name for path in (tmp_path / "varkit-demo").rglob("*")}
    assert {"run.nc", "terms.nc", "terms.png", "terms.pdf", "learning-curve.png", "kl.pdf"} <= names


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "varkit", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--batch-steps" in done.stdout
    assert "varkit.cli" in done.stderr
    assert "torch" not in done.stderr


def test_reading_a_result_starts_no_dask_and_exits_without_collecting(finished_run):
    code = f"""
import atexit, gc, sys, varkit.cli
atexit.register(lambda: print(gc.get_freeze_count() > 0, "distributed" in sys.modules))
varkit.cli.main(["summary", {str(finished_run)!r}])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "True False"


def test_the_help_of_an_outside_probe_has_its_own_texts_and_those_it_inherits(monkeypatch, capsys):
    @dataclass(frozen=True)
    class WalkConfig(varkit.ProbeConfig):
        """Take a walk."""

        strides: int = 3
        """Up to 100% of them."""

    monkeypatch.setattr(catalog, "_registered", {"walk": varkit.Probe("walk", WalkConfig, print)})
    with pytest.raises(SystemExit):
        main(["walk", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--strides X Up to 100% of them. Default: 3." in text
    assert "--seed X Fixes every number in the result. Default: 0." in text


def test_the_page_that_the_command_writes_names_flags(monkeypatch, tmp_path):
    problem = varkit.problems.tabular()
    monkeypatch.setattr(commands, "load_agent", lambda _: varkit.Agent(problem.policy, "a", problem.make_env))
    monkeypatch.setattr(page, "_image", lambda figure: {"width": 1, "data": ""})
    assert main(["report", "a", "--budget", "3e4"]) == 0
    assert "give --n-steps and --n-envs." in (tmp_path / "report.html").read_text()
