"""Measure the variance and bias of policy-gradient estimators."""

from importlib import import_module
from typing import Any

from varkit import registry

__version__ = "0.1.0"

# Public names load on first use, so that `varkit --help` stays quick.
_EXPORTS = {
    "agent": ["Agent"],
    "agents": ["find_checkpoints", "load_agent"],
    "baselines": ["ActionBaseline", "Baseline", "Steps"],
    "check": ["check_estimator"],
    "config": ["CompareConfig", "DecomposeConfig", "TrainConfig"],
    "errors": ["RunError", "UsageError"],
    "estimators": ["Batch", "Estimator", "PolicyGradient", "Weights"],
    "experiment": ["train"],
    "measure": ["compare", "decompose"],
    "policies": ["MLPPolicy", "Policy"],
    "simulators": ["Simulator", "check_simulator"],
    "store": ["save"],
    "trajectories": ["Trajectories"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'varkit' has no attribute {name!r}")
    return getattr(import_module(f"varkit.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


registry.register()
