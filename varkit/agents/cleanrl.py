"""The state dicts of CleanRL's ppo.py and ppo_continuous_action.py."""

import re
from pathlib import Path

from varkit.agents import files
from varkit.agents.model import Model, require_known, sequential
from varkit.agents.tasks import Task
from varkit.errors import UsageError

SUFFIXES = (".cleanrl_model", ".pt", ".pth")


def read_checkpoint(path: Path, activation: str | None) -> Model:
    with files.reading(path, "a CleanRL checkpoint of plain tensors"):
        weights = files.read_weights(files.read_bytes(path))
        if any(key.startswith("lstm.") for key in weights):
            raise UsageError("varkit cannot read a recurrent policy")
        if any(weight.ndim > 2 for weight in weights.values()):
            raise UsageError("varkit cannot read a policy with image observations")
        if not any(key.startswith("critic.") for key in weights):
            raise UsageError("it is no CleanRL PPO agent; varkit cannot read off-policy agents such as DQN")
        continuous = "actor_logstd" in weights
        actor = "actor_mean" if continuous else "actor"
        require_known(weights, rf"actor_logstd|({actor}|critic)\.\d*[02468]\.(weight|bias)")
        assumed = "The file names no activation, so CleanRL's tanh is assumed; --activation gives another."
        return Model(
            actor=sequential(weights, actor),
            critic=sequential(weights, "critic"),
            activation=activation or "tanh",
            log_std=weights.get("actor_logstd"),
            normalized=True if continuous else None,
            notes=() if activation else (assumed,),
        )


def task_of(path: Path) -> Task:
    """CleanRL saves into runs/{env}__{script}__{seed}__{time}."""
    match = re.fullmatch(r"(.+?)__.+__\d+__\d+", path.absolute().parent.name)
    return Task(match[1] if match else None)
