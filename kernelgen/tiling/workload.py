"""What the row kernel's rules know of the work, and the decisions that they share."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout
from truefold.kernelgen.tiling.sizing import Choice, ceil_div, vector_width

UNROLLED = 8
_MAX_SPLITS = 2048
_GRID_HEIGHT = 65535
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


def is_large(layout: Layout) -> bool:
    return layout.known(layout.rows * layout.length >= _LARGE)


def repays_fitting(layout: Layout) -> bool:
    """Narrow types are short of instructions, and a large tensor is worth a kernel of its own."""
    return isinstance(layout.length, int) and layout.item_bytes < 4 and is_large(layout)


def unrolled(layout: Layout) -> Tile:
    """A thread holds whole rows. With no reduced axis, this is plain pointwise work."""
    unroll = 1 if not layout.reduced else 4 if layout.length <= 4 else UNROLLED
    across_rows = layout.across_rows(layout.leader)
    vector = vector_width(layout, True) if across_rows else 1
    per_thread = max(vector, 8 if unroll == 1 else 4)
    return Tile(128 * per_thread if layout.kept else 1, 1, unroll, 4, vector, across_rows)


def split_rows(tile: Tile, layout: Layout, work: Workload, programs: int) -> Choice:
    """Splits rows, if there are too few to make `programs` programs."""
    blocks, step = ceil_div(layout.rows, tile.rows), tile.lanes * tile.unroll
    if 2 * blocks > programs or layout.length < 4 * step:
        return tile, 1
    # Partial states stay under 1% of the input.
    row_bytes = layout.length * layout.item_bytes * max(work.loads, 1)
    affordable = row_bytes // (128 * max(work.state_bytes, 1))
    splits = min(programs // blocks, affordable, _MAX_SPLITS)
    return (dataclasses.replace(tile, split=True), splits) if splits > 1 else (tile, 1)


def short_programs(layout: Layout, length: int) -> int:
    """The splits that give each program this much of a row, as far as a grid has room."""
    return min(ceil_div(layout.length, length), _GRID_HEIGHT)
