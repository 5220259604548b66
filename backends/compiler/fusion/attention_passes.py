"""Rewrites that let a lowered program's attention take its fastest kernel."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.graph import normalize
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.compat.torch_internals.graphs import export
from truefold.symshape import known_true

aten = torch.ops.aten

_ATTENTION = aten.scaled_dot_product_attention.default


def attention_mask(make: Node, operands: list[Node], dtype: torch.dtype) -> Any:
    """Stands in a graph for the runtime's step of this name."""
    raise NotImplementedError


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
            # Beside a computed mask, its conversion joins the kernel that computes it.
            beside = not inspectable and export.is_operator(mask.target)
            with graph.inserting_before(mask.next if beside else node):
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
