"""The functions that let one formula run on arrays over all slots, or on the floats of one slot."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np


class Arithmetic(NamedTuple):
    cos: Callable[[Any], Any]
    sin: Callable[[Any], Any]
    power: Callable[[Any, float], Any]
    """The C library's, as for a NumPy scalar. Its squares are not always those of `x * x`."""
    clip: Callable[[Any, float, float], Any]
    where: Callable[[Any, Any, Any], Any]
    some: Callable[[Any], Any]


ARRAYS = Arithmetic(
    np.cos,
    np.sin,
    np.float_power,
    lambda x, low, high: np.minimum(np.maximum(x, low), high),
    np.where,
    np.count_nonzero,
)
FLOATS = Arithmetic(
    math.cos,
    math.sin,
    math.pow,
    lambda x, low, high: low if x < low else high if x > high else x,
    lambda condition, one, other: one if condition else other,
    bool,
)


@cache
def rounds_alike() -> bool:
    """Whether the two agree to the last bit here. A build of NumPy may bring a sine of its own."""
    points = np.linspace(-7, 7, 4000)
    arrays = np.column_stack((ARRAYS.cos(points), ARRAYS.sin(points), ARRAYS.power(points, 2.0)))
    return arrays.tolist() == [[FLOATS.cos(x), FLOATS.sin(x), FLOATS.power(x, 2.0)] for x in points.tolist()]
