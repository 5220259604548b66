"""The rule that picks a schedule and a tile from the sizes. There is no autotuning.

The tiles come from `bench/reductions_tune.py` on an H100 and from models' kernels on an H200, and
the thresholds between them are estimates. The rule also keeps the classes of kernel few: sizes are
arguments, and choose a kernel only by their rough magnitude and their alignment, except where a
large tensor has its tile fitted to its rows.
"""

from __future__ import annotations

import dataclasses

from truefold.kernelgen.tiling.column_tiles import down_columns
from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout
from truefold.kernelgen.tiling.row_tiles import in_pairs, long_rows, short_rows
from truefold.kernelgen.tiling.sizing import Choice, ceil_div, power_of_two, row_block, vector_width
from truefold.kernelgen.tiling.workload import (
    UNROLLED,
    Workload,
    repays_fitting,
    short_programs,
    split_rows,
    unrolled,
)

_SHORT_ROW = 512


def by_size(layout: Layout, work: Workload, processors: int) -> Choice:
    tile, splits = _by_magnitude(layout, work, processors)
    if not tile.looped and layout.reduced and repays_fitting(layout):
        # The aligned middle of a peeled row is a whole number of vectors.
        unroll = ceil_div(layout.length - layout.length % (tile.peel or 1), tile.lanes)
        # Masks alone cost too little to make another kernel, but for a heavy state or many blocks.
        if unroll < tile.unroll or unroll > UNROLLED or work.is_heavy:
            tile = dataclasses.replace(tile, unroll=unroll, fitted=True)
    return tile, splits


def _by_magnitude(layout: Layout, work: Workload, processors: int) -> Choice:
    if layout.serial:
        return _outer_product(layout, work, processors)
    across_rows = layout.across_rows(layout.leader)
    if not layout.reduced or (across_rows and layout.length <= UNROLLED):
        return unrolled(layout), 1
    if across_rows:
        return down_columns(layout, work, processors)
    if work.lane_by_lane and layout.length > 128:
        tile = Tile(row_block(layout, 16), 32, 4, 4, vector_width(layout, False), looped=True)
        return split_rows(tile, layout, work, 8 * processors)
    if not work.stages and layout.kept and layout.transposes(layout.reduced[0], layout.kept[0]):
        return _square(layout)
    if work.crosswise:
        return _transposing(layout, work, processors)
    if layout.length <= _SHORT_ROW:
        return in_pairs(layout, work) or short_rows(layout, work), 1
    return long_rows(layout, work, processors)


def _transposing(layout: Layout, work: Workload, processors: int) -> Choice:
    """A tile that is wide both ways, so that loads and stores each move whole sectors."""
    vector = vector_width(layout, False)
    if layout.length > 256:
        tile = Tile(row_block(layout, 16), 256, 2, 16, vector, looped=True)
        return split_rows(tile, layout, work, 2 * processors)
    block = power_of_two(layout.length, 32)
    rows, unroll = row_block(layout, 128 if block == 32 else 32), 4 if vector > 1 else 8
    return Tile(rows, block // unroll, unroll, 8 if block == 256 else 4, min(vector, 8)), 1


def _square(layout: Layout) -> Choice:
    """A transposing copy, with whatever pointwise work is fused to it."""
    vector = vector_width(layout, False)
    while vector > 1 and not layout.known(layout.kept[0].size % vector == 0):
        vector //= 2
    tile = Tile(64, 64, 1, 8, vector, across_rows=True, looped=True, split=True, both_ways=True)
    return tile, short_programs(layout, 64)


def _outer_product(layout: Layout, work: Workload, processors: int) -> Choice:
    """A thread keeps its rows, and meets many columns with each value that a serial fold loads."""
    unroll = min(32, power_of_two(layout.length, 2)) if layout.reduced else 1
    tile = Tile(row_block(layout, 128), 1, unroll, 2, looped=bool(layout.reduced))
    return split_rows(tile, layout, work, 16 * processors)
