"""Where each value of a compiled graph lies in memory: just where torch traced it."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.fusion.fusion_group import kind_of
from truefold.backends.compiler.fusion.layouts import Layout, Layouts
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.compiler.jit.passes import editing
from truefold.symshape import known_true


class TracedLayouts(Layouts):
    """Dynamo guards the inputs' strides, so nothing has to be made dense, as it has for `lower`."""

    def __init__(self, graph: Graph, sizes: Sizes, device: torch.device) -> None:
        self._sizes, self.requires = sizes, []
        for node in graph.nodes:
            value = editing.tensor_of(node)
            if value is None or value.device != device or value.is_neg() or value.is_conj():
                continue
            if not value.is_nested and (layout := self._traced(node, value)):
                self[node] = layout

    def _traced(self, node: Node, value: torch.Tensor) -> Layout | None:
        shape, strides = self._sizes.shape(value), tuple(map(self._sizes.convert, value.stride()))
        if shape is None or any(stride is None for stride in strides):
            return None
        if editing.is_view(node) and (source := self._of(node.args[0])):
            start = node.all_input_nodes[0].meta["val"].storage_offset()
            if (shift := self._sizes.convert(value.storage_offset() - start)) is not None:
                return Layout(source.root, shape, strides, source.offset + shift)
        dims = zip(shape, strides, strict=True)
        overlaps = any(known_true(stride == 0) and not known_true(n == 1) for n, stride in dims)
        return None if overlaps and kind_of(node) else Layout(node, shape, strides)
