"""The inner products of several actions' scores at one state, and the mean squared norm over all actions."""

import numpy as np

from varkit import networks
from varkit.core.memory import require_memory, row_chunks
from varkit.policies import MLPPolicy, Policy

MANY_OUTPUTS = 128
"""With more, J J' is larger than the derivatives of an MLP's outputs by its hidden units."""


def score_products(
    policy: Policy, observations: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """By block: the Gram matrix (n, M, M) of these actions' scores, and E_a |u|^2 (n,)."""
    k = policy.outputs(observations[:1]).shape[1]
    width = sum(policy.network.sizes[1:-1]) if isinstance(policy, MLPPolicy) else 0
    if isinstance(policy, MLPPolicy) and k > MANY_OUTPUTS:
        parts = row_chunks(len(observations), k * (k + width))
        each = [_by_units(policy, observations[rows], actions[rows]) for rows in parts]
    else:
        parts = row_chunks(len(observations), k * (len(policy.blocks) * k + width))
        each = [_by_metrics(policy, observations[rows], actions[rows]) for rows in parts]
    gram, fisher = (np.concatenate(x, axis=1) for x in zip(*each, strict=True))
    return gram, fisher


def require_room(policy: Policy, observations: np.ndarray) -> None:
    """`_by_metrics` holds J J' for each block of a state, and a few more such matrices."""
    if not isinstance(policy, MLPPolicy):
        k, each = policy.outputs(observations[:1]).shape[1], 8 * (len(policy.blocks) + 3)
        require_memory(k, "outputs of a policy", each, power=2, advice="`compare` has no such limit")


def _by_metrics(
    policy: Policy, observations: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    family, jacobian = policy.family, policy.linearize(observations)
    outputs, metrics, (n, k) = jacobian.outputs[:, None], jacobian.metrics(), jacobian.outputs.shape
    scores = family.score(outputs, actions)
    fisher = family.fisher(outputs, np.broadcast_to(np.eye(k), (n, k, k)))
    return scores @ metrics @ scores.swapaxes(-1, -2), np.einsum("bnij,nij->bn", metrics, fisher)


def _by_units(
    policy: MLPPolicy, observations: np.ndarray, actions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A layer adds (|x|^2 + 1) b' F b to E_a |u|^2 for each of its units, where b is d eta / d unit."""
    family, layers, size = policy.family, policy.layers, policy.network.sizes[-1]
    tape = policy.network.record(layers, policy.inputs(observations))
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
    factors, scales = (
        [x.swapaxes(0, 1).astype(np.float64) for x in deltas],
        [(x * x).sum(axis=1) + 1 for x in tape.inputs],
    )
    if policy.log_std.size:
        factors, scales = [*factors, scores[..., size:]], [*scales, np.ones(n)]
        traces.append(diagonal[:, size:].sum(axis=1))
    scale = np.array(scales, np.float64)
    return scale[..., None, None] * [x @ x.mT for x in factors], scale * traces
