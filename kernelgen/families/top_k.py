"""The launches that find a row's `k` winners.

A short row is chosen from in registers. A long one is read once, for the maximum of each group of
neighbours. The `k` best groups hold every winner, so only they are read again. Groups stay in the
order of their positions throughout, which is what gives a tie to the lowest index.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from truefold.kernelgen.emit import top_k_kernel
from truefold.kernelgen.emit.expanding import flags_in_force
from truefold.kernelgen.emit.top_k_kernel import Order
from truefold.kernelgen.families.launches import Launch, Plan, launch_of
from truefold.kernelgen.ir import formulas
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.kernelgen.ir.expression import Node, apply, cast, where
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.selection import TopK
from truefold.kernelgen.tiling import selection as tiles
from truefold.kernelgen.tiling.heuristics import ceil_div
from truefold.kernelgen.tiling.layout import lay_out
from truefold.kernelgen.tiling.operands import spec_of

Planner = Callable[[Computation], Plan]


class Slots(NamedTuple):
    """A place in a buffer for each row's winners: the walk over the rows, and a winner's step."""

    buffer: int
    strides: tuple[int, ...]
    step: int = 1
    offset: int = 0

    @classmethod
    def temporary(cls, space: Computation, count: int, dtype: torch.dtype) -> Slots:
        """`count` slots for each of the rows of `space`, in a new output."""
        sizes = [space.sizes[axis] for axis in space.kept]
        buffer = space.add_output(TensorSpec.contiguous([*sizes, count], dtype))
        strides = enumerate(space.strides_over(space.kept))
        return cls(buffer, tuple(s * count if space.real([a]) else 0 for a, s in strides))

    def along(self, axis: int) -> list[int]:
        """The walk that takes one slot for each index of `axis`."""
        return [self.step if each == axis else s for each, s in enumerate(self.strides)]

    def scatter(self, space: Computation, value: Node, slot: Node, count: Node) -> None:
        plus = slot
        if not space.known(self.step == 1):
            dtype = space.counter(tiles.MAX_LANES * self.step)
            plus = cast(slot, dtype) * space.number(self.step, dtype)
        space.write(self.buffer, value, self.strides, self.offset, only_if=slot < count, plus=plus)


# What to store of each winner, and where.
Writes = Sequence[tuple[Node, Slots]]


def group_size(space: Computation, k: int) -> int | None:
    return tiles.group_size(math.prod(space.sizes[axis] for axis in space.kept), space.length, k)


def plans(space: Computation, top: TopK, value: Node, writes: Writes, plan: Planner) -> list[Plan]:
    """Stores `writes` by rank. `space` has just the rows, one reduced axis, and no stores."""
    key, row = top.key(value), Row(space, space.reduced)
    # A float's own maximum keeps a NaN too, and takes a third of the instructions of its key.
    best = (
        top.key(formulas.bound(row, value, True)) if top.largest else formulas.bound(row, key, True)
    )
    if top.k <= tiles.ONE_BY_ONE or "tl_scan" not in flags_in_force():
        return _choose(space, key, best, top.k, Order(True, top.key_bits), writes)
    carried = dict.fromkeys([key, *(each for each, _ in writes)])
    found = {each: Slots.temporary(space, top.k, each.dtype) for each in carried}
    chosen = _choose(space, key, best, top.k, Order(False, top.key_bits), list(found.items()))
    moves = [(found[each], target) for each, target in writes]
    return [*chosen, plan(_ranking(space, top.k, found[key], moves))]


def single(space: Computation, launch: Launch) -> Plan:
    return Plan("", tuple(space.outputs), 0, (launch,))


def _choose(
    space: Computation, key: Node, best: Node, k: int, order: Order, writes: Writes
) -> list[Plan]:
    """`best` is the largest `key` of a row, or of a group."""
    space = dataclasses.replace(space, stores=[])
    position, count = Row(space, space.reduced).position(), space.number(k, torch.int32)
    before: list[Plan] = []
    candidates = space.length
    if size := group_size(space, k):
        before, groups = _best_groups(space, best, size, k, order.key_bits)
        group, within = (apply(op, position, size) for op in (Op.QUOTIENT, Op.REST))
        chosen = cast(group, torch.int32) < count
        number = space.load(groups.buffer, groups.strides, only_if=chosen, plus=group)
        past_the_end = space.number(ceil_div(space.length, size), torch.int32)
        position = cast(where(chosen, number, past_the_end), position.dtype) * size + within
        candidates = k * size
    slot = top_k_kernel.slot(key, count, position, order)
    for value, slots in writes:
        slots.scatter(space, value, slot, count)
    layout = lay_out(space)
    spec = spec_of(space, layout, tiles.selecting(layout, candidates), flags_in_force())
    kernel = top_k_kernel.select(spec, slot)
    grid = (ceil_div(layout.rows, kernel.rows), 1, 1)
    return [*before, single(space, launch_of(kernel, grid, space, layout, {}))]


def _best_groups(
    space: Computation, best: Node, size: int, k: int, key_bits: int
) -> tuple[list[Plan], Slots]:
    """The numbers of the `k` groups with the largest maxima, in rising order."""
    (axis,), count = space.reduced, ceil_div(space.length, size)
    maxima, chosen = (
        Slots.temporary(space, count, best.dtype),
        Slots.temporary(space, k, torch.int32),
    )
    reading = dataclasses.replace(space, title=f"{space.title}_maxima", stores=[])
    reading.write(maxima.buffer, best, maxima.strides, plus=top_k_kernel.GROUP)
    layout = lay_out(reading)
    spec = spec_of(reading, layout, tiles.grouping(layout, size), flags_in_force())
    kernel = top_k_kernel.group_maxima(spec)
    by_rows, flat = (
        ceil_div(layout.rows, kernel.rows) * count,
        ceil_div(layout.rows * count, kernel.rows),
    )
    grid = (by_rows if spec.tile.across_rows else flat, 1, 1)
    first = single(reading, launch_of(kernel, grid, reading, layout, {"groups": count}))

    sizes = tuple(count if each == axis else n for each, n in enumerate(space.sizes))
    groups = dataclasses.replace(space, title=f"{space.title}_groups", sizes=sizes)
    key, row = groups.load(maxima.buffer, maxima.along(axis)), Row(groups, groups.reduced)
    best, order = formulas.bound(row, key, True), Order(False, key_bits)
    return [first, *_choose(groups, key, best, k, order, [(row.position(), chosen)])], chosen


def _ranking(
    space: Computation, k: int, keys: Slots, moves: Sequence[tuple[Slots, Slots]]
) -> Computation:
    """Moves each winner to its rank, which is the number of those that come before it."""
    (own,), other = space.reduced, len(space.sizes)
    sizes = (*(k if axis == own else n for axis, n in enumerate(space.sizes)), k)
    pairs = Computation(
        f"{space.title}_rank", sizes, (other,), space.inputs, None, space.known, list(space.outputs)
    )

    def widened(slots: Slots) -> Slots:
        return slots._replace(strides=(*slots.strides, 0))

    mine, theirs = (pairs.load(keys.buffer, widened(keys).along(axis)) for axis in (own, other))
    earlier = Row(pairs, (other,)).position() < Row(pairs, (own,)).position()
    ahead = (theirs > mine) | (theirs.eq(mine) & earlier)
    rank = formulas.total(Row(pairs, (other,)), cast(ahead, torch.int32))
    for source, target in moves:
        value = pairs.load(source.buffer, widened(source).along(own))
        widened(target).scatter(pairs, value, rank, pairs.number(k, torch.int32))
    return pairs
