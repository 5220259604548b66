"""Rewrites that let matrix products and attention take their fastest kernels."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.graph import normalize
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.compat.torch_internals.graphs import export
from truefold.kernelgen.ir.computation import is_one
from truefold.symshape import known_true

aten = torch.ops.aten

_ATTENTION = aten.scaled_dot_product_attention.default
_ROW_BYTES = 16
_WIDE = 1024


def attention_mask(make: Node, operands: list[Node], dtype: torch.dtype) -> Any:
    """Stands in a graph for the runtime's step of this name."""
    raise NotImplementedError


def broadcast_outer_products(graph: Graph) -> None:
    """Makes a product of depth 1, such as a rotary embedding's angles, pointwise work."""
    for target in (aten.matmul.default, aten.bmm.default, aten.mm.default):
        for node in graph.find_nodes(op="call_function", target=target):
            a, b = (each.meta["val"] for each in export.named_arguments(node).values())
            if min(a.dim(), b.dim()) >= 2 and a.is_floating_point() and is_one(a.shape[-1]):
                node.target = aten.mul.Tensor


def pad_wide_outputs(
    graph: Graph, weights: dict[str, torch.Tensor], changing: frozenset[str]
) -> None:
    """Gives a wide 16-bit linear layer a few more outputs, which are then sliced off.

    Tensor cores need rows of a multiple of 16 bytes, and a vocabulary such as GPT-2's 50257
    is several times slower without. The weight becomes a view of the padded one.
    """
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        x, *parameters = (arg for arg in export.named_arguments(node).values() if arg is not None)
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


def prepare_masks(graph: Graph, sizes: Sizes) -> None:
    """Turns each bool mask into what attention wants once, and not in every layer."""
    prepared: dict[object, tuple[Node, Any]] = {}
    from_sizes = _made_from_sizes(graph, sizes)
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        values = export.named_arguments(node)
        mask = values["attn_mask"]
        query, key = (values[name].meta["val"] for name in ("query", "key"))
        if mask is None or mask.meta["val"].dtype != torch.bool or values["is_causal"]:
            continue
        # A mask that is broadcast along a sequence could look causal, and not be.
        lengths = [sizes.convert(n) for n in (query.shape[-2], key.shape[-2])]
        shape = sizes.shape(mask.meta["val"]) or ()
        square = len(shape) >= 2 and all(
            n is not None and known_true(n == m) for n, m in zip(lengths, shape[-2:], strict=False)
        )
        inspectable = square and mask in from_sizes
        if (wanted := (mask, query.dtype, inspectable)) not in prepared:
            with graph.inserting_before(node):
                prepared[wanted] = (
                    _inspected(graph, mask, query.dtype, sizes)
                    if inspectable
                    else _additive(graph, mask, query.dtype)
                )
        new_mask, causal = prepared[wanted]
        node.args = (*list(values.values())[:3], new_mask, values["dropout_p"], causal)
        node.kwargs = {k: v for k, v in node.kwargs.items() if k in ("scale", "enable_gqa")}
    normalize.remove_unused(graph)


def _made_from_sizes(graph: Graph, sizes: Sizes) -> set[Node]:
    """The nodes that have the same value in every call with the same sizes."""
    found: set[Node] = set()
    for node in graph.nodes:
        fixed = _is_deterministic(node) and found.issuperset(node.all_input_nodes)
        if fixed or sizes.of(node) is not None:
            found.add(node)
    return found


def _is_deterministic(node: Node) -> bool:
    if not export.is_operator(node.target):
        return node.op == "call_function"
    name = export.base_name(node.target)
    return name is not None and "empty" not in name and not export.is_random(node.target)


def _additive(graph: Graph, mask: Node, dtype: torch.dtype) -> tuple[Node, bool]:
    example = mask.meta["val"]
    options = {"dtype": dtype, "device": example.device}
    choices = [
        graph.call_function(aten.scalar_tensor.default, (x,), options) for x in (0, -math.inf)
    ]
    for choice in choices:
        choice.meta["val"] = export.example(example, (), dtype)
    additive = graph.call_function(aten.where.self, (mask, *choices))
    additive.meta["val"] = export.example(example, example.shape, dtype)
    return additive, False


def _inspected(graph: Graph, mask: Node, dtype: torch.dtype, sizes: Sizes) -> tuple[Node, Node]:
    """Moves the making of `mask` to a subgraph, which the runtime calls only if it has to."""
    subgraph, operands = Graph(), list[Node]()
    needed, waiting = set(), [mask]
    while waiting:
        if (node := waiting.pop()) not in needed:
            needed.add(node)
            waiting += node.all_input_nodes * (sizes.of(node) is None)
    copies: dict[Node, Node] = {}
    ordered = [node for node in graph.nodes if node in needed]
    for node in ordered:
        if sizes.of(node) is not None:
            operands.append(node)
            copies[node] = subgraph.placeholder(node.name)
    for node in ordered:
        if node not in copies:
            copies[node] = subgraph.node_copy(node, copies.__getitem__)
    subgraph.output([copies[mask]])
    make = graph.get_attr("mask")
    make.meta["graph"] = subgraph
    both = graph.call_function(attention_mask, (make, operands, dtype))
    both.meta["elements"] = math.prod(sizes.shape(mask.meta["val"]) or ())
    additive, causal = (graph.call_function(operator.getitem, (both, i)) for i in range(2))
    return additive, causal
