import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import varkit
from varkit.plots import figures
from varkit.results import store
from varkit.stats.estimate import Estimate
from varkit.stats.seeds import bootstrap, interquartile_mean

RETURNS = np.random.default_rng(0).normal([[[0]], [[5]]], 1, (2, 8, 30))


def study(**labels):
    coords = {"folds": [1, 4], "seed": range(8), "iteration": range(1, 31)}
    variables = {
        "episode_return": (list(coords), RETURNS, {"units": "reward"}),
        "kl": (list(coords), RETURNS**2),
    }
    result = xr.Dataset(variables | {"status": (["folds", "seed"], np.full((2, 8), "complete"))}, coords)
    return result.expand_dims(labels).assign_attrs(store.attributes("study", {}, 0))


def test_the_summary_matches_scipy():
    summary, scores = varkit.summarize(study()).sel(folds=4), RETURNS.mean(axis=-1)
    assert summary["mean"][0] == pytest.approx(scores[1].mean())
    assert summary["std"] == pytest.approx(scores[1].std(ddof=1))
    assert summary["iqm"][0] == pytest.approx(stats.trim_mean(scores[1], 0.25))
    paired = stats.ttest_rel(scores[1], scores[0]).confidence_interval()
    assert summary["difference"][2:].values == pytest.approx(paired, abs=0.1 * (paired.high - paired.low))


@pytest.mark.parametrize("statistic", [lambda x: x.mean(axis=-1), interquartile_mean])
def test_intervals_from_five_seeds_cover(statistic):
    found = Estimate.of([bootstrap(x, statistic) for x in np.random.default_rng(0).normal(size=(500, 5))])
    assert 0.92 < np.mean((found.low < 0) & (found.high > 0)) < 0.99


def test_labels_stay_text_in_every_export(tmp_path):
    summary = varkit.summarize(study(cell=["=1+1 | <b>\\input{x}_"]))
    for suffix in "csv", "md", "tex":
        varkit.export(summary, tmp_path / f"a.{suffix}")
    frame = pd.read_csv(tmp_path / "a.csv")
    assert frame["cell"].str.startswith("'=").all()
    assert frame.query("variable == 'mean'")["estimate"].values == pytest.approx(RETURNS.mean(axis=(1, 2)))
    assert r"\| \<b\>\\input" in (tmp_path / "a.md").read_text()
    assert r"\textbackslash{}input\{x\}\_" in (tmp_path / "a.tex").read_text()


def test_a_study_is_drawn_in_facets_with_bands():
    figure = figures(study(env=["a", "b"]))["learning-curves"]
    assert [ax.get_title() for ax in figure.axes] == ["a", "b"]
    assert figure.axes[1].lines[1].get_ydata() == pytest.approx(RETURNS[1].mean(axis=0))
    assert len(figure.axes[1].collections) == 2
