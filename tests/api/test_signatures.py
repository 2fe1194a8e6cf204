import ast
import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest
from mypy import api as mypy

import varkit
from tests.api import stub
from varkit.config.help import field_help

ROOT = Path(varkit.__file__).parents[1]
CONFIGS = {
    "train": varkit.TrainConfig,
    "decompose": varkit.DecomposeConfig,
    "compare": varkit.CompareConfig,
    "report": varkit.ReportConfig,
}
PROGRAM = """
from pathlib import Path
from typing import assert_type
import gymnasium, varkit

estimator: varkit.Estimator
run, problem = Path("run"), varkit.problems.lqg()
assert_type(varkit.report(run, budget=2e6, progress=True), varkit.Report)
varkit.train(env=lambda: gymnasium.Env(), batch_steps=5e4, policy_sizes=[8], out=run)
varkit.compare([run, "a.zip"], folds=[1, 2], estimators=["time"], progress=print)
varkit.compare(problem.policy, problem.make_env, estimators={"own": estimator})
varkit.plots.figures, varkit.simulators.make_simulator
varkit.nonsense()  # attr-defined
varkit.compare(run, replicatse=5)  # call-arg
varkit.compare(run, replicates="5")  # arg-type
varkit.train(algo="trop")  # arg-type
varkit.decompose(3)  # arg-type
"""


def test_the_stub_is_fresh():
    assert stub.STUB.read_text() == stub.fresh(), "run `make stub`"


def test_every_name_that_an_editor_sees_is_there():
    listed = ast.parse((ROOT / "varkit/__init__.pyi").read_text())
    names = [x.asname for x in ast.walk(listed) if isinstance(x, ast.alias)]
    assert sorted(names) == dir(varkit)
    assert all(getattr(varkit, name) for name in names)


@pytest.mark.parametrize("name", CONFIGS)
def test_every_option_has_its_name_default_and_help(name):
    function, config = getattr(varkit, name), CONFIGS[name]
    parameters, doc = inspect.signature(function).parameters, " ".join(function.__doc__.split())
    assert all(x.kind is not x.VAR_KEYWORD and f" {x.name}: " in doc for x in parameters.values())
    for field in fields(config):
        assert parameters[field.name].default == field.default
        # In Python, `estimator` also takes an object, and says so itself.
        assert field.name == "estimator" or f"{field.name}: {field_help(config)[field.name]}" in doc


@pytest.mark.parametrize("name", CONFIGS)
def test_a_misspelt_option_is_refused_with_the_nearest(name):
    with pytest.raises(varkit.UsageError, match="did you mean 'gamma'"):
        getattr(varkit, name)(*["absent"] * (name != "train"), gama=0.9)


def test_mypy_takes_what_the_docs_show_and_flags_mistakes(tmp_path, monkeypatch):
    """Other libraries are left out, since reading them takes most of a minute."""
    monkeypatch.chdir(ROOT)
    options = ["--config-file=", "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    said = mypy.run([*options, f"--cache-dir={tmp_path}", "-c", PROGRAM])[0]
    found = re.findall(r"^<string>:(\d+): error: .*\[([\w-]+)\]$", said, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), start=1)
    assert found == [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
