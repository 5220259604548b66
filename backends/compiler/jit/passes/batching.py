"""Makes the many small copies of a step in a few launches: autocast's casts, and buffer updates."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, Node

from truefold.backends.compiler.fusion.fusion_group import kind_of
from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import buffers, export

aten = torch.ops.aten

# A batch makes its tensors live longer, so it holds no more than this of the narrower type.
_BATCH_BYTES = 32 << 20


def cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    results = [torch.empty_like(each, dtype=dtype) for each in tensors]
    buffers.copy_all(results, tensors)
    return results


def update_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    buffers.copy_all(targets, sources)


def increment_all(counters: Sequence[Tensor]) -> None:
    buffers.increment_all(counters)


def batch_casts(graph: Graph, device: torch.device) -> None:
    """Casts of inputs move up to their batch's first, and casts of results down to its last."""
    kinds: dict[tuple[bool, torch.dtype, torch.dtype], list[Node]] = {}
    writes = [node for node in graph.nodes if export.writes_arguments(node)]
    for node in editing.calls(graph, aten._to_copy.default):
        if not _is_plain_cast(node, device) or (writes and writes[0] < node):
            continue
        source, readers = node.all_input_nodes[0], editing.readers(node)
        types = (source.meta["val"].dtype, node.meta["val"].dtype)
        if source.op == "placeholder" and not any(map(kind_of, readers)):
            kinds.setdefault((True, *types), []).append(node)
        elif readers == [graph.output_node()] and _comes_from_aten(editing.base_of(source)):
            kinds.setdefault((False, *types), []).append(node)
    for (of_inputs, _, dtype), nodes in kinds.items():
        for batch in _batches(nodes):
            views = [] if of_inputs else [view for node in batch for view in _views(node)]
            sources = [node.args[0] for node in batch]
            end = batch[-1].next
            for view in views:
                if view < end:
                    end.prepend(view)
            editing.replace_all(batch, batch[0 if of_inputs else -1], cast_all, sources, dtype)


def _is_plain_cast(node: Node, device: torch.device) -> bool:
    result, source = editing.tensor_of(node), editing.tensor_of(node.args[0])
    if result is None or source is None or not editing.same_strides(result, source):
        return False
    return all(x.device == device and x.is_floating_point() for x in (result, source))


def _comes_from_aten(node: Node) -> bool:
    return kind_of(node.all_input_nodes[0] if node.target is operator.getitem else node) is None


def _views(node: Node) -> list[Node]:
    return [view for u in node.users if editing.is_view(u) for view in (u, *_views(u))]


def _batches(nodes: list[Node]) -> Iterator[list[Node]]:
    batches, total = [list[Node]()], 0
    for node in nodes:
        size = min(map(editing.size_in_bytes, (node, node.all_input_nodes[0])))
        if (total := total + size) > _BATCH_BYTES:
            batches.append([])
            total = size
        batches[-1].append(node)
    return (batch for batch in batches if len(batch) > 1)


def batch_updates(graph: Graph) -> None:
    """Merges the `copy_` calls that end a graph, such as those of batch norms' statistics."""
    updates = editing.calls(graph, aten.copy_.default)
    targets = {node.args[0] for node in updates}
    last = updates and all(n in updates or n.op == "output" for n in graph.nodes if n > updates[0])
    if not last or any(
        n.users or editing.base_of(n.all_input_nodes[-1]) in targets for n in updates
    ):
        return
    if len(increments := list(filter(_is_increment, updates))) > 1:
        counters = [node.args[0] for node in increments]
        editing.insert_as(graph.output_node(), None, increment_all, counters)
        for node in increments:
            total = node.all_input_nodes[1]
            graph.erase_node(node)
            graph.erase_node(total)
    kinds: dict[object, list[Node]] = {}
    for node in editing.calls(graph, aten.copy_.default):
        tensors = [editing.tensor_of(each) for each in node.args[:2]]
        if len({x is not None and (x.dtype, x.device, str(x.shape)) for x in tensors}) == 1:
            kinds.setdefault((node.meta["val"].dtype, node.meta["val"].device), []).append(node)
    for nodes in (each for each in kinds.values() if len(each) > 1):
        pairs = ([node.args[side] for node in nodes] for side in range(2))
        editing.insert_as(graph.output_node(), None, update_all, *pairs)
        for node in nodes:
            graph.erase_node(node)


def _is_increment(update: Node) -> bool:
    counter, total = update.args[0], update.all_input_nodes[-1]
    adds_one = total.target is aten.add.Tensor and total.args == (counter, 1) and not total.kwargs
    return adds_one and len(total.users) == 1 and total.meta["val"].dtype is torch.int64
