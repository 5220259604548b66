"""Rewrites of a lowered program's convolutions and batch norms."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx

from truefold.backends.compiler.graph import building, normalize
from truefold.backends.compiler.graph.building import Builder
from truefold.backends.compiler.graph.derived_weights import DerivedWeights
from truefold.backends.compiler.graph.space_to_depth import space_to_depth
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
_BATCH_NORMS = ("batch_norm", "_native_batch_norm_legit_no_training")


def fold_batch_norms(graph: Graph, weights: DerivedWeights) -> None:
    """Folds each inference batch norm into the convolution before it, or into a multiply-add."""
    constant = weights.constants(graph)
    for node in list(graph.nodes):
        if export.base_name(node.target) not in _BATCH_NORMS:
            continue
        values = export.named_arguments(node)
        results = [node] if node.target is aten.batch_norm.default else list(node.users)
        only_the_output = all(each is node or each.args[1] == 0 for each in results)
        if values.get("training") or not only_the_output:
            continue
        x = values["input"]
        dtype, rank = x.meta["val"].dtype, x.meta["val"].dim()
        theirs = [each for each in node.all_input_nodes if each is not x]
        ours = [each for each in _parameters(x) if each is not None]
        if ours and len(x.users) == 1 and constant.issuperset([*theirs, *ours]):
            for each in sorted(building.ancestors(theirs)):
                if each > x:
                    x.prepend(each)
            _absorb(x, values)
            result = x
        else:
            add = Builder(node)
            scale, shift = (_by_channel(add, each, rank) for each in _affine(add, values, None))
            scaled = add(aten.mul.Tensor, add.cast(x, scale.meta["val"].dtype), scale)
            result = add.cast(add(aten.add.Tensor, scaled, shift), dtype)
        for each in results:
            each.replace_all_uses_with(result)
    normalize.remove_unused(graph)


def add_height(graph: Graph) -> None:
    """Makes dense 1-D convolutions 2-D, since torch knows channels-last only for those."""
    for node in graph.find_nodes(op="call_function", target=aten.conv1d.default):
        x, weight, bias, stride, padding, dilation, groups = export.named_arguments(node).values()
        if groups == 1 and x.meta["val"].dim() == 3:
            add = Builder(node)
            x, weight = (add(aten.unsqueeze.default, each, 2) for each in (x, weight))
            steps = [1, *stride], [0, *padding], [1, *dilation]
            image = add(aten.conv2d.default, x, weight, bias, *steps)
            node.replace_all_uses_with(add(aten.select.int, image, 2, 0))
    normalize.remove_unused(graph)


def use_channels_last(graph: Graph, weights: DerivedWeights) -> None:
    """Hands 2-D convolutions the layout that tensor cores read, and keeps it between them.

    cuDNN would otherwise transpose around each one. It also adds a bias in a pass of its own, so
    that is left to the kernel which follows.
    """
    constant, moved = weights.constants(graph), set[Node]()
    output = graph.output_node()
    contiguous = [each for each in output.all_input_nodes if has_format(each, None)]
    for node in list(graph.nodes):
        weight, _ = _parameters(node) or (None, None)
        if (
            weight in constant
            and node.meta["val"].dim() == 4
            and node.meta["val"].is_floating_point()
        ):
            _fold_cells(node)
            moved.update(_convolve_channels_last(node, weights))
        elif not moved.isdisjoint(node.all_input_nodes) and _can_refresh(node):
            before = _strides(node)
            building.refresh(node)
            moved.update([node] if _strides(node) != before else [])
    for result in output.all_input_nodes:
        if result.meta.get("stands_for", result) in contiguous and not has_format(result, None):
            output.replace_input_with(result, Builder(output).packed(result))
    normalize.remove_unused(graph)


def _parameters(node: Node) -> tuple[Any, ...]:
    """A convolution's weight and bias. Nothing for any other call, or an input with no batch."""
    if export.base_name(node.target) not in _CONVOLUTIONS:
        return ()
    values = export.named_arguments(node)
    batched = values["input"].meta["val"].dim() == values["weight"].meta["val"].dim()
    return (values["weight"], values["bias"]) if batched and not values.get("transposed") else ()


def _set(node: Node, **changes: Any) -> None:
    node.args, node.kwargs = tuple((export.named_arguments(node) | changes).values()), {}


def _affine(add: Builder, norm: dict[str, Any], bias: Node | None) -> tuple[Node, Node]:
    """The scale and the shift of each channel, in fp32 or wider, after `bias` has been added."""
    wide = torch.promote_types(norm["running_var"].meta["val"].dtype, torch.float32)
    mean, variance = (add.cast(norm[name], wide) for name in ("running_mean", "running_var"))
    scale = add(aten.rsqrt.default, add(aten.add.Tensor, variance, norm["eps"]))
    if norm["weight"] is not None:
        scale = add(aten.mul.Tensor, scale, norm["weight"])
    centred = add(aten.neg.default, mean) if bias is None else add(aten.sub.Tensor, bias, mean)
    shift = add(aten.mul.Tensor, centred, scale)
    return scale, shift if norm["bias"] is None else add(aten.add.Tensor, shift, norm["bias"])


def _by_channel(add: Builder, vector: Node, rank: int) -> Node:
    return add(aten.reshape.default, vector, [-1, *[1] * (rank - 2)])


def _absorb(convolution: Node, norm: dict[str, Any]) -> None:
    add, (weight, bias) = Builder(convolution), _parameters(convolution)
    dtype, rank = weight.meta["val"].dtype, weight.meta["val"].dim()
    scale, shift = _affine(add, norm, bias)
    scaled = add(aten.mul.Tensor, weight, _by_channel(add, scale, rank + 1))
    _set(convolution, weight=add.cast(scaled, dtype), bias=add.cast(shift, dtype))


def _fold_cells(node: Node) -> None:
    """Gives a 16-bit strided convolution of an image the operands that `space_to_depth` makes."""
    if node.target is not aten.conv2d.default or node.meta["val"].element_size() != 2:
        return
    x, weight, _, *steps = export.named_arguments(node).values()
    if not all(isinstance(size, int) for size in x.meta["val"].shape[1:]):
        return
    # The calls name no size of the batch, so those for one image serve for any number.
    shapes = (1, *x.meta["val"].shape[1:]), weight.meta["val"].shape
    examples = [torch.empty(shape, device="meta") for shape in shapes]
    if space_to_depth(examples[0], examples[1], *steps):
        traced = make_fx(lambda x, w: space_to_depth(x, w, *steps), pre_dispatch=True)(*examples)
        x, weight = Builder(node).inline(traced.graph, x, weight)
        _set(node, input=x, weight=weight, stride=[1, 1], padding=[0, 0])


def _convolve_channels_last(node: Node, weights: DerivedWeights) -> list[Node]:
    """Gives the nodes whose values are now channels-last."""
    add, (weight, bias) = Builder(node), _parameters(node)
    x = export.named_arguments(node)["input"]
    if not has_format(x, torch.channels_last):
        x = add.packed(x, torch.channels_last)
    if any(each.op == "get_attr" for each in building.ancestors([weight])):
        (stored,) = weights.store([add(aten.permute.default, weight, [0, 2, 3, 1])], ["NHWC"])
        weight = add(aten.permute.default, stored, [0, 3, 1, 2])
    _set(node, input=x, weight=weight, bias=None)
    batch, channels, height, width = node.meta["val"].shape
    rows = export.example(node.meta["val"], (batch, height, width, channels))
    node.meta["val"] = export.example_result(aten.permute.default, (rows, [0, 3, 1, 2]), {})
    if bias is None:
        return [node]
    after, users = Builder(node.next), list(node.users)
    biased = after(aten.add.Tensor, node, _by_channel(after, bias, 4))
    biased.meta["stands_for"] = node
    for user in users:
        user.replace_input_with(node, biased)
    return [node, biased]


def has_format(node: Node, memory_format: torch.memory_format | None) -> bool:
    """Whether the example is dense in that format, or contiguous for None, at every size."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return False
    step = 1
    for dim in (1, 3, 2, 0) if memory_format else reversed(range(value.dim())):
        if export.size_key(value.shape[dim]) != 1:
            if export.size_key(value.stride(dim)) != export.size_key(step):
                return False
            step *= value.shape[dim]
    return True


def _can_refresh(node: Node) -> bool:
    """Whether running a call on examples again gives the same sizes, and no new symbols."""
    known = node.target is operator.getitem or export.base_name(node.target)
    return bool(known) and not node.meta.get("unbacked_bindings") and bool(_strides(node))


def _strides(node: Node) -> list[object]:
    tensors = (x for x in export.leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
    return [export.size_key(stride) for x in tensors for stride in x.stride()]
