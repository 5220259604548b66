"""Cheaper forms of a convolutional network's calls."""

from __future__ import annotations

import torch
from torch.fx import Graph

from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten


def save_narrow_indices(graph: Graph) -> None:
    """Offers max pooling's indices for saving in 16 or 32 bits. In 64 they outweigh its result."""
    for node in editing.calls(graph, aten.max_pool2d_with_indices_backward.default):
        given = export.named_arguments(node)
        indices, (height, width) = given["indices"], given["self"].meta["val"].shape[-2:]
        if isinstance(places := height * width, int) and places < 1 << 31:
            dtype = torch.int16 if places < 1 << 15 else torch.int32
            narrow = editing.insert(indices.next, aten._to_copy.default, indices, dtype=dtype)
            wide = editing.insert(node, aten._to_copy.default, narrow, dtype=torch.int64)
            node.replace_input_with(indices, wide)
