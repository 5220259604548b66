"""Adds calls to a graph, each with the example value that later passes read."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.compat.torch_internals.graphs import export


class Builder:
    """Puts each new node just ahead of `before`, with the same source line."""

    def __init__(self, before: Node) -> None:
        self._before, self._graph = before, before.graph

    def __call__(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        with self._graph.inserting_before(self._before):
            node = self._graph.call_function(target, args, kwargs)
        node.meta["stack_trace"] = self._before.meta.get("stack_trace")
        refresh(node)
        return node

    def inline(self, graph: Graph, *operands: Node) -> Any:
        """Adds the calls of `graph` on `operands`, and gives its results."""
        copies = dict(zip(graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.op == "call_function":
                copies[node] = self(node.target, *args, **kwargs)
        return torch.fx.map_arg(graph.output_node().args[0], copies.__getitem__)

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        same = node.meta["val"].dtype == dtype
        return node if same else self(torch.ops.aten._to_copy.default, node, dtype=dtype)

    def packed(self, node: Node, memory_format: torch.memory_format | None = None) -> Node:
        """A copy with no gaps, which is contiguous unless another format is given."""
        wanted = memory_format or torch.contiguous_format
        return self(torch.ops.aten.clone.default, node, memory_format=wanted)


def refresh(node: Node) -> None:
    """Works out the example value of a call from those of its arguments."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    node.meta["val"] = export.example_result(node.target, args, kwargs)


def ancestors(nodes: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> set[Node]:
    """`nodes`, and all that they are computed from. A node not entered hides its arguments."""
    found, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes if enter(node) else ()
    return found
