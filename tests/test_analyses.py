from dataclasses import replace

import pandas as pd
import pytest

import varkit
from analyses import NAMES
from analyses.__main__ import execute
from analyses.common import Context
from analyses.kfold_tables import COLUMNS


@pytest.fixture(scope="module")
def scheduler():
    with varkit.workers(1) as workers:
        yield workers.client.scheduler.address


@pytest.mark.parametrize("name", NAMES)
def test_each_study_runs_and_draws_in_quick_mode(name, scheduler, tmp_path):
    paths = execute("run", name, Context(tmp_path, tmp_path / "results", True, scheduler), tmp_path)
    assert {path.suffix for path in paths} == {".png", ".pdf"}
    if name == "kfold_tables":
        table = pd.read_csv(tmp_path / "results/kfold_tables.csv")
        assert list(table) == COLUMNS
        assert (
            table["mean"]
            .notna()
            .equals((table["table"] == 6) | (table["table"] == 4) & (table["task"] == "Hopper"))
        )


def test_stored_runs_are_not_run_again_unless_the_study_changed(scheduler, tmp_path):
    here, quick = Context(tmp_path / "a", tmp_path, True, scheduler), {"grid": {"folds": [1]}}
    first = here.records("kfold_kl", ["kl"], quick)
    elsewhere = replace(here, work=tmp_path / "b")
    grown = elsewhere.records("kfold_kl", ["kl"], {"grid": {"folds": [1, 2]}})
    assert grown["kl"].sel(folds=[1]).equals(first["kl"])
    assert (grown["status"] == "complete").all()
    assert not list(elsewhere.work.rglob("*_K1_*"))
    changed = replace(here, work=tmp_path / "c", train=False).records(
        "kfold_kl", ["kl"], quick | {"gamma": 0.5}
    )
    assert changed["kl"].isnull().all()
