"""The table of operations: each one's Triton form, torch form, derivative and rule for types.

Nothing else knows what an operation means. The writer of Triton, the evaluator, autodiff and
the ATen front end each read their column, and the tests hold the columns to each other.
In a derivative, `g` is the result's gradient and `y` the result.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from truefold.compat.torch_internals.tracing import CLAMP_SHARES_TIES
from truefold.kernelgen.errors import NoGradient
from truefold.kernelgen.ir import expansions as ex
from truefold.kernelgen.ir.expression import (
    Node,
    apply,
    cast,
    const,
    is_finite,
    is_inf,
    is_nan,
    where,
)
from truefold.kernelgen.ir.op_info import APPROXIMATE, Derivative, Either, Form, OpInfo, Typing
from truefold.kernelgen.ir.opcodes import Op

_Test = Callable[[Node, Node], Node]

FLOAT = Typing("floats")
ARITHMETIC = Typing("any")
CHOICE = Typing("any", scalars="converted")
STEP = Typing("any", scalars="converted", discontinuous=True)
ROUNDED_DIVISION = Typing("any", discontinuous=True)
COMPARISON = Typing("any", "promoted", "converted", discontinuous=True)
LOGICAL = Typing("any", "bool", discontinuous=True)
BITWISE = Typing("integers")

_exp, _log, _rsqrt = (functools.partial(apply, op) for op in (Op.EXP, Op.LOG, Op.RSQRT))
_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)
# One instruction, where a conversion and back takes two, the first on the slow unit.
_NARROW_TO_BF16 = (
    'tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,r", [{0}], '
    "tl.float32, True, 1)"
)
# For sm_90, ptxas 12.8 compiles max(-a, -b, -c) of int32 as max(-a, b, -c). LLVM would make a
# negation of any other spelling.
_NEGATE = (
    'tl.inline_asm_elementwise("add.s32 $0, $1, -1; not.b32 $0, $0;", "=r,r", [{0}], '
    "tl.int32, True, 1)"
)
_NARROW = "{0}.to({detail}).to({type})"


def no_gradient(g: Node, y: Node, *operands: Any) -> list[None]:
    """The derivative of what autograd does not follow."""
    return [None] * len(y.args)


def left_to_torch(g: Node, y: Node, *operands: Any) -> list[None]:
    """The derivative of what only torch's autograd can follow, or refuse."""
    raise NoGradient


def _flat(g: Node, y: Node, *operands: Any) -> list[Node]:
    return [const(0, g.dtype)] * len(y.args)


def _same(x: Any) -> Any:
    return x


def _overwritten(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    result = old.clone()
    result.detach().copy_(new.detach())
    return result


def _like(y: Node, op: Op, *operands: Node) -> Node:
    """`op`, approximated if `y` is."""
    return apply(op, *operands, detail=y.detail)


def _density(y: Node, x: Node) -> Node:
    """The normal distribution's at `x`, approximated if `y` is."""
    return ex.normal_density(x, fast=y.detail is APPROXIMATE)


def _like_torch(name: str, triton: Form, derivative: Derivative, typing: Typing) -> OpInfo:
    """An operation that has this name in torch and in ATen."""
    return OpInfo(triton, getattr(torch, name), derivative, typing, aten=(name,))


def _libdevice(name: str, gradient: Callable[[Node, Node, Node], Node]) -> OpInfo:
    """A function of one float that has this name in libdevice too."""
    return _like_torch(name, f"libdevice.{name}({{0}})", lambda *a: (gradient(*a),), FLOAT)


def _in_ptx(form: Form, otherwise: Form) -> Form:
    """`form` for fp32, on a Triton that takes inline assembly."""
    return Either("fp32", Either("tl_inline_asm", form, otherwise), otherwise)


def _flushed(instruction: str, otherwise: Form) -> Form:
    """One instruction of the special function unit, which takes subnormal numbers for zero."""
    asm = f'"{instruction}.approx.ftz.f32 $0, $1;", "=f,f", [{{0}}], tl.float32, True, 1'
    return _in_ptx(f"tl.inline_asm_elementwise({asm})", otherwise)


def _packed_fma() -> Form:
    operands = "[{0}.to({detail}), {1}.to({detail}), {2}.to({detail})], {detail}"
    bf16, fp16 = (
        f'tl.inline_asm_elementwise("fma.rn.{kind}x2 $0, $1, $2, $3;", "=r,r,r,r", {operands}, '
        "True, 2).to({type})"
        for kind in ("bf16", "f16")
    )
    return _in_ptx(Either("bf16", bf16, fp16), ex.narrow_fma)


def _packed_fma_in_torch(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    exact = a.to(dtype).double() * b.to(dtype).double() + c.to(dtype).double()
    return exact.to(dtype).to(a.dtype)


def _to_whole(name: str, function: str) -> OpInfo:
    return _like_torch(name, Either("float", f"libdevice.{function}({{0}})", _same), _flat, STEP)


def _comparison(name: str, symbol: str) -> OpInfo:
    return _like_torch(name, f"{{0}} {symbol} {{1}}", no_gradient, COMPARISON)


def _bitwise(name: str, symbol: str) -> OpInfo:
    function, aten = getattr(torch, f"bitwise_{name}"), (f"bitwise_{name}", f"__{name}__")
    return OpInfo(f"{{0}} {symbol} {{1}}", function, no_gradient, BITWISE, aten)


def _logical(op: Op) -> OpInfo:
    name = f"logical_{op.name.lower()}"
    return _like_torch(name, functools.partial(apply, op), no_gradient, LOGICAL)


def _to_the_winner(beats: _Test, g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    share = where(a.eq(b), g * 0.5, g)
    return [where(beats(b, a), 0, share), where(beats(a, b), 0, share)]


def _extremum(name: str, beats: _Test) -> OpInfo:
    """`maximum` or `minimum`, which keep a NaN, and halve the gradient of a tie."""
    of_floats = Either(
        "tl_propagate_nan",
        f"tl.{name}({{0}}, {{1}}, propagate_nan=tl.PropagateNan.ALL)",
        lambda a, b: where(beats(a, b) | is_nan(a), a, b),
    )
    form = Either("float", of_floats, f"tl.{name}({{0}}, {{1}})")
    return _like_torch(name, form, functools.partial(_to_the_winner, beats), CHOICE)


def _clamping(
    form: Callable[..., Node], function: Callable[..., Any], arity: int, derivative: Derivative
) -> OpInfo:
    return OpInfo(lambda *a: form(*a[:arity]), lambda *a: function(*a[:arity]), derivative, CHOICE)


def _one_sided(
    form: Callable[..., Node], function: Callable[..., Any], beats: _Test, holds: _Test
) -> OpInfo:
    def derivative(g: Node, y: Node, x: Node, bound: Node, numbers: bool = False) -> list[Node]:
        if CLAMP_SHARES_TIES and not numbers:
            return _to_the_winner(beats, g, y, x, bound)
        passes = beats(x, bound) if CLAMP_SHARES_TIES else holds(x, bound)
        return [where(passes, g, 0), where(beats(bound, x), g, 0)]

    return _clamping(form, function, 2, derivative)


def _clamp_derivative(
    g: Node, y: Node, x: Node, low: Node, high: Node, numbers: bool = False
) -> list[Node]:
    if CLAMP_SHARES_TIES and not numbers:
        share = where((x.eq(low) | x.eq(high)) & (low < high), g * 0.5, g)
        below, above = (x < low) & (low <= high), ((x > high) & (low <= high)) | (high < low)
        return [
            where((x < low) | (x > high), 0, share),
            where(below | (x.eq(low) & (low < high)), share, 0),
            where(above | (x.eq(high) & (low < high)), share, 0),
        ]
    inside = (x > low) & (x < high) if CLAMP_SHARES_TIES else (x >= low) & (x <= high)
    below, above = (x < low) & (low < high), (x > high) | (high < low)
    return [where(inside, g, 0), where(below, g, 0), where(above, g, 0)]


def _power_derivative(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    by_base = where(b.eq(0), 0, g * (b * apply(Op.POW, a, b - 1)))
    return [by_base, g * where(a.eq(0) & (b >= 0), 0, y * _log(a))]


def _atan2_derivative(g: Node, y: Node, a: Node, b: Node) -> list[Node]:
    scale = where((a * a + b * b).eq(0), 0, 1 / (a * a + b * b))
    return [g * b * scale, -g * a * scale]


def _trunc_div_in_torch(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.div(a.to(dtype), b.to(dtype), rounding_mode="trunc").to(a.dtype)


def _floor_div_in_torch(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.div(a, b, rounding_mode="floor").to(dtype).to(a.dtype)


TABLE: dict[Op, OpInfo] = {
    # Types, and what autograd sees. The detail of the first three is a type.
    Op.CAST: OpInfo(
        "{0}.to({type})", torch.Tensor.to, lambda g, y, x, _: [cast(g, x.dtype)], ARITHMETIC
    ),
    Op.BITCAST: OpInfo("{0}.to({type}, bitcast=True)", torch.Tensor.view, no_gradient, STEP),
    Op.NARROW: OpInfo(
        Either("bf16", Either("tl_inline_asm", _NARROW_TO_BF16, _NARROW), _NARROW),
        lambda x, dtype: x.to(dtype).to(x.dtype),
        lambda g, y, x, _: [g],
        ARITHMETIC,
    ),
    Op.DETACH: OpInfo(_same, torch.detach, no_gradient, CHOICE),
    Op.OPAQUE: OpInfo(_same, _same, left_to_torch, CHOICE),
    # A write under no_grad. The value is the new one, and the gradient goes to the old.
    Op.OVERWRITE: OpInfo(lambda old, new: new, _overwritten, lambda g, *_: [g, None], CHOICE),
    # Arithmetic.
    Op.ADD: OpInfo("{0} + {1}", torch.add, lambda g, y, a, b: [g, g], ARITHMETIC),
    Op.SUB: OpInfo("{0} - {1}", torch.sub, lambda g, y, a, b: [g, -g], ARITHMETIC),
    Op.MUL: _like_torch("mul", "{0} * {1}", lambda g, y, a, b: [g * b, g * a], ARITHMETIC),
    # A product that the compiler may not contract with an addition.
    Op.ROUNDED_MUL: OpInfo(
        "libdevice.mul_rn({0}, {1})", torch.mul, lambda g, y, a, b: [g * b, g * a], FLOAT
    ),
    # `a * b + c` with one rounding, so the product does not overflow.
    Op.FMA: OpInfo(
        Either("float", "libdevice.fma_rn({0}, {1}, {2})", lambda a, b, c: a * b + c),
        lambda a, b, c: torch.addcmul(c, a, b),
        lambda g, y, a, b, c: [g * b, g * a, g],
        ARITHMETIC,
    ),
    # `a * b + c` in the 16-bit type that is its detail, for two elements in one instruction.
    Op.PACKED_FMA: OpInfo(_packed_fma(), _packed_fma_in_torch, left_to_torch, FLOAT),
    Op.NEG: _like_torch(
        "neg",
        Either("int32", Either("tl_inline_asm", _NEGATE, operator.neg), operator.neg),
        lambda g, y, x: [-g],
        ARITHMETIC,
    ),
    Op.ABS: _like_torch(
        "abs",
        # Not as `0 - x`: ptxas takes an integer's `abs` for positive, which the least one's is not.
        Either("float", "libdevice.abs({0})", lambda x: where(x < 0, apply(Op.NEG, x), x)),
        lambda g, y, x: [g * ex.sign(x)],
        ARITHMETIC,
    ),
    Op.SIGN: OpInfo(ex.sign, torch.sign, _flat, STEP, aten=("sign",)),
    Op.DIV: OpInfo(
        "libdevice.div_rn({0}, {1})",
        torch.div,
        lambda g, y, a, b: [_like(y, Op.DIV, g, b), -g * _like(y, Op.DIV, y, b)],
        FLOAT,
        fast_approx=functools.partial(apply, Op.FAST_DIV),
    ),
    # Within 2 ulps in fp32.
    Op.FAST_DIV: OpInfo(
        "{0} / {1}",
        torch.div,
        lambda g, y, a, b: [apply(Op.FAST_DIV, g, b), -g * apply(Op.FAST_DIV, y, b)],
        FLOAT,
    ),
    Op.RECIPROCAL: _like_torch(
        "reciprocal", lambda x: 1 / x, lambda g, y, x: [-g * (y * y)], FLOAT
    ),
    # Within 2 ulps in fp32, where neither the operand nor the result is subnormal.
    Op.FLUSHED_RECIPROCAL: OpInfo(
        _flushed("rcp", functools.partial(apply, Op.FAST_DIV, 1)),
        torch.reciprocal,
        lambda g, y, x: [-g * (y * y)],
        FLOAT,
    ),
    # Both of these round toward zero.
    Op.QUOTIENT: OpInfo(
        "{0} // {1}", functools.partial(torch.div, rounding_mode="trunc"), no_gradient, BITWISE
    ),
    Op.REST: OpInfo("{0} % {1}", torch.fmod, no_gradient, BITWISE),
    # The detail of these three is the type to which the quotient is rounded.
    Op.TRUNC_DIV: OpInfo(ex.trunc_div, _trunc_div_in_torch, _flat, ROUNDED_DIVISION),
    Op.FLOOR_DIV: OpInfo(ex.floor_div, _floor_div_in_torch, _flat, ROUNDED_DIVISION),
    Op.FLOOR_DIVIDE: OpInfo(ex.floor_div, _floor_div_in_torch, left_to_torch, ROUNDED_DIVISION),
    # The detail of these two, if any, is the type to which the gradient's quotient is rounded.
    Op.FMOD: OpInfo(
        Either("float", "libdevice.fmod({0}, {1})", "{0} % {1}"),
        lambda a, b, *_: torch.fmod(a, b),
        lambda g, y, a, b, dtype=None: [g, -g * ex.trunc_div(a, b, dtype or a.dtype)],
        STEP,
    ),
    Op.REMAINDER: OpInfo(
        lambda a, b, *_: ex.remainder(a, b),
        lambda a, b, *_: torch.remainder(a, b),
        lambda g, y, a, b, dtype=None: [g, -g * ex.floor_div(a, b, dtype or a.dtype)],
        STEP,
    ),
    Op.ADD_SCALED: OpInfo(
        lambda a, b, alpha: apply(Op.FMA, b, alpha, a),
        lambda a, b, alpha: a + b * alpha,
        lambda g, y, a, b, alpha: [g, g * alpha, None],
        ARITHMETIC,
    ),
    Op.ADDCMUL: OpInfo(
        lambda x, a, b, value: apply(Op.FMA, value, a * b, x),
        lambda x, a, b, value: x + value * (a * b),
        lambda g, y, x, a, b, value: [g, g * (b * value), g * (a * value), None],
        ARITHMETIC,
    ),
    Op.ADDCDIV: OpInfo(
        lambda x, a, b, value: apply(Op.FMA, value, a / b, x),
        lambda x, a, b, value: x + value * (a / b),
        lambda g, y, x, a, b, value: [g, g * (value / b), -g * (value * a / (b * b)), None],
        FLOAT,
        aten=("addcdiv",),
    ),
    Op.LERP: _like_torch(
        "lerp", ex.lerp, lambda g, y, a, b, w: [g * (1 - w), g * w, g * (b - a)], FLOAT
    ),
    Op.CEIL: _to_whole("ceil", "ceil"),
    Op.FLOOR: _to_whole("floor", "floor"),
    Op.TRUNC: _to_whole("trunc", "trunc"),
    Op.ROUND: _to_whole("round", "rint"),
    # Comparisons and bits.
    Op.LT: _comparison("lt", "<"),
    Op.LE: _comparison("le", "<="),
    Op.GT: _comparison("gt", ">"),
    Op.GE: _comparison("ge", ">="),
    Op.EQ: _comparison("eq", "=="),
    Op.NE: _comparison("ne", "!="),
    Op.ISNAN: _like_torch("isnan", is_nan, no_gradient, COMPARISON),
    Op.ISINF: _like_torch("isinf", is_inf, no_gradient, COMPARISON),
    Op.AND: _bitwise("and", "&"),
    Op.OR: _bitwise("or", "|"),
    Op.XOR: _bitwise("xor", "^"),
    Op.NOT: _like_torch(
        "bitwise_not", Either("bool", "{0} == 0", "{0} ^ -1"), no_gradient, BITWISE
    ),
    Op.LOGICAL_AND: _logical(Op.AND),
    Op.LOGICAL_OR: _logical(Op.OR),
    Op.LOGICAL_XOR: _logical(Op.XOR),
    Op.LOGICAL_NOT: _logical(Op.NOT),
    # By less than the type's width. The right shift is of a number that is not negative.
    Op.SHIFT_LEFT: OpInfo("{0} << {1}", torch.bitwise_left_shift, no_gradient, BITWISE),
    Op.SHIFT_RIGHT: OpInfo("{0} >> {1}", torch.bitwise_right_shift, no_gradient, BITWISE),
    # Choices.
    Op.WHERE: OpInfo(
        "tl.where({0}, {1}, {2})",
        torch.where,
        lambda g, y, test, a, b: [None, where(test, g, 0), where(test, 0, g)],
        CHOICE,
    ),
    Op.MAXIMUM: _extremum("maximum", operator.gt),
    Op.MINIMUM: _extremum("minimum", operator.lt),
    # One instruction on every Triton, which may pass over a NaN.
    Op.FMAX: OpInfo("tl.maximum({0}, {1})", torch.fmax, left_to_torch, CHOICE),
    Op.FMIN: OpInfo("tl.minimum({0}, {1})", torch.fmin, left_to_torch, CHOICE),
    # The detail of these three is True if the bounds are numbers, and not tensors.
    Op.CLAMP: _clamping(ex.clamp, torch.clamp, 3, _clamp_derivative),
    Op.CLAMP_MIN: _one_sided(ex.clamp_min, torch.clamp_min, operator.gt, operator.ge),
    Op.CLAMP_MAX: _one_sided(ex.clamp_max, torch.clamp_max, operator.lt, operator.le),
    Op.NAN_TO_NUM: OpInfo(
        ex.nan_to_num,
        lambda x, nan, high, low: torch.where(
            x.isnan(), nan, torch.where(x.isinf(), torch.where(x > 0, high, low), x)
        ),
        lambda g, y, x, *_: [g * cast(is_finite(x), g.dtype), None, None, None],
        STEP,
    ),
    # Powers, exponentials and logarithms.
    Op.SQRT: _like_torch("sqrt", "libdevice.sqrt_rn({0})", lambda g, y, x: [g / (y * 2)], FLOAT),
    Op.RSQRT: _libdevice("rsqrt", lambda g, y, x: g * -0.5 * (y * y * y)),
    Op.POW: OpInfo(
        "libdevice.pow({0}, {1})",
        torch.pow,
        _power_derivative,
        Typing("floats", scalars="converted"),
    ),
    # The detail is the exponent.
    Op.POW_CONST: OpInfo(
        ex.power,
        lambda x, n: torch.pow(x, n if x.is_floating_point() else int(n)),
        lambda g, y, x, n: [g * (ex.power(x, n - 1) * n) if n else const(0, g.dtype)],
        ARITHMETIC,
    ),
    # As a norm takes them: the gradient at zero is zero.
    Op.NORM_SQRT: OpInfo(
        functools.partial(apply, Op.SQRT),
        torch.sqrt,
        lambda g, y, x: [where(y.eq(0), 0, g / (y * 2))],
        FLOAT,
    ),
    Op.NORM_POW: OpInfo(
        functools.partial(apply, Op.POW),
        torch.pow,
        lambda g, y, a, b: [where(a.eq(0), 0, g * (b * apply(Op.POW, a, b - 1))), None],
        FLOAT,
    ),
    Op.EXP: OpInfo(
        "libdevice.exp({0})",
        torch.exp,
        lambda g, y, x: [g * y],
        FLOAT,
        aten=("exp",),
        fast_approx=functools.partial(apply, Op.FAST_EXP),
    ),
    Op.FAST_EXP: OpInfo(
        Either("fp32", "tl.exp({0})", _exp), torch.exp, lambda g, y, x: [g * y], FLOAT
    ),
    # A subnormal result may be zero, which saves three of its five instructions.
    Op.FLUSHED_EXP: OpInfo(
        Either("fp32", Either("tl_inline_asm", ex.exp_by_exp2, "tl.exp({0})"), _exp),
        torch.exp,
        lambda g, y, x: [g * y],
        FLOAT,
    ),
    Op.EXP2: _libdevice("exp2", lambda g, y, x: g * y * math.log(2)),
    Op.FLUSHED_EXP2: OpInfo(
        _flushed("ex2", functools.partial(apply, Op.EXP2)),
        torch.exp2,
        lambda g, y, x: [g * y * math.log(2)],
        FLOAT,
    ),
    Op.EXPM1: _libdevice("expm1", lambda g, y, x: g * (y + 1)),
    Op.LOG: _libdevice("log", lambda g, y, x: g / x),
    Op.LOG2: _libdevice("log2", lambda g, y, x: g / (x * math.log(2))),
    Op.LOG10: _libdevice("log10", lambda g, y, x: g / (x * math.log(10))),
    Op.LOG1P: _libdevice("log1p", lambda g, y, x: g / (x + 1)),
    Op.LOGADDEXP: _like_torch(
        "logaddexp",
        ex.logaddexp,
        lambda g, y, a, b: [g / (_exp(b - a) + 1), g / (_exp(a - b) + 1)],
        FLOAT,
    ),
    Op.XLOGY: _like_torch(
        "xlogy",
        ex.xlogy,
        lambda g, y, a, b: [where(a.eq(0) & ~(b > 0), 0, ex.xlogy(g, b)), g * a / b],
        Typing("floats", scalars="converted"),
    ),
    Op.ENTR: OpInfo(
        ex.entr,
        torch.special.entr,
        lambda g, y, x: [g * -(_log(x) + 1)],
        FLOAT,
        aten=("special_entr",),
    ),
    Op.ERF: _libdevice("erf", lambda g, y, x: _exp(-(x * x)) * _TWO_OVER_ROOT_PI * g),
    Op.ERFC: _libdevice("erfc", lambda g, y, x: _exp(-(x * x)) * -_TWO_OVER_ROOT_PI * g),
    Op.NORMAL_CDF: OpInfo(
        ex.normal_cdf,
        torch.special.ndtr,
        lambda g, y, x: [g * _density(y, x)],
        FLOAT,
        fast_approx=ex.fast_normal_cdf,
    ),
    # Trigonometry.
    Op.SIN: _libdevice("sin", lambda g, y, x: g * apply(Op.COS, x)),
    Op.COS: _libdevice("cos", lambda g, y, x: -g * apply(Op.SIN, x)),
    Op.TAN: _libdevice("tan", lambda g, y, x: g * (y * y + 1)),
    Op.ASIN: _libdevice("asin", lambda g, y, x: g * _rsqrt(1 - x * x)),
    Op.ACOS: _libdevice("acos", lambda g, y, x: -g * _rsqrt(1 - x * x)),
    Op.ATAN: _libdevice("atan", lambda g, y, x: g / (x * x + 1)),
    Op.ATAN2: _like_torch(
        "atan2",
        "libdevice.atan2({0}, {1})",
        _atan2_derivative,
        Typing("floats", scalars="converted"),
    ),
    Op.SINH: _libdevice("sinh", lambda g, y, x: g * apply(Op.COSH, x)),
    Op.COSH: _libdevice("cosh", lambda g, y, x: g * apply(Op.SINH, x)),
    Op.TANH: _like_torch(
        "tanh",
        Either("fp32", ex.branchless_tanh, "libdevice.tanh({0})"),
        lambda g, y, x: [g * (1 - y * y)],
        FLOAT,
    ),
    Op.ASINH: _libdevice("asinh", lambda g, y, x: g * _rsqrt(x * x + 1)),
    Op.ACOSH: _libdevice("acosh", lambda g, y, x: g * _rsqrt(x * x - 1)),
    Op.ATANH: _libdevice("atanh", lambda g, y, x: g / (1 - x * x)),
    # Activations.
    Op.RELU: _like_torch(
        "relu", lambda x: where(x <= 0, 0, x), lambda g, y, x: [where(x <= 0, 0, g)], CHOICE
    ),
    Op.LEAKY_RELU: OpInfo(
        lambda x, slope: where(x > 0, x, x * slope),
        lambda x, slope: F.leaky_relu(x, slope.item()),
        lambda g, y, x, slope: [where(x > 0, g, g * slope), None],
        FLOAT,
        aten=("leaky_relu",),
    ),
    Op.ELU: OpInfo(
        ex.elu,
        lambda x, *numbers: torch.ops.aten.elu(x, *(each.item() for each in numbers)),
        lambda g, y, x, alpha, scale, rate: [
            g * scale * where(x <= 0, alpha * rate * _exp(x * rate), 1),
            *[None] * 3,
        ],
        FLOAT,
        aten=("elu",),
    ),
    Op.HARDTANH: OpInfo(
        ex.clamp,
        lambda x, low, high: F.hardtanh(x, low.item(), high.item()),
        lambda g, y, x, low, high: [where((x <= low) | (x >= high), 0, g), None, None],
        ARITHMETIC,
        aten=("hardtanh",),
    ),
    Op.HARDSIGMOID: OpInfo(
        lambda x: ex.hard_ramp(x) * (1 / 6),
        F.hardsigmoid,
        lambda g, y, x: [where((x > -3) & (x < 3), g * (1 / 6), 0)],
        FLOAT,
        aten=("hardsigmoid",),
    ),
    Op.HARDSWISH: OpInfo(
        lambda x: x * ex.hard_ramp(x) * (1 / 6),
        F.hardswish,
        lambda g, y, x: [where(x <= -3, 0, where(x < 3, g * (x * (1 / 3) + 0.5), g))],
        FLOAT,
        aten=("hardswish",),
    ),
    Op.SOFTPLUS: OpInfo(
        ex.softplus,
        lambda x, beta, threshold: F.softplus(x, beta.item(), threshold.item()),
        lambda g, y, x, beta, threshold: [
            where(x * beta > threshold, g, g * ex.sigmoid(x * beta)),
            *[None] * 2,
        ],
        FLOAT,
        aten=("softplus",),
    ),
    Op.SIGMOID: OpInfo(
        ex.sigmoid,
        torch.sigmoid,
        lambda g, y, x: [g * (1 - y) * y],
        FLOAT,
        aten=("sigmoid",),
        fast_approx=ex.fast_sigmoid,
    ),
    Op.LOG_SIGMOID: OpInfo(
        ex.log_sigmoid,
        F.logsigmoid,
        lambda g, y, x: [g * ex.sigmoid(-x)],
        FLOAT,
        aten=("log_sigmoid",),
    ),
    Op.SILU: OpInfo(
        lambda x: x / (_exp(-x) + 1),
        F.silu,
        lambda g, y, x: [g * (s := _like(y, Op.SIGMOID, x)) * (x * (1 - s) + 1)],
        FLOAT,
        aten=("silu",),
        fast_approx=lambda x: x * ex.fast_sigmoid(x),
    ),
    Op.GELU: OpInfo(
        lambda x: x * ex.normal_cdf(x),
        F.gelu,
        lambda g, y, x: [g * (_like(y, Op.NORMAL_CDF, x) + x * _density(y, x))],
        FLOAT,
        fast_approx=lambda x: x * ex.fast_normal_cdf(x),
    ),
    Op.GELU_TANH: OpInfo(
        lambda x: x * ex.sigmoid(ex.gelu_logit(x)),
        functools.partial(F.gelu, approximate="tanh"),
        lambda g, y, x: [g * ex.gelu_tanh_slope(x, _like(y, Op.SIGMOID, ex.gelu_logit(x)))],
        FLOAT,
        fast_approx=lambda x: x * ex.fast_sigmoid(ex.gelu_logit(x)),
    ),
}


def with_detail(value: Node, operands: Any) -> list[Any]:
    """What a row's functions are called with, for `value`."""
    return (
        [*operands]
        if value.detail is None or value.detail is APPROXIMATE
        else [*operands, value.detail]
    )
