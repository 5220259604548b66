"""Tensors that are never stored: each knows how to give its element at an index.

Asking the outputs for their elements pulls one expression out of a whole torch function, with
every view and broadcast folded into the strides of the loads.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir.computation import Computation, Known, TensorSpec, is_one
from truefold.kernelgen.ir.expression import COMPUTE_TYPES, Node, Number, const, convert, settled
from truefold.kernelgen.ir.indexing import Coordinate, Index


@dataclass(frozen=True)
class Context:
    """Where an element is asked for.

    Attributes:
        computation: None inside a user's combine, where numbers must be written out.
        exact: Round each step to its type, as eager torch does. That costs time and accuracy,
            so it is done only under what a last bit can flip: comparisons, indices, casts.
        within: The kinds of fold that enclose this element.
        walks: For each load made, its buffer and the index at which it was read.
    """

    computation: Computation | None
    exact: bool = False
    within: tuple[str, ...] = ()
    walks: dict[Node, tuple[int, Index] | None] = field(default_factory=dict)
    _seen: dict[object, Node] = field(default_factory=dict)

    @property
    def space(self) -> Computation:
        if self.computation is None:
            raise NotFusable("only pointwise operations can be used here")
        return self.computation

    @property
    def zero(self) -> Coordinate:
        return Coordinate((0,) * (len(self.computation.sizes) if self.computation else 0))

    def along(self, axis: int) -> Coordinate:
        return Coordinate(tuple(int(each == axis) for each in range(len(self.space.sizes))))

    def exactly(self, exact: bool = True) -> Context:
        return dataclasses.replace(self, exact=exact)

    def number(self, value: Number, dtype: torch.dtype) -> Node:
        if self.computation is None:
            return const(value, COMPUTE_TYPES[dtype])
        return self.computation.number(value, dtype)

    def offset(self, index: Index, strides: Sequence[int]) -> Coordinate:
        return sum((c.scaled(s) for c, s in zip(index, strides, strict=True)), self.zero)

    def element(self, tensor: Lazy, index: Index) -> Node:
        """The element of `tensor`, which is broadcast to `index`."""
        trailing = index[len(index) - len(tensor.sizes) :]
        own = tuple(
            self.zero if is_one(n) else c for n, c in zip(tensor.sizes, trailing, strict=True)
        )
        key = (tensor, repr(own), self.exact, "serial" in self.within)
        if key not in self._seen:
            value = tensor.element(self, own)
            wraps = not tensor.dtype.is_floating_point
            self._seen[key] = (
                convert(settled(value), tensor.dtype) if self.exact or wraps else value
            )
        return self._seen[key]


@dataclass(frozen=True)
class Site:
    """A reduction in the function: its name, its input's sizes, and the dims that it folds."""

    name: str
    sizes: tuple[int, ...]
    dims: tuple[int, ...]

    @property
    def row_sizes(self) -> list[int]:
        return [self.sizes[dim] for dim in self.dims if not is_one(self.sizes[dim])]


@dataclass(frozen=True, eq=False)
class Lazy:
    """`sites` are the reductions under it, in the order in which they were made."""

    sizes: tuple[int, ...]
    dtype: torch.dtype
    element: Callable[[Context, Index], Node]
    sites: tuple[Site, ...] = ()


def sites_of(tensors: Sequence[Lazy]) -> tuple[Site, ...]:
    return tuple({id(site): site for tensor in tensors for site in tensor.sites}.values())


def source(buffer: int, spec: TensorSpec, offset: int | None = None) -> Lazy:
    """Input number `buffer`, or with an `offset`, a view into it with the strides of `spec`."""

    def element(context: Context, index: Index) -> Node:
        at = context.offset(index, spec.strides)
        start = at.offset if offset is None else at.offset + offset
        value = context.space.load(buffer, at.steps, start, only_if=at.valid)
        walk = (buffer, index) if offset is None else None
        # Two indices can give one load, through an expanded input. Neither then owns it.
        same = repr(context.walks.setdefault(value, walk)) == repr(walk)
        context.walks[value] = walk if same else None
        return value

    return Lazy(spec.sizes, spec.dtype, element)


def reindexed(tensor: Lazy, sizes: Sequence[int], move: Callable[[Context, Index], Index]) -> Lazy:
    """A view: `move` takes an index of the view to one of `tensor`."""
    return Lazy(
        tuple(sizes),
        tensor.dtype,
        lambda context, index: context.element(tensor, move(context, index)),
        tensor.sites,
    )


def reshaped(tensor: Lazy, sizes: Sequence[int], known: Known, name: str) -> Lazy:
    """A view that splits dims, or adds and drops dims of size 1."""
    remaining = [dim for dim, size in enumerate(sizes) if not is_one(size)]
    parts: list[list[int]] = []
    for size in tensor.sizes:
        parts.append([])
        while not known(math.prod(sizes[dim] for dim in parts[-1]) == size):
            if not remaining:
                raise NotFusable(f"cannot fuse {name}: it merges dims of a computed value")
            parts[-1].append(remaining.pop(0))

    def move(context: Context, index: Index) -> Index:
        return tuple(
            context.offset(
                tuple(index[dim] for dim in part),
                [math.prod(sizes[dim] for dim in part[at + 1 :]) for at in range(len(part))],
            )
            for part in parts
        )

    return reindexed(tensor, sizes, move)
