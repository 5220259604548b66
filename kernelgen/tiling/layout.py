"""Puts a computation's axes in memory order, and merges those that every access lets merge."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from truefold.kernelgen.ir.computation import (
    INT32_LIMIT,
    ITEM_BYTES,
    Computation,
    Known,
    is_one,
    magnitude,
)


@dataclass(frozen=True)
class Axis:
    """A size, and the stride of each access along it."""

    size: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """The merged axes of each kind, innermost first.

    Attributes:
        leader: The access that moves the most memory, and so decides the order.
        item_bytes: The size of the leader's elements.
        widest_bytes: That of the widest elements among the accesses that move as it does.
        aligned: Whether each access starts at a multiple of 16 bytes, or an iota at zero.
        wide: Whether some offset needs 64 bits.
    """

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    serial: tuple[Axis, ...]
    leader: int
    item_bytes: int
    widest_bytes: int
    aligned: tuple[bool, ...]
    wide: bool
    known: Known

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.kept, *self.reduced, *self.serial)

    @property
    def rows(self) -> int:
        return math.prod(axis.size for axis in self.kept)

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.reduced)

    def moves(self, access: int, axis: Axis) -> bool:
        return not self.known(axis.strides[access] == 0)

    def is_dense(self, access: int, axis: Axis) -> bool:
        return self.known(axis.strides[access] == 1)

    def across_rows(self, access: int) -> bool:
        """Whether neighbours in memory belong to different rows."""
        if not self.kept or not self.reduced:
            return bool(self.kept)
        return _is_inner(self.kept[0].strides[access], self.reduced[0].strides[access], self.known)

    def transposes(self, inner: Axis, outer: Axis) -> bool:
        """Whether the leader runs along `inner` and another access along `outer`, both long."""
        crossing = (
            self.is_dense(access, outer) and self.moves(access, inner)
            for access, aligned in enumerate(self.aligned)
            if aligned
        )
        short = self.known(inner.size < 32) or self.known(outer.size < 32)
        return not short and self.is_dense(self.leader, inner) and any(crossing)

    def allows_vectors(self, access: int, along: Axis, width: int) -> bool:
        """Whether `access` can move `width` neighbours along an axis in one aligned instruction."""
        others = [axis.strides[access] for axis in self.axes if axis is not along]
        return (
            self.aligned[access]
            and self.is_dense(access, along)
            and all(self.known(each % width == 0) for each in [along.size, *others])
        )


def lay_out(computation: Computation, ordered_by: int | None = None) -> Layout:
    """The reduced axes go in the order of access number `ordered_by`, by default the leader."""
    accesses, known = computation.used_accesses(), computation.known
    axes = {
        number: Axis(size, tuple(access.strides[number] for access in accesses))
        for number, size in enumerate(computation.sizes)
        if number == computation.serial or not is_one(size)
    }
    specs = [None if a.buffer is None else computation.spec(a.buffer) for a in accesses]
    item_bytes = [ITEM_BYTES[spec.dtype] if spec else 0 for spec in specs]
    still = {
        number: [known(axis.strides[number] == 0) for axis in axes.values()]
        for number, spec in enumerate(specs)
        if spec
    }
    # Among equals the first is an input, and reading in order matters most.
    leader = min(still, key=lambda number: sum(still[number]))
    serial = (axes.pop(computation.serial),) if computation.serial is not None else ()
    reduced = [axes.pop(number) for number in computation.reduced if number in axes]
    spans = [math.prod(computation.sizes[number] for number in axes), computation.length]
    spans += [computation.span(access.strides, access.offset) for access in accesses]
    return Layout(
        kept=_merged(list(axes.values()), leader, known),
        reduced=_merged(reduced, leader if ordered_by is None else ordered_by, known),
        serial=serial,
        leader=leader,
        item_bytes=item_bytes[leader],
        widest_bytes=max(item_bytes[each] for each in still if still[each] == still[leader]),
        aligned=tuple(
            spec.aligned and known(access.offset * size % 16 == 0)
            if spec
            else known(access.offset == 0)
            for access, spec, size in zip(accesses, specs, item_bytes, strict=True)
        ),
        wide=not all(known(span < INT32_LIMIT) for span in spans),
        known=known,
    )


def _is_inner(stride: int, other: int, known: Known) -> bool:
    """Whether an axis of `stride` lies inside one of `other`. One that stands still is outer."""
    stride, other = magnitude(stride, known), magnitude(other, known)
    if known(stride == 0) or known(stride == other):
        return False
    return known(other == 0) or known(stride <= other)


def _merged(axes: Sequence[Axis], leader: int, known: Known) -> tuple[Axis, ...]:
    ordered: list[Axis] = []
    for axis in reversed(axes):
        at = len(ordered)
        while at and _is_inner(axis.strides[leader], ordered[at - 1].strides[leader], known):
            at -= 1
        ordered.insert(at, axis)
    merged = ordered[:1]
    for axis in ordered[1:]:
        last = merged[-1]
        if all(known(a == b * last.size) for a, b in zip(axis.strides, last.strides, strict=True)):
            merged[-1] = Axis(last.size * axis.size, last.strides)
        else:
            merged.append(axis)
    return tuple(merged)
