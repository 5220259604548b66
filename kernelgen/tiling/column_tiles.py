"""Tiles for columns: neighbours in memory belong to different rows of the reduction."""

from __future__ import annotations

import dataclasses

from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout
from truefold.kernelgen.tiling.sizing import Choice, ceil_div, row_block, vector_width
from truefold.kernelgen.tiling.workload import (
    Workload,
    is_large,
    repays_fitting,
    short_programs,
    split_rows,
)

# What a second kernel still finds in the L2 cache, each half of which has its own copy of a line.
_CACHED_BYTES = 24 << 20
# A matrix of partial sums is no larger. Most of the time that it takes to fold is latency.
_SMALL_BYTES = 5 << 20


def sweeps_apart(layout: Layout, work: Workload, processors: int) -> bool:
    """Whether the folds, the merging of their splits and the stores are best three kernels.

    Each then has its own tile, and no program merges what another does.
    """
    plain = work.stages == 1 and work.loads == 1 and not work.lane_by_lane
    if plain and work.stores_elements and _has_unaligned_columns(layout):
        return True
    if not _is_batch_norm(layout, work) or layout.rows > 64 * processors:
        return False
    cached = layout.rows * layout.length * layout.item_bytes * work.loads <= _CACHED_BYTES
    # Few long columns have so many splits that merging them takes longer than another launch.
    return not cached or (layout.rows < 128 and layout.length > 8192)


def down_columns(layout: Layout, work: Workload, processors: int) -> Choice:
    vector = vector_width(layout, True)
    # Each of a thread's rows has accumulators of its own, and registers limit the loads in flight.
    per_thread = vector if work.is_light else min(vector, 4)
    if work.lane_by_lane:
        tile = Tile(row_block(layout, 128), 1, 8, 1, vector, across_rows=True, looped=True)
        return split_rows(tile, layout, work, 32 * processors)
    costly = work.stages and work.loads == 1 and not work.is_light
    if layout.length <= 32 and costly and vector > 1 and repays_fitting(layout):
        return Tile(256, 1, 32, 4, vector, across_rows=True), 1
    if layout.length <= 32 and work.sweeps > 1:
        if layout.item_bytes < 4:
            return Tile(256, 1, 4, 4, vector, across_rows=True, looped=True), 1
        return Tile(row_block(layout, 64), 4, 4 if layout.length <= 16 else 8, 4, vector, True), 1
    if len(layout.kept) > 1 and layout.known(layout.kept[0].size < 32) and layout.length > 32:
        return _narrow_columns(layout, work, processors, vector)
    if _is_batch_norm(layout, work):
        return _batch_norm(layout, work, processors, vector)
    if not work.stages and _has_wide_columns(layout):
        return _column_stores(layout, work, vector)
    only_folds = work.stages and not work.stores_elements and vector > 1
    if only_folds and layout.known(layout.rows <= 64 * processors) and 32 < layout.length <= 2560:
        small = layout.known(layout.rows * layout.length * layout.item_bytes <= _SMALL_BYTES)
        if small or layout.length <= 512:
            return _whole_columns(layout, vector), 1
    if work.sweeps > 1 and vector > 1 and layout.length <= 256:
        # Few enough rows that the second sweep finds them in the cache.
        warps = 4 if layout.item_bytes < 4 or layout.length <= 64 else 8
        return Tile(row_block(layout, 64), 2 * warps, 8, warps, vector, True, looped=True), 1
    if layout.length <= 256 and layout.rows >= 512 * processors * min(vector, 4):
        rows, unroll = 128 * max(per_thread, 2), 8 if _is_narrow_variance(layout, work) else 4
        return Tile(rows, 1, unroll, 4, vector, across_rows=True, looped=True), 1
    if work.sweeps == 1 and work.loads <= 2 and _has_unaligned_columns(layout):
        if not work.stages:
            return _unaligned_stores(layout)
        if work.loads == 1 and layout.item_bytes == 2 and vector_width(layout, True, (2,)) == 2:
            return _pairs_of_columns(layout, work, processors)
    only_stores = not work.stages and _has_unaligned_columns(layout)
    if only_stores or (vector == 1 and work.sweeps > 1 and layout.known(layout.rows >= 64)):
        # Unaligned stores leave a part of a sector at each end, so a tile's rows must be wide.
        tile = Tile(64, 16, 8, 16, across_rows=True, looped=True)
        return split_rows(tile, layout, work, (4 if only_stores else 1) * processors)
    rows = row_block(layout, 64 if vector > 1 else 32)
    if rows < 32 and vector >= 4 and work.is_light:
        tile = Tile(rows, 256 * vector // rows, 32 // vector, 8, vector, True, looped=True)
        return split_rows(tile, layout, work, 4 * processors)
    warps = 16 if rows < 32 else 4 if work.sweeps == 1 and vector > 1 else 8
    lanes = 32 * warps * per_thread // rows
    # Eight copies of several loads, or of an activation's gradient, take all the registers.
    crowded = work.loads > 2 or (work.sweeps == 1 and work.element_nodes > 20)
    unroll = 2 if crowded else 4 if work.loads == 2 else 8
    deep = _is_narrow_variance(layout, work) and is_large(layout) and layout.length >= 64 * lanes
    unroll = 16 if deep else unroll
    tile = Tile(rows, lanes, unroll, warps, vector, across_rows=True, looped=True)
    # As many warps as a multiprocessor holds at once, which the state's registers limit.
    resident = 64 if vector == 1 or work.is_light else 16 if work.is_heavy else 32
    resident = min(resident, 32) if deep else resident
    if work.sweeps > 1 and rows == 64 and layout.item_bytes < 4:
        # In the second sweep each program merges all the splits of its rows, so they must be few.
        resident = 16 if layout.known(layout.rows <= 2048) else resident
    return split_rows(tile, layout, work, resident // warps * processors)


def _is_batch_norm(layout: Layout, work: Workload) -> bool:
    """Two sweeps down long columns, with more for a thread to hold than a softmax has."""
    return (
        work.stages == 1
        and (work.stores_elements or work.read_again)
        and (work.is_heavy or work.loads > 1 or work.read_again)
        and not work.lane_by_lane
        and _has_wide_columns(layout)
    )


def _has_wide_columns(layout: Layout) -> bool:
    return (
        not layout.serial
        and layout.across_rows(layout.leader)
        and layout.length > 512
        and vector_width(layout, True) > 1
        and not layout.known(layout.kept[0].size < 32)
    )


def _has_unaligned_columns(layout: Layout) -> bool:
    """Many long ones. The wide tile that their stores need takes twice the time to fold them."""
    return (
        not layout.serial
        and layout.across_rows(layout.leader)
        and is_large(layout)
        and layout.known(layout.length > 512)
        and layout.known(layout.kept[0].size >= 64)
        and vector_width(layout, True) <= (2 if layout.item_bytes == 4 else 1)
    )


def _unaligned_stores(layout: Layout) -> Choice:
    """One step to a program, as wide as can be: a store leaves a part of a sector at each end."""
    vector = vector_width(layout, True, (2,)) if layout.item_bytes == 2 else 1
    if layout.known(layout.rows >= 4096):
        rows, lanes, unroll, warps = 1024, 1, 4, 8
    else:
        rows, lanes, unroll, warps = 128, 2, 8, 4
    tile = Tile(rows, lanes, unroll, warps, vector, across_rows=True, looped=True, split=True)
    return tile, short_programs(layout, lanes * unroll)


def _pairs_of_columns(layout: Layout, work: Workload, processors: int) -> Choice:
    """Folds of 16-bit columns, with two to a load."""
    rows, lanes, unroll = (128, 4, 16) if work.is_heavy else (64, 8, 8)
    warps = 8 if work.is_heavy or work.is_light else 4
    tile = Tile(rows, lanes, unroll, warps, vector=2, across_rows=True, looped=True)
    return split_rows(tile, layout, work, (64 if work.is_heavy else 32) // warps * processors)


def _is_narrow_variance(layout: Layout, work: Workload) -> bool:
    """A longer step merges its costly state less often, and keeps more small loads in flight."""
    alone = work.sweeps == 1 and work.loads == 1 and not work.element_nodes
    return alone and work.state_bytes == 16 and layout.item_bytes < 4


def _whole_columns(layout: Layout, vector: int) -> Tile:
    """Partial sums, say. All the time is latency, so each sector's column is loaded at once."""
    lanes, unrolls = (64, (4, 8)) if layout.length <= 512 else (256, (3, 5, 10))
    unroll = next(each for each in unrolls if layout.length <= lanes * each)
    rows = row_block(layout, 32 // layout.item_bytes)
    return Tile(rows, lanes, unroll, lanes // 16, vector, across_rows=True)


def _batch_norm(layout: Layout, work: Workload, processors: int, vector: int) -> Choice:
    """Two programs to a multiprocessor, so that all start at once with up to 128 registers."""
    if work.state_bytes < 16 and work.loads <= 5:
        rows, per_thread = 64, vector
        unroll = 2 if not work.read_again or work.loads > 3 else 4 if work.loads > 1 else 8
    else:
        # Each program of a second sweep merges all its splits, and a narrower tile has fewer.
        rows, per_thread = 64 if work.read_again else 32, min(vector, 4)
        unroll = 8 if work.read_again and work.loads == 1 else 4 if work.loads <= 3 else 2
        unroll = 16 if _is_narrow_variance(layout, work) else unroll
    rows = row_block(layout, rows)
    tile = Tile(rows, 256 * per_thread // rows, unroll, 8, vector, across_rows=True, looped=True)
    splits = 2 * processors // ceil_div(layout.rows, rows)
    if splits < 2:
        return tile, 1
    return dataclasses.replace(tile, split=True, descending=work.read_again), splits


def _column_stores(layout: Layout, work: Workload, vector: int) -> Choice:
    """Short programs, so that memory is walked in order. Each loads its rows' own values once."""
    rows, unroll = row_block(layout, 64), 4 if work.loads <= 2 else 2
    tile = Tile(
        rows, 128 * vector // rows, unroll, 4, vector, across_rows=True, looped=True, split=True
    )
    return tile, short_programs(layout, 8 * tile.lanes)


def _narrow_columns(layout: Layout, work: Workload, processors: int, vector: int) -> Choice:
    """A batch of matrices with few columns. A warp stays within one or two of them."""
    if vector > 1:
        tile = Tile(row_block(layout, 16), 16, 8, 1, vector, across_rows=True, looped=True)
    elif work.sweeps > 1 and layout.known(layout.kept[0].size > 8):
        tile = Tile(row_block(layout, 32), 32, 4, 8, looped=True)
    else:
        tile = Tile(row_block(layout, 16), 8, 8, 4, across_rows=True, looped=True)
    return split_rows(tile, layout, work, 32 // tile.warps * processors)
