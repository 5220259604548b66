"""How the scratch is spent: on logits, and on fp32 sums of a 16-bit weight's gradient.

Each chunk of tokens adds to the weight's gradient, and adding in 16 bits would lose more with
every chunk. Two chunks round twice, which stays within twice the error of one. For more tokens
than two chunks hold there are two ways, and `plan` takes the cheaper.

- A larger first chunk, in blocks of classes. One block of logits lies in the gradient's own memory,
  which is still unused, and one in scratch. Any others are computed twice.
- Sums in fp32. The gradient's own memory holds them for half of the classes, and scratch holds as
  many more as fit. The classes left over have their logits computed again, for all the tokens at
  once, which needs no running sum.
"""

from __future__ import annotations

from dataclasses import dataclass

# cuBLAS's fast kernels need sizes and strides that are multiples of 16 bytes.
ALIGNMENT = 8
# Whole tiles of a product, and whole cache lines of a row of logits.
_TILE = 128
# Logits get this share of the scratch at least.
_LOGITS_SHARE = 0.4
# So many chunks may add to a 16-bit gradient directly.
NARROW_CHUNKS = 2
# To read and write fp32 sums takes as long as their product over so many tokens, on an H200.
_TOKENS_FOR_AN_ADD = 800


@dataclass(frozen=True)
class FirstChunk:
    """A chunk whose logits are more than the scratch holds.

    Attributes:
        lent: How many classes make the block that lies in the gradient's own memory.
        classes: In each of the other blocks.
    """

    tokens: int
    lent: int
    classes: int


@dataclass(frozen=True)
class Chunking:
    """The sizes of both sweeps.

    Attributes:
        tokens: In a chunk of the sweep over tokens, which spans all the classes.
        classes: In a block of the sweep over classes, which spans all the tokens.
        borrowed: How many classes have their fp32 sums in the gradient's own memory.
        summed: How many classes the sweep over tokens makes the weight's gradient for.
        first: If there is one, it has all the tokens but those of one ordinary chunk.
    """

    tokens: int
    classes: int
    borrowed: int
    summed: int
    first: FirstChunk | None = None


def plan(
    tokens: int,
    width: int,
    classes: int,
    *,
    item_bytes: int,
    scratch: int,
    held: int,
    sums: bool,
    sharded: bool = False,
) -> Chunking:
    """The chunks for logits of `item_bytes` each.

    Args:
        scratch: The limit, in bytes. A chunk has one token, or one class, at least.
        held: How much of it is taken already.
        sums: Whether a sum over chunks needs fp32 memory beyond the gradient.
        sharded: Other ranks have the rest of the classes, so this one may have fewer than these.
    """
    least = int(scratch * _LOGITS_SHARE)
    room = max(scratch - held, least)
    row_bytes = padded(classes) * item_bytes
    block = _even(classes, room // (tokens * item_bytes))
    chunk = _even(tokens, room // row_bytes)
    if not sums or tokens <= NARROW_CHUNKS * chunk:
        return Chunking(chunk, block, 0, classes)
    borrowed, sum_bytes, plans = _whole_tiles(classes // 2), 4 * width, []
    for logits_bytes in (max(room - (classes - borrowed) * sum_bytes, least), room):
        chunk = _even(tokens, logits_bytes // row_bytes)
        spare = max(room - chunk * row_bytes, 0) // sum_bytes
        summed = classes if borrowed + spare >= classes else borrowed + _whole_tiles(spare)
        plans.append(Chunking(chunk, block, borrowed, summed))
    last = max(_whole_tiles(room // row_bytes), 1)
    first = _first_chunk(tokens - last, width, classes, last * row_bytes, item_bytes)
    if not sharded and min(first.lent, first.classes) >= ALIGNMENT:
        plans.append(Chunking(last, block, 0, classes, first))
    return min(plans, key=lambda each: _extra_work(each, tokens, classes))


def _first_chunk(tokens: int, width: int, classes: int, room: int, item_bytes: int) -> FirstChunk:
    # The gradient's first rows take the product of the logits that fill the rest of it.
    lent = _whole_tiles(classes * width // (tokens + width))
    # The blocks add up the input's gradient in fp32.
    room = max(room - tokens * width * 4, 0)
    return FirstChunk(tokens, lent, _whole_tiles(room // (tokens * item_bytes)))


def _extra_work(plan: Chunking, tokens: int, classes: int) -> int:
    """The time beyond the three products, in logits that could be computed meanwhile."""
    if first := plan.first:
        again = max(classes - first.lent - first.classes, 0)
        blocks = 2 + -(-again // first.classes)
        return first.tokens * again + _TOKENS_FOR_AN_ADD * (first.tokens * blocks + classes // 2)
    chunks = -(-tokens // plan.tokens)
    return tokens * (classes - plan.summed) + _TOKENS_FOR_AN_ADD * plan.summed * chunks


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
