"""torch's pointwise functions, as expressions of their operands.

Each is written so that differentiating it gives torch's gradient, at its kinks too, and never
multiplies zero by infinity in a branch that was not taken.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from truefold.kernelgen.emit.triton_writer import LIBDEVICE
from truefold.kernelgen.ir.expression import Node, apply, cast, const, is_inf, is_nan, where


@dataclass(frozen=True)
class Pointwise:
    """`build` takes the operator's arguments in order: numbers and tensors as nodes.

    Attributes:
        operands: Their type: the result's, the one that they promote to, or bool.
        jumps: A last bit of an operand can change the result by much.
        conditions: Arguments that are bool whatever the others are.
        settings: Arguments that `build` gets as they are.
        hasty: A quicker form, right to a few ulps of fp32, for 16-bit results.
    """

    build: Callable[..., Node]
    operands: Literal["result", "promoted", "bool"] = "result"
    jumps: bool = False
    conditions: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    hasty: Callable[..., Node] | None = None


def power(x: Node, exponent: float, general: Callable[[], Node]) -> Node:
    """`x ** exponent`, by multiplication where it can be."""
    if exponent == 0:
        return const(1, x.dtype)
    if float(exponent).is_integer() and 0 < exponent <= (3 if x.is_float else 64):
        return functools.reduce(operator.mul, [x] * int(exponent))
    if exponent in (0.5, -0.5):
        return apply("sqrt" if exponent > 0 else "rsqrt", x)
    return 1 / power(x, -exponent, general) if exponent in (-1, -2) else general()


def _call(op: str) -> Callable[..., Node]:
    return functools.partial(apply, op)


def _rounding(op: str) -> Pointwise:
    return Pointwise(lambda x: apply(op, x) if x.is_float else x, jumps=True)


def _sigmoid(x: Node, exp: str = "exp", divide: str = "div") -> Node:
    small = apply(exp, where(x >= 0, -x, x))
    return apply(divide, where(x >= 0, 1, small), small + 1)


def _hasty_sigmoid(x: Node) -> Node:
    return _sigmoid(x, "fast_exp", "fast_div")


def _gelu(x: Node, approximate: str, sigmoid: Callable[[Node], Node] = _sigmoid) -> Node:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        return x * sigmoid((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _clamp(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    if low is not None:
        x = where((x < low) | is_nan(low), low, x)
    return x if high is None else where((x > high) | is_nan(high), high, x)


def _hardtanh(x: Node, low: Node, high: Node) -> Node:
    return where(x <= low, low, where(x >= high, high, x))


def _softplus(x: Node, beta: Node, threshold: Node) -> Node:
    linear = x * beta > threshold
    return where(linear, x, apply("log1p", apply("exp", where(linear, 0, x * beta))) / beta)


def _elu(x: Node, alpha: Node, scale: Node, input_scale: Node) -> Node:
    return where(x > 0, x, apply("expm1", where(x > 0, 0, x) * input_scale) * alpha) * scale


def _fmod(a: Node, b: Node) -> Node:
    return apply("fmod" if a.is_float else "rest", a, b)


def _wraps(rest: Node, b: Node) -> Node:
    """Whether rounding the quotient toward zero and rounding it down differ."""
    return rest.ne(0) & apply("xor", rest < 0, b < 0)


def _remainder(a: Node, b: Node) -> Node:
    rest = _fmod(a, b)
    return where(_wraps(rest, b), rest + b, rest)


def _divide(a: Node, b: Node, rounding_mode: str | None = None, op: str = "div") -> Node:
    if rounding_mode is None:
        return apply(op, a, b)
    if rounding_mode == "trunc":
        return apply("trunc", a / b) if a.is_float else apply("quotient", a, b)
    rest = _fmod(a, b)
    below = cast(_wraps(rest, b), a.dtype)
    if not a.is_float:
        return apply("quotient", a, b) - below
    return apply("rint", where(b.eq(0), a / b, (a - rest) / b - below))


def _nan_to_num(x: Node, nan: Node | None, high: Node, low: Node) -> Node:
    finite = where(x.eq(torch.inf), high, where(x.eq(-torch.inf), low, x))
    return where(is_nan(x), 0 if nan is None else nan, finite)


def _lerp(a: Node, b: Node, weight: Node) -> Node:
    near = apply("abs", weight) < 0.5
    return where(near, a + weight * (b - a), b - (b - a) * (1 - weight))


def _logaddexp(a: Node, b: Node) -> Node:
    high, low = where(a >= b, a, b), where(a >= b, b, a)
    return where(is_inf(high) & a.eq(b), high, high + apply("log1p", apply("exp", low - high)))


def _same(x: Node, *_: Any) -> Node:
    return x


TABLE: dict[str, Pointwise] = {
    **{name: Pointwise(_call(name)) for name in LIBDEVICE - {"rint"}},
    **{name: _rounding(name) for name in ("ceil", "floor", "trunc")},
    **{
        name: Pointwise(_call(name), "promoted", jumps=True)
        for name in ("lt", "le", "gt", "ge", "eq", "ne")
    },
    **{f"logical_{op}": Pointwise(_call(op), "bool", True) for op in ("and", "or", "xor", "not")},
    **{
        name: Pointwise(_call(op))
        for op in ("and", "or", "xor")
        for name in (f"bitwise_{op}", f"__{op}__")
    },
    **{name: Pointwise(_call(name)) for name in ("abs", "maximum", "minimum", "mul", "sqrt")},
    "add": Pointwise(lambda a, b, alpha: a + b * alpha),
    "sub": Pointwise(lambda a, b, alpha: a - b * alpha),
    "rsub": Pointwise(lambda a, b, alpha: b - a * alpha),
    "addcmul": Pointwise(lambda x, a, b, value: x + value * a * b),
    "addcdiv": Pointwise(lambda x, a, b, value: x + value * (a / b)),
    "div": Pointwise(
        _divide, settings=("rounding_mode",), hasty=functools.partial(_divide, op="fast_div")
    ),
    "floor_divide": Pointwise(lambda a, b: _divide(a, b, "floor"), jumps=True),
    "remainder": Pointwise(_remainder, jumps=True),
    "fmod": Pointwise(_fmod, jumps=True),
    "round": _rounding("rint"),
    "neg": Pointwise(operator.neg),
    "bitwise_not": Pointwise(operator.invert),
    "square": Pointwise(lambda x: x * x),
    "reciprocal": Pointwise(lambda x: 1 / x),
    "sign": Pointwise(lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype), jumps=True),
    "exp": Pointwise(_call("exp"), hasty=_call("fast_exp")),
    "isnan": Pointwise(is_nan, "promoted"),
    "isinf": Pointwise(is_inf, "promoted", jumps=True),
    "nan_to_num": Pointwise(_nan_to_num, jumps=True),
    "where": Pointwise(where, conditions=("condition",)),
    "masked_fill": Pointwise(lambda x, mask, value: where(mask, value, x), conditions=("mask",)),
    "clamp": Pointwise(_clamp),
    "clamp_min": Pointwise(_clamp),
    "clamp_max": Pointwise(lambda x, high: _clamp(x, None, high)),
    "hardtanh": Pointwise(_hardtanh),
    "lerp": Pointwise(_lerp),
    "logaddexp": Pointwise(_logaddexp),
    "relu": Pointwise(lambda x: where(x <= 0, 0, x)),
    "leaky_relu": Pointwise(lambda x, slope: where(x > 0, x, x * slope)),
    "elu": Pointwise(_elu),
    "softplus": Pointwise(_softplus),
    "sigmoid": Pointwise(_sigmoid, hasty=_hasty_sigmoid),
    "silu": Pointwise(lambda x: x * _sigmoid(x), hasty=lambda x: x * _hasty_sigmoid(x)),
    "gelu": Pointwise(
        _gelu, settings=("approximate",), hasty=functools.partial(_gelu, sigmoid=_hasty_sigmoid)
    ),
    "clone": Pointwise(_same, settings=("memory_format",)),
}
