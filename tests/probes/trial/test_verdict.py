"""The search and its verdict, on forks whose true gains are known."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import varkit
from tests.common import UNIT_GAUSSIAN, ActionIsReward
from varkit.probes.trial import probe
from varkit.probes.trial.diagnosis import USUAL, Check
from varkit.probes.trial.forks import KNOBS
from varkit.probes.trial.verdict import _named_faults
from varkit.updates.loop import Log, Trained

CURRENT = {"learning_rate": 1e-3, "gae_lambda": 0.95, "ent_coef": 0.0, "n_epochs": 4}


@dataclass
class Planted:
    """A fork's return is `gain` of its settings and its steps, plus skewed noise of its own."""

    gain: object
    noise: float = 1.0
    finishes: bool = True
    given, alternatives, defaults, run_in = {}, (), CURRENT, 0
    knobs = {key: KNOBS[key] for key in CURRENT}  # noqa: RUF012

    def train(self, simulator, forks, steps):
        trained = []
        for change, seed in forks:
            rng = np.random.default_rng([seed, *repr(change).encode()])
            mean = self.gain(CURRENT | change | {"steps": steps}) + self.noise * (1 - rng.exponential())
            log = Log(steps, [(0, mean, 1)] * self.finishes)
            log.update(20 * (CURRENT | change)["learning_rate"] ** 2, np.nan, np.nan)
            trained.append(Trained(UNIT_GAUSSIAN.with_parameters([0, mean, -20]), log))
        return trained

    def current(self, steps):
        return CURRENT | {"gamma": 0.99}

    def now(self, key, steps):
        return str(CURRENT.get(key))

    def checked(self, change):
        if change.keys() - CURRENT.keys():
            raise varkit.UsageError("it has no such setting")
        return change

    def batch_steps(self, change):
        return 1

    def cost(self, change):
        return ({**CURRENT, **change}["n_epochs"] + 4) / 8

    def readings(self, simulator, steps):
        return {}

    def side_by_side(self, simulator):
        return 100

    def notes(self, steps):
        return []


def trial(monkeypatch, forker, seed=0, **options):
    monkeypatch.setattr(probe, "forker_of", lambda *_: forker)
    return varkit.trial(UNIT_GAUSSIAN, ActionIsReward, steps=40, seeds=14, seed=seed, threads=1, **options)


def test_the_best_of_equal_candidates_is_seldom_recommended_and_its_interval_covers_zero(monkeypatch):
    candidates = [{"seed": k} for k in range(8)]
    results = [trial(monkeypatch, Planted(lambda _: 0.0), seed, candidates=candidates) for seed in range(100)]
    gains = np.array([x["gain"][x["confirmed"]].values[0] for x in results])
    assert sum(x.attrs["verdict"] == "change" for x in results) <= 5
    assert ((gains[:, 2] <= 0) & (gains[:, 3] >= 0)).sum() >= 90
    assert abs(gains[:, 0].mean()) < 3 * gains[:, 0].std() / 10
    # On the seeds that chose it, the same candidate looks better than it is.
    chosen = [(x["fork_return"][x["confirmed"]][0] - x["fork_return"][0])[:-14].mean() for x in results]
    assert np.mean(chosen) > 5 * np.std(chosen) / 10


def test_the_size_of_an_update_leads_the_search_far_past_a_notch(monkeypatch):
    def far(x):
        return -4 * abs(np.log(x["learning_rate"] / 0.005))

    monkeypatch.setitem(CURRENT, "learning_rate", 3e-5)
    result = trial(monkeypatch, Planted(far, 0.3))
    assert 0.0025 < json.loads(result.attrs["change"])["learning_rate"] < 0.01
    assert result.attrs["advice"].startswith("The updates are far too small. An update moves the policy by")
    assert set(result["trained_steps"].values[~result["confirmed"].values][1:]) <= {10, 5}


@pytest.mark.parametrize(("added", "keys"), [(10.0, 2), (1.0, 1)])
def test_winners_are_joined_unless_one_adds_little(added, keys, monkeypatch):
    forker = Planted(lambda x: 10.0 * (x["learning_rate"] > 1e-3) + added * (x["gae_lambda"] < 0.95), 0.05)
    change = json.loads(trial(monkeypatch, forker).attrs["change"])
    assert change["learning_rate"] > 1e-3 and len(change) == keys


def test_the_leader_loses_a_part_that_does_harm(monkeypatch):
    forker = Planted(lambda x: 10.0 * (x["ent_coef"] == 0.123) - 2 * (x["gae_lambda"] != 0.95), 0.05)
    forker.alternatives = [{"ent_coef": 0.123, "gae_lambda": 0.5}]
    assert json.loads(trial(monkeypatch, forker).attrs["change"]) == {"ent_coef": 0.123}


def test_allowing_for_noise_keeps_useless_settings_out_of_the_leader(monkeypatch):
    def useless():
        forker = Planted(lambda x: 2.0 * (x["learning_rate"] > 1e-3))
        results = (trial(monkeypatch, forker, seed) for seed in range(12))
        return sum(x["candidate"][x["confirmed"]].item().count(",") for x in results)

    monkeypatch.setitem(CURRENT, "learning_rate", 3e-5)
    allowing = useless()
    monkeypatch.setattr("varkit.probes.trial.search._noise", lambda _: 0)
    assert allowing < useless()


@pytest.mark.parametrize(("lead", "named"), [(8, ["Rewards", USUAL]), (2, [USUAL])])
def test_a_cause_is_named_before_common_practice_unless_its_remedy_did_little(lead, named):
    both, forks = {"norm_obs": True, "norm_reward": True}, SimpleNamespace(forker=Planted(None), steps=1)
    cause = Check("Rewards", "", "Too large.", [{"norm_reward": True}], lead=lead)
    checks = [cause, Check(USUAL, "", "Lacking.", [both], lead=10)]
    assert [x.name for x in _named_faults(checks, forks, both)] == named


def test_a_change_that_wins_only_a_short_trial_is_not_recommended(monkeypatch):
    forker = Planted(lambda x: (x["gae_lambda"] < 0.95) * (20 - x["steps"]), 0.1)
    result = trial(monkeypatch, forker)
    assert "gae_lambda" in result["candidate"][result["confirmed"]].item()
    assert (result.attrs["verdict"], result.attrs["change"]) == ("keep", "{}")


@pytest.mark.parametrize(
    ("speedup", "max_cost", "verdict"), [(1.5, 1.5, "keep"), (3.0, 1.5, "change"), (1.5, 2.0, "change")]
)
def test_a_slow_change_must_also_win_at_equal_time(speedup, max_cost, verdict, monkeypatch):
    forker = Planted(lambda x: x["steps"] * (speedup if x["n_epochs"] == 12 else 1))
    result = trial(monkeypatch, forker, candidates=["n_epochs=12"], max_cost=max_cost)
    assert result.attrs["verdict"] == verdict and "about 2 times as long" in result.attrs["advice"]
    assert ("At equal time it gained" in result.attrs["advice"]) is (max_cost < 2)
    gain = result["confirmed_gain"].sel(candidate="n_epochs=12", stat="estimate")
    assert gain == pytest.approx((20 if max_cost < 2 else 40) * speedup - 40, abs=1.5)


@pytest.mark.parametrize(
    ("level", "loss", "verdict", "words"),
    [
        (0, 5, "keep", "Keep your settings. Over"),
        (100, 0.01, "keep", "Keep your settings. Over"),
        (0, 0.01, "unknown", "Keep your settings, or try 56 seeds."),
    ],
)
def test_without_a_confirmed_gain_nothing_is_recommended(monkeypatch, level, loss, verdict, words):
    forker = Planted(lambda x: level - loss * (x["n_epochs"] == 1))
    result = trial(monkeypatch, forker, candidates=["n_epochs=1"])
    assert (result.attrs["verdict"], result.attrs["recommendation"]) == (verdict, "{}")
    assert words in result.attrs["advice"]


def test_a_spare_budget_buys_fresh_episodes_and_few_give_the_start_no_limits(monkeypatch):
    forker = Planted(lambda _: 0.0)
    ample, tight = (trial(monkeypatch, forker, candidates=["n_epochs=1"], budget=x) for x in (10**6, 1600))
    assert tight.attrs["simulator_steps"] <= 1600 and tight["start_return"].sel(stat="low").isnull()
    assert 2500 < ample.attrs["simulator_steps"] < 3000
    assert ample["start_return"].sel(stat="se") == pytest.approx(500**-0.5, rel=0.15)


def test_a_bound_is_claimed_only_for_the_changes_that_it_covers(monkeypatch):
    searched = trial(monkeypatch, Planted(lambda _: 100.0))
    assert searched.attrs["verdict"] == "keep"
    assert searched.attrs["advice"].endswith("ran for only 10 steps, which does not rule them out.")
    both = trial(monkeypatch, Planted(lambda _: 100.0), candidates=["n_epochs=1", "n_epochs=2"])
    assert both.attrs["advice"].endswith("for the rest.") and (both["gain"].sel(stat="high") < 10).all()


def test_forks_that_finish_no_episode_cannot_rule_a_gain_out(monkeypatch):
    forker = Planted(lambda _: 100.0, finishes=False)
    assert trial(monkeypatch, forker, candidates=["n_epochs=1"]).attrs["verdict"] == "unknown"


@given(st.sampled_from(sorted(KNOBS)), st.floats(0, 1), st.sampled_from([-1, -0.5, 0.75, 1]))
def test_a_knob_stays_within_its_limits_and_turns_the_way_that_it_is_told(key, place, notches):
    knob = KNOBS[key]
    size = knob.least * (knob.most / knob.least) ** place
    value = knob.turned(1 - size if knob.from_one else size, 0)
    turned = knob.turned(value, notches)
    assert 0 <= turned <= (1 if knob.from_one else knob.most)
    assert (turned - value) * notches >= 0
