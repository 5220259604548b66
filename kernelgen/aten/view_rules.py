"""The rules for views, which only change the index at which a tensor is read."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from truefold.kernelgen.aten.lazy import Context, Lazy, reindexed, reshaped
from truefold.kernelgen.aten.rules import AtenCall, Rules
from truefold.kernelgen.ir.expression import Node, node
from truefold.kernelgen.ir.indexing import Index

RULES = Rules()


@RULES.of("alias", "contiguous", "expand", "expand_as", "broadcast_to", "lift_fresh_copy")
def _broadcast(call: AtenCall) -> list[Lazy]:
    return [reindexed(call.first, call.sizes, lambda context, index: index)]


@RULES.of("detach")
def _detach(call: AtenCall) -> list[Lazy]:
    def element(context: Context, index: Index) -> Node:
        value = context.element(call.first, index)
        return node("detach", (value,), value.dtype)

    return call.made_by(element)


@RULES.of("view", "_unsafe_view", "reshape", "_reshape_alias", "unflatten", "flatten")
@RULES.of("unsqueeze", "squeeze")
def _reshape(call: AtenCall) -> list[Lazy]:
    if call.dtype is not call.first.dtype:
        raise call.refusal("it reads the bits as another type")
    return [reshaped(call.first, call.sizes, call.known, call.name)]


@RULES.of("permute", "transpose", "t")
def _permute(call: AtenCall) -> list[Lazy]:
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


@RULES.of("slice", "select")
def _slice(call: AtenCall) -> list[Lazy]:
    x, start = call.first, call.args.get("index", call.args.get("start"))
    dim, start = call.args["dim"] % len(x.sizes), 0 if start is None else start
    if start < 0:
        start = max(start + x.sizes[dim], 0)
    return [_window(x, call.sizes, dim, start, call.args.get("step", 1))]


@RULES.of("split", "split_with_sizes", "chunk", "unbind")
def _split(call: AtenCall) -> list[Lazy]:
    x = call.first
    dim = call.args["dim"] % len(x.sizes)
    widths = [1 if call.name == "unbind" else sizes[dim] for sizes, _ in call.results]
    starts = itertools.accumulate(widths, initial=0)
    return [
        _window(x, sizes, dim, at) for (sizes, _), at in zip(call.results, starts, strict=False)
    ]
