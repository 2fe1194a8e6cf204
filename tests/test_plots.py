import numpy as np
import pytest

import varkit
from varkit.plots import figures, panels
from varkit.plots.intervals import draw_intervals
from varkit.tables import tables_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_an_unresolved_estimate_is_drawn_at_its_upper_limit():
    _, ((ax,),) = panels()
    draw_intervals(ax, ["a", "b", "c"], {"": [[10, 1, 8, 12], [-0.5, 1, -2, 0.25], [0, 0, 0, 0]]})
    hollow = [line for line in ax.lines if line.get_marker() == "v" and len(line.get_ydata())]
    assert [line.get_ydata().tolist() for line in hollow] == [[0.25]]
    assert ax.get_yscale() == "log"
    assert ax.get_ylim()[0] < 0.25
    assert [text.get_text() for text in ax.texts] == ["0"]
    assert "unresolved" in ax.get_legend_handles_labels()[1][-1]


def test_an_unresolved_estimate_is_named_in_tables(terms):
    changed = terms.copy(deep=True)
    changed["variance"].loc["return", "none", "state"] = [-1, 1, -3, 2]
    assert tables_of(changed)[0].rows[0][-1] == "unresolved [-3, 2]"


def test_each_figure_is_written_as_png_and_pdf(tmp_path, batches):
    paths = varkit.plot(batches, tmp_path)
    assert {path.stem for path in paths} == {"estimators", "gae-lambda", "cosine-by-batch"}
    assert {path.read_bytes()[1:4] for path in paths} == {b"PNG", b"PDF"}


def test_every_figure_labels_its_axes_and_keeps_room_for_them(finished_run, terms, batches):
    over_training = varkit.store.series({0: terms, 1: terms.assign_attrs(train_steps=9000)})
    for result in varkit.load(finished_run), terms, batches, over_training:
        for name, figure in figures(result).items():
            figure.draw_without_rendering()
            assert figure.axes[0].get_ylabel(), name
            assert sum(np.prod(ax.get_position().size) for ax in figure.axes) > 0.3, name


def test_variance_is_never_drawn_without_bias_and_scale(batches):
    labels = " ".join(ax.get_ylabel() for ax in figures(batches)["estimators"].axes)
    assert all(word in labels for word in ("variance", "bias", "slope"))
