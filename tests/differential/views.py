"""Views, and other operations that only move elements, each asked for by its result's shape."""

import math
from typing import NamedTuple

from tests.differential.tensors import ROWS


class Indices(NamedTuple):
    """An operand of int64 values below `bound`."""

    shape: tuple
    bound: int


def giving(shape, rng):
    """A template whose result has `shape`, and the shapes of its operands."""
    return rng.choice(list(every(shape, rng)))


def every(shape, rng):
    """Each kind that can give `shape`, once."""
    rank = len(shape)
    at = rng.randint(0, rank)
    extra = (*shape[:at], 3, *shape[at:])
    yield f"{{0}}.select({at}, {rng.randint(-3, 2)})", [extra]
    yield f"{{0}}.unbind({at})[{rng.randrange(3)}]", [extra]
    yield f"{{0}}.squeeze({at})", [(*shape[:at], 1, *shape[at:])]
    if not rank:
        return
    order = rng.sample(range(rank), rank)
    yield f"{{0}}.permute({order})", [tuple(shape[order.index(dim)] for dim in range(rank))]
    yield "{0}.transpose(0, -1).contiguous()", [_swapped(shape)]
    yield "{0}.expand_as({1})", [shape[1:], shape]
    if rank == 1:
        yield "F.cross_entropy({0}, {1}, reduction='none')", [(*shape, 5), Indices(shape, 5)]
    if rank == 2:
        yield "{0}.tril(1)", [shape]
        yield "{0}.t()", [shape[::-1]]
    if rank >= 2 and shape[-1] != ROWS:
        yield _pooled(shape, rng)
    if 1 in shape:
        one = shape.index(1)
        yield f"{{0}}.unsqueeze({one})", [shape[:one] + shape[one + 1 :]]
    if fixed := [dim for dim, size in enumerate(shape) if size != ROWS]:
        yield from _along(shape, rng.choice(fixed), rng)


def _pooled(shape, rng):
    """Max pooling, with windows that overlap, or leave gaps, or reach into the padding."""
    size, stride, padding = rng.choice(((2, 2, 0), (3, 2, 1), (3, 1, 1), (2, 3, 1)))
    both = len(shape) > 2 and shape[-2] != ROWS
    whole = [max((n - 1) * stride + size - 2 * padding, 1) for n in shape[-1 - both :]]
    window = ", ".join(
        str((n if both else one, n)) for n, one in ((size, 1), (stride, 1), (padding, 0))
    )
    template = (
        f"F.max_pool2d({{0}}, {window})" if both else f"F.max_pool2d({{0}}[None], {window})[0]"
    )
    return template, [(*shape[: -1 - both], *whole)]


def _along(shape, dim, rng):
    size, before = shape[dim], ":, " * dim

    def sized(*sizes):
        return (*shape[:dim], *sizes, *shape[dim + 1 :])

    yield f"{{0}}[{before}:-1]", [sized(size + 1)]
    yield f"{{0}}[{before}1::2]", [sized(2 * size + 1)]
    yield f"{{0}}.narrow({dim}, 2, {size})", [sized(size + 3)]
    yield f"{{0}}.chunk(2, {dim})[{rng.randrange(2)}]", [sized(2 * size)]
    yield f"{{0}}.split([3, {size}], {dim})[1]", [sized(size + 3)]
    yield f"{{0}}.flip({dim})", [shape]
    yield f"{{0}}.roll({rng.choice((1, -2, 5))}, {dim})", [shape]
    yield f"{{0}}.expand({[size if d == dim else -1 for d in range(len(shape))]})", [sized(1)]
    yield (
        f"{{0}} + torch.arange({size}, device={{0}}.device){_trailing(len(shape) - dim - 1)}",
        [shape],
    )
    yield f"{{0}}.gather({dim}, {{1}})", [sized(size + 2), Indices(shape, size + 2)]
    yield f"{{0}}[{before}{{1}}]", [sized(5), Indices((size,), 5)]
    yield f"{{0}}.index_select({dim}, {{1}})", [sized(5), Indices((size,), 5)]
    yield (
        f"(-{{0}}).flatten({dim}, {dim + 1}).index_select({dim}, {{1}})",
        [sized(2, 3), Indices((size,), 6)],
    )
    if size % 2 == 0:  # Equal pieces are stored apart.
        yield f"torch.cat([{{0}} * 2, {{1}} - {{0}}], {dim})", [sized(size // 2)] * 2
    if dim == len(shape) - 1:
        yield "F.embedding({1}, {0})", [(6, size), Indices(shape[:-1], 6)]
    if size > 1:
        cut = rng.randrange(1, size)
        padding = [0, 0] * (len(shape) - dim - 1) + [cut // 2, cut - cut // 2]
        yield f"torch.cat([{{0}}, {{1}}], {dim})", [sized(cut), sized(size - cut)]
        yield f"torch.cat([-{{0}}[{before}{cut}:], {{0}}[{before}:{cut}]], {dim})", [shape]
        yield f"{{0}}.slice_scatter({{1}}, {dim}, {cut})", [shape, sized(size - cut)]
        yield f"{{0}}.select_scatter({{1}}, {dim}, {cut})", [shape, sized()]
        yield f"F.pad({{0}}, {padding}, value={rng.choice((0, 1.2))})", [sized(size - cut)]
    if (factor := math.gcd(size, 6)) > 1:
        times = [factor if d == dim else 1 for d in range(len(shape))]
        yield f"{{0}}.flatten({dim}, {dim + 1})", [sized(factor, size // factor)]
        yield f"{{0}}.repeat({times})", [sized(size // factor)]
    if size == 2:
        yield f"torch.stack([{{0}}, {{1}}], {dim})", [sized(), sized()]
    if dim + 1 < len(shape) and (after := shape[dim + 1]) != ROWS:
        merged = (*shape[:dim], size * after, *shape[dim + 2 :])
        yield f"{{0}}.unflatten({dim}, ({size}, {after}))", [merged]


def _swapped(shape):
    return (shape[-1], *shape[1:-1], shape[0]) if len(shape) > 1 else shape


def _trailing(count):
    return f"[:{', None' * count}]" if count else ""
