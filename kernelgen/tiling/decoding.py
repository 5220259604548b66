"""The tiles of the matrix-vector and decode attention kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from truefold.kernelgen.tiling.sizing import ceil_div, power_of_two

DOT_ROWS = 16
# The least depth of a `tl.dot`, and on older Tritons its least height and width.
DOT_MINIMUM = 16
# For a pipeline's buffers. Some cards give a program only 99 KB in all.
_SHARED_BYTES = 96 << 10
_SPLITS = (32, 16, 8, 4, 2)
# A multiprocessor divides its memory between shared memory and L1 anew only when it is idle, and
# in a chain of dependent launches it seldom is. So all kernels of a chain ask for the same KiB.
# The driver's own choice is far larger. That leaves too little L1 for the loads in flight, and
# lets a kernel's programs crowd onto the multiprocessors that are free first.
_FMA_CARVEOUT, _DOT_CARVEOUT = 32, 132
# A program unpacks its activations once for all its rows of weights, so it should have this many.
_PACKED_ROWS = 16
# Past this depth, the activations leave it no registers for more rows.
_PACKED_DEPTH = 8192


@dataclass(frozen=True)
class Tuning:
    """The constants of the rules, which `bench/decode.py --tune` varies.

    Attributes:
        program_bytes: The weights that a program of one row holds in registers.
        thread_bytes: How many of those each thread holds.
        step_bytes: The weights in one step of a program that uses tensor cores.
        stages: How many steps' loads are in flight.
        chunks: Among how many warps a step is divided, if its tile is too narrow for them.
        dot_columns: The most outputs of such a program.
        programs: How many programs to give each multiprocessor at least, where the work allows.
        key_bytes: The keys in one step of attention.
        attention_programs: `programs`, for attention.
        unsplit_keys: A cache of up to this many keys is not split.
    """

    program_bytes: int = 65536
    thread_bytes: int = 256
    step_bytes: int = 16384
    stages: int = 4
    chunks: int = 4
    dot_columns: int = 64
    programs: float = 1.9
    key_bytes: int = 16384
    attention_programs: int = 4
    unsplit_keys: int = 256


_in_force = [Tuning()]


@contextlib.contextmanager
def tuned(**changes: Any) -> Iterator[None]:
    """Changes the constants for what is lowered meanwhile, in the whole process."""
    _in_force.append(replace(_in_force[-1], **changes))
    try:
        yield
    finally:
        _in_force.pop()


class Shape(NamedTuple):
    """Of one part of a product.

    Attributes:
        columns: Its points, for one row. Each needs `dots` rows of weights.
        depth: The weights in such a row, of `bits` each.
        group: How many of them share a scale, or 1.
    """

    columns: int
    dots: int
    depth: int
    bits: int
    group: int


@dataclass(frozen=True)
class MatvecTile:
    """One program takes `rows` by `columns` points, and `blocks` blocks of `lanes` weights a step.

    With "fma" that one step is the whole depth, and so it is for the "norm" ahead of a "dot".
    """

    schedule: Literal["fma", "dot", "norm"]
    rows: int
    columns: int
    lanes: int
    blocks: int
    warps: int
    stages: int = 1
    registers: int | None = None

    @property
    def carveout(self) -> int:
        return _FMA_CARVEOUT if self.schedule == "fma" else _DOT_CARVEOUT


class AttentionShape(NamedTuple):
    """`caches` caches of `keys` keys, to each of which `rows` queries attend.

    Attributes:
        beside_dots: The products on either side of it use tensor cores.
    """

    caches: int
    rows: int
    keys: int
    key_bytes: int
    beside_dots: bool


class AttentionTile(NamedTuple):
    """A program takes `rows` queries, and every `splits`-th block of `keys` keys.

    Attributes:
        steps: The most blocks that a program has, if the cache has a fixed length.
    """

    rows: int
    keys: int
    splits: int
    steps: int | None
    warps: int
    stages: int
    carveout: int


def matvec_tiles(shapes: Sequence[Shape], use_dot: bool, processors: int) -> list[MatvecTile]:
    """A tile for each part of one kernel. They have the same warps."""
    share = sum(each.columns * each.dots for each in shapes) / processors
    alone = len(shapes) == 1
    tiles = [_dot(each, share, alone) if use_dot else _fma(each, share) for each in shapes]
    widest = max(tiles, key=lambda tile: tile.warps)
    return [replace(tile, warps=widest.warps, registers=widest.registers) for tile in tiles]


def norm_tile(shape: Shape) -> MatvecTile:
    return replace(_fma(shape._replace(columns=1, dots=1, bits=16), share=1), schedule="norm")


def _fma(shape: Shape, share: float) -> MatvecTile:
    tuning, row_bytes = _in_force[-1], shape.dots * shape.depth * shape.bits // 8
    packed = shape.group > 1
    shallow = packed and shape.depth <= _PACKED_DEPTH
    # Unpacking takes registers, as if the weights were twice their size.
    held = tuning.program_bytes / (2 if packed else 1)
    if shallow:
        held = min(max(held, _PACKED_ROWS * row_bytes / shape.dots), tuning.program_bytes)
    most = min(held / row_bytes, share / tuning.programs / shape.dots, 64)
    columns = min(_at_most(most), power_of_two(shape.columns))
    # Beside packed weights the activations count too, and a thread takes a quarter more for them.
    load = (columns * row_bytes + 2 * shape.depth) * 4 // 5 if shallow else columns * row_bytes
    warps = min(max(power_of_two(ceil_div(load, 32 * tuning.thread_bytes)), 4), 16)
    # In the widest block each thread has one 16-byte vector of each row.
    widest = min(power_of_two(shape.depth), 32 * warps * 128 // shape.bits)
    choices = [max(widest >> halvings, shape.group, min(widest, 32)) for halvings in range(3)]
    lanes = next((n for n in choices if -shape.depth % n <= shape.depth // 4), choices[-1])
    # Two programs to a multiprocessor. Those of int4 fit unasked, or would spill.
    registers = 128 if shallow and warps == 8 and shape.bits == 8 else None
    blocks = ceil_div(shape.depth, lanes)
    return MatvecTile("fma", 1, columns, lanes, blocks, warps, registers=registers)


def _dot(shape: Shape, share: float, alone: bool) -> MatvecTile:
    tuning, least = _in_force[-1], max(DOT_MINIMUM, shape.group)
    columns = max(_at_most(min(share, tuning.dot_columns) / shape.dots), DOT_MINIMUM)
    height = columns * shape.dots
    # Outside a branch, the step that is loaded first takes the place of another.
    held = 0 if alone else height
    fitting = _SHARED_BYTES / ((tuning.stages - 1) * (height + DOT_ROWS) + held)
    step = _at_most(min(tuning.step_bytes / height, fitting) / 2)
    step = max(min(step, power_of_two(shape.depth)), least)
    blocks = min(tuning.chunks, step // least) if columns == DOT_MINIMUM else 1
    return MatvecTile("dot", DOT_ROWS, columns, step // blocks, blocks, 4, tuning.stages)


def attention_tile(shape: AttentionShape, processors: int) -> AttentionTile:
    tuning = _in_force[-1]
    block = min(max(_at_most(tuning.key_bytes / shape.key_bytes), 32), 128)
    splits = 1
    if shape.keys > tuning.unsplit_keys:
        wanted = processors * tuning.attention_programs
        fitting = (n for n in _SPLITS if shape.caches * n <= wanted and shape.keys >= n * block)
        splits = next(fitting, 1)
    steps = ceil_div(shape.keys, block * splits) if isinstance(shape.keys, int) else None
    # The small carveout has room for one of its programs at a time.
    is_brief = not shape.beside_dots and shape.caches * shape.keys <= 2 * processors * block
    return AttentionTile(
        rows=next(n for n in (16, 32, 64, 128) if shape.rows <= n),
        keys=block,
        splits=splits,
        steps=steps,
        warps=4,
        stages=1 if steps == 1 else 3 if block * shape.key_bytes <= 8192 else 2,
        carveout=_FMA_CARVEOUT if is_brief else _DOT_CARVEOUT,
    )


def _at_most(count: float) -> int:
    return 1 << max(int(count).bit_length() - 1, 0)
