"""The tiles of top-k and of sampling, and when a row is first cut into groups."""

from __future__ import annotations

from truefold.kernelgen.ir.selection import DRAW_LANES
from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout
from truefold.kernelgen.tiling.sizing import power_of_two, row_block, vector_width

# The most elements that a program holds in its registers while it chooses among them.
MAX_LANES = 8192
# Up to this many winners, taking them out one by one costs less than a threshold and a sort.
ONE_BY_ONE = 16

# Sixteen elements to a thread. A row within one warp is folded with no barrier.
_IN_A_WARP = 512
_GROUP_SIZES = (16, 256)
_IN_A_PROGRAM_OF_GROUPS = 4096
# Below this many elements in all, two more launches cost more than they save.
_WORTH_GROUPING = 1 << 21


def group_size(rows: int, length: int, k: int) -> int | None:
    """How many neighbours make a group; None if a row is better taken whole.

    Choosing among `length / size` maxima and then `k * size` elements costs least where the two
    are equal.
    """
    if length <= MAX_LANES and (length < max(128 * k, 1024) or rows * length < _WORTH_GROUPING):
        return None
    size, most = _GROUP_SIZES[0], min(_GROUP_SIZES[1], MAX_LANES // power_of_two(k, 1))
    while size < most and 2 * k * size * size < length:
        size *= 2
    return size


def selecting(layout: Layout, candidates: int, k: int, may_transpose: bool) -> Tile:
    lanes = power_of_two(candidates, 2)
    across = may_transpose and layout.across_rows(layout.leader)
    rows = min(32, MAX_LANES // 2 // lanes) if across else _IN_A_WARP // lanes
    rows = row_block(layout, rows) if rows > 1 else 1
    warps = max(1, rows * lanes // _IN_A_WARP)
    # Where many win, neighbouring threads should hold neighbours, whose stores then coalesce.
    crowded = k > ONE_BY_ONE and 4 * k >= lanes and not across
    vector = 1 if crowded else vector_width(layout, across)
    return Tile(rows, lanes, unroll=1, warps=warps, vector=vector, across_rows=across)


def ranking(k: int) -> Tile:
    """Four winners to a thread share each load of another's key."""
    lanes = power_of_two(k, 32)
    return Tile(rows=1, lanes=lanes, unroll=1, warps=max(1, lanes // 128))


def grouping(layout: Layout, size: int) -> Tile:
    across = layout.across_rows(layout.leader)
    vector = vector_width(layout, across)
    groups = _IN_A_PROGRAM_OF_GROUPS // size
    groups = row_block(layout, groups) if across else groups
    return Tile(groups, size, unroll=1, warps=4, vector=vector, across_rows=across)


def drawing(layout: Layout) -> Tile:
    """Eight elements to a thread in a block, and in a long row four blocks in flight."""
    lanes = DRAW_LANES if layout.length > DRAW_LANES // 2 else power_of_two(layout.length, 32)
    return Tile(
        rows=1,
        lanes=lanes,
        unroll=4 if layout.length > 4 * DRAW_LANES else 1,
        warps=max(1, lanes // 256),
        vector=vector_width(layout, across_rows=False),
        looped=True,
    )


def depth(layout: Layout, tile: Tile) -> int:
    """A block that holds all the elements that one lane meets. Mostly, one to a thread will do."""
    threads = min(tile.lanes, 32 * tile.warps)
    return threads if layout.length <= threads * tile.lanes else tile.lanes
