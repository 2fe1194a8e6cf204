"""The family that a new policy takes for an action space."""

import numpy as np
from gymnasium import spaces

from varkit.core.errors import UsageError
from varkit.policies.factored import MultiBernoulli, MultiCategorical
from varkit.policies.families import Categorical, Family, Gaussian, floats_of


def family_of(action_space: spaces.Space) -> Family:
    """The family that a new policy takes for this space."""
    if isinstance(action_space, spaces.Discrete):
        return Categorical(int(action_space.n))
    if isinstance(action_space, spaces.MultiDiscrete):
        return MultiCategorical(tuple(action_space.nvec.ravel()))
    if isinstance(action_space, spaces.MultiBinary):
        return MultiBernoulli(int(np.prod(action_space.shape)))
    if size := floats_of(action_space):
        return Gaussian(size)
    raise UsageError(
        f"the action space is {action_space}; varkit needs Discrete, MultiDiscrete, MultiBinary, or a Box of "
        "floats"
    )
