"""The Python examples in the docs, run as they stand."""

import re
from inspect import ismodule
from math import hypot, inf
from pathlib import Path
from pkgutil import resolve_name

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import varkit
from tests.common import SMALL_RUN
from tests.exact import Case
from varkit.cli import main
from varkit.cli.parser import build_parser
from varkit.config.settings import train_config
from varkit.config.validation import read_toml
from varkit.probes import catalog
from varkit.problems import tabular
from varkit.studies import read_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def listed(page):
    """The names in the first column of a page's tables."""
    cells = re.findall(r"^\| (`[^|]*)", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    return set(re.findall(r"`(\w+)`", "".join(cells)))


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    def run(page, old="", new=""):
        monkeypatch.chdir(tmp_path)
        exec("\n".join(blocks(page, "python")).replace(old, new), names := {"__name__": "builtins"})
        return names

    return run


def test_a_users_own_baseline_and_estimator(run_page):
    names = run_page("estimators.md")
    assert (names["verdict"].verdict, names["biased"].verdict) == ("unbiased", "biased")
    assert names["run"]["episode_return"][-1] > names["run"]["episode_return"][0]
    ratio = names["table"]["variance_ratio"].sel(estimator="mine", versus="none")
    printed = re.search(r"^ {4}(0\.\d+)$", (ROOT / "docs/estimators.md").read_text(), re.MULTILINE)
    assert ratio.sel(stat="low") < float(printed[1]) < ratio.sel(stat="high") < 1


@pytest.mark.usefixtures("undrawn")
def test_the_tutorial_gets_from_an_idea_to_a_table(run_page, tmp_path):
    """At the least budget, so only the variance is resolved."""
    result = run_page("tutorial.md", "budget=600_000", "budget=150_000")["result"]
    printed = re.search(r"^Gated +(\w+) +([\d.]+)", blocks("tutorial.md", "text")[0], re.MULTILINE)
    ratio = result["variance_ratio"].sel(estimator="Gated")
    assert abs(ratio.sel(stat="estimate") - float(printed[2])) < 4 * ratio.sel(stat="se")
    assert ratio.sel(stat="high") < 1 and result["bias"].sel(estimator="Gated") == printed[1]
    assert "(ours)" in (tmp_path / "table.tex").read_text() and (tmp_path / "figures/assessment.pdf").exists()


@pytest.mark.usefixtures("undrawn")
def test_the_three_terms_are_read_rightly(run_page, tmp_path):
    names = run_page("terms.md")
    low, high = (names["plain"]["variance"].sel(stat=x).to_pandas() for x in ("low", "high"))
    assert low["action"]["none"] > high["action"]["critic"]
    assert names["gain"].sel(baseline="state", stat="low") > 0
    assert high["action"]["ideal-state"] < low["trajectory"]["none"]
    assert high["trajectory"]["none"] < low["action"]["none"]
    assert abs(names["gain"].sel(baseline="ideal-state", stat="estimate") - 0.45) < 0.1
    assert (tmp_path / "terms-figures/terms.png").exists()


def test_the_recipe_for_a_study_of_estimators(working_folder):
    for name, language in ("mine.py", "py"), ("estimators.toml", "toml"):
        (working_folder / name).write_text(*blocks("recipes.md", language))
    assert main(["sweep", "estimators.toml", "--workers", "2"]) == 0
    out = working_folder / "runs/estimators"
    assert "mine:Clipped" in (out / "summary.tex").read_text()
    assert {"final-return", "variance-and-bias"} <= {path.stem for path in out.glob("figures/*.pdf")}


def test_the_recipes(run_page, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "_registered", {})
    names = run_page("recipes.md")
    assert names["own"]["own_variance"].sel(stat="low") > 0
    assert names["callback"].result["train_steps"].values.tolist() == [0, 256]
    assert names["per_k"]["variance"].sel(stat="estimate").idxmin() == "same-batch"
    assert names["per_k"]["slope"].sel(estimator="same-batch", stat="high") < 1
    assert r"\toprule" in (tmp_path / "per-k.tex").read_text()
    assert (tmp_path / "per-k-figures/estimators.pdf").exists()
    assert varkit.load(tmp_path / "terms.nc").attrs["simulator_steps"] > 50_000
    ours, theirs = names["length"]["mean"].values, names["per_k"]["episode_length"].values
    assert abs(ours[0] - theirs[0]) < 4 * hypot(ours[1], theirs[1])

    curves = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    low, variance, high = (curves.Scalars(f"noise/variance{x}")[-1] for x in ("_low", "", "_high"))
    assert variance.step == 15 * 512 and 0 < low.value < variance.value < high.value < inf
    assert names["noise"]["variance_ratio"].sel(stat="high") < 1 and not names["noise"].attrs["means_differ"]
    assert names["noise"]["block"].values.tolist() == ["tokens", "places", "block", "head"]
    assert (tmp_path / "noise-figures/paired-noise.png").exists()


def test_the_meters_page_has_every_recorded_value(run_page, tmp_path):
    names = run_page("meter.md")
    assert names["result"]["variance"].sel(stat="low") < 3 < names["result"]["variance"].sel(stat="high")
    assert names["callback"].result["train_steps"].values.tolist() == [256, 512]
    (meter := varkit.NoiseMeter(names["mean"])).add(names["losses"], names["losses"])
    assert {name.removesuffix("_by_block") for name in meter.result()} <= listed("meter.md")


def test_the_trial(run_page):
    assert run_page("trials.md")["gain"].sel(stat="low") > 0


@pytest.mark.usefixtures("in_process")
def test_the_glossary_has_every_recorded_value(finished_run, tmp_path):
    problem = tabular()
    study = varkit.sweep(SMALL_RUN | {"grid": {"folds": [1, 2]}}, tmp_path, workers=1)
    terms = varkit.decompose(problem.policy, problem.name, budget=10_000)
    batches = dict(varkit.compare(Case(problem).agent, replicates=30, n_steps=5))
    batches |= varkit.compare(
        finished_run, replicates=30, episodes=4, folds=[], changes=["gae_lambda=0"]
    ).data_vars
    trial = varkit.trial(finished_run, candidates=["folds=1"], steps=208, seeds=6, budget=20_000)
    assert {*study, *varkit.summarize(study), *trial, *terms, *batches} == listed("glossary.md")


def test_the_reference_has_every_public_name():
    names = re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    for name in varkit.__all__:
        members = [x for x in names if x.startswith(f"varkit.{name}.")]
        assert members if ismodule(getattr(varkit, name)) else f"varkit.{name}" in names, name
    assert all(map(resolve_name, names))


def test_the_config_files(tmp_path):
    path = tmp_path / "example.toml"
    for text, runs in zip(blocks("studies.md", "toml"), (10, 30), strict=True):
        path.write_text(text)
        assert len(read_study(path).runs) == runs
    path.write_text(*blocks("command-line.md", "toml"))
    assert train_config(read_toml(path)).batch_steps == 50_000


def test_every_command_parses():
    commands = [
        x for page in PAGES for x in re.findall(r"^ {4}varkit ([^#\n]+)", page.read_text(), re.MULTILINE)
    ]
    assert len(commands) > 10
    for command in commands:
        assert build_parser().parse_args(command.split()).command == command.split()[0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]
