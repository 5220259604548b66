"""All that decides a kernel's source. It holds no size, so many sizes share one kernel."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Literal

import torch

from truefold.kernelgen.ir.computation import Store

ScheduleName = Literal["unrolled", "persistent", "looped", "split", "column"]


@dataclass(frozen=True)
class Tile:
    """How one program covers its part of the work.

    Attributes:
        rows: Rows of one program.
        lanes: Elements of each row in one block.
        unroll: Blocks loaded together. They are folded within each thread, before any lane
            meets another, which is what keeps short rows and costly combines at memory speed.
        vector: Neighbouring elements that one instruction moves.
        across_rows: Those neighbours belong to different rows.
        looped: A row is walked `unroll` blocks at a time. If not, they hold all of it.
        split: Several programs share a row, and leave partial states for the next kernel. In a
            scan that is not `looped`, they leave them for each other.
        peel: If not 0, rows start unaligned. Their ragged ends are taken apart from a middle
            that starts at a multiple of this many elements.
        descending: The splits take turns at a row's steps, from its end to its start. The kernel
            before has left the end in the L2 cache, and the one after will find the start there.
        both_ways: With `across_rows`, some operands have their vectors along the rows instead.
        fitted: It is not `looped`, and a row reaches into its last block. No other needs a mask.
        prefetch: A scan's loop loads the next step's elements before it scans this one's.
    """

    rows: int
    lanes: int
    unroll: int
    warps: int
    vector: int = 1
    across_rows: bool = False
    looped: bool = False
    split: bool = False
    peel: int = 0
    descending: bool = False
    both_ways: bool = False
    fitted: bool = False
    prefetch: bool = False

    def merging(self, lane_by_lane: bool) -> Tile:
        """The tile of a kernel that only merges partial states. Its time is all latency."""
        if self.descending:  # It has hundreds of splits.
            return replace(self, rows=4, lanes=256, unroll=1, warps=8, vector=1, descending=False)
        rows = max(1, self.rows // 8) if self.rows > 16 else 1
        lanes = self.lanes if lane_by_lane else 512 // rows
        return replace(self, rows=rows, lanes=lanes, unroll=1, warps=4, vector=1, peel=0)

    @property
    def schedule(self) -> ScheduleName:
        if self.lanes == 1 and self.unroll <= 8 and not self.looped:
            return "unrolled"
        if self.across_rows:
            return "column"
        return "split" if self.split else "looped" if self.looped else "persistent"


class StrideKind(enum.Enum):
    """What a kernel may assume of a stride."""

    ZERO = enum.auto()
    ONE = enum.auto()
    VECTORS = enum.auto()  # A multiple of the tile's vector.
    ANY = enum.auto()


@dataclass(frozen=True)
class Operand:
    """An access, less its sizes.

    Attributes:
        dtype: None for an iota.
        steps: For each merged axis: the kept ones, the reduced ones, then the serial one.
        aligned: Its pointer is a multiple of 16.
        peeled: It is aligned wherever the first peeled operand is.
        shifted: An iota that does not start at zero.
    """

    name: str
    dtype: torch.dtype | None
    steps: tuple[StrideKind, ...]
    aligned: bool = False
    peeled: bool = False
    shifted: bool = False


@dataclass(frozen=True)
class KernelSpec:
    """`kept` and `reduced` count merged axes. `flags` names the features that it may use."""

    title: str
    stores: tuple[Store, ...]
    operands: tuple[Operand, ...]
    kept: int
    reduced: int
    wide: bool
    tile: Tile
    flags: frozenset[str]

    @property
    def tl_reduce(self) -> bool:
        return "tl_reduce" in self.flags
