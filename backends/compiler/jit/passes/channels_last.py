"""Keeps convolutions channels-last, the layout of cuDNN's tensor core kernels.

Given any other, cuDNN transposes each operand and the result. Here the new layout spreads through
all that is indifferent to it. Every other call, and the caller, gets the strides that were traced.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.fusion.fusion_group import kind_of
from truefold.backends.compiler.jit.passes import cleanup, editing
from truefold.compat.torch_internals.graphs import aot_autograd, export

aten = torch.ops.aten

_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
_INDIFFERENT = frozenset(
    """
    _adaptive_avg_pool2d _adaptive_avg_pool2d_backward avg_pool2d avg_pool2d_backward
    sym_numel sym_size
    """.split()  # noqa: SIM905
)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


def convolve_channels_last(graph: Graph) -> None:
    if editing.calls(graph, *_CONVOLUTIONS) and not cleanup.raw_memory_readers(graph):
        layouts = _Layouts()
        for node in list(graph.nodes):
            layouts.visit(node)


class _Layouts:
    def __init__(self) -> None:
        self._traced: dict[Node, Any] = {}  # The first value of each node whose strides changed.
        self._copies: dict[tuple[Node, bool], Node] = {}

    def visit(self, node: Node) -> None:
        moved = [each for each in node.all_input_nodes if each in self._traced]
        if node.target in _CONVOLUTIONS and _is_image(node.args[0]):
            for operand in filter(_is_image, node.all_input_nodes):
                wanted = _channels_last(operand)
                if not editing.same_strides(operand.meta["val"], wanted):
                    node.replace_input_with(operand, self._copy(node, operand, wanted, True))
        elif not moved:
            return
        elif not _is_indifferent(node):
            self._restore(node, moved)
            return
        try:
            value = aot_autograd.evaluate(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
        except (RuntimeError, ValueError):
            if node.target not in _RESHAPES:
                raise
            self._restore(node, moved)
            return
        old, node.meta["val"] = node.meta["val"], value
        if kind_of(node) == "pointwise" and _is_image(node) and any(map(_is_channels_last, moved)):
            # torch follows the first operand, which may be a gradient that was only broadcast.
            node.meta["val"] = value = _channels_last(node)
        if not all(map(_lie_alike, export.leaves(old), export.leaves(value))):
            self._traced[node] = old

    def _restore(self, node: Node, operands: list[Node]) -> None:
        for each in operands:
            node.replace_input_with(each, self._as_traced(node, each))

    def _as_traced(self, before: Node, node: Node) -> Node:
        """A view is made anew over its restored base, so that results alias as they did."""
        if not editing.is_view(node):
            return self._copy(before, node, self._traced[node], False)
        source = node.all_input_nodes[0]
        rest = (self._as_traced(before, source), *node.args[1:])
        return editing.insert_as(before, self._traced[node], node.target, *rest, **node.kwargs)  # type: ignore[arg-type]

    def _copy(self, before: Node, node: Node, like: torch.Tensor, last: bool) -> Node:
        """Whatever runs a call gives its result the strides of its example."""
        if (node, last) not in self._copies:
            self._copies[node, last] = editing.insert_as(before, like, aten.clone.default, node)
        return self._copies[node, last]


def _is_indifferent(node: Node) -> bool:
    if node.target is operator.getitem or editing.is_view(node):
        return True
    return (
        kind_of(node) in ("pointwise", "reduction") or export.base_name(node.target) in _INDIFFERENT
    )


def _is_image(node: Any) -> bool:
    tensor = editing.tensor_of(node)
    return tensor is not None and tensor.dim() == 4


def _channels_last(node: Node) -> Any:
    options = {"memory_format": torch.channels_last}
    return aot_autograd.evaluate(aten.empty_like.default, (node,), options)


def _is_channels_last(node: Node) -> bool:
    return _is_image(node) and editing.same_strides(node.meta["val"], _channels_last(node))


def _lie_alike(a: Any, b: Any) -> bool:
    if not isinstance(a, torch.Tensor):
        return True
    offsets = {export.size_key(x.storage_offset()) for x in (a, b)}
    return len(offsets) == 1 and editing.same_strides(a, b)
