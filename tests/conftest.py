import os
import shutil
import sys

# Before NumPy loads: two test processes share two cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import gymnasium
import pytest
from hypothesis import settings

import varkit
from tests.common import SMALL_RUN

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """Shared between tests, so it must not change."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    varkit.train(**SMALL_RUN, out=folder)
    return folder


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def working_folder(tmp_path, monkeypatch):
    """As for the `varkit` command, it is not on `sys.path`. What is imported from it is forgotten after."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    modules, ids = set(sys.modules), set(gymnasium.registry)
    yield tmp_path
    for name in set(sys.modules) - modules:
        if str(tmp_path) in repr(getattr(sys.modules[name], "__spec__", None)):
            del sys.modules[name]
    for name in set(gymnasium.registry) - ids:
        del gymnasium.registry[name]


@pytest.fixture(scope="session")
def terms(finished_run):
    return varkit.decompose(finished_run, budget=40_000)


@pytest.fixture(scope="session")
def batches(finished_run):
    return varkit.compare(finished_run, replicates=30, episodes=8)
