"""The family of a norm's backward pass: work on whole rows, and sums down the columns, in one read.

Cut into passes, such a computation would read its inputs twice. Here the first kernel does the
rows and leaves partial column sums, and a small second computation adds those up.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from truefold.kernelgen.emit import column_sums
from truefold.kernelgen.emit.expanding import flags_in_force
from truefold.kernelgen.families import passes, rows
from truefold.kernelgen.families.chaining import chained
from truefold.kernelgen.families.launches import Plan, launch_of
from truefold.kernelgen.ir import monoids
from truefold.kernelgen.ir.autodiff import total
from truefold.kernelgen.ir.computation import Computation, Store, TensorSpec, roots_of
from truefold.kernelgen.ir.expression import Node, substitute, walk
from truefold.kernelgen.ir.opcodes import STRUCTURAL, Op
from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout, lay_out
from truefold.kernelgen.tiling.operands import spec_of
from truefold.kernelgen.tiling.sizing import ceil_div, power_of_two, row_block, vector_width

# A thread holds this many elements of each operand and of each running sum, which takes about
# half of the 128 registers that it has when a multiprocessor holds `_RESIDENT` elements.
_PER_THREAD = 16
_RESIDENT = 8192
_MOST_SUMS = 4
_PLAIN = (Op.CONST, Op.NUMBER, Op.LOAD, Op.IOTA, Op.FOLD, Op.FIELD)


def plan(computation: Computation, processors: int) -> Plan | None:
    kept = computation.real(computation.kept)
    if computation.zeroed or computation.serial is not None or not kept:
        return None
    by_row = [each for each in computation.stores if computation.store_axes(each) & kept]
    others = [each for each in computation.stores if each not in by_row]
    sums = _column_sums(computation, by_row, others)
    if not sums or not computation.length <= _RESIDENT:
        return None

    first = computation.blank()
    first.outputs, first.stores = list(computation.outputs), list(by_row)
    along_row = first.strides_over(first.reduced)
    partials = []
    for fold in sums:
        partials.append(first.add_output(TensorSpec.contiguous([first.length], fold.dtype)))
        first.write(partials[-1], fold.args[0], along_row)
    layout = lay_out(first)
    if layout.across_rows(layout.leader):
        return None

    tile = _tile(layout)
    blocks = ceil_div(layout.rows, tile.rows)
    most = processors * max(1, _RESIDENT // (32 * tile.warps * _PER_THREAD))
    programs = most if blocks >= most else blocks
    first.outputs[-len(sums) :] = [
        TensorSpec.contiguous([programs, first.length], fold.dtype) for fold in sums
    ]
    kernel = column_sums.generate(spec_of(first, layout, tile, flags_in_force()), len(sums))
    named = {"programs": programs, "blocks": blocks}
    launch = launch_of(kernel, (programs, 1, 1), first, layout, named)
    second = _finishing(first, others, dict(zip(sums, partials, strict=True)), programs)
    plans = [rows.plan(each, processors) for each in passes.split(second)]
    return chained(computation, [Plan(tile.schedule, tuple(first.outputs), 0, (launch,)), *plans])


def _column_sums(
    computation: Computation, by_row: Sequence[Store], others: Sequence[Store]
) -> list[Node]:
    """The sums over all rows, if they are all that `others` need of the rows. Else none."""
    kept, row = computation.real(computation.kept), computation.real(computation.reduced)
    axes = computation.axes_under(roots_of(others))

    def is_column_sum(value: Node) -> bool:
        if value.op is not Op.FOLD or value.detail.reduction is not monoids.total(value.dtype):
            return False
        return computation.real(value.detail.axes) == kept and row <= axes[value.args[0]]

    outside = walk(roots_of(others), lambda each: not is_column_sum(each))
    sums = list(filter(is_column_sum, outside))
    inside = walk([*roots_of(by_row), *(each.args[0] for each in sums)])
    folded = {computation.real(each.detail.axes) for each in inside if each.op is Op.FOLD}
    suits = (
        row
        and folded <= {row}
        and len(sums) <= _MOST_SUMS
        and all(each.op in _PLAIN or each.op not in STRUCTURAL for each in (*inside, *outside))
        and all(kept <= computation.store_axes(each) for each in by_row)
        and not any(axes[each] & kept for each in outside)
    )
    return sums if suits and (by_row or folded) else []


def _tile(layout: Layout) -> Tile:
    """As few warps as hold a row. Programs that wait for memory at different times keep it busy."""
    block = power_of_two(layout.length, 32)
    unroll, lanes = (3, block // 4) if 4 * layout.length <= 3 * block else (2, block // 2)
    count = row_block(layout, max(1, 32 * _PER_THREAD // block))
    warps = max(1, count * block // (32 * _PER_THREAD))
    return Tile(
        rows=count, lanes=lanes, unroll=unroll, warps=warps, vector=vector_width(layout, False)
    )


def _finishing(
    first: Computation, stores: Sequence[Store], partials: dict[Node, int], programs: int
) -> Computation:
    """`stores`, with the programs of the first kernel in place of the rows."""
    axis, *others = sorted(first.real(first.kept))
    sizes = [programs if a == axis else 1 if a in others else n for a, n in enumerate(first.sizes)]
    second = dataclasses.replace(first.blank(), sizes=tuple(sizes), outputs=list(first.outputs))
    summed = second.real([axis])
    strides = second.strides_over([*summed, *second.reduced])
    totals = {
        monoids.fields_of(fold)[0]: total(second.load(buffer, strides), summed)
        for fold, buffer in partials.items()
    }
    second.stores = [each.mapped(lambda value: substitute([value], totals)[0]) for each in stores]
    return second
