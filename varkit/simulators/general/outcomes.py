"""What `step` returns, in whichever types an environment gives it."""

import reprlib
from typing import Any

import numpy as np

from varkit.core.errors import UsageError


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
