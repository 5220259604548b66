"""The longer formulas of the table of operations, in simpler operations."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import torch

from truefold.kernelgen.ir.expression import (
    Node,
    apply,
    bitcast,
    cast,
    const,
    convert,
    is_inf,
    is_nan,
    where,
)
from truefold.kernelgen.ir.opcodes import Op

# The exponents, beside whole numbers of an integer, for which torch needs no `pow`.
PLAIN_EXPONENTS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3)

_GELU_CUBIC = 0.044715
_GELU_SCALE = 2 * math.sqrt(2 / math.pi)

# Minimax fits, lowest power first.
# log2 of the normal distribution's mass above x >= 0. The mass is right to 1e-8. The polynomial
# falls all the way to -inf, so x needs no clamp.
_LOG2_NORMAL_TAIL = (
    *(-1.0, -1.1511052, -0.4592082, -0.05249618, 0.007063422),
    *(-0.00013693771, -0.00018617968, 3.937757e-05, -2.8349025e-06),
)
# (tanh(x) - x) / x**3 in powers of x**2, up to `_TANH_NEAR_ZERO`. tanh is right to 4e-8 of itself.
_TANH_SERIES = (-0.33332947, 0.13320725, -0.052671757, 0.016437467)
_TANH_NEAR_ZERO = 0.55


def sign(x: Node) -> Node:
    return cast(x > 0, x.dtype) - cast(x < 0, x.dtype)


def power(x: Node, exponent: float) -> Node:
    """`x ** exponent`, by multiplication where it can be."""
    if exponent == 0:
        return const(1, x.dtype)
    if x.is_float and exponent not in PLAIN_EXPONENTS:
        return apply(Op.POW, x, exponent)
    if exponent in (0.5, -0.5):
        return apply(Op.SQRT if exponent > 0 else Op.RSQRT, x)
    whole: Node = functools.reduce(operator.mul, [x] * int(abs(exponent)))
    return whole if exponent > 0 else 1 / whole


def narrow_fma(a: Node, b: Node, c: Node, dtype: torch.dtype) -> Node:
    return convert(convert(a, dtype) * convert(b, dtype) + convert(c, dtype), dtype)


def remainder(a: Node, b: Node) -> Node:
    rest = apply(Op.FMOD, a, b)
    return where(_rounds_up(rest, b), rest + b, rest)


def trunc_div(a: Node, b: Node, dtype: torch.dtype) -> Node:
    """torch rounds the quotient to `dtype` first: in bf16, 2 / 0.2 is 10, and not 9.99."""
    return apply(Op.TRUNC, convert(a / b, dtype)) if a.is_float else apply(Op.QUOTIENT, a, b)


def floor_div(a: Node, b: Node, dtype: torch.dtype) -> Node:
    """Python's floor division, as on CUDA: the floor is rounded to `dtype` before it is mended."""
    rest = apply(Op.FMOD, a, b)
    excess = cast(_rounds_up(rest, b), a.dtype)
    if not a.is_float:
        return apply(Op.QUOTIENT, a, b) - excess
    nearly = (a - rest) / b - excess
    below = convert(apply(Op.FLOOR, nearly), dtype)
    whole = where(nearly - below > 0.5, below + 1, below)
    # A zero takes the sign of the true quotient.
    return where(b.eq(0), a / b, where(nearly.eq(0), apply(Op.TRUNC, a / b), whole))


def _rounds_up(rest: Node, b: Node) -> Node:
    """Whether rounding the quotient toward zero and rounding it down differ."""
    return rest.ne(0) & apply(Op.XOR, rest < 0, b < 0)


def lerp(a: Node, b: Node, weight: Node) -> Node:
    near = apply(Op.ABS, weight) < 0.5
    return where(near, a + weight * (b - a), b - (b - a) * (1 - weight))


def clamp_min(x: Node, low: Node) -> Node:
    return where((x < low) | is_nan(low), low, x)


def clamp_max(x: Node, high: Node) -> Node:
    return where((x > high) | is_nan(high), high, x)


def clamp(x: Node, low: Node, high: Node) -> Node:
    return clamp_max(clamp_min(x, low), high)


def nan_to_num(x: Node, nan: Node, high: Node, low: Node) -> Node:
    finite = where(x.eq(torch.inf), high, where(x.eq(-torch.inf), low, x))
    return where(is_nan(x), nan, finite)


def logaddexp(a: Node, b: Node) -> Node:
    high, low = where(a >= b, a, b), where(a >= b, b, a)
    return where(is_inf(high) & a.eq(b), high, high + apply(Op.LOG1P, apply(Op.EXP, low - high)))


def xlogy(a: Node, b: Node) -> Node:
    return where(a.eq(0) & ~is_nan(b), 0, a * apply(Op.LOG, b))


def entr(x: Node) -> Node:
    return where(x < 0, -torch.inf, where(x.eq(0), 0, -x * apply(Op.LOG, x)))


def elu(x: Node, alpha: Node, scale: Node, input_scale: Node) -> Node:
    return where(x > 0, x * scale, apply(Op.EXPM1, x * input_scale) * (alpha * scale))


def hard_ramp(x: Node) -> Node:
    """`x + 3`, kept between 0 and 6."""
    return clamp(x + 3, const(0, x.dtype), const(6, x.dtype))


def softplus(x: Node, beta: Node, threshold: Node) -> Node:
    return where(x * beta > threshold, x, apply(Op.LOG1P, apply(Op.EXP, x * beta)) / beta)


def exp_by_exp2(x: Node) -> Node:
    """A constant factor of `x` joins that of the change of base, where that rounds no more."""
    scale = math.log2(math.e)
    if x.op is Op.MUL and x.args[1].op is Op.CONST and x.args[1].value in (-1, -0.5, 2):
        x, scale = x.args[0], scale * x.args[1].value
    return apply(Op.FLUSHED_EXP2, x * scale)


def sigmoid(x: Node) -> Node:
    return 1 / (apply(Op.EXP, -x) + 1)


def fast_sigmoid(x: Node) -> Node:
    # By quarters, so that a subnormal result is not flushed.
    return apply(Op.FLUSHED_RECIPROCAL, apply(Op.FLUSHED_EXP, -x) * 0.25 + 0.25) * 0.25


def branchless_tanh(x: Node) -> Node:
    """For fp32. libdevice's branches for each element, and a warp then takes both sides."""
    size, square = apply(Op.ABS, x), x * x
    near = size + size * (square * _polynomial(square, _TANH_SERIES))
    far = 1 - apply(Op.FLUSHED_RECIPROCAL, apply(Op.FLUSHED_EXP, size * 2) + 1) * 2
    return _with_sign_of(x, where(size < _TANH_NEAR_ZERO, near, far))


def log_sigmoid(x: Node) -> Node:
    return where(x < 0, x, 0) - apply(Op.LOG1P, apply(Op.EXP, -apply(Op.ABS, x)))


def normal_cdf(x: Node) -> Node:
    return (apply(Op.ERF, x * math.sqrt(0.5)) + 1) * 0.5


def fast_normal_cdf(x: Node) -> Node:
    """For fp32. Like `normal_cdf`, it is right to an ulp of 1, and is 0 below about -5.5."""
    tail = apply(Op.FLUSHED_EXP2, _polynomial(apply(Op.ABS, x), _LOG2_NORMAL_TAIL))
    return _with_sign_of(x, 0.5 - tail) + 0.5


def normal_density(x: Node, fast: bool) -> Node:
    return apply(Op.FLUSHED_EXP if fast else Op.EXP, x * x * -0.5) * (1 / math.sqrt(2 * math.pi))


def gelu_logit(x: Node) -> Node:
    """The tanh approximation's (1 + tanh(u)) / 2 is the sigmoid of this, which is 2u."""
    return x * (x * x * (_GELU_CUBIC * _GELU_SCALE) + _GELU_SCALE)


def gelu_tanh_slope(x: Node, gate: Node) -> Node:
    return gate + x * gate * (1 - gate) * ((x * x * (3 * _GELU_CUBIC) + 1) * _GELU_SCALE)


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = x * total + coefficient
    return total


def _with_sign_of(x: Node, size: Node) -> Node:
    """In one instruction, for fp32 and a `size` that is not negative."""
    sign_bit = bitcast(x, torch.int32) & torch.iinfo(torch.int32).min
    return bitcast(bitcast(size, torch.int32) | sign_bit, torch.float32)
