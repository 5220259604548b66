"""Interval arithmetic: the range of each operation, from the ranges of its operands.

An interval is `(low, high)`, ends included. An integer's ends are ints or infinities. A float
may be NaN only when its interval is `EVERYTHING`. A range says nothing about the inputs at which
its operation raises.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from truefold.symshape.errors import MAX_BITS, LimitError
from truefold.symshape.operations import OPERATIONS, natural_power

Interval = tuple[Any, Any]

INF = math.inf
EVERYTHING: Interval = (-INF, INF)

_HUGE = 1 << MAX_BITS
_MINUS_HUGE = -_HUGE


def plus(a: Any, b: Any) -> Any:
    """The sum of two low ends or two high ends. A long int plus `inf` would overflow."""
    return a if type(a) is float else b if type(b) is float else a + b


def times(a: Any, b: Any) -> Any:
    """The product of two ends, where zero wins over infinity."""
    if type(a) is int and type(b) is int:
        return a * b
    if not a or not b:
        return 0
    return INF if (a > 0) == (b > 0) else -INF


def floor_over(a: Any, b: Any) -> Any:
    """The limit of `a // b`, for a positive `b`."""
    if type(a) is float:
        return a
    return a // b if type(b) is int else -(a < 0)


def add(a: Interval, b: Interval) -> Interval:
    return plus(a[0], b[0]), plus(a[1], b[1])


def negate(a: Interval) -> Interval:
    return -a[1], -a[0]


def mul(a: Interval, b: Interval) -> Interval:
    if a[0] >= 0 and b[0] >= 0:
        return times(a[0], b[0]), times(a[1], b[1])
    corners = [times(x, y) for x in a for y in b]
    return min(corners), max(corners)


def square(a: Interval) -> Interval:
    low, high = mul(a, a)
    return max(low, 0), high


def unscale(a: Interval, scale: int, offset: int) -> Interval:
    """The integers `x` for which `scale * x + offset` lies in `a`."""
    low, high = plus(a[0], -offset), plus(a[1], -offset)
    if scale < 0:
        low, high, scale = -high, -low, -scale
    return -floor_over(-low, scale), floor_over(high, scale)


def intersect(a: Interval, b: Interval) -> Interval:
    """What lies in both. Only facts that contradict each other leave nothing; then, `a`."""
    low = a[0] if a[0] > b[0] else b[0]
    high = a[1] if a[1] < b[1] else b[1]
    return (low, high) if low <= high else a


def shorten(a: Interval) -> Interval:
    """Widens ends that are past the limit on an integer's length."""
    low, high = a
    if low >= _HUGE or (low <= _MINUS_HUGE and type(low) is int):
        low = _HUGE - 1 if low > 0 else -INF
    if high <= _MINUS_HUGE or (high >= _HUGE and type(high) is int):
        high = 1 - _HUGE if high < 0 else INF
    return low, high


def floordiv(a: Interval, b: Interval) -> Interval:
    if a[0] >= 0 and b[0] > 0:
        return floor_over(a[0], b[1]), floor_over(a[1], b[0])
    ends = []
    for top, (least, most) in ((a, b), (negate(a), negate(b))):
        if most > 0:
            ends += [floor_over(x, y) for x in top for y in (max(least, 1), most)]
    return (min(ends), max(ends)) if ends else EVERYTHING


def mod(a: Interval, b: Interval) -> Interval:
    low = plus(b[0], 1) if b[0] < 0 else 0
    high = plus(b[1], -1) if b[1] > 0 else 0
    if a[0] >= 0:
        high = min(high, a[1])
    if a[1] <= 0:
        low = max(low, a[0])
    return low, high


def power(base: Interval, exponent: Interval) -> Interval:
    if base[0] < 0:
        return EVERYTHING
    low = _power_or(base[0], max(exponent[0], 0), 1) if base[0] else 0
    return low, _power_or(max(base[1], 1), max(exponent[1], 0), INF)


def _power_or(base: Any, exponent: Any, otherwise: float) -> Any:
    if type(base) is float or type(exponent) is float:
        return otherwise
    try:
        return natural_power(base, exponent)
    except LimitError:
        return otherwise


def minimum(*operands: Interval) -> Interval:
    lows, highs = zip(*operands, strict=True)
    return min(lows), min(highs)


def maximum(*operands: Interval) -> Interval:
    lows, highs = zip(*operands, strict=True)
    return max(lows), max(highs)


def bit_and(a: Interval, b: Interval) -> Interval:
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, min(highs)) if highs else EVERYTHING


def bit_or(a: Interval, b: Interval) -> Interval:
    """Holds for exclusive or too."""
    return (0, plus(a[1], b[1])) if a[0] >= 0 and b[0] >= 0 else EVERYTHING


INTEGER_RULES: dict[str, Callable[..., Interval]] = {
    "group": lambda a: a,
    "floordiv": floordiv,
    "mod": mod,
    "pow": power,
    "min": minimum,
    "max": maximum,
    "bitand": bit_and,
    "bitor": bit_or,
    "bitxor": bit_or,
}

# Rounding never reverses an order, so on floats too these take their extremes at the corners.
_MONOTONE = {"add", "sub", "mul", "truediv", "neg", "sqrt", "float", "min", "max"}
_ROUNDINGS = {"int", "floor", "ceil", "round"}


def inexact(op: str, operands: Sequence[Interval]) -> Interval:
    """The range of an operation that takes or gives a float."""
    if EVERYTHING in operands:
        return EVERYTHING
    function = OPERATIONS[op].function
    first, last = operands[0], operands[-1]
    if op in _ROUNDINGS:
        low, high = first
        return (
            function(low) if math.isfinite(low) else -INF,
            function(high) if math.isfinite(high) else INF,
        )
    if op == "abs":
        return float(max(first[0], -first[1], 0)), max(-first[0], first[1])
    if op not in _MONOTONE or (op == "truediv" and last[0] <= 0 <= last[1]):
        return EVERYTHING
    try:
        if len(operands) == 1:
            corners = [function(x) for x in first]
        else:
            corners = [function(x, y) for x in first for y in last]
    except (OverflowError, ValueError):
        return EVERYTHING
    return EVERYTHING if any(map(math.isnan, corners)) else (min(corners), max(corners))
