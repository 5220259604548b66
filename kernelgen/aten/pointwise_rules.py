"""The rules for pointwise operators and factories. The table of operations has their meanings."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from truefold.kernelgen.aten import eager_errors
from truefold.kernelgen.aten.lazy import Context, Lazy, marked
from truefold.kernelgen.aten.rules import AtenCall, Rules
from truefold.kernelgen.errors import TorchRejects
from truefold.kernelgen.ir import random
from truefold.kernelgen.ir.computation import contiguous_strides
from truefold.kernelgen.ir.expansions import PLAIN_EXPONENTS
from truefold.kernelgen.ir.expression import (
    COMPUTE_TYPES,
    Node,
    apply,
    cast,
    const,
    convert,
    settled,
    where,
)
from truefold.kernelgen.ir.indexing import Index
from truefold.kernelgen.ir.op_info import APPROXIMATE
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.ops import TABLE

RULES = Rules()

_SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def operand(context: Context, index: Index, value: Any, dtype: torch.dtype) -> Node:
    """A tensor's element, or a number, converted to `dtype` as torch converts it."""
    if not isinstance(value, Lazy):
        return convert(context.number(value, dtype), dtype)
    found = context.element(value, index)
    holds = torch.promote_types(value.dtype, dtype) is dtype
    exactly = holds and value.dtype.is_floating_point == dtype.is_floating_point
    return cast(found, dtype) if exactly else convert(found, dtype)


def choice(context: Context, index: Index, value: Any, dtype: torch.dtype) -> Node:
    """An operand that is taken as it stands. A zero is written out, so that loads can pad."""
    if isinstance(value, (int, float)) and str(value) in ("0", "0.0"):
        return const(0, COMPUTE_TYPES[dtype])
    return operand(context, index, value, dtype)


def elementwise(call: AtenCall, op: Op, *operands: Any, detail: Hashable = None) -> list[Lazy]:
    """`op` of tensors and numbers, which its row of the table brings to one type."""
    row, typing = TABLE[op], TABLE[op].typing
    dtype = torch.bool if typing.operands == "bool" else _common_type(call, op, operands)
    if typing.takes == "integers" and dtype.is_floating_point:
        raise TorchRejects(f"torch rejects {call.name} of {dtype}")
    if typing.takes == "floats" and not dtype.is_floating_point:
        raise call.refusal(f"there is no kernel for {dtype}")
    if row.fast_approx and call.dtype in _SIXTEEN_BITS:
        detail = APPROXIMATE
    # Arithmetic and order mean nothing on one bit.
    as_int = dtype is torch.bool and typing.takes == "any" and typing.operands != "bool"

    def argument(context: Context, index: Index, value: Any) -> Node:
        if typing.scalars == "converted" or not dtype.is_floating_point:
            found = operand(context, index, value, dtype)
        elif not isinstance(value, Lazy):
            found = context.number(value, dtype)
        elif value.on_host and call.sizes:
            found = cast(context.element(value, index), dtype)
        else:
            found = operand(context, index, value, dtype)
        if found.op is Op.CONST and found.is_float:
            return context.number(found.value, dtype)  # -0.0 + 0 must not be simplified.
        # No product contracts with a later operation's addition, since eager's cannot.
        return cast(found, torch.int32) if as_int else found if op is Op.MUL else settled(found)

    def element(context: Context, index: Index) -> Node:
        args = [argument(context, index, each) for each in operands]
        return cast(apply(op, *args, detail=detail), call.dtype)

    return call.made_by(element, typing.discontinuous)


def _common_type(call: AtenCall, op: Op, operands: Sequence[Any]) -> torch.dtype:
    if TABLE[op].typing.operands == "promoted":
        return torch.result_type(_example(operands[0]), _example(operands[-1]))
    # In place, the result may be narrower than what is computed.
    tensors = [each for each in operands if isinstance(each, Lazy)]
    deciding = [each for each in tensors if each.sizes] or tensors
    return functools.reduce(torch.promote_types, (each.dtype for each in deciding), call.dtype)


def _example(value: Any) -> Any:
    if isinstance(value, Lazy):
        return torch.empty((0,) * bool(value.sizes), dtype=value.dtype, device="cpu")
    return value if isinstance(value, (bool, float)) else 0


def _just(op: Op, call: AtenCall) -> list[Lazy]:
    if "decimals" in call.args:
        raise call.refusal("it rounds to decimals")
    return elementwise(call, op, *call.args.values())


RULES.update({name: functools.partial(_just, op) for op, row in TABLE.items() for name in row.aten})


@RULES.of("add", "sub", "rsub")
def _add(call: AtenCall) -> list[Lazy]:
    a, b, alpha = call.args.values()
    a, b = (b, a) if call.name == "rsub" else (a, b)
    if isinstance(alpha, int) and alpha == 1:
        return elementwise(call, Op.ADD if call.name == "add" else Op.SUB, a, b)
    return elementwise(call, Op.ADD_SCALED, a, b, alpha if call.name == "add" else -alpha)


@RULES.of("div", "floor_divide")
def _divide(call: AtenCall) -> list[Lazy]:
    a, b, mode = call.first, call.args["other"], call.args.get("rounding_mode")
    if call.name == "div" and mode is None:
        return elementwise(call, Op.DIV, a, b)
    op = {"trunc": Op.TRUNC_DIV, "floor": Op.FLOOR_DIV, None: Op.FLOOR_DIVIDE}[mode]
    dtype, by_number = _common_type(call, op, (a, b)), not isinstance(b, Lazy) or b.on_host
    unrounded = by_number and op is Op.TRUNC_DIV
    return elementwise(call, op, a, b, detail=COMPUTE_TYPES[dtype] if unrounded else dtype)


@RULES.of("fmod", "remainder")
def _modulo(call: AtenCall) -> list[Lazy]:
    op, operands = Op[call.name.upper()], list(call.args.values())
    dtype = _common_type(call, op, operands)
    return elementwise(call, op, *operands, detail=dtype if dtype in _SIXTEEN_BITS else None)


@RULES.of("addcmul")
def _addcmul(call: AtenCall) -> list[Lazy]:
    x, a, b, value = call.args.values()
    if isinstance(value, (int, float)) and value == 1:
        return elementwise(call, Op.FMA, a, b, x)
    return elementwise(call, Op.ADDCMUL, x, a, b, value)


@RULES.of("pow", "square")
def _power(call: AtenCall) -> list[Lazy]:
    base, exponent = call.first, call.args.get("exponent", 2)
    plain = isinstance(exponent, (int, float))
    if not call.dtype.is_floating_point and not (plain and 0 <= exponent <= 64):
        raise call.refusal("the power of an integer must be a number from 0 to 64")
    if plain and exponent == 2:
        return elementwise(call, Op.MUL, base, base)
    if plain and (exponent in PLAIN_EXPONENTS or not call.dtype.is_floating_point):
        return elementwise(call, Op.POW_CONST, base, detail=float(exponent))
    return elementwise(call, Op.POW, base, exponent)


@RULES.of("clamp", "clamp_min", "clamp_max")
def _clamp(call: AtenCall) -> list[Lazy]:
    bounds = {name: call.args[name] for name in ("min", "max") if call.args.get(name) is not None}
    op = Op.CLAMP if len(bounds) == 2 else Op.CLAMP_MIN if "min" in bounds else Op.CLAMP_MAX
    numbers = not any(isinstance(each, Lazy) for each in bounds.values())
    return elementwise(call, op, call.first, *bounds.values(), detail=numbers or None)


@RULES.of("sgn")
def _sgn(call: AtenCall) -> list[Lazy]:
    """Unlike those of `sign`, the zeros of its gradient stay zero when multiplied by infinity."""
    return [marked(each, Op.DETACH) for each in elementwise(call, Op.SIGN, call.first)]


@RULES.of("nan_to_num")
def _nan_to_num(call: AtenCall) -> list[Lazy]:
    if not call.dtype.is_floating_point:
        return _copy(call)
    x, *given = call.args.values()
    defaults = (0.0, torch.finfo(call.dtype).max, torch.finfo(call.dtype).min)
    numbers = [default if n is None else n for n, default in zip(given, defaults, strict=True)]
    return elementwise(call, Op.NAN_TO_NUM, x, *numbers)


_GELUS = {"none": Op.GELU, "tanh": Op.GELU_TANH}


@RULES.of("gelu")
def _gelu(call: AtenCall) -> list[Lazy]:
    return elementwise(call, _GELUS[call.args["approximate"]], call.first)


@RULES.of("gelu_backward", "silu_backward")
def _activation_backward(call: AtenCall) -> list[Lazy]:
    """The table's derivative, which shares its costly part with an activation computed again."""
    op = Op.SILU if call.name == "silu_backward" else _GELUS[call.args["approximate"]]
    detail = APPROXIMATE if call.dtype in _SIXTEEN_BITS else None

    def element(context: Context, index: Index) -> Node:
        grad, x = (settled(operand(context, index, each, call.dtype)) for each in call.tensors)
        (found,) = TABLE[op].derivative(grad, apply(op, x, detail=detail), x)
        assert found is not None
        return found

    return call.made_by(element)


@RULES.of("log_sigmoid_forward")
def _log_sigmoid(call: AtenCall) -> list[Lazy]:
    def buffer(context: Context, index: Index) -> Node:
        """What torch's backward pass reads on the CPU."""
        return apply(Op.EXP, -apply(Op.ABS, context.element(call.first, index)))

    (result,), (sizes, dtype) = elementwise(call, Op.LOG_SIGMOID, call.first), call.results[1]
    return [result, Lazy(tuple(sizes), dtype, buffer, result.history)]


@RULES.of("where", "masked_fill")
def _where(call: AtenCall) -> list[Lazy]:
    first, second, third = call.args.values()
    test, a, b = (first, second, third) if call.name == "where" else (second, third, first)
    wide = torch.int32 if call.dtype is torch.bool else call.dtype
    if call.name == "masked_fill" and isinstance(a, Lazy) and _may_overflow(a.dtype, call.dtype):
        raise TorchRejects(f"masked_fill checks that its {a.dtype} value fits in {call.dtype}")
    _check_numbers(call, a, b)

    def element(context: Context, index: Index) -> Node:
        either = (settled(cast(choice(context, index, each, call.dtype), wide)) for each in (a, b))
        return cast(where(operand(context, index, test, torch.bool), *either), call.dtype)

    return call.made_by(element)


def _check_numbers(call: AtenCall, *values: Any) -> None:
    for number in (each for each in values if isinstance(each, (int, float))):
        if error := eager_errors.overflow_of(number, call.dtype):
            raise TorchRejects(f"on a GPU, torch rejects {call.name}: {error}")


def _may_overflow(source: torch.dtype, target: torch.dtype) -> bool:
    if torch.bool in (source, target):
        return False
    had, has = (torch.finfo(t) if t.is_floating_point else torch.iinfo(t) for t in (source, target))
    is_cut = source.is_floating_point and not target.is_floating_point
    return is_cut or had.min < has.min or had.max > has.max


@RULES.of("_to_copy", "to", "type_as", "clone", "copy")
def _copy(call: AtenCall) -> list[Lazy]:
    x = call.args.get("src", call.first)

    def element(context: Context, index: Index) -> Node:
        return operand(context, index, x, call.dtype)

    return call.made_by(element, discontinuous=not call.dtype.is_floating_point)


_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "zero": 0}


@RULES.of(
    *("full", "full_like", "new_full", "scalar_tensor", "fill", "zero"),
    *(
        form.format(name)
        for name in ("zeros", "ones", "empty")
        for form in ("{}", "{}_like", "new_{}")
    ),
)
def _fill(call: AtenCall) -> list[Lazy]:
    fixed = _FILLS.get(call.name.removeprefix("new_").removesuffix("_like"))
    value = next((call.args[k] for k in ("fill_value", "s", "value") if k in call.args), None)
    _check_numbers(call, value)

    def element(context: Context, index: Index) -> Node:
        if fixed is not None:
            return const(fixed, COMPUTE_TYPES[call.dtype])
        return choice(context, index, value, call.dtype)

    if isinstance(value, Lazy):
        return [Lazy(call.sizes, call.dtype, element, value.history)]
    return [Lazy(call.sizes, call.dtype, element)]


@RULES.of("arange")
def _arange(call: AtenCall) -> list[Lazy]:
    start, step = call.args.get("start", 0), call.args.get("step", 1)
    floats = call.dtype.is_floating_point and any(isinstance(n, float) for n in (start, step))
    exact = torch.float64 if floats else torch.int64

    def element(context: Context, index: Index) -> Node:
        count = cast(index[0].position(context.space), exact)
        return convert(
            count * context.number(step, exact) + context.number(start, exact), call.dtype
        )

    return call.made_by(element)


@RULES.of("truefold::uniform")
def _uniform(call: AtenCall) -> list[Lazy]:
    def element(context: Context, index: Index) -> Node:
        position = context.offset(index, contiguous_strides(call.sizes)).position(context.space)
        return random.uniform_at(context.element(call.first, ()), position)

    return call.made_by(element)
