"""Puts a computation's axes in memory order, and merges those that every access lets merge."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from truefold.reductions.computation import INT32_LIMIT, ITEM_BYTES, Computation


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
        aligned: Whether each access starts at a multiple of 16 bytes.
        wide: Whether some offset needs 64 bits.
    """

    kept: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    serial: tuple[Axis, ...]
    leader: int
    item_bytes: int
    aligned: tuple[bool, ...]
    wide: bool

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.kept, *self.reduced, *self.serial)

    @property
    def rows(self) -> int:
        return math.prod(axis.size for axis in self.kept)

    @property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.reduced)

    def across_rows(self, access: int) -> bool:
        """Whether neighbours in memory belong to different rows."""
        if not self.kept or not self.reduced:
            return bool(self.kept)
        kept, reduced = self.kept[0].strides[access], self.reduced[0].strides[access]
        return bool(kept != 0 and (reduced == 0 or kept < reduced))

    def allows_vectors(self, access: int, along: Axis, width: int) -> bool:
        """Whether `access` can move `width` neighbours along an axis in one aligned instruction."""
        return bool(
            self.aligned[access]
            and along.strides[access] == 1
            and along.size % width == 0
            and all(axis.strides[access] % width == 0 for axis in self.axes if axis is not along)
        )


def lay_out(computation: Computation) -> Layout:
    accesses = computation.accesses
    axes = {
        number: Axis(size, tuple(access.strides[number] for access in accesses))
        for number, size in enumerate(computation.sizes)
        if number == computation.serial or not _is_one(size)
    }
    specs = [None if a.buffer is None else computation.spec(a.buffer) for a in accesses]
    item_bytes = [ITEM_BYTES[spec.dtype] if spec else 0 for spec in specs]
    # Among equals the first is an input, and reading in order matters most.
    leader = max(
        (number for number, spec in enumerate(specs) if spec),
        key=lambda number: sum(bool(axis.strides[number] != 0) for axis in axes.values()),
    )
    serial = (axes.pop(computation.serial),) if computation.serial is not None else ()
    reduced = [axes.pop(number) for number in computation.reduced if number in axes]
    spans = [math.prod(computation.sizes[number] for number in axes), computation.length] + [
        access.offset
        + sum((n - 1) * s for n, s in zip(computation.sizes, access.strides, strict=True))
        for access in accesses
    ]
    return Layout(
        kept=_merged(list(axes.values()), leader),
        reduced=_merged(reduced, leader),
        serial=serial,
        leader=leader,
        item_bytes=item_bytes[leader],
        aligned=tuple(
            bool(spec and spec.aligned and access.offset * size % 16 == 0)
            for access, spec, size in zip(accesses, specs, item_bytes, strict=True)
        ),
        wide=any(span >= INT32_LIMIT for span in spans),
    )


def _is_one(size: int) -> bool:
    # A symbolic size is kept, which is right when it is 1 too, and saves a variant.
    return isinstance(size, int) and size == 1


def _merged(axes: Sequence[Axis], leader: int) -> tuple[Axis, ...]:
    innermost_first = axes[::-1]
    moving = [axis for axis in innermost_first if axis.strides[leader] != 0]
    still = [axis for axis in innermost_first if axis.strides[leader] == 0]
    merged: list[Axis] = []
    for axis in sorted(moving, key=lambda axis: axis.strides[leader]) + still:
        if merged and all(
            outer == inner * merged[-1].size
            for outer, inner in zip(axis.strides, merged[-1].strides, strict=True)
        ):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return tuple(merged)
