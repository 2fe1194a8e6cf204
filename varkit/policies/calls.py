"""Calling a user's torch policy, and finding its distribution and its values in what comes back."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from varkit.core.errors import UsageError
from varkit.policies.copies import Copy
from varkit.policies.distributions import outputs_of
from varkit.policies.inputs import Form

ADVICE = (
    "pass `varkit.TorchPolicy(function, parameters)`, with a function from observations to a distribution"
)
CLEANRL = "get_action_and_value"


@dataclass(frozen=True, eq=False)
class Call:
    """One way to call a policy on flat observations (n, size). Use it within `copy.running()`."""

    copy: Copy
    form: Form
    method: str = "__call__"
    draws: bool = False
    """Whether it samples and returns (action, log-probability, ...), as CleanRL's agents do."""
    batched: bool = True

    def result(self, x: Tensor, *more: Tensor) -> Any:
        return getattr(self.copy.function, self.method)(self.form(x), *more)

    def distribution(self, x: Tensor) -> Any:
        """A distribution with a row for each observation, or a list of them for the parts of an action."""
        parts = _drawn_from(lambda: self.result(x)) if self.draws else split(self.result(x))[0]
        if len(x) == 1:  # `squeeze()` takes the batch's axis from a batch of one.
            parts = [d if d.batch_shape[:1] == (1,) else d.expand((1, *d.batch_shape)) for d in parts]
        return parts[0] if len(parts) == 1 else parts

    def batches(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x,) if self.batched else x.split(1)

    def outputs(self, x: Tensor) -> Tensor:
        parts = [outputs_of(self.distribution(part)) for part in self.batches(x)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def values(self, x: Tensor) -> Tensor | None:
        """(n,), if the policy comes with a critic."""
        parts = [self._values(part) for part in self.batches(x)]
        return None if parts[0] is None else torch.cat([part.reshape(-1) for part in parts])

    def _values(self, x: Tensor) -> Any:
        if not self.draws:
            others = split(self.result(x))[1]
        elif self.method == CLEANRL and hasattr(self.copy.function, "get_value"):
            others = [self.copy.function.get_value(self.form(x))]
        else:
            with torch.random.fork_rng(devices=[]):
                others = self.result(x)[3:]
        if not others:
            return None
        value = others[0]
        if len(others) > 1 or not (
            torch.is_tensor(value) and value.is_floating_point() and value.numel() == len(x)
        ):
            raise UsageError(
                f"beside its distribution the policy returns {described(others)} for {len(x)} observations, "
                "which is not one value for each. If that is a hidden state, the policy is recurrent, and "
                f"varkit cannot measure it. Otherwise {ADVICE}"
            )
        return value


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


def _are_distributions(value: object) -> bool:
    return isinstance(value, tuple | list) and bool(value) and all(isinstance(x, Distribution) for x in value)


def split(result: Any) -> tuple[list[Distribution], list[Any]]:
    """The distribution, as a list of its parts, and whatever else was returned."""
    several = isinstance(result, tuple | list) and not _are_distributions(result)
    items = result.values() if isinstance(result, Mapping) else result if several else [result]
    found, others = [], []
    for item in items:
        if isinstance(item, Distribution) or _are_distributions(item):
            found.append([item] if isinstance(item, Distribution) else list(item))
        elif item is not None:
            others.append(item)
    if len(found) != 1:
        raise (
            NoDistribution(result)
            if not found
            else UsageError(f"the policy returns {len(found)} distributions: {ADVICE}")
        )
    return found[0], others


class _Drawn(BaseException):
    """Ends a call at its first draw. No `except Exception` in the user's code stops it."""


def _stop(*_: object, **__: object) -> None:
    raise _Drawn


@contextmanager
def _intercepted(made: list[Distribution]) -> Iterator[None]:
    """Lists the distributions that this thread makes. Drawing from one raises `_Drawn`."""
    original, thread = Distribution.__init__, threading.get_ident()

    def initialize(self: Distribution, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if threading.get_ident() == thread:
            made.append(self)
            vars(self).update(sample=_stop, rsample=_stop)

    Distribution.__init__ = initialize  # type: ignore[method-assign]
    try:
        yield
    finally:
        Distribution.__init__ = original  # type: ignore[method-assign]
        for distribution in made:
            del vars(distribution)["sample"], vars(distribution)["rsample"]


def _drawn_from(call: Callable[[], Any]) -> list[Distribution]:
    """The distributions that `call` has made when it first samples, less those inside another."""
    made: list[Distribution] = []
    with suppress(_Drawn), _intercepted(made):
        raise NoDistribution(call())
    inner = {id(value) for distribution in made for value in vars(distribution).values()}
    return [distribution for distribution in made if id(distribution) not in inner]
