"""The clipped-action score, for any estimator."""

from dataclasses import dataclass, replace

import numpy as np

from varkit.core.errors import UsageError
from varkit.estimators.protocol import Batch, Estimator, Needs, Weights, held_out_values, needs_of, unshared
from varkit.policies import Beta, Gaussian, TanhGaussian
from varkit.policies.choices import is_discrete
from varkit.policies.clipped import ClippedGaussian, Rescored


def as_clipped(batch: Batch) -> Batch:
    """The batch with the actions that the environment got, and a policy that scores those."""
    family, data = batch.policy.family, batch.trajectories
    if is_discrete(family):
        return batch
    if batch.bounds is None:
        raise UsageError("capg needs the bounds of the actions: give the Batch its `bounds`")
    low, high = batch.bounds
    if type(family) in (TanhGaussian, Beta) or not np.isfinite([low, high]).any():
        return batch
    if type(family) is not Gaussian:
        raise UsageError(f"capg needs independent Gaussian actions, not {type(family).__name__}")
    clipped = ClippedGaussian(family.size, tuple(low.tolist()), tuple(high.tolist()))
    return replace(
        batch,
        trajectories=replace(data, actions=np.clip(data.actions, low, high)),
        policy=Rescored(batch.policy, clipped),
    )


@dataclass(frozen=True, eq=False)
class ClippedScores:
    """Another estimator's weights on the clipped-action score.

    It is shown only the clipped actions, so its weights cannot depend on more, and no bias is added.
    """

    estimator: Estimator

    @property
    def needs(self) -> Needs:
        return replace(needs_of(self.estimator), bounds=True)

    def weigh(self, batch: Batch, rng: np.random.Generator) -> tuple[Weights, "ClippedScores"]:
        clipped = as_clipped(batch)
        weights, following = unshared(self.estimator).weigh(clipped, rng)
        if clipped is not batch and weights.correction is not None:
            raise UsageError("capg cannot follow an estimator whose correction is for the unclipped action")
        return replace(weights, family=clipped.policy.family), ClippedScores(following)

    def predict(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        return held_out_values(self.estimator, observations, times)
