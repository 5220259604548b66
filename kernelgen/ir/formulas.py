"""torch's reductions, each as an expression of one element `x` and folds over its row."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from truefold.kernelgen.ir import monoids
from truefold.kernelgen.ir.computation import Computation
from truefold.kernelgen.ir.expression import Node, apply, cast, is_inf, where
from truefold.kernelgen.ir.monoids import Reduction, State
from truefold.kernelgen.ir.opcodes import Op


@dataclass(frozen=True)
class Row:
    """What a formula reduces over: some of a computation's axes, or none."""

    computation: Computation
    axes: tuple[int, ...]

    @property
    def serial(self) -> bool:
        return self.computation.serial in self.axes

    @property
    def length(self) -> int:
        return math.prod(self.computation.sizes[axis] for axis in self.axes)

    def position(self) -> Node:
        """An element's logical index in its row, in whatever order memory is walked."""
        return self.computation.iota(self.computation.strides_over(self.axes))

    def count(self, dtype: torch.dtype) -> Node:
        """The row's length, as a value."""
        counter = self.computation.counter(self.length)
        return cast(self.computation.number(self.length, counter), dtype)

    def fold(self, reduction: Reduction, *values: Node) -> State:
        if not self.axes:
            return reduction.of_one(*values)
        return reduction.over(self.axes, *values, serial=self.serial)


def total(row: Row, x: Node) -> Node:
    if x.dtype is torch.int64 and x.op is Op.WHERE and x is cast(x.args[0], torch.int64):
        x = cast(x.args[0], row.computation.counter(row.length))  # A count needs no 64-bit adds.
        return cast(row.fold(monoids.total(x.dtype), x)[0], torch.int64)
    return row.fold(monoids.total(x.dtype), x)[0]


def mean(row: Row, x: Node) -> Node:
    return total(row, x) / row.count(x.dtype)


def product(row: Row, x: Node) -> Node:
    return row.fold(monoids.product(x.dtype), x)[0]


def bound(row: Row, x: Node, largest: bool, nan_ties: bool = False) -> Node:
    """amax, or amin. On bools, these are any and all."""
    value = _as_number(x)
    return cast(row.fold(monoids.bound(value.dtype, largest, nan_ties), value)[0], x.dtype)


def extremum(row: Row, x: Node, largest: bool) -> tuple[Node, Node]:
    """max, or min: the value and its index."""
    value, position = _as_number(x), row.position()
    best, index = row.fold(monoids.extremum(value.dtype, position.dtype, largest), value, position)
    return cast(best, x.dtype), cast(index, torch.int64)


def count_nonzero(row: Row, x: Node) -> Node:
    return total(row, cast(cast(x, torch.bool), torch.int64))


def variance(row: Row, x: Node, correction: float) -> Node:
    freedom = row.count(x.dtype) - row.computation.number(correction, x.dtype)
    return row.fold(monoids.moments(x.dtype), x)[0] / apply(Op.FMAX, freedom, 0)


def mean_beside_variance(row: Row, x: Node) -> Node:
    _, anchor, offset = row.fold(monoids.moments(x.dtype), x)
    return anchor + offset if row.axes else x + row.computation.number(0, x.dtype)  # Never -0.0.


def logsumexp(row: Row, x: Node) -> Node:
    _, shift, summed = row.fold(monoids.exponentials(x.dtype), x)
    return apply(Op.LOG, summed) + shift


def softmax_terms(row: Row, x: Node) -> tuple[Node, Node]:
    """The shift, and the sum of `exp(x - shift)`. An infinite peak makes all the row NaN."""
    peak, shift, summed = row.fold(monoids.exponentials(x.dtype), x)
    return shift, where(is_inf(peak), torch.nan, summed)


def softmax(row: Row, x: Node) -> Node:
    shift, summed = softmax_terms(row, x)
    return apply(Op.FAST_EXP, x - shift) * apply(Op.FAST_DIV, 1, summed)


def log_softmax(row: Row, x: Node) -> Node:
    shift, summed = softmax_terms(row, x)
    return (x - shift) - apply(Op.LOG, summed)


def vector_norm(row: Row, x: Node, order: float) -> Node:
    size = apply(Op.ABS, x)
    if order == 2:
        return apply(Op.NORM_SQRT, total(row, x * x))
    if order == 1:
        return total(row, size)
    if order == 0:
        return cast(count_nonzero(row, x), x.dtype)
    if math.isinf(order):
        return bound(row, size, largest=order > 0, nan_ties=True)
    power, root = (row.computation.number(each, x.dtype) for each in (order, 1 / order))
    return apply(Op.NORM_POW, total(row, apply(Op.NORM_POW, size, power)), root)


def _as_number(x: Node) -> Node:
    return cast(x, torch.int32) if x.dtype is torch.bool else x
