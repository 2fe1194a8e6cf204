"""Estimators for a policy that stands still: their baselines are fitted well once, on other episodes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from varkit.baselines import Steps, TDBaseline
from varkit.episodes.returns import Critic
from varkit.estimators.policy_gradient import PolicyGradient, action_targets
from varkit.estimators.protocol import Batch, Needs, Weights


def fit_thoroughly(baseline: Any, steps: Steps, rng: np.random.Generator) -> Any:
    """A state or action baseline. A network takes many passes, and keeps its own pace for later fits."""
    if isinstance(baseline, TDBaseline):
        return baseline.fit_thoroughly(steps, rng)
    if (usual := getattr(baseline, "regressor", None)) is None:
        return baseline.fit(steps, rng)
    fitted = replace(baseline, regressor=usual.for_one_fit(len(steps.times))).fit(steps, rng)
    return replace(fitted, regressor=fitted.regressor.paced_as(usual))


def with_fitted_actions(estimator: PolicyGradient, batch: Batch, rng: np.random.Generator) -> PolicyGradient:
    """Its action baseline starts from a thorough fit on `batch`, under its state baseline as that is."""
    if (phi := estimator.action_baseline) is None:
        return estimator
    steps = action_targets(phi, estimator.baseline, estimator.seen(batch).steps, estimator.gae_lambda)
    return replace(estimator, action_baseline=fit_thoroughly(phi, steps, rng))


@dataclass(frozen=True, eq=False)
class FixedCritic:
    """A `Baseline` that never learns."""

    critic: Critic

    def fit(self, steps: Steps, rng: np.random.Generator) -> "FixedCritic":
        return self

    def predict(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self.critic(observations, times)


@dataclass(frozen=True, eq=False)
class Frozen:
    """A `PolicyGradient` whose baselines stay as they are."""

    plain: PolicyGradient
    bootstrap: bool = False
    """Whether the state baseline's value is added where a time limit cuts an episode."""

    @property
    def needs(self) -> Needs:
        return Needs(bounds=self.plain.capg)

    def weigh(self, batch: Batch, rng: np.random.Generator) -> tuple[Weights, "Frozen"]:
        plain, batch = self.plain, self.plain.seen(batch)
        actions = [] if plain.action_baseline is None else [plain.action_baseline]
        last = plain.baseline.predict if self.bootstrap else None
        return plain.weights(batch, batch.folds(1), [plain.baseline], actions, last), self
