"""ATen operations on lazy tensors. `fuse`, `define` and the triton backend all come here."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from truefold.compat.torch_internals.tracing import flatten, named_arguments, operator_name
from truefold.reductions import assembly, formulas, pointwise, records
from truefold.reductions.admission import NoKernel
from truefold.reductions.catalog import OPERATIONS, resolve_dims
from truefold.reductions.computation import Known
from truefold.reductions.expression import (
    COMPUTE_TYPES,
    Node,
    apply,
    cast,
    const,
    convert,
    node,
    settled,
    substitute,
    walk,
    where,
)
from truefold.reductions.formulas import Row
from truefold.reductions.lazy import (
    Context,
    Coordinate,
    Index,
    Lazy,
    NotFusable,
    Site,
    reindexed,
    reshaped,
    sites_of,
)

Kind = Literal["pointwise", "reduction", "view"]
# The sizes and the type of one result.
Result = tuple[Sequence[int], torch.dtype]


@dataclass(frozen=True)
class _Call:
    name: str
    args: dict[str, Any]
    results: Sequence[Result]
    known: Known

    @property
    def first(self) -> Any:
        return next(iter(self.args.values()))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.results[0][0])

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0][1]

    def made_by(self, element: Callable[[Context, Index], Node]) -> list[Lazy]:
        operands = [each for each in flatten(self.args)[0] if isinstance(each, Lazy)]
        return [Lazy(self.sizes, self.dtype, element, sites_of(operands))]

    def refusal(self, why: str) -> NotFusable:
        return NotFusable(f"cannot fuse {self.name}: {why}")


_Rule = Callable[[_Call], list[Lazy]]
_RULES: dict[str, tuple[Kind, _Rule]] = {}


def kind_of(name: str) -> Kind | None:
    """What the ATen operator of this name is; None if it cannot be fused."""
    return _RULES[name][0] if name in _RULES else None


def lower(
    operator: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[Result],
    known: Known = bool,
    name: str | None = None,
) -> list[Lazy]:
    """The results of an ATen call whose tensors are lazy. torch has found their sizes and types.

    Raises:
        NotFusable: There is no rule for it, or for these arguments.
    """
    call = _Call(
        name or operator_name(operator), named_arguments(operator, args, kwargs), results, known
    )
    if call.name not in _RULES:
        raise call.refusal("it is not pointwise work, a reduction or a view that kernels can do")
    operands = [each.dtype for each in flatten(call.args)[0] if isinstance(each, Lazy)]
    for dtype in [*operands, *(dtype for _, dtype in results)]:
        if dtype not in COMPUTE_TYPES:
            raise call.refusal(f"there is no kernel for {dtype}")
    return _RULES[call.name][1](call)


def reduce(
    site: Site,
    x: Lazy,
    formula: Callable[[Row, Node], Sequence[Node]],
    results: Sequence[Result],
    *,
    jumps: bool = False,
    elementwise: int = 0,
) -> list[Lazy]:
    """The results of `formula` over `site`. The first `elementwise` have the shape of `x`."""

    def settle(value: Node) -> Node:
        return value if site.name in ("sum", "mean") else settled(value)  # A sum gains by fusing.

    def element(number: int, context: Context, index: Index) -> Node:
        if len(index) < len(x.sizes):
            kept = iter(index)
            index = tuple(
                context.zero if d in site.dims else next(kept) for d in range(len(x.sizes))
            )
        row, inner, inside = assembly.enter(context, site, index)
        inner = inner.exactly(jumps)
        each = settle(inner.element(x, inside))
        if number >= elementwise:
            return formula(row, each)[number]
        # The folds read the whole row, and the rest of the formula this one element.
        marker = node("marker", (), each.dtype)
        return _outside_folds(
            formula(row, marker)[number], marker, each, settle(inner.element(x, index))
        )

    return [
        Lazy(tuple(sizes), dtype, functools.partial(element, number), (*x.sites, site))
        for number, (sizes, dtype) in enumerate(results)
    ]


def _outside_folds(value: Node, marker: Node, inside: Node, outside: Node) -> Node:
    fields = [n for n in walk([value], lambda n: n.op != "field") if n.op == "field"]
    filled = dict(zip(fields, substitute(fields, {marker: inside}), strict=True))
    return substitute([value], {**filled, marker: outside})[0]


def _rule(kind: Kind, *names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, (kind, rule)))
        return rule

    return register


# Pointwise work


def _operand(context: Context, index: Index, value: Any, dtype: torch.dtype) -> Node:
    if isinstance(value, Lazy):
        return cast(context.element(value, index), dtype)
    return context.number(value, dtype)


def _filler(context: Context, index: Index, value: Any, dtype: torch.dtype) -> Node:
    """An operand that is chosen as it stands. A zero is written out, so that loads can pad."""
    if isinstance(value, (int, float)) and repr(value) in ("0", "0.0"):
        return const(0, COMPUTE_TYPES[dtype])
    return _operand(context, index, value, dtype)


def _promoted(operands: Sequence[Any]) -> torch.dtype:
    def example(value: Any) -> Any:
        if isinstance(value, Lazy):
            return torch.empty((0,) * bool(value.sizes), dtype=value.dtype, device="cpu")
        return value if isinstance(value, (bool, float)) else 0

    examples = [example(each) for each in operands]
    return torch.result_type(examples[0], examples[-1])


@_rule("pointwise", *pointwise.TABLE)
def _pointwise(call: _Call) -> list[Lazy]:
    entry, args = pointwise.TABLE[call.name], dict(call.args)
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
            operand = _filler if entry.conditions else _operand
            found = operand(inner, index, value, torch.bool if name in entry.conditions else dtype)
            return (
                convert(found, dtype) if entry.operands == "promoted" and found.is_float else found
            )

        build = entry.hasty if narrow and entry.hasty else entry.build
        return cast(build(*itertools.starmap(argument, args.items())), call.dtype)

    return call.made_by(element)


@_rule("pointwise", "pow")
def _power(call: _Call) -> list[Lazy]:
    base, exponent = call.args.values()
    plain = isinstance(exponent, (int, float))
    if not call.dtype.is_floating_point and not (plain and 0 <= exponent <= 64):
        raise call.refusal("the power of an integer must be a number from 0 to 64")

    def element(context: Context, index: Index) -> Node:
        x = _operand(context, index, base, call.dtype)

        def general() -> Node:
            return apply("pow", x, _operand(context, index, exponent, call.dtype))

        return pointwise.power(x, exponent, general) if plain else general()

    return call.made_by(element)


@_rule("pointwise", "_to_copy", "to", "type_as")
def _convert(call: _Call) -> list[Lazy]:
    def element(context: Context, index: Index) -> Node:
        inner = context if call.dtype.is_floating_point else context.exactly()
        value = inner.element(call.first, index)
        return value if call.dtype is call.first.dtype else convert(value, call.dtype)

    return call.made_by(element)


_FILLS = {"zeros": 0, "ones": 1, "empty": 0}


@_rule(
    "pointwise",
    *("full", "full_like", "new_full", "scalar_tensor", "fill"),
    *(form.format(name) for name in _FILLS for form in ("{}", "{}_like", "new_{}")),
)
def _fill(call: _Call) -> list[Lazy]:
    fixed = _FILLS.get(call.name.removeprefix("new_").removesuffix("_like"))
    value = next((call.args[k] for k in ("fill_value", "s", "value") if k in call.args), None)

    def element(context: Context, index: Index) -> Node:
        if fixed is not None:
            return const(fixed, COMPUTE_TYPES[call.dtype])
        return convert(_filler(context, index, value, call.dtype), call.dtype)

    return [Lazy(call.sizes, call.dtype, element, value.sites if isinstance(value, Lazy) else ())]


@_rule("pointwise", "arange")
def _arange(call: _Call) -> list[Lazy]:
    start, step = call.args.get("start", 0), call.args.get("step", 1)
    exact = torch.float64 if any(isinstance(each, float) for each in (start, step)) else torch.int64

    def element(context: Context, index: Index) -> Node:
        count = cast(context.space.iota(index[0].steps, index[0].offset), exact)
        return convert(
            count * context.number(step, exact) + context.number(start, exact), call.dtype
        )

    return call.made_by(element)


@_rule("pointwise", "cat")
def _cat(call: _Call) -> list[Lazy]:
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
            value = _operand(context, (*index[:dim], own, *index[dim + 1 :]), piece, call.dtype)
            result = value if result is None else where(inside, value, result)
        assert result is not None
        return result

    return call.made_by(element)


# Views


@_rule("view", "alias", "contiguous", "expand", "expand_as", "broadcast_to", "lift_fresh_copy")
def _broadcast(call: _Call) -> list[Lazy]:
    return [reindexed(call.first, call.sizes, lambda context, index: index)]


@_rule("view", "detach")
def _detach(call: _Call) -> list[Lazy]:
    def element(context: Context, index: Index) -> Node:
        value = context.element(call.first, index)
        return node("detach", (value,), value.dtype)

    return call.made_by(element)


@_rule("view", "view", "_unsafe_view", "reshape", "_reshape_alias", "unflatten", "flatten")
@_rule("view", "unsqueeze", "squeeze")
def _reshape(call: _Call) -> list[Lazy]:
    if call.dtype is not call.first.dtype:
        raise call.refusal("it reads the bits as another type")
    return [reshaped(call.first, call.sizes, call.known, call.name)]


@_rule("view", "permute", "transpose", "t")
def _permute(call: _Call) -> list[Lazy]:
    rank = len(call.sizes)
    order = [dim % rank for dim in call.args.get("dims", range(rank))]
    if "dims" not in call.args and rank > 1:
        a, b = call.args.get("dim0", 0), call.args.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    back = [order.index(dim) for dim in range(rank)]
    return [reindexed(call.first, call.sizes, lambda _, index: tuple(index[d] for d in back))]


def _window(x: Lazy, sizes: Sequence[int], dim: int, start: int, step: int = 1) -> Lazy:
    def move(context: Context, index: Index) -> Index:
        if len(index) < len(x.sizes):
            index = (*index[:dim], context.zero, *index[dim:])
        return (*index[:dim], index[dim].scaled(step, start), *index[dim + 1 :])

    return reindexed(x, sizes, move)


@_rule("view", "slice", "select")
def _slice(call: _Call) -> list[Lazy]:
    x, start = call.first, call.args.get("index", call.args.get("start"))
    dim, start = call.args["dim"] % len(x.sizes), 0 if start is None else start
    if start < 0:
        start = max(start + x.sizes[dim], 0)
    return [_window(x, call.sizes, dim, start, call.args.get("step", 1))]


@_rule("view", "split", "split_with_sizes", "chunk", "unbind")
def _split(call: _Call) -> list[Lazy]:
    x = call.first
    dim = call.args["dim"] % len(x.sizes)
    widths = [1 if call.name == "unbind" else sizes[dim] for sizes, _ in call.results]
    starts = itertools.accumulate(widths, initial=0)
    return [
        _window(x, sizes, dim, at) for (sizes, _), at in zip(call.results, starts, strict=False)
    ]


# Reductions

_RENAMED = {
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "linalg_vector_norm": "vector_norm",
    "norm": "vector_norm",
}
_JUMPING = (
    "amax",
    "amin",
    "aminmax",
    "argmax",
    "argmin",
    "max",
    "min",
    "any",
    "all",
    "count_nonzero",
)


@_rule("reduction", *(name for name in OPERATIONS if not name.endswith("_of_all")), *_RENAMED)
def _reduction(call: _Call) -> list[Lazy]:
    x, args, name = call.first, call.args, _RENAMED.get(call.name, call.name)
    if "other" in args:
        return _pointwise(dataclasses.replace(call, name=f"{name}imum"))
    dim = args.get("dim")
    if dim in ((), []) and name not in ("any", "all"):
        dim = None
    try:
        dims = resolve_dims(dim, len(x.sizes))
    except NoKernel as why:
        raise call.refusal(str(why)) from None
    operation = OPERATIONS[f"{name}_of_all" if name in ("max", "min") and dim is None else name]
    parameter = next((args[k] for k in ("ord", "p", "correction", "unbiased") if k in args), None)
    parameter = (2 if name == "vector_norm" else 1) if parameter is None else parameter
    dtype = call.dtype if operation.results[0] is None else x.dtype
    if dtype is torch.bool and name in ("sum", "prod"):
        raise call.refusal("there is no kernel that sums or multiplies as bool")

    def formula(row: Row, value: Node) -> Sequence[Node]:
        value = value if dtype is x.dtype else convert(value, dtype)
        found = operation.formula(row, value, float(parameter))
        return [cast(each, kind) for each, (_, kind) in zip(found, call.results, strict=True)]

    site = Site(call.name, x.sizes, dims)
    jumps, elementwise = name in _JUMPING, int(operation.elementwise)
    return reduce(site, x, formula, call.results, jumps=jumps, elementwise=elementwise)


@_rule("reduction", "layer_norm", "native_layer_norm", "rms_norm", "_fused_rms_norm")
def _normalise(call: _Call) -> list[Lazy]:
    x, centred, eps = call.first, "layer" in call.name, call.args["eps"]
    rank = len(x.sizes)
    dims = tuple(range(rank - len(call.args["normalized_shape"]), rank))

    def formula(row: Row, value: Node) -> Sequence[Node]:
        small = row.computation.number(
            torch.finfo(value.dtype).eps if eps is None else eps, value.dtype
        )
        if not centred:
            scale = apply("rsqrt", formulas.mean(row, value * value) + small)
            return [value * scale, scale]
        squares, anchor, offset = row.fold(records.moments(value.dtype), value)
        scale = apply("rsqrt", squares / row.count(value.dtype) + small)
        return [((value - anchor) - offset) * scale, anchor + offset, scale]

    wide = [(call.sizes, COMPUTE_TYPES[call.dtype]), *call.results[1:]]
    normal, *statistics = reduce(Site(call.name, x.sizes, dims), x, formula, wide, elementwise=1)

    def element(context: Context, index: Index) -> Node:
        value = context.element(normal, index)
        for name, op in (("weight", "mul"), ("bias", "add")):
            if call.args.get(name) is not None:
                value = apply(op, value, _operand(context, index, call.args[name], value.dtype))
        return value

    return [Lazy(call.sizes, call.dtype, element, normal.sites), *statistics]
