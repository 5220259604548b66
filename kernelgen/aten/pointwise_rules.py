"""The rules for pointwise operators, factories and `cat`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from truefold.kernelgen.aten import pointwise_math
from truefold.kernelgen.aten.lazy import Context, Lazy
from truefold.kernelgen.aten.rules import AtenCall, Rules
from truefold.kernelgen.ir.expression import COMPUTE_TYPES, Node, apply, cast, const, convert, where
from truefold.kernelgen.ir.indexing import Coordinate, Index

RULES = Rules()


def operand(context: Context, index: Index, value: Any, dtype: torch.dtype) -> Node:
    """A tensor's element, or a number, in the type in which `dtype` is computed."""
    if isinstance(value, Lazy):
        return cast(context.element(value, index), dtype)
    return context.number(value, dtype)


def _filler(context: Context, index: Index, value: Any, dtype: torch.dtype) -> Node:
    """An operand that is chosen as it stands. A zero is written out, so that loads can pad."""
    if isinstance(value, (int, float)) and repr(value) in ("0", "0.0"):
        return const(0, COMPUTE_TYPES[dtype])
    return operand(context, index, value, dtype)


def _promoted(operands: Sequence[Any]) -> torch.dtype:
    def example(value: Any) -> Any:
        if isinstance(value, Lazy):
            return torch.empty((0,) * bool(value.sizes), dtype=value.dtype, device="cpu")
        return value if isinstance(value, (bool, float)) else 0

    examples = [example(each) for each in operands]
    return torch.result_type(examples[0], examples[-1])


@RULES.of(*pointwise_math.TABLE)
def _pointwise(call: AtenCall) -> list[Lazy]:
    entry, args = pointwise_math.TABLE[call.name], dict(call.args)
    if "decimals" in args:
        raise call.refusal("it rounds to decimals")
    if call.name == "nan_to_num" and call.dtype.is_floating_point:
        info = torch.finfo(call.dtype)
        limits = {"posinf": info.max, "neginf": info.min}
        args.update({name: limit for name, limit in limits.items() if args[name] is None})
    elif call.name == "nan_to_num":
        return [call.first]
    dtype = {"result": call.dtype, "bool": torch.bool}.get(entry.operands)
    dtype = dtype or _promoted(list(args.values()))
    if dtype is torch.bool and entry.operands != "bool" and call.name != "bitwise_not":
        dtype = torch.int32  # Arithmetic and order mean nothing on one bit.
    jumps = entry.jumps or args.get("rounding_mode") is not None

    def element(context: Context, index: Index) -> Node:
        narrow = call.dtype in (torch.float16, torch.bfloat16) and not context.exact and not jumps
        inner = context.exactly() if jumps else context

        def argument(name: str, value: Any) -> Any:
            if value is None or name in entry.settings:
                return value
            if name == "alpha" and isinstance(value, int) and value == 1:
                return const(1, COMPUTE_TYPES[dtype])
            read = _filler if entry.conditions else operand
            found = read(inner, index, value, torch.bool if name in entry.conditions else dtype)
            return (
                convert(found, dtype) if entry.operands == "promoted" and found.is_float else found
            )

        build = entry.hasty if narrow and entry.hasty else entry.build
        return cast(build(*itertools.starmap(argument, args.items())), call.dtype)

    return call.made_by(element)


@RULES.of("pow")
def _power(call: AtenCall) -> list[Lazy]:
    base, exponent = call.args.values()
    plain = isinstance(exponent, (int, float))
    if not call.dtype.is_floating_point and not (plain and 0 <= exponent <= 64):
        raise call.refusal("the power of an integer must be a number from 0 to 64")

    def element(context: Context, index: Index) -> Node:
        x = operand(context, index, base, call.dtype)

        def general() -> Node:
            return apply("pow", x, operand(context, index, exponent, call.dtype))

        return pointwise_math.power(x, exponent, general) if plain else general()

    return call.made_by(element)


@RULES.of("_to_copy", "to", "type_as")
def _convert(call: AtenCall) -> list[Lazy]:
    def element(context: Context, index: Index) -> Node:
        inner = context if call.dtype.is_floating_point else context.exactly()
        value = inner.element(call.first, index)
        return value if call.dtype is call.first.dtype else convert(value, call.dtype)

    return call.made_by(element)


_FILLS = {"zeros": 0, "ones": 1, "empty": 0}


@RULES.of(
    *("full", "full_like", "new_full", "scalar_tensor", "fill"),
    *(form.format(name) for name in _FILLS for form in ("{}", "{}_like", "new_{}")),
)
def _fill(call: AtenCall) -> list[Lazy]:
    fixed = _FILLS.get(call.name.removeprefix("new_").removesuffix("_like"))
    value = next((call.args[k] for k in ("fill_value", "s", "value") if k in call.args), None)

    def element(context: Context, index: Index) -> Node:
        if fixed is not None:
            return const(fixed, COMPUTE_TYPES[call.dtype])
        return convert(_filler(context, index, value, call.dtype), call.dtype)

    return [Lazy(call.sizes, call.dtype, element, value.sites if isinstance(value, Lazy) else ())]


@RULES.of("arange")
def _arange(call: AtenCall) -> list[Lazy]:
    start, step = call.args.get("start", 0), call.args.get("step", 1)
    exact = torch.float64 if any(isinstance(each, float) for each in (start, step)) else torch.int64

    def element(context: Context, index: Index) -> Node:
        count = cast(context.space.iota(index[0].steps, index[0].offset), exact)
        return convert(
            count * context.number(step, exact) + context.number(start, exact), call.dtype
        )

    return call.made_by(element)


@RULES.of("cat")
def _cat(call: AtenCall) -> list[Lazy]:
    pieces = [each for each in call.first if not any(call.known(n == 0) for n in each.sizes)]
    dim = call.args["dim"] % len(call.sizes)
    starts = list(itertools.accumulate((piece.sizes[dim] for piece in pieces), initial=0))

    def element(context: Context, index: Index) -> Node:
        at = index[dim]
        position = context.space.iota(at.steps, at.offset)
        # A bound that is written out lets the compiler see that vectors do not straddle it.
        bounds = [n if isinstance(n, int) else context.number(n, position.dtype) for n in starts]
        result = None
        for piece, start, low, high in zip(pieces, starts, bounds, bounds[1:], strict=False):
            inside = ~(position < low) & (position < high)
            own = Coordinate(at.steps, at.offset - start, inside) + Coordinate(
                context.zero.steps, 0, at.valid
            )
            value = operand(context, (*index[:dim], own, *index[dim + 1 :]), piece, call.dtype)
            result = value if result is None else where(inside, value, result)
        assert result is not None
        return result

    return call.made_by(element)
