"""What earlier releases stored opens whole, and resumes to the numbers that those releases reach."""

import json
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import varkit
from tests.common import unpack
from tests.stored.make import FIRST_RUNS, LATER_RUNS, LQG, OWN_STUDY, own_estimators
from varkit.plots import figures

RUNS = [("fb208a1", name) for name in FIRST_RUNS] + [("51478e6", name) for name in LATER_RUNS]
FIRST_RESULTS = ["decompose", "compare", "summary"]
LATER_RESULTS = [*FIRST_RESULTS, "estimators", "trial", "meter", "rollouts"]
RESULTS = [("fb208a1", name) for name in FIRST_RESULTS] + [("51478e6", name) for name in LATER_RESULTS]
COMMITS = ["fb208a1", "51478e6"]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    for commit in COMMITS:
        unpack(Path(__file__).with_name(f"{commit}.tar.xz"), folder / commit)
    return folder


def assert_whole(opened, path):
    """Every variable and attribute that plain xarray finds in the file is there, with its values."""
    stored = xr.load_dataset(path)
    for name, variable in stored.variables.items():
        xr.testing.assert_equal(opened[name].variable, variable)
        for key, value in variable.attrs.items():
            np.testing.assert_equal(opened[name].attrs[key], value)
    assert stored.attrs.keys() <= opened.attrs.keys()


@pytest.mark.parametrize(("commit", "name"), RESULTS)
def test_a_result_opens_whole_prints_and_draws(unpacked, commit, name, tmp_path):
    path = unpacked / commit / "results" / f"{name}.nc"
    result = varkit.load(path)
    assert_whole(result, path)
    varkit.export(result, tmp_path / "tables.md")
    assert "|---" in (tmp_path / "tables.md").read_text()
    if name != "summary":
        assert figures(result)


@pytest.mark.parametrize(("commit", "name"), RUNS)
def test_a_half_done_run_resumes_to_the_same_numbers(unpacked, commit, name, working_folder):
    stored = unpacked / commit
    expected = json.loads((stored / "runs.json").read_text())[name]
    shutil.copy(stored / "stored_estimator.py", working_folder)
    folder = shutil.copytree(stored / "unfinished" / name, working_folder / "run")
    before = varkit.load(folder)
    assert before.sizes["iteration"] == 2

    resumed = varkit.train(**expected["options"], out=folder)

    finished = varkit.load(stored / "finished" / name)
    assert_whole(finished, stored / "finished" / name / "run.nc")
    for variable in finished.data_vars:
        # The timings show that the first two iterations were taken from the folder, and not run again.
        np.testing.assert_array_equal(resumed[variable][:2], before[variable])
        if not variable.endswith("seconds"):
            np.testing.assert_allclose(resumed[variable], finished[variable], 2e-3, 1e-5, err_msg=variable)
    observations = np.float32(expected["observations"])
    for run in folder, stored / "finished" / name:
        outputs = varkit.load_agent(run).policy.outputs(observations)
        np.testing.assert_allclose(outputs, expected["outputs"], rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("commit", COMMITS)
def test_a_study_gives_the_means_that_its_release_gave(unpacked, commit):
    study = varkit.load(unpacked / commit / "study")
    assert (study["status"] == "complete").all()
    summary, stored = varkit.summarize(study), xr.load_dataset(unpacked / commit / "results/summary.nc")
    for name in {"mean", "iqm", "variance", "compare_variance"} & set(stored):
        ours, theirs = (x[name].sel(stat="estimate") for x in (summary, stored))
        xr.testing.assert_allclose(ours, theirs)


@pytest.mark.parametrize("commit", COMMITS)
def test_a_study_resumes_and_keeps_what_it_had(unpacked, commit, tmp_path, in_process):
    folder = shutil.copytree(unpacked / commit / "study", tmp_path / "study")
    before = varkit.load(folder)
    run = min(folder.glob("runs/*"))
    for path in run / "run.nc", run / "checkpoints/000002.npz":
        path.unlink()
    kept = {path: path.read_bytes() for path in folder.glob("runs/*/probes/*.nc")}

    after = varkit.sweep(unpacked / commit / "study.toml", folder, workers=1)

    assert len(list(folder.glob("runs/*"))) == 4
    assert {path: path.read_bytes() for path in folder.glob("runs/*/probes/*.nc")} == kept
    for name in "episode_return", "kl", "variance", "compare_variance":
        xr.testing.assert_allclose(after[name], before[name], rtol=2e-3)


@pytest.fixture
def own_work(working_folder, monkeypatch):
    unpack(Path(__file__).with_name("51478e6-own.tar.xz"), working_folder)
    monkeypatch.syspath_prepend(working_folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def edit(module, old, new):
    """And forget the modules, as a new process would."""
    file = Path(f"{module}.py")
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    for name in "weighing", "factors", "shifts":
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["named", "object", "baseline", "holding"])
def test_a_run_with_the_users_estimator_resumes_unless_that_was_edited(own_work, name):
    before = varkit.load(f"unfinished/{name}")
    resumed = varkit.train(**LQG, estimator=own_estimators()[name], out=f"unfinished/{name}")
    np.testing.assert_array_equal(resumed["fit_seconds"][:2], before["fit_seconds"])
    np.testing.assert_allclose(resumed["kl"], varkit.load(f"finished/{name}")["kl"], 2e-3)
    if name == "baseline":
        other = replace(own_estimators()[name], reward_clip=1.0)
    else:
        edit("weighing", "rng):", "rng=None):")
        other = own_estimators()[name]
    with pytest.raises(varkit.UsageError, match="code or arguments have changed"):
        varkit.train(**LQG, estimator=other, out=f"unfinished/{name}")


def test_a_study_with_the_users_estimator_is_taken_as_done(own_work):
    assert varkit.sweep(OWN_STUDY, "study")["status"].item() == "complete"


@pytest.mark.parametrize(
    "change", [("factors", "0.5", "2"), ("shifts", "3.0", "1"), ("weighing", "power=1", "power=3")]
)
def test_a_new_run_also_notices_the_edits_that_earlier_digests_miss(own_work, change):
    train = partial(varkit.train, **LQG | {"iterations": 1}, estimator="weighing:Roundabout", out="new")
    train()
    train()  # More modules are loaded now than when it began.
    edit(*change)
    with pytest.raises(varkit.UsageError, match="code or arguments have changed"):
        train()


def test_a_meter_that_was_pickled_with_its_model_goes_on(unpacked):
    saved = torch.load(unpacked / "51478e6/meter.pt", weights_only=False)
    meter, stored = saved["meter"], varkit.load(unpacked / "51478e6/results/meter.nc")
    xr.testing.assert_allclose(*(x.sel(stat="estimate") for x in (meter.result(), stored)))
    losses = torch.eye(2) @ saved["mean"]
    meter.add(losses, 2 * losses)
    assert meter.result().attrs["calls"] == stored.attrs["calls"] + 1
