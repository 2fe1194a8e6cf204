"""Copies of an environment that can be reset, stepped, snapshotted and restored."""

from varkit.simulators.check import check_simulator
from varkit.simulators.make import EnvSource, make_simulator
from varkit.simulators.protocol import NotRestorable, Simulator, Transition

__all__ = ["EnvSource", "NotRestorable", "Simulator", "Transition", "check_simulator", "make_simulator"]
