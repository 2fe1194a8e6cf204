"""Adam and RMSprop as torch defines them. They step in place, on one vector or on a stack (forks, n)."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

Moments = dict[str, np.ndarray]
""""step" (..., 1) counts the steps; "first" and "second" (..., n), float32, are running means."""

FLUSH_EVERY, FLUSH_BELOW = 64, 1e-30


class Optimizer(Protocol):
    def start(self, size: int) -> Moments:
        """The state before any step."""

    def step(
        self, parameters: np.ndarray, gradient: np.ndarray, moments: Moments, rate: np.ndarray | float
    ) -> None:
        """Descend. `gradient` is used up, and `rate` is a number or (forks, 1)."""


def _count(moments: Moments) -> np.ndarray:
    """The moments of a dead unit decay into subnormal numbers, which are many times slower to multiply."""
    moments["step"] += 1
    if (due := moments["step"] % FLUSH_EVERY == 0).any():
        for name in moments.keys() - {"step"}:
            moments[name][due & (np.abs(moments[name]) < FLUSH_BELOW)] = 0
    return moments["step"]


@dataclass(frozen=True)
class Adam:
    eps: float = 1e-5
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    decoupled: bool = False
    """Whether the decay shrinks the parameters directly, as in AdamW."""

    def start(self, size: int) -> Moments:
        return {
            "step": np.zeros(1),
            "first": np.zeros(size, np.float32),
            "second": np.zeros(size, np.float32),
        }

    def step(
        self, parameters: np.ndarray, gradient: np.ndarray, moments: Moments, rate: np.ndarray | float
    ) -> None:
        (beta1, beta2), step = self.betas, _count(moments)
        first, second = moments["first"], moments["second"]
        if self.decoupled:
            parameters *= np.float32(1 - rate * self.weight_decay)
        elif self.weight_decay:
            gradient += self.weight_decay * parameters
        gradient *= 1 - beta1
        first *= beta1
        first += gradient
        gradient *= gradient
        gradient *= (1 - beta2) / (1 - beta1) ** 2
        second *= beta2
        second += gradient
        root = np.sqrt(1 - beta2**step)
        change = np.sqrt(second, out=gradient)
        change += np.float32(self.eps * root)
        np.divide(first, change, out=change)
        change *= np.float32(rate * root / (1 - beta1**step))
        parameters -= change


@dataclass(frozen=True)
class RMSprop:
    eps: float = 1e-5
    alpha: float = 0.99
    weight_decay: float = 0.0
    like_tensorflow: bool = False
    """As SB3's RMSpropTFLike: the mean square starts at 1, and eps goes under the root."""

    def start(self, size: int) -> Moments:
        return {"step": np.zeros(1), "second": np.full(size, self.like_tensorflow, np.float32)}

    def step(
        self, parameters: np.ndarray, gradient: np.ndarray, moments: Moments, rate: np.ndarray | float
    ) -> None:
        _count(moments)
        if self.weight_decay:
            gradient += self.weight_decay * parameters
        second, scratch = moments["second"], np.square(gradient)
        scratch *= 1 - self.alpha
        second *= self.alpha
        second += scratch
        if self.like_tensorflow:
            np.sqrt(np.add(second, self.eps, out=scratch), out=scratch)
        else:
            np.add(np.sqrt(second, out=scratch), self.eps, out=scratch)
        gradient /= scratch
        gradient *= np.float32(rate)
        parameters -= gradient
