"""Rewrites that make a functional graph independent of strides, and free of idle calls.

Export bakes in the example's strides: a `contiguous()` that did nothing is gone, and the
`view` after it would fail on another input. It also keeps copies that only mattered while
tensors could be changed in place.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.graph import markers
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_ALIASES = ("alias", "detach", "detach_", "lift_fresh")
_CHECKS = ("_assert_async", "_assert_scalar", "_linalg_check_errors", "sym_constrain_range")
_REINTERPRETING = (aten.view.dtype, aten.view_as_complex.default)
_RAW_MEMORY = ("as_strided", "as_strided_copy", "as_strided_scatter")
_LAYOUT_QUERIES = ("sym_stride", "sym_storage_offset", "sym_is_contiguous")


def normalize(graph: Graph) -> None:
    """Rewrites `graph` in place. A node that cannot be made safe gets a `meta["problem"]`."""
    for node in list(graph.nodes):
        if export.base_name(node.target):
            _rewrite(node)
    kept = memory_of(_results(graph))
    for node in list(graph.nodes):
        # A reshape makes its own copy, if it needs one.
        layout_matters = node.kwargs and any(
            u.target is not aten.reshape.default for u in node.users
        )
        idle = node.target is aten.clone.default and not layout_matters and node not in kept
        if idle or node.target is aten.alias.default:
            node.replace_all_uses_with(node.all_input_nodes[0])
    _protect_results(graph)
    remove_unused(graph)


def remove_unused(graph: Graph) -> None:
    """Erases the calls that nothing reads, unless they check, update or draw random numbers."""
    for node in reversed(graph.nodes):
        name = export.base_name(node.target) or ""
        updates = name == "copy_" or node.target is markers.written
        matters = is_check(node) or updates or export.is_random(node.target)
        opaque = node.op == "call_function" and not name and node.meta.get("val") is None
        if not (node.users or matters or opaque or node.op in ("placeholder", "output")):
            graph.erase_node(node)


def merge_duplicates(graph: Graph) -> None:
    """Makes each distinct call once, as a mask that every layer builds. `graph` is functional."""
    results, first = memory_of(_results(graph)), dict[str, Node]()
    for node in graph.nodes:
        if is_repeatable(node) and node not in results and _holds_tensors(node):
            twin = first.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if twin is not node and not node.meta.get("unbacked_bindings"):
                node.replace_all_uses_with(twin)
    remove_unused(graph)


def is_check(node: Node) -> bool:
    """Whether `node` is there to raise an error."""
    return (export.base_name(node.target) or "").startswith(_CHECKS)


def is_repeatable(node: Node) -> bool:
    """Whether `node` is an ATen call that does nothing but give the same for the same arguments."""
    name = export.base_name(node.target)
    if name is None or "empty" in name or is_check(node):
        return False
    return not export.is_random(node.target) and not export.writes_arguments(node)


def may_be_view(node: Node) -> bool:
    """Whether the value of `node` may share memory with one of its arguments."""
    return _holds_tensors(node) and not owns_memory(node)


def updated(graph: Graph) -> list[Node]:
    """The inputs and weights that `graph` changes."""
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [update.args[0] for update in updates]


def owns_memory(node: Node) -> bool:
    """Whether the value of `node` is sure to be in memory that nothing before it uses."""
    if node.target is not operator.getitem:
        return export.returns_fresh_memory(node.target)
    results = node.all_input_nodes[0]
    picked_once = sum(user.args == node.args for user in results.users) == 1
    return picked_once and export.returns_fresh_memory(results.target)


def memory_of(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and all that any of them may be a view of."""
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found and _holds_tensors(node):
            found.add(node)
            if not owns_memory(node):
                waiting += node.all_input_nodes
    return found


def insert_copy(before: Node, source: Node, **kwargs: Any) -> Node:
    """A new copy of `source`, just ahead of `before`."""
    with before.graph.inserting_before(before):
        copy = before.graph.call_function(aten.clone.default, (source,), kwargs)
    copy.meta = {"val": source.meta.get("val"), "stack_trace": before.meta.get("stack_trace")}
    return copy


def _holds_tensors(node: Node) -> bool:
    return any(isinstance(x, torch.Tensor) for x in export.leaves(node.meta.get("val")))


def _results(graph: Graph) -> list[Node]:
    return graph.output_node().all_input_nodes


def _become(node: Node, target: Any, *args: Any, **kwargs: Any) -> None:
    node.target, node.args, node.kwargs = target, args, kwargs


def _rewrite(node: Node) -> None:
    name, values = export.base_name(node.target), export.named_arguments(node)
    source: Any = next(iter(values.values()), None)
    result = node.meta.get("val")
    if name == "_assert_tensor_metadata":
        node.graph.erase_node(node)
    elif name in _ALIASES or (name in _DROPOUTS and not (values["train"] and values["p"])):
        _become(node, aten.alias.default, source)
    elif name in ("to", "_to_copy", "type_as", "clone", "lift_fresh_copy"):
        _rewrite_conversion(node, source, values)
    elif node.target in (aten.view.default, aten._unsafe_view.default, aten.reshape.default):
        original = source.args[0] if source.target is aten.reshape.default else source
        _become(node, aten.reshape.default, original, values.get("size", values.get("shape")))
    elif name == "view_as":
        _become(node, aten.reshape_as.default, source, values["other"])
    elif node.target in _REINTERPRETING:
        node.update_arg(0, insert_copy(node, source, memory_format=torch.contiguous_format))
    elif name in _RAW_MEMORY:
        _rewrite_raw_memory(node, source)
    elif name in _LAYOUT_QUERIES:
        node.meta["problem"] = f"{node.target} depends on strides, which a call is free to choose"
    elif "layout" in values and values.get("dtype", 0) is None and hasattr(result, "dtype"):
        # A factory would otherwise follow the default dtype of the process that runs it.
        node.update_kwarg("dtype", result.dtype)  # type: ignore[union-attr]


def _rewrite_conversion(node: Node, source: Node, values: dict[str, Any]) -> None:
    before, after = source.meta["val"], node.meta["val"]
    if after.layout != before.layout:
        return
    names = [name for name in ("dtype", "device") if getattr(before, name) != getattr(after, name)]
    changes = {name: getattr(after, name) for name in names}
    if values.get("memory_format") not in (None, torch.preserve_format):
        changes["memory_format"] = values["memory_format"]
    if names:
        _become(node, aten._to_copy.default, source, **changes)
    elif changes or values.get("copy", export.base_name(node.target) != "type_as"):
        _become(node, aten.clone.default, source, **changes)
    else:
        _become(node, aten.alias.default, source)


def _rewrite_raw_memory(node: Node, source: Node) -> None:
    """Gives `as_strided` the memory that it saw at export, where a plain copy is that."""
    example = source.meta["val"]
    expected, dense = 1, export.size_key(example.storage_offset()) == 0
    for size, stride in reversed(list(zip(example.shape, example.stride(), strict=True))):
        key = export.size_key
        dense = dense and (key(size) == 1 or key(stride) == key(expected))
        expected *= size
    given = export.named_arguments(node).get("storage_offset") is not None
    inputs = [each for each in memory_of([source]) if each.op == "placeholder"]
    if dense and given and inputs:
        # The offset counts from the start of the caller's storage, which a copy would not have.
        if source in inputs:
            node.update_arg(0, same := insert_copy(node, source))
            same.target, same.meta["keeps_storage"] = aten.contiguous.default, True
        else:
            node.meta["problem"] = (
                f"{node.target} has an offset into the storage of an input's view"
            )
    elif dense:
        node.update_arg(0, insert_copy(node, source, memory_format=torch.contiguous_format))
    else:
        node.meta["problem"] = f"{node.target} reads the memory of a tensor that is not contiguous"


def _protect_results(graph: Graph) -> None:
    """Copies the results that are views of weights, or of anything about to be updated."""
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    changed = set(updated(graph))
    output = graph.output_node()
    first = updates[0] if updates else output
    for update in updates:
        if memory_of([update.args[1]]) & changed:
            update.update_arg(1, insert_copy(first, update.args[1]))
    for result in _results(graph):
        if any(node in changed or node.op == "get_attr" for node in memory_of([result])):
            output.replace_input_with(result, insert_copy(first, result))
