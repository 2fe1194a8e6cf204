"""Long work on a Python environment moves to other processes."""

from contextlib import nullcontext

import pytest
import xarray as xr

import varkit
from tests.common import UNIT_GAUSSIAN, Walk
from varkit.probes import runner


@pytest.mark.parametrize(
    ("probe", "options"),
    [(varkit.decompose, {"budget": 6000}), (varkit.compare, {"replicates": 30, "episodes": 4})],
)
def test_it_changes_no_number_and_short_work_stays(probe, options, monkeypatch):
    orders = []

    def elsewhere(work, items):
        orders.extend(items)
        return map(work, items)

    def measured():
        return probe(UNIT_GAUSSIAN, Walk, horizon=3, threads=2, **options).drop_vars(
            "fit_seconds", errors="ignore"
        )

    monkeypatch.setattr("varkit.studies.cluster.workers", lambda _: nullcontext(elsewhere))
    monkeypatch.setattr(runner, "WORTH_SPREADING", float("inf"))
    here = measured()
    assert not orders
    monkeypatch.setattr(runner, "WORTH_SPREADING", 0)
    xr.testing.assert_identical(measured(), here)
    assert len(orders) > 2
