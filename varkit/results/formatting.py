"""Estimates as text."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from varkit.stats.estimate import Estimate

IN_REACH = 100
"""The most times its budget that anyone would give a measurement."""


def number(x: float) -> str:
    """Three significant digits; whole numbers from 100 up to 100 million.

    >>> [number(x) for x in (0.012345, 12.0, 1234.5, 1234567.0, 2.5e9, float("inf"))]
    ['0.0123', '12', '1,234', '1,230,000', '2.5e+09', 'inf']
    """
    if 100 <= abs(x) < 1e8:
        return f"{x if abs(x) < 1e4 else float(f'{x:.3g}'):,.0f}"
    return f"{x + 0.0:.3g}"


def percent(x: float) -> str:
    """Enough digits to tell a fraction from 100%.

    >>> [percent(x) for x in (0.5, 0.99962, -12.3)]
    ['50%', '99.962%', '-1,230%']
    """
    if 0.99 < x < 0.999995:
        return f"{100 * x:.{int(np.ceil(-np.log10(1 - x))) - 1}f}%"
    return f"{number(100 * x)}%" if np.isfinite(x) else number(x)


def show(stats: Estimate | ArrayLike, as_percent: bool = False, may_be_zero: bool = False) -> str:
    """One estimate, or one cell of a result's variable, with its 95% limits.

    With `may_be_zero`, as for a return, 0 is nothing special.

    >>> show(Estimate(2.0, 0.5, 1.0, 3.0)), show(Estimate(-0.1, 0.5, -1.0, 0.9))
    ('2 [1, 3]', 'unresolved [-1, 0.9]')
    """
    x, text = Estimate.of(stats), percent if as_percent else number
    if np.isnan(x.value):
        return "-"
    value, low, high = (text(float(part)) for part in (x.value, x.low, x.high))
    is_open = x.low == -np.inf and x.high == np.inf
    if not x.has_limits or (is_open and may_be_zero):
        return f"{value} (no interval)"
    if is_open:
        return "unresolved"
    if x.unresolved and not may_be_zero:
        return f"unresolved [{low}, {high}]"
    return value if x.low == x.high else f"{value} [{low}, {high}]"


def show_ratio(stats: Estimate | ArrayLike) -> str:
    """A ratio or a slope. It is judged against 1, so it has a value wherever it has limits.

    >>> show_ratio(Estimate(-0.2, 0.1, -0.5, 0.03)), show_ratio(Estimate(2.0, 9.0, -np.inf, np.inf))
    ('-0.2 [-0.5, 0.03]', 'unresolved')
    """
    return show(stats, may_be_zero=bool(np.isfinite(Estimate.of(stats).half_width)))


def show_mse(mse: Estimate | ArrayLike, variance: Estimate | ArrayLike) -> str:
    """A negative estimate of the squared bias counts as 0, so that no MSE is shown below its variance.

    >>> show_mse(Estimate(2.0, 7.0, 2.0, 63.0), Estimate(7.0, 1.0, 5.6, 10.0))
    '7 [5.6, 63]'
    """
    x, floor = Estimate.of(mse), Estimate.of(variance)
    return show(Estimate.of(np.maximum(np.asarray(x), np.asarray(floor))) if x.value < floor.value else x)


def to_resolve(stats: Estimate | ArrayLike, spent: float, unit: str = "steps") -> str:
    """The budget that would resolve an estimate four times in five, were the truth as large as it.

    >>> to_resolve(Estimate(1.0, 1.0, -1.0, 3.0), 1e6), to_resolve(Estimate(0.1, 1.0, -1.9, 2.1), 1e6)
    ('about 8,000,000 steps would resolve it', 'no budget in reach would resolve it')
    """
    x = Estimate.of(stats)
    if x.resolved:
        return ""
    if not np.isfinite(x.half_width):
        return "the sample cannot say what would resolve it"
    size = max(float(x.value), 0) if x.never_negative else abs(float(x.value))
    needed = 2 * float(x.value - x.low if x.value > 0 else x.high - x.value) ** 2
    if needed > IN_REACH * size**2:
        return "no budget in reach would resolve it"
    return f"about {float(f'{spent * needed / size**2:.2g}'):,.0f} {unit} would resolve it"


def bound(stats: Estimate | ArrayLike, as_percent: bool = False) -> str:
    """What an interval that holds zero still shows.

    >>> bound(Estimate(0.1, 1.0, -1.9, 2.1)), bound(Estimate(0.001, 0.002, 0, 0.004, True), as_percent=True)
    ('between -1.9 and 2.1', 'under 0.4%')
    """
    x, text = Estimate.of(stats), percent if as_percent else number
    if not np.isfinite(x.high) or (x.never_negative and x.high <= 0):
        return "not bounded"
    return (
        f"under {text(float(x.high))}"
        if x.never_negative
        else f"between {text(float(x.low))} and {text(float(x.high))}"
    )


def bias_in_words(share: Estimate | ArrayLike, by_construction: str = "") -> str:
    """`share` is the squared bias over the mean squared error. `by_construction` is a row's change_bias.

    >>> bias_in_words(Estimate(0.001, 0.002, 0, 0.004))
    'the bias is under 0.4% of the error'
    """
    x = Estimate.of(share).as_never_negative()
    if by_construction:
        return (
            "unbiased by construction"
            if by_construction == "unbiased"
            else "the standard's bias by construction"
        )
    if x.positive and np.isfinite(x.high):
        return f"the bias is {show(x, as_percent=True)} of the error"
    if 0 < x.high < 1:
        return f"the bias is {bound(x, as_percent=True)} of the error"
    return "no bias was found" if x.high == 0 else "the bias is not bounded"


def listed(words: Sequence[str]) -> str:
    """
    >>> listed(["a"]), listed(["a", "b", "c"])
    ('a', 'a, b and c')
    """
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def counted(count: int, noun: str) -> str:
    """
    >>> counted(1, "call"), counted(2000, "call")
    ('1 call', '2,000 calls')
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    """
    >>> duration(42), duration(600), duration(36000)
    ('42 s', '10 min', '10.0 h')
    """
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
