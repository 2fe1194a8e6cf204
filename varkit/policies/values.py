"""Telling which of a policy's outputs is its critic's value. A position alone shows nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from varkit.core.errors import UsageError
from varkit.policies.calls import CLEANRL, GET_VALUE, Call
from varkit.policies.returned import (
    ADVICE,
    STATE,
    VALUE,
    Place,
    described,
    is_statistic,
    label,
    name_of,
    same,
)

NUDGE = 1e-3
"""Small, so that a ReLU which is off stays off."""


def with_value(call: Call, x: Tensor, drawn: list[Place]) -> Call:
    """The call with the place of its value, if it has one. `drawn` holds the action and its probability."""
    if call.method == CLEANRL and hasattr(call.copy.function, GET_VALUE):
        value = getattr(call.copy.function, GET_VALUE)(call.form(first := call.batches(x)[0]))
        if not _one_each(value, len(first)):
            raise _not_a_value(f"its {GET_VALUE}", value, len(first))
        return replace(call, value=GET_VALUE, note=f"The critic is the policy's {GET_VALUE}.")
    first = call.batches(x)[0]
    parts, n = call.parts(first), len(first)
    rest = {place: item for place, item in call.others(first).items() if place not in drawn}
    for place, item in rest.items():
        name = name_of(place)
        harmless = name and (VALUE.fullmatch(name) or not STATE.search(name))
        scalar = torch.is_tensor(item) and not item.ndim
        if not (_one_each(item, n) or scalar or harmless or is_statistic(item, parts)):
            raise _not_a_value(label(place), item, n)
    single = [place for place, item in rest.items() if _one_each(item, n)]
    found = [place for place in single if VALUE.fullmatch(name_of(place))]
    found = found or _with_own_weights(call, x, [place for place in single if not name_of(place)])
    if len(found) == 1:
        return replace(call, value=found[0], note=f"The critic is the policy's {label(found[0])}.")
    if found:
        why = f"{' and '.join(map(label, found))} could each be its value"
    elif unsure := [place for place, item in rest.items() if not is_statistic(item, parts)]:
        why = f"nothing shows {' or '.join(map(label, unsure))} to be its value"
    else:
        return call
    mend = "If it has one, return one number for each observation under the key 'value', or give `critic=`"
    return replace(call, note=f"The policy is measured without a critic: {why}. {mend}.")


def _one_each(output: Any, count: int) -> bool:
    return torch.is_tensor(output) and output.is_floating_point() and output.numel() == count


def _not_a_value(what: str, output: Any, count: int) -> UsageError:
    return UsageError(
        f"beside its distribution the policy returns {described([output])} for {count} observations, as "
        f"{what}, which is not one value for each. If that is a hidden state, the policy is recurrent, and "
        f"varkit cannot measure it. Otherwise {ADVICE}"
    )


def _with_own_weights(call: Call, x: Tensor, places: list[Place]) -> list[Place]:
    """Those that move with weights which leave the distribution as it is, as no function of that can.

    Moving the weights also finds a value that is detached or frozen, or that is one row of a shared head.
    """
    if not places:
        return []
    held = [*call.copy.tensors.values(), *(p for module in call.copy.modules for p in module.parameters())]
    tensors = list({id(tensor): tensor for tensor in held if tensor.is_floating_point()}.values())
    calls = [replace(call, value=place) for place in places]
    outputs, values = call.outputs(x), [each.values(x) for each in calls]
    gradients, found = _gradients(call, x, tensors), set()
    whole = [float(g is None) for g in gradients]
    entries = [0.0 if g is None else NUDGE * (g == 0) for g in gradients]
    for steps in (whole, entries):
        with _moved(tensors, steps):
            rows = torch.tensor(list(map(same, call.outputs(x), outputs)))
            for place, each, before in zip(places, calls, values, strict=True):
                if not same(each.values(x)[rows], before[rows]):  # type: ignore[index]
                    found.add(place)
    return [place for place in places if place in found]


def _gradients(call: Call, x: Tensor, tensors: list[Tensor]) -> tuple[Tensor | None, ...]:
    """Of a random sum of the distribution's outputs, in the frozen tensors too."""
    frozen = [tensor.requires_grad_() for tensor in tensors if not tensor.requires_grad]
    try:
        with torch.enable_grad():
            if not (outputs := call.outputs(x)).requires_grad:
                return (None,) * len(tensors)
            return torch.autograd.grad(outputs, tensors, torch.randn_like(outputs), True, allow_unused=True)
    finally:
        for tensor in frozen:
            tensor.requires_grad_(False)


@contextmanager
def _moved(tensors: list[Tensor], steps: list[Any]) -> Iterator[None]:
    before = [tensor.data for tensor in tensors]
    for tensor, step in zip(tensors, steps, strict=True):
        tensor.data = tensor.data + step * torch.randn_like(tensor)
    try:
        yield
    finally:
        for tensor, data in zip(tensors, before, strict=True):
            tensor.data = data
