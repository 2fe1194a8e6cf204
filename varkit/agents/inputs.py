"""Fitting SB3's inputs to the flat observations of the environment that the agent is measured in.

SB3 finds a Dict's entries by key, and moves an image's channels to the front. Only the environment's own
space tells in which order varkit will see them.
"""

import warnings
from dataclasses import replace

import gymnasium
import numpy as np
from gymnasium import spaces

from varkit.agents.model import ActorCritic
from varkit.agents.normalizers import Scaling
from varkit.agents.parts import Part, parts_of, spans_of
from varkit.core.errors import UsageError
from varkit.networks import Normalizer
from varkit.simulators import EnvSpec
from varkit.simulators.general.global_noise import seeded_globals
from varkit.simulators.make import is_simulator
from varkit.simulators.mujoco.physics import quiet_loading
from varkit.updates.streamed.learner import Running

_TIMED = "observation"
"""The entry of a Dict to which TimeFeatureWrapper appends the time."""
_ADVICE = "Give the environment that it was trained in, wrappers and all, with `env=`"


def fit_inputs(model: ActorCritic, scaling: Scaling, spec: EnvSpec, name: str) -> tuple[ActorCritic, Scaling]:
    """The same functions of the observation, and the same gradients, with the rows in another order."""
    if not any(part.key is not None or len(part.shape) == 3 for part in model.parts):
        return model, scaling
    space = _observation_space(spec)
    if not isinstance(space, spaces.Dict | spaces.Box) or len(space.shape or ()) == 1:
        unplaced = len(model.parts) > 1 and (space is None or spec.time_feature)
        if unplaced or any(part.pixels for part in model.parts):
            raise UsageError(f"{name}: the order of its inputs depends on the observation space. {_ADVICE}")
        if len(model.parts) > 1:
            keys = ", ".join(str(part.key) for part in model.parts)
            note = (
                f"The environment's flat observations are taken to hold its Dict's entries in turn: {keys}."
            )
            model = replace(model, notes=(*model.notes, note))
        theirs, timed = model.parts, False
    else:
        theirs, timed = parts_of(space), spec.time_feature
    rows, columns = (_columns(x, theirs, timed, name) for x in (model.parts, scaling.parts or model.parts))
    scaling = scaling.with_inputs(columns)
    return model.with_inputs(rows), _with_pixel_scale(scaling, model, name) if model.divides else scaling


def _observation_space(spec: EnvSpec) -> spaces.Space | None:
    """None where no environment is named. A `Simulator` has flat observations."""
    if spec.source is None:
        return None
    with seeded_globals(0), warnings.catch_warnings(action="ignore"), quiet_loading():
        try:
            env = spec()
        except gymnasium.error.Error as error:
            raise UsageError(f"the environment cannot be made: {error}") from error
        if isinstance(env, gymnasium.Env) or is_simulator(env):
            env.close()
    return getattr(env, "observation_space", spaces.Box(0, 1))


def _columns(ours: tuple[Part, ...], theirs: tuple[Part, ...], timed: bool, name: str) -> np.ndarray:
    """For each of the environment's flat observations, its column among `ours`."""
    spans, shapes, time = spans_of(ours), {part.key: part.shape for part in ours}, []
    if timed and _TIMED in spans:
        spans[_TIMED], time = spans[_TIMED][:-1], [spans[_TIMED][-1:]]
    if {key: len(span) for key, span in spans.items()} != {part.key: part.size for part in theirs}:
        raise UsageError(
            f"{name} observes {_text(ours)}, but the environment gives {_text(theirs)}. {_ADVICE}"
        )
    for key, shape, *_ in theirs:
        if len(shape) == 3 == len(shapes[key]) and shape != shapes[key]:
            if (shape[2], *shape[:2]) != shapes[key]:
                raise UsageError(f"{name} observes a grid of shape {shapes[key]}, not {shape}. {_ADVICE}")
            spans[key] = spans[key].reshape(shapes[key]).transpose(1, 2, 0).ravel()
    return np.concatenate([*(spans[part.key] for part in theirs), *time])


def _text(parts: tuple[Part, ...]) -> str:
    return ", ".join(f"{part.key or 'the shape'} {part.shape}" for part in parts)


def _with_pixel_scale(scaling: Scaling, model: ActorCritic, name: str) -> Scaling:
    if scaling.normalizer is not None:
        raise UsageError(f"{name}: SB3 divides its grid by 255, and varkit cannot do that after a normaliser")
    scaler, zeros = scaling.as_scaler(), np.zeros(model.inputs)
    fixed = Running(zeros, zeros + 255**2 - scaler.epsilon, np.inf)
    scaler = replace(scaler, observations=fixed, observation_clip=np.inf)
    return replace(scaling, normalizer=Normalizer(zeros, zeros + 255), scaler=scaler)
