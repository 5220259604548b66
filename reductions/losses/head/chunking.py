"""How the scratch is spent: on logits, and on fp32 sums of a 16-bit weight's gradient.

Each chunk of tokens adds to the weight's gradient, and adding in 16 bits would lose more with
every chunk. Two chunks round twice, which stays within twice the error of one. With more, the
gradient's own memory holds fp32 sums for half of the classes, and scratch holds as many more as
fit. The classes left over have their logits computed again, for all the tokens at once, which
needs no running sum.
"""

from __future__ import annotations

from dataclasses import dataclass

# cuBLAS's fast kernels need sizes and strides that are multiples of 16 bytes.
ALIGNMENT = 8
# Whole tiles of a product, and whole cache lines of a row of logits.
_TILE = 128
# Smaller chunks than this share allows cost more than computing some logits again.
_LOGITS_SHARE = 0.4
# So many chunks may add to a 16-bit gradient directly.
NARROW_CHUNKS = 2


@dataclass(frozen=True)
class Chunking:
    """The sizes of both sweeps.

    Attributes:
        tokens: In a chunk of the sweep over tokens, which spans all the classes.
        classes: In a block of the sweep over classes, which spans all the tokens.
        borrowed: How many classes have their fp32 sums in the gradient's own memory.
        summed: How many classes the sweep over tokens makes the weight's gradient for.
    """

    tokens: int
    classes: int
    borrowed: int
    summed: int


def plan(
    tokens: int, width: int, classes: int, *, item_bytes: int, scratch: int, held: int, sums: bool
) -> Chunking:
    """The chunks for logits of `item_bytes` each.

    Args:
        scratch: The limit, in bytes. A chunk has one token, or one class, at least.
        held: How much of it is taken already.
        sums: Whether a sum over chunks needs fp32 memory beyond the gradient.
    """
    least = int(scratch * _LOGITS_SHARE)
    room = max(scratch - held, least)
    row_bytes = padded(classes) * item_bytes
    block = _even(classes, room // (tokens * item_bytes))
    chunk = _even(tokens, room // row_bytes)
    if not sums or tokens <= NARROW_CHUNKS * chunk:
        return Chunking(chunk, block, 0, classes)
    borrowed, sum_bytes = _whole_tiles(classes // 2), 4 * width
    chunk = _even(tokens, max(room - (classes - borrowed) * sum_bytes, least) // row_bytes)
    spare = max(room - chunk * row_bytes, 0) // sum_bytes
    summed = classes if borrowed + spare >= classes else borrowed + _whole_tiles(spare)
    return Chunking(chunk, block, borrowed, summed)


def padded(classes: int) -> int:
    """The stride between rows of logits."""
    unit = _TILE if classes > _TILE else ALIGNMENT
    return -(-classes // unit) * unit


def spans(start: int, stop: int, step: int) -> list[slice]:
    return [slice(at, min(at + step, stop)) for at in range(start, stop, step)]


def aligned_spans(start: int, stop: int) -> list[slice]:
    """The few classes that make a span's length odd, then the rest.

    With a product of their own, the large one is aligned, and the weight needs no padded copy.
    """
    cut = stop - (stop - start) % ALIGNMENT
    return [slice(a, b) for a, b in ((cut, stop), (start, cut)) if a < b]


def _even(total: int, most: int) -> int:
    """The size of the fewest and most equal parts of `total` that have `most` or less."""
    if most >= total:
        return total
    most = max(_whole_tiles(most), 1)
    parts = -(-total // most)
    return min(most, padded(-(-total // parts)))


def _whole_tiles(size: int) -> int:
    return size // _TILE * _TILE or size // ALIGNMENT * ALIGNMENT or size
