"""The `Jacobian` of a torch policy at a batch of observations, in passes of bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from varkit.policies.derivatives import Derivatives, Grams, Tape, gradients_of
from varkit.policies.outer import Outer

KEPT_FLOATS = 32_000_000
"""A Jacobian with no more activations than this keeps them between its products."""
MOST_UNFACTORED = 16_384
"""The most parameters whose per-sample gradients may stand among a policy's outer products."""


@dataclass(frozen=True, eq=False)
class ModuleJacobian:
    derivatives: Derivatives
    x: Tensor
    blocks: dict[str, int]
    """The block of each parameter."""

    @cached_property
    def _kept(self) -> list[tuple[slice, Tape]] | None:
        return list(self._record(1)) if len(self.x) * self.derivatives.width <= KEPT_FLOATS else None

    def _record(self, passes: int) -> Iterator[tuple[slice, Tape]]:
        for rows in self.derivatives.chunks(len(self.x), passes * self.derivatives.width):
            yield rows, self.derivatives.tape(self.x[rows])

    def _tapes(self, passes: int = 1) -> Iterable[tuple[slice, Tape]]:
        """Small enough to hold the results of so many backward passes."""
        fits = passes == 1 or self.derivatives.fits(passes * len(self.x))
        return (fits and self._kept) or self._record(passes)

    @cached_property
    def outputs(self) -> np.ndarray:
        return np.concatenate([tape.outputs.detach().float().numpy() for _, tape in self._tapes()])

    def pullback(self, cotangent: np.ndarray) -> np.ndarray:
        tensors, stack = list(self.derivatives.tensors.values()), cotangent.reshape(-1, *cotangent.shape[-2:])
        edges = np.cumsum([0, *(tensor.numel() for tensor in tensors)])
        totals = np.zeros((len(stack), edges[-1]))
        for rows, tape in self._tapes():
            for total, c in zip(totals, stack, strict=True):
                gradients = gradients_of(tape.outputs, tensors, torch.tensor(c[rows]))
                for start, g in zip(edges, gradients, strict=False):
                    if g is not None:
                        total[start : start + g.numel()] += g.to_dense().numpy().ravel()
        return totals.reshape(*cotangent.shape[:-2], -1)

    def fisher_product(self, direction: np.ndarray) -> np.ndarray:
        derivatives = self.derivatives
        along = shaped_like(derivatives.tensors.values(), direction)
        if derivatives.doubles:
            change = torch.cat([derivatives.doubled(tape, along) for _, tape in self._tapes()])
        else:
            change = derivatives.pushed(self.x, along)
        return self.pullback(derivatives.adopted.family.fisher(self.outputs, change.numpy())) / len(self.x)

    def _grams(self, cotangents: Tensor) -> np.ndarray:
        """(n, c, k) -> (blocks, n, c, c)."""
        derivatives, (n, c, _) = self.derivatives, cotangents.shape
        totals = np.zeros((max(self.blocks.values()) + 1, n, c, c))
        factored, mapped, plain = (
            [name for name, own in derivatives.paths.items() if own == path]
            for path in ("factored", "mapped", "plain")
        )

        def add(rows: slice, grams: Grams) -> None:
            for name, gram in grams.items():
                totals[self.blocks[name], rows] += gram.numpy()

        for rows, tape in self._tapes(c) if factored else ():
            add(rows, derivatives.factored(tape, cotangents[rows], [x for x in factored if x in tape.layers]))
            if missing := [name for name in factored if name not in tape.layers]:
                add(rows, derivatives.plain(self.x[rows], cotangents[rows], missing))
        size = c * sum(derivatives.tensors[name].numel() for name in mapped) + derivatives.width
        for rows in derivatives.chunks(n, size) if mapped else ():
            add(rows, derivatives.mapped(self.x[rows], cotangents[rows], mapped))
        for rows in derivatives.chunks(n, c * c * len(plain)) if plain else ():
            add(rows, derivatives.plain(self.x[rows], cotangents[rows], plain))
        return totals

    def outer_products(self, cotangent: np.ndarray) -> list[Outer] | None:
        """J' c of each observation, one parameter at a time, if nearly all of them factor."""
        derivatives, n = self.derivatives, len(self.x)
        tensors, paths, c = derivatives.tensors, derivatives.paths, torch.tensor(cotangent)[:, None]
        mapped = [name for name in tensors if paths[name] == "mapped"]
        if "plain" in paths.values() or sum(tensors[name].numel() for name in mapped) > MOST_UNFACTORED:
            return None
        tape = self._kept[0][1] if self._kept and len(self._kept) == 1 else derivatives.tape(self.x)
        factored = [name for name in tensors if name not in mapped]
        if not set(factored) <= set(tape.layers):
            return None
        found = derivatives.factors(tape, c, factored)
        if mapped:
            found |= {name: (g, None) for name, g in derivatives.per_sample(self.x, c, mapped).items()}
        outers, start = [], 0
        for name, tensor in tensors.items():
            if name in found:
                delta, inputs = found[name]
                factors = (torch.ones(n), delta) if inputs is None else (delta, inputs)
                outers.append(Outer(start, *(x.reshape(n, -1).float().numpy() for x in factors)))
            start += tensor.numel()
        return outers or None

    def norms(self, cotangent: np.ndarray) -> np.ndarray:
        return self._grams(torch.tensor(cotangent)[:, None])[..., 0, 0]

    def metrics(self) -> np.ndarray:
        n, k = self.outputs.shape
        return self._grams(torch.eye(k).expand(n, k, k))


def shaped_like(tensors: Iterable[Tensor], vector: np.ndarray) -> list[Tensor]:
    """A flat vector in the shapes and types of these tensors."""
    tensors = list(tensors)
    parts = torch.tensor(vector).split([tensor.numel() for tensor in tensors])
    return [part.reshape(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]
