"""The rule that picks a scan's tile from the sizes. `bench/scans.py --tune` times its neighbours.

A row that one program walks alone is read once, and waits for nothing. A split row either waits
in a look-back or is read twice. So where rows are few, a program first gets more warps and loads a
step ahead, and only then are rows split. Each thread reads the total of every warp, so a program
has eight warps at most, and each of its threads many elements.

In a scan's tile, a lane holds `unroll` consecutive elements of its row.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from truefold.kernelgen.tiling import forcing
from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout
from truefold.kernelgen.tiling.sizing import (
    LINE_BYTES,
    VECTOR_BYTES,
    Choice,
    ceil_div,
    power_of_two,
    row_block,
    vector_width,
)

_WARP = 32
_SECTOR_BYTES = 32
# A row of so few steps is walked in about the time that a second launch takes.
_ONE_LAUNCH = 8


@dataclass(frozen=True)
class ScanWork:
    """What the rule needs to know of the expression.

    Attributes:
        held_bytes: What a thread holds for one element: the scans' states, and its operands.
        combine_nodes: The size of the scans' combines.
        lane_by_lane: There is no `tl.associative_scan`, so lanes should be few.
        crosswise: An output has its neighbours along another kind of axis than the leader.
    """

    held_bytes: int
    combine_nodes: int
    reverse: bool
    lane_by_lane: bool
    crosswise: bool

    @property
    def per_thread(self) -> int:
        """How many elements a thread has the registers for."""
        return 16 if self.held_bytes <= 16 else 8 if self.held_bytes <= 32 else 4

    @property
    def is_light(self) -> bool:
        """A plain sum of 32 bits, say."""
        return self.held_bytes <= 8

    @property
    def is_costly(self) -> bool:
        """Whether instructions bound it, so that it needs warps more than loads in flight."""
        return self.combine_nodes > 12


Heuristic = Callable[[Layout, ScanWork, int], Choice]


def by_size(layout: Layout, work: ScanWork, processors: int) -> Choice:
    across_rows = layout.across_rows(layout.leader)
    if work.lane_by_lane:
        return _lane_by_lane(layout, work, processors, across_rows)
    if work.crosswise:
        tile = Tile(row_block(layout, 32), 4 * work.per_thread, 1, 4, 1, across_rows, looped=True)
        return _split(tile, layout, processors)
    return (_columns if across_rows else _rows)(layout, work, processors)


def _rows(layout: Layout, work: ScanWork, processors: int) -> Choice:
    """A program of one warp scans by shuffles alone, with no barrier."""
    widest = min(work.per_thread, VECTOR_BYTES // layout.item_bytes)
    vector = vector_width(layout, False, (widest, widest // 2))
    in_a_warp = _WARP * work.per_thread
    if layout.length <= 2 * in_a_warp:
        lanes = power_of_two(layout.length, 8 if layout.kept else 256)
        rows = max(1, 2 * in_a_warp // lanes) if layout.kept else 1
        return Tile(rows, lanes, 1, 1, vector), 1
    if layout.rows >= 4 * processors or layout.length <= 8 * in_a_warp:
        warps = 1 if layout.rows >= 16 * processors else 4
        tile = Tile(1, warps * in_a_warp, 1, warps, vector, looped=True)
        return _peeled(tile, layout, work, widest), 1
    # Few programs have to keep the memory busy, so a thread holds twice as much of a narrow type.
    lanes = 8 * in_a_warp * (2 if work.is_light and vector > 4 else 1)
    tile = Tile(1, lanes, 1, 8, vector, looped=True, prefetch=True)
    if _is_enough(tile, layout, processors):
        return _peeled(tile, layout, work, widest), 1
    # While a program waits its loads are idle, so it holds all that it has registers for.
    lanes //= 2 if work.is_costly or vector == 1 else 1
    return Tile(1, lanes, 1, 4, vector, split=True), ceil_div(layout.length, lanes)


def _peeled(tile: Tile, layout: Layout, work: ScanWork, vector: int) -> Tile:
    """Vectors for unaligned rows that are long enough to repay two more steps."""
    dense = len(layout.reduced) == 1 and layout.is_dense(layout.leader, layout.reduced[0])
    if tile.vector > 1 or work.reverse or not dense or layout.length <= 2 * tile.lanes:
        return tile
    peel = min(LINE_BYTES // layout.item_bytes, _WARP * tile.warps)
    return dataclasses.replace(tile, vector=vector, peel=peel)


def _columns(layout: Layout, work: ScanWork, processors: int) -> Choice:
    widest = min(8 if work.is_light else 4, VECTOR_BYTES // layout.item_bytes)
    if layout.widest_bytes > 4:
        widest = 2  # With more, 64-bit values would change threads by way of shared memory.
    vector = vector_width(layout, True, (widest, widest // 2))
    unroll = max(2, min(8, (32 if work.is_light else work.per_thread) // vector))
    if layout.length > 32 and layout.known(layout.kept[0].size * layout.item_bytes < _SECTOR_BYTES):
        # Neighbouring lanes share a sector, so they must be stored together.
        rows = row_block(layout, 4)
        narrow = Tile(rows, 2 * _WARP * work.per_thread // rows, 1, 2, 1, True, looped=True)
        return _split(narrow, layout, processors)
    if layout.length <= 32 or layout.rows >= 256 * processors * vector:
        # There are columns enough for each thread to walk its own.
        return Tile(128 * max(vector, 2), 1, unroll, 4, vector, across_rows=True, looped=True), 1

    def tile(rows: int, warps: int, unroll: int, prefetch: bool = False) -> Tile:
        rows = row_block(layout, rows)
        lanes = max(_WARP * warps * vector // rows, 1)
        return Tile(rows, lanes, unroll, warps, vector, True, looped=True, prefetch=prefetch)

    # A heavy state leaves a thread few elements, and a wider tile would make a step too short.
    line = min(64 if work.is_light else 32, LINE_BYTES // layout.item_bytes)
    if layout.length <= 512:
        return tile(line, 4, unroll), 1
    unroll = 8 if work.is_light else unroll
    if layout.rows > 4 * processors * line:
        return tile(line, 4, unroll), 1
    # With eight warps on a multiprocessor, a thread has all the registers that it can address.
    held = 64 if vector > 4 else 32 if work.held_bytes <= 20 else work.per_thread
    deep = min(16, held // vector)
    for warps in (2, 4):
        if warps * layout.rows > 4 * processors * line:
            return tile(line, warps, deep, prefetch=True), 1
    for rows in (line, line // 2):
        if _is_enough(each := tile(rows, 8, deep, prefetch=True), layout, processors):
            return each, 1
    if vector == 1 and layout.rows >= 128:
        # Unaligned stores leave a part of a sector at each end, so a tile's rows must be wide.
        return _split(tile(128, 8, unroll), layout, processors)
    return _split(tile(line, 4, unroll), layout, processors)


def _lane_by_lane(layout: Layout, work: ScanWork, processors: int, across_rows: bool) -> Choice:
    """Each lane costs a sum over the lanes, which many elements in each thread make up for."""
    if across_rows and layout.rows >= _WARP:
        # With two columns to a thread, Triton 2.1 mixes up the layouts of a value and its index.
        tile = Tile(_WARP * (2 if work.is_light else 1), 1, 8, 1, across_rows=True, looped=True)
    elif layout.kept and layout.length <= 64:
        tile = Tile(_WARP, 1, 8, 1, looped=True)
    else:
        tile = Tile(1, _WARP, work.per_thread, 1, looped=True)
    return _split(tile, layout, processors)


def _is_enough(tile: Tile, layout: Layout, processors: int) -> bool:
    """Whether splitting the rows would gain less than reading them again costs."""
    short = layout.length <= _ONE_LAUNCH * tile.lanes * tile.unroll
    return short or 4 * layout.rows >= 3 * processors * tile.rows


def _split(tile: Tile, layout: Layout, processors: int) -> Choice:
    """Splits rows, if there are too few to give each multiprocessor some warps."""
    span = tile.lanes * tile.unroll
    resident = 12 if tile.rows * span > 32 * _WARP * tile.warps else 32  # Registers limit them.
    programs = resident // tile.warps * processors
    blocks = ceil_div(layout.rows, tile.rows)
    if 4 * blocks > programs or layout.length <= _ONE_LAUNCH * span:
        return tile, 1
    # Each program folds the totals before its own, which should take it only a few steps.
    splits = min(programs // blocks, max(4 * span, 512))
    return dataclasses.replace(tile, split=True), splits


_in_force: list[Heuristic] = [by_size]


def choose(layout: Layout, work: ScanWork, processors: int) -> Choice:
    """The choice of the heuristic in force."""
    return _in_force[-1](layout, work, processors)


def using(heuristic: Heuristic) -> contextlib.AbstractContextManager[None]:
    """Puts `heuristic` in place of ours, in the whole process. For tests and tuning."""
    return forcing.replacing(_in_force, heuristic)
