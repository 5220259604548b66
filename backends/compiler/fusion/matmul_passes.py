"""Rewrites of matrix products."""

from __future__ import annotations

import torch
from torch.fx import Graph

from truefold.compat.torch_internals.graphs import export
from truefold.kernelgen.ir.computation import is_one

aten = torch.ops.aten


def broadcast_outer_products(graph: Graph) -> None:
    """Makes a product of depth 1, such as a rotary embedding's angles, pointwise work."""
    for target in (aten.matmul.default, aten.bmm.default, aten.mm.default):
        for node in graph.find_nodes(op="call_function", target=target):
            a, b = (each.meta["val"] for each in export.named_arguments(node).values())
            if min(a.dim(), b.dim()) >= 2 and a.is_floating_point() and is_one(a.shape[-1]):
                node.target = aten.mul.Tensor
