"""Finding out how a user's torch policy is called, and refusing one that varkit would misread."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from warnings import catch_warnings

import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from varkit.core.errors import UsageError
from varkit.policies.calls import ADVICE, CLEANRL, Call, NoDistribution
from varkit.policies.copies import Copy, recording
from varkit.policies.distributions import family_for
from varkit.policies.families import Family
from varkit.policies.function import TorchPolicy
from varkit.policies.inputs import forms

READS = {"__bool__", "__int__", "__index__", "__float__", "__array__", "item", "tolist", "numpy"}
"""The ways in which Python code gets at a tensor's values, to branch on them."""
DEPENDS = "the policy's distribution depends on more than the observation"


class Adopted(NamedTuple):
    call: Call
    family: Family
    names: tuple[str, ...]
    """The trainable parameters that the distribution depends on."""
    branches: bool
    """Whether its Python code reads its data, so that other observations may take another way through it."""
    has_critic: bool
    notes: tuple[str, ...]


class _Fails(UsageError):
    """The policy does not run when called in this way."""


def adopt(
    given: TorchPolicy, x: Tensor, space: spaces.Space | None, action_space: spaces.Space | None
) -> Adopted:
    """A private copy that passes every check on the observations x (n, size), n > 1.

    torch's own layers are put in evaluation mode. The user's classes keep their mode, since they may explore
    only in training, unless they then are noisy or change themselves.
    """
    _refuse_layers(given.function)
    originals = _named(given.function if given.parameters is None else given.parameters)
    # A form of observation that the policy does not take may draw warnings as well as errors.
    with recording(), torch.random.fork_rng(devices=[]), catch_warnings(action="ignore"):
        torch.default_generator.manual_seed(0)
        for whole in (False, True):
            copy = Copy.of(given.function, originals)
            switched = _evaluate(copy, whole)
            try:
                call, family = _find_call(given, copy, x, space, action_space)
                break
            except UsageError:
                if whole or not any(module.training for module in copy.modules):
                    raise
        with copy.running():
            names, branches, has_critic = _dependence(call, x, list(originals.values()))
    return Adopted(call, family, names, branches, has_critic, _notes(call, action_space, switched))


def _refuse_layers(function: object) -> None:
    for name, layer in function.named_modules() if isinstance(function, nn.Module) else ():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and not layer.track_running_stats:
            raise UsageError(
                f"{DEPENDS}: the {type(layer).__name__} {name!r} takes statistics from each batch"
            )
        if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
            raise UsageError(
                f"the policy has a recurrent layer, the {type(layer).__name__} {name!r}, and varkit cannot "
                "measure a policy with memory. If the layer only reads a history that lies within each "
                f"observation, {ADVICE}"
            )


def _named(parameters: Any) -> dict[str, Tensor]:
    """Each tensor once."""
    if hasattr(parameters, "named_parameters"):
        parameters = parameters.named_parameters()
    elif isinstance(parameters, Mapping):
        parameters = parameters.items()
    elif torch.is_tensor(parameters) or not isinstance(parameters, Iterable):
        parameters = [parameters]
    named: dict[int, tuple[str, Tensor]] = {}
    for index, item in enumerate(parameters):
        name, value = item if isinstance(item, tuple) and len(item) == 2 else (f"parameter_{index}", item)
        for key, tensor in (
            value.named_parameters(str(name)) if isinstance(value, nn.Module) else [(name, value)]
        ):
            if not (torch.is_tensor(tensor) and tensor.is_leaf):
                raise UsageError(
                    f"the policy's {key} must be a module or a leaf tensor, as an optimiser takes"
                )
            taken = any(key == other for other, _ in named.values())
            named.setdefault(id(tensor), (f"parameter_{index}.{key}" if taken else str(key), tensor))
    return dict(named.values())


def _evaluate(copy: Copy, whole: bool) -> list[str]:
    """Set the copy's modes and trainable tensors. Returns the kinds of layer that then act otherwise."""
    if not any(tensor.requires_grad for tensor in copy.tensors.values()):
        for tensor in copy.tensors.values():
            tensor.requires_grad_(tensor.is_floating_point())
    switched = set()
    for module in copy.modules:
        name, own = type(module).__name__, not type(module).__module__.startswith("torch.")
        if module.training and (whole or not own):
            noisy = (
                ("Dropout" in name and getattr(module, "p", None) != 0)
                or "BatchNorm" in name
                or name == "RReLU"
            )
            switched |= {name} if own or noisy else set()
            module.training = False
    for module in copy.modules if whole else ():
        module.eval()  # A class may do more in its own `train`.
    return sorted(switched)


def _find_call(
    given: TorchPolicy, copy: Copy, x: Tensor, space: spaces.Space | None, action_space: spaces.Space | None
) -> tuple[Call, Family]:
    """Try each form of observation, on each method, on a batch and then on one observation at a time."""
    dtypes = {tensor.dtype for tensor in copy.tensors.values()}
    reals = [torch.float32] * (dtypes != {torch.float64}) + [torch.float64] * (torch.float64 in dtypes)
    inputs = [form for real in reals for form in forms(space, real, given.observations)]
    errors: list[UsageError] = []
    for batched in (True, False) if given.batched else (False,):
        for method in _methods(copy.function):
            found = []
            for form in inputs:
                try:
                    found.append(_checked(Call(copy, form, method, method == CLEANRL, batched), x))
                except UsageError as error:
                    errors.append(error)
            if found:
                fitting = [
                    one for one in found if action_space is None or one[1].fits(action_space)
                ] or found[:1]
                if not all(_close(one[2], fitting[0][2]) for one in fitting):
                    raise UsageError(
                        "the policy runs on flattened observations and on the environment's own, or on "
                        "floats and on integers, with different results. Say which it takes with "
                        "`varkit.TorchPolicy(policy, observations='flat')` or 'shaped', and convert "
                        "integers within it"
                    )
                return fitting[0][:2]
        if refusals := [error for error in errors if not isinstance(error, _Fails)]:
            raise min(refusals, key=lambda error: isinstance(error, NoDistribution))
    last = errors[len(inputs) * (len(_methods(copy.function)) - 1) :][: len(inputs)]
    ways = {form.space is None: str(error) for form, error in reversed(list(zip(inputs, last, strict=True)))}
    names = {True: f"flattened observations of shape {tuple(x.shape)}", False: f"observations from {space}"}
    raise UsageError(
        f"the policy fails on {'; and on '.join(f'{names[flat]}: {ways[flat]}' for flat in reversed(ways))}. "
        f"If they need preparing first, {ADVICE}"
    ) from last[0].__cause__


def _methods(function: Any) -> list[str]:
    """Those that can be called with observations alone."""
    candidates = {"__call__": function.forward if isinstance(function, nn.Module) else function}
    if getattr(candidates["__call__"], "__func__", None) is nn.Module.forward:
        candidates.clear()
    if hasattr(function, CLEANRL):
        candidates[CLEANRL] = getattr(function, CLEANRL)
    needs = {method: _needs(code) for method, code in candidates.items()}
    if methods := [method for method in needs if not needs[method]]:
        return methods
    if not needs:
        raise UsageError(f"the policy has neither forward nor {CLEANRL}: {ADVICE}")
    raise UsageError(
        f"the policy needs {', '.join(needs.popitem()[1])} beside the observations. If that is a hidden "
        f"state, the policy is recurrent, and varkit cannot measure it. Otherwise {ADVICE}"
    )


def _needs(code: Any) -> list[str]:
    with suppress(ValueError, TypeError):  # Compiled code has no signature.
        _, *more = inspect.signature(code).parameters.values()
        return [
            x.name for x in more if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        ]
    return []


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-3, 1e-4, equal_nan=True)


def _state(copy: Copy) -> Iterator[Tensor]:
    for module in copy.modules:
        yield from module.parameters(recurse=False)
        yield from module.buffers(recurse=False)


@torch.no_grad()
def _checked(call: Call, x: Tensor) -> tuple[Call, Family, Tensor]:
    """The call, its family and its outputs, if each row of those is a function of one observation."""
    before: list[Any] = [tensor.clone() for tensor in _state(call.copy)]
    first = call.batches(x)[0]
    try:
        with call.copy.running():
            try:
                call.distribution(first)
            except NoDistribution:
                call = replace(call, draws=True)
            with torch.enable_grad():
                alone = map(call.distribution, x[:: 1 + len(x) // 16].split(1))
                family = family_for(call.distribution(first), alone)
            outputs = call.outputs(x)
            if outputs.ndim != 2 or len(outputs) != len(x):
                raise _Fails("it must return one distribution for each row of observations")
            before += [outputs, call.values(x)]
            after = [*_state(call.copy), call.outputs(x), call.values(x)]
            if len(after) != len(before) or not all(map(_same, before, after)):
                raise UsageError(
                    f"{DEPENDS}, even in eval mode: freeze its normaliser, and remove any memory or noise "
                    "from its forward pass. varkit cannot measure a recurrent policy"
                )
            require_independent_rows(call, x, outputs, 16)
            if call.draws:
                _require_plain_draws(call, first)
    except UsageError:
        raise
    except Exception as error:
        raise _Fails(str(error).rstrip(".") or repr(error)) from error
    return call, family, outputs


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


@torch.no_grad()
def require_independent_rows(call: Call, x: Tensor, outputs: Tensor, count: int) -> None:
    """`count` of the observations must each give alone what they gave in the batch."""
    rows = torch.linspace(len(x) - 1, 0, min(count, len(x))).long().tolist()
    alone = torch.cat([call.outputs(x[row : row + 1]) for row in rows])
    if not _close(alone, outputs[rows]) and not outputs.isnan().any():
        raise UsageError(
            f"{DEPENDS}: it changes with the others in the batch, even in eval mode. Freeze any statistics "
            "that it takes from the batch. If it is written for one observation at a time, pass "
            "`varkit.TorchPolicy(policy, batched=False)`"
        )


def _require_plain_draws(call: Call, x: Tensor) -> None:
    """It must return a draw from the distribution that varkit found, and that draw's log-probability."""
    distribution, n = call.distribution(x), len(x)
    parts = distribution if isinstance(distribution, list) else [distribution]
    with torch.random.fork_rng(devices=[]):
        result = call.result(x)
    draws = [part.sample() for part in parts]
    actions = torch.cat([draw.reshape(n, -1) for draw in draws], dim=1)
    log_probs = torch.cat(
        [d.log_prob(a).reshape(n, -1) for d, a in zip(parts, draws, strict=True)], dim=1
    ).sum(1)
    pair = isinstance(result, tuple | list) and len(result) > 1 and all(map(torch.is_tensor, result[:2]))
    if not (
        pair
        and _close(result[0].reshape(n, -1), actions)
        and _close(result[1].reshape(n, -1).sum(1), log_probs)
    ):
        raise UsageError(
            f"the policy samples from a {type(parts[0]).__name__}, but does not return that sample and its "
            f"log-probability first: {ADVICE}, with any squashing as a TransformedDistribution"
        )
    try:
        again = call.result(x, result[0])[1] if call.method == CLEANRL else result[1]
    except Exception:  # It takes actions in another layout, or none.
        return
    if len(parts) == 1 and not _close(again, result[1]):
        raise UsageError(
            f"the policy's {CLEANRL} scores a given action by another distribution than it samples from, as "
            "RPO does. varkit cannot measure that gradient"
        )


class _Reads(TorchFunctionMode):
    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= getattr(function, "__name__", "") in READS
        return function(*args, **(kwargs or {}))


def reached(result: Tensor | None, tensors: list[Tensor]) -> list[bool]:
    """Whether the gradient of `result` gets to each of the tensors."""
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    if result is None or not (result.requires_grad and wanted):
        return [False] * len(tensors)
    gradients = iter(torch.autograd.grad(result, wanted, torch.ones_like(result), True, allow_unused=True))
    return [tensor.requires_grad and next(gradients) is not None for tensor in tensors]


def _dependence(call: Call, x: Tensor, originals: list[Tensor]) -> tuple[tuple[str, ...], bool, bool]:
    """The policy's parameters, whether it branches, and whether it has a critic."""
    with _Reads() as reads:
        outputs = call.outputs(x)
    if any(reached(outputs, call.copy.kept)):
        raise UsageError(
            "the policy's distribution uses a tensor that an earlier call computed from its parameters. "
            "Compute it in each call; if it is a hidden state, the policy is recurrent, and varkit cannot "
            "measure it"
        )
    if any(reached(outputs, originals)):
        raise UsageError(
            "varkit measures a copy of the policy, but the copy still uses the original parameters, "
            f"through a hook, a class or another file: {ADVICE} that names its networks itself"
        )
    trainable = {name: tensor for name, tensor in call.copy.tensors.items() if tensor.requires_grad}
    values = call.values(x)
    if values is not None and not call.draws and _is_statistic(values, call, x):
        values = None
    acts, judges = (reached(result, list(trainable.values())) for result in (outputs, values))
    if not any(acts):
        raise UsageError("the policy's distribution depends on no trainable parameter")
    # Where the code branches, a parameter that nothing used here may be the policy's elsewhere.
    names = [name for name, a, v in zip(trainable, acts, judges, strict=True) if a or (reads.seen and not v)]
    return tuple(names), reads.seen, values is not None


def _is_statistic(values: Tensor, call: Call, x: Tensor) -> bool:
    """Whether what looks like a value is the distribution's entropy, or a single action's mean or spread."""
    distributions = [call.distribution(part) for part in call.batches(x)]
    for statistic in (
        lambda d: d.entropy().reshape(*d.batch_shape[:1], -1).sum(-1),
        lambda d: d.mean,
        lambda d: d.stddev,
        lambda d: d.stddev.log(),
        lambda d: d.logits,
    ):
        with suppress(AttributeError, NotImplementedError):
            own = torch.cat([statistic(d).reshape(-1) for d in distributions])
            if own.shape == values.shape and torch.allclose(own.double(), values.double(), 1e-5, 1e-12):
                return True
    return False


def _notes(call: Call, action_space: spaces.Space | None, switched: list[str]) -> tuple[str, ...]:
    notes = []
    if switched:
        notes.append(
            f"The policy came with {', '.join(switched)} in training mode. This measures it in evaluation "
            "mode, with no dropout and with frozen statistics."
        )
    if call.method == CLEANRL and isinstance(action_space, spaces.Box):
        notes.append(
            "The agent acts on the environment's observations as they come, and its values are taken to be "
            "in the environment's reward units. That holds only if it was trained so: CleanRL's continuous "
            "script normalises both."
        )
    return tuple(notes)
