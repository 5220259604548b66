"""Scans one step of a row: within each thread, and then across a block's lanes.

A lane holds consecutive elements, one from each of the step's blocks, so only the lanes' totals
cross threads.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from truefold.kernelgen.emit.addressing import Addresser
from truefold.kernelgen.emit.folding import Folder
from truefold.kernelgen.emit.triton_writer import Shape, identifier, name, shape_of
from truefold.kernelgen.ir import scans
from truefold.kernelgen.ir.computation import ITEM_BYTES
from truefold.kernelgen.ir.expression import Node, bitcast, cast, const, where
from truefold.kernelgen.ir.monoids import Reduction, State


class Scanner:
    """Writes scans that keep their elements in order, so a combine need not be commutative."""

    def __init__(self, at: Addresser, folder: Folder, lanes: int) -> None:
        self._at, self._writer, self._folder = at, at.writer, folder
        self._lanes, self._shape = lanes, Shape(at.tile.rows, lanes)
        self._has_scan = "tl_scan" in at.spec.flags

    def step(
        self, reduction: Reduction, carry: State | None, blocks: Sequence[State]
    ) -> tuple[list[State], State | None]:
        """The state at each element of `blocks`, and the carry that follows `carry`.

        With no carry, the step is the whole row.
        """
        combine, keep = scans.in_order(reduction), self._folder.keep
        runs = list(itertools.accumulate(blocks, lambda a, b: keep(reduction, combine(a, b))))
        before: State | None = carry
        if self._lanes == 1:
            total = runs[-1]
        elif not self._has_scan:
            before, total = self._lane_by_lane(reduction, carry, runs[-1])
            return [combine(before, run) for run in runs], carry and total
        elif len(runs) == 1:
            runs = [total := self._tl_scan(reduction, runs[0])]
        else:
            paired, count = scans.exclusive(reduction), len(reduction.fields)
            found = self._tl_scan(paired, paired.lift(*runs[-1]))
            before, total = found[:count], found[count:]
            before = keep(reduction, combine(carry, before)) if carry else before
        states = [combine(before, run) for run in runs] if before else runs
        return states, carry and combine(carry, self.last_lane(reduction, total))

    def total(self, reduction: Reduction, blocks: Sequence[State]) -> State:
        """The state of all of `blocks`."""
        state = self._folder.in_thread(reduction, blocks, in_order=True)
        if self._lanes == 1:
            return state
        if not self._has_scan:
            return self._lane_by_lane(reduction, None, state)[1]
        return self.last_lane(reduction, self._tl_scan(reduction, state))

    def last_lane(self, reduction: Reduction, state: State) -> State:
        if self._lanes == 1:
            return state
        last = self._folder.picked(state, self._lane.eq(self._lanes - 1), self._lanes)
        return self._folder.keep(reduction, last)

    def mirrored(self, state: State, group: int) -> State:
        """`state`, with the order of each `group` of lanes reversed. A thread holds a group."""
        return tuple(self._mirrored(value, group) if group > 1 else value for value in state)

    def _mirrored(self, value: Node, group: int) -> Node:
        if shape_of(value).lanes == 1:
            return value
        # As integers, since on Triton 3.0 a flip multiplies by zeros and adds.
        kind = torch.int32 if ITEM_BYTES[value.dtype] == 4 else torch.int64
        bits = self._writer.text(self._folder.block("bits", bitcast(value, kind), self._lanes))
        rows = [self._shape.rows] if self._shape.rows > 1 else []
        groups = [*rows, self._lanes // group, group]
        flipped = f"tl.flip(tl.reshape({bits}, {groups}), {len(groups) - 1})"
        text = f"tl.reshape({flipped}, {[*rows, self._lanes]})"
        return bitcast(self._writer.let("mirrored", text, kind, self._shape), value.dtype)

    @property
    def _lane(self) -> Node:
        return cast(self._at.arange(Shape(lanes=self._lanes)), torch.int32)

    def _blocks(self, reduction: Reduction, state: State) -> State:
        pairs = zip(reduction.fields, state, strict=True)
        return tuple(self._folder.block(identifier(field), v, self._lanes) for field, v in pairs)

    def _tl_scan(self, reduction: Reduction, state: State) -> State:
        hints, dtypes = list(map(identifier, reduction.fields)), [each.dtype for each in state]
        operand = ", ".join(self._writer.texts(self._blocks(reduction, state)))
        operand = f"({operand})" if len(state) > 1 else operand
        helper = self._folder.helper(reduction.name, hints, scans.in_order(reduction), dtypes)
        results = [self._writer.fresh(f"{hint}_scanned") for hint in hints]
        call = f"tl.associative_scan({operand}, {self._at.lane_axis}, {helper})"
        self._writer.line(f"{', '.join(results)} = {call}")
        return tuple(name(*pair, self._shape) for pair in zip(results, dtypes, strict=True))

    def _lane_by_lane(
        self, reduction: Reduction, carry: State | None, state: State
    ) -> tuple[State, State]:
        """The state before each lane, and after the last, with each picked out by mask-and-sum."""
        folder, state, lane = self._folder, self._blocks(reduction, state), self._lane
        before = folder.start(reduction, self._shape)
        so_far = folder.start(reduction, Shape(self._shape.rows))
        if carry:
            folder.update(so_far, carry)
        bounds = (const(each, torch.int32) for each in (0, self._lanes))
        with self._writer.loop("pick", *bounds) as pick:
            chosen = self._writer.keep("chosen", lane.eq(pick))
            picked = folder.picked(state, chosen, self._lanes)
            pairs = zip(so_far, before, strict=True)
            folder.update(before, tuple(where(chosen, *pair) for pair in pairs))
            folder.update(so_far, scans.in_order(reduction)(so_far, picked))
        return before, so_far
