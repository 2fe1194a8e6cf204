"""A setting is applied or refused, never recorded and ignored."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import varkit
from tests.common import assert_same_numbers, sample
from varkit import PolicyGradient, TrainConfig, UsageError
from varkit.baselines import LinearBaseline, MeanBaseline, ZeroBaseline
from varkit.cli import main
from varkit.estimators import named_estimator
from varkit.problems import lqg
from varkit.results import store
from varkit.studies import prepare, read_study

TINY = {"env": "varkit/LQG-v0", "horizon": 5, "iterations": 1, "batch_steps": 40, "policy_sizes": (3,)}


def test_the_preset_applies_however_it_is_given():
    config = TrainConfig(preset="paper", cg_damping=0.1)
    assert (config.max_kl, config.baseline, config.cg_damping) == (0.08, "mlp", 0.1)
    assert replace(pickle.loads(pickle.dumps(config)), seed=1).given == config.given | {"seed": 1}
    settings = store.settings_of(varkit.train(TrainConfig(**TINY), preset="paper"))
    assert (settings["max_kl"], settings["batch_steps"]) == (0.08, 40)
    with pytest.raises(UsageError, match="another preset"):
        replace(TrainConfig(), preset="paper")


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("baseline_sizes", {"baseline": "linear", "baseline_sizes": [8]}),
        ("baseline_updates", {"baseline": "mlp", "baseline_epochs": 2, "baseline_updates": 5}),
        ("folds", {"baseline": "none", "folds": 4}),
        ("folds", {"baseline": "leave-one-out", "folds": 4}),
        ("folds", {"same_batch": True, "folds": 4}),
        ("same_batch", {"baseline": "none", "same_batch": True}),
        ("baseline", {"baseline": "leave-one-out", "same_batch": True}),
        ("average", {"same_batch": True, "average": "parameter"}),
        ("backtracks", {"algo": "tnpg", "backtracks": 3}),
        ("linear_last_layer", {"baseline": "linear", "policy_sizes": (), "linear_last_layer": True}),
        ("initial_std", {"env": "CartPole-v1", "initial_std": 0.5}),
        ("probe_budget", {"probe_budget": 5000}),
        ("probe_folds", {"probe_every": 1, "probe_folds": [2]}),
        ("folds", {"estimator": PolicyGradient(MeanBaseline(), 2), "folds": 4}),
        ("baseline", {"estimator": PolicyGradient(MeanBaseline(), 2), "baseline": "mlp"}),
        ("standardize", {"estimator": PolicyGradient(MeanBaseline(), 2), "standardize": True}),
    ],
)
def test_a_key_that_a_run_would_not_use_is_refused(key, options, tmp_path):
    with pytest.raises(UsageError, match=f"^{key} = .* would have no effect"):
        varkit.train(**TINY | options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_keys_that_do_apply_or_only_spell_out_a_default_are_taken():
    run = varkit.train(**TINY, baseline="none", folds=2, average="parameter", algo="tnpg", backtracks=15)
    assert run["fold_cosine"].notnull().all()
    assert_same_numbers(varkit.train(**store.settings_of(run) | {"baseline_rate": 0.5}), run)


def test_a_run_with_its_own_estimator_records_no_other():
    settings = store.settings_of(varkit.train(**TINY, estimator=PolicyGradient(MeanBaseline(), 2), folds=2))
    assert settings["estimator"] == "PolicyGradient"
    assert not settings.keys() & {"baseline", "folds", "standardize", "gae_lambda"}


def test_a_run_compares_without_folds():
    run = varkit.train(**TINY, probes=["compare"], probe_folds=(), probe_replicates=30)
    assert run["estimator"].values.tolist() == ["none", "same-batch"]


def test_a_replaced_baseline_takes_the_old_fits_with_it():
    batch, rng = sample(lqg(), 8), np.random.default_rng(0)
    _, fitted = named_estimator("action,folds=1,baseline_updates=2").weigh(batch, rng)
    assert replace(fitted, scale=2.0).fitted is fitted.fitted
    changed = replace(pickle.loads(pickle.dumps(fitted)), baseline=MeanBaseline())
    assert changed.fitted_actions == (changed.action_baseline,)
    _, changed = changed.weigh(batch, rng)
    assert changed.weigh(batch, rng)[0].values == pytest.approx(batch.returns.mean())
    assert replace(fitted, action_baseline=None).weigh(batch, rng)[0].correction is None


def test_an_estimator_refuses_what_it_would_not_use():
    for keys in {"folds": 4}, {"folds": None}, {"same_batch": True}:
        with pytest.raises(UsageError, match="no baseline to fit"):
            PolicyGradient(**keys)
    with pytest.raises(UsageError, match="same_batch fits on the whole batch"):
        PolicyGradient(LinearBaseline(), 8, same_batch=True)
    with pytest.raises(UsageError, match="ipg needs"):
        PolicyGradient(LinearBaseline(), ipg=True)
    batch = sample(lqg(), 4)
    for plain in PolicyGradient(), PolicyGradient(folds=1), PolicyGradient(ZeroBaseline(), 4):
        assert plain.weigh(batch, np.random.default_rng(0))[0].weights == pytest.approx(batch.returns)


@pytest.mark.parametrize(("text", "sizes"), [("8", (8,)), ("64-16", (64, 16)), ("4x4", (4, 4)), ("none", ())])
def test_layers_can_be_typed_in_a_name(text, sizes):
    assert named_estimator(f"mlp,baseline_sizes={text},folds=2").baseline.regressor.hidden == sizes


@pytest.mark.parametrize(
    "name",
    ["linear,baseline_sizes=8", "none,folds=4", "same_batch=true,folds=8", "mlp,linear", "folds=2,folds=3"],
)
def test_a_name_with_an_unused_part_is_refused(name):
    with pytest.raises(UsageError, match=r"no effect|both"):
        named_estimator(name)


def test_a_study_crosses_keys_and_refuses_only_one_that_no_cell_uses(tmp_path):
    grid = {"baseline": ["linear", "mlp"], "baseline_sizes": [[4], [8]]}
    study, _ = prepare(TINY | {"baseline": "none", "grid": grid}, tmp_path)
    runs = [(x.baseline, x.baseline_sizes) for x in study.runs.values()]
    assert runs == [("linear", TrainConfig().baseline_sizes), ("mlp", (4,)), ("mlp", (8,))]
    assert "baseline" not in study.source
    with pytest.raises(UsageError, match=r"baseline_sizes = .* would have no effect"):
        varkit.sweep(read_study(TINY | {"grid": grid | {"baseline": ["linear", "time"]}}), tmp_path)


@pytest.mark.parametrize("command", ["train --out run.nc", "plot run --out a.png", "summary run --out a.pdf"])
def test_an_out_that_would_hold_something_else_is_refused(command, run_copy, monkeypatch, capsys):
    monkeypatch.chdir(run_copy.parent)
    assert main(command.split()) == 2
    assert not capsys.readouterr().out
    assert [path.name for path in run_copy.parent.iterdir()] == ["run"]
