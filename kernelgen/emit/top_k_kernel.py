"""The two kernels of top-k: one chooses among a block's lanes, and one finds groups' maxima.

Both are row kernels whose stores are scatters. Each computes one marked node of those stores
itself, and leaves the loads, the prologue and the stores to the evaluator.
"""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

import torch

from truefold.kernelgen.emit.addressing import Place, Reach
from truefold.kernelgen.emit.generated import Generated, finish
from truefold.kernelgen.emit.row_kernel import RowKernel
from truefold.kernelgen.emit.triton_writer import Shape, shape_of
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


class Method(enum.Enum):
    """How the winners are found, and so how they are numbered."""

    ONE_BY_ONE = enum.auto()  # By rank.
    BY_THRESHOLD = enum.auto()  # In the order of their positions.
    BY_PAIRS = enum.auto()  # By rank, where every element is a winner.


class Search(NamedTuple):
    """What a kernel must know to choose.

    Attributes:
        key_bits: How many of a key's upper bits can be other than zero.
        most: A power of two that the number of winners does not exceed.
    """

    method: Method
    key_bits: int
    most: int


def slot(key: Node, count: Node, position: Node, search: Search) -> Node:
    """For each of the `count` largest keys, its number from 0. For any other, `count`.

    Among equal keys the earlier wins. `position` says which element each lane takes: the lane's
    own, or some others in rising order.
    """
    return node(Op.PLACEHOLDER, (key, count, position), torch.int32, search)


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
        lanes = max(shape_of(each).lanes for each in state)
        return self._folder.across_lanes(reduction, [(lanes, [state])], True, None)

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
        self._search: Search = marked.detail
        # Less its lane, such a key still has its order, and no two are equal.
        self._has_room = spec.tile.lanes << self._search.key_bits <= 1 << 32

    def written(self) -> Generated:
        for stage in self.stages:
            self.fold(stage)
        self._prepare([], self._spec.stores, "")
        (block,), method, tile = self._whole_row, self._search.method, self._tile
        key, count = (self._values.value(each, block) for each in self._marked.args[:2])
        if method is Method.BY_PAIRS:
            found = where(block.valid, self._by_pairs(key, count), count)
        elif method is Method.BY_THRESHOLD and "tl_scan" in self._spec.flags:
            found = self._by_threshold(self._padded(key), count, self._search.key_bits)
        else:
            found = self._turns
            if method is Method.BY_THRESHOLD:
                # With no scan to number them, the winners are taken out again, now as equals.
                key = where(self._take_first(key, count)[1], const(tile.lanes, torch.int32), 0)
            winners = self._take(key, count) if self._has_room else self._take_first(key, count)[0]
            # Computing the few winners again costs less than a masked store of every lane.
            block = self._elements(cast(winners, self._at.index_dtype))
            self._whole_row = [block]
        block.values[self._marked] = self._writer.keep("slot", found)
        self.store()
        return self._finished(
            f"the top of up to {tile.lanes} elements; {tile.rows} rows to a program."
        )

    @functools.cached_property
    def _whole_row(self) -> list[Place]:
        if self._marked.args[2].op is Op.IOTA:
            return [self._block(const(0, self._at.index_dtype), self._at.length)]
        return [self._elements(self._at.arange(Shape(lanes=self._tile.lanes)))]

    def _elements(self, lanes: Node) -> Place:
        """The elements that these lanes take."""
        at, keep, position = self._at, self._writer.keep, self._marked.args[2]
        own = Place(Reach.LANE, lanes, outer=at.rows)
        if position.op is Op.IOTA:
            return own
        index = keep("column", cast(self._values.value(position, own), at.index_dtype))
        return Place(
            Reach.LANE, index, keep("inside", (index < at.length) & at.rows.valid), at.rows
        )

    def _padded(self, key: Node) -> Node:
        """The padding has the lowest key and the last lanes, so it loses every tie too."""
        lowest = monoids.extreme(key.dtype, largest=False)
        return self._at.broadcast("key", where(self._whole_row[0].valid, key, lowest), self._shape)

    @property
    def _turns(self) -> Node:
        return cast(self._at.arange(Shape(lanes=self._search.most)), torch.int32)

    def _no_winners(self) -> Node:
        return self._at.broadcast("winners", _ZERO, Shape(self._tile.rows, self._search.most))

    def _take(self, key: Node, count: Node) -> Node:
        """The winners' lanes, by rank, where a key has room to carry its lane."""
        left, winners = self._padded(key - self._lane), self._no_winners()
        with self._writer.loop("turn", _ZERO, count) as turn:
            best = self._bound(left, largest=True)
            others = where(left.eq(best), monoids.extreme(key.dtype, largest=False), left)
            first = (0 - best) & (self._tile.lanes - 1)
            self._folder.update(
                [left, winners], [others, where(self._turns.eq(turn), first, winners)]
            )
        return winners

    def _take_first(self, key: Node, count: Node) -> tuple[Node, Node]:
        """The winners' lanes, by rank, for any keys. Also, which lanes have won."""
        left, winners, gone = self._padded(key), self._no_winners(), self._tile.lanes
        lanes = self._at.broadcast("unchosen", self._lane, self._shape)
        with self._writer.loop("turn", _ZERO, count) as turn:
            tied = left.eq(self._bound(left, largest=True))
            first = self._bound(where(tied, lanes, gone), largest=False)
            taken = self._writer.keep("taken", lanes.eq(first))
            self._folder.update(
                [left, lanes, winners],
                [
                    where(taken, monoids.extreme(key.dtype, largest=False), left),
                    where(taken, gone, lanes),
                    where(self._turns.eq(turn), first, winners),
                ],
            )
        return winners, lanes.eq(gone)

    def _by_pairs(self, key: Node, count: Node) -> Node:
        """Ranks, for a row of `count` elements: how many others come before each."""
        at, lane = self._at, self._lane
        mine = self._writer.keep("mine", key - lane if self._has_room else key)
        rank = at.broadcast("rank", _ZERO, self._shape)
        with self._writer.loop("other", _ZERO, count) as other:
            place = self._elements(cast(other, at.index_dtype))
            theirs = self._values.value(self._marked.args[0], place)
            if self._has_room:
                ahead = theirs - other > mine
            else:
                ahead = (theirs > mine) | (theirs.eq(mine) & (other < lane))
            self._folder.update([rank], [rank + cast(ahead, torch.int32)])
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
