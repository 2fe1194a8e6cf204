"""The observation normaliser of a policy in training."""

from dataclasses import replace

import numpy as np

from varkit.networks import Normalizer, absorb
from varkit.policies import MLPPolicy

CLIP = 10.0
MIN_STD = 1e-3
"""So that an input which has barely varied yet is not blown up."""


def moments(observations: np.ndarray) -> np.ndarray:
    """(3, observation size): the count, the sum and the sum of squares."""
    x = observations.astype(np.float64)
    return np.array([np.full(x.shape[1], len(x)), x.sum(0), np.einsum("ij,ij->j", x, x)])


def normalizer_from(sums: np.ndarray) -> Normalizer:
    mean = sums[1] / sums[0]
    std = np.sqrt(np.maximum(sums[2] / sums[0] - mean**2, MIN_STD**2))
    return Normalizer(mean.astype(np.float32), std.astype(np.float32), CLIP)


def renormalized(policy: MLPPolicy, new: Normalizer) -> MLPPolicy:
    """The same function behind a new normaliser, except where an input is clipped.

    The first layer absorbs the change, so that the policy moves only by the steps whose KL is recorded.
    """
    old, parameters = policy.normalizer, policy.parameters.copy()
    assert old is not None
    absorb(policy.network.layers(parameters)[0], old, new)
    return replace(policy, parameters=parameters, normalizer=new)
