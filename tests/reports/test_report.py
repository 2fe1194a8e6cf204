import html
import re
import time
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformReward
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.env_util import make_vec_env

import varkit
from tests.common import UNIT_GAUSSIAN, Walk
from tests.exact import Case, Skewed
from tests.probes.trial.common import TASK, saved
from varkit.cli import main
from varkit.episodes.streams import Batching
from varkit.problems import tabular
from varkit.reports.answers import action_baseline, best_lambda, critic, useful_batch
from varkit.reports.evidence import Evidence
from varkit.results.formatting import number

PAYLOAD = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    agent = replace(Case(tabular()).agent, name=PAYLOAD, notes=(PAYLOAD,), batch_steps=50)
    return varkit.report(agent, out=tmp_path_factory.mktemp("report") / "page.html", budget=200_000)


@pytest.fixture
def undrawn(monkeypatch):
    """Rendering the figures takes most of a small report's time."""
    monkeypatch.setattr("varkit.reports.page._image", lambda figure: {"width": 1, "data": ""})


def test_the_page_is_whole_and_its_text_is_escaped(report):
    page = report.paths[0].read_text()
    assert "<script" not in page
    assert page.count("&lt;script&gt;") == 4
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert all("<img" in section for section in page.split("<h3")[1:])
    assert [varkit.load(path).attrs["kind"] for path in report.paths[1:]] == ["decompose", "compare"]
    assert sum(x.attrs["simulator_steps"] for x in (report.terms, report.batches)) <= 200_000


def test_the_answers_agree_with_the_exact_values(report):
    case = Case(tabular())
    truth = case.truth(report.terms, parts=False)
    assert truth["share"][1, 1].argmax() == 0
    assert report.answers[0].sentence.startswith("Mainly from trajectories")
    assert report.answers[1].sentence.startswith("Yes")
    low, high = map(float, re.search(r"\[([\d.]+)%, ([\d.]+)%\]", report.answers[2].sentence).groups())
    assert abs((low + high) / 2 - 100 * truth["removed"][1, -1, 4]) < high - low
    assert all("[" in answer.sentence for answer in report.answers[:5])


def test_a_gain_of_rounding_errors_is_called_nothing(report):
    terms = report.terms.copy(deep=True)
    terms["removed"].loc["gae", "action", "state"] = [0, 5e-16, -1e-15, 1e-15]
    answer = action_baseline(Evidence(Case(tabular()).agent, terms, "", report.batches))
    assert "found nothing" in answer.sentence and "found nothing" not in report.answers[2].sentence


@pytest.mark.parametrize(("limit", "opening"), [(0.001, "No: "), (0.3, "Cannot tell: ")])
def test_a_narrow_interval_around_zero_is_an_answer(report, limit, opening):
    terms = report.terms.copy(deep=True)
    terms["removed"].loc["return", "critic", "none"] = [0, limit / 2, -limit, limit]
    assert critic(Evidence(Case(tabular()).agent, terms, "", report.batches)).sentence.startswith(opening)


def test_a_critic_that_a_refit_would_much_improve_gets_no_plain_yes(report):
    terms = report.terms.copy(deep=True)
    terms["removed"].loc["return", "state", "critic"] = [0.54, 0.02, 0.5, 0.58]
    answer = critic(Evidence(Case(tabular()).agent, terms, "", report.batches))
    assert answer.sentence.startswith("Only in part: ")


def test_an_unresolved_gain_of_a_better_critic_is_given_by_its_limits(report):
    terms = report.terms.copy(deep=True)
    terms["removed"].loc["return", "state", "critic"] = [0.1, 0.1, -0.1, 0.3]
    answer = critic(Evidence(Case(tabular()).agent, terms, "", report.batches))
    assert "a refitted critic would remove between -10% and 30%" in answer.sentence


def test_a_negative_estimate_of_the_squared_bias_gives_no_impossible_error(report):
    batches = report.batches.copy(deep=True)
    variance = batches["gae_variance"].sel(gae_lambda=0.0)
    batches["gae_variance"].loc[{"gae_lambda": 0.0}] = variance / 1000
    batches["gae_bias2"].loc[{"gae_lambda": 0.0}] = [-2, 2, -6, 2]
    batches["gae_mse"].loc[{"gae_lambda": 0.0}] = [-2, 2, -2, 2]
    batches["gae_mse_removed"].loc[{"gae_lambda": 0.0}] = [1.01, 0.1, 0.76, 1.01]
    answer = best_lambda(Evidence(Case(tabular()).agent, report.terms, "", batches))
    assert answer.sentence.startswith("A lambda of 0, which removes at least 76% of the error")
    _, variance, _, mse, *_ = answer.table.rows[0]
    assert mse.split(",")[0] == variance.split(",")[0]


def test_a_gsde_model_gets_the_verdict_and_its_own_variance(tmp_path, undrawn, monkeypatch):
    monkeypatch.setattr("varkit.probes.trial.probe.LONGER", 1)
    options = {"n_steps": 16, "policy_kwargs": {"net_arch": [4]}, "use_sde": True, "seed": 0}
    model = A2C(
        "MlpPolicy", make_vec_env(Walk, 16, wrapper_class=partial(TimeLimit, max_episode_steps=4)), **options
    )
    result = varkit.report(model, Walk, horizon=4, out=tmp_path / "page.html", budget=40_000, threads=1)
    assert (result.terms, len(result.answers)) == (None, 1) and "A2C.load" in result.code
    assert [x.name for x in result.paths[1:]] == ["page-compare.nc", "page-trial.nc"]
    model.save(tmp_path / "model.zip")
    saved = varkit.report(
        tmp_path / "model.zip", Walk, horizon=4, out=tmp_path / "zip.html", budget=5000, threads=1
    )
    assert "give the live model" in saved.verdict and "own batch gradient, on 16 streams" in saved.html


def test_a_bare_policy_gets_no_advice(report):
    assert (report.recommendation, report.trial) == ({}, None)
    assert "nothing could be tried" in report.verdict and "bare policy" in report.verdict


def test_the_page_leads_with_a_confirmed_change_that_sb3_takes_as_it_is(tmp_path):
    path = saved(PPO, tmp_path, learning_rate=5e-4, batch_size=64, n_epochs=2)
    result = varkit.report(path, TASK, out=tmp_path / "page.html", budget=200_000, threads=1, gamma=0.5)
    assert result.recommendation["learning_rate"] > 1e-3 and "gamma" not in result.recommendation
    assert result.trial["gain"].sel(stat="low")[result.trial["confirmed"]].item() > 0
    assert result.verdict.startswith("The updates are far too small") and "(now 0.0005)" in result.verdict
    assert result.html.index("PPO.load(path, env, ") < result.html.index("<img") < result.html.index("<h2")
    assert re.search(r"What is wrong.</b> The updates.*\n.*What to do.</b> (Set|Normalise)", result.html)
    assert "<b>The updates are far too small.</b> The advice includes its remedy." in result.html
    assert [varkit.load(x).attrs["kind"] for x in result.paths[1:]] == ["decompose", "compare", "trial"]
    assert sum(x.attrs["simulator_steps"] for x in (result.terms, result.batches, result.trial)) <= 200_000
    exec(result.code, names := {"path": path, "env": make_vec_env(TASK, 4)})
    for model in names["model"], PPO.load(path, gymnasium.make(TASK), **result.recommendation):
        assert model.lr_schedule(1) == result.recommendation["learning_rate"]


@pytest.mark.parametrize("budget", [60_000, 160_000], ids=["no trial", "a trial"])
def test_a_return_that_contradicts_the_agents_record_comes_first(budget, tmp_path, capsys, undrawn):
    paid = make_vec_env(lambda: TransformReward(gymnasium.make(TASK), lambda reward: reward + 50), 4)
    A2C("MlpPolicy", paid, n_steps=32, policy_kwargs={"net_arch": [8]}).learn(512).save(
        tmp_path / "model.zip"
    )
    flags = f"{tmp_path / 'model.zip'} --env {TASK} --threads 1"
    assert main(f"report {flags} --budget {budget} --out {tmp_path / 'page.html'}".split()) == 0
    assert capsys.readouterr().out.lstrip().startswith("This agent returns")
    paragraphs = re.findall("<p[^>]*>([^<]*)", (tmp_path / "page.html").read_text())
    assert [index for index, text in enumerate(paragraphs) if "This agent returns" in text] == [0]
    if budget > 100_000:
        assert varkit.load(tmp_path / "page-trial.nc").attrs["advice"].startswith("This agent returns")
        assert (
            main(f"trial {flags} --try gamma=0.5 --steps 128 --seeds 6 --out {tmp_path / 't.nc'}".split())
            == 0
        )
        out = capsys.readouterr().out
        assert out.lstrip().startswith("This agent returns") and out.count("This agent returns") == 1


def test_a_wild_setting_is_named_before_any_probe_runs(tmp_path, monkeypatch):
    monkeypatch.delattr("varkit.reports.evidence.run")
    with pytest.raises(varkit.UsageError, match=r"learning_rate=1e\+30'` the agent diverges"):
        varkit.report(saved(PPO, tmp_path), TASK, out=tmp_path / "page.html", settings="learning_rate=1e30")


def test_a_budget_too_small_for_a_trial_goes_to_the_other_answers(tmp_path, undrawn):
    result = varkit.report(saved(PPO, tmp_path), TASK, out=tmp_path / "page.html", budget=60_000)
    assert result.recommendation == {} and "needs a budget of about" in result.verdict
    assert result.terms.attrs["simulator_steps"] + result.batches.attrs["simulator_steps"] > 50_000


def test_a_harmful_critic_is_called_so(tmp_path, undrawn):
    agent = replace(Case(tabular()).agent, critic=Skewed(tabular(), -2.0).predict)
    answers = varkit.report(agent, out=tmp_path / "page.html", budget=40_000).answers
    assert answers[1].sentence.startswith("No, it does harm")


def test_an_environment_that_cannot_be_restored_still_gets_the_batch_answers(tmp_path):
    class Clocked(Walk):
        def step(self, action):
            return np.zeros(1, np.float32), float(action[0]) + time.perf_counter() % 1e-3, False, False, {}

    result = varkit.report(UNIT_GAUSSIAN, Clocked, horizon=3, out=tmp_path / "page.html", budget=10_000)
    assert result.terms is None
    assert ["Cannot tell at any budget" in answer.sentence for answer in result.answers] == [1, 0, 1, 0, 0, 0]
    assert "The agent gives no gamma" in result.paths[0].read_text()


def test_an_earlier_report_is_not_overwritten(report):
    with pytest.raises(varkit.UsageError, match="exists"):
        varkit.report(Case(tabular()).agent, out=report.paths[0])


def test_a_reward_that_was_never_found_is_all_that_the_report_says(tmp_path):
    class Barren(Walk):
        def step(self, action):
            return np.zeros(1, np.float32), 0.0, False, False, {}

    result = varkit.report(UNIT_GAUSSIAN, Barren, horizon=3, out=tmp_path / "page.html", budget=10_000)
    assert all(
        re.match(r"Cannot tell. No reward was seen in [\d,]+ ep", x.sentence) for x in result.answers[:5]
    )
    assert result.batches["variance"].sel(stat="high").min() == np.inf
    assert result.episode_return == "0 (no interval)"
    assert not re.search(r"\b(inf|nan)\b", re.sub('src="[^"]*"', "", result.html))


@pytest.mark.parametrize(
    ("noise_scales", "ceiling", "words"),
    [
        ((1, 2, 3), 1, "fewer than 10 steps, the smallest batch that was considered."),
        ((3, 20, 300), 1, "takes under 10 steps [under 10, 100]."),
        ((3, 300, 3e9), 1, "takes about 100 steps [under 10, no upper limit]."),
        ((300, 3000, 30_000), 1, "takes about 1,000 steps [100, 10,000]."),
        ((300, 3e9, 3e10), 1, "takes at least 100 steps, and the bias may put it out of reach."),
        ((3, 3e9, 3e10), 1, "The bias may keep every batch below 0.5."),
        ((1, 2, 3), 0.4, "No batch of up to 1,000,000 steps reaches 0.5, because of the bias."),
    ],
)
def test_an_end_of_the_grid_of_batches_is_only_a_bound(noise_scales, ceiling, words):
    """With a noise scale of B, the cosine is 0.5 at B / 3 steps."""
    sizes = np.logspace(1, 6, 51)
    high, value, low = (ceiling / np.sqrt(1 + scale / sizes) for scale in noise_scales)
    assert useful_batch(sizes, varkit.Estimate(value, 0.1, low, high)).endswith(words)


def test_the_report_rests_on_the_agents_streams(tmp_path, undrawn):
    agent = replace(Case(tabular()).agent, batching=Batching(2, 3))
    result = varkit.report(agent, out=tmp_path / "page.html", budget=40_000, batch_steps=8)
    page, own = result.paths[0].read_text(), number(float(result.batches["own_variance"][0]))
    assert "2 streams of 4 steps, advantages centred" in page
    assert "cuts its advantages every 4 steps and centres them" in page
    (row,) = (row for row in result.answers[3].table.rows if "own" in row[0])
    assert row[1].startswith(f"{own} [")
    with pytest.raises(varkit.UsageError, match="not n_steps x 2 streams"):
        varkit.report(agent, out=tmp_path / "other.html", batch_steps=7)


def test_a_notebook_gets_the_whole_page_in_a_frame_and_a_terminal_one_line(report):
    (framed,) = re.fullmatch(
        r'<iframe sandbox [^<>]* srcdoc="([^"<>]*)"></iframe>', report._repr_html_()
    ).groups()
    assert html.unescape(framed).replace("about:srcdoc", "") == report.paths[0].read_text()
    assert "`n_steps=`" in report.html
    assert (
        repr(report) == f"<Report in {report.paths[0]}: return {report.episode_return}, recommendation {{}}>"
    )
