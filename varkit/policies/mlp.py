"""The fast policy: an MLP in NumPy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import zip_longest
from operator import iadd
from typing import Self

import numpy as np

from varkit import networks
from varkit.core.memory import row_chunks
from varkit.core.reprs import short_repr
from varkit.core.threads import chunks, threaded_map
from varkit.networks import Layers, Network, Normalizer, Tape
from varkit.policies.continuous import CorrelatedGaussian
from varkit.policies.families import Categorical, Family, Gaussian
from varkit.policies.scores import Outer, Products, products_by_metrics

CHUNK = 2048
"""Observations in one pass: few enough that their activations stay in the cache."""
KEPT_FLOATS = 2**26
"""A Jacobian keeps this many activations between its products, and works the others out again."""
MANY_OUTPUTS = 128
"""With more, J J' is larger than the derivatives of the outputs by the hidden units."""


@dataclass(frozen=True, eq=False)
class MLPPolicy:
    """An MLP that gives a family's outputs, or only the first of them, such as a Gaussian's mean.

    It is the `Policy` of varkit's runs and of loaded agents. `from_layers` makes one from weights.

    Args:
        network: The layers' sizes and activations.
        family: The distribution whose parameters the outputs are.
        parameters: (parameters,), float32. Each layer's weight and then its bias, followed by any outputs
            that do not depend on the state: a Gaussian's log standard deviations.
        normalizer: Applied to each observation first.

    Examples:
        >>> policy = MLPPolicy.from_layers([(np.array([[2.0]]), np.array([1.0]))], log_std=np.array([-0.5]))
        >>> policy.outputs(np.array([[3.0]]))
        array([[ 7. , -0.5]], dtype=float32)
    """

    network: Network
    family: Family
    parameters: np.ndarray
    normalizer: Normalizer | None = None

    __repr__ = short_repr

    @classmethod
    def from_layers(
        cls,
        layers: Layers,
        activations: Sequence[str] = (),
        log_std: np.ndarray | None = None,
        normalizer: Normalizer | None = None,
    ) -> "MLPPolicy":
        """A policy from its layers' weights.

        Args:
            layers: For each layer, a weight (inputs, outputs), which is the transpose of torch's, and a bias
                (outputs,).
            activations: For each hidden layer, one of `tanh`, `relu`, `leaky_relu`, `elu`, `sigmoid`, `silu`,
                `gelu` and `identity`.
            log_std: (action size,) for a Gaussian policy. Without it the policy is categorical.
            normalizer: Applied to each observation first.
        """
        network = Network((len(layers[0][0]), *(len(bias) for _, bias in layers)), tuple(activations))
        parameters = networks.flatten(layers)
        if log_std is None:
            return cls(network, Categorical(network.sizes[-1]), parameters, normalizer)
        parameters = np.concatenate([parameters, np.ravel(log_std)], dtype=np.float32)
        return cls(network, Gaussian(network.sizes[-1]), parameters, normalizer)

    def with_parameters(self, parameters: np.ndarray) -> Self:
        """A new policy with these parameters, and the same normaliser."""
        return replace(self, parameters=np.asarray(parameters, np.float32))

    @cached_property
    def layers(self) -> Layers:
        """Each layer's weight and bias, as views into `parameters`."""
        return self.network.layers(self.parameters)

    @cached_property
    def log_std(self) -> np.ndarray:
        """The outputs that do not depend on the state. Empty where the network gives them all."""
        return self.parameters[self.network.spans[-1].stop :]

    @property
    def blocks(self) -> dict[str, slice]:
        """Where each layer, and the log standard deviations, lie in `parameters`."""
        *hidden, last = self.network.spans
        blocks = {f"layer {i}": span for i, span in enumerate(hidden, start=1)} | {"output layer": last}
        name = "covariance" if isinstance(self.family, CorrelatedGaussian) else "log-s.d."
        return blocks | ({name: slice(last.stop, len(self.parameters))} if self.log_std.size else {})

    def inputs(self, observations: np.ndarray) -> np.ndarray:
        """What the network reads: the normalised observations, (n, observation size)."""
        if self.normalizer is None:
            return observations.astype(np.float32, copy=False)
        return self.normalizer(observations)

    def outputs(self, observations: np.ndarray) -> np.ndarray:
        """eta, (n, k): the network's outputs, and then `log_std`."""
        if len(observations) > CHUNK:
            return np.concatenate(
                [self.outputs(observations[rows]) for rows in chunks(len(observations), CHUNK)]
            )
        return _append(self.network.apply(self.layers, self.inputs(observations)), self.log_std)

    def outputs_in_blocks(self, observations: np.ndarray, block: int) -> np.ndarray:
        """`outputs`, with one product for each `block` rows. A block's bits then depend on no other block."""
        inputs = self.inputs(observations).reshape(len(observations) // block, block, -1)
        return _append(self.network.apply(self.layers, inputs).reshape(len(observations), -1), self.log_std)

    def linearize(self, observations: np.ndarray, threads: int = 1) -> "MLPJacobian":
        """The derivative of `outputs` with respect to `parameters`, at these observations."""
        parts = chunks(len(observations), CHUNK)
        kept = parts[: max(1, KEPT_FLOATS // (CHUNK * 2 * sum(self.network.sizes)))]
        tapes = threaded_map(lambda rows: self._record(observations[rows]), kept, threads)
        return MLPJacobian(self, observations, list(zip_longest(parts, tapes)), threads)

    def _record(self, observations: np.ndarray) -> Tape:
        return self.network.record(self.layers, self.inputs(observations))

    def score_grams(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The scores' inner products (B, n, n) within each of B sets of n steps, with no score formed."""
        (count, steps), size = observations.shape[:2], self.network.sizes[-1]
        tape = self._record(np.concatenate(observations))
        scores = self.family.score(_append(tape.outputs, self.log_std), np.concatenate(actions))
        deltas = networks.backward(self.layers, tape, scores[:, :size].astype(np.float32))

        def gram(rows: np.ndarray) -> np.ndarray:
            sets = rows.reshape(count, steps, rows.shape[1])
            return sets @ sets.swapaxes(1, 2)

        layers = ((gram(x) + 1) * gram(delta) for x, delta in zip(tape.inputs, deltas, strict=True))
        return sum(layers, gram(scores[:, size:]))


def _append(columns: np.ndarray, row: np.ndarray) -> np.ndarray:
    """`columns` (n, a) with `row` (b,) repeated to their right."""
    joined = np.empty((len(columns), columns.shape[1] + len(row)), columns.dtype)
    joined[:, : columns.shape[1]] = columns
    joined[:, columns.shape[1] :] = row
    return joined


@dataclass(frozen=True, eq=False)
class MLPJacobian:
    """Products with J from kept activations.

    A linear layer's gradient is the outer product of its input (x, 1) and its delta. So the inner
    product of two gradients at one observation is (|x|^2 + 1) delta . delta', and no gradient is formed.
    """

    policy: MLPPolicy
    observations: np.ndarray
    tapes: list[tuple[slice, Tape | None]]
    threads: int

    def _each(self, function: Callable[[slice, Tape], np.ndarray]) -> Iterator[np.ndarray]:
        """`function` of each chunk's rows and tape, in order. Only a few results exist at a time."""

        def one(chunk: tuple[slice, Tape | None]) -> np.ndarray:
            rows, tape = chunk
            return function(rows, tape or self.policy._record(self.observations[rows]))

        for part in row_chunks(len(self.tapes), max(1, len(self.policy.parameters) // self.threads)):
            yield from threaded_map(one, self.tapes[part], self.threads)

    def _total(self, function: Callable[[slice, Tape], np.ndarray]) -> np.ndarray:
        return reduce(iadd, self._each(function))

    @cached_property
    def outputs(self) -> np.ndarray:
        parts = [
            tape.outputs if tape else self.policy.outputs(self.observations[rows])[:, : self._size]
            for rows, tape in self.tapes
        ]
        return _append(np.concatenate(parts), self.policy.log_std)

    @property
    def _size(self) -> int:
        """The outputs that the network gives."""
        return self.policy.network.sizes[-1]

    def _pull(self, tape: Tape, cotangent: np.ndarray) -> np.ndarray:
        own = cotangent[..., : self._size].astype(np.float32)
        parts = [
            *networks.gradient_parts(self.policy.layers, tape, own),
            cotangent[..., self._size :].sum(-2),
        ]
        return np.concatenate(parts, axis=-1, dtype=np.float64)

    def pullback(self, cotangent: np.ndarray) -> np.ndarray:
        return self._total(lambda rows, tape: self._pull(tape, cotangent[..., rows, :]))

    def fisher_product(self, direction: np.ndarray) -> np.ndarray:
        policy, outputs = self.policy, self.outputs
        along = MLPPolicy(policy.network, policy.family, direction.astype(np.float32))

        def product(rows: slice, tape: Tape) -> np.ndarray:
            change = _append(networks.pushforward(policy.layers, tape, along.layers), along.log_std)
            return self._pull(tape, policy.family.fisher(outputs[rows], change))

        return self._total(product) / len(outputs)

    def _deltas(self, tape: Tape, cotangent: np.ndarray) -> list[np.ndarray]:
        return networks.backward(self.policy.layers, tape, cotangent[..., : self._size].astype(np.float32))

    def norms(self, cotangent: np.ndarray) -> np.ndarray:
        def norms(rows: slice, tape: Tape) -> np.ndarray:
            deltas = self._deltas(tape, cotangent[rows])
            parts = [(_squares(x) + 1) * _squares(d) for x, d in zip(tape.inputs, deltas, strict=True)]
            if self.policy.log_std.size:
                parts.append(_squares(cotangent[rows, self._size :]))
            return np.array(parts, np.float64)

        return np.concatenate(list(self._each(norms)), axis=1)

    def metrics(self) -> np.ndarray:
        size, k = self._size, self.outputs.shape[1]

        def metrics(rows: slice, tape: Tape) -> np.ndarray:
            found = np.zeros((len(self.policy.blocks), len(tape.outputs), k, k))
            basis = np.repeat(np.eye(size, dtype=np.float32)[:, None], len(tape.outputs), axis=1)
            for block, (x, delta) in enumerate(zip(tape.inputs, self._deltas(tape, basis), strict=True)):
                gram = delta.transpose(1, 0, 2) @ delta.transpose(1, 2, 0)
                found[block, :, :size, :size] = (_squares(x) + 1)[:, None, None] * gram
            found[-1, :, size:, size:] = np.eye(k - size)
            return found

        return np.concatenate(list(self._each(metrics)), axis=1)

    def outer_products(self, cotangent: np.ndarray) -> list[Outer]:
        """J' c of each observation, one layer at a time."""
        policy, ones = self.policy, np.ones((len(cotangent), 1), np.float32)
        kept = self.tapes[0][1] if len(self.tapes) == 1 else None
        tape = kept or policy._record(self.observations)
        layers = zip(policy.network.spans, tape.inputs, self._deltas(tape, cotangent), strict=True)
        outers = [Outer(span.start, np.hstack([x, ones]), delta) for span, x, delta in layers]
        if policy.log_std.size:
            outers.append(Outer(policy.network.spans[-1].stop, ones, cotangent[:, self._size :]))
        return outers

    def score_products(self, actions: np.ndarray) -> Products:
        """What `products_by_metrics` gives, also where J J' would be too large."""
        policy, x = self.policy, self.observations
        k, width = self.outputs.shape[1], sum(policy.network.sizes[1:-1])
        if k <= MANY_OUTPUTS:
            return products_by_metrics(policy, x, actions, width)
        each = [
            _products_by_units(policy, x[rows], actions[rows]) for rows in row_chunks(len(x), k * (k + width))
        ]
        grams, norms = zip(*each, strict=True)
        return np.concatenate(grams, axis=1), np.concatenate(norms, axis=1)


def _products_by_units(policy: MLPPolicy, observations: np.ndarray, actions: np.ndarray) -> Products:
    """A layer adds (|x|^2 + 1) b' F b to E_a |u|^2 for each of its units, where b is d eta / d unit."""
    family, layers, size = policy.family, policy.layers, policy.network.sizes[-1]
    tape = policy._record(observations)
    outputs, (n, k) = policy.outputs(observations)[:, None], (len(observations), size + policy.log_std.size)

    def forms(b: np.ndarray) -> np.ndarray:
        """b' F b, for rows b (..., units, k)."""
        return np.einsum("nuk,nuk->nu", *np.broadcast_arrays(b, family.fisher(outputs, b)))

    bases = (np.eye(rows.stop - rows.start, k, rows.start) for rows in row_chunks(k, n * k))
    diagonal = np.hstack([forms(np.broadcast_to(basis, (n, *basis.shape))) for basis in bases])
    traces, b = [diagonal[:, :size].sum(axis=1)], None
    for (weight, _), slope in zip(layers[:0:-1], tape.slopes[::-1], strict=True):
        b = slope[..., None] * (np.pad(weight, [(0, 0), (0, k - size)]) if b is None else weight @ b)
        traces.insert(0, forms(b).sum(axis=1))

    scores = family.score(outputs, actions)
    deltas = networks.backward(layers, tape, scores[..., :size].swapaxes(0, 1).astype(np.float32))
    factors = [x.swapaxes(0, 1).astype(np.float64) for x in deltas]
    scales = [(x * x).sum(axis=1) + 1 for x in tape.inputs]
    if policy.log_std.size:
        factors, scales = [*factors, scores[..., size:]], [*scales, np.ones(n)]
        traces.append(diagonal[:, size:].sum(axis=1))
    scale = np.array(scales, np.float64)
    return scale[..., None, None] * [x @ x.mT for x in factors], scale * traces


def _squares(x: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", x, x)
