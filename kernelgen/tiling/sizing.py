"""The sizes that every rule for tiles starts from: of a vector, a block of rows and a grid."""

from __future__ import annotations

from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout

# An H100's or H200's, assumed when there is no GPU to ask.
PROCESSORS = 132
VECTOR_BYTES = 16
LINE_BYTES = 128

# A tile, and among how many programs a row is split.
Choice = tuple[Tile, int]


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(size: int, least: int = 1) -> int:
    while least < size:
        least *= 2
    return least


def vector_width(layout: Layout, across_rows: bool, widths: tuple[int, ...] = ()) -> int:
    """The first of `widths` that the leader allows: by default a whole vector, then half."""
    axes = layout.kept if across_rows else layout.reduced
    # With eight neighbours to a thread, each fp32 instruction would move halves of sectors.
    full = VECTOR_BYTES // max(layout.item_bytes, min(layout.widest_bytes, 4))
    for width in widths or (full, full // 2):
        if axes and layout.allows_vectors(layout.leader, axes[0], width):
            return width
    return 1


def row_block(layout: Layout, most: int) -> int:
    if not (isinstance(layout.rows, int) and layout.rows < most):
        return most
    return power_of_two(layout.rows, 2) if layout.kept else 1
