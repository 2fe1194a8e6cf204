"""Gradient estimators: a weight on each step's score, and an optional correction."""

from varkit.estimators.catalog import build_estimator, named_estimator
from varkit.estimators.policy_gradient import PolicyGradient
from varkit.estimators.protocol import Batch, Estimator, Weights

__all__ = ["Batch", "Estimator", "PolicyGradient", "Weights", "build_estimator", "named_estimator"]
