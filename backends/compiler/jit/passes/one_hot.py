"""Takes the sum over a one-hot row out of a cross-entropy's backward pass.

What is left is pointwise, so it fuses with whatever follows, such as a product's padding.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten


def sum_in_closed_form(graph: Graph) -> None:
    """`where(arange(n) == index, value, 0).sum(1, True)` is `value`, if `index` is below `n`."""
    for node in editing.calls(graph, aten.sum.dim_IntList):
        given = export.named_arguments(node)
        choice = given["self"]
        if given["dim"] not in ([1], [-1]) or not given["keepdim"] or given["dtype"]:
            continue
        if choice.target is not aten.where.self or choice.args[0].target is not aten.eq.Tensor:
            continue
        hit, value, zero = choice.args
        positions, index = hit.args
        is_zero = zero.target is aten.scalar_tensor.default and zero.args == (0,)
        types = ((index, torch.int64), (value, node.meta["val"].dtype))
        if (
            is_zero
            and editing.counts_up(positions)
            and all(_is_column(x, node, t) for x, t in types)
        ):
            above = editing.insert(node, aten.ge.Scalar, index, 0)
            below = editing.insert(node, aten.lt.Scalar, index, positions.args[0])
            inside = editing.insert(node, aten.logical_and.default, above, below)
            editing.replace(node, editing.insert(node, aten.where.self, inside, value, zero))


def _is_column(operand: Any, total: Node, dtype: torch.dtype) -> bool:
    shape = export.shape_key(operand)
    return (
        len(shape) == 2 and shape == export.shape_key(total) and operand.meta["val"].dtype is dtype
    )
