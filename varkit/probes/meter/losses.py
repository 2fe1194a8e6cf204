"""`NoiseMeter`: the noise of a gradient from one loss for each independent unit."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from math import inf

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from varkit.config.settings import Count, Seed
from varkit.config.validation import validate
from varkit.core.errors import UsageError
from varkit.core.seeding import stream
from varkit.probes.meter.parameters import Parameters, Source, squared_norms
from varkit.probes.meter.summary import Reading, Readings, Unit, dataset
from varkit.results.scalars import scalars

UNIT = Unit("one unit", "loss^2", "units", least=100)
SPENT = ("backward through the graph a second time", "modified by an inplace operation")
"""What torch says of a graph after `backward`, and after an optimiser's step."""


@dataclass(frozen=True)
class MeterConfig:
    window: Count | None
    signs: Count
    depth: Count | None
    loss_scale: float
    seed: Seed

    def __post_init__(self) -> None:
        validate(self)
        if not 0 < self.loss_scale < inf:
            raise UsageError(f"`loss_scale=` must be above 0, not {self.loss_scale!r}")


class NoiseMeter:
    """Measures gradient noise inside your own training loop, and leaves the training bit-identical.

    For n units with gradients g_i, and random signs e_i that sum to zero, each call to `add` gives

        variance = |sum e_i g_i|^2 / sum e_i^2          gradient_norm2 = |mean g_i|^2 - variance / n

    Both are unbiased. They take two backward passes on the model's device, and one gradient of memory.

    Args:
        parameters: A module, its `parameters()` or `named_parameters()`, a list of modules, or a dict from
            names of blocks to modules or tensors. Those that are frozen, or that the losses do not reach, are
            left out.
        window: The most recent calls that a result rests on. None keeps them all.
        signs: Sign vectors in a call. Each takes a backward pass, and more give a narrower interval.
        depth: Makes one block of the parameters whose names share their first `depth` dotted parts.
        loss_scale: A factor on the losses during the meter's passes, to keep float16 gradients in range.
            The figures are of the unscaled losses.
        seed: For the signs, which come from a generator of the meter's own.

    Examples:
        A unit Gaussian policy whose reward is its action. The gradient is 1, and its variance 2.

        >>> import torch, varkit
        >>> mean, noise = torch.zeros((), requires_grad=True), torch.Generator().manual_seed(0)
        >>> meter = varkit.NoiseMeter([mean])
        >>> for actions in torch.randn(100, 16, generator=noise):
        ...     meter.add(-actions * torch.distributions.Normal(mean, 1).log_prob(actions))
        >>> low, high = meter.result()["noise_scale"].sel(stat=["low", "high"])
        >>> bool(low < 2 < high), meter.scalars()["noise/calls"]
        (True, 100.0)
    """

    def __init__(
        self,
        parameters: Source,
        *,
        window: int | None = 100,
        signs: int = 1,
        depth: int | None = None,
        loss_scale: float = 1.0,
        seed: int = 0,
    ) -> None:
        self._config = MeterConfig(window, signs, depth, loss_scale, seed)
        self._parameters = Parameters.of(parameters, self._config.depth)
        # Stacking a call costs far more than using it, so a result stacks only those since the last.
        self._stacked: Readings | None = None
        self._fresh: deque[Reading] = deque(maxlen=self._config.window)
        self._sets = 0
        """Of losses in each call so far, or 0 before the first."""
        self._rng = stream(self._config.seed, "signs")

    def add(self, losses: Tensor, other: Tensor | None = None) -> None:
        """Measure one batch. Call it before `backward`; it leaves `.grad` and the graph as they were.

        Args:
            losses: (n,), one for each independent unit: an episode, a stream, a prompt's group. The batch's
                loss is their mean. n is at least 2, and may change from call to call.
            other: Another estimator's losses on the same units, to compare with the first. That doubles
                the backward passes and the memory.

        Raises:
            UsageError: If the losses cannot be measured. The call then counts for nothing.
        """
        sets = [losses] if other is None else [losses, other]
        _require_losses(sets)
        if self._sets not in (0, len(sets)):
            raise UsageError("give `other=` in every call or in none, or call reset() between the two")
        if not self._sets:
            _require_plain_graph(sets)
        n = len(losses)
        signs = [balanced_signs(n, self._rng) for _ in range(self._config.signs)]
        with _undisturbed(self._parameters, losses.device):
            total, reached = self._norms(sets, np.ones(n))
            variance = np.mean([self._norms(sets, e)[0] / (e @ e) for e in signs], axis=0)
        if not np.isfinite(total + variance).all():
            name = self._parameters.labels[np.isfinite(total + variance).all(axis=0).argmin()]
            raise UsageError(
                f"the losses are finite, but their gradient in block {name!r} is not. In float16, try a "
                "lower `loss_scale=`"
            )
        coarsest = max(
            torch.finfo(x.dtype).eps for x in (*sets, *self._parameters.tensors) if x.requires_grad
        )
        self._fresh.append(Reading(n, variance, total / n**2 - variance / n, reached, coarsest))
        self._sets = len(sets)

    def result(self) -> xr.Dataset:
        """The means over the window, which `varkit.save`, `export` and `plot` take.

        Returns:
            `variance`, `gradient_norm2` and `noise_scale` for one unit, along `stat`, and each by block.
            After paired calls, also `variance_ratio`, `difference_norm2` and `slope`, and the attribute
            `means_differ`. The limits are open until there are 10 calls and 100 units.
        """
        if self._fresh:
            fresh = Readings.of(self._fresh)
            self._stacked = self._stacked.then(fresh, self._config.window) if self._stacked else fresh
            self._fresh.clear()
        if self._stacked is None:
            raise UsageError("nothing has been measured yet: call add(losses) first")
        sizes = [tensor.numel() for tensor in self._parameters.tensors]
        return dataset(self._stacked, self._parameters.labels, sizes, UNIT, asdict(self._config))

    def scalars(self, prefix: str = "noise/", *, blocks: bool = False) -> dict[str, float]:
        """The result as a flat dict, for TensorBoard or Weights & Biases. It is empty before the first call.

        Args:
            prefix: Starts each key, as in "noise/variance", "noise/variance_low" and "noise/variance_high".
            blocks: Whether to add each block's figures, as in "noise/variance_by_block/0.weight".
        """
        if not self._sets:
            return {}
        result = self.result()
        found = scalars(result, without=() if blocks else ("block",))
        found |= {key: float(result.attrs[key]) for key in ("calls", "means_differ") if key in result.attrs}
        return {prefix + key: value for key, value in found.items()}

    def reset(self) -> None:
        """Empty the window."""
        self._fresh.clear()
        self._stacked, self._sets = None, 0

    def _norms(self, sets: list[Tensor], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The squared norms of the weighted sums, as in `Reading`, and which tensors each reached."""
        # About 1/n keeps the gradients in training's own range, and a power of two is exact in any type.
        scale = 2.0 ** np.floor(np.log2(self._config.loss_scale / len(weights)))
        gradients = [self._parameters.gradient(x, x.new_tensor(scale * weights)) for x in sets]
        norms = [squared_norms(gradient) for gradient in gradients]
        if len(sets) == 2:
            norms.append(squared_norms(*gradients))
        reached = np.array([[part is not None for part in gradient] for gradient in gradients])
        return np.array(norms) / scale**2, reached


def balanced_signs(n: int, rng: np.random.Generator) -> np.ndarray:
    """As many of 1 as of -1, in a random order. With an odd n, one is 0."""
    return rng.permutation(np.sign(np.arange(n) - (n - 1) / 2))


def _require_losses(sets: list[Tensor]) -> None:
    for name, x in zip(("losses", "other"), sets, strict=False):
        if not isinstance(x, Tensor):
            raise UsageError(f"`{name}=` is a {type(x).__name__}, not a tensor; torch.stack joins a list")
        if x.ndim != 1:
            mend = "sum or average within each unit" if x.ndim else "give them before their mean is taken"
            raise UsageError(
                f"`{name}=` has the shape {tuple(x.shape)}, not one loss for each episode, stream or group: "
                + mend
            )
        if len(x) < 2:
            raise UsageError(f"a variance needs at least 2 independent units, and `{name}=` has {len(x)}")
        if len(x) != len(sets[0]):
            raise UsageError(f"`other=` must be of the same {len(sets[0])} units, but it has {len(x)}")
        if not x.requires_grad:
            raise UsageError(f"`{name}=` has no graph: it was detached, or made under torch.no_grad")
        if not (finite := x.detach().isfinite()).all():
            unit = finite.tolist().index(False)
            raise UsageError(f"`{name}=` is {x[unit].item()} at unit {unit}")


def _require_plain_graph(sets: list[Tensor]) -> None:
    """A reentrant checkpoint hides the parameters inside it, which would then pass for unused."""
    waiting = [x.grad_fn for x in sets if x.grad_fn]
    seen = set(waiting)
    while waiting:
        if (node := waiting.pop()).name() == "CheckpointFunctionBackward":
            raise UsageError("the losses pass through a reentrant checkpoint: give it use_reentrant=False")
        following = {each for each, _ in node.next_functions if each and each not in seen}
        seen |= following
        waiting += following


@contextmanager
def _undisturbed(parameters: Parameters, device: torch.device) -> Iterator[None]:
    """For backward passes, which may draw random numbers, and which autocast is not meant for."""
    devices = {x.device for x in parameters.tensors if x.device.type == device.type != "cpu"}
    try:
        with (
            torch.random.fork_rng(devices, device_type=device.type),
            torch.autocast(device.type, enabled=False),
        ):
            yield
    except RuntimeError as error:
        if any(text in str(error) for text in SPENT):
            raise UsageError(
                "the losses' graph was freed or changed: call add before backward and the optimiser's step"
            ) from error
        raise
