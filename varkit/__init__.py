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
    "cluster": ["workers"],
    "config": ["CompareConfig", "DecomposeConfig", "ReportConfig", "TrainConfig"],
    "errors": ["RunError", "UsageError"],
    "estimators": ["Batch", "Estimator", "PolicyGradient", "Weights"],
    "experiment": ["train"],
    "exporting": ["export"],
    "measure": ["compare", "decompose"],
    "plots": ["plot"],
    "policies": ["MLPPolicy", "Policy"],
    "reports": ["report"],
    "simulators": ["Simulator", "check_simulator"],
    "store": ["save"],
    "studies": ["load", "summarize", "sweep"],
    "trajectories": ["Trajectories"],
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name == "problems":
        return import_module("varkit.problems")
    if name not in _HOME:
        raise AttributeError(f"module 'varkit' has no attribute {name!r}")
    return getattr(import_module(f"varkit.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


registry.register()
