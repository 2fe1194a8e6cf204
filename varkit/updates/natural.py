"""TRPO and TNPG: a natural-gradient step on the whole batch, or the mean of the folds' steps."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from varkit.config.settings import kl_limit
from varkit.core.threads import chunks, threaded_map
from varkit.episodes.trajectories import Trajectories
from varkit.estimators import Batch, Weights
from varkit.policies import Policy, Trainable
from varkit.updates.protocol import RuleState, Update
from varkit.updates.trust_region import OUTCOMES, Search, full_step, line_search, mean_cosine, natural_step

CHUNK = 2048


@dataclass(frozen=True)
class NaturalGradient:
    """The step along F^-1 g that reaches the KL limit, cut back until it is within it and gains."""

    max_kl: float
    """The limit on each fold's step."""
    cg_steps: int
    cg_damping: float
    trials: int
    """Of the line search. With 1 this is TNPG, and with 0 the step is taken whatever it does."""
    folds: int = 1
    """The parts of the batch that each take a step of their own."""
    fisher_steps: int | None = None
    """The most steps in a Fisher matrix. The gradient and the line search always have them all."""
    final_kl: float | None = None
    """The limit moves evenly to this over `updates`. The rule's state counts them."""
    updates: int = 1

    def update(
        self, policy: Trainable, batch: Batch, weights: Weights, state: RuleState, rng: np.random.Generator
    ) -> Update:
        cotangent, searches = batch.cotangent(weights) * _tells_actions_apart(batch.trajectories), []
        done = int(state.get("updates", 0))
        limit = kl_limit(self.max_kl, self.final_kl, self.updates, min(done, self.updates - 1))
        for rows in batch.folds(self.folds):
            jacobian = batch.jacobian_of(rows)
            gradient = jacobian.pullback(cotangent[rows])
            if self.fisher_steps and (size := rows.stop - rows.start) > self.fisher_steps:
                # Steps of a gait are periodic, so each is drawn from within its stretch of the batch.
                picks = (
                    (np.arange(self.fisher_steps) + rng.random(self.fisher_steps)) * size / self.fisher_steps
                )
                some = batch.trajectories.observations[rows][np.minimum(picks.astype(int), size - 1)]
                jacobian = policy.linearize(some, batch.threads)
            step = natural_step(jacobian.fisher_product, gradient, limit, self.cg_steps, self.cg_damping)
            if isinstance(step, str):
                searches.append(Search(policy.parameters, step))
            else:
                evaluate = surrogate(policy, batch, weights, rows)
                searches.append(
                    line_search(evaluate, policy.parameters, step, limit, self.trials)
                    if self.trials
                    else full_step(evaluate, policy.parameters, step)
                )

        parameters, kl, cosine = searches[0].parameters, searches[0].kl, np.nan
        if self.folds > 1:
            # Steps are averaged rather than parameters, so that refused updates change no bit.
            steps = np.array([x.parameters.astype(np.float64) - policy.parameters for x in searches])
            parameters = (policy.parameters + steps.mean(0)).astype(np.float32)
            _, kl = surrogate(policy, batch, weights, slice(0, len(cotangent)))(parameters)
            cosine = mean_cosine(steps, batch.jacobian.fisher_product)
        return Update(
            parameters,
            {} if self.final_kl is None else {"updates": np.array(done + 1)},
            kl,
            outcome=max((x.outcome for x in searches), key=OUTCOMES.index),
            trials=float(np.mean([x.trials for x in searches])),
            fold_kl=float(np.mean([x.kl for x in searches])),
            fold_cosine=cosine,
        )


def _tells_actions_apart(data: Trajectories) -> bool:
    """False if several episodes all got the same rewards, as on a solved CartPole.

    The weights are then only the baseline's error, which a trust region would blow up to a full step.
    """
    if len(data.lengths) == 1 or np.ptp(data.lengths):
        return True
    return bool(np.ptp(data.rewards.reshape(len(data.lengths), -1), axis=0).any())


def surrogate(
    policy: Trainable, batch: Batch, weights: Weights, rows: slice
) -> Callable[[np.ndarray], tuple[float, float]]:
    """New parameters -> the gain and the mean KL on `rows`.

    The gain is mean[(pi_new / pi - 1) weight + correction . (eta_new - eta)], whose gradient is the
    estimator's.
    """
    data, family, size = batch.trajectories, weights.family or policy.family, rows.stop - rows.start
    parts = [slice(rows.start + part.start, rows.start + part.stop) for part in chunks(size, CHUNK)]

    def sums(candidate: Policy, part: slice) -> tuple[float, float]:
        old, new = batch.jacobian.outputs[part], candidate.outputs(data.observations[part])
        with np.errstate(all="ignore"):  # A wild candidate may overflow; the line search then refuses it.
            log_ratio = family.log_prob(new, data.actions[part]) - family.log_prob(old, data.actions[part])
            gain = np.expm1(log_ratio) @ weights.weights[part]
            if weights.correction is not None:
                gain += (weights.correction[part] * (new - old)).sum()
            return gain, family.kl(old, new).sum()

    def evaluate(parameters: np.ndarray) -> tuple[float, float]:
        candidate = policy.with_parameters(parameters)
        gain, kl = np.sum(threaded_map(partial(sums, candidate), parts, batch.threads), axis=0) / size
        return gain, kl

    return evaluate
