"""Gives attention operands that its fused kernels take, and no more of them than they need.

It works on Dynamo's graph, since torch picks the kernel as that is traced to ATen.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import export

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def prepare_operands(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        given: dict[str, Any] = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        if all(_repeats_heads(given[name]) for name in ("key", "value")):
            given["grouped"] = [_before_repeating(given[name]) for name in ("key", "value")]
        node.target, node.args, node.kwargs = attention, (), given
        # Another kernel than eager's may lay the result out otherwise.
        if _was_contiguous(node) and not all(map(_forgets_strides, node.users)):
            with graph.inserting_after(node):
                dense = graph.call_method("contiguous", (node,))
            node.replace_all_uses_with(dense, lambda user, dense=dense: user is not dense)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    grouped: list[Tensor] | None = None,
    **options: Any,
) -> Tensor:
    """`scaled_dot_product_attention`. Only its math path takes rows that are not contiguous.

    Args:
        grouped: The key and the value, before each of their heads was repeated.
    """
    if attn_mask is not None and attn_mask.dim() >= 2:
        attn_mask = unexpanded(attn_mask)
        attn_mask = attn_mask.view(*[1] * (query.dim() - attn_mask.dim()), *attn_mask.shape)
        attn_mask = _with_dense_rows(attn_mask.expand(*attn_mask.shape[:-1], key.shape[-2]))
    query = _with_dense_rows(query)
    if (
        grouped
        and query.dim() == 4
        and query.shape[1] == key.shape[1]
        and not options.get("dropout_p")
    ):
        key_group, value_group = map(_with_dense_rows, grouped)
        result = F.scaled_dot_product_attention(
            query, key_group, value_group, attn_mask, **options | {"enable_gqa": True}
        )
        # Its node in autograd tells which kernel torch chose. The math path is traced in vain.
        if "ScaledDotProduct" in type(result.grad_fn).__name__:
            return result
    key, value = map(_with_dense_rows, (key, value))
    return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)


def _was_contiguous(node: Node) -> bool:
    result = node.meta["example_value"]
    return not result.is_nested and editing.same_strides(
        result, export.example(result, result.shape)
    )


def _forgets_strides(node: Node) -> bool:
    """Whether it only makes a contiguous tensor of its operand, as the merging of heads does."""
    name = node.target if node.op == "call_method" else None
    if name in ("permute", "transpose"):
        return all(map(_forgets_strides, node.users))
    return name in ("contiguous", "flatten", "reshape") and _was_contiguous(node)


def _repeats_heads(node: Node) -> bool:
    """Whether it is `x.expand(batch, heads, n, length, width)`, merged into `heads * n` heads."""
    if (node.op, node.target) != ("call_method", "reshape") or len(node.users) > 1:
        return False
    expanded = node.all_input_nodes[0]
    if (expanded.op, expanded.target) != ("call_method", "expand"):
        return False
    examples = (
        each.meta.get("example_value") for each in (expanded.all_input_nodes[0], expanded, node)
    )
    before, wide, after = ([export.size_key(n) for n in getattr(x, "shape", ())] for x in examples)
    if (len(before), len(wide), len(after)) != (5, 5, 4):
        return False
    return before == [*wide[:2], 1, *wide[3:]] and [after[0], *after[2:]] == [wide[0], *wide[3:]]


def _before_repeating(node: Node) -> Node:
    """The copy keeps the values of this place in the graph, and is made only if they change."""
    with node.graph.inserting_before(node):
        source = node.all_input_nodes[0].all_input_nodes[0]
        return node.graph.call_method("clone", (node.graph.call_method("squeeze", (source, 2)),))


def unexpanded(mask: Tensor) -> Tensor:
    """With the leading dims along which it repeats cut to one, unless they have a gradient."""
    for dim, stride in enumerate(mask.stride()[:-1]):
        if export.size_key(stride) == 0 and not mask.requires_grad:
            mask = mask.narrow(dim, 0, 1)
    return mask


def _with_dense_rows(x: Tensor) -> Tensor:
    dense = x.is_nested or export.size_key(x.stride(-1)) == 1
    return x if dense else x.clone(memory_format=torch.contiguous_format)
