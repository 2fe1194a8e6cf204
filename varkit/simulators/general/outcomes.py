"""What `reset` and `step` return, in whichever types an environment gives it."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from varkit.core.errors import UsageError

RESET = "Gymnasium's is `reset(self, *, seed=None, options=None)`, and returns (observation, info)"


def fits(space: spaces.Space, observation: Any) -> bool:
    """Whether it flattens to the space's size."""
    try:
        return np.size(spaces.flatten(space, observation)) == spaces.flatdim(space)  # type: ignore[arg-type]
    except (ValueError, TypeError, LookupError):
        return False


def misfit(space: spaces.Space, observations: Sequence[Any]) -> UsageError:
    wrong = next((x for x in observations if not fits(space, x)), observations[0])
    shape = f" of shape {wrong.shape}" if hasattr(wrong, "shape") else ""
    return UsageError(
        f"the environment gives the observation {reprlib.repr(wrong)}{shape}, which does not fit its "
        f"observation_space, {space}"
    )


def first_observation(outcome: Any) -> Any:
    if not isinstance(outcome, tuple | list) or len(outcome) != 2:
        raise UsageError(f"the environment's reset returns {reprlib.repr(outcome)}, as in old Gym. {RESET}")
    return outcome[0]


def plain_outcome(outcome: Any) -> tuple[Any, float, bool, bool]:
    """The observation, the reward and the two flags. Each of the last three may be an array or a tensor.

    >>> plain_outcome(("seen", np.float32([[0.5]]), np.array([True]), 0, {}))
    ('seen', 0.5, True, False)
    """
    try:
        observation, reward, terminated, truncated, _ = outcome
        if not isinstance(reward, float):
            reward = float((reward if hasattr(reward, "item") else np.asarray(reward)).item())
        return observation, reward, bool(terminated), bool(truncated)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(
            "the environment's step must return an observation, one number as the reward, two flags and an "
            f"info, not {reprlib.repr(outcome)}"
        ) from error
