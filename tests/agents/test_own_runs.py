"""varkit's own runs and checkpoints."""

from dataclasses import replace

import numpy as np
import pytest

from varkit.agents import find_checkpoints, load_agent
from varkit.agents.checkpoint import read_checkpoint, write_checkpoint
from varkit.core.errors import UsageError
from varkit.runs.run import train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("own") / "run"
    options = {"iterations": 2, "checkpoint_every": 1, "batch_steps": 200, "folds": 2, "threads": 1}
    train(env="Pendulum-v1", horizon=20, gamma=0.9, out=out, **options)
    return out


def test_run_means_its_last_checkpoint(run):
    paths = find_checkpoints(run)
    assert paths == find_checkpoints(run / "checkpoints")
    *_, earlier, last = map(load_agent, paths)
    assert earlier.train_steps < last.train_steps
    for agent in (load_agent(run), load_agent(run / "checkpoints")):
        np.testing.assert_array_equal(agent.policy.parameters, last.policy.parameters)
    np.testing.assert_array_equal(last.previous_policy.parameters, earlier.policy.parameters)
    assert (last.env, last.horizon, last.gamma, last.batch_steps) == ("Pendulum-v1", 20, 0.9, 200)
    assert last.critic(np.zeros((2, 3), np.float32), np.arange(2)).shape == (2,)
    assert last.estimator is not None and not last.bootstrap


def test_checkpoint_cannot_name_a_module(run, tmp_path):
    checkpoint = read_checkpoint(find_checkpoints(run)[-1])
    config = replace(checkpoint.config, env="marker_module:Pendulum-v1")
    write_checkpoint(replace(checkpoint, config=config), tmp_path / "000001.npz")
    with pytest.raises(UsageError, match=r"imports no module.*give `env='marker_module:Pendulum-v1'`"):
        load_agent(tmp_path / "000001.npz")


def test_run_takes_no_other_normaliser(run):
    with pytest.raises(UsageError, match="takes no `normalizer=`"):
        load_agent(run, normalizer="none")
