"""Writes into part of an input, as `tensor[indices] = values`, of values that are never stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from truefold.kernelgen.aten import iteration_space
from truefold.kernelgen.aten.lazy import Context, Lazy
from truefold.kernelgen.aten.pointwise_rules import operand
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir.computation import Computation, Known, Store, TensorSpec, is_one
from truefold.kernelgen.ir.expression import Node, cast, where
from truefold.kernelgen.ir.indexing import Index, Term


@dataclass(frozen=True)
class Update:
    """A write into the view of input number `buffer` that starts at `offset`.

    Attributes:
        indices: For each of the first dims, integers or None. Negative ones count from the end,
            and one that is out of range writes nothing.
    """

    buffer: int
    offset: int
    indices: Sequence[Lazy | None]
    values: Lazy


def assemble(title: str, inputs: Sequence[TensorSpec], update: Update, known: Known) -> Computation:
    """The computation that makes `update`, and has no output."""
    target = inputs[update.buffer]
    picked = {dim: each for dim, each in enumerate(update.indices) if each is not None}
    if any(e.dtype not in (torch.int32, torch.int64) or e.history.sites for e in picked.values()):
        raise NotFusable("cannot fuse a write whose indices are a mask, or come of a reduction")
    rank = max((len(each.sizes) for each in picked.values()), default=0)
    shapes = [(1,) * (rank - len(each.sizes)) + each.sizes for each in picked.values()]
    common = [next((n for n in ns if not is_one(n)), 1) for ns in zip(*shapes, strict=True)]
    # As in NumPy, the indices' dims go first unless the indexed ones are neighbours.
    start = min(picked) if picked and max(picked) - min(picked) < len(picked) else 0
    sizes, strides = (
        [each for dim, each in enumerate(numbers) if dim not in picked]
        for numbers in (target.sizes, target.strides)
    )
    sizes[start:start], strides[start:start] = common, [0] * rank
    if len(update.values.sizes) > len(sizes):
        raise NotFusable("cannot fuse a write of values with more dims than their place")

    def element(context: Context, index: Index) -> Node:
        return operand(context, index, update.values, target.dtype)

    values = Lazy(tuple(sizes), target.dtype, element, update.values.history)
    space, (index,), _ = iteration_space.assemble(title, inputs, [values], [strides], known)
    context = Context(space, exact=True)
    at = context.offset(index, strides)
    for dim, indices in picked.items():
        chosen = cast(context.element(indices, index[start : start + rank]), torch.int64)
        length = context.number(target.sizes[dim], torch.int64)
        chosen = where(chosen < 0, chosen + length, chosen)
        term = Term(chosen, target.sizes[dim], target.strides[dim])
        at += replace(context.zero, valid=(chosen >= 0) & (chosen < length), terms=(term,))
    access = space.access(update.buffer, at.steps, update.offset)
    space.stores = [Store(access, space.stores[0].value, at.valid, at.computed(space))]
    space.outputs = []
    return space
