"""What a torch policy returns: its distribution, and the other outputs by their places and names."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from varkit.core.errors import UsageError

ADVICE = (
    "pass `varkit.TorchPolicy(function, parameters)`, with a function from observations to a distribution"
)
VALUE = re.compile(r"(state_?|critic_?)?(v|vf|val|value|critic|baseline)s?(_?(pred|estimate)s?)?", re.I)
STATE = re.compile(r"hid|state|mem|rnn|lstm|gru|recurr|carry|^[hc]x?s?$", re.I)
Place = tuple[int | str, ...]
"""The positions, keys and field names that lead to an output."""


class NoDistribution(UsageError):
    def __init__(self, result: object) -> None:
        super().__init__(
            f"the policy returns {described([result])}, and no distribution from torch.distributions: "
            f"{ADVICE}, such as `lambda x: Categorical(logits=network(x))`"
        )


def described(values: Any) -> str:
    def one(value: Any) -> str:
        if isinstance(value, tuple | list):
            return f"({described(value)})"
        return (
            f"a tensor of shape {tuple(value.shape)}"
            if torch.is_tensor(value)
            else f"a {type(value).__name__}"
        )

    return ", ".join(map(one, values))


def _leaves(result: Any, place: Place = ()) -> Iterator[tuple[Place, Any, Any]]:
    """Each output, between its place and what holds it."""
    if isinstance(result, Mapping):
        keys: Any = map(str, result)
    else:
        keys = getattr(result, "_fields", range(len(result)))
    for key, item in zip(keys, result.values() if isinstance(result, Mapping) else result, strict=True):
        if isinstance(item, Mapping | tuple | list):
            yield from _leaves(item, (*place, key))
        elif item is not None:
            yield (*place, key), item, result


def _all_leaves(result: Any) -> Iterator[tuple[Place, Any, Any]]:
    return _leaves(result if isinstance(result, Mapping | tuple | list) else [result])


def distributions(result: Any) -> list[Distribution]:
    """The distribution, as a list of its parts. Only one tuple or list puts several in an order."""
    found = [(item, holder) for _, item, holder in _all_leaves(result) if isinstance(item, Distribution)]
    if not found:
        raise NoDistribution(result)
    if any(holder is not found[0][1] or isinstance(holder, Mapping) for _, holder in found[1:]):
        raise UsageError(
            f"the policy returns {len(found)} distributions. If they are the parts of an action, return "
            f"them in one list, in the action's order. Otherwise {ADVICE}"
        )
    return [item for item, _ in found]


def others(result: Any) -> dict[Place, Any]:
    return {place: item for place, item, _ in _all_leaves(result) if not isinstance(item, Distribution)}


def name_of(place: Place) -> str:
    """Empty for an output that has only a position."""
    return ".".join(key for key in place if isinstance(key, str))


def label(place: Place) -> str:
    """
    >>> label((1, "value"))
    "output[1]['value']"
    """
    return "output" + "".join(f"[{key!r}]" for key in place)


def close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-3, 1e-4, equal_nan=True)


def same(a: Any, b: Any) -> bool:
    if not (torch.is_tensor(a) and torch.is_tensor(b)):
        return type(a) is type(b)
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def holds(output: Any, rows: Tensor) -> bool:
    """Whether an output has these numbers, in any shape."""
    return torch.is_tensor(output) and close(output.reshape(-1), rows.reshape(-1))


def is_statistic(output: Any, parts: list[Any]) -> bool:
    """Whether it is the logits, probabilities, mean, spread, mode or entropy, of a part or of them all."""
    if not torch.is_tensor(output):
        return False
    parts = [*parts]
    for index, part in enumerate(parts):
        while hasattr(part, "base_dist"):
            parts[index] = part = part.base_dist
    n = parts[0].batch_shape[0]
    for group in [parts, *([part] for part in parts[: len(parts) * (len(parts) > 1)])]:
        for statistic in (
            lambda d: d.probs,
            lambda d: d.logits,
            lambda d: d.mode,
            lambda d: d.mean,
            lambda d: d.mean.tanh(),
            lambda d: d.variance,
            lambda d: d.stddev,
            lambda d: d.stddev.log(),
            lambda d: d.entropy(),
        ):
            with suppress(AttributeError, NotImplementedError):
                own = torch.cat([statistic(d).reshape(n, -1) for d in group], dim=1)
                if holds(output, own) or (holds(output, own[0]) and same(own, own[:1].expand_as(own))):
                    return True
        if all(isinstance(d, torch.distributions.Categorical) for d in group):
            logits = [row for d in group for row in d.logits.reshape(n, -1, d.logits.shape[-1]).unbind(1)]
            sizes = [row.shape[1] for row in logits]
            if output.numel() == n * sum(sizes):  # Logits before their normalising and their mask.
                pairs = zip(output.double().reshape(n, -1).split(sizes, dim=1), logits, strict=True)
                if all(close(x.masked_fill(y < -1e4, -1e30).softmax(1), y.exp()) for x, y in pairs):
                    return True
    return False
