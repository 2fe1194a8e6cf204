"""The ways of differentiating a torch policy.

The inner products of one observation's gradients come by the first of three paths that agrees with the last
on the user's own policy, chosen for each parameter:

factored  A linear layer that is used once has the gradient outer(delta, x), so they are |x|^2 delta . delta'.
          Likewise, that of a LayerNorm's weight is delta times its standardised input.
mapped    `vmap` gives each observation its own view of the parameter, and one backward pass fills them all.
plain     One pass of autograd for each observation.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple
from warnings import catch_warnings

import torch
from torch import Tensor, nn
from torch.autograd import graph
from torch.overrides import TorchFunctionMode

from varkit.core.errors import UsageError
from varkit.core.threads import chunks
from varkit.policies.adoption import Adopted, reached, require_independent_rows
from varkit.policies.copies import recording

ROWS = 4096
"""The most observations in one pass."""
FLOATS = 4_000_000
"""About the most activations, or entries of per-sample gradients, in one pass."""

Grams = dict[str, Tensor]
"""For each parameter, (n, c, c): the inner products of the gradients that cotangents (n, c, k) give."""


def gradients_of(
    outputs: Tensor, inputs: Sequence[Any], cotangent: Tensor, again: bool = False
) -> Sequence[Any]:
    """None for an input that the outputs do not depend on."""
    if not (outputs.requires_grad and inputs):
        return [None] * len(inputs)
    return torch.autograd.grad(outputs, inputs, cotangent.to(outputs.dtype), True, again, allow_unused=True)


def _each(outputs: Tensor, inputs: Sequence[Any], cotangents: Tensor) -> list[Tensor | None]:
    """Each input's gradients for the c cotangents (n, c, k), along a new first axis."""
    passes = [gradients_of(outputs, inputs, cotangent) for cotangent in cotangents.unbind(1)]
    return [
        None if xs[0] is None else xs[0][None] if len(xs) == 1 else torch.stack(xs)
        for xs in zip(*passes, strict=True)
    ]


def _gram(gradients: Tensor) -> Tensor:
    """(c, n, ...) -> (n, c, c)."""
    rows = gradients.reshape(*gradients.shape[:2], -1).transpose(0, 1)
    return torch.linalg.vector_norm(rows, dim=2, keepdim=True) ** 2 if len(gradients) == 1 else rows @ rows.mT


class Layer(NamedTuple):
    """One use of a linear layer, or of a LayerNorm's scale and shift, on (n, inputs)."""

    inputs: Tensor
    output: graph.GradientEdge
    """Where its output was before any operation in place."""
    weight: int
    bias: int
    """The ids of its tensors."""
    elementwise: bool = False

    def factors(self, tensor: Tensor, delta: Tensor) -> tuple[Tensor, Tensor | None]:
        """A tensor's gradients, from deltas (c, n, outputs): the first, times any second (n, inputs)."""
        if id(tensor) != self.weight:
            return delta, None
        return (delta * self.inputs, None) if self.elementwise else (delta, self.inputs)


class _Layers(TorchFunctionMode):
    """Counts the uses of each tensor, and records the linear layers with a row for each observation."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.uses, self.layers = rows, Counter[int](), list[Layer]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(torch.is_tensor(x) and x.requires_grad for x in _items([result])):
            self.uses.update(map(id, _items([*args, *(kwargs or {}).values()])))
            if function is nn.functional.linear and not kwargs and args[0].shape[:-1] == (self.rows,):
                x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
                self.layers.append(Layer(x.detach(), graph.get_gradient_edge(result), id(weight), id(bias)))
            elif function is nn.functional.layer_norm and args[0].shape[:-1] == (self.rows,):
                x = function(args[0].detach(), args[1], eps=kwargs["eps"])
                ids = id(kwargs["weight"]), id(kwargs["bias"])
                self.layers.append(Layer(x, graph.get_gradient_edge(result), *ids, elementwise=True))
        return result


def _items(values: Iterable[Any]) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]


class _Swapped(TorchFunctionMode):
    """Gives each torch function other tensors in the place of some, wherever the policy keeps them."""

    def __init__(self, swaps: dict[int, Tensor]) -> None:
        super().__init__()
        self.swaps = swaps

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))
        return self.swaps.get(id(value), value)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*self._swap(args), **{name: self._swap(x) for name, x in (kwargs or {}).items()})


class Tape(NamedTuple):
    """A forward pass, with its graph."""

    outputs: Tensor
    layers: dict[str, Layer]
    """For each parameter whose only use was in such a layer."""


@dataclass(frozen=True, eq=False)
class Derivatives:
    """How to differentiate one policy. Each fast path is checked on `sample` when it is first needed."""

    adopted: Adopted
    sample: Tensor
    """A few observations, (n, size)."""

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: self.adopted.call.copy.tensors[name] for name in self.adopted.names}

    def forward(self, x: Tensor) -> Tensor:
        with self.adopted.call.copy.running():
            return self.adopted.call.outputs(x)

    @cached_property
    def width(self) -> int:
        """The floats that a forward pass keeps for each observation."""
        sizes, weights = {}, {x.untyped_storage().data_ptr() for x in self.adopted.call.copy.tensors.values()}

        def count(tensor: Tensor) -> Tensor:
            if tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() not in weights:
                sizes[tensor.data_ptr()] = tensor.numel()
            return tensor.detach()

        with recording(), graph.saved_tensors_hooks(count, lambda tensor: tensor):
            size = self.forward(self.sample).numel()
        return (sum(sizes.values()) + size) // len(self.sample)

    def fits(self, count: int) -> bool:
        """Whether the activations of so many observations fit in one pass."""
        return count * self.width <= FLOATS

    def chunks(self, count: int, floats: int) -> list[slice]:
        """Of `count` observations that take so many floats each."""
        return chunks(count, min(ROWS, max(1, FLOATS // floats)))

    @recording()
    def tape(self, x: Tensor) -> Tape:
        with _Layers(len(x)) as seen:
            outputs = self.forward(x)
        call = self.adopted.call
        others = {name: tensor for name, tensor in call.copy.tensors.items() if name not in self.tensors}
        if any(used := reached(outputs, list(others.values()))):
            raise UsageError(
                f"the policy uses {list(others)[used.index(True)]} at only a few observations, so varkit "
                "left it out of the gradient. Let each branch be computed, and choose between them with "
                "`torch.where`"
            )
        if self.adopted.branches and call.batched:
            with call.copy.running():
                require_independent_rows(call, x, outputs, 2)
        once = {
            key: layer for layer in seen.layers for key in (layer.weight, layer.bias) if seen.uses[key] == 1
        }
        return Tape(outputs, {name: once[id(t)] for name, t in self.tensors.items() if id(t) in once})

    def factors(
        self, tape: Tape, cotangents: Tensor, names: Sequence[str]
    ) -> dict[str, tuple[Tensor, Tensor | None]]:
        layers = {id(tape.layers[name]): tape.layers[name] for name in names}
        each = _each(tape.outputs, [layer.output for layer in layers.values()], cotangents)
        deltas = dict(zip(layers, each, strict=True))
        return {
            name: tape.layers[name].factors(self.tensors[name], delta)
            for name in names
            if (delta := deltas[id(tape.layers[name])]) is not None
        }

    def factored(self, tape: Tape, cotangents: Tensor, names: Sequence[str]) -> Grams:
        factors = self.factors(tape, cotangents, names)
        distinct = {id(delta): delta for delta, _ in factors.values()}
        grams = {key: _gram(delta) for key, delta in distinct.items()}
        return {
            name: grams[id(delta)] * (1 if x is None else _gram(x[None]))
            for name, (delta, x) in factors.items()
        }

    @recording()
    def per_sample(self, x: Tensor, cotangents: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        """For each parameter, its gradients (c, n, ...), by the mapped path."""
        tensors = [self.tensors[name] for name in names]
        views = [tensor.detach().expand(len(x), *tensor.shape).requires_grad_() for tensor in tensors]

        def forward(row: Tensor, *own: Tensor) -> Tensor:
            with _Swapped(dict(zip(map(id, tensors), own, strict=True))):
                return self.forward(row[None])[0]

        with catch_warnings(action="ignore"):  # Of each operation that `vmap` runs in a loop.
            gradients = _each(torch.vmap(forward)(x, *views), views, cotangents)
        return {name: g for name, g in zip(names, gradients, strict=True) if g is not None}

    def mapped(self, x: Tensor, cotangents: Tensor, names: Sequence[str]) -> Grams:
        return {name: _gram(g) for name, g in self.per_sample(x, cotangents, names).items()}

    @recording()
    def plain(self, x: Tensor, cotangents: Tensor, names: Sequence[str]) -> Grams:
        tensors, (n, c, _) = [self.tensors[name] for name in names], cotangents.shape
        grams = {name: torch.zeros(n, c, c, dtype=torch.float64) for name in names}
        for row in chunks(n, 1):
            for name, g in zip(names, _each(self.forward(x[row]), tensors, cotangents[row]), strict=True):
                if g is not None:
                    grams[name][row] = _gram((g.to_dense() if g.is_sparse else g)[:, None])
        return grams

    @cached_property
    def paths(self) -> dict[str, str]:
        """For each parameter: "factored", "mapped" or "plain"."""
        x, tape = self.sample, self.tape(self.sample)
        cotangents = _arbitrary(len(x), 2, tape.outputs.shape[1])
        truth, paths = self.plain(x, cotangents, list(self.tensors)), dict[str, str]()
        rounding = 1e-10 * max(float(gram.max()) for gram in truth.values())

        def trust(path: str, names: list[str], attempt: Callable[[list[str]], Grams]) -> None:
            with suppress(Exception):  # Whatever the user's code raises on this path, the plain one runs.
                grams = attempt(names) if names else {}
                for name in names:
                    error = (grams.get(name, 0) - truth[name]).abs().amax(dim=(1, 2))
                    if (error <= 1e-3 * truth[name].amax(dim=(1, 2)) + rounding).all():
                        paths[name] = path

        trust("factored", list(tape.layers), lambda names: self.factored(tape, cotangents, names))
        rest = [name for name in self.tensors if name not in paths]
        trust("mapped", rest, lambda names: self.mapped(x, cotangents, names))
        return {name: paths.get(name, "plain") for name in self.tensors}

    @recording()
    def doubled(self, tape: Tape, along: Sequence[Tensor]) -> Tensor:
        """J v, (n, k), as the derivative of J' c in c."""
        cotangent = torch.zeros_like(tape.outputs, requires_grad=True)
        gradients = gradients_of(tape.outputs, list(self.tensors.values()), cotangent, again=True)
        (change,) = gradients_of(_dot(gradients, along), [cotangent], torch.ones(()))
        return torch.zeros_like(cotangent) if change is None else change

    @recording()
    def pushed(self, x: Tensor, along: Sequence[Tensor]) -> Tensor:
        """J v, (n, k), from one pass of autograd for each entry."""
        tensors, changes = list(self.tensors.values()), []
        for outputs in map(self.forward, x.split(1)):
            basis = torch.eye(outputs.shape[1]).split(1)
            changes.append(torch.stack([_dot(gradients_of(outputs, tensors, c), along) for c in basis]))
        return torch.stack(changes)

    @cached_property
    def doubles(self) -> bool:
        """Whether the policy's backward pass can itself be differentiated."""
        x, along = self.sample[:2], [_arbitrary(*tensor.shape) for tensor in self.tensors.values()]
        truth = self.pushed(x, along)
        with suppress(RuntimeError):
            return bool((self.doubled(self.tape(x), along) - truth).abs().max() <= 1e-3 * truth.abs().max())
        return False


def _arbitrary(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def _dot(gradients: Sequence[Tensor | None], along: Sequence[Tensor]) -> Tensor:
    products = (
        (g.to_dense() * v).sum().double() for g, v in zip(gradients, along, strict=True) if g is not None
    )
    return sum(products, torch.zeros((), dtype=torch.float64))
