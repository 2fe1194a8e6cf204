from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import varkit
from analyses import NAMES
from analyses.__main__ import execute
from analyses.common import HERE, Context
from analyses.kfold_tables import COLUMNS, FOLDS, PUBLISHED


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


def test_the_stored_tables_follow_from_the_stored_runs():
    result = varkit.load(HERE / "results/kfold_tables.nc")
    frame = pd.read_csv(HERE / "results/kfold_tables.csv", index_col=["table", "algo", "task", "folds"])
    assert frame["mean"].count() == len(PUBLISHED) * len(FOLDS)
    for (table, algo, task), published in PUBLISHED.items():
        runs = varkit.load(HERE / f"results/kfold_table{table}_runs.nc")["episode_return"]
        runs = runs.sel(env=f"varkit/Rllab{task}-v0", **({"algo": algo} if table == 6 else {}))
        for k, (mean, std) in zip(FOLDS, published, strict=True):
            ours = runs.sel(folds=k).values.mean(axis=1, dtype=float)
            cell = frame.loc[table, algo, task, k]
            assert [cell["mean"], cell["std"]] == pytest.approx([ours.mean(), ours.std(ddof=1)], abs=0.051)
            theirs = mean + std * stats.zscore(np.arange(5), ddof=1)
            p = result["p"].sel(table=table, algo=algo, env=task, folds=k).item()
            assert p == pytest.approx(stats.ttest_ind(ours, theirs, equal_var=False).pvalue, rel=1e-4)
