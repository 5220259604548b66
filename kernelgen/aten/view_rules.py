"""The rules for views, which only change the index at which a tensor is read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from truefold.kernelgen.aten.axes import unflattened
from truefold.kernelgen.aten.lazy import Context, Lazy, marked, reindexed
from truefold.kernelgen.aten.rules import AtenCall, Rules
from truefold.kernelgen.ir.computation import contiguous_strides, is_one
from truefold.kernelgen.ir.indexing import Index
from truefold.kernelgen.ir.opcodes import Op

RULES = Rules()


@RULES.of("alias", "contiguous", "expand", "expand_as", "broadcast_to", "lift_fresh_copy")
def _broadcast(call: AtenCall) -> list[Lazy]:
    call.check_broadcast([call.first], call.sizes)
    return [reindexed(call.first, call.sizes, lambda context, index: index, moves=False)]


@RULES.of("detach")
def _detach(call: AtenCall) -> list[Lazy]:
    return [marked(call.first, Op.DETACH)]


@RULES.of("view", "_unsafe_view", "reshape", "_reshape_alias", "unflatten", "flatten")
@RULES.of("unsqueeze", "squeeze")
def _reshape(call: AtenCall) -> list[Lazy]:
    if call.dtype is not call.first.dtype:
        raise call.refusal("it reads the bits as another type")
    return [reshaped(call, call.first, call.sizes)]


def reshaped(call: AtenCall, x: Lazy, sizes: Sequence[int]) -> Lazy:
    """`x` with other `sizes`. Runs of its dims are matched with runs of the new ones."""
    old, new = ([dim for dim, n in enumerate(each) if not is_one(n)] for each in (x.sizes, sizes))
    runs: list[tuple[list[int], list[int]]] = []
    while old and new:
        theirs, ours = [old.pop(0)], [new.pop(0)]
        while not call.known(
            (had := math.prod(x.sizes[d] for d in theirs))
            == (has := math.prod(sizes[d] for d in ours))
        ):
            grows = call.known(had % has == 0) or not (
                call.known(has % had == 0) or call.known(had < has)
            )
            run, rest = (ours, new) if (grows and new) or not old else (theirs, old)
            if not rest:
                raise call.refusal("its sizes cannot be matched with its operand's")
            run.append(rest.pop(0))
        runs.append((theirs, ours))

    def move(context: Context, index: Index) -> Index:
        found = [context.zero] * len(x.sizes)
        for theirs, ours in runs:
            strides = contiguous_strides([sizes[dim] for dim in ours])
            flat = context.offset(tuple(index[dim] for dim in ours), strides)
            merged = [x.sizes[dim] for dim in theirs]
            parts = unflattened(context.space, flat, merged, call.name) if theirs[1:] else [flat]
            for dim, part in zip(theirs, parts, strict=True):
                found[dim] = part
        return tuple(found)

    return reindexed(x, sizes, move, moves=False)


@RULES.of("permute", "transpose", "t")
def _permute(call: AtenCall) -> list[Lazy]:
    rank = len(call.sizes)
    order = [dim % rank for dim in call.args.get("dims", range(rank))]
    if "dims" not in call.args and rank > 1:
        a, b = call.args.get("dim0", 0), call.args.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    back = [order.index(dim) for dim in range(rank)]
    return [reindexed(call.first, call.sizes, lambda _, index: tuple(index[d] for d in back))]


def window(x: Lazy, sizes: Sequence[int], dim: int, start: int, step: int = 1) -> Lazy:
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
    return [window(x, call.sizes, dim, start, call.args.get("step", 1))]


@RULES.of("split", "split_with_sizes", "chunk", "unbind")
def _split(call: AtenCall) -> list[Lazy]:
    x = call.first
    dim = call.args["dim"] % len(x.sizes)
    widths = [1 if call.name == "unbind" else sizes[dim] for sizes, _ in call.results]
    starts = itertools.accumulate(widths, initial=0)
    return [window(x, sizes, dim, at) for (sizes, _), at in zip(call.results, starts, strict=False)]
