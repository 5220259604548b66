"""The launches that find a row's `k` winners.

A short row is chosen from in registers. A long one is read once, for the maximum of each group of
neighbours. The `k` best groups hold every winner, so only they are read again. Groups stay in the
order of their positions throughout, which is what gives a tie to the lowest index.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from truefold.kernelgen.emit import top_k_kernel
from truefold.kernelgen.emit.expanding import flags_in_force
from truefold.kernelgen.emit.top_k_kernel import Method, Search
from truefold.kernelgen.families.launches import Launch, Plan, launch_of
from truefold.kernelgen.ir import formulas
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.kernelgen.ir.expression import Node, apply, cast, where
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.selection import TopK
from truefold.kernelgen.tiling import selection as tiles
from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout, lay_out
from truefold.kernelgen.tiling.operands import spec_of
from truefold.kernelgen.tiling.sizing import ceil_div, power_of_two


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


def plans(space: Computation, top: TopK, value: Node, writes: Writes) -> list[Plan]:
    """Stores `writes` by rank. `space` has just the rows, one reduced axis, and no stores."""
    key, row = top.key(value), Row(space, space.reduced)
    # A float's own maximum keeps a NaN too, and takes a third of the instructions of its key.
    best = (
        top.key(formulas.bound(row, value, True)) if top.largest else formulas.bound(row, key, True)
    )
    search = Search(Method.ONE_BY_ONE, top.key_bits, power_of_two(top.k, 2))
    if top.k <= tiles.ONE_BY_ONE or "tl_scan" not in flags_in_force():
        return _choose(space, key, best, top.k, search, writes)
    carried = dict.fromkeys([key, *(each for each, _ in writes)])
    found = {each: Slots.temporary(space, top.k, each.dtype) for each in carried}
    chosen = _choose(
        space, key, best, top.k, search._replace(method=Method.BY_THRESHOLD), list(found.items())
    )
    moves = [(found[each], target) for each, target in writes]
    return [
        *chosen,
        _ranking(space, top.k, search._replace(method=Method.BY_PAIRS), found[key], moves),
    ]


def single(space: Computation, launch: Launch) -> Plan:
    return Plan("", tuple(space.outputs), 0, (launch,))


def _choose(
    space: Computation, key: Node, best: Node, k: int, search: Search, writes: Writes
) -> list[Plan]:
    """`best` is the largest `key` of a row, or of a group."""
    space = dataclasses.replace(space, stores=[])
    position, count = Row(space, space.reduced).position(), space.number(k, torch.int32)
    before: list[Plan] = []
    candidates = space.length
    if size := group_size(space, k):
        before, groups = _best_groups(space, best, size, k, search)
        group, within = (apply(op, position, size) for op in (Op.QUOTIENT, Op.REST))
        chosen = cast(group, torch.int32) < count
        number = space.load(groups.buffer, groups.strides, only_if=chosen, plus=group)
        past_the_end = space.number(ceil_div(space.length, size), torch.int32)
        position = cast(where(chosen, number, past_the_end), position.dtype) * size + within
        candidates = k * size
    slot = top_k_kernel.slot(key, count, position, search)
    for value, slots in writes:
        slots.scatter(space, value, slot, count)
    layout = lay_out(space)
    # Triton 2.0.0 crashes on a loop that fills a block of winners down the columns, and 2.1 hangs.
    tile = tiles.selecting(layout, candidates, k, may_transpose="tl_scan" in flags_in_force())
    return [*before, _selecting(space, layout, tile, slot)]


def _best_groups(
    space: Computation, best: Node, size: int, k: int, search: Search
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

    groups = _resized(space, "groups", count)
    key, row = groups.load(maxima.buffer, maxima.along(axis)), Row(groups, groups.reduced)
    best, search = formulas.bound(row, key, True), search._replace(method=Method.BY_THRESHOLD)
    return [first, *_choose(groups, key, best, k, search, [(row.position(), chosen)])], chosen


def _ranking(
    space: Computation, k: int, search: Search, keys: Slots, moves: Sequence[tuple[Slots, Slots]]
) -> Plan:
    """Moves each winner to its rank."""
    (axis,), winners = space.reduced, _resized(space, "rank", k)
    position, count = Row(winners, winners.reduced).position(), winners.number(k, torch.int32)
    rank = top_k_kernel.slot(winners.load(keys.buffer, keys.along(axis)), count, position, search)
    for source, target in moves:
        target.scatter(winners, winners.load(source.buffer, source.along(axis)), rank, count)
    return _selecting(winners, lay_out(winners), tiles.ranking(k), rank)


def _resized(space: Computation, role: str, length: int) -> Computation:
    sizes = tuple(length if axis in space.reduced else n for axis, n in enumerate(space.sizes))
    return dataclasses.replace(space, title=f"{space.title}_{role}", sizes=sizes, stores=[])


def _selecting(space: Computation, layout: Layout, tile: Tile, slot: Node) -> Plan:
    kernel = top_k_kernel.select(spec_of(space, layout, tile, flags_in_force()), slot)
    grid = (ceil_div(layout.rows, kernel.rows), 1, 1)
    return single(space, launch_of(kernel, grid, space, layout, {}))
