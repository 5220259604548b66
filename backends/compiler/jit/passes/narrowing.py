"""Holds indices in the narrowest type that fits. A radix sort takes a pass for each byte."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import aot_autograd, export

aten = torch.ops.aten


def narrow_indices(graph: Graph) -> None:
    for node in editing.calls(graph, aten.max_pool2d_with_indices_backward.default):
        # They are saved, and in 64 bits would outweigh the pooled result.
        given = export.named_arguments(node)
        indices, (height, width) = given["indices"], given["self"].meta["val"].shape[-2:]
        narrow = _cast(indices.next, indices, _type_for(height * width))
        node.replace_input_with(indices, _cast(node, narrow, torch.int64))
    for node in editing.calls(graph, aten.embedding_dense_backward.default):
        given = export.named_arguments(node)
        if _type_for(given["num_weights"]) is not torch.int64:
            node.replace_input_with(given["indices"], _cast(node, given["indices"], torch.int32))
    for node in editing.calls(graph, aten.sort.default, aten.sort.stable):
        _narrow_keys(node)


def _narrow_keys(sort: Node) -> None:
    """For keys that are a top-k's indices, as a router's choice of experts is."""
    keys = sort.all_input_nodes[0]
    source = editing.base_of(keys)
    if source.target is not operator.getitem or source.args[1] != 1:
        return
    top_k = source.all_input_nodes[0]
    if top_k.target is not aten.topk.default or not source.meta["val"].dim():
        return
    given = export.named_arguments(top_k)
    narrow = _cast(sort, keys, _type_for(given["self"].meta["val"].shape[given["dim"]]))
    sort.replace_input_with(keys, narrow)
    sort.meta["val"] = aot_autograd.evaluate(sort.target, sort.args, sort.kwargs)  # type: ignore[arg-type]
    for values in [each for each in sort.users if each.args[1] == 0]:
        readers, wide = list(values.users), _cast(values.next, values, torch.int64)
        values.meta["val"] = sort.meta["val"][0]
        for reader in readers:
            reader.replace_input_with(values, wide)


def _type_for(count: Any) -> torch.dtype:
    narrow = (torch.uint8, torch.int16, torch.int32) if isinstance(count, int) else ()
    return next((each for each in narrow if count <= torch.iinfo(each).max + 1), torch.int64)


def _cast(before: Node, node: Node, dtype: torch.dtype) -> Node:
    return editing.insert(before, aten._to_copy.default, node, dtype=dtype)
