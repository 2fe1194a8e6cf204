"""`assess`, from the user's estimators to its sentences."""

from dataclasses import dataclass

import numpy as np
import pytest
import xarray as xr
from stable_baselines3 import PPO

import varkit
from tests.agents.models import KINDS
from tests.probes.trial.common import saved
from tests.test_docs import listed
from varkit.api.results import tables_of
from varkit.cli import main
from varkit.episodes.returns import generalized_advantages
from varkit.plots import figures
from varkit.probes.assess.exact import find_bias
from varkit.stats.estimate import Estimate

RUN = {
    "env": "varkit/LQG-v0",
    "baseline": "linear",
    "policy_sizes": (8,),
    "batch_steps": 200,
    "max_kl": 0.003,
    "streams": 4,
}
SMALL = {"budget": 55_000, "steps": 600, "seeds": 6, "threads": 1}
TIMINGS = ["cost", "seconds"]


@dataclass(frozen=True)
class GAE:
    gae_lambda: float = 0.95
    noise: float = 0.0
    scale: float = 1.0

    def weigh(self, batch, rng):
        columns = batch.rewards, batch.values, batch.next_values, batch.last
        weights = self.scale * generalized_advantages(*columns, batch.gamma, self.gae_lambda)
        return varkit.Weights(weights + self.noise * weights.std() * rng.normal(size=len(weights))), self


@dataclass(frozen=True)
class Failing:
    """It fails once the policy has moved, so only in a fork."""

    how: str
    start: list

    def weigh(self, batch, rng):
        weights = batch.returns
        if batch.horizon == 20 and len(weights) == 200 and batch.policy.parameters.sum() not in self.start:
            if self.how == "raise":
                raise KeyError("gate")
            weights = np.nan * weights
        return varkit.Weights(weights), self


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assess") / "run"
    varkit.train(**RUN, iterations=1, checkpoint_every=1, out=folder)
    return folder


@pytest.fixture(scope="module")
def result(run):
    rows = {"copy": GAE(), "noisy": GAE(noise=4), "half": "gae_lambda=0.5", "again": "GAE_lambda=0.50"}
    return varkit.assess(run, estimators=rows, **SMALL | {"budget": 90_000, "steps": 1200})


def cell(result, name, row):
    return Estimate.of(result[name].sel(estimator=row))


def text(result, name, row):
    return result[name].sel(estimator=row).item()


def assert_same_as_standard(result, row):
    for name in "variance_ratio", "step_gain_ratio":
        assert np.asarray(cell(result, name, row)) == pytest.approx([1, 0, 1, 1], abs=1e-4)
    assert cell(result, "slope", row).value == pytest.approx(cell(result, "slope", "standard").value, 1e-4)
    assert np.asarray(cell(result, "return_gain", row)) == pytest.approx(np.zeros(4), abs=1e-3)
    assert text(result, "bias", row) == text(result, "bias", "standard") == "GAE's only"


def assert_worse(result, row):
    assert cell(result, "variance_ratio", row).low > 1
    assert cell(result, "step_gain_ratio", row).high < 1
    assert cell(result, "return_gain", row).high < 0


def test_a_copy_of_the_runs_estimator_gets_ratios_of_1(result):
    assert result["estimator"].values.tolist() == ["standard", "copy", "noisy", "half", "again"]
    assert_same_as_standard(result, "copy")
    assert text(result, "verdict", "copy").startswith("Has the same variance, with no bias found beyond")


def test_added_noise_is_resolved_as_worse(result):
    assert_worse(result, "noisy")
    assert "times the variance" in (verdict := text(result, "verdict", "noisy")) and "slower" in verdict
    # Noise adds no bias, and the coarser test says that it could have missed one.
    assert text(result, "bias", "noisy") == "GAE's only" and "could miss" in verdict


def test_both_hold_for_another_librarys_agent(tmp_path):
    model = saved(PPO, tmp_path, learning_rate=3e-3, n_epochs=2, batch_size=64)
    rows = {"copy": GAE(), "noisy": GAE(noise=8)}
    found = varkit.assess(model, "varkit/Tabular-v0", estimators=rows, budget=110_000, steps=1536, seeds=8)
    assert_same_as_standard(found, "copy")
    assert_worse(found, "noisy")


def test_a_lower_lambda_is_never_said_to_have_no_bias(result):
    assert text(result, "bias", "half") == "GAE's at 0.5"
    assert "no bias" not in text(result, "verdict", "half")


def test_the_exact_problems_tell_the_kinds_of_bias_apart():
    def cell_of(own, agents_lambda=0.95, on_streams=False):
        found = find_bias(agents_lambda, 0, 0, varkit.PolicyGradient(folds=1, own=own))
        return found.words(agents_lambda, on_streams)[0]

    assert [cell_of(GAE(x)) for x in (1, 0.97)] == ["none found", "biased"]
    assert [cell_of(GAE(scale=x)) for x in (-1, 0)] == ["biased", "biased"]
    assert [cell_of(x) for x in (GAE(noise=1, scale=30), GAE(1, scale=0.1))] == ["rescaled", "rescaled"]
    assert cell_of(GAE(1), 1, on_streams=True) == "bootstrap only"
    assert cell_of(GAE("no number")) == "not tested"


def test_a_row_that_needs_whole_episodes_is_said_to_get_them(run):
    found = varkit.assess(run, estimators=["rloo", "gae_lambda=1"], **SMALL)
    assert (
        "rloo needs whole episodes" in found.attrs["notes"] and "lambda=1 needs" not in found.attrs["notes"]
    )
    assert [row[1] for row in tables_of(found)[0].rows[1:]] == ["none found", "bootstrap only"]


def test_a_smaller_gradient_is_no_gain(run):
    found = varkit.assess(run, estimators={"tenth": GAE(scale=0.1), "zero": GAE(scale=0)}, **SMALL)
    start = "Has the same variance at equal slope (0.01 at its own), has GAE's direction and 0.10 times its"
    assert text(found, "verdict", "tenth").startswith(start)
    assert text(found, "verdict", "zero").startswith("Leaves 0 of the variance, is biased")
    assert [row[1:3] for row in tables_of(found)[0].rows[1:]] == [["rescaled", "0.01"], ["biased", "0"]]


def test_a_ratio_shows_its_value_and_a_cost_only_a_clear_difference(result):
    def shown(name, column, *stats):
        return tables_of(result.assign({name: 0 * result[name] + stats}))[0].rows[1][column]

    assert shown("step_gain_ratio", 4, -0.27, 0.1, -0.51, 0.003) == "-0.27 [-0.51, 0.003]"
    costs = (0.9, 0, 0.85, 0.95), (2, 1, 0.8, 5), (2, 0, 1.8, 2.2)
    assert [shown("cost", 6, *x) for x in costs] == ["≈1", "unresolved", "2.0"]


def test_every_variable_is_in_the_manual(result):
    assert set(result) == listed("assess.md")


def test_two_names_for_one_change_are_measured_once(result):
    assert (result["fork_return"].sel(estimator="half") == result["fork_return"].sel(estimator="again")).all()
    assert "is the same as gae_lambda=0.5" in result.attrs["notes"]


def test_a_stored_result_is_restated_with_paired_intervals(result, tmp_path):
    varkit.save(result, tmp_path / "result.nc")
    other = varkit.restate(varkit.load(tmp_path / "result.nc"), "half", {"standard": "TRPO"})
    for name in "variance_ratio", "step_gain_ratio":
        old, new = cell(result, name, "half"), cell(other, name, "TRPO")
        assert old.positive
        assert [new.value, new.low, new.high] == pytest.approx([1 / old.value, 1 / old.high, 1 / old.low])
    old, new = cell(result, "return_gain", "half"), cell(other, "return_gain", "TRPO")
    assert [new.value, new.low, new.high] == pytest.approx([-old.value, -old.high, -old.low])
    # Unpaired, a row that is the same as the reference would have an interval of some width.
    assert np.asarray(cell(other, "step_gain_ratio", "again")).tolist() == [1, 0, 1, 1]
    assert np.asarray(cell(other, "return_gain", "again")).tolist() == [0, 0, 0, 0]
    back = varkit.restate(other, "standard", {"TRPO": "standard"})
    xr.testing.assert_allclose(back, result)


def with_returns(result, standard, half, step_gain_ratio=1.0):
    """The forks' progress in the rows standard and half, over six seeds."""
    returns, result = result["fork_return"].copy(), result.copy(deep=True)
    step_gains = result["replicates"].sel(quantity="step_gain").values
    step_gains[:, 3] = step_gain_ratio * step_gains[:, 0]
    returns[0], returns[3] = (result["start_returns"].values + np.array(x) for x in (standard, half))
    return text(varkit.restate(result.assign(fork_return=returns)), "verdict", "half")


def test_the_sentences_claim_only_what_is_resolved(result):
    steady, wobble = np.full(6, 100.0), np.array([1, -1, 2, -2, 0.5, -0.5])
    assert with_returns(result, steady, 107 + wobble).endswith("and learnt 7% [5%, 9%] faster.")
    assert with_returns(result, steady, 93 + wobble).endswith("and learnt 7% [5%, 9%] slower.")
    assert with_returns(result, steady, 101.8 + wobble).endswith("which among 4 rows could be chance.")
    assert with_returns(result, steady, 100 + wobble).endswith("between 2% slower and 2% faster.")
    assert with_returns(result, steady, 110 + 10 * wobble).endswith("steps of budget would resolve it.")
    for half, ratio in (107, 0.8), (93, 1.2):
        assert with_returns(result, steady, half + wobble, ratio).endswith("and the forks decide.")
        assert "decide" not in with_returns(result, steady, half + wobble, 1 / ratio)
    assert with_returns(result, wobble, 1 + 3 * wobble).endswith("an earlier checkpoint or longer forks.")
    for stalled in 10 * wobble, wobble - 100:
        verdict = with_returns(result, stalled, stalled + 7 + wobble[::-1])
        assert "faster" not in verdict and "changed the return by 7 [5.48, 8.52]" in verdict


def test_labels_stay_text_in_every_export(result, tmp_path):
    labelled = varkit.restate(result, labels=["gae_lambda=0.5==5%$x_1$"])
    for suffix, expected in ("tex", r"=5\%\$x\_1\$"), ("md", r"=5%\$x\_1\$"), ("csv", "'=5%"):
        varkit.export(labelled, path := tmp_path / f"table.{suffix}")
        assert expected in path.read_text() and "replicate" not in path.read_text()


def test_the_figure_has_a_panel_for_each_column_with_data(result):
    def titles(shown):
        return [ax.get_title() for ax in figures(shown)["assessment"].axes]

    assert titles(result) == ["variance ratio", "slope", "step gain ratio", "return gain", "cost"]
    assert "slope" not in titles(result.assign(slope=result["slope"] * np.nan))


def test_several_checkpoints_from_the_command_line(run, working_folder, capsys):
    flags = [f"--{key}={value}" for key, value in (SMALL | {"budget": 45_000}).items()]
    assert main(["assess", str(run / "checkpoints"), "--estimators", "gae_lambda=1", *flags]) == 0
    series = varkit.load("assess.nc")
    steps = [f"{x:,.0f}" for x in series["train_steps"].values]
    assert len(steps) == 2 and [row[0] for row in tables_of(series)[0].rows[::2]] == steps
    assert f"[{steps[1]}] gae_lambda=1: " in capsys.readouterr().out

    chosen = ["--reference", "gae_lambda=1", "--labels", "gae_lambda=1=Returns"]
    assert main(["summary", "assess.nc", *chosen]) == 0
    assert capsys.readouterr().out.count("Returns: Is the reference, with no bias found") == 2
    other = varkit.restate(series, "gae_lambda=1")
    ratios = (x["variance_ratio"].sel(stat="estimate").prod("estimator") for x in (series, other))
    assert np.prod(list(ratios), axis=0) == pytest.approx(1)
    assert len(figures(other)["assessment"].axes) == 5


def test_a_killed_assessment_resumes_to_the_same_numbers(run, tmp_path):
    def killed(name, done, total):
        if done > 0.6 * total:
            raise KeyboardInterrupt

    options = {"budget": 52_000, "estimators": ["gae_lambda=1"], "threads": 1}
    with pytest.raises(KeyboardInterrupt):
        varkit.assess(run, **options, out=tmp_path / "a.nc", progress=killed)
    assert list(tmp_path.glob(".varkit-unfinished/*/changes-0.npz"))
    resumed, whole = varkit.assess(run, **options, out=tmp_path / "a.nc"), varkit.assess(run, **options)
    xr.testing.assert_identical(resumed.drop_vars(TIMINGS), whole.drop_vars(TIMINGS))
    assert 0.8 * 52_000 < whole.attrs["simulator_steps"] < 52_000


def test_a_row_that_fails_in_its_forks_is_named(run):
    agent = varkit.load_agent(run)
    start = [policy.parameters.sum() for policy in (agent.policy, agent.previous_policy)]
    found = varkit.assess(agent, estimators=[Failing("nan", start)], **SMALL)
    assert text(found, "verdict", "Failing").endswith("diverged in 6 of 6 forks.")
    assert np.isnan(cell(found, "return_gain", "Failing").value)
    with pytest.raises(varkit.UsageError, match="object:Failing raised KeyError: 'gate'"):
        varkit.assess(agent, estimators=[Failing("raise", start)], **SMALL)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimators": []}, "name an estimator"),
        ({"estimators": ["capq"]}, "unknown estimator 'capq'; did you mean 'capg'"),
        ({"estimators": ["gae_lambda=0.95"]}, "changes nothing"),
        ({"estimators": [GAE]}, "give an object of it"),
        ({"estimators": [GAE(), GAE(0.5)]}, "two estimators are called GAE"),
        ({"reference": "folds=2"}, "no row is called 'folds=2'"),
        ({"labels": {"folds=4": "standard"}}, "a label of its own"),
        ({"budget": 3000}, "too small"),
        ({"steps": 100}, "less than one batch"),
    ],
)
def test_a_mistake_is_refused_before_the_work(run, options, message):
    with pytest.raises(varkit.UsageError, match=message):
        varkit.assess(run, **{"estimators": ["folds=4"]} | options)


def test_a_model_that_only_its_library_can_train_is_sent_to_a_trial():
    with pytest.raises(varkit.UsageError, match="only `trial` and `report` take"):
        varkit.assess(*KINDS["subclass"](), estimators=["gae_lambda=0.5"])
