"""Update rules, and the training loop that runs any of them as a generator of iterates."""

from varkit.updates.catalog import build_rule
from varkit.updates.loop import RECORDS, Iterate, batch_episodes, first_iterate, iterates, sample_batch
from varkit.updates.protocol import RuleState, Update, UpdateRule

__all__ = [
    "RECORDS",
    "Iterate",
    "RuleState",
    "Update",
    "UpdateRule",
    "batch_episodes",
    "build_rule",
    "first_iterate",
    "iterates",
    "sample_batch",
]
