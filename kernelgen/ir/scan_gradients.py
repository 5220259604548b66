"""The gradient of any scan, derived from its combine.

With `state[t] = combine(state[t - 1], element[t])`, the gradient of a state is its own, plus the
next state's times the combine's Jacobian. That is a linear recurrence, and so a scan in the other
direction. It divides by nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import torch

from truefold.kernelgen.errors import NoGradient
from truefold.kernelgen.ir import ops, scans
from truefold.kernelgen.ir.computation import Computation
from truefold.kernelgen.ir.expression import Node, const, placeholder, substitute, walk, where
from truefold.kernelgen.ir.monoids import Reduction, State
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.scans import Along

Gradients = Sequence[Node | None]

# The recurrence carries a square matrix with a row for each field that has a gradient.
_MAX_FIELDS = 3


def through_scan(space: Computation, scan: Node, grads: Gradients) -> Gradients:
    """The gradient of each field of the elements' states, from those of the states reached.

    Raises:
        NoGradient: The combine has no derivative here, or too many fields.
    """
    reduction, axes, reverse = scan.detail
    *lifted, index = scan.args
    steps = space.accesses[index.detail].strides
    along = Along(space, outermost_first(space, axes, steps), reverse)
    if grads[0] and (found := scans.known_gradient(along, scan, grads[0])):
        return [found, *[None] * (len(lifted) - 1)]
    return _by_recurrence(along, reduction, tuple(lifted), grads)


def outermost_first(
    space: Computation, axes: Iterable[int], steps: Sequence[int]
) -> tuple[int, ...]:
    """`axes`, by falling `steps`. Symbolic steps are only asked what is known of them."""
    axes = sorted(axes)
    return tuple(sorted(axes, key=lambda a: sum(space.known(steps[a] <= steps[b]) for b in axes)))


def _by_recurrence(
    along: Along, reduction: Reduction, lifted: State, grads: Gradients
) -> Gradients:
    a, b = (tuple(placeholder(f.dtype, (side, n)) for n, f in enumerate(lifted)) for side in "ab")
    merged = scans.in_order(reduction)(a, b)
    live = _fields_with_gradients(merged, a, grads)
    dtype = lifted[live[0]].dtype
    if len(live) > _MAX_FIELDS or any(lifted[field].dtype is not dtype for field in live):
        raise NoGradient
    zero, one = const(0, dtype), const(1, dtype)
    before = along.scan(scans.exclusive(reduction), *lifted)
    actual = dict(zip((*a, *b), (*before, *lifted), strict=True))

    def pulled_back(seeds: dict[int, Node], onto: State) -> list[Node | None]:
        found = _pull_back([(merged[field], seed) for field, seed in seeds.items()], onto)
        return [each and substitute([each], actual)[0] for each in found]

    own = [grads[field] or zero for field in live]
    columns = [pulled_back({field: one}, a) for field in live]
    matrix = [column[field] or zero for field in live for column in columns]
    maps = scans.exclusive(_affine_maps(dtype, len(live)))
    later = along.turned().scan(maps, *_times(matrix, own), *matrix)[: len(live)]
    whole = {field: g + more for field, g, more in zip(live, own, later, strict=True)}
    # The first element is its own state. A derivative beside the identity may well be NaN.
    first = along.position().eq(0)
    return [
        where(first, whole.get(field, const(0, each.dtype)), found or 0)
        if found or field in whole
        else None
        for field, (each, found) in enumerate(zip(lifted, pulled_back(whole, b), strict=True))
    ]


def _fields_with_gradients(merged: State, earlier: State, grads: Gradients) -> list[int]:
    """Those that have one of their own, and those that a later one of these is made from."""
    live = [field for field, grad in enumerate(grads) if grad is not None]
    for field in live:
        found = _pull_back([(merged[field], const(1, merged[field].dtype))], earlier)
        live += [each for each, term in enumerate(found) if term and each not in live]
    return sorted(live)


def _pull_back(seeds: Sequence[tuple[Node, Node]], leaves: State) -> list[Node | None]:
    """The gradients of `leaves`, from those of pointwise expressions of them."""
    terms: dict[Node, Node] = {}

    def add(value: Node, term: Node | None) -> None:
        if term is not None and value.is_float:
            terms[value] = terms[value] + term if value in terms else term

    for seed in seeds:
        add(*seed)
    for each in reversed(walk(value for value, _ in seeds)):
        if each in terms and each.op not in (Op.CONST, Op.PLACEHOLDER):
            operands = ops.with_detail(each, each.args)
            found = ops.TABLE[each.op].derivative(terms[each], each, *operands)
            for pair in zip(each.args, found, strict=True):
                add(*pair)
    return [terms.get(leaf) for leaf in leaves]


@functools.cache
def _affine_maps(dtype: torch.dtype, size: int) -> Reduction:
    """Maps of a vector, one after another. A state is an offset, then a matrix by rows."""

    def combine(a: State, b: State) -> State:
        offset = (x + y for x, y in zip(_times(b[size:], a[:size]), b[:size], strict=True))
        columns = [_times(b[size:], a[size + column :: size]) for column in range(size)]
        return (*offset, *(column[row] for row in range(size) for column in columns))

    cells = [(row, column) for row in range(size) for column in range(size)]
    return Reduction(
        "affine",
        (*["offset"] * size, *["factor"] * len(cells)),
        (*[const(0, dtype)] * size, *(const(row == column, dtype) for row, column in cells)),
        combine_in_order=combine,
    )


def _times(matrix: Sequence[Node], vector: Sequence[Node]) -> list[Node]:
    rows = (matrix[start : start + len(vector)] for start in range(0, len(matrix), len(vector)))
    return [functools.reduce(Node.__add__, map(Node.__mul__, row, vector)) for row in rows]
