from varkit.cli import main
from varkit.studies import jobs_of, read_study

GRID = {"folds": [1, 2], "average": ["gradient", "parameter", "parameter-scaled"], "seed": [0, 1]}


def test_cells_that_are_the_same_run_run_once():
    study = read_study({"grid": GRID})
    assert (len(study.cells), len(study.runs)) == (12, 8)


def test_names_are_readable_and_stable():
    (name,) = read_study({"preset": "paper", "grid": {"folds": [2], "max_kl": [0.01]}}).runs
    assert name == "RllabHopper-v0_trpo_K2_max_kl=0.01_preset=paper_seed0_aa5ef483"
    assert (
        name
        in read_study({"max_kl": 0.01, "preset": "PAPER", "grid": {"seed": [1, 0], "folds": [4, 2]}}).runs
    )


def test_an_extra_cell_runs_over_the_grids_other_keys():
    study = read_study(
        {"grid": {"folds": [1, 2], "seed": [0, 1]}, "cells": [{"folds": 1, "same_batch": True}]}
    )
    assert study.dims == {"folds": [1, 2], "seed": [0, 1], "cell": ["grid", "same_batch=true"]}
    assert sum(config.same_batch for config in study.runs.values()) == 2


def test_shards_split_the_runs(tmp_path):
    study = read_study({"grid": GRID})
    assert sorted(name for i in range(3) for name in jobs_of(study, tmp_path, (i, 3))) == sorted(study.runs)


def test_a_dry_run_lists_the_runs_and_writes_nothing(tmp_path, capsys):
    (file := tmp_path / "study.toml").write_text('env = "varkit/LQG-v0"\n[grid]\nfolds = [1, 2]')
    assert main(["sweep", str(file), "--dry-run", "--out", str(tmp_path / "out")]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in [*read_study(file).runs, "Expected time"])
    assert not (tmp_path / "out").exists()
