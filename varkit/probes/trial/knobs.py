"""The settings that a search turns, each along a logarithmic scale of its own."""

from dataclasses import dataclass
from math import log
from typing import Any


@dataclass(frozen=True)
class Knob:
    """A notch multiplies the setting by `factor`.

    >>> [LAMBDA.turned(0.95, x) for x in (-1, 1)], ENTROPY.turned(0, 1)
    ([0.8, 1.0], 0.02)
    """

    factor: float
    least: float
    most: float
    floor: float | None = None
    """What a setting at or below `least` becomes. Default: `least`."""
    whole: bool = False
    from_one: bool = False
    """Whether the scale, with its limits, is that of 1 - x. A notch up then divides that."""

    def _size(self, value: float) -> float:
        return max(1 - value if self.from_one else value, self.least)

    def turned(self, value: float, notches: float) -> Any:
        size = self._size(value) * self.factor ** (-notches if self.from_one else notches)
        if size <= 1.01 * self.least:
            size = self.least if self.floor is None else self.floor
        size = min(size, self.most)
        if self.whole:
            return round(size)
        size = float(f"{size:.2g}")
        return round(1 - size, 10) if self.from_one else size

    def notches(self, start: float, end: float) -> float:
        return log(self._size(end) / self._size(start), self.factor) * (-1 if self.from_one else 1)


RATE = Knob(6, 1e-7, 0.1)
KL = Knob(5, 1e-6, 0.5)
STEPS = Knob(4, 2, 1e7, whole=True)
PASSES = Knob(3, 1, 100, whole=True)
CLIP = Knob(2.5, 1e-3, 0.8)
ENTROPY = Knob(10, 0.002, 1, floor=0.0)
CRITIC_WEIGHT = Knob(8, 0.005, 100)
LAMBDA = Knob(4, 0.0125, 1, floor=0.0, from_one=True)
GAMMA = Knob(5, 0.001, 0.9, from_one=True)

KNOBS = {
    "learning_rate": RATE,
    "max_kl": KL,
    "n_steps": STEPS,
    "num_steps": STEPS,
    "batch_steps": STEPS,
    "gae_lambda": LAMBDA,
    "n_epochs": PASSES,
    "update_epochs": PASSES,
    "clip_range": CLIP,
    "clip_coef": CLIP,
    "ent_coef": ENTROPY,
    "vf_coef": CRITIC_WEIGHT,
    "n_critic_updates": PASSES,
    "baseline_updates": Knob(4, 1, 2000, whole=True),
    "gamma": GAMMA,
}
"""By the setting's name in any library. TRPO's `target_kl` is one too, but not PPO's."""
