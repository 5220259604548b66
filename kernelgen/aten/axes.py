"""Lays a tensor's dims over a computation's axes. A dim may span several of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir.computation import Computation, contiguous_strides
from truefold.kernelgen.ir.expression import apply, cast
from truefold.kernelgen.ir.indexing import Coordinate, Index
from truefold.kernelgen.ir.opcodes import Op


class SplitAxis(Exception):
    """Asks for the same space with `axis` in two, of which the second has `inner` indices."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


def laid_over(
    space: Computation, sizes: Sequence[int], axes: Sequence[int], may_split: bool = False
) -> Index | None:
    """The index that walks a tensor of `sizes` in order as `axes` are walked, if there is one.

    Raises:
        SplitAxis: With `may_split`, there would be one if an axis were two.
    """
    known, pending, index = space.known, list(axes), []
    if not known(math.prod(sizes) == math.prod(space.sizes[axis] for axis in axes)):
        return None
    for size in reversed(sizes):
        steps, covered = [0] * len(space.sizes), 1
        while not known(covered == size):
            if not pending:
                return None
            axis, rest = pending.pop(), size // covered
            extent = space.sizes[axis]
            if not known(extent == rest) and not known(rest % extent == 0):
                if may_split and known(extent % rest == 0):
                    raise SplitAxis(axis, rest)
                return None
            steps[axis], covered = covered, covered * extent
        index.append(Coordinate(tuple(steps)))
    return None if pending else tuple(reversed(index))


def subsets(axes: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """Every choice among `axes`, in their order, the smallest first."""
    for count in range(len(axes) + 1):
        yield from itertools.combinations(axes, count)


def unflattened(space: Computation, flat: Coordinate, sizes: Sequence[int], name: str) -> Index:
    """The index of element number `flat` in a tensor of `sizes`. Only a gather's takes division.

    Raises:
        SplitAxis: An axis runs over several of the dims.
        NotFusable: The walk crosses their ends unevenly.
    """
    known, strides = space.known, contiguous_strides(sizes)
    if flat.terms and not space.moving(flat.steps):
        number = cast(flat.position(space), space.counter(math.prod(sizes)))
        count = functools.partial(space.number, dtype=number.dtype)
        return tuple(
            flat.at(apply(Op.REST, apply(Op.QUOTIENT, number, count(stride)), count(size)), size)
            for size, stride in zip(sizes, strides, strict=True)
        )
    if any(known(step < 0) for step in flat.steps):
        raise NotFusable(
            f"cannot fuse {name}: it merges dims of a computed value, which is flipped"
        )
    steps = [[0] * len(space.sizes) for _ in sizes]
    for axis in space.moving(flat.steps):
        dim = next(d for d, stride in enumerate(strides) if known(flat.steps[axis] % stride == 0))
        step = steps[dim][axis] = flat.steps[axis] // strides[dim]
        if dim and not known(step * space.sizes[axis] <= sizes[dim]):
            inner = sizes[dim] // step
            if known(sizes[dim] % step == 0) and known(space.sizes[axis] % inner == 0):
                raise SplitAxis(axis, inner)
    index = tuple(
        Coordinate(tuple(own), flat.offset // stride % size)
        for own, stride, size in zip(steps, strides, sizes, strict=True)
    )
    ends = zip(index[1:], sizes[1:], strict=True)
    if (
        flat.terms
        or flat.valid
        or not all(known(space.span(c.steps, c.offset) < n) for c, n in ends)
    ):
        raise NotFusable(
            f"cannot fuse {name}: it merges dims of a computed value, which is then cut unevenly"
        )
    return index
