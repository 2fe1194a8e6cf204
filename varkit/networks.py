"""Multi-layer perceptrons in NumPy, with the derivatives that policies and baselines need.

At these sizes NumPy is several times faster than torch, which serves as the oracle in the tests.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr

from varkit.core.reprs import short_repr

Layers = Sequence[tuple[np.ndarray, np.ndarray]]
"""A weight (inputs, outputs) and a bias (outputs,) for each layer."""


class Activation(NamedTuple):
    value: Callable[[np.ndarray], np.ndarray]
    slope: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """The derivative, from the input z and the output h."""


def _elu(z: np.ndarray) -> np.ndarray:
    return np.where(z > 0, z, np.expm1(np.minimum(z, 0)))


def _leak(z: np.ndarray) -> np.ndarray:
    return np.where(z > 0, np.float32(1), np.float32(0.01))


ACTIVATIONS = {
    "identity": Activation(lambda z: z, lambda z, h: np.ones_like(z)),
    "tanh": Activation(np.tanh, lambda z, h: 1 - h * h),
    "relu": Activation(lambda z: np.maximum(z, 0), lambda z, h: (z > 0).astype(z.dtype)),
    "leaky_relu": Activation(lambda z: z * _leak(z), lambda z, h: _leak(z)),
    "elu": Activation(_elu, lambda z, h: np.minimum(h, 0) + 1),
    "sigmoid": Activation(expit, lambda z, h: h * (1 - h)),
    "silu": Activation(lambda z: z * expit(z), lambda z, h: h + expit(z) * (1 - h)),
    "gelu": Activation(
        lambda z: z * ndtr(z), lambda z, h: ndtr(z) + z * np.exp(-z * z / 2) / (2 * np.pi) ** 0.5
    ),
}


class Tape(NamedTuple):
    """What a forward pass keeps: each layer's input, each hidden layer's slope, and the outputs."""

    inputs: list[np.ndarray]
    slopes: list[np.ndarray]
    outputs: np.ndarray


@dataclass(frozen=True)
class Network:
    """The shape of an MLP. Its parameters are one flat vector: each layer's weight, then its bias."""

    sizes: tuple[int, ...]
    """Inputs, each hidden layer, outputs."""
    activations: tuple[str, ...]
    """A key of ACTIVATIONS for each hidden layer."""

    @classmethod
    def tanh(cls, inputs: int, hidden: Sequence[int], outputs: int, linear_last: bool = False) -> "Network":
        """With `linear_last`, the last hidden layer has no activation, as in the K-fold paper."""
        last = len(hidden) - 1 if linear_last else None
        names = tuple("identity" if i == last else "tanh" for i in range(len(hidden)))
        return cls((inputs, *hidden, outputs), names)

    @cached_property
    def spans(self) -> list[slice]:
        """Where each layer lies in the flat vector."""
        ends = np.cumsum([0, *((m + 1) * n for m, n in pairwise(self.sizes))]).tolist()
        return [slice(start, stop) for start, stop in pairwise(ends)]

    def layers(self, parameters: np.ndarray) -> Layers:
        """Views into the flat vector. A stack of vectors (forks, n) gives layers for inputs (forks, ., .)."""
        stack, sizes = parameters.shape[:-1], zip(self.spans, self.sizes[1:], strict=True)
        blocks = (parameters[..., span].reshape(*stack, -1, n) for span, n in sizes)
        return [(block[..., :-1, :], block[:, -1:] if stack else block[-1]) for block in blocks]

    def initial(self, rng: np.random.Generator, output_gain: float) -> np.ndarray:
        """Glorot-uniform weights, the last layer's multiplied by `output_gain`, and zero biases."""
        parameters = np.zeros(self.spans[-1].stop, np.float32)
        for weight, _ in self.layers(parameters):
            weight[:] = rng.uniform(-1, 1, weight.shape) * np.sqrt(6 / sum(weight.shape))
        weight *= output_gain
        return parameters

    def apply(self, layers: Layers, x: np.ndarray) -> np.ndarray:
        for (weight, bias), name in zip(layers, (*self.activations, "identity"), strict=True):
            x = x @ weight
            x += bias
            x = ACTIVATIONS[name].value(x)
        return x

    def record(self, layers: Layers, x: np.ndarray) -> Tape:
        inputs, slopes = [x], []
        for (weight, bias), name in zip(layers[:-1], self.activations, strict=True):
            z = inputs[-1] @ weight
            z += bias
            inputs.append(ACTIVATIONS[name].value(z))
            slopes.append(ACTIVATIONS[name].slope(z, inputs[-1]))
        weight, bias = layers[-1]
        return Tape(inputs, slopes, inputs[-1] @ weight + bias)


def backward(layers: Layers, tape: Tape, cotangent: np.ndarray) -> list[np.ndarray]:
    """Carry a cotangent (..., n, outputs) back to each layer's pre-activation, first layer first."""
    deltas = [cotangent]
    for (weight, _), slope in zip(layers[:0:-1], tape.slopes[::-1], strict=True):
        # With one output the product is an outer one, for which matmul has only a slow loop.
        delta = deltas[-1] * weight.mT if weight.shape[-1] == 1 else deltas[-1] @ weight.mT
        delta *= slope
        deltas.append(delta)
    return deltas[::-1]


def gradient_parts(layers: Layers, tape: Tape, cotangent: np.ndarray) -> list[np.ndarray]:
    """The gradient of sum(cotangent * outputs): (..., size) for each weight and bias in turn."""
    ones = np.ones(tape.outputs.shape[-2], cotangent.dtype)
    parts = []
    for x, delta in zip(tape.inputs, backward(layers, tape, cotangent), strict=True):
        parts += [(x.mT @ delta).reshape(*cotangent.shape[:-2], -1), ones @ delta]
    return parts


def pullback(layers: Layers, tape: Tape, cotangent: np.ndarray) -> np.ndarray:
    """The same as one flat vector (..., parameters)."""
    return np.concatenate(gradient_parts(layers, tape, cotangent), axis=-1)


def pushforward(layers: Layers, tape: Tape, direction: Layers) -> np.ndarray:
    """The change (n, outputs) of the outputs along a direction in the parameters."""
    change = tape.inputs[0] @ direction[0][0]
    change += direction[0][1]
    for i, slope in enumerate(tape.slopes, start=1):
        change *= slope
        change = change @ layers[i][0]
        change += tape.inputs[i] @ direction[i][0]
        change += direction[i][1]
    return change


def flatten(layers: Layers) -> np.ndarray:
    return np.concatenate([np.ravel(part) for layer in layers for part in layer], dtype=np.float32)


@dataclass(frozen=True, eq=False)
class Normalizer:
    """A frozen map of observations, `x -> clip((x - mean) / std)`. Call it with x, (n, size).

    Args:
        mean: (size,).
        std: (size,), with any epsilon already in it.
        clip: The result is kept within plus or minus this: a number, or (size,).

    Examples:
        >>> Normalizer(np.array([10.0]), np.array([2.0]))(np.array([[14.0]]))
        array([[2.]], dtype=float32)
    """

    mean: np.ndarray
    std: np.ndarray
    clip: float | np.ndarray = np.inf

    __repr__ = short_repr

    def __call__(self, x: np.ndarray) -> np.ndarray:
        z = ((x - self.mean) / self.std).astype(np.float32)
        unclipped = isinstance(self.clip, float) and self.clip == np.inf
        return z if unclipped else np.minimum(np.maximum(z, -self.clip, out=z), self.clip, out=z)


def absorb(layer: tuple[np.ndarray, np.ndarray], old: Normalizer, new: Normalizer) -> None:
    """Change a first layer in place, so that it gives the same behind `new` wherever no input is clipped."""
    weight, bias = layer
    bias += (new.mean - old.mean) / old.std @ weight
    weight *= (new.std / old.std)[:, None]
