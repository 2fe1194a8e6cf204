"""The trainer: one loop, its two collectors, and its update rules."""

from varkit.updates.runs import RECORDS, Iterate, batch_episodes, first_iterate, iterates
from varkit.updates.stack import UpdateRule

__all__ = ["RECORDS", "Iterate", "UpdateRule", "batch_episodes", "first_iterate", "iterates"]
