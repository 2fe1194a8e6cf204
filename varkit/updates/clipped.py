"""PPO's clipped surrogate, of which A2C's step is the case with one pass and no clip."""

from dataclasses import dataclass

import numpy as np

from varkit.core.errors import UsageError
from varkit.core.threads import chunks
from varkit.estimators import Batch, Weights
from varkit.policies import Family, Trainable
from varkit.updates.optimizers import Optimizer
from varkit.updates.protocol import RuleState, Update

Column = np.ndarray | float
"""One number, or one for each fork of a stack, (forks, 1)."""


def surrogate_cotangent(
    family: Family,
    outputs: np.ndarray,
    actions: np.ndarray,
    ratios: np.ndarray,
    advantages: np.ndarray,
    clip: Column,
    entropy: Column,
) -> np.ndarray:
    """(..., n, k): d/d eta of min(r A, clip(r) A) + entropy * H at each step, with r = pi / pi_old.

    See Schulman et al. (2017), *Proximal Policy Optimization Algorithms*, arXiv:1707.06347.
    """
    held = (ratios - 1) * np.sign(advantages) > clip
    cotangent = np.where(held, 0, ratios * advantages)[..., None] * family.score(outputs, actions)
    if np.any(entropy):
        if not hasattr(family, "entropy_gradient"):
            raise UsageError(f"an entropy bonus needs the entropy in closed form, which {family} lacks")
        cotangent += np.expand_dims(entropy, -1) * family.entropy_gradient(outputs)
    return cotangent


def clip_norm(gradient: np.ndarray, limit: Column) -> None:
    """In place, as `torch.nn.utils.clip_grad_norm_` does."""
    norm = np.sqrt(np.vecdot(gradient, gradient))[..., None]
    gradient *= np.minimum(limit / (norm + 1e-6), 1).astype(gradient.dtype)


@dataclass(frozen=True)
class Clipped:
    """Steps of an optimiser up the surrogate, with any estimator's weights as the advantages."""

    optimizer: Optimizer
    learning_rate: float
    max_grad_norm: float
    ent_coef: float
    epochs: int = 1
    minibatch: int | None = None
    """None is the whole batch."""
    clip_range: float = np.inf

    def update(
        self, policy: Trainable, batch: Batch, weights: Weights, state: RuleState, rng: np.random.Generator
    ) -> Update:
        if weights.correction is not None and self.clip_range < np.inf:
            raise UsageError("PPO's clip cannot bound an estimator's correction term: use a2c or trpo")
        batch.cotangent(weights)  # It checks them.
        data, family, old = batch.trajectories, weights.family or policy.family, batch.jacobian.outputs
        parameters, log_probs = policy.parameters.copy(), family.log_prob(old, data.actions)
        moments = {name: x.copy() for name, x in (state or self.optimizer.start(len(parameters))).items()}
        for _ in range(self.epochs):
            order = rng.permutation(len(data))
            # Batches vary in size, so a last minibatch of a few steps would be usual. These are all alike.
            for rows in np.array_split(order, len(chunks(len(data), self.minibatch or len(data)))):
                jacobian = policy.with_parameters(parameters).linearize(
                    data.observations[rows], batch.threads
                )
                outputs, actions = jacobian.outputs, data.actions[rows]
                ratios = np.exp(family.log_prob(outputs, actions) - log_probs[rows])
                cotangent = surrogate_cotangent(
                    family, outputs, actions, ratios, weights.weights[rows], self.clip_range, self.ent_coef
                )
                if weights.correction is not None:
                    cotangent += weights.correction[rows]
                gradient = (jacobian.pullback(cotangent) / -len(rows)).astype(np.float32)
                clip_norm(gradient, self.max_grad_norm)
                self.optimizer.step(parameters, gradient, moments, self.learning_rate)
        new = policy.with_parameters(parameters).outputs(data.observations)
        return Update(parameters, moments, float(family.kl(old, new).mean()))
