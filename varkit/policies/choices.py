"""Discrete families seen as tables of logits, and as lists of their actions."""

from math import prod
from typing import TypeGuard

import numpy as np

from varkit.policies.factored import MultiBernoulli, MultiCategorical
from varkit.policies.families import Categorical, Family, is_enumerable

Choices = Categorical | MultiCategorical | MultiBernoulli
"""Each has `sizes`, the options of each choice; `table`, from eta to logits (..., choices, most options); and
`flat`, from such a table back to eta."""


def has_logits(family: Family) -> TypeGuard[Choices]:
    """A subclass may read its outputs in another way."""
    return type(family) in (Categorical, MultiCategorical, MultiBernoulli)


def action_count(family: Family) -> float:
    """Infinite where the actions cannot be listed."""
    return family.size if is_enumerable(family) else prod(family.sizes) if has_logits(family) else np.inf


def every_action(family: Family, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All `action_count` actions (M, ...), and their probabilities (n, M)."""
    if is_enumerable(family):
        return np.arange(family.size), family.probabilities(outputs)
    assert has_logits(family)
    actions = np.array(list(np.ndindex(*family.sizes)))
    return actions, np.exp(family.log_prob(outputs[:, None], actions[None]))


def is_discrete(family: Family) -> bool:
    return is_enumerable(family) or has_logits(family)


def chances(family: Family, outputs: np.ndarray) -> np.ndarray:
    """Of each option of each choice of a discrete family, (..., choices, most options)."""
    if is_enumerable(family):
        return family.probabilities(outputs)[..., None, :]
    assert has_logits(family)
    return Categorical(max(family.sizes)).probabilities(family.table(outputs))
