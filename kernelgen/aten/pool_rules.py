"""The rules for max pooling over small windows, which read each place of a window in turn."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import torch

from truefold.kernelgen.aten.index_rules import is_within
from truefold.kernelgen.aten.lazy import MAX_PATHS, Context, History, Lazy
from truefold.kernelgen.aten.rules import AtenCall, Rules
from truefold.kernelgen.ir.expression import (
    COMPUTE_TYPES,
    Node,
    apply,
    cast,
    const,
    is_nan,
    settled,
    where,
)
from truefold.kernelgen.ir.indexing import Coordinate, Index
from truefold.kernelgen.ir.opcodes import Op

RULES, BACKWARD = Rules(), Rules()


class _Window(NamedTuple):
    """Along one dim."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def overlaps(self) -> int:
        """How many windows can hold one element."""
        return (self.size - 1) * self.dilation // self.stride + 1


def _windows(call: AtenCall) -> list[_Window]:
    size = call.args["kernel_size"]
    given = (size, call.args["stride"] or size, call.args["padding"], call.args["dilation"])
    pairs = [[each] if isinstance(each, int) else each for each in given]
    windows = [_Window(*(pair[end] for pair in pairs)) for end in (0, -1)]
    if not all(isinstance(number, int) for window in windows for number in window):
        raise call.refusal("its window is not a constant")
    if math.prod(max(each.size, each.overlaps) for each in windows) > MAX_PATHS:
        raise call.refusal(f"its window has more than {MAX_PATHS} places")
    if not call.dtype.is_floating_point:
        raise call.refusal("it pools integers")
    return windows


def _place(context: Context, row: Coordinate, column: Coordinate, image: Lazy) -> Node:
    """An element's index in its image, as pooling gives it."""
    place = (row.scaled(image.sizes[-1]) + column).position(context.space)
    return cast(place, _counter(context, image))


def _counter(context: Context, image: Lazy) -> torch.dtype:
    return context.space.counter(math.prod(image.sizes[-2:]))


@RULES.of("max_pool2d", "max_pool2d_with_indices")
def _max_pool(call: AtenCall) -> list[Lazy]:
    """As in torch, the first maximum wins, or the last NaN."""
    x, windows = call.first, _windows(call)

    def reads(context: Context, at: Coordinate, window: _Window, size: int) -> list[Coordinate]:
        shifts = (step * window.dilation - window.padding for step in range(window.size))
        moved = (at.scaled(window.stride, shift) for shift in shifts)
        tested = ((each, is_within(context, each, 0, size)) for each in moved)
        return [each if ok is True else each.only_if(ok) for each, ok in tested if ok is not False]

    def element(result: int, context: Context, index: Index) -> Node:
        along = map(functools.partial(reads, context), index[-2:], windows, x.sizes[-2:])
        spots = [
            (
                (row + column).valid or const(True, torch.bool),
                _place(context, row, column, x),
                settled(context.element(x, (*index[:-2], row, column))),
            )
            for row, column in itertools.product(*along)
        ]
        best, place = const(-torch.inf, COMPUTE_TYPES[x.dtype]), const(0, _counter(context, x))
        for inside, here, _ in reversed(spots):
            place = where(inside, here, place)
        for inside, here, value in spots:
            wins = inside & ((value > best) | is_nan(value))
            best, place = where(wins, value, best), where(wins, here, place)
        return cast(place, torch.int64) if result else apply(Op.OPAQUE, best)

    places = range(math.prod(each.size for each in windows))
    history = History.of([x.history.moved() for _ in places], discontinuous=x.is_computed_float)
    return [
        Lazy(tuple(sizes), dtype, functools.partial(element, number), history)
        for number, (sizes, dtype) in enumerate(call.results)
    ]


@BACKWARD.of("max_pool2d_with_indices_backward")
def _max_pool_backward(call: AtenCall) -> list[Lazy]:
    """Each element gathers from the windows that hold it, so there is no scatter."""
    grad, x, winners = (call.args[name] for name in ("grad_output", "self", "indices"))
    windows = _windows(call)

    def holders(context: Context, at: Coordinate, window: _Window, count: int) -> list[Coordinate]:
        last = apply(Op.QUOTIENT, at.position(context.space) + window.padding, window.stride)
        limit = context.number(count, last.dtype)
        numbers = (last - back for back in reversed(range(window.overlaps)))
        return [at.at(each, count).only_if((each >= 0) & (each < limit)) for each in numbers]

    def element(context: Context, index: Index) -> Node:
        total, here = const(0, COMPUTE_TYPES[x.dtype]), _place(context, index[-2], index[-1], x)
        along = map(functools.partial(holders, context), index[-2:], windows, grad.sizes[-2:])
        for row, column in itertools.product(*along):
            own, inside = (*index[:-2], row, column), (row + column).valid
            assert inside is not None
            won = inside & cast(context.element(winners, own), here.dtype).eq(here)
            total += where(won, settled(context.element(grad, own)), 0)
        return apply(Op.OPAQUE, total)

    places = range(math.prod(each.overlaps for each in windows))
    history = History.of([each.history.moved() for each in (grad, winners) for _ in places])
    return [Lazy(call.sizes, call.dtype, element, history)]
