"""The rules for operators that move elements: gathers, concatenations and padding."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from truefold.kernelgen.aten.lazy import Context, History, Lazy, marked, reindexed
from truefold.kernelgen.aten.pointwise_rules import choice, operand
from truefold.kernelgen.aten.rules import AtenCall, Rules
from truefold.kernelgen.aten.view_rules import reshaped, window
from truefold.kernelgen.ir.expression import Node, apply, cast, const, settled, where
from truefold.kernelgen.ir.indexing import Coordinate, Index
from truefold.kernelgen.ir.opcodes import Op

RULES = Rules()

# For each dim of a gathered tensor: the result's dim that walks it, or a tensor of indices with
# the result's dims that it is read along.
_Pick = int | tuple[Lazy, slice]
# Tensors, each with where it starts along some dims.
_Pieces = Sequence[tuple[Lazy, dict[int, int]]]


def _gathered(call: AtenCall, x: Lazy, picks: Sequence[_Pick], wraps: bool = False) -> Lazy:
    """An index out of range reads nothing, and gives NaN, or 0 where the type has none."""
    indices = [pick[0] for pick in picks if not isinstance(pick, int)]
    if any(each.dtype not in (torch.int32, torch.int64) for each in indices):
        raise call.refusal("with a mask for an index, the result's size depends on data")
    if any(call.known(size == 0) for size in x.sizes):
        raise call.refusal("it indexes an empty tensor")
    if x.is_reduced(call.known) and call.known(math.prod(call.sizes) >= math.prod(x.sizes)):
        raise call.refusal("a reduction is cheaper to store than to make anew for each index")

    def element(context: Context, index: Index) -> Node:
        own, inside = [], const(True, torch.bool)
        for pick, size in zip(picks, x.sizes, strict=True):
            if isinstance(pick, int):
                own.append(index[pick])
                continue
            chosen = cast(context.element(pick[0], index[pick[1]]), torch.int64)
            length = context.number(size, torch.int64)
            chosen = where(chosen < 0, chosen + length, chosen) if wraps else chosen
            valid = (chosen >= 0) & (chosen < length)
            own.append(context.zero.at(chosen, size).only_if(valid))
            inside &= valid
        value = context.element(x, tuple(own))
        if value.dtype is torch.bool:
            return value & inside
        return where(inside, settled(value), torch.nan if value.is_float else 0)

    history = History.of([x.history.moved(), *(each.history for each in indices)])
    found = Lazy(call.sizes, call.dtype, element, history)
    in_torch = any(call.args.get(name) for name in ("sparse", "sparse_grad", "scale_grad_by_freq"))
    return marked(found, Op.OPAQUE) if in_torch else found


@RULES.of("gather")
def _gather(call: AtenCall) -> list[Lazy]:
    x, index = call.first, call.args["index"]
    if not x.sizes or not index.sizes:
        raise call.refusal("a tensor has no dims")
    picks: list[_Pick] = list(range(len(x.sizes)))
    picks[call.args["dim"]] = (index, slice(None))
    return [_gathered(call, x, picks)]


@RULES.of("index_select")
def _index_select(call: AtenCall) -> list[Lazy]:
    x = call.first
    if not x.sizes:
        raise call.refusal("the tensor has no dims")
    dim = call.args["dim"] % len(x.sizes)
    picks: list[_Pick] = list(range(len(x.sizes)))
    picks[dim] = (call.args["index"], slice(dim, dim + 1))
    return [_gathered(call, x, picks)]


@RULES.of("index")
def _index(call: AtenCall) -> list[Lazy]:
    x = call.first
    given = [*call.args["indices"], *[None] * len(x.sizes)][: len(x.sizes)]
    dims = [dim for dim, each in enumerate(given) if each is not None]
    rank = len(call.sizes) - (len(x.sizes) - len(dims))
    # As in NumPy, the indices' dims go first unless the indexed ones are neighbours.
    start = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    call.check_broadcast(
        [each for each in given if each is not None], call.sizes[start : start + rank]
    )
    others = (dim for dim in range(len(call.sizes)) if not start <= dim < start + rank)
    picks = [next(others) if each is None else (each, slice(start, start + rank)) for each in given]
    return [_gathered(call, x, picks, wraps=True)]


@RULES.of("embedding")
def _embedding(call: AtenCall) -> list[Lazy]:
    table, tokens, padding = call.first, call.args["indices"], call.args["padding_idx"]
    rows = _gathered(call, table, [(tokens, slice(-1)), len(tokens.sizes)])
    if call.known(padding < 0) or not call.dtype.is_floating_point:
        return [rows]

    def element(context: Context, index: Index) -> Node:
        token = cast(context.element(tokens, index[:-1]), torch.int64)
        value = context.element(rows, index)
        return where(token.eq(context.number(padding, torch.int64)), apply(Op.DETACH, value), value)

    return [dataclasses.replace(rows, element=element)]


def _overlaid(call: AtenCall, base: Any, pieces: _Pieces) -> Lazy:
    """`base`, with each piece laid over it from its starts along some dims. None is no base."""

    def element(context: Context, index: Index) -> Node:
        result = None if base is None else choice(context, index, base, call.dtype)
        for piece, starts in pieces:
            own, inside = list(index), const(True, torch.bool)
            for dim, start in starts.items():
                here = is_within(context, index[dim], start, start + piece.sizes[dim])
                own[dim] = index[dim].scaled(1, -start)
                if here is False:
                    break
                if here is not True:
                    own[dim], inside = own[dim].only_if(here), inside & here
            else:
                value = settled(operand(context, tuple(own), piece, call.dtype))
                result = value if result is None else _either(inside, value, result)
        # Outside its place a piece is undefined, and zero times that may be NaN.
        return apply(Op.OPAQUE, result or choice(context, index, 0, call.dtype))

    under = [base.history] if isinstance(base, Lazy) else []
    seams = History(seams=frozenset(_seams(call.sizes, pieces)))
    history = History.of([*under, seams, *(piece.history.moved() for piece, _ in pieces)])
    return Lazy(call.sizes, call.dtype, element, history)


def _seams(sizes: Sequence[int], pieces: _Pieces) -> Iterator[tuple[int, int]]:
    for piece, starts in pieces:
        numbers = (sizes[-1], piece.sizes[-1], starts.get(len(sizes) - 1))
        if all(isinstance(each, int) for each in numbers):
            yield sizes[-1], math.gcd(*numbers)  # type: ignore[arg-type]


def is_within(context: Context, at: Coordinate, start: int, end: int) -> Node | bool:
    """A bool, if that is the answer at every point of the space."""
    space = context.space
    if not at.terms and all(space.known(step >= 0) for step in at.steps):
        first, last = at.offset, at.offset + space.span(at.steps, 0)
        if space.known(last < start) or space.known(first >= end):
            return False
        if space.known(first >= start) and space.known(last < end):
            return True
    position = at.position(space)
    bound = functools.partial(_bound, context, position)
    return ~(position < bound(start)) & (position < bound(end))


def _bound(context: Context, position: Node, number: int) -> Node | int:
    """One that is written out lets the compiler see that vectors do not straddle it."""
    return number if isinstance(number, int) else context.number(number, position.dtype)


def _either(test: Node, a: Node, b: Node) -> Node:
    return (test & a) | (~test & b) if a.dtype is torch.bool else where(test, a, b)


def _is_empty(call: AtenCall, x: Lazy) -> bool:
    return any(call.known(size == 0) for size in x.sizes)


def _joined(call: AtenCall, tensors: Sequence[Lazy], dim: int) -> Lazy:
    pieces = [each for each in tensors if not _is_empty(call, each)]
    starts = itertools.accumulate((piece.sizes[dim] for piece in pieces), initial=0)
    return _overlaid(call, None, [(p, {dim: at}) for p, at in zip(pieces, starts, strict=False)])


@RULES.of("cat")
def _cat(call: AtenCall) -> list[Lazy]:
    return [_joined(call, call.first, call.args["dim"] % len(call.sizes))]


@RULES.of("stack")
def _stack(call: AtenCall) -> list[Lazy]:
    dim = call.args["dim"] % len(call.sizes)
    sizes = [1 if d == dim else size for d, size in enumerate(call.sizes)]
    return [_joined(call, [reshaped(call, each, sizes) for each in call.first], dim)]


@RULES.of("roll")
def _roll(call: AtenCall) -> list[Lazy]:
    x = call.first
    if not call.args["dims"] or not x.sizes or _is_empty(call, x):
        raise call.refusal("it rolls a flattened or an empty tensor")
    for shift, dim in zip(call.args["shifts"], call.args["dims"], strict=True):
        dim, size = dim % len(x.sizes), x.sizes[dim]
        cut = size - shift % size
        halves = [
            window(x, [length if d == dim else n for d, n in enumerate(x.sizes)], dim, start)
            for start, length in ((cut, size - cut), (0, cut))
        ]
        x = _joined(call, halves, dim)
    return [x]


@RULES.of("constant_pad_nd", "pad")
def _pad(call: AtenCall) -> list[Lazy]:
    if call.args.get("mode", "constant") != "constant":
        raise call.refusal(f"it pads in {call.args['mode']} mode")
    x, widths, value = call.first, call.args["pad"], call.args["value"]
    dims = range(len(x.sizes) - 1, -1, -1)
    starts = {
        dim: before
        for dim, before, after in zip(dims, widths[::2], widths[1::2], strict=False)
        if not (call.known(before == 0) and call.known(after == 0))
    }
    pieces = [] if _is_empty(call, x) else [(x, starts)]
    return [_overlaid(call, 0 if value is None else value, pieces)]


@RULES.of("slice_backward", "select_backward", "slice_scatter", "select_scatter")
def _put_back(call: AtenCall) -> list[Lazy]:
    piece, base = (call.args["src"], call.first) if "src" in call.args else (call.first, 0)
    dim, start = call.args["dim"] % len(call.sizes), call.args.get("index", call.args.get("start"))
    if not call.known(call.args.get("step", 1) == 1):
        raise call.refusal("its step is not 1")
    start = 0 if start is None else start
    if start < 0:
        start = max(start + call.sizes[dim], 0)
    if "index" in call.args:
        piece = reshaped(call, piece, [1 if d == dim else n for d, n in enumerate(call.sizes)])
    return [_overlaid(call, base, [] if _is_empty(call, piece) else [(piece, {dim: start})])]


@RULES.of("repeat")
def _repeat(call: AtenCall) -> list[Lazy]:
    x, counts = call.first, call.args["repeats"]
    sizes = (*[1] * (len(counts) - len(x.sizes)), *x.sizes)
    pairs = [n for pair in zip(counts, sizes, strict=True) for n in pair]
    copies = reindexed(x, pairs, lambda context, index: index[1::2])
    return [
        dataclasses.replace(
            reshaped(call, copies, call.sizes), history=History.of([copies.history])
        )
    ]
