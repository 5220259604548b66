"""Small edits that the passes share."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.compat.torch_internals.graphs import aot_autograd, export

aten = torch.ops.aten

# Their result is a walk over their first argument's memory, whatever that argument's offset is.
_VIEWS = frozenset(
    """
    _unsafe_view alias detach diagonal expand permute select slice squeeze t transpose unfold
    unsqueeze view
    """.split()  # noqa: SIM905
)
# What a new node takes over from the one that it stands before.
_INHERITED = ("ac_graph_id", "custom", "partitioner_tag", "recompute", "stack_trace")


def insert(before: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new call just ahead of `before`, and in the same checkpointed region."""
    return insert_as(before, aot_autograd.evaluate(target, args, kwargs), target, *args, **kwargs)


def insert_as(
    before: Node, value: Any, target: Callable[..., Any], *args: Any, **kwargs: Any
) -> Node:
    """`insert`, for a call whose example `value` is known."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = {key: before.meta[key] for key in _INHERITED if key in before.meta}
    node.meta["val"] = value
    return node


def size(before: Node, node: Node, dim: int) -> int | Node:
    """One of `node`'s sizes, as an argument for a call ahead of `before`."""
    value = node.meta["val"].shape[dim]
    return value if isinstance(value, int) else insert(before, aten.sym_size.int, node, dim)


def laid_like(old: Node, new: Node) -> Node:
    """`new`, or a copy with the strides that the readers of `old` were traced with."""
    if same_strides(old.meta["val"], new.meta["val"]):
        return new
    return insert_as(old, old.meta["val"], aten.clone.default, new)


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def replace_all(
    nodes: Sequence[Node], before: Node, target: Callable[..., Any], *args: Any
) -> Node:
    """Has one call ahead of `before`, which gives a list, do the work of all `nodes`."""
    whole = insert_as(before, [node.meta["val"] for node in nodes], target, *args)
    parts = [
        insert_as(before, n.meta["val"], operator.getitem, whole, i) for i, n in enumerate(nodes)
    ]
    for node in (whole, *parts):
        node.meta = {"val": node.meta["val"]}  # It belongs to no checkpointed region.
    for node, part in zip(nodes, parts, strict=True):
        replace(node, part)
    return whole


def calls(graph: Graph, *targets: Any) -> list[Node]:
    """The calls of any of `targets`, in order."""
    return sorted(n for each in targets for n in graph.find_nodes(op="call_function", target=each))


def is_view(node: Node) -> bool:
    return export.base_name(node.target) in _VIEWS and node.target is not aten.view.dtype


def counts_up(node: Node) -> bool:
    return node.target is aten.arange.default and node.meta["val"].dtype is torch.int64


def base_of(node: Node) -> Node:
    """What `node` is a view of, or else itself."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def readers(node: Node) -> list[Node]:
    """The calls that read `node`, directly or through views."""
    return [r for user in node.users for r in (readers(user) if is_view(user) else (user,))]


def tensor_of(node: Any) -> torch.Tensor | None:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) and value.layout == torch.strided else None


def gives_plain_tensor(node: Node) -> bool:
    """In Dynamo's graph, whether it gives no subclass: a DTensor gathers what is rearranged."""
    return not hasattr(node.meta["example_value"], "__tensor_flatten__")


def elements(node: Node) -> int:
    """How many elements its tensors had in the traced call."""
    tensors = (x for x in export.leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    return sum(math.prod(map(aot_autograd.typical, x.shape)) for x in tensors)


def size_in_bytes(node: Node) -> int:
    tensor = tensor_of(node)
    return elements(node) * (4 if tensor is None else tensor.element_size())


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two examples of one shape lie alike in memory at every size. It adds no guard."""
    key = export.size_key
    dims = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(key(size) == 1 or key(ours) == key(theirs) for size, ours, theirs in dims)
