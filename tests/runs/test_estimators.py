"""`estimator` as a key: built-in names and the user's own class, in runs, comparisons, trials and studies."""

import importlib
import json
import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest

import varkit
from tests.common import assert_same_numbers, last_state, sample
from varkit import TrainConfig, UsageError
from varkit.agents.checkpoint import list_checkpoints
from varkit.baselines import MeanBaseline
from varkit.cli import main
from varkit.config.changes import change_of
from varkit.config.editions import EDITIONS
from varkit.estimators.own import OwnEstimator

RUN = {
    "env": "varkit/LQG-v0",
    "iterations": 4,
    "batch_steps": 160,
    "policy_sizes": (4,),
    "checkpoint_every": 2,
}
MINE = '''
import numpy as np
import varkit
from helper import RATE

class Running:
    """Its baseline is a running mean."""
    lagged = True
    def __init__(self, mean=np.zeros(1)):
        self.mean = mean
    def weigh(self, batch, rng):
        CALLS.append(1)
        following = type(self)(self.mean + RATE * (batch.returns.mean() - self.mean))
        return varkit.Weights(batch.returns - self.mean), following

class Closed(Running):
    def __init__(self, mean=np.zeros(1)):
        self.mean, self.function = mean, lambda: None

class Unseeded(Closed):
    def weigh(self, batch, rng):
        return varkit.Weights(np.random.default_rng().normal(size=len(batch.returns))), self

class Changing(Running):
    def weigh(self, batch, rng):
        weights, following = super().weigh(batch, rng)
        self.mean = following.mean
        return weights, self

class Picky:
    def __init__(self, needed): ...

CALLS = []
'''


@pytest.fixture
def mine(working_folder):
    (working_folder / "mine.py").write_text(MINE)
    (working_folder / "helper.py").write_text("RATE = 0.5\nOTHER = 1\n")
    return working_folder


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))
    for name in "mine", "helper":
        sys.modules.pop(name, None)
    importlib.invalidate_caches()


def cut(folder):
    list_checkpoints(folder)[-1].unlink()


def test_a_name_stands_for_keys():
    assert [TrainConfig(estimator=x).capg for x in (None, "pooled", "pooled,capg")] == [True, False, True]
    config = TrainConfig(estimator="Pooled, capg")
    assert (config.folds, config.pooled, config.capg, config.baseline) == (
        4,
        True,
        True,
        TrainConfig().baseline,
    )
    assert TrainConfig(estimator="pooled", folds=8).folds == replace(config, folds=8).folds == 8
    assert replace(TrainConfig(baseline="time"), estimator="horizon,pooled").baseline == "horizon"
    assert {x.config(TrainConfig, {"estimator": "pooled,mlp"}).folds for x in EDITIONS} == {4}
    for make in lambda: TrainConfig(estimator="mlp", baseline="time"), lambda: replace(config, capg=False):
        with pytest.raises(UsageError, match="leave one of them out"):
            make()
    assert_same_numbers(
        varkit.train(**RUN, estimator="time,pooled"),
        varkit.train(**RUN, baseline="time", pooled=True, folds=4),
    )


@pytest.mark.parametrize(
    "name",
    [
        "linear,pooled,capg",
        "td,pooled,trajectory,capg,baseline_updates=4",
        "grpo,capg",
        "td,baseline_updates=4",
    ],
)
def test_a_run_with_each_part_resumes_and_can_be_measured(name, tmp_path):
    options = RUN | {"env": "Pendulum-v1", "horizon": 20, "estimator": name, "out": tmp_path}
    whole, state = varkit.train(**options), last_state(tmp_path)
    cut(tmp_path)
    assert_same_numbers(varkit.train(**options), whole)
    assert last_state(tmp_path) == state
    table = varkit.compare(tmp_path, replicates=30, episodes=4, folds=(), same_batch=False, gae_lambdas=())
    assert table["own_variance"].sel(stat="low") > 0


@pytest.mark.parametrize(("name", "calls"), [("Running", 2), ("Closed", 4)])
def test_a_run_with_the_users_class_resumes_from_its_state_or_else_by_repeating(mine, name, calls):
    whole = varkit.train(**RUN, estimator=f"mine:{name}", out="run")
    cut(mine / "run")
    sys.modules["mine"].CALLS.clear()
    assert_same_numbers(varkit.train(**RUN, estimator=f"mine:{name}", out="run"), whole)
    assert len(sys.modules["mine"].CALLS) == calls


def test_so_does_one_with_an_object(mine):
    running = varkit.estimators.named_estimator("mine:Running").own
    whole = varkit.train(**RUN, estimator=running, out="run")
    cut(mine / "run")
    with pytest.raises(UsageError, match="arguments have changed"):
        varkit.train(**RUN, estimator=type(running)(np.ones(1)), out="run")
    assert_same_numbers(varkit.train(**RUN, estimator=running, out="run"), whole)


def test_a_run_that_cannot_be_repeated_is_not_resumed(mine):
    varkit.train(**RUN, estimator="mine:Unseeded", out="run")
    cut(mine / "run")
    with pytest.raises(UsageError, match="all its randomness"):
        varkit.train(**RUN, estimator="mine:Unseeded", out="run")


def test_only_an_edit_to_what_the_estimator_uses_stops_a_resume(mine):
    flags = [
        "train",
        "--env",
        "varkit/LQG-v0",
        "--iterations",
        "2",
        "--batch-steps",
        "80",
        "--estimator",
        "mine:Running",
        "--out",
        "run",
    ]
    assert main(flags) == 0
    edit(mine / "mine.py", "class Picky:", "# A comment\nclass Renamed:")
    edit(mine / "helper.py", "OTHER = 1", "OTHER = 22")
    assert main(flags) == 0
    edit(mine / "helper.py", "0.5", "0.25")
    with pytest.raises(UsageError, match="code or arguments have changed"):
        varkit.train(env="varkit/LQG-v0", iterations=2, batch_steps=80, estimator="mine:Running", out="run")


def test_a_stored_run_never_causes_an_import(mine):
    varkit.train(**RUN, estimator="mine:Running", out="run")
    del sys.modules["mine"]
    assert json.loads(varkit.load("run").attrs["config"])["estimator"] == "mine:Running"
    varkit.compare("run", replicates=30, episodes=4)
    with pytest.raises(UsageError, match="settings='estimator=mine:Running'"):
        varkit.trial("run")
    assert "mine" not in sys.modules


def test_a_stored_state_can_name_nothing_but_the_estimators_classes(mine):
    own = OwnEstimator.named("mine:Running")
    assert own.restored(pickle.dumps(own.first)).mean == 0
    (mine / "other.py").write_text("class Other: ...")
    for named in b"other\nOther", b"os\ngetcwd", b"mine\nnp.load", b"varkit.estimators.own\nmade_estimator":
        assert own.restored(b"c" + named + b"\n.") is None
    assert "other" not in sys.modules


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": "mine:Runing"}, "did you mean 'Running'"),
        ({"estimator": "mine.py:Running"}, "name the module as Python does"),
        ({"estimator": "mine:Picky"}, "with no arguments"),
        ({"estimator": "mine:Running", "gae_lambda": 0.5}, "mine:Running takes its place"),
        ({"estimator": "mine:Running,trajectory"}, "mine:Running takes its place"),
        ({"estimator": "mine:Running", "fit_critic": False, "standardize": True}, "takes its place"),
        ({"estimator": "rloo", "gae_lambda": 0.9}, "whole returns"),
        ({"pooled": True}, "2 or more folds"),
    ],
)
def test_a_mistake_is_named(mine, options, message):
    with pytest.raises(UsageError, match=message):
        varkit.train(**RUN | options)


def test_a_comparison_and_a_trial_take_names_and_classes_together(mine):
    varkit.train(**RUN, baseline="linear", out="run")
    table = varkit.compare("run", estimators=["pooled", "mine:Running"], replicates=30, episodes=4)
    assert (table["variance_ratio"].sel(estimator="mine:Running", versus="none", stat="high") < 1).all()
    assert change_of("max_kl=0.1,estimator=pooled,trajectory") == {
        "max_kl": 0.1,
        "estimator": "pooled,trajectory",
    }
    candidates = ["estimator=pooled", "estimator=rloo", "estimator=mine:Running"]
    result = varkit.trial("run", candidates=candidates, steps=320, budget=40_000)
    labels = [x for values in result.coords.values() for x in values.values.tolist()]
    assert {"folds=4,pooled=true", "baseline=rloo", "estimator=mine:Running"} <= set(labels)


def test_workers_that_began_earlier_measure_a_class_that_changes_itself(mine, finished_run):
    options = {"estimators": ["mine:Running", "mine:Changing"], "replicates": 30, "episodes": 4, "folds": ()}
    with varkit.workers(1) as mapper:
        there = varkit.compare(finished_run, **options, mapper=mapper)["variance"]
    here = varkit.compare(finished_run, **options)["variance"]
    assert there.equals(here) and np.array_equal(*here.sel(estimator=options["estimators"]).values)


def test_an_object_that_changes_itself_is_checked_and_cross_fitted_as_one_that_does_not(mine):
    kept, changing = (varkit.check_estimator(f"mine:{x}", replicates=200) for x in ("Running", "Changing"))
    assert kept == changing

    class Mean:
        def fit(self, steps, rng):
            self.mean = steps.targets.mean()
            return self

        def predict(self, observations, times):
            return np.full(len(times), self.mean)

    batch = sample(varkit.problems.lqg(), 4)
    own, built_in = (
        varkit.PolicyGradient(x).weigh(batch, np.random.default_rng(0))[0] for x in (Mean(), MeanBaseline())
    )
    assert own.weights == pytest.approx(built_in.weights)


def test_a_run_with_groups_is_compared_with_the_linear_baseline(tmp_path):
    varkit.train(**RUN, estimator="rloo", out=tmp_path)
    table = varkit.compare(tmp_path, replicates=30, episodes=4, gae_lambdas=(), estimators=["linear"])
    assert np.array_equal(*table["variance"].sel(estimator=["K=4", "linear"]).values)
    assert table.attrs["k_baseline"] == "linear"


def test_a_study_crosses_names_and_classes_on_two_workers(mine):
    grid = {"estimator": ["linear", "linear,pooled", "rloo", "mine:Running"], "seed": [0, 1]}
    study = RUN | {
        "gae_lambda": 0.9,
        "grid": grid,
        "compare": {
            "replicates": 30,
            "episodes": 4,
            "estimators": ["mine:Running"],
            "gae_lambdas": [],
            "folds": [],
        },
    }
    result = varkit.sweep(study, "study", workers=2)
    assert (result["status"] == "complete").all() and len(set(result["run"].values.ravel())) == 8
    alone = varkit.train(**RUN, estimator="mine:Running", seed=1)
    assert result["kl"].sel(estimator="mine:Running", seed=1).values == pytest.approx(alone["kl"].values)
    edit(mine / "mine.py", "batch.returns - self.mean", "batch.returns")
    with pytest.raises(UsageError, match="have changed since the run"):
        varkit.sweep(study, "study")
    with pytest.raises(UsageError, match="code has changed since"):
        varkit.sweep(study | {"streams": 0, "grid": grid | {"estimator": ["linear"]}}, "study")
