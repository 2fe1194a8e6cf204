"""Checkpoints: arrays in an uncompressed .npz, with their settings as JSON. Reading one runs no code."""

import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from varkit.agent import Agent
from varkit.config import TrainConfig, as_json
from varkit.errors import UsageError
from varkit.estimators import PolicyGradient, build_estimator
from varkit.estimators.catalog import VALUE_FUNCTIONS
from varkit.networks import Network, Normalizer
from varkit.policies import Categorical, Gaussian, MLPPolicy
from varkit.store import FORMAT_VERSION, require_format, write_atomically


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """All that a run needs to go on as if it had never stopped."""

    config: TrainConfig
    iteration: int
    steps: int
    policy: MLPPolicy
    previous_policy: MLPPolicy | None
    estimator: PolicyGradient | None
    """None where the run trained with the user's own estimator."""
    episode_length: float
    observation_sums: np.ndarray
    history: dict[str, np.ndarray]
    """The records of all iterations so far."""

    def agent(self, name: str, env: str | Callable[[], Any] | None) -> Agent:
        """Its critic is the first fold's value function, where the run has fitted one."""
        config, estimator = self.config, self.estimator
        has_critic = self.iteration > 0 and config.baseline in VALUE_FUNCTIONS
        return Agent(
            self.policy,
            name,
            env,
            horizon=config.horizon,
            gamma=config.gamma,
            gae_lambda=estimator.gae_lambda if estimator else None,
            batch_steps=config.batch_steps,
            critic=estimator.fitted[0].predict if estimator and has_critic else None,
            train_steps=self.steps,
            previous_policy=self.previous_policy,
            estimator=estimator,
            training=config,
        )


def checkpoint_path(folder: Path, iteration: int) -> Path:
    return folder / "checkpoints" / f"{iteration:06}.npz"


def list_checkpoints(folder: Path) -> list[Path]:
    """A run's checkpoints, earliest first."""
    paths = (path for path in (Path(folder) / "checkpoints").glob("*.npz") if path.stem.isdecimal())
    return sorted(paths, key=lambda path: int(path.stem))


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, tuple):
        return {str(index): item for index, item in enumerate(node)}
    return {field.name: getattr(node, field.name) for field in fields(node)} if is_dataclass(node) else {}


def _leaves(node: Any, path: str) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays and numbers in nested dataclasses and tuples."""
    if isinstance(node, np.ndarray | int | float):
        yield path, np.asarray(node)
    for name, child in _children(node).items():
        yield from _leaves(child, f"{path}.{name}")


def _filled(template: Any, path: str, arrays: Mapping[str, np.ndarray]) -> Any:
    """`template` with the stored leaves put in. The types all come from the template, never from the file."""
    if path in arrays:
        return arrays[path] if arrays[path].ndim else arrays[path].item()
    children = {name: _filled(child, f"{path}.{name}", arrays) for name, child in _children(template).items()}
    if isinstance(template, tuple):
        return tuple(children.values())
    return replace(template, **children) if children else template


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    policy = checkpoint.policy
    header = {
        "format_version": FORMAT_VERSION,
        "config": as_json(checkpoint.config),
        "iteration": checkpoint.iteration,
        "steps": checkpoint.steps,
        "episode_length": checkpoint.episode_length,
        "gaussian": isinstance(policy.family, Gaussian),
        "sizes": policy.network.sizes,
        "activations": policy.network.activations,
    }
    arrays: dict[str, Any] = {"header": np.array(json.dumps(header))}
    for name in ("policy", "previous_policy", "estimator", "observation_sums"):
        arrays |= _leaves(getattr(checkpoint, name), name)
    arrays |= {f"history.{name}": values for name, values in checkpoint.history.items()}
    np.savez(content := BytesIO(), allow_pickle=False, **arrays)
    write_atomically(path, content.getbuffer())


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with Path(path).open("rb") as file, np.load(file, allow_pickle=False) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.zip.infolist()):
                raise ValueError("it is compressed")
            arrays = dict(archive)
        header = json.loads(arrays["header"].item())
        require_format(header.get("format_version"), path)
        return _checkpoint(header, arrays)
    except UsageError:
        raise
    except (OSError, EOFError, ValueError, KeyError, TypeError, MemoryError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"cannot read {path}: it is cut off, or is not a varkit checkpoint ({error})"
        ) from error


def _checkpoint(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Checkpoint:
    config = TrainConfig(**header["config"])
    network = Network(tuple(header["sizes"]), tuple(header["activations"]))
    family = Gaussian(network.sizes[-1]) if header["gaussian"] else Categorical(network.sizes[-1])
    normalizer = Normalizer(np.empty(0), np.empty(0)) if config.normalize_observations else None
    blank = MLPPolicy(network, family, arrays["policy.parameters"], normalizer)
    previous = "previous_policy.parameters" in arrays
    return Checkpoint(
        config=config,
        iteration=header["iteration"],
        steps=header["steps"],
        policy=_filled(blank, "policy", arrays),
        previous_policy=_filled(blank, "previous_policy", arrays) if previous else None,
        estimator=_filled(build_estimator(config), "estimator", arrays)
        if "estimator.scale" in arrays
        else None,
        episode_length=header["episode_length"],
        observation_sums=arrays["observation_sums"],
        history={key.removeprefix("history."): x for key, x in arrays.items() if key.startswith("history.")},
    )
