"""What stood between the environment and the networks in training, and where its statistics are kept."""

import io
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from varkit.agents import files
from varkit.agents.model import ActorCritic
from varkit.agents.pickles import Inert, to_array, unpickle
from varkit.agents.series import CHECKPOINT
from varkit.core.errors import UsageError
from varkit.networks import Normalizer
from varkit.updates.streamed.learner import Running, Scaler

OPTION = "`normalizer=`"


@dataclass(frozen=True, eq=False)
class Scaling:
    normalizer: Normalizer | None = None
    reward_scale: float | None = 1.0
    """What rewards were divided by. None where that is unknown."""
    steps: int | None = None
    """How many steps the statistics cover."""
    last_inputs: np.ndarray | None = None
    """The normalised observations that it gave last."""
    reward_clip: float = np.inf
    """Where rewards were clipped, in the environment's own units."""
    scaler: Scaler | None = None
    """The running statistics behind `normalizer` and `reward_scale`, where the source has any."""

    def __post_init__(self) -> None:
        if self.normalizer is not None:
            mean, std = self.normalizer.mean, self.normalizer.std
            if mean.shape != std.shape or not (np.isfinite(mean).all() and (std > 0).all()):
                raise UsageError("the normaliser's mean and variance are not valid")
        if self.reward_scale is not None and not 0 < self.reward_scale < np.inf:
            raise UsageError("the normaliser's variance of returns is not valid")
        if not self.reward_clip > 0:
            raise UsageError("the normaliser's clip_reward is not above 0")

    def as_scaler(self) -> Scaler:
        if self.scaler is not None or self.normalizer is None:
            return self.scaler or Scaler()
        frozen = Running(self.normalizer.mean, np.square(self.normalizer.std, dtype=np.float64), np.inf)
        return Scaler(frozen, epsilon=0.0, observation_clip=self.normalizer.clip)

    def with_inputs(self, columns: np.ndarray, silent: range = range(0)) -> "Scaling":
        """For these columns, in this order. An infinite variance keeps the `silent` ones at zero."""
        if self.normalizer is None:
            return self
        scaler, muted = self.as_scaler(), np.isin(columns, silent)
        assert scaler.observations is not None
        mean, variance, samples = scaler.observations
        running = Running(mean[columns], np.where(muted, np.inf, variance[columns]), samples)
        std = np.where(muted, np.inf, self.normalizer.std[columns])
        normalizer = replace(self.normalizer, mean=running.mean, std=std)
        return replace(self, normalizer=normalizer, scaler=replace(scaler, observations=running))


def _fields(value: Any) -> dict[str, Any]:
    return value.state if isinstance(value, Inert) else vars(value)


def from_vecnormalize(wrapper: Any, scaled_rewards: bool | None = None) -> Scaling:
    """From a live VecNormalize, or the `Inert` of one.

    To evaluate an agent, people turn off `training` and `norm_reward`. Such a wrapper no longer tells
    whether rewards were scaled in training; `scaled_rewards` does, where it is known.
    """
    fields = _fields(wrapper)
    kind = wrapper.name if isinstance(wrapper, Inert) else type(wrapper).__name__
    epsilon, returns = to_array(fields["epsilon"]), _fields(fields["ret_rms"])
    if kind != "VecNormalize":
        raise UsageError(
            f"{kind or 'its class'} is a subclass of VecNormalize, and may scale in any way. Give what it "
            "does to observations as a varkit.networks.Normalizer with `normalizer=`"
        )

    def running(statistics: Any) -> Running:
        mean, variance, count = (to_array(_fields(statistics)[key]) for key in ("mean", "var", "count"))
        return Running(mean, variance, float(count) if fields["training"] else np.inf)

    normalizer = observations = None
    gamma, *clips = (float(to_array(fields[key])) for key in ("gamma", "clip_obs", "clip_reward"))
    if fields["norm_obs"]:
        if isinstance(fields["obs_rms"], dict):
            raise UsageError("it normalises Dict observations, which varkit cannot read")
        mean, variance, samples = running(fields["obs_rms"])
        observations = Running(mean.ravel(), variance.ravel(), samples)
        normalizer = Normalizer(observations.mean, np.sqrt(observations.var + epsilon), clips[0])
    if fields["norm_reward"] or (fields["training"] and scaled_rewards is None):
        scaled_rewards = bool(fields["norm_reward"])
    scale = float(np.sqrt(to_array(returns["var"]) + epsilon)) if scaled_rewards else 1.0
    last = to_array(fields["old_obs"]).ravel() if "old_obs" in fields else None
    if last is not None and normalizer is not None:
        last = normalizer(last.reshape(-1, len(normalizer.mean))).ravel()
    clip = scale * clips[1] if scaled_rewards else np.inf
    steps = int(to_array(returns["count"]))
    sums = running(fields["ret_rms"]) if scaled_rewards else None
    scaler = Scaler(observations, sums, gamma, float(epsilon), *clips)
    return Scaling(normalizer, None if scaled_rewards is None else scale, steps, last, clip, scaler)


def read_scaling(path: Path, scaled_rewards: bool | None = None) -> Scaling:
    """A saved VecNormalize, or an .npz of `mean`, `var` and perhaps `return_var`, applied as CleanRL does."""
    if path.suffix != ".npz":
        with files.reading(path, "a saved VecNormalize"):
            return from_vecnormalize(unpickle(files.read_bytes(path)), scaled_rewards)
    with files.reading(path, "an .npz with the arrays mean and var"):
        archive = files.open_archive(files.read_bytes(path))

        def array(name: str) -> np.ndarray:
            return np.load(io.BytesIO(files.read_member(archive, f"{name}.npy"))).astype(np.float64).ravel()

        observations = Running(array("mean"), array("var"), np.inf)
        normalizer = Normalizer(observations.mean, np.sqrt(observations.var + 1e-8), 10.0)
        if "return_var.npy" not in archive.namelist():
            return Scaling(normalizer, None)
        returns = Running(np.zeros(()), array("return_var").reshape(()), np.inf)
        scale = float(np.sqrt(returns.var + 1e-8))
        return Scaling(normalizer, scale, reward_clip=10 * scale, scaler=Scaler(observations, returns))


def given_scaling(normalizer: Any, model: ActorCritic, scaled_rewards: bool | None) -> Scaling:
    """From the `normalizer` option of `load_agent`."""
    unknown_scale = None if model.normalized and scaled_rewards is not False else 1.0
    if isinstance(normalizer, Normalizer):
        return Scaling(normalizer, unknown_scale)
    if str(normalizer) == "none":
        return Scaling(None, unknown_scale)
    if isinstance(normalizer, str | Path):
        return read_scaling(Path(normalizer), scaled_rewards)
    if hasattr(normalizer, "ret_rms"):
        return from_vecnormalize(normalizer, scaled_rewards)
    raise UsageError(f"normalizer= takes a file, a VecNormalize, a Normalizer or 'none', not {normalizer!r}")


def no_scaling(model: ActorCritic, name: str) -> Scaling:
    """For a model with no statistics to be found, which is right only if it had none."""
    if model.normalized:
        raise UsageError(
            f"{name}: it was trained behind a normaliser, without which it is another policy. Give the "
            f"statistics with {OPTION}, or say that it had none with `normalizer='none'`"
        )
    return Scaling()


def checkpoint_statistics(path: Path) -> Path | None:
    """The file that SB3's CheckpointCallback saved together with this zip."""
    match = CHECKPOINT.fullmatch(path.name)
    partner = match and path.with_name(f"{match['prefix']}_vecnormalize_{match['steps']}_steps.pkl")
    return partner if partner and partner.is_file() else None


def saved_statistics(folder: Path) -> list[Path]:
    """The files such as vecnormalize.pkl and vec_normalize.pkl in a folder, checkpoints' own aside."""
    return [
        path
        for path in sorted(folder.glob("*.pkl"))
        if re.search("vec_?norm", path.name, re.IGNORECASE) and not re.search(r"_\d+_steps$", path.stem)
    ]


def scaling_beside(path: Path, model: ActorCritic) -> Scaling:
    """The statistics of a bare zip: its checkpoint's, those saved at the same step, or a lone pair's."""
    if model.normalized is False:
        return Scaling()
    if partner := checkpoint_statistics(path):
        return read_scaling(partner)
    candidates = saved_statistics(path.parent)
    if len(candidates) == 1 and len(list(path.parent.glob("*.zip"))) == 1:
        return read_scaling(candidates[0])
    for scaling in map(read_scaling, candidates):
        if _same_inputs(scaling.last_inputs, model.last_inputs):
            return scaling
    if candidates:
        raise UsageError(
            f"{path}: nothing shows that {' or '.join(candidate.name for candidate in candidates)} was saved "
            f"with this model and not another. Name its normaliser with {OPTION}"
        )
    return no_scaling(model, str(path))


def _same_inputs(ours: np.ndarray | None, theirs: np.ndarray | None) -> bool:
    if ours is None or theirs is None or ours.size != theirs.size:
        return False
    return np.allclose(ours, theirs.ravel(), rtol=1e-5, atol=1e-6)
