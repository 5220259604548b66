"""Tiles for rows whose elements are neighbours in memory."""

from __future__ import annotations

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
from truefold.kernelgen.tiling.workload import (
    UNROLLED,
    Workload,
    is_large,
    repays_fitting,
    split_rows,
    unrolled,
)

# About the row that one program walks in the time that a second launch takes.
_ONE_LAUNCH = 32768
# The GPU starts at most 1.5 programs a nanosecond. Between two, it reads this and writes as much.
_LEAST_BYTES = 1400


def short_rows(layout: Layout, work: Workload) -> Tile:
    """A few threads to a row, each with many of its elements, so that little crosses lanes."""
    block = power_of_two(layout.length, 4)
    # In a narrow type four elements read as fast as a whole vector, and serve more lengths.
    narrow = layout.item_bytes < 4 and block > UNROLLED
    vector = vector_width(layout, False, (4 if narrow else VECTOR_BYTES // layout.item_bytes,))
    if work.sweeps > 1:
        # The cache does not merge stores as it does loads, so a row needs neighbouring threads.
        unroll = 8 if narrow and vector == 1 and block > 16 else 4
        threads = min(32, max(min(block // vector, 2), block // (unroll * vector)))
        rows_each = max(1, 16 * threads // block) if vector > 1 else 2 if block <= 8 else 1
    elif vector > 1:
        threads = max(min(block // vector, 2), block * max(layout.item_bytes, 2) // 64)
        rows_each = 1 if block > (16 if work.is_heavy else 256) else 2
    else:
        return unrolled(layout) if block <= UNROLLED and layout.kept else _scalars(layout, work)
    lanes = threads * vector
    return Tile(row_block(layout, 128 // threads * rows_each), lanes, block // lanes, 4, vector)


def in_pairs(layout: Layout, work: Workload) -> Tile | None:
    """For a large 16-bit tensor whose rows allow two elements to a load, and no more."""
    plain = work.stages == 1 and work.loads == 1 and layout.item_bytes == 2
    if not (plain and repays_fitting(layout) and len(layout.reduced) == 1):
        return None
    # Longer rows would gain too, but by a kernel for every few lengths.
    if not 32 < layout.length <= 256 or vector_width(layout, False, (4, 2)) != 2:
        return None
    # A fold has little to do for each element, so its threads take twice as many.
    lanes = max(power_of_two(layout.length) // (8 if work.sweeps > 1 else 16), 8)
    unroll = ceil_div(layout.length, lanes)
    rows_each = 2 if work.sweeps == 1 and unroll <= 12 else 1
    return Tile(256 // lanes * rows_each, lanes, unroll, 4, vector=2, fitted=True)


def _starts_too_slowly(layout: Layout, work: Workload) -> bool:
    """Whether programs of one row would take longer to start than to move their memory."""
    small = layout.known(layout.length * layout.item_bytes < _LEAST_BYTES)
    return small and work.loads == 1 and is_large(layout)


def _scalars(layout: Layout, work: Workload) -> Tile:
    """Unaligned rows, one element to a load. A loop wastes less on padding than a block would."""
    if layout.item_bytes >= 4:
        lanes, rows_each = 2 if layout.length <= 64 else 8, 2
    else:
        lanes = min(8, power_of_two(layout.length, 32) // 32) if layout.length <= 1024 else 16
        # A thread that has a row to itself is quicker in the loop, unless its state is heavy.
        straight = layout.length <= 64 and (lanes > 1 or work.is_heavy)
        if straight and work.loads == 1 and repays_fitting(layout):
            rows_each = 2 if layout.length <= 24 * lanes else 1
            return Tile(128 // lanes * rows_each, lanes, 32, 4)
        rows_each = 2 if lanes == 1 or work.is_heavy else 1
    return Tile(row_block(layout, 128 // lanes * rows_each), lanes, 8, 4, looped=True)


def long_rows(layout: Layout, work: Workload, processors: int) -> Choice:
    full = VECTOR_BYTES // layout.item_bytes
    dense = len(layout.reduced) == 1 and layout.is_dense(layout.leader, layout.reduced[0])
    peel = full if dense and vector_width(layout, False, (full,)) == 1 else 0
    vector = peel or vector_width(layout, False)
    # A peeled row has a program to itself.
    plain = work.stages == 1 and work.stores_elements and not work.is_heavy
    if peel and plain and repays_fitting(layout) and _starts_too_slowly(layout, work):
        return short_rows(layout, work), 1
    lone = work.stages == 1 and layout.known(8 * layout.rows <= processors)
    if lone and work.loads > 4 and layout.length <= _ONE_LAUNCH < layout.length * work.loads:
        # The bounds checks of many indices, say: a short row, but too much work for one program.
        short = Tile(1, 128 * vector, 1, 4, vector, looped=True, peel=peel)
        return split_rows(short, layout, work, 2 * processors)
    # A 16-bit fold that is not light is bound by instructions, so padding and warps cost time.
    costly = vector == 8 and work.sweeps == 1 and not work.is_light
    if costly and 1024 < layout.length <= 4096 and layout.known(layout.rows >= 64 * processors):
        warps = 1 if layout.length <= 2048 else 2
        unroll = next(n for n in range(5, 9) if layout.length <= n * 256 * warps)
        if peel or unroll < 8:
            return Tile(1, 256 * warps, unroll, warps, vector, peel=peel), 1
    if tile := _fitted_folds(layout, work, vector, peel):
        return tile, 1
    if layout.length <= (16384 if work.sweeps > 1 else 4096 if work.is_heavy else 2048):
        return _whole_rows(layout, work, processors, vector, peel), 1
    return _looped(layout, work, processors, vector, peel)


def _fitted_folds(layout: Layout, work: Workload, vector: int, peel: int) -> Tile | None:
    """For a large tensor's unaligned fp32 rows, where a costly fold would be slowed by padding."""
    costly = work.sweeps == 1 and work.stages == 1 and work.loads == 1 and not work.is_light
    large = isinstance(layout.length, int) and is_large(layout)
    if not (costly and large and layout.item_bytes == 4 and peel and 1024 < layout.length <= 4096):
        return None
    unroll = ceil_div(layout.length - layout.length % peel, 256)
    return Tile(1, 256, unroll, 2, vector, peel=peel, fitted=True)


def _whole_rows(layout: Layout, work: Workload, processors: int, vector: int, peel: int) -> Tile:
    block = power_of_two(layout.length, 1024)
    warps = min(32, max(1, block // (128 * max(vector, 4))))
    # Padding costs instructions, which only narrow types are short of.
    costly = peel > 4 and work.sweeps == 1 and (block == 1024 or not work.is_light)
    many = layout.known(layout.rows >= 64 * processors)
    if costly and many and 16 * layout.length <= 11 * block:
        return _scalars(layout, work)
    tight = vector > 4 and not peel and block not in (2048, 4096)
    unroll = 3 if tight and 4 * layout.length <= 3 * block else 4
    # Programs start only so fast, and one that stores little needs a few kilobytes to read.
    rows = row_block(layout, 4) if warps == 1 and work.sweeps == 1 and not peel else 1
    return Tile(rows, block // 4, unroll, max(warps, rows // 2), vector, peel=peel)


def _looped(layout: Layout, work: Workload, processors: int, vector: int, peel: int) -> Choice:
    per_thread = max(vector, 4)
    few = layout.known(layout.rows * layout.length <= 256 * processors * per_thread)
    if few and work.sweeps == 1 and layout.length > _ONE_LAUNCH:
        # All of it is a step or two for each program. A heavy state is slow to cross warps.
        warps, vector = (1, peel or min(vector, 4)) if work.is_heavy else (4, vector)
        lanes = 32 * warps * max(vector, 4)
        tile = Tile(1, lanes, 4 // warps, warps, vector, looped=True, peel=peel)
        return split_rows(tile, layout, work, 2 * processors)
    if work.sweeps > 1:
        # With one or two rows on each multiprocessor, the second sweep finds them in the L2 cache.
        alone = layout.length * layout.item_bytes > 128 << 10 and layout.rows >= processors
        # A long expression takes so many registers that a program of 16 warps would run alone.
        warps = 32 if alone else 8 if work.element_nodes > 32 else 16
    else:
        warps = 1 if layout.length <= 16384 and layout.rows >= 16 * processors else 4
    unroll = 8 if work.is_heavy and work.sweeps == 1 and vector > 4 else 4
    if peel and work.stores_elements:
        # Stores are slow where two warps share a cache line, and more so over what was just read.
        peel *= LINE_BYTES // VECTOR_BYTES
        if not work.stages and layout.length >= 4096 * per_thread:
            warps, unroll = 32, 1
    tile = Tile(1, 32 * warps * per_thread, unroll, warps, vector, looped=True, peel=peel)
    if few and layout.length <= _ONE_LAUNCH:
        return tile, 1
    resident = 64 if work.is_light else 32
    return split_rows(tile, layout, work, resident // warps * processors)
