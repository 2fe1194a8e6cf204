"""Finding out how a user's torch policy is called, and refusing one that varkit would misread."""

import inspect
import re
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
from varkit.policies.calls import CLEANRL, Call
from varkit.policies.copies import Copy, recording
from varkit.policies.distributions import family_for
from varkit.policies.draws import drawn_places, random_places
from varkit.policies.families import Family
from varkit.policies.function import TorchPolicy
from varkit.policies.inputs import Form, forms, require_one_reading
from varkit.policies.returned import ADVICE, NoDistribution, close, label, same
from varkit.policies.values import with_value

READS = {"__bool__", "__int__", "__index__", "__float__", "__array__", "item", "tolist", "numpy"}
"""The ways in which Python code gets at a tensor's values, to branch on them."""
DEPENDS = "the policy's distribution depends on more than the observation"
MASK = re.compile(r"mask|legal|valid(?!at)|avail|allowed", re.I)
"""In the name of an argument."""


class Adopted(NamedTuple):
    call: Call
    family: Family
    names: tuple[str, ...]
    """The trainable parameters that the distribution depends on."""
    branches: bool
    """Whether its Python code reads its data, so that other observations may take another way through it."""
    notes: tuple[str, ...]


class _Fails(UsageError):
    """The policy does not run when called in this way."""


def adopt(
    given: TorchPolicy,
    x: Tensor,
    space: spaces.Space | None,
    action_space: spaces.Space | None,
    seen: tuple[Any, ...] = (),
    masks: str | None = None,
) -> Adopted:
    """A private copy that passes every check on the observations x (n, size), n > 1.

    torch's own layers are put in evaluation mode. The user's classes keep their mode, since they may explore
    only in training, unless they then are noisy or change themselves. `seen` holds observations as the
    environment gives them, and `masks` says where it offers action masks.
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
                inputs = [f for real in _reals(copy) for f in forms(space, real, given.observations, seen)]
                call, family = _find_call(given, copy, x, inputs, action_space, masks)
                break
            except UsageError:
                if whole or not any(module.training for module in copy.modules):
                    raise
        with copy.running():
            names, branches = _dependence(call, x, list(originals.values()))
    return Adopted(call, family, names, branches, _notes(call, action_space, switched))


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


def _reals(copy: Copy) -> list[torch.dtype]:
    dtypes = {tensor.dtype for tensor in copy.tensors.values()}
    return [torch.float32] * (dtypes != {torch.float64}) + [torch.float64] * (torch.float64 in dtypes)


def _find_call(
    given: TorchPolicy,
    copy: Copy,
    x: Tensor,
    inputs: list[Form],
    action_space: spaces.Space | None,
    masks: str | None,
) -> tuple[Call, Family]:
    """Try each form of observation, on each method, on a batch and then on one observation at a time."""
    methods = _methods(copy.function, masks)
    errors: list[UsageError] = []
    for batched in (True, False) if given.batched else (False,):
        for method in methods:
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
                require_one_reading([(call.form, results) for call, _, results in fitting], "the policy")
                return fitting[0][:2]
        if refusals := [error for error in errors if not isinstance(error, _Fails)]:
            raise min(refusals, key=lambda error: isinstance(error, NoDistribution))
    last = errors[len(inputs) * (len(methods) - 1) :][: len(inputs)]
    ways: dict[str, dict[str, None]] = {}
    flat = f"flattened observations of shape {tuple(x.shape)}"
    for form, failure in zip(inputs, last, strict=True):
        way = flat if form.space is None else f"observations from {form.space}"
        ways.setdefault(way, {})[str(failure)] = None
    told = (f"{way}: {', or in another type, '.join(list(texts)[:3])}" for way, texts in ways.items())
    raise UsageError(
        f"the policy fails on {'; and on '.join(told)}. If they need preparing first, {ADVICE}"
    ) from last[0].__cause__


def _methods(function: Any, masks: str | None) -> list[str]:
    """Those that can be called with observations alone."""
    candidates = {"__call__": function.forward if isinstance(function, nn.Module) else function}
    if getattr(candidates["__call__"], "__func__", None) is nn.Module.forward:
        candidates.clear()
    if hasattr(function, CLEANRL):
        candidates[CLEANRL] = getattr(function, CLEANRL)
    takes = {method: _arguments(code) for method, code in candidates.items()}
    needs = {method: [name for name, needed in takes[method].items() if needed] for method in takes}
    methods = [method for method in needs if not needs[method]]
    unfed = [name for names in takes.values() for name in names] if masks else []
    if not methods:  # Beside a hidden state, a mask marks the ends of episodes.
        unfed = [name for names in needs.values() if all(map(MASK.search, names)) for name in names]
    if mask := next(filter(MASK.search, unfed), None):
        offer = f", and the environment has {masks}" * bool(masks)
        raise UsageError(
            f"the policy takes {mask!r} beside the observations{offer}. "
            "varkit gives a policy only observations, so it would measure it unmasked. Put the mask in a "
            "Dict observation, and pass `varkit.TorchPolicy(lambda obs: policy(obs['observation'], "
            "obs['action_mask']), policy)`. If it acts without one, leave it out in such a function"
        )
    if methods:
        return methods
    if not needs:
        raise UsageError(f"the policy has neither forward nor {CLEANRL}: {ADVICE}")
    raise UsageError(
        f"the policy needs {', '.join(needs.popitem()[1])} beside the observations. If that is a hidden "
        f"state, the policy is recurrent, and varkit cannot measure it. Otherwise {ADVICE}"
    )


def _arguments(code: Any) -> dict[str, bool]:
    """Those after the observations, and whether each is required."""
    with suppress(ValueError, TypeError):  # Compiled code has no signature.
        _, *more = inspect.signature(code).parameters.values()
        return {x.name: x.default is x.empty for x in more if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    return {}


def _state(copy: Copy) -> Iterator[Tensor]:
    for module in copy.modules:
        yield from module.parameters(recurse=False)
        yield from module.buffers(recurse=False)


@torch.no_grad()
def _checked(call: Call, x: Tensor) -> tuple[Call, Family, Tensor]:
    """The call, its family, and its outputs and values, if each row of those depends on one observation."""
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
            before += [outputs]
            after = [*_state(call.copy), call.outputs(x)]
            if len(after) != len(before) or not all(map(same, before, after)):
                raise UsageError(
                    f"{DEPENDS}, even in eval mode: freeze its normaliser, and remove any memory or noise "
                    "from its forward pass. varkit cannot measure a recurrent policy"
                )
            require_independent_rows(call, x, outputs, 16)
            if not call.draws and (noisy := random_places(call, first)):
                try:
                    (call := replace(call, draws=True)).parts(first)
                except NoDistribution:
                    raise _unsteady(label(noisy[0])) from None
            call = with_value(call, x, drawn_places(call, first) if call.draws else [])
            if (values := call.values(x)) is not None:
                if not same(values, call.values(x)):
                    raise _unsteady("value")
                outputs = torch.column_stack([outputs, values])
    except UsageError:
        raise
    except Exception as error:
        raise _Fails(str(error).rstrip(".") or repr(error)) from error
    return call, family, outputs


def _unsteady(what: str) -> UsageError:
    return UsageError(
        f"the policy's {what} depends on more than the observation, even in eval mode: remove any memory or "
        "noise from its forward pass"
    )


@torch.no_grad()
def require_independent_rows(call: Call, x: Tensor, outputs: Tensor, count: int) -> None:
    """`count` of the observations must each give alone what they gave in the batch."""
    rows = torch.linspace(len(x) - 1, 0, min(count, len(x))).long().tolist()
    alone = torch.cat([call.outputs(x[row : row + 1]) for row in rows])
    if not close(alone, outputs[rows]) and not outputs.isnan().any():
        raise UsageError(
            f"{DEPENDS}: it changes with the others in the batch, even in eval mode. Freeze any statistics "
            "that it takes from the batch. If it is written for one observation at a time, pass "
            "`varkit.TorchPolicy(policy, batched=False)`"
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


def _dependence(call: Call, x: Tensor, originals: list[Tensor]) -> tuple[tuple[str, ...], bool]:
    """The policy's parameters, and whether it branches."""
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
    acts, judges = (reached(result, list(trainable.values())) for result in (outputs, values))
    if not any(acts):
        raise UsageError("the policy's distribution depends on no trainable parameter")
    # Where the code branches, a parameter that nothing used here may be the policy's elsewhere.
    names = [name for name, a, v in zip(trainable, acts, judges, strict=True) if a or (reads.seen and not v)]
    return tuple(names), reads.seen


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
