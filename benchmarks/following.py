"""An estimator whose lambda follows its own step gain. `python -m benchmarks learning` trains with it."""

from dataclasses import dataclass, field, replace

import numpy as np

import varkit
from varkit.episodes.returns import generalized_advantages
from varkit.updates.trust_region import natural_step

LAMBDAS = 0.5, 0.8, 0.95
MEMORY = 0.97
"""What is left of the gains after each batch. One batch's are mostly noise."""
FISHER_EVERY = 4


@dataclass(frozen=True, eq=False)
class Following:
    """GAE at the lambda whose steps have lately gained most. It costs no simulator steps.

    Each batch gives a natural step for each lambda, all of one KL divergence. The next batch's gradient at
    lambda 1 then says what each would have gained.
    """

    gains: np.ndarray = field(default_factory=lambda: np.array([0, 1e-9, 0]))
    steps: np.ndarray | None = None
    """(lambdas, parameters), from the last batch."""

    def weigh(self, batch: varkit.Batch, rng: np.random.Generator) -> tuple[varkit.Weights, "Following"]:
        columns = batch.rewards, batch.values, batch.next_values, batch.last
        signals = [generalized_advantages(*columns, batch.gamma, x) for x in (*LAMBDAS, 1.0)]
        *gradients, reference = (batch.gradient(varkit.Weights(x - x.mean())) for x in signals)
        # The choice rests on earlier batches alone, so that it adds no bias to this one's weights.
        weights, gains = signals[np.argmax(self.gains)], self.gains
        if self.steps is not None:
            gains = MEMORY * gains + self.steps @ reference / np.linalg.norm(reference)
        config, some = varkit.TrainConfig(), batch.trajectories.observations[::FISHER_EVERY]
        fisher = batch.policy.linearize(some).fisher_product
        steps = [natural_step(fisher, x, 1.0, config.cg_steps, config.cg_damping) for x in gradients]
        return varkit.Weights(weights), replace(self, gains=gains, steps=np.array(steps, float))
