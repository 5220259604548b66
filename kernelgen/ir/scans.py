"""What a scan is, and torch's five, each with its gradient.

A scan gives, at each element, the state of all the elements up to it. It asks less of a
`Reduction` than a fold does: `combine_in_order` need only be associative. Where there is a
`combine` too, the order does not matter, and a kernel finds a total more cheaply.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from truefold.kernelgen.ir.computation import Axes, Computation
from truefold.kernelgen.ir.expression import Node, apply, bitcast, cast, const, is_nan, node, where
from truefold.kernelgen.ir.monoids import Combine, Reduction, State, extreme, fields_of
from truefold.kernelgen.ir.opcodes import Op

_ONE_BITS = 0x3F800000
_SQRT_HALF_BITS = 0x3F3504F3


class Scan(NamedTuple):
    """The detail of a scan. Its arguments are an element's state, then its index in the row.

    That index orders the `axes`, and makes the scan vary along them even if its elements do not.
    """

    reduction: Reduction
    axes: Axes
    reverse: bool


@dataclass(frozen=True)
class Along:
    """What a scan runs along: some of a computation's axes, outermost first, or none.

    Attributes:
        start: The index, in the scanned tensor, of the first element visited. If it is negative,
            the tensor starts later, and what comes before counts for nothing.
    """

    space: Computation
    axes: tuple[int, ...]
    reverse: bool = False
    start: int = 0

    @property
    def length(self) -> int:
        return math.prod(self.space.sizes[axis] for axis in self.axes)

    def turned(self) -> Along:
        return Along(self.space, self.axes, not self.reverse)

    def index(self) -> Node:
        """An element's index along the axes."""
        return self.space.iota(self.space.strides_over(self.axes))

    def position(self) -> Node:
        """An element's index in the scanned tensor, which grows as the scan goes on."""
        index = self.index()
        if self.reverse:
            return self.space.number(self.start + self.length - 1, index.dtype) - index
        if self.space.known(self.start == 0):
            return index
        return index + self.space.number(self.start, index.dtype)

    def scan(self, reduction: Reduction, *values: Node) -> State:
        """The results at each element."""
        state, axes = reduction.lift(*values), self.space.real(self.axes)
        if not axes:
            return reduction.finalize(*state)
        if not self.space.known(self.start == 0):
            begun = self.position() >= 0
            state = _either(begun, state, reduction.identity)
        detail = Scan(reduction, axes, self.reverse)
        scanned = node(Op.SCAN, (*state, self.index()), state[0].dtype, detail)
        return reduction.finalize(*reached(scanned))


def is_scan(value: Node) -> bool:
    return value.op is Op.SCAN


def reached(scan: Node) -> State:
    """The state that `scan` has reached, at each element."""
    return fields_of(scan)[:-1]


def in_order(reduction: Reduction) -> Combine:
    """Two states as one, the first having the earlier elements."""
    combine = reduction.combine_in_order or reduction.combine
    assert combine
    return combine


@functools.cache
def exclusive(reduction: Reduction) -> Reduction:
    """Takes states of `reduction`, and gives at each the state of those before it.

    A run keeps its state without its last element, and with it. So no inverse is needed.
    """
    count, combine = len(reduction.fields), in_order(reduction)
    return Reduction(
        f"{reduction.name}_before",
        (*(f"{field}_before" for field in reduction.fields), *reduction.fields),
        reduction.identity * 2,
        lift=lambda *state: (*reduction.identity, *state),
        combine_in_order=lambda a, b: (
            *combine(a[count:], b[:count]),
            *combine(a[count:], b[count:]),
        ),
        finalize=lambda *state: state[:count],
    )


def cumsum(along: Along, x: Node) -> State:
    if x.dtype is torch.int64 and x.op is Op.WHERE and x is cast(x.args[0], torch.int64):
        count = cast(x.args[0], along.space.counter(along.length))  # It needs no 64-bit adds.
        return (cast(along.scan(_sums(count.dtype), count)[0], torch.int64),)
    return along.scan(_sums(x.dtype), x)


def cumprod(along: Along, x: Node) -> State:
    return along.scan(products(x.dtype), x)


def cumulative_extremum(along: Along, x: Node, largest: bool) -> State:
    """cummax, or cummin: the values and their indices."""
    value, position = cast(x, torch.int32) if x.dtype is torch.bool else x, along.position()
    records = _records(value.dtype, position.dtype, largest)
    best, index = along.scan(records, value, position)
    return cast(best, x.dtype), cast(index, torch.int64)


def logcumsumexp(along: Along, x: Node) -> State:
    return along.scan(_log_sums(x.dtype), x)


def known_gradient(along: Along, scan: Node, grad: Node) -> Node | None:
    """That of the scanned value, from the first field's, if there is a formula for this scan."""
    reduction, (x, *others) = scan.detail.reduction, scan.args
    results = reduction.finalize(*reached(scan))
    if reduction is _sums(x.dtype):
        return sum_gradient(along, grad)
    if reduction is products(x.dtype):
        return product_gradient(along, grad, x)
    if reduction is _log_sums(x.dtype):
        return log_sum_gradient(along, grad, x, results[0])
    ranks = others[0].dtype in (torch.int32, torch.int64)
    if ranks and any(reduction is _records(x.dtype, others[0].dtype, up) for up in (True, False)):
        return extremum_gradient(along, grad, others[0], results[1])
    return None


def sum_gradient(along: Along, grad: Node) -> Node:
    return cumsum(along.turned(), grad)[0]


def product_gradient(along: Along, grad: Node, x: Node) -> Node:
    """As in torch, a zero hides whatever lies beyond it, an infinity too."""
    (before,) = along.scan(exclusive(products(x.dtype)), x)
    later, _ = along.turned().scan(exclusive(_discounted_sums(x.dtype)), _absorbing(x, grad), x)
    # Past a zero, `before` is zero until an infinity makes it NaN.
    (zeros,) = along.scan(exclusive(_sums(torch.int32)), cast(x.eq(0), torch.int32))
    return where(zeros > 0, 0, before * (grad + later))


def _absorbing(factor: Node, value: Node) -> Node:
    return where(factor.eq(0) | value.eq(0), 0, factor * value)


@functools.cache
def _discounted_sums(dtype: torch.dtype) -> Reduction:
    """Each step multiplies the total so far by its factor, and adds its own."""
    return Reduction(
        "discounted",
        ("total", "factor"),
        (const(0, dtype), const(1, dtype)),
        combine_in_order=lambda a, b: (_absorbing(b[1], a[0]) + b[0], _absorbing(b[1], a[1])),
    )


def extremum_gradient(along: Along, grad: Node, position: Node, index: Node) -> Node:
    """A record gets the gradients of the run in which it stands, so nothing is scattered."""
    index = cast(index, position.dtype)
    total, _ = along.turned().scan(_runs(grad.dtype, index.dtype), grad, index)
    return where(index.eq(position), total, 0)


def log_sum_gradient(along: Along, grad: Node, x: Node, result: Node) -> Node:
    """The sum of `grad * exp(x - result)`, over this result and the later ones."""
    grad = where(is_nan(grad), 0, grad)  # torch sums the positive and the negative ones apart.
    scale, total = along.turned().scan(_scaled_sums(grad.dtype), -result, grad)
    return total * apply(Op.EXP, x + scale)


@functools.cache
def _sums(dtype: torch.dtype) -> Reduction:
    return Reduction(
        "sum",
        ("total",),
        (const(0, dtype),),
        combine=lambda a, b: (a[0] + b[0],),
        fold=lambda state, members: (members.across("add", state[0]),),
    )


@functools.cache
def products(dtype: torch.dtype) -> Reduction:
    """Kept in order: of 2, 1/2, 2, 1/2 and so on, every other element would overflow."""
    return Reduction(
        "product", ("product",), (const(1, dtype),), combine_in_order=lambda a, b: (a[0] * b[0],)
    )


@functools.cache
def _records(dtype: torch.dtype, index_dtype: torch.dtype, largest: bool) -> Reduction:
    """The largest or smallest value so far, and its index. NaN wins, then the highest index."""

    def matches(a: State, b: State) -> Node:
        return (a[0] >= b[0] if largest else a[0] <= b[0]) | is_nan(a[0])

    ordered = Reduction(
        "cummax" if largest else "cummin",
        ("best", "index"),
        (extreme(dtype, not largest), const(-1, index_dtype)),
        combine_in_order=lambda a, b: _either(matches(b, a) & (b[1] >= 0), b, a),
    )
    return dataclasses.replace(
        ordered,
        combine=lambda a, b: _either(matches(b, a) & (~matches(a, b) | (b[1] > a[1])), b, a),
    )


@functools.cache
def _runs(dtype: torch.dtype, key_dtype: torch.dtype) -> Reduction:
    """The sum over the latest run of one key. Keys are not negative, and none comes back."""

    def combine(a: State, b: State) -> State:
        goes_on = a[1].eq(b[1]) | (b[1] < 0)
        return _either(goes_on, (a[0] + b[0], a[1]), b)

    identity = const(0, dtype), const(-1, key_dtype)
    return Reduction("runs", ("total", "key"), identity, combine_in_order=combine)


@functools.cache
def _log_sums(dtype: torch.dtype) -> Reduction:
    """The peak, and the sum of `exp(x - peak)` over the other elements.

    A combine then costs one exponential and no logarithm, and a tiny rest is not lost beside 1.
    """

    def combine(a: State, b: State) -> State:
        peak, high, low, shrink = _by_scale(a, b)
        return peak, high + (low + 1) * shrink

    return Reduction(
        "log_sum",
        ("peak", "rest"),
        (extreme(dtype, False), const(0, dtype)),
        lift=lambda x: (x, const(0, dtype)),
        combine=combine,
        # The peak's gradient is then the result's, which is what `log_sum_gradient` takes.
        finalize=lambda peak, rest: (peak + _log1p(apply(Op.DETACH, rest)),),
    )


def _log1p(x: Node) -> Node:
    """For a finite `x` that is not negative. libdevice's has a branch for the others."""
    if x.dtype is not torch.float32:
        return apply(Op.LOG1P, x)
    # 1 + x is 2**e * (1 + near), within a factor of sqrt(2) of 2**e. This is e in a float's bits.
    exponent = (bitcast(x + 1, torch.int32) - _SQRT_HALF_BITS) & -(1 << 23)
    scale = bitcast(const(_ONE_BITS, torch.int32) - exponent, torch.float32)
    near = x * scale + (scale - 1)
    # log(1 + near) is 2 * atanh(ratio), and 2 * ratio is near - near * ratio.
    ratio = near * apply(Op.FLUSHED_RECIPROCAL, near + 2)
    square = ratio * ratio
    series = square * (square * (square * (square * (2 / 9) + 2 / 7) + 2 / 5) + 2 / 3)
    return cast(exponent, x.dtype) * (math.log(2) / (1 << 23)) + (near + ratio * (series - near))


@functools.cache
def _scaled_sums(dtype: torch.dtype) -> Reduction:
    """A sum of any sign, as `total * exp(scale)`."""

    def combine(a: State, b: State) -> State:
        scale, high, low, shrink = _by_scale(a, b)
        return scale, high + low * shrink

    identity = extreme(dtype, False), const(0, dtype)
    return Reduction("scaled_sum", ("scale", "total"), identity, combine=combine)


def _by_scale(a: State, b: State) -> State:
    """The higher scale, the sum that has it, the other sum, and `exp` of the gap between them."""
    high, low = _either(a[0] > b[0], (a[1], b[1]), (b[1], a[1]))
    gap = where(a[0].eq(b[0]), 0, -apply(Op.ABS, a[0] - b[0]))  # inf - inf would be NaN.
    return apply(Op.MAXIMUM, a[0], b[0]), high, low, apply(Op.FLUSHED_EXP, gap)


def _either(test: Node, a: State, b: State) -> State:
    return tuple(where(test, *pair) for pair in zip(a, b, strict=True))
