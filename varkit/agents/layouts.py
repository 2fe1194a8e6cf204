"""Fitting networks from a retired MuJoCo task to today's observations, which leave out constant zeros."""

from dataclasses import dataclass, replace

import numpy as np

from varkit.agents.model import ActorCritic
from varkit.agents.normalizers import Scaling
from varkit.core.errors import UsageError
from varkit.simulators import EnvSpec


@dataclass(frozen=True)
class Layout:
    """The retired observation, in its own column numbers."""

    size: int
    removed: tuple[int, ...]
    """Always zero, and gone today: the world body's entries, for the most part."""
    contacts: range = range(0)
    """Contact forces, which MuJoCo 2.0 and later left at zero in the retired tasks."""


_HUMANOID = Layout(
    376, (*range(45, 55), *range(185, 191), *range(269, 275), *range(292, 298)), range(298, 376)
)
LAYOUTS = {
    "Ant-v5": Layout(111, tuple(range(27, 33)), range(33, 111)),
    "Humanoid-v5": _HUMANOID,
    "HumanoidStandup-v5": _HUMANOID,
    "InvertedDoublePendulum-v5": Layout(11, (9, 10)),
    "Reacher-v5": Layout(11, (10,)),
}
"""By today's id."""


def fit_layout(model: ActorCritic, scaling: Scaling, spec: EnvSpec, name: str) -> tuple[ActorCritic, Scaling]:
    """The same functions of the state, and the same gradients, on today's observations.

    An input that is always zero adds nothing to an output, and its weights have no gradient. So its row
    of the first layer goes, or, where today's task fills the column, an infinite s.d. keeps it at zero.
    """
    layout = None if spec.is_custom else LAYOUTS.get(spec.id or "")
    if layout is None or model.inputs != layout.size + spec.time_feature:
        return model, scaling
    kept = np.delete(np.arange(model.inputs), layout.removed)
    note = f"{spec.id} leaves out {len(layout.removed)} inputs that were always zero."
    refusal = f"Give an environment with its {layout.size} observations by `env=`"
    silent = range(0)
    if scaling.normalizer is not None:
        zero = np.abs(scaling.normalizer.mean) < 1e-12
        if not zero[list(layout.removed)].all():
            raise UsageError(f"{name}: it uses inputs that {spec.id} leaves out. {refusal}")
        if layout.contacts and zero[layout.contacts].all():
            silent = layout.contacts
            note += (
                " Contact forces were zero throughout training, so the networks still see zeros there,"
                " but today's reward charges for contacts."
            )
    elif layout.contacts:
        raise UsageError(
            f"{name}: with no normaliser, nothing tells whether it saw contact forces or zeros. {refusal}"
        )
    return replace(model.with_inputs(kept), notes=(*model.notes, note)), scaling.with_inputs(kept, silent)
