"""A row kernel that also sums down its columns, as a norm's backward pass does for the weight.

A program takes one block of rows after another, each held whole, and keeps a running sum for each
column in registers. At the end it stores those as its row of a small matrix of partial sums.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from truefold.kernelgen.emit.addressing import Reach
from truefold.kernelgen.emit.generated import Generated, finish
from truefold.kernelgen.emit.row_kernel import RowKernel
from truefold.kernelgen.emit.triton_writer import Shape
from truefold.kernelgen.ir.computation import Store
from truefold.kernelgen.ir.expression import Node, apply, cast, const, where
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.tiling.kernel_spec import KernelSpec


@functools.lru_cache(maxsize=256)
def generate(spec: KernelSpec, sums: int) -> Generated:
    """The kernel. The last `sums` stores hold the terms, and address the partial sums."""
    return _Kernel(spec, spec.stores[-sums:]).written()


class _Kernel(RowKernel):
    def __init__(self, spec: KernelSpec, sums: Sequence[Store]) -> None:
        super().__init__(spec, own_rows=False)
        self._sums = sums
        self._element_stores = [each for each in self._element_stores if each not in sums]

    def written(self) -> Generated:
        at, tile, writer = self._at, self._tile, self._writer
        program, shape = at.program_id("program", 0), Shape(tile.rows, tile.lanes)
        at.arange(Shape(rows=tile.rows))
        at.arange(Shape(lanes=tile.lanes))
        running = [
            [
                at.broadcast("column_sum", const(0, each.value.dtype), shape)
                for _ in range(tile.unroll)
            ]
            for each in self._sums
        ]
        programs, blocks = (at.argument((each,), each) for each in ("programs", "blocks"))
        turns = apply(Op.QUOTIENT, blocks - program + programs - 1, programs)
        with writer.loop("turn", const(0, torch.int32), cast(turns, torch.int32)) as turn:
            at.move_to(program + cast(turn, at.index_dtype) * programs)
            self._load_ahead()
            for stage in self.stages:
                self.fold(stage)
            self._add_terms(running)
            self.store()
        self._store_sums(program, running)
        comment = (
            f"{self._name}: rows of up to {tile.lanes * tile.unroll}, {tile.rows} at a time, "
            "and the sums of their columns."
        )
        return finish(self._name, comment, at, self._folder.helpers)

    def _load_ahead(self) -> None:
        """Few programs are resident, so each must wait for memory once a turn, not once a stage."""
        reach = self._values.reach
        loads = [each for each in reach if each.op is Op.LOAD and not each.args and reach[each]]
        for each in loads:
            # Loaded as a row of its own, a weight would reach the others through shared memory.
            reach[each] |= Reach.ROW
        self._values.prepare(loads)
        for each in loads:
            for block in self._whole_row:
                self._values.value(each, block)

    def _add_terms(self, running: Sequence[Sequence[Node]]) -> None:
        self._values.prepare([each.value for each in self._sums])
        for each, sums in zip(self._sums, running, strict=True):
            terms = [self._values.value(each.value, block) for block in self._whole_row]
            pairs = zip(sums, terms, strict=True)
            updated = (so_far + where(self._at.rows.valid, term, 0) for so_far, term in pairs)
            self._folder.update(tuple(sums), tuple(updated))

    def _store_sums(self, program: Node, running: Sequence[Sequence[Node]]) -> None:
        at, tile = self._at, self._tile
        start = self._writer.keep("partial_row", program * at.length)
        for number in range(tile.unroll):
            block = self._block(const(number * tile.lanes, at.index_dtype), at.length)
            for each, sums in zip(self._sums, running, strict=True):
                value = sums[number]
                if tile.rows > 1:
                    text = f"tl.sum({self._writer.text(value)}, 0){at.spread(along_rows=False)}"
                    value = self._writer.let(
                        "column_total", text, value.dtype, Shape(lanes=tile.lanes)
                    )
                at.store(replace(each, value=value, plus=start), block, Reach.LANE)
