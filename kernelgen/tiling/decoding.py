"""The tiles of the matrix-vector and decode attention kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from truefold.kernelgen.tiling.sizing import ceil_div, power_of_two

DOT_ROWS = 16
MAX_SPLITS = 32
# The least depth of a `tl.dot`, and on older Tritons its least height and width.
DOT_MINIMUM = 16
# For a pipeline's buffers. Some cards give a program only 99 KB in all.
_SHARED_BYTES = 96 << 10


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
        programs: How many programs to give each multiprocessor, where the work allows.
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
    programs: int = 2
    key_bytes: int = 16384
    attention_programs: int = 4
    unsplit_keys: int = 256


_in_force = [Tuning()]


@contextlib.contextmanager
def tuned(**changes: int) -> Iterator[None]:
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


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    splits: int
    warps: int
    stages: int


def matvec_tiles(shapes: Sequence[Shape], use_dot: bool, processors: int) -> list[MatvecTile]:
    """A tile for each part of one kernel. They have the same warps."""
    share = sum(each.columns * each.dots for each in shapes) / processors
    alone = len(shapes) == 1
    tiles = [_dot(each, share, alone) if use_dot else _fma(each, share) for each in shapes]
    return [replace(tile, warps=max(each.warps for each in tiles)) for tile in tiles]


def norm_tile(shape: Shape) -> MatvecTile:
    return replace(_fma(shape._replace(columns=1, dots=1, bits=16), share=1), schedule="norm")


def _fma(shape: Shape, share: float) -> MatvecTile:
    tuning, row_bytes = _in_force[-1], shape.dots * shape.depth * shape.bits // 8
    # Unpacking takes registers, as if the weights were twice their size.
    held = tuning.program_bytes / (2 if shape.group > 1 else 1)
    most = min(held / row_bytes, share / tuning.programs / shape.dots, 64)
    columns = min(_at_most(most), power_of_two(shape.columns))
    warps = min(max(power_of_two(ceil_div(columns * row_bytes, 32 * tuning.thread_bytes)), 4), 16)
    # In the widest block each thread has one 16-byte vector of each row.
    widest = min(power_of_two(shape.depth), 32 * warps * 128 // shape.bits)
    choices = [max(widest >> halvings, shape.group, min(widest, 32)) for halvings in range(3)]
    lanes = next((n for n in choices if -shape.depth % n <= shape.depth // 4), choices[-1])
    return MatvecTile("fma", 1, columns, lanes, ceil_div(shape.depth, lanes), warps)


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


def attention_tile(
    heads: int, rows: int, keys: int, key_bytes: int, processors: int
) -> AttentionTile:
    """For `heads` caches of `keys` keys, each of which `rows` queries attend to."""
    tuning = _in_force[-1]
    block = min(max(_at_most(tuning.key_bytes / key_bytes), 32), 128)
    height = next(n for n in (16, 32, 64, 128) if rows <= n)
    splits = 1
    if keys > tuning.unsplit_keys:
        wanted = processors * tuning.attention_programs
        fitting = (
            n for n in (MAX_SPLITS, 16, 8, 4, 2) if heads * n <= wanted and keys >= n * block
        )
        splits = next(fitting, 1)
    return AttentionTile(height, block, splits, 4, 3 if block * key_bytes <= 8192 else 2)


def _at_most(count: float) -> int:
    return 1 << max(int(count).bit_length() - 1, 0)
