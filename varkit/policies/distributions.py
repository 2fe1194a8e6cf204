"""Reading a distribution from `torch.distributions` as a `Family` and its outputs."""

from typing import Any

import torch
from torch import Tensor, distributions

from varkit.core.errors import UsageError
from varkit.policies.factored import MultiBernoulli, MultiCategorical
from varkit.policies.families import Categorical, Family, Gaussian


def family_for(distribution: Any) -> Family:
    """The family of a distribution over a batch of actions, or of a list with one for each part of them."""
    return _read(distribution)[1]


def outputs_of(distribution: Any) -> Tensor:
    """eta, (n, k), for `family_for(distribution)`. It is differentiable, and `vmap` can trace it."""
    return _read(distribution)[0]


def _rows(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:1], -1)


def _bare(distribution: Any) -> Any:
    while type(distribution) is distributions.Independent:
        distribution = distribution.base_dist
    return distribution


def _read(distribution: Any) -> tuple[Tensor, Family]:
    parts = [_bare(x) for x in (distribution if isinstance(distribution, list | tuple) else [distribution])]
    distribution = parts[0] if len(parts) == 1 else distribution
    if parts and all(type(part) is distributions.Categorical for part in parts):
        sizes = [part.logits.shape[-1] for part in parts for _ in range(part.batch_shape[1:].numel())]
        logits = torch.cat([_rows(part.logits) for part in parts], dim=1)
        return logits, Categorical(sizes[0]) if len(sizes) == 1 else MultiCategorical(tuple(sizes))
    if type(distribution) is distributions.Bernoulli:
        logits = _rows(distribution.logits)
        return logits, MultiBernoulli(logits.shape[1])
    if type(distribution) is distributions.Normal:
        mean, std = _rows(distribution.loc), _rows(distribution.scale)
        return torch.cat([mean, std.log()], dim=1), Gaussian(mean.shape[1])
    raise UsageError(
        f"the policy returns a {type(distribution).__name__}; it must return a Categorical, a list of them, "
        "a Bernoulli or a Normal from torch.distributions"
    )
