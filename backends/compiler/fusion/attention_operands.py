"""Gives a lowered program's attention its operands in the forms that fused kernels take."""

from __future__ import annotations

import torch
from torch.fx import Graph

from truefold.backends.compiler.graph import normalize
from truefold.backends.compiler.graph.building import Builder
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_ATTENTION = aten.scaled_dot_product_attention.default


def expand_repeats(graph: Graph) -> None:
    """Makes each `repeat_interleave` by a count an expanded view, which a kernel reads in place."""
    for node in graph.find_nodes(op="call_function", target=aten.repeat_interleave.self_int):
        x, count, dim, _ = export.named_arguments(node).values()
        if isinstance(count, int) and dim is not None and (rank := x.meta["val"].dim()):
            add, dim = Builder(node), dim % rank
            sizes = [count if d == dim + 1 else -1 for d in range(rank + 1)]
            copies = add(aten.expand.default, add(aten.unsqueeze.default, x, dim + 1), sizes)
            node.replace_all_uses_with(
                add(aten.flatten.using_ints, add.packed(copies), dim, dim + 1)
            )
    normalize.remove_unused(graph)


def pack_biases(graph: Graph) -> None:
    """Makes the keys the innermost dim of each bias, without which torch's kernels refuse it.

    A bias that is looked up by relative position has its heads innermost, as the table does.
    """
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        original = bias = export.named_arguments(node)["attn_mask"]
        if bias is None or not (value := bias.meta["val"]).dim():
            continue
        if export.size_key(value.stride(-1)) in (0, 1) or export.size_key(value.shape[-1]) == 1:
            continue
        add = Builder(node)
        for dim, stride in enumerate(value.stride()):
            if export.size_key(stride) == 0:  # Attention broadcasts it again.
                bias = add(aten.slice.Tensor, bias, dim, 0, 1)
        node.replace_input_with(original, add.packed(bias))
