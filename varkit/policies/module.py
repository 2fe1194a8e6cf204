"""The general policy: a torch module or function, differentiated by autograd."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from varkit.policies.adoption import adopt
from varkit.policies.copies import Copy
from varkit.policies.derivatives import Derivatives
from varkit.policies.families import Family
from varkit.policies.function import TorchPolicy
from varkit.policies.jacobian import ModuleJacobian, shaped_like

CHECKED = 8
"""The observations on which each fast path is checked."""


@dataclass(frozen=True, eq=False)
class ModulePolicy:
    """A private, frozen copy of a torch module or function that maps observations to a distribution."""

    name: str
    derivatives: Derivatives

    def __repr__(self) -> str:
        return f"<ModulePolicy: {self.name}, {self.family}, {len(self.parameters):,} parameters>"

    @classmethod
    def wrap(
        cls,
        source: Any,
        observations: np.ndarray,
        space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        seen: tuple[Any, ...] = (),
        masks: str | None = None,
    ) -> "ModulePolicy":
        """Check a module or a `TorchPolicy` on two or more observations (n, size), flattened from `space`."""
        given, x = source if isinstance(source, TorchPolicy) else TorchPolicy(source), _tensor(observations)
        distinct = np.unique(observations, axis=0)
        sample = np.random.default_rng(0).permutation(distinct if len(distinct) > 1 else observations)[
            :CHECKED
        ]
        return cls(
            given.name, Derivatives(adopt(given, x, space, action_space, seen, masks), _tensor(sample))
        )

    @property
    def family(self) -> Family:
        return self.derivatives.adopted.family

    @property
    def notes(self) -> tuple[str, ...]:
        return self.derivatives.adopted.notes

    @property
    def critic(self) -> Callable[[np.ndarray, np.ndarray], np.ndarray] | None:
        """From the values that it returns, if it does."""
        return None if self.derivatives.adopted.call.value is None else self._values

    @property
    def critic_notes(self) -> tuple[str, ...]:
        """Which output is the critic, or why none is."""
        return (note,) if (note := self.derivatives.adopted.call.note) else ()

    @property
    def shaped(self) -> bool:
        """Whether it gets observations in the environment's own shape."""
        return self.derivatives.adopted.call.form.space is not None

    @cached_property
    def parameters(self) -> np.ndarray:
        return torch.cat(
            [tensor.detach().reshape(-1) for tensor in self.derivatives.tensors.values()]
        ).numpy()

    @cached_property
    def _members(self) -> dict[str, list[str]]:
        members: dict[str, list[str]] = {}
        for block, group in groupby(self.derivatives.tensors, key=lambda x: x.rpartition(".")[0] or x):
            names = list(group)
            members[names[0] if block in members else block] = names
        return members

    @cached_property
    def blocks(self) -> dict[str, slice]:
        """One for each submodule with parameters, and one for each parameter of the module itself."""
        blocks, start = {}, 0
        for block, names in self._members.items():
            stop = start + sum(self.derivatives.tensors[name].numel() for name in names)
            blocks[block], start = slice(start, stop), stop
        return blocks

    def with_parameters(self, parameters: np.ndarray) -> Self:
        adopted = self.derivatives.adopted
        call = replace(adopted.call, copy=Copy.of(adopted.call.copy.function, adopted.call.copy.tensors))
        derivatives = Derivatives(adopted._replace(call=call), self.derivatives.sample)
        tensors = derivatives.tensors.values()
        for tensor, values in zip(tensors, shaped_like(tensors, parameters), strict=True):
            tensor.data = values
        return replace(self, derivatives=derivatives)

    def _in_chunks(self, function: Callable[[Tensor], Any], observations: np.ndarray) -> Tensor:
        x, derivatives = _tensor(observations), self.derivatives
        parts = []
        for rows in derivatives.chunks(len(x), derivatives.width):
            with torch.no_grad(), derivatives.adopted.call.copy.running():
                parts.append(function(x[rows]))
        return torch.cat(parts).detach()

    def outputs(self, observations: np.ndarray) -> np.ndarray:
        if not len(observations):
            return self.outputs(self.derivatives.sample.numpy())[:0]
        return self._in_chunks(self.derivatives.adopted.call.outputs, observations).float().numpy()

    def _values(self, observations: np.ndarray, times: np.ndarray) -> np.ndarray:
        if not len(observations):
            return np.zeros(0)
        return self._in_chunks(self.derivatives.adopted.call.values, observations).double().numpy()

    def linearize(self, observations: np.ndarray, threads: int = 1) -> ModuleJacobian:
        blocks = {name: index for index, names in enumerate(self._members.values()) for name in names}
        return ModuleJacobian(self.derivatives, _tensor(observations), blocks)


def _tensor(observations: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(observations, np.float32))
