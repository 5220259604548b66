"""The order in which to walk tensors of one shape and different strides."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from truefold.compat.torch_internals.sharding import Shard


class Dim(NamedTuple):
    """One dimension of a walk: its size, and each operand's stride along it."""

    size: int
    strides: tuple[int, ...]


class Numbering(NamedTuple):
    """Gives each element its row-major index in the whole parameter, whatever memory it is in."""

    origin: int
    strides: tuple[int, ...]


def real_shape(tensor: Tensor) -> tuple[int, ...]:
    """The shape of `torch.view_as_real(tensor)`, or of a real tensor itself."""
    return (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)


def real_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides that go with `real_shape`."""
    if tensor.is_complex():
        return (*(2 * stride for stride in tensor.stride()), 1)
    return tensor.stride()


def numbering(param: Tensor, shard: Shard | None) -> Numbering:
    """The numbering of `param`, or of the whole tensor that it is a shard of."""
    shape = shard.shape if shard else tuple(param.shape)
    shape += (2,) * param.is_complex()
    strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    offset = shard.offset if shard else ()
    return Numbering(sum(i * stride for i, stride in zip(offset, strides, strict=False)), strides)


@functools.lru_cache(maxsize=1024)
def walk(shape: tuple[int, ...], strides: tuple[tuple[int, ...], ...]) -> tuple[Dim, ...]:
    """As few dimensions as cover `shape`, innermost first, in the first operand's memory order.

    >>> walk((3, 4), ((4, 1), (4, 1)))
    (Dim(size=12, strides=(1, 1)),)
    >>> walk((3, 4), ((1, 3), (4, 1)))
    (Dim(size=3, strides=(1, 4)), Dim(size=4, strides=(3, 1)))
    """
    if (count := math.prod(shape)) <= 1:
        return (Dim(count, (1,) * len(strides)),)
    dims = [Dim(size, tuple(each)) for size, *each in zip(shape, *strides, strict=True) if size > 1]
    merged: list[Dim] = []
    for dim in sorted(dims, key=lambda dim: dim.strides):
        if merged and dim.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
            merged[-1] = Dim(merged[-1].size * dim.size, merged[-1].strides)
        else:
            merged.append(dim)
    return tuple(merged)


def is_dense(dims: Sequence[Dim]) -> bool:
    """Whether every operand is one unbroken run of memory, in the same order."""
    return len(dims) == 1 and set(dims[0].strides) == {1}


def pieces(shape: Sequence[int], strides: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cut a tensor into views of at most `limit` elements, outermost stride first.

    >>> list(pieces((3, 4), (4, 1), 8))
    [(slice(0, 2, None), slice(0, 4, None)), (slice(2, 3, None), slice(0, 4, None))]
    """
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    index = [slice(0, size) for size in shape]

    def cut(depth: int, count: int) -> Iterator[tuple[slice, ...]]:
        if count <= limit:
            yield tuple(index)
            return
        dim = order[depth]
        inner = count // shape[dim]
        rows = max(1, limit // inner)
        for start in range(0, shape[dim], rows):
            index[dim] = slice(start, min(start + rows, shape[dim]))
            yield from cut(depth + 1, inner * rows)

    return cut(0, math.prod(shape))
