"""Checking a policy that draws its own action, as CleanRL's agents do."""

import torch
from torch import Tensor

from varkit.core.errors import UsageError
from varkit.policies.calls import CLEANRL, Call
from varkit.policies.returned import ADVICE, Place, close, holds, label, same


def drawn_places(call: Call, x: Tensor) -> list[Place]:
    """Where it returns a draw from the distribution that varkit found, and that draw's log-probability."""
    parts, n, outputs = call.parts(x), len(x), call.others(x)
    draws = [part.sample() for part in parts]
    actions = torch.cat([draw.reshape(n, -1) for draw in draws], dim=1)
    each = torch.cat([d.log_prob(a).reshape(n, -1) for d, a in zip(parts, draws, strict=True)], dim=1)
    kind = type(parts[0]).__name__

    def where(*wanted: Tensor) -> list[Place]:
        return [place for place, item in outputs.items() if any(holds(item, rows) for rows in wanted)]

    def sums_up(item: object) -> bool:
        rows = isinstance(item, Tensor) and not item.numel() % n
        return rows and close(item.reshape(n, -1).sum(1), each.sum(1))  # type: ignore[attr-defined]

    acted, scored = where(actions), [place for place, item in outputs.items() if sums_up(item)]
    if acted and not scored and where(each.mean(1)):
        size = each.shape[1]
        raise UsageError(
            f"the policy returns the mean of the log-probabilities of its action's {size} entries, and the "
            f"policy gradient takes their sum. Return `log_prob(action).sum(-1)`; a loss on the mean has "
            f"1/{size} of that gradient, and 1/{size**2} of its variance"
        )
    if not (acted and scored):
        raise UsageError(
            f"the policy samples from a {kind}, but does not return that sample"
            f"{' with its log-probability' * bool(acted)}: {ADVICE}, with any squashing as a "
            "TransformedDistribution"
        )
    places = [*acted, *scored, *where(-each.sum(1), each.sum(1).exp())]
    if changed := [place for place in random_places(call, x) if place not in places]:
        raise UsageError(
            f"the policy's {label(changed[0])} is random, and is neither its sample from a {kind} nor that "
            f"sample's log-probability. A value must depend on the observation alone. If it is the action, "
            f"{ADVICE}, with any squashing as a TransformedDistribution"
        )
    try:
        again = call.others(x, outputs[acted[0]])[scored[0]] if call.method == CLEANRL else None
    except Exception:  # It takes actions in another layout, or none.
        return places
    if len(parts) == 1 and again is not None and not close(again, outputs[scored[0]]):
        raise UsageError(
            f"the policy's {CLEANRL} scores a given action by another distribution than it samples from, as "
            "RPO does. varkit cannot measure that gradient"
        )
    return places


def random_places(call: Call, x: Tensor) -> list[Place]:
    """Of the outputs that change with torch's generator."""
    tries = []
    with torch.random.fork_rng(devices=[]):
        for seed in range(4):
            torch.default_generator.manual_seed(seed)
            tries.append(call.others(x))
    return [place for place, item in tries[0].items() if not all(same(item, t[place]) for t in tries[1:])]
