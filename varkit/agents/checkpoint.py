"""Checkpoints: arrays in an uncompressed .npz, with their settings as JSON. Reading one runs no code."""

import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from varkit.agents.agent import Agent
from varkit.baselines import (
    AdvantageModel,
    LinearBaseline,
    MeanBaseline,
    NeuralActionBaseline,
    NeuralBaseline,
    Regressor,
    TDBaseline,
    ZeroBaseline,
)
from varkit.config.editions import stored_config
from varkit.config.estimator_names import VALUE_FUNCTIONS
from varkit.config.settings import TrainConfig, as_json
from varkit.core.errors import UsageError
from varkit.episodes.playing import Position
from varkit.estimators import Estimator, GroupBaseline, PolicyGradient, build_estimator
from varkit.estimators.catalog import run_estimator
from varkit.estimators.own import OwnEstimator, stored_digest
from varkit.estimators.policy_gradient import Earlier
from varkit.networks import Network, Normalizer
from varkit.policies import (
    Beta,
    Categorical,
    CorrelatedGaussian,
    Family,
    Gaussian,
    MLPPolicy,
    MultiBernoulli,
    MultiCategorical,
    TanhGaussian,
)
from varkit.results.store import FORMAT_VERSION, require_format, write_atomically
from varkit.updates import Iterate
from varkit.updates.normalizing import Running

STORED: dict[type, dict[str, str]] = {
    MLPPolicy: {
        "network": "network", "family": "family", "parameters": "parameters", "normalizer": "normalizer",
    },
    Network: {"sizes": "sizes"},
    Gaussian: {"size": "size"},
    TanhGaussian: {"size": "size", "low": "low", "high": "high"},
    Beta: {"size": "size", "low": "low", "high": "high"},
    CorrelatedGaussian: {"size": "size"},
    Categorical: {"size": "size"},
    MultiCategorical: {"sizes": "sizes"},
    MultiBernoulli: {"size": "size"},
    Normalizer: {"mean": "mean", "std": "std", "clip": "clip"},
    PolicyGradient: {
        "baseline": "baseline", "folds": "folds", "same_batch": "same_batch",
        "action_baseline": "action_baseline", "gae_lambda": "gae_lambda", "scale": "scale",
        "standardize": "standardize", "ipg": "ipg", "fitted": "fitted", "fitted_actions": "fitted_actions",
        "pooled": "pooled", "capg": "capg", "trajectory_control": "trajectory_control", "group": "group",
        "earlier": "earlier",
    },
    GroupBaseline: {"size": "size", "leave_out": "leave_out", "divide": "divide"},
    Earlier: {
        "observations": "observations", "times": "times", "actions": "actions", "targets": "targets",
        "last": "last",
    },
    TDBaseline: {"network": "network", "td_lambda": "td_lambda"},
    AdvantageModel: {"regressor": "regressor", "scales": "scales"},
    ZeroBaseline: {},
    MeanBaseline: {"by_time": "by_time", "means": "means"},
    LinearBaseline: {
        "ridge": "ridge", "gamma": "gamma", "horizon": "horizon", "coefficients": "coefficients",
        "low": "low", "high": "high",
    },
    NeuralBaseline: {
        "regressor": "regressor", "horizon_aware": "horizon_aware", "score_weighted": "score_weighted",
        "gamma": "gamma", "horizon": "horizon",
    },
    NeuralActionBaseline: {"regressor": "regressor", "linearized": "linearized", "timed": "timed"},
    Regressor: {
        "hidden": "hidden", "linear_last": "linear_last", "updates": "updates", "epochs": "epochs",
        "minibatch": "minibatch", "rate": "rate", "thorough": "thorough", "state": "state", "count": "count",
        "outputs": "outputs", "input_mean": "input_mean", "input_spread": "input_spread",
        "target_mean": "target_mean", "target_spread": "target_spread", "relu": "relu", "steady": "steady",
    },
}  # fmt: skip
"""Each name in a checkpoint, which never changes, and the attribute that holds its value today."""
FAMILIES: dict[str, type] = {
    "gaussian": Gaussian, "tanh": TanhGaussian, "beta": Beta, "correlated": CorrelatedGaussian,
    "categorical": Categorical, "multi-categorical": MultiCategorical, "multi-bernoulli": MultiBernoulli,
}  # fmt: skip
"""The name in a checkpoint's header of each family."""
ADDED: dict[str, Any] = {"timed": True, "last": None} | dict.fromkeys(
    ("pooled", "capg", "trajectory_control", "relu", "steady"), False
)
"""Each name that the earliest checkpoints lack, with the value that they all had."""
LEARNED = ("means", "coefficients", "state", "input_mean", "input_spread", "scales")
"""The stored names that have a value only in a baseline that has been fitted."""
HISTORY = (
    "episode_return", "episode_return_se", "episode_length", "episodes", "sampled_steps", "steps", "kl",
    "line_search", "line_search_trials", "fold_kl", "fold_cosine", "explained_variance", "sample_seconds",
    "fit_seconds", "update_seconds",
)  # fmt: skip


@dataclass(frozen=True, eq=False, kw_only=True)
class Checkpoint(Iterate):
    """An iterate with its run's config and past: all that it needs to go on as if it had never stopped."""

    estimator: PolicyGradient | None  # type: ignore[assignment]
    """Without the user's own estimator, if the run has one. None where that needs no critic."""
    config: TrainConfig
    history: dict[str, np.ndarray] = field(repr=False)
    """The records of all iterations so far."""
    own_state: bytes | None = field(default=None, repr=False)
    """The user's own estimator as it then was. Only a run that is given the same estimator reads it."""
    own_digest: str | None = None
    """Of that estimator's code, from the run's folder."""

    @property
    def has_own(self) -> bool:
        """Whether the run trained with the user's own estimator."""
        return self.estimator is None or self.config.own_estimator is not None

    def estimator_with(self, own: Estimator) -> PolicyGradient:
        """The run's whole estimator, around the user's."""
        return replace(self.estimator, own=own) if self.estimator else run_estimator(self.config, own)

    def named_again(self, offered: Iterable[OwnEstimator]) -> PolicyGradient | None:
        """The run's whole estimator, if one of these is the user's that it trained with, unedited."""
        for own in offered:
            restored = own.restored(self.own_state) if own.has_digest(self.own_digest) else None
            if restored is not None:
                return self.estimator_with(restored)
        return None

    def agent(self, name: str, env: str | Callable[[], Any] | None) -> Agent:
        """Its critic is the first fold's value function, where the run has fitted one."""
        config, critic = self.config, None
        if self.estimator and self.iteration > 0 and config.baseline in VALUE_FUNCTIONS:
            critic = self.estimator.fitted[0].predict
        estimator = None if self.has_own else self.estimator
        return Agent(
            self.policy,
            name,
            env,
            horizon=config.horizon,
            gamma=config.gamma,
            gae_lambda=estimator.gae_lambda if estimator else None,
            batch_steps=config.batch_steps,
            critic=critic,
            train_steps=self.steps,
            previous_policy=self.previous_policy,
            estimator=estimator,
            training=config,
            learner=self,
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
    return {name: getattr(node, attribute) for name, attribute in STORED[type(node)].items()}


def _leaves(node: Any, path: str) -> Iterator[tuple[str, np.ndarray]]:
    """The arrays and numbers in nested dataclasses and tuples."""
    if isinstance(node, np.ndarray | np.generic | int | float):
        yield path, np.asarray(node)
    elif type(node) in FAMILIES.values():
        yield from ((f"{path}.{name}", np.asarray(x)) for name, x in _children(node).items())
    elif node is not None:
        for name, child in _children(node).items():
            yield from _leaves(child, f"{path}.{name}")


def _family(kind: type, path: str, arrays: Mapping[str, np.ndarray]) -> Family:
    values = {attribute: arrays[f"{path}.{name}"] for name, attribute in STORED[kind].items()}
    return kind(**{name: tuple(x.tolist()) if x.ndim else x.item() for name, x in values.items()})


def _filled(template: Any, path: str, arrays: Mapping[str, np.ndarray], trained: bool) -> Any:
    """`template` with the stored leaves put in. The types all come from the template, never from the file."""
    name = path.rpartition(".")[2]
    learned = trained and path.startswith("estimator.fitted") and name in LEARNED
    pooled = trained and path.startswith("estimator.earlier.") and arrays.get("estimator.pooled", False)
    if template is None and not (learned or pooled):
        return None
    if path not in arrays and name in ADDED and template == ADDED[name]:
        return template
    if template is None or isinstance(template, np.ndarray | int | float):
        return arrays[path] if arrays[path].ndim else arrays[path].item()
    if type(template) in FAMILIES.values():
        return _family(type(template), path, arrays)
    children = {
        name: _filled(x, f"{path}.{name}", arrays, trained) for name, x in _children(template).items()
    }
    if isinstance(template, tuple):
        return tuple(children.values())
    return replace(template, **{STORED[type(template)][name]: x for name, x in children.items()})


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    policy = checkpoint.policy
    header = {
        "format_version": FORMAT_VERSION,
        "config": as_json(checkpoint.config),
        "iteration": checkpoint.iteration,
        "steps": checkpoint.steps,
        "episode_length": checkpoint.episode_length,
        "episode_return": checkpoint.episode_return,
        "test_steps": checkpoint.test_steps,
        "family": next(name for name, kind in FAMILIES.items() if type(policy.family) is kind),
        "sizes": policy.network.sizes,
        "activations": policy.network.activations,
    }
    arrays: dict[str, Any] = {"header": np.array(json.dumps(header))}
    arrays |= _leaves(policy, "policy")
    arrays |= _leaves(checkpoint.previous_policy, "previous_policy")
    arrays |= _leaves(checkpoint.estimator, "estimator")
    arrays |= {f"observations.{name}": np.asarray(x) for name, x in checkpoint.observations._asdict().items()}
    if checkpoint.own_state is not None:
        arrays["own_state"] = np.frombuffer(checkpoint.own_state, np.uint8)
    if position := checkpoint.position:
        arrays["streams.seeds"], arrays["streams.actions"] = position.seeds, np.concatenate(position.actions)
        arrays["streams.lengths"] = np.array([len(actions) for actions in position.actions])
    arrays |= {f"rule.{name}": x for name, x in checkpoint.moments.items()}
    arrays |= {f"history.{name}": checkpoint.history[name] for name in HISTORY}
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
        return _checkpoint(header, arrays, path)
    except UsageError:
        raise
    except KeyError as error:
        raise UsageError(f"cannot read {path}: it lacks {error}, so it is not a varkit checkpoint") from error
    except (OSError, EOFError, ValueError, TypeError, MemoryError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"cannot read {path}: it is cut off, or is not a varkit checkpoint ({error})"
        ) from error


def _checkpoint(header: dict[str, Any], arrays: dict[str, np.ndarray], path: Path) -> Checkpoint:
    config, trained = stored_config(header["config"], path), header["iteration"] > 0
    network = Network(tuple(header["sizes"]), tuple(header["activations"]))
    # The earliest checkpoints knew only two families.
    kind = FAMILIES[header.get("family") or ("gaussian" if header["gaussian"] else "categorical")]
    family = _family(kind, "policy.family", arrays)
    normalizer = Normalizer(np.empty(0), np.empty(0)) if config.normalize_observations else None
    blank = MLPPolicy(network, family, arrays["policy.parameters"], normalizer)
    estimator = None
    if any(name.startswith("estimator.") for name in arrays):
        estimator = _filled(build_estimator(config), "estimator", arrays, trained)
    return Checkpoint(
        config=config,
        iteration=header["iteration"],
        steps=header["steps"],
        policy=_filled(blank, "policy", arrays, trained),
        previous_policy=_filled(blank, "previous_policy", arrays, trained) if trained else None,
        estimator=estimator,
        episode_length=header["episode_length"],
        observations=_observations(arrays),
        moments={
            name: arrays[f"rule.{name}"] for name in ("step", "first", "second") if f"rule.{name}" in arrays
        },
        episode_return=header.get("episode_return", np.nan),
        test_steps=header.get("test_steps", 0),
        position=_position(arrays) if config.streams and trained else None,
        history={name: arrays[f"history.{name}"] for name in HISTORY},
        own_state=arrays["own_state"].tobytes() if "own_state" in arrays else None,
        own_digest=stored_digest(Path(path).parent.parent) if "own_state" in arrays else None,
    )


def _position(arrays: Mapping[str, np.ndarray]) -> Position:
    ends = np.cumsum(arrays["streams.lengths"])
    return Position(arrays["streams.seeds"], np.split(arrays["streams.actions"], ends[:-1]))


def _observations(arrays: Mapping[str, np.ndarray]) -> Running:
    if "observation_sums" in arrays:  # Earlier checkpoints hold the count, the sum and the sum of squares.
        counts, sums, squares = arrays["observation_sums"]
        return Running(sums / counts, squares / counts - (sums / counts) ** 2, float(counts[0]))
    return Running(
        arrays["observations.mean"], arrays["observations.var"], float(arrays["observations.samples"])
    )
