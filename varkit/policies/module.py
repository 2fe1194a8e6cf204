"""The general policy: any torch module, differentiated by `torch.func`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Self

import numpy as np
import torch
from torch import Tensor, distributions, func, nn

from varkit.core.errors import UsageError
from varkit.core.threads import chunks
from varkit.policies.distributions import family_for, outputs_of
from varkit.policies.families import Family

ROWS = 4096
GRADIENT_FLOATS = 4_000_000
"""The most per-sample gradient entries held at once."""


@contextmanager
def _unvalidated() -> Iterator[None]:
    """torch's own check of a distribution's arguments is slow, and varkit's names the step."""
    before = distributions.Distribution._validate_args
    distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distributions.Distribution.set_default_validate_args(before)


@dataclass(frozen=True, eq=False)
class ModulePolicy:
    """A private copy, in evaluation mode, of a module that maps observations to a distribution."""

    module: nn.Module
    family: Family
    tensors: dict[str, Tensor]
    """The trainable parameters that the distribution depends on."""

    def __repr__(self) -> str:
        name = type(self.module).__name__
        return f"<ModulePolicy: {name}, {self.family}, {len(self.parameters):,} parameters>"

    @classmethod
    def wrap(cls, module: nn.Module, observations: np.ndarray) -> "ModulePolicy":
        """Check the module on two or more observations (n, size)."""
        module, x = deepcopy(module).cpu().eval(), torch.tensor(observations, dtype=torch.float32)
        if not any(p.requires_grad for p in module.parameters()):
            module.requires_grad_(True)
        before = deepcopy(module.state_dict())
        with _unvalidated(), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            try:
                family, outputs, alone = family_for(d := module(x)), outputs_of(d), outputs_of(module(x[:1]))
            except (RuntimeError, IndexError, TypeError) as error:
                raise UsageError(
                    f"the policy fails on observations of shape {tuple(x.shape)}: {error}"
                ) from error
        if outputs.ndim != 2 or len(outputs) != len(x):
            raise UsageError("the policy must return one distribution for each row of observations")
        changed = any(not torch.equal(value, before[name]) for name, value in module.state_dict().items())
        if (changed or not torch.allclose(outputs[:1], alone, 1e-3, 1e-4)) and not outputs.isnan().any():
            raise UsageError(
                "the policy's distribution depends on more than the observation, even in eval mode: "
                "freeze its normaliser, and remove any memory or noise from its forward pass"
            )
        if not outputs.requires_grad:
            raise UsageError("the policy's distribution depends on no trainable parameter")
        trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(outputs.sum(), list(trainable.values()), allow_unused=True)
        used = [name for name, gradient in zip(trainable, gradients, strict=True) if gradient is not None]
        return cls(module, family, {name: trainable[name].detach() for name in used})

    @cached_property
    def parameters(self) -> np.ndarray:
        return _flat(self.tensors).numpy()

    @cached_property
    def blocks(self) -> dict[str, slice]:
        """One for each submodule with parameters, and one for each parameter of the module itself."""
        blocks, start = {}, 0
        for block, names in groupby(self.tensors, key=lambda name: name.rpartition(".")[0] or name):
            stop = start + sum(self.tensors[name].numel() for name in names)
            blocks[block], start = slice(start, stop), stop
        return blocks

    def split(self, vector: np.ndarray) -> dict[str, Tensor]:
        """A flat vector in the shapes of the parameters."""
        parts = torch.tensor(vector, dtype=torch.float32).split([t.numel() for t in self.tensors.values()])
        return {name: x.reshape(t.shape) for (name, t), x in zip(self.tensors.items(), parts, strict=True)}

    def with_parameters(self, parameters: np.ndarray) -> Self:
        module, tensors = deepcopy(self.module), self.split(parameters)
        for name, tensor in tensors.items():
            module.get_parameter(name).data = tensor
        return replace(self, module=module, tensors=tensors)

    def apply(self, tensors: dict[str, Tensor], x: Tensor) -> Tensor:
        with _unvalidated():
            return outputs_of(func.functional_call(self.module, tensors, (x,)))

    def outputs(self, observations: np.ndarray) -> np.ndarray:
        with _unvalidated(), torch.no_grad():
            parts = torch.tensor(observations, dtype=torch.float32).split(ROWS)
            return np.concatenate([outputs_of(self.module(x)).numpy() for x in parts])

    def linearize(self, observations: np.ndarray, threads: int = 1) -> "ModuleJacobian":
        return ModuleJacobian(
            self, torch.tensor(observations, dtype=torch.float32), self.outputs(observations)
        )


def _flat(tensors: dict[str, Tensor], leading: int = 0) -> Tensor:
    return torch.cat([t.reshape(*t.shape[:leading], -1) for t in tensors.values()], dim=-1)


@dataclass(frozen=True, eq=False)
class ModuleJacobian:
    policy: ModulePolicy
    x: Tensor
    outputs: np.ndarray

    def _on(self, rows: slice) -> Callable[[dict[str, Tensor]], Tensor]:
        return lambda tensors: self.policy.apply(tensors, self.x[rows])

    def pullback(self, cotangent: np.ndarray) -> np.ndarray:
        stack = torch.tensor(cotangent, dtype=torch.float32).reshape(-1, *cotangent.shape[-2:])
        total = np.zeros((len(stack), len(self.policy.parameters)))
        for rows in chunks(len(self.x), ROWS):
            pull = func.vjp(self._on(rows), self.policy.tensors)[1]
            total += [_flat(pull(c[rows])[0]).detach().numpy() for c in stack]
        return total.reshape(*cotangent.shape[:-2], -1)

    def fisher_product(self, direction: np.ndarray) -> np.ndarray:
        tensors, along = self.policy.tensors, self.policy.split(direction)
        changes = [func.jvp(self._on(rows), (tensors,), (along,))[1] for rows in chunks(len(self.x), ROWS)]
        change = torch.cat(changes).detach().numpy()
        return self.pullback(self.policy.family.fisher(self.outputs, change)) / len(self.x)

    def _per_sample(self, cotangents: Tensor, reduce: Callable[[Tensor], Tensor]) -> np.ndarray:
        """`reduce` of the gradients (rows, c, block size) for cotangents (n, c, k), stacked over blocks."""
        policy, results = self.policy, []

        def gradient(x: Tensor, cotangent: Tensor) -> dict[str, Tensor]:
            pull = func.vjp(lambda tensors: policy.apply(tensors, x[None])[0], policy.tensors)[1]
            return func.vmap(pull)(cotangent)[0]

        size = max(1, GRADIENT_FLOATS // (len(policy.parameters) * cotangents.shape[1]))
        for rows in chunks(len(self.x), size):
            flat = _flat(func.vmap(gradient)(self.x[rows], cotangents[rows]), leading=2).detach()
            results.append(torch.stack([reduce(flat[..., block]) for block in policy.blocks.values()]))
        return torch.cat(results, dim=1).double().numpy()

    def norms(self, cotangent: np.ndarray) -> np.ndarray:
        cotangents = torch.tensor(cotangent, dtype=torch.float32)[:, None]
        return self._per_sample(cotangents, lambda g: torch.linalg.vector_norm(g, dim=(1, 2)) ** 2)

    def metrics(self) -> np.ndarray:
        n, k = self.outputs.shape
        return self._per_sample(torch.eye(k).expand(n, k, k), lambda g: g @ g.mT)
