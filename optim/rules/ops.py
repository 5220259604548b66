"""What a rule's arithmetic is written in: symbolic values, their operators, and these functions.

Each function is one operation of torch's, so that the `aten` route makes few passes, and has a
fixed place for its fused multiply-add, so that a kernel rounds alike whatever the layout.
"""

from __future__ import annotations

import enum
import numbers
from dataclasses import dataclass
from typing import NoReturn, Union

__all__ = [
    "Value",
    "add",
    "addcdiv",
    "addcmul",
    "bias_correction",
    "div_add",
    "equal",
    "lerp",
    "maximum",
    "sign",
    "sqrt",
    "where",
]

Operand = Union["Value", float]


class Level(enum.IntEnum):
    """What a value varies with. An operation is at the highest level of its operands."""

    GROUP = 0  # In fp64, as torch computes such values in Python.
    TENSOR = 1
    ELEMENT = 2


@dataclass(frozen=True, eq=False)
class Value:
    """An operation on `args`, an "input" named `detail`, or the "constant" `detail`."""

    op: str
    args: tuple[Value, ...]
    level: Level
    is_bool: bool = False
    detail: str | float = ""

    def __add__(self, other: Operand) -> Value:
        return _apply("plus", self, other)

    def __radd__(self, other: Operand) -> Value:
        return _apply("plus", self, other)

    def __sub__(self, other: Operand) -> Value:
        return _apply("minus", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _apply("minus", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _apply("times", *sorted(map(_value, (self, other)), key=lambda x: -x.level))

    def __rmul__(self, other: Operand) -> Value:
        return self * other

    def __truediv__(self, other: Operand) -> Value:
        return _apply("over", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _apply("over", other, self)

    def __neg__(self) -> Value:
        return _apply("negative", self)

    def __abs__(self) -> Value:
        return _apply("abs", self)

    def __lt__(self, other: Operand) -> Value:
        return _apply("less", self, other, is_bool=True)

    def __gt__(self, other: Operand) -> Value:
        return _apply("less", other, self, is_bool=True)

    def __bool__(self) -> NoReturn:
        raise TypeError("a rule's values are not known when it is traced: choose with `ops.where`")


def add(x: Value, y: Value, alpha: Operand) -> Value:
    """`x + alpha * y` for a scalar `alpha`. If that is 0, it is `x` whatever `y` holds."""
    return _apply("add", *_tensors("add", x, y), _scalar("add", alpha))


def addcmul(x: Value, y: Value, z: Value, value: Operand) -> Value:
    """`x + value * y * z`, for a scalar `value`."""
    return _apply("addcmul", *_tensors("addcmul", x, y, z), _scalar("addcmul", value))


def addcdiv(x: Value, y: Value, z: Value, value: Operand) -> Value:
    """`x + value * y / z`, for a scalar `value`."""
    return _apply("addcdiv", *_tensors("addcdiv", x, y, z), _scalar("addcdiv", value))


def div_add(x: Value, divisor: Operand, addend: Operand) -> Value:
    """`x / divisor + addend`, for a scalar `divisor`."""
    return _apply("div_add", *_tensors("div_add", x), _scalar("div_add", divisor), addend)


def lerp(start: Value, end: Value, weight: Operand) -> Value:
    """`start + weight * (end - start)`, for a scalar `weight`."""
    return _apply("lerp", *_tensors("lerp", start, end), _scalar("lerp", weight))


def maximum(x: Value, y: Value) -> Value:
    """The larger of two tensors' elements, or NaN if either is."""
    return _apply("maximum", *_tensors("maximum", x, y))


def sign(x: Value) -> Value:
    """-1, 0 or 1 for each of a tensor's elements."""
    return _apply("sign", *_tensors("sign", x))


def sqrt(x: Value) -> Value:
    """The square root."""
    return _apply("sqrt", x)


def equal(x: Operand, y: Operand) -> Value:
    """`x == y`, as a condition."""
    return _apply("equal", x, y, is_bool=True)


def where(condition: Value, x: Operand, y: Operand) -> Value:
    """`x` where a flag or a comparison holds, and else `y`."""
    if not (isinstance(condition, Value) and condition.is_bool):
        raise TypeError("`where` needs a flag, or a comparison by <, > or `ops.equal`")
    chosen = _apply("where", x, y)
    return Value("where", (condition, *chosen.args), max(condition.level, chosen.level))


def bias_correction(beta: Value, step: Value) -> Value:
    """`1 - beta ** step`, for a `beta` that is made of hyperparameters and for `h.step`."""
    if _value(beta).level != Level.GROUP or _value(step).detail != "step":
        raise TypeError("`bias_correction` takes a hyperparameter and `h.step`")
    return _apply("bias_correction", beta, step)


def _apply(op: str, *operands: Operand, is_bool: bool = False) -> Value:
    args = tuple(map(_value, operands))
    if any(arg.is_bool for arg in args):
        raise TypeError("a flag or a comparison can only be the condition of `ops.where`")
    return Value(op, args, max(arg.level for arg in args), is_bool)


def _value(operand: Operand) -> Value:
    if isinstance(operand, Value):
        return operand
    if not isinstance(operand, numbers.Real):
        raise TypeError(f"a rule computes with its own values and numbers, got {operand!r}")
    return Value("constant", (), Level.GROUP, detail=float(operand))


def _tensors(op: str, *operands: Value) -> tuple[Value, ...]:
    if any(_value(operand).level != Level.ELEMENT for operand in operands):
        raise TypeError(f"`{op}` got a scalar where it takes a tensor")
    return operands


def _scalar(op: str, operand: Operand) -> Operand:
    if _value(operand).level == Level.ELEMENT:
        raise TypeError(f"`{op}` got a tensor where it takes a scalar")
    return operand
