"""What a reduction is, and the few from which all of torch's are made."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from truefold.kernelgen.ir.expression import (
    Node,
    apply,
    bitcast,
    cast,
    const,
    is_inf,
    is_nan,
    node,
    where,
)
from truefold.kernelgen.ir.opcodes import Op

State = tuple[Node, ...]
Combine = Callable[[State, State], State]
# `max` and `min` may pass over a NaN; `maximum` and `minimum` keep it. `steady_add` gives up the
# last bit to have one value in every thread and every use, which fused products would not.
Across = Literal["add", "steady_add", "max", "min", "maximum", "minimum"]
ACROSS_OPS: dict[Across, Op] = {
    "add": Op.ADD,
    "max": Op.FMAX,
    "min": Op.FMIN,
    "maximum": Op.MAXIMUM,
    "minimum": Op.MINIMUM,
}

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


@dataclass(frozen=True)
class Members:
    """Many states that are about to become one.

    Attributes:
        across: An operation over one value from each member. Every Triton can do these.
        length: The row's length, if the states cover all of it.
    """

    across: Callable[[Across, Node], Node]
    length: Node | None = None


@dataclass(frozen=True, eq=False)
class Reduction:
    """A reduction over tuples. It has `combine`, or `fold`, or both.

    Attributes:
        name: For the generated source.
        fields: A name for each part of the state.
        identity: The state of no elements.
        lift: The state of one element.
        combine: Two states as one. It must be associative and commutative.
        fold: Many states as one, by `Members.across` alone, so that it needs no `tl.reduce`.
        combine_in_order: A cheaper `combine` for when its first state has the earlier elements.
        finalize: The results, from the state of a whole row.
        gradient: That of the first value given to `lift`, from the lifted state, the row's
            state, the gradient of each field, and a function that sums over the row.
        passengers: Fields that padding need not reset, since the others already make it lose.
    """

    name: str
    fields: tuple[str, ...]
    identity: State
    lift: Callable[..., State] = lambda *values: values
    combine: Combine | None = None
    fold: Callable[[State, Members], State] | None = None
    combine_in_order: Combine | None = None
    finalize: Callable[..., State] = lambda *state: state
    gradient: Callable[[State, State, State, Callable[[Node], Node]], Node] | None = None
    passengers: tuple[int, ...] = ()

    def over(self, axes: Iterable[int], *values: Node, serial: bool = False) -> State:
        """The results over these axes of the computation."""
        lifted = self.lift(*values)
        folded = node(Op.FOLD, lifted, lifted[0].dtype, Fold(self, frozenset(axes), serial))
        return self.finalize(*fields_of(folded))

    def of_one(self, *values: Node) -> State:
        """The results over a row of one element."""
        state = self.lift(*values)
        return self.finalize(
            *(state if self.combine or not self.fold else self.fold(state, _ALONE))
        )


class Fold(NamedTuple):
    """The detail of a fold. A `serial` one is a loop within each element of a row."""

    reduction: Reduction
    axes: frozenset[int]
    serial: bool = False


_ALONE = Members(lambda op, value: value)


def fields_of(folded: Node) -> State:
    """The state that a fold ends with."""
    return tuple(node(Op.FIELD, (folded,), arg.dtype, i) for i, arg in enumerate(folded.args))


def extreme(dtype: torch.dtype, largest: bool) -> Node:
    """The largest or the smallest value of `dtype`."""
    if dtype.is_floating_point:
        return const(torch.inf if largest else -torch.inf, dtype)
    return const(torch.iinfo(dtype).max if largest else torch.iinfo(dtype).min, dtype)


def without_last_bit(value: Node) -> Node:
    """Nearly `value`, by way of an integer, through which the compiler fuses nothing."""
    return bitcast(bitcast(value, _BITS[value.dtype]) & ~1, value.dtype)


def sum_of_bits(value: Node, chosen: Node, members: Members) -> Node:
    """The value of the one chosen member. A sum of floats would lose -0.0."""
    bits = bitcast(value, _BITS.get(value.dtype, value.dtype))
    return bitcast(members.across("add", where(chosen, bits, 0)), value.dtype)


@functools.cache
def total(dtype: torch.dtype) -> Reduction:
    return Reduction(
        "sum",
        ("total",),
        (const(0, dtype),),
        fold=lambda state, members: (members.across("add", state[0]),),
        gradient=lambda lifted, state, grads, _: grads[0],
    )


@functools.cache
def product(dtype: torch.dtype) -> Reduction:
    return Reduction(
        "product", ("product",), (const(1, dtype),), combine=lambda a, b: (a[0] * b[0],)
    )


@functools.cache
def bound(dtype: torch.dtype, largest: bool, nan_ties: bool = False) -> Reduction:
    """The largest or smallest value, or NaN if there is one.

    Ties share the gradient. With `nan_ties`, the NaNs of a row count as tied.
    """
    op: Across = "maximum" if largest else "minimum"

    def gradient(
        lifted: State, state: State, grads: State, row_sum: Callable[[Node], Node]
    ) -> Node:
        ties = lifted[0].eq(state[0])
        tied = cast(ties | is_nan(lifted[0]) if nan_ties else ties, dtype)
        return tied * (grads[0] / row_sum(tied))

    return Reduction(
        op,
        ("largest" if largest else "smallest",),
        (extreme(dtype, not largest),),
        fold=lambda state, members: (members.across(op, state[0]),),
        gradient=gradient,
    )


@functools.cache
def extremum(dtype: torch.dtype, index_dtype: torch.dtype, largest: bool) -> Reduction:
    """The largest or smallest value and its index. The first NaN wins, then the lowest index."""
    worst, nowhere = extreme(dtype, not largest), extreme(index_dtype, True)

    def beats(a: Node, b: Node) -> Node:
        # Two comparisons, where the plain way to say it takes three.
        return ~(a <= b if largest else a >= b) & ~is_nan(b)

    def choose(take_b: Node, a: State, b: State) -> State:
        return where(take_b, b[0], a[0]), where(take_b, b[1], a[1])

    def combine(a: State, b: State) -> State:
        return choose(beats(b[0], a[0]) | (~beats(a[0], b[0]) & (b[1] < a[1])), a, b)

    def fold(state: State, members: Members) -> State:
        value, index = state
        best = members.across("max" if largest else "min", value)
        # A NaN's index is made negative, so that one minimum finds either kind of winner.
        rank = where(value.eq(best), index, nowhere)
        rank = where(is_nan(value), index | extreme(index_dtype, False), rank)
        first = members.across("min", rank)
        found = sum_of_bits(value, rank.eq(first), members)
        # Members that hold the identity may share an index, so they cannot be summed.
        return where(best.eq(worst) & (first >= 0), best, found), first & nowhere

    def finalize(best: Node, index: Node) -> State:
        # If nothing beat the identity, every element equals it, and the first one wins.
        return best, where(best.eq(worst), 0, index)

    return Reduction(
        "argmax" if largest else "argmin",
        ("best", "index"),
        (worst, nowhere),
        combine=combine,
        fold=fold,
        combine_in_order=lambda a, b: choose(beats(b[0], a[0]), a, b),
        finalize=finalize,
        gradient=lambda lifted, state, grads, _: where(
            lifted[1].eq(finalize(*state)[1]), grads[0], 0
        ),
        passengers=(1,),
    )


@functools.cache
def moments(dtype: torch.dtype) -> Reduction:
    """The sum of squared deviations, then the mean as an anchor and a small offset from it.

    The anchor is the mean as rounded, and the offset is what rounding lost. Subtracting the
    anchor first is exact when the mean dwarfs the spread, where a running mean loses its digits.
    """

    def fold(state: State, members: Members) -> State:
        anchors, counts, offsets, squares = state
        length = members.length
        count = members.across("add", counts) if length is None else cast(length, dtype)
        share = apply(Op.FAST_DIV, 1, apply(Op.FMAX, count, 1))
        anchor = members.across("steady_add", counts * share * anchors)
        means = (anchors - anchor) + offsets
        offset = members.across("add", counts * means) * share
        gaps = means - offset
        return anchor, count, offset, members.across("add", squares + counts * gaps * gaps)

    def finalize(anchor: Node, count: Node, offset: Node, squares: Node) -> State:
        # Two values that differ at all are further apart than this, so less is only rounding,
        # and a constant row has a variance of exactly zero.
        noise = anchor * (torch.finfo(dtype).eps / 16)
        return where(squares < noise * noise, 0, squares), anchor, offset

    def gradient(lifted: State, state: State, grads: State, _: object) -> Node:
        # Moving the anchor moves the offset back, so the anchor counts as a constant.
        anchor, count, offset, _ = state
        if grads[3] is zero:  # Only the mean is used, and an infinity must not make that NaN.
            return grads[2] / count
        return grads[2] / count + grads[3] * 2 * ((lifted[0] - anchor) - offset)

    zero = const(0, dtype)
    return Reduction(
        "moments",
        ("anchor", "count", "offset", "squares"),
        (zero, zero, zero, zero),
        lift=lambda x: (x, const(1, dtype), zero, zero),
        fold=fold,
        finalize=finalize,
        gradient=gradient,
    )


@functools.cache
def exponentials(dtype: torch.dtype) -> Reduction:
    """The peak, a finite shift, and the sum of `exp(x - shift)`, in one pass."""

    def shift(peak: Node) -> Node:
        return where(is_inf(peak), 0, peak)  # inf - inf would be NaN.

    def fold(state: State, members: Members) -> State:
        peaks, totals = state
        peak = members.across("max", peaks)
        # The peak's own term is 1, beside which a subnormal one is nothing.
        return peak, members.across("add", totals * apply(Op.FLUSHED_EXP, peaks - shift(peak)))

    return Reduction(
        "exponentials",
        ("peak", "total"),
        (extreme(dtype, False), const(0, dtype)),
        lift=lambda x: (x, const(1, dtype)),
        fold=fold,
        finalize=lambda peak, total: (peak, shift(peak), total),
        # Whatever is made of these does not depend on the shift, so it counts as a constant.
        gradient=lambda lifted, state, grads, _: (
            grads[1] * apply(Op.FAST_EXP, lifted[0] - shift(state[0]))
        ),
    )
