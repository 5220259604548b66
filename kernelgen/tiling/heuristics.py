"""The rule that picks a schedule and a tile from the sizes. There is no autotuning.

The tiles come from `bench/reductions_tune.py` on an H100 and from models' kernels on an H200, and
the thresholds between them are estimates. The rule also keeps the classes of kernel few: sizes are
arguments, and choose a kernel only by their rough magnitude and their alignment, except where a
large 16-bit tensor has its tile fitted to its rows.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout

# An H100's or H200's, assumed when there is no GPU to ask.
PROCESSORS = 132

_VECTOR_BYTES = 16
_LINE_BYTES = 128
UNROLLED = 8
_SHORT_ROW = 512
_MAX_SPLITS = 2048
_GRID_HEIGHT = 65535
# About the row that one program walks in the time that a second launch takes.
_ONE_LAUNCH = 32768
# What a second kernel still finds in the L2 cache, each half of which has its own copy of a line.
_CACHED_BYTES = 24 << 20
# A matrix of partial sums is no larger. Most of the time that it takes to fold is latency.
_SMALL_BYTES = 5 << 20
# In elements.
_LARGE = 1 << 25


@dataclass(frozen=True)
class Workload:
    """What the rule needs to know of the expression.

    Attributes:
        stages: How many folds in a row need the result of the one before.
        stores_elements: Some output has a value for each element.
        state_bytes: The size of all the folds' states for one row.
        lane_by_lane: Some fold must meet a block's lanes one at a time, so they should be few.
        crosswise: An output has its neighbours in different rows, where the leader has not.
        element_nodes: The size of the expression that is stored for each element.
        loads: How many values are loaded for each element, beside those that all rows share.
        read_again: These are the folds of a computation whose second sweep is planned apart.
    """

    stages: int
    stores_elements: bool
    state_bytes: int
    lane_by_lane: bool
    crosswise: bool
    element_nodes: int
    loads: int
    read_again: bool = False

    @property
    def sweeps(self) -> int:
        """How many times each element is visited."""
        return self.stages + self.stores_elements

    @property
    def is_light(self) -> bool:
        """A plain sum, say. The assembler keeps few of its loads in flight, so it needs threads."""
        return self.sweeps == 1 and self.state_bytes <= 4

    @property
    def is_heavy(self) -> bool:
        """Whether combining two states costs much more than lifting an element."""
        return self.state_bytes > 8


# A tile, and among how many programs a row is split.
Choice = tuple[Tile, int]


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def by_size(layout: Layout, work: Workload, processors: int) -> Choice:
    tile, splits = _by_magnitude(layout, work, processors)
    if not tile.looped and layout.reduced and _repays_fitting(layout):
        # The aligned middle of a peeled row is a whole number of vectors.
        unroll = ceil_div(layout.length - layout.length % (tile.peel or 1), tile.lanes)
        # Masks alone cost too little to make another kernel, but for a heavy state or many blocks.
        if unroll < tile.unroll or unroll > UNROLLED or work.is_heavy:
            tile = dataclasses.replace(tile, unroll=unroll, fitted=True)
    return tile, splits


def _repays_fitting(layout: Layout) -> bool:
    """Narrow types are short of instructions, and a large tensor is worth a kernel of its own."""
    return isinstance(layout.length, int) and layout.item_bytes < 4 and _is_large(layout)


def _is_large(layout: Layout) -> bool:
    return layout.known(layout.rows * layout.length >= _LARGE)


def _by_magnitude(layout: Layout, work: Workload, processors: int) -> Choice:
    if layout.serial:
        return _outer_product(layout, work, processors)
    across_rows = layout.across_rows(layout.leader)
    if not layout.reduced or (across_rows and layout.length <= UNROLLED):
        return _unrolled(layout), 1
    if across_rows:
        return _column(layout, work, processors)
    if work.lane_by_lane and layout.length > 128:
        tile = Tile(row_block(layout, 16), 32, 4, 4, vector_width(layout, False), looped=True)
        return _split(tile, layout, work, 8 * processors)
    if not work.stages and layout.kept and layout.transposes(layout.reduced[0], layout.kept[0]):
        return _square(layout)
    if work.crosswise:
        return _transposing(layout, work, processors)
    if layout.length <= _SHORT_ROW:
        return _short_rows(layout, work), 1
    return _long_rows(layout, work, processors)


def sweeps_apart(layout: Layout, work: Workload, processors: int) -> bool:
    """Whether the folds, the merging of their splits and the stores are best three kernels.

    Each then has its own tile, and no program merges what another does.
    """
    if not _is_batch_norm(layout, work) or layout.rows > 64 * processors:
        return False
    cached = layout.rows * layout.length * layout.item_bytes * work.loads <= _CACHED_BYTES
    # Few long columns have so many splits that merging them takes longer than another launch.
    return not cached or (layout.rows < 128 and layout.length > 8192)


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


def _unrolled(layout: Layout) -> Tile:
    """A thread holds whole rows. With no reduced axis, this is plain pointwise work."""
    unroll = 1 if not layout.reduced else 4 if layout.length <= 4 else UNROLLED
    across_rows = layout.across_rows(layout.leader)
    vector = vector_width(layout, True) if across_rows else 1
    per_thread = max(vector, 8 if unroll == 1 else 4)
    return Tile(128 * per_thread if layout.kept else 1, 1, unroll, 4, vector, across_rows)


def _short_rows(layout: Layout, work: Workload) -> Tile:
    """A few threads to a row, each with many of its elements, so that little crosses lanes."""
    block = power_of_two(layout.length, 4)
    # In a narrow type four elements read as fast as a whole vector, and serve more lengths.
    narrow = layout.item_bytes < 4 and block > UNROLLED
    vector = vector_width(layout, False, (4 if narrow else _VECTOR_BYTES // layout.item_bytes,))
    if work.sweeps > 1:
        # The cache does not merge stores as it does loads, so a row needs neighbouring threads.
        unroll = 8 if narrow and vector == 1 and block > 16 else 4
        threads = min(32, max(min(block // vector, 2), block // (unroll * vector)))
        rows_each = max(1, 16 * threads // block) if vector > 1 else 2 if block <= 8 else 1
    elif vector > 1:
        threads = max(min(block // vector, 2), block * max(layout.item_bytes, 2) // 64)
        rows_each = 1 if block > (16 if work.is_heavy else 256) else 2
    else:
        return _unrolled(layout) if block <= UNROLLED and layout.kept else _scalars(layout, work)
    lanes = threads * vector
    return Tile(row_block(layout, 128 // threads * rows_each), lanes, block // lanes, 4, vector)


def _scalars(layout: Layout, work: Workload) -> Tile:
    """Unaligned rows, one element to a load. A loop wastes less on padding than a block would."""
    if layout.item_bytes >= 4:
        lanes, rows_each = 2 if layout.length <= 64 else 8, 2
    else:
        lanes = min(8, power_of_two(layout.length, 32) // 32) if layout.length <= 1024 else 16
        if layout.length <= 64 and work.loads == 1 and _repays_fitting(layout):
            rows_each = 2 if layout.length <= 24 * lanes else 1
            return Tile(128 // lanes * rows_each, lanes, 32, 4)
        rows_each = 2 if lanes == 1 or work.is_heavy else 1
    return Tile(row_block(layout, 128 // lanes * rows_each), lanes, 8, 4, looped=True)


def _transposing(layout: Layout, work: Workload, processors: int) -> Choice:
    """A tile that is wide both ways, so that loads and stores each move whole sectors."""
    vector = vector_width(layout, False)
    if layout.length > 256:
        tile = Tile(row_block(layout, 16), 256, 2, 16, vector, looped=True)
        return _split(tile, layout, work, 2 * processors)
    block = power_of_two(layout.length, 32)
    rows, unroll = row_block(layout, 128 if block == 32 else 32), 4 if vector > 1 else 8
    return Tile(rows, block // unroll, unroll, 8 if block == 256 else 4, min(vector, 8)), 1


def _square(layout: Layout) -> Choice:
    """A transposing copy, with whatever pointwise work is fused to it."""
    vector = vector_width(layout, False)
    while vector > 1 and not layout.known(layout.kept[0].size % vector == 0):
        vector //= 2
    tile = Tile(64, 64, 1, 8, vector, across_rows=True, looped=True, split=True, both_ways=True)
    return tile, _short_programs(layout, 64)


def _short_programs(layout: Layout, length: int) -> int:
    """The splits that give each program this much of a row, as far as a grid has room."""
    return min(ceil_div(layout.length, length), _GRID_HEIGHT)


def _long_rows(layout: Layout, work: Workload, processors: int) -> Choice:
    full = _VECTOR_BYTES // layout.item_bytes
    dense = len(layout.reduced) == 1 and layout.is_dense(layout.leader, layout.reduced[0])
    peel = full if dense and vector_width(layout, False, (full,)) == 1 else 0
    vector = peel or vector_width(layout, False)
    lone = work.stages == 1 and layout.known(8 * layout.rows <= processors)
    if lone and work.loads > 4 and layout.length <= _ONE_LAUNCH < layout.length * work.loads:
        # The bounds checks of many indices, say: a short row, but too much work for one program.
        tile = Tile(1, 128 * vector, 1, 4, vector, looped=True, peel=peel)
        return _split(tile, layout, work, 2 * processors)
    # A 16-bit fold that is not light is bound by instructions, so padding and warps cost time.
    costly = vector == 8 and work.sweeps == 1 and not work.is_light
    if costly and 1024 < layout.length <= 4096 and layout.known(layout.rows >= 64 * processors):
        warps = 1 if layout.length <= 2048 else 2
        unroll = next(n for n in range(5, 9) if layout.length <= n * 256 * warps)
        if peel or unroll < 8:
            return Tile(1, 256 * warps, unroll, warps, vector, peel=peel), 1
    if layout.length <= (16384 if work.sweeps > 1 else 4096 if work.is_heavy else 2048):
        return _whole_rows(layout, work, processors, vector, peel), 1
    return _looped(layout, work, processors, vector, peel)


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
    # The GPU starts at most 1.5 programs a nanosecond, so each needs a few kilobytes.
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
        return _split(tile, layout, work, 2 * processors)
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
        peel *= _LINE_BYTES // _VECTOR_BYTES
        if not work.stages and layout.length >= 4096 * per_thread:
            warps, unroll = 32, 1
    tile = Tile(1, 32 * warps * per_thread, unroll, warps, vector, looped=True, peel=peel)
    if few and layout.length <= _ONE_LAUNCH:
        return tile, 1
    resident = 64 if work.is_light else 32
    return _split(tile, layout, work, resident // warps * processors)


def _column(layout: Layout, work: Workload, processors: int) -> Choice:
    vector = vector_width(layout, True)
    # Each of a thread's rows has accumulators of its own, and registers limit the loads in flight.
    per_thread = vector if work.is_light else min(vector, 4)
    if work.lane_by_lane:
        tile = Tile(row_block(layout, 128), 1, 8, 1, vector, across_rows=True, looped=True)
        return _split(tile, layout, work, 32 * processors)
    costly = work.stages and work.loads == 1 and not work.is_light
    if layout.length <= 32 and costly and vector > 1 and _repays_fitting(layout):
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
    if vector == 1 and work.sweeps > 1 and layout.known(layout.rows >= 64):
        # Unaligned stores leave a part of a sector at each end, so a tile's rows must be wide.
        tile = Tile(64, 16, 8, 16, across_rows=True, looped=True)
        return _split(tile, layout, work, processors)
    rows = row_block(layout, 64 if vector > 1 else 32)
    if rows < 32 and vector >= 4 and work.is_light:
        tile = Tile(rows, 256 * vector // rows, 32 // vector, 8, vector, True, looped=True)
        return _split(tile, layout, work, 4 * processors)
    warps = 16 if rows < 32 else 4 if work.sweeps == 1 and vector > 1 else 8
    lanes = 32 * warps * per_thread // rows
    # Eight copies of several loads, or of an activation's gradient, take all the registers.
    crowded = work.loads > 2 or (work.sweeps == 1 and work.element_nodes > 20)
    unroll = 2 if crowded else 4 if work.loads == 2 else 8
    deep = _is_narrow_variance(layout, work) and _is_large(layout) and layout.length >= 64 * lanes
    unroll = 16 if deep else unroll
    tile = Tile(rows, lanes, unroll, warps, vector, across_rows=True, looped=True)
    # As many warps as a multiprocessor holds at once, which the state's registers limit.
    resident = 64 if vector == 1 or work.is_light else 16 if work.is_heavy else 32
    resident = min(resident, 32) if deep else resident
    if work.sweeps > 1 and rows == 64 and layout.item_bytes < 4:
        # In the second sweep each program merges all the splits of its rows, so they must be few.
        resident = 16 if layout.known(layout.rows <= 2048) else resident
    return _split(tile, layout, work, resident // warps * processors)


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
    return tile, _short_programs(layout, 8 * tile.lanes)


def _narrow_columns(layout: Layout, work: Workload, processors: int, vector: int) -> Choice:
    """A batch of matrices with few columns. A warp stays within one or two of them."""
    if vector > 1:
        tile = Tile(row_block(layout, 16), 16, 8, 1, vector, across_rows=True, looped=True)
    elif work.sweeps > 1 and layout.known(layout.kept[0].size > 8):
        tile = Tile(row_block(layout, 32), 32, 4, 8, looped=True)
    else:
        tile = Tile(row_block(layout, 16), 8, 8, 4, across_rows=True, looped=True)
    return _split(tile, layout, work, 32 // tile.warps * processors)


def _outer_product(layout: Layout, work: Workload, processors: int) -> Choice:
    """A thread keeps its rows, and meets many columns with each value that a serial fold loads."""
    unroll = min(32, power_of_two(layout.length, 2)) if layout.reduced else 1
    tile = Tile(row_block(layout, 128), 1, unroll, 2, looped=bool(layout.reduced))
    return _split(tile, layout, work, 16 * processors)


def _split(tile: Tile, layout: Layout, work: Workload, programs: int) -> Choice:
    """Splits rows, if there are too few to make `programs` programs."""
    blocks, step = ceil_div(layout.rows, tile.rows), tile.lanes * tile.unroll
    if 2 * blocks > programs or layout.length < 4 * step:
        return tile, 1
    # Partial states stay under 1% of the input.
    row_bytes = layout.length * layout.item_bytes * max(work.loads, 1)
    affordable = row_bytes // (128 * max(work.state_bytes, 1))
    splits = min(programs // blocks, affordable, _MAX_SPLITS)
    return (dataclasses.replace(tile, split=True), splits) if splits > 1 else (tile, 1)


def vector_width(layout: Layout, across_rows: bool, widths: tuple[int, ...] = ()) -> int:
    """The first of `widths` that the leader allows: by default a whole vector, then half."""
    axes = layout.kept if across_rows else layout.reduced
    # With eight neighbours to a thread, each fp32 instruction would move halves of sectors.
    full = _VECTOR_BYTES // max(layout.item_bytes, min(layout.widest_bytes, 4))
    for width in widths or (full, full // 2):
        if axes and layout.allows_vectors(layout.leader, axes[0], width):
            return width
    return 1


def row_block(layout: Layout, most: int) -> int:
    if not (isinstance(layout.rows, int) and layout.rows < most):
        return most
    return power_of_two(layout.rows, 2) if layout.kept else 1


def power_of_two(size: int, least: int = 1) -> int:
    while least < size:
        least *= 2
    return least
