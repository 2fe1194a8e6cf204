"""A private copy of a user's torch policy, so that nothing done to it reaches the user's own."""

import dis
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, distributions, nn
from torch.overrides import TorchFunctionMode

from varkit.core.errors import UsageError

Memo = dict[int, Any]
LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names} - {"builtins"}
TORCHS_OWN = frozenset(vars(nn.Module()))


@contextmanager
def recording() -> Iterator[None]:
    """The caller may be within `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@dataclass(frozen=True, eq=False)
class Copy:
    """A module or a function, with copies on the CPU of all that it holds or names."""

    function: Callable[..., Any]
    tensors: dict[str, Tensor]
    """Its parameters."""
    modules: list[nn.Module]
    kept: list[Tensor]
    """What stands for the tensors that an earlier call left on it, with their graphs cut."""

    @classmethod
    def of(cls, function: Callable[..., Any], tensors: dict[str, Tensor]) -> "Copy":
        memo: Memo = {}
        try:
            with torch.inference_mode(False), torch.no_grad(), _CutGraphs() as cut:
                function = (
                    _rebound(function, memo) if type(function) is FunctionType else deepcopy(function, memo)
                )
                _pair_scripted(memo)
                tensors = deepcopy(tensors, memo)
                for module in _of_type(nn.Module, memo):
                    vars(module).update(
                        {name: _rebound(x, memo) for name, x in vars(module).items() if _is_local(x)}
                    )
        except Exception as error:
            raise UsageError(
                "varkit measures a copy of the policy, but it holds something that cannot be copied "
                f"({error}). Pass `varkit.TorchPolicy(function, parameters)`, with a function that names "
                "only its networks"
            ) from error
        for tensor in _of_type(Tensor, memo):
            half = tensor.dtype in (torch.float16, torch.bfloat16)
            tensor.grad, tensor.data = None, tensor.data.to("cpu", torch.float32 if half else tensor.dtype)
        return cls(function, tensors, _of_type(nn.Module, memo), cut.kept)

    @cached_property
    def _contents(self) -> list[tuple[Any, Any]]:
        """Where a call may leave things, and what is there at first."""
        places: list[Any] = [vars(module) for module in self.modules]
        own = [value for place in places for name, value in place.items() if name not in TORCHS_OWN]
        return [(place, place.copy()) for place in places + [x for x in own if type(x) in (list, dict)]]

    @contextmanager
    def running(self) -> Iterator[None]:
        """For calls. What they leave on the modules is dropped: it would hold their graphs and fill memory.

        torch's check of a distribution's arguments is off. It is slow, and varkit's own names the step.
        """
        contents, before = self._contents, distributions.Distribution._validate_args
        distributions.Distribution.set_default_validate_args(False)
        try:
            yield
        finally:
            distributions.Distribution.set_default_validate_args(before)
            for place, first in contents:
                if type(place) is list:
                    place[:] = first
                    continue
                place.update(first)
                for name in place.keys() - first.keys() if len(place) > len(first) else ():
                    del place[name]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_contents"}


class _CutGraphs(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that was computed from parameters, which torch refuses."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            self.kept.append(args[0].detach().clone().requires_grad_())
            return self.kept[-1]
        return function(*args, **(kwargs or {}))


def _of_type(kind: type, memo: Memo) -> list[Any]:
    return [value for value in memo.values() if isinstance(value, kind)]


def _pair_scripted(memo: Memo) -> None:
    """TorchScript copies its parameters without telling the memo."""
    for original in memo.get(id(memo), []).copy():
        if isinstance(original, torch.jit.ScriptModule):
            for old, new in zip(original.parameters(), memo[id(original)].parameters(), strict=True):
                memo[id(old)] = new.requires_grad_(old.requires_grad)


def _is_local(value: object) -> bool:
    """Whether it is the user's lambda or nested function, which `deepcopy` leaves tied to the original."""
    if type(value) is not FunctionType:
        return False
    return (
        "<" in value.__code__.co_qualname
        and value.__globals__.get("__name__", "").split(".")[0] not in LIBRARIES
    )


def _globals_in(code: CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return names + [
        name for inner in code.co_consts if isinstance(inner, CodeType) for name in _globals_in(inner)
    ]


def _rebound(function: FunctionType, memo: Memo) -> FunctionType:
    """The same code over copies of the variables that it names; or itself, if none of them can change."""
    if id(function) in memo:
        return memo[id(function)]
    scope, cells = dict(function.__globals__), tuple(CellType() for _ in function.__closure__ or ())
    twin = memo[id(function)] = FunctionType(function.__code__, scope, function.__name__, None, cells)
    differs = False

    def copied(value: Any) -> Any:
        nonlocal differs
        if _is_local(value) or (type(value) is FunctionType and value.__globals__ is function.__globals__):
            result: Any = _rebound(value, memo)
        else:
            result = value if isinstance(value, ModuleType) else deepcopy(value, memo)
        differs |= result is not value
        return result

    scope |= {name: copied(scope[name]) for name in _globals_in(function.__code__) if name in scope}
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        if original != CellType():  # A variable that has no value yet.
            cell.cell_contents = copied(original.cell_contents)
    twin.__defaults__, twin.__kwdefaults__ = copied(function.__defaults__), copied(function.__kwdefaults__)
    memo[id(function)] = twin if differs else function
    return memo[id(function)]
