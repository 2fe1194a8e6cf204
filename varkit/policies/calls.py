"""Calling a user's torch policy, and finding its distribution and its values in what comes back."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from varkit.policies.copies import Copy
from varkit.policies.distributions import outputs_of
from varkit.policies.inputs import Form
from varkit.policies.returned import NoDistribution, Place, distributions, others

CLEANRL, GET_VALUE = "get_action_and_value", "get_value"


@dataclass(frozen=True, eq=False)
class Call:
    """One way to call a policy on flat observations (n, size). Use it within `copy.running()`."""

    copy: Copy
    form: Form
    method: str = "__call__"
    draws: bool = False
    """Whether it samples and returns the action and its log-probability, as CleanRL's agents do."""
    batched: bool = True
    value: Place | str | None = None
    """Where the critic's value is among its outputs, or the method that gives it."""
    note: str | None = None
    """What to tell the user about that."""

    def result(self, x: Tensor, *more: Tensor) -> Any:
        return getattr(self.copy.function, self.method)(self.form(x), *more)

    def others(self, x: Tensor, *more: Tensor) -> dict[Place, Any]:
        """What it returns beside any distribution. torch's generator stays where it was."""
        with torch.random.fork_rng(devices=[], enabled=self.draws):
            return others(self.result(x, *more))

    def parts(self, x: Tensor) -> list[Distribution]:
        """A distribution for each part of an action, with a row for each observation."""
        parts = _drawn_from(lambda: self.result(x)) if self.draws else distributions(self.result(x))
        if len(x) == 1:  # `squeeze()` takes the batch's axis from a batch of one.
            parts = [d if d.batch_shape[:1] == (1,) else d.expand((1, *d.batch_shape)) for d in parts]
        return parts

    def distribution(self, x: Tensor) -> Any:
        """One distribution, or the list of several."""
        return parts[0] if len(parts := self.parts(x)) == 1 else parts

    def batches(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x,) if self.batched else x.split(1)

    def outputs(self, x: Tensor) -> Tensor:
        parts = [outputs_of(self.distribution(part)) for part in self.batches(x)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def values(self, x: Tensor) -> Tensor | None:
        """(n,), if the policy comes with a critic."""
        if self.value is None:
            return None
        if isinstance(self.value, str):
            parts = [getattr(self.copy.function, self.value)(self.form(part)) for part in self.batches(x)]
        else:
            parts = [self.others(part)[self.value] for part in self.batches(x)]
        return torch.cat([part.reshape(-1) for part in parts])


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
