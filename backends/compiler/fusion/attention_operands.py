"""Gives a lowered program's attention its operands in the forms that fused kernels take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.graph import normalize
from truefold.backends.compiler.graph.building import Builder
from truefold.backends.compiler.graph.derived_weights import DerivedWeights
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_ATTENTION = aten.scaled_dot_product_attention.default
_REARRANGING = ("permute", "reshape", "transpose", "unflatten")
# The pointwise calls by which models join a bias and a mask.
_MASKING = ("_to_copy", "add", "clone", "masked_fill", "mul", "rsub", "sub", "where")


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


def read_in_place(graph: Graph) -> None:
    """Drops the passes over a query, key or value that the fused kernels have no need of.

    They take any strides but the last, and a power of two before them is exact in their scale.
    """
    results = normalize.memory_of(graph.output_node().all_input_nodes)
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        # Its strides follow its query's, which a caller would see.
        for copy in () if node in results else node.args[:3]:
            if isinstance(copy, Node) and export.base_name(copy.target) in ("clone", "contiguous"):
                source = copy.all_input_nodes[0]
                *outer, last = map(export.size_key, source.meta["val"].stride())
                if last == 1 and 0 not in outer:
                    node.replace_input_with(copy, source)
    normalize.remove_unused(graph)
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        _absorb_scale(node)
    normalize.remove_unused(graph)


def _absorb_scale(attention: Node) -> None:
    query, key, value, mask, *_, scale, _ = export.named_arguments(attention).values()
    reader, product, width = attention, query, query.meta["val"].shape[-1]
    while len(product.users) == 1 and export.base_name(product.target) in _REARRANGING:
        reader, product = product, product.all_input_nodes[0]
    if product.target is not aten.mul.Tensor or len(product.users) > 1:
        return
    x, factor = export.named_arguments(product).values()
    exact = isinstance(factor, float) and math.frexp(factor)[0] == 0.5 and factor <= 1
    same_type = x.meta["val"].dtype == product.meta["val"].dtype
    if exact and same_type and isinstance(width, int) and query not in (key, value, mask):
        reader.replace_input_with(product, x)
        attention.update_kwarg("scale", factor * (width**-0.5 if scale is None else scale))


def merge_projections(graph: Graph, weights: DerivedWeights, apart: Collection[object]) -> None:
    """Makes an attention's 16-bit products of one input a single, wider one, which is quicker.

    `apart` names the matrices that some method needs as they are, which would be stored twice.
    """
    results = normalize.memory_of(graph.output_node().all_input_nodes)
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        by_input: dict[Node, list[Node]] = {}
        for operand in () if node in results else dict.fromkeys(node.args[:3]):
            linear = _projection(operand)
            if linear and _can_merge(linear, weights, apart):
                by_input.setdefault(linear.all_input_nodes[0], []).append(linear)
        for x, linears in by_input.items():
            if len(linears) > 1:
                _merge(x, sorted(linears), weights)
    normalize.remove_unused(graph)


def _projection(node: Node) -> Node | None:
    """The linear layer that `node` rearranges, if nothing else reads it on the way."""
    while len(node.users) == 1 and export.base_name(node.target) in _REARRANGING:
        node = node.all_input_nodes[0]
    return node if node.target is aten.linear.default and len(node.users) == 1 else None


def _can_merge(linear: Node, weights: DerivedWeights, apart: Collection[object]) -> bool:
    _, weight, bias = export.named_arguments(linear).values()
    matrix = weight.meta["val"]
    if not weights.is_weight(weight) or weight.target in apart or matrix.dim() != 2:
        return False
    if bias and not (weights.is_weight(bias) and bias.meta["val"].shape == matrix.shape[:1]):
        return False
    # Each part of the result must start at a multiple of 16 bytes.
    return bool(matrix.element_size() == 2 and not len(matrix) % 8)


def _merge(x: Node, linears: list[Node], weights: DerivedWeights) -> None:
    add = Builder(linears[0])
    _, matrices, biases = zip(*(export.named_arguments(n).values() for n in linears), strict=True)
    for each in filter(None, (*matrices, *biases)):
        if each > linears[0]:
            linears[0].prepend(each)
    widths = [len(each.meta["val"]) for each in matrices]
    joined = [add(aten.cat.default, list(matrices))]
    if given := next(filter(None, biases), None):
        pairs = zip(biases, widths, strict=True)
        filled = [bias or add(aten.new_zeros.default, given, [width]) for bias, width in pairs]
        joined.append(add(aten.cat.default, filled))
    whole = add(aten.linear.default, x, *(weights.store([n], ["merged"])[0] for n in joined))
    for linear, width, end in zip(linears, widths, itertools.accumulate(widths), strict=True):
        linear.replace_all_uses_with(add(aten.slice.Tensor, whole, -1, end - width, end))


def shrink_biases(graph: Graph) -> None:
    """Computes a bias once, if it is the same for each row of the batch or for each head."""
    for node in graph.find_nodes(op="call_function", target=_ATTENTION):
        for dim in (-4, -3):
            bias = export.named_arguments(node)["attn_mask"]
            if bias is not None and _is_uniform(bias, dim) and bias not in node.args[:3]:
                node.replace_input_with(bias, _first(Builder(node), bias, dim))
    normalize.remove_unused(graph)


def _spans(node: Node, dim: int) -> bool:
    value = node.meta.get("val")
    has_dim = isinstance(value, torch.Tensor) and value.dim() >= -dim
    return has_dim and export.size_key(node.meta["val"].shape[dim]) != 1


def _is_uniform(node: Node, dim: int) -> bool:
    if not _spans(node, dim) or export.size_key(node.meta["val"].stride(dim)) == 0:
        return True
    pointwise = export.base_name(node.target) in _MASKING
    return pointwise and all(_is_uniform(each, dim) for each in node.all_input_nodes)


def _first(add: Builder, node: Node, dim: int) -> Node:
    """A uniform `node`, with a size of 1 in `dim`."""
    if not _spans(node, dim):
        return node
    if export.size_key(node.meta["val"].stride(dim)) == 0:
        return add(aten.slice.Tensor, node, dim, 0, 1)
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: _first(add, x, dim))
    return add(node.target, *args, **kwargs)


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
