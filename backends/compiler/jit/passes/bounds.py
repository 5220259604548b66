"""Keeps torch's error for an index out of range, for which a kernel would only give NaN."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_GATHERS = (
    aten.embedding.default,
    aten.gather.default,
    aten.index.Tensor,
    aten.index_select.default,
)
_MESSAGE = "an index is out of range, in an embedding, a gather, or a loss's targets"


@torch.fx.node.has_side_effect
def require_in_range(holds: torch.Tensor) -> None:
    """On a GPU it is an assertion on the device, as torch's own check is."""
    if not holds.is_cpu:
        aten._assert_async.msg(holds, _MESSAGE)
    elif not holds:
        raise IndexError(_MESSAGE)


def check_indices(graph: Graph, device: torch.device) -> None:
    """Tests each distinct index where it is used, and all the outcomes at the end."""
    holds, seen = None, set()
    for node in editing.calls(graph, *_GATHERS):
        for index, dim, wraps in _indices(node):
            table, example = node.all_input_nodes[0], index.meta["val"]
            size = table.meta["val"].shape[dim] if table.meta["val"].dim() else 1
            key = (index, export.size_key(size), wraps)
            if example.device != device or key in seen:
                continue
            seen.add(key)
            if not isinstance(size, int):
                size = editing.insert(node, aten.sym_size.int, table, dim)
            low = -size if isinstance(size, int) else editing.insert(node, operator.neg, size)
            above = editing.insert(node, aten.ge.Scalar, index, low if wraps else 0)
            below = editing.insert(node, aten.lt.Scalar, index, size)
            inside = editing.insert(node, aten.logical_and.default, above, below)
            here = editing.insert(node, aten.all.default, inside)
            holds = editing.insert(node, aten.logical_and.default, holds, here) if holds else here
    if holds:
        updates = editing.calls(graph, aten.copy_.default)
        later = [update for update in updates if update > holds]
        editing.insert_as((*later, graph.output_node())[0], None, require_in_range, holds)


def _indices(node: Node) -> Iterator[tuple[Node, int, bool]]:
    """Each index, the dim that it picks along, and whether it may count from the end."""
    given: dict[str, Any] = export.named_arguments(node)
    if node.target is not aten.index.Tensor:
        yield given.get("index") or given["indices"], given.get("dim", 0), False
    elif all(each is None or each.meta["val"].element_size() >= 4 for each in given["indices"]):
        yield from ((each, dim, True) for dim, each in enumerate(given["indices"]) if each)
