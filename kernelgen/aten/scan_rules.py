"""The rules for scans, and for `flip`, by which autograd turns one round."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from truefold.kernelgen.aten.catalog import SCANS
from truefold.kernelgen.aten.lazy import Context, History, Lazy, reindexed
from truefold.kernelgen.aten.rules import AtenCall, Result, Rules
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir.computation import Computation, is_one
from truefold.kernelgen.ir.expression import Node, convert, settled, walk
from truefold.kernelgen.ir.indexing import Coordinate, Index
from truefold.kernelgen.ir.scan_gradients import outermost_first
from truefold.kernelgen.ir.scans import Along
from truefold.kernelgen.ir.stages import is_serial

RULES = Rules()
FLIP = Rules()


def scanned(
    name: str,
    operands: Sequence[Lazy],
    dim: int,
    formula: Callable[..., Sequence[Node]],
    results: Sequence[Result],
    discontinuous: bool = False,
) -> list[Lazy]:
    """The results of `formula(along, *elements)`. Operands are broadcast to the results' sizes."""
    sizes = tuple(results[0][0])

    def element(number: int, context: Context, index: Index) -> Node:
        along = Along(context.space, ())
        if sizes and not is_one(sizes[dim]):
            along, index = _along(name, context.space, index, dim, sizes[dim])
        values = [settled(context.element(each, index)) for each in operands]
        if any(map(is_serial, walk(values))):
            raise NotFusable(f"cannot fuse {name}: it stands between two reductions")
        return formula(along, *values)[number]

    jumps = discontinuous and any(each.is_computed_float for each in operands)
    history = History.of([each.history for each in operands], discontinuous=jumps)
    history = dataclasses.replace(history, stages=history.stages + 1, scanned=True)
    return [
        Lazy(sizes, dtype, functools.partial(element, number), history)
        for number, (_, dtype) in enumerate(results)
    ]


def flipped(x: Lazy, dims: Sequence[int]) -> Lazy:
    def move(context: Context, index: Index) -> Index:
        return tuple(
            at.scaled(-1, x.sizes[dim] - 1) if dim in dims else at for dim, at in enumerate(index)
        )

    view = reindexed(x, x.sizes, move)
    return dataclasses.replace(view, history=History.of([view.history]))


@FLIP.of("flip")
def _flip(call: AtenCall) -> list[Lazy]:
    return [flipped(call.first, [dim % max(len(call.sizes), 1) for dim in call.args["dims"]])]


@RULES.of(*SCANS)
def _scan(call: AtenCall) -> list[Lazy]:
    x, dim, operation = call.first, call.args["dim"], SCANS[call.name]
    rank = max(len(x.sizes), 1)
    if not -rank <= dim < rank:
        raise call.refusal(f"dim is {dim}, for a tensor of {len(x.sizes)} dims")
    if any(call.known(size == 0) for size in x.sizes):
        raise call.refusal("it scans an empty tensor")
    floats = operation.inputs == "float"
    if (floats and not x.dtype.is_floating_point) or (
        operation.promotes and call.dtype is torch.bool
    ):
        raise call.refusal(f"there is no kernel for {call.dtype}")

    def formula(along: Along, value: Node) -> Sequence[Node]:
        assert operation.scan
        value = value if call.dtype is x.dtype else convert(value, call.dtype)
        found = operation.scan(along, value)
        if call.name == "cumsum" and value.is_float:
            return [found[0] + along.space.number(0.0, call.dtype)]  # torch's starts from +0.
        return found

    jumps = len(call.results) > 1 or not call.dtype.is_floating_point
    return scanned(call.name, [x], dim % rank, formula, call.results, jumps)


def _along(name: str, space: Computation, index: Index, dim: int, size: int) -> tuple[Along, Index]:
    """The walk that reaches a scan's result at `index`, and the index of its elements there.

    It must visit all the elements before that one, so it starts at the first, or earlier.
    """
    at, known = index[dim], space.known
    axes = space.moving(at.steps)
    reverse = any(known(at.steps[axis] < 0) for axis in axes)
    steps = [-step if reverse else step for step in at.steps]
    along = Along(space, outermost_first(space, axes, steps), reverse)
    start = at.offset - (along.length - 1) if reverse else at.offset
    others = (each for d, each in enumerate(index) if d != dim)
    if (
        at.terms
        or not known(start <= 0)
        or not all(
            known(a == b) for a, b in zip(steps, space.strides_over(along.axes), strict=True)
        )
        or any(axes & _all_axes(space, each) for each in others)
    ):
        raise NotFusable(
            f"cannot fuse {name}: its result is not read in order, from the start of dim {dim}"
        )
    along, own = dataclasses.replace(along, start=start), Coordinate(at.steps, at.offset)
    if not (known(start == 0) and known(along.length <= size)):
        position = along.position()
        own = own.only_if((position >= 0) & (position < space.number(size, position.dtype)))
    return along, (*index[:dim], own, *index[dim + 1 :])


def _all_axes(space: Computation, at: Coordinate) -> frozenset[int]:
    """Those along which it moves, or stops being valid."""
    return at.axes(space) | (space.axes_under([at.valid])[at.valid] if at.valid else frozenset())
