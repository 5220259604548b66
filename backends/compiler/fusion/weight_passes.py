"""Rewrites of a lowered program's weights."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.fusion import claims
from truefold.backends.compiler.graph import normalize
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_ROW_BYTES = 16
_WIDE = 1024


def pad_wide_outputs(
    graph: Graph, weights: dict[str, torch.Tensor], changing: frozenset[str], sizes: Sizes
) -> None:
    """Gives a wide 16-bit linear layer a few more outputs, which are then sliced off.

    Tensor cores need rows of a multiple of 16 bytes, and a vocabulary such as GPT-2's 50257
    is several times slower without. The weight becomes a view of the padded one.
    """
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        x, *parameters = (arg for arg in export.named_arguments(node).values() if arg is not None)
        if claims.has_few_rows(x, sizes):
            continue
        if any(each.op != "get_attr" or each.target in changing for each in parameters):
            continue
        matrix, *bias = (weights[each.target] for each in parameters)
        if matrix.dim() != 2 or any(each.shape != matrix.shape[:1] for each in bias):
            continue
        width, padding = len(matrix), -len(matrix) % (_ROW_BYTES // 2)
        if matrix.element_size() != 2 or width < _WIDE or not padding:
            continue
        with graph.inserting_before(node):
            padded = [_padded(graph, each, weights, padding) for each in parameters]
            wide = graph.call_function(aten.linear.default, (x, *padded))
        result = node.meta["val"]
        wide.meta["val"] = export.example(result, [*result.shape[:-1], width + padding])
        node.target, node.args, node.kwargs = aten.slice.Tensor, (wide, -1, 0, width), {}
    normalize.remove_unused(graph)


def _padded(graph: Graph, weight: Node, weights: dict[str, torch.Tensor], padding: int) -> Node:
    original, name = weights[str(weight.target)], f"{weight.target} (padded)"
    if name not in weights:
        with torch.inference_mode(False):
            weights[name] = torch.cat([original, original.new_zeros(padding, *original.shape[1:])])
            for other, tensor in list(weights.items()):
                if tensor.dtype == original.dtype and tensor.is_set_to(original):
                    weights[other] = weights[name][: len(original)]
    node = graph.get_attr(name)
    node.meta["val"] = export.example(weight.meta["val"], weights[name].shape)
    return node
