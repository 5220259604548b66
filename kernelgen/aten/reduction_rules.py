"""The rules for reductions and normalisations."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from math import inf

import torch

from truefold.kernelgen.aten import iteration_space, pointwise_rules
from truefold.kernelgen.aten.catalog import OPERATIONS, SCANS, resolve_dims, result_sizes
from truefold.kernelgen.aten.lazy import Context, History, Lazy, Site
from truefold.kernelgen.aten.rules import AtenCall, Result, Rules
from truefold.kernelgen.errors import NoKernel, TorchRejects
from truefold.kernelgen.ir import formulas, monoids
from truefold.kernelgen.ir.expression import (
    COMPUTE_TYPES,
    Node,
    apply,
    cast,
    convert,
    placeholder,
    settled,
    substitute,
    walk,
)
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.indexing import Index
from truefold.kernelgen.ir.opcodes import Op

RULES = Rules()


def reduce(
    site: Site,
    x: Lazy,
    formula: Callable[[Row, Node], Sequence[Node]],
    results: Sequence[Result],
    *,
    discontinuous: bool = False,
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
        row, inner, inside = iteration_space.enter(context, site, index)
        each = settle(inner.element(x, inside))
        if number >= elementwise:
            return formula(row, each)[number]
        # The folds read the whole row, and the rest of the formula this one element.
        marker = placeholder(each.dtype)
        return _outside_folds(
            formula(row, marker)[number], marker, each, settle(context.element(x, index))
        )

    history = History.of([x.history], site, discontinuous and x.is_computed_float)
    return [
        Lazy(tuple(sizes), dtype, functools.partial(element, number), history)
        for number, (sizes, dtype) in enumerate(results)
    ]


def _outside_folds(value: Node, marker: Node, inside: Node, outside: Node) -> Node:
    fields = [n for n in walk([value], lambda n: n.op is not Op.FIELD) if n.op is Op.FIELD]
    filled = dict(zip(fields, substitute(fields, {marker: inside}), strict=True))
    return substitute([value], {**filled, marker: outside})[0]


_RENAMED = {
    "_softmax": "softmax",
    "_log_softmax": "log_softmax",
    "linalg_vector_norm": "vector_norm",
    "norm": "vector_norm",
}
_DISCONTINUOUS = (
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


@RULES.of(*(name for name in OPERATIONS.keys() - SCANS if not name.endswith("_of_all")), *_RENAMED)
def _reduction(call: AtenCall) -> list[Lazy]:
    x, args, name = call.first, call.args, _RENAMED.get(call.name, call.name)
    if "other" in args:
        return pointwise_rules.RULES[f"{name}imum"](dataclasses.replace(call, name=f"{name}imum"))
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
    if any(call.known(x.sizes[each] == 0) for each in dims):
        raise call.refusal("it reduces an empty tensor")
    dtype = call.dtype if operation.results[0] is None else x.dtype
    if dtype is torch.bool and name in ("sum", "prod"):
        raise call.refusal("there is no kernel that sums or multiplies as bool")
    if not operation.takes(dtype):
        raise TorchRejects(f"torch rejects {call.name} of {dtype}")

    def formula(row: Row, value: Node) -> Sequence[Node]:
        value = value if dtype is x.dtype else convert(value, dtype)
        found = operation.formula(row, value, float(parameter))
        if name in ("sum", "mean") and value.is_float:
            found = [found[0] + row.computation.number(0.0, dtype)]  # torch's starts from +0.
        return [cast(each, kind) for each, (_, kind) in zip(found, call.results, strict=True)]

    # Ours, since on meta tensors torch 2.11's vector_norm keeps a negative dim of size 1.
    sizes = (
        x.sizes
        if operation.elementwise
        else result_sizes(x.sizes, dims, args.get("keepdim", False))
    )
    jumps = name in _DISCONTINUOUS or (name == "vector_norm" and parameter in (0, inf, -inf))
    return reduce(
        Site(call.name, x.sizes, dims),
        x,
        formula,
        [(sizes, dtype) for _, dtype in call.results],
        discontinuous=jumps or not call.dtype.is_floating_point,
        elementwise=int(operation.elementwise),
    )


@RULES.of("layer_norm", "native_layer_norm", "rms_norm", "_fused_rms_norm")
def _normalise(call: AtenCall) -> list[Lazy]:
    x, centred, eps = call.first, "layer" in call.name, call.args["eps"]
    rank = len(x.sizes)
    dims = tuple(range(rank - len(call.args["normalized_shape"]), rank))

    def formula(row: Row, value: Node) -> Sequence[Node]:
        small = row.computation.number(
            torch.finfo(value.dtype).eps if eps is None else eps, value.dtype
        )
        if not centred:
            scale = apply(Op.RSQRT, formulas.mean(row, value * value) + small)
            return [value * scale, scale]
        squares, anchor, offset = row.fold(monoids.moments(value.dtype), value)
        scale = apply(Op.RSQRT, squares / row.count(value.dtype) + small)
        return [((value - anchor) - offset) * scale, anchor + offset, scale]

    wide = [(call.sizes, COMPUTE_TYPES[call.dtype]), *call.results[1:]]
    normal, *statistics = reduce(Site(call.name, x.sizes, dims), x, formula, wide, elementwise=1)

    def element(context: Context, index: Index) -> Node:
        value = context.element(normal, index)
        for name, op in (("weight", Op.MUL), ("bias", Op.ADD)):
            if call.args.get(name) is not None:
                value = apply(
                    op, value, pointwise_rules.operand(context, index, call.args[name], value.dtype)
                )
        return value

    history = History.of([normal.history, *(each.history for each in call.tensors)])
    return [Lazy(call.sizes, call.dtype, element, history), *statistics]
