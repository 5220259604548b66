"""The two kernels of top-k: one chooses among a block's lanes, and one finds groups' maxima.

Both are row kernels whose stores are scatters. Each computes one marked node of those stores
itself, and leaves the loads, the prologue and the stores to the evaluator.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from truefold.kernelgen.emit.addressing import Place, Reach
from truefold.kernelgen.emit.generated import Generated, finish
from truefold.kernelgen.emit.row_kernel import RowKernel
from truefold.kernelgen.emit.triton_writer import Shape
from truefold.kernelgen.ir import monoids
from truefold.kernelgen.ir.expression import Node, apply, cast, const, node, placeholder, where
from truefold.kernelgen.ir.monoids import Reduction, State
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.tiling.kernel_spec import KernelSpec

# In the stores of `group_maxima`, the number of the group in its row.
GROUP = placeholder(torch.int32, "group")

_ZERO = const(0, torch.int32)
# Two counts of a block's lanes share one scan, in the halves of an int32.
_HALF = 16


class Order(NamedTuple):
    """How the winners are numbered: by rank, or else in the order of their positions."""

    by_rank: bool
    key_bits: int


def slot(key: Node, count: Node, position: Node, order: Order) -> Node:
    """For each of the `count` largest keys, its number from 0. For any other, `count`.

    Among equal keys the earlier wins. `position` says which element each lane takes: the lane's
    own, or some others in rising order.
    """
    return node(Op.PLACEHOLDER, (key, count, position), torch.int32, order)


@functools.lru_cache(maxsize=256)
def select(spec: KernelSpec, marked: Node) -> Generated:
    """The kernel for stores that use one `slot`."""
    return _Select(spec, marked).written()


@functools.lru_cache(maxsize=256)
def group_maxima(spec: KernelSpec) -> Generated:
    """The kernel for stores of folds over groups of `tile.lanes`, `tile.rows` to a program."""
    return _GroupMaxima(spec, own_rows=False).written()


class BlockKernel(RowKernel):
    """A row kernel that also folds blocks of its own making."""

    @property
    def _lane(self) -> Node:
        return cast(self._at.arange(Shape(lanes=self._tile.lanes)), torch.int32)

    def _across(self, reduction: Reduction, *state: Node) -> State:
        return self._folder.across_lanes(reduction, [(self._tile.lanes, [state])], True, None)

    def _total(self, value: Node) -> Node:
        value = value if value.dtype is not torch.bool else cast(value, torch.int32)
        return self._across(monoids.total(value.dtype), value)[0]

    def _bound(self, value: Node, largest: bool) -> Node:
        return self._across(monoids.bound(value.dtype, largest), value)[0]

    def _kth_largest(self, key: Node, count: Node, bits: int) -> Node:
        """The largest number that `count` keys reach, found a bit at a time from the top."""
        dtype, top = key.dtype, torch.iinfo(key.dtype).bits - 1
        lowest = monoids.extreme(dtype, largest=False)
        found = self._at.broadcast("threshold", lowest, Shape(self._tile.rows))
        with self._writer.loop("bit", _ZERO, const(bits, torch.int32)) as bit:
            # The sign is turned off, and every other bit on.
            step = apply(Op.SHIFT_LEFT, const(1, dtype), cast(top - bit, dtype))
            trial = self._writer.keep("trial", apply(Op.XOR, found, step))
            self._folder.update([found], [where(self._total(key >= trial) >= count, trial, found)])
        return found

    def _finished(self, comment: str) -> Generated:
        return finish(self._name, f"{self._name}: {comment}", self._at, self._folder.helpers)


class _Select(BlockKernel):
    def __init__(self, spec: KernelSpec, marked: Node) -> None:
        super().__init__(spec)
        self._marked, self._shape = marked, Shape(spec.tile.rows, spec.tile.lanes)

    def written(self) -> Generated:
        for stage in self.stages:
            self.fold(stage)
        self._prepare([], self._spec.stores, "")
        (block,), order = self._whole_row, self._marked.detail
        key, count = (self._values.value(each, block) for each in self._marked.args[:2])
        # The padding has the lowest key and the last lanes, so it loses every tie too.
        lowest = monoids.extreme(key.dtype, largest=False)
        key = self._at.broadcast("key", where(block.valid, key, lowest), self._shape)
        if order.by_rank:
            found = self._one_by_one(key, count)
        elif "tl_scan" in self._spec.flags:
            found = self._by_threshold(key, count, order.key_bits)
        else:
            found = self._one_by_one(cast(self._one_by_one(key, count) < count, torch.int32), count)
        block.values[self._marked] = self._writer.keep("slot", found)
        self.store()
        tile = self._tile
        return self._finished(
            f"the top of up to {tile.lanes} elements; {tile.rows} rows to a program."
        )

    @functools.cached_property
    def _whole_row(self) -> list[Place]:
        at, keep, position = self._at, self._writer.keep, self._marked.args[2]
        if position.op is Op.IOTA:
            return [self._block(const(0, at.index_dtype), at.length)]
        lanes = Place(Reach.LANE, at.arange(Shape(lanes=self._tile.lanes)), outer=at.rows)
        index = keep("column", cast(self._values.value(position, lanes), at.index_dtype))
        return [
            Place(Reach.LANE, index, keep("inside", (index < at.length) & at.rows.valid), at.rows)
        ]

    def _one_by_one(self, key: Node, count: Node) -> Node:
        """Ranks, by taking out the largest key `count` times."""
        lane, lowest = self._lane, monoids.extreme(key.dtype, largest=False)
        left = self._at.broadcast("left", key, self._shape)
        rank = self._at.broadcast("rank", count, self._shape)
        with self._writer.loop("turn", _ZERO, count) as turn:
            tied = left.eq(self._bound(left, largest=True)) & rank.eq(count)
            first = self._bound(where(tied, lane, self._tile.lanes), largest=False)
            taken = self._writer.keep("taken", lane.eq(first))
            self._folder.update(
                [left, rank], [where(taken, lowest, left), where(taken, turn, rank)]
            )
        return rank

    def _by_threshold(self, key: Node, count: Node, bits: int) -> Node:
        """Numbers in order: all that beat the last winner, and the first of those that tie."""
        keep, threshold = self._writer.keep, self._kth_largest(key, count, bits)
        above, tied = keep("above", key > threshold), keep("tied", key.eq(threshold))
        room = keep("room", count - self._total(above))
        both = keep("both", where(above, 1 << _HALF, cast(tied, torch.int32)))
        scan = f"tl.cumsum({self._writer.text(both)}, {self._at.lane_axis})"
        before = keep("before", self._writer.let("upto", scan, torch.int32, self._shape) - both)
        ties = before & ((1 << _HALF) - 1)
        number = apply(Op.SHIFT_RIGHT, before, _HALF) + apply(Op.FMIN, ties, room)
        return where(above | (tied & (ties < room)), number, count)


class _GroupMaxima(BlockKernel):
    def written(self) -> Generated:
        at, tile = self._at, self._tile
        group = self._writer.keep("group", self._move_to_groups())
        at.rows.values[GROUP] = cast(group, torch.int32)
        self._whole_row = [self._block(group * tile.lanes, at.length)]
        for stage in self.stages:
            self.fold(stage)
        self.store()
        return self._finished(f"groups of {tile.lanes} neighbours; {tile.rows} to a program.")

    def _move_to_groups(self) -> Node:
        """A program takes what is adjacent in memory: one group of many rows, or many groups."""
        at, tile, keep = self._at, self._tile, self._writer.keep
        groups, number = at.argument(("groups",), "groups"), at.program_id("program", 0)
        if tile.across_rows:
            at.move_to(apply(Op.QUOTIENT, number, groups))
        else:
            # Past the end, the last group is done again, which needs no mask.
            number = number * tile.rows + at.arange(Shape(tile.rows))
            number = keep("number", apply(Op.FMIN, number, at.row_count * groups - 1))
            at.rows = Place(Reach.ROW, keep("row", apply(Op.QUOTIENT, number, groups)))
        return apply(Op.REST, number, groups)
