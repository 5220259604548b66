"""Gives linear layers that share an input, such as a query, a key and a value, one backward pass.

Two large products then take the place of many narrow ones, and the input's gradient is written
once. It needs the weights side by side, which is free only where autocast copies them anyway.
It works on Dynamo's graph, ahead of autograd.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import export

# A wider layer fills the GPU alone.
_WIDEST = 2048
_VIEWS = ("reshape", "transpose", "view")


def merge_linear_layers(graph: Graph) -> None:
    for layers in _siblings(graph):
        x, dtype = layers[0].args[0], layers[0].meta["example_value"].dtype
        weights = [node.args[1] for node in layers]
        biases = [bias for node in layers for bias in node.all_input_nodes[2:]]
        with graph.inserting_before(layers[0]):
            merged = graph.call_function(linear_layers, (x, weights, biases, dtype))
        for number, node in enumerate(layers):
            node.target, node.args = operator.getitem, (merged, number)


def linear_layers(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], dtype: torch.dtype
) -> Any:
    return _Layers.apply(x.to(dtype), len(weights), *weights, *biases)  # type: ignore[no-untyped-call]


class _Layers(torch.autograd.Function):
    """The results stay apart, so that they have eager's strides."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int, *parameters: Tensor) -> Any:
        weight = torch.cat(parameters[:count]).to(x.dtype)
        ctx.widths = [len(each) for each in parameters[:count]]
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        biases = list[Any](each.to(x.dtype) for each in parameters[count:]) or [None] * count
        return tuple(map(F.linear, [x] * count, weight.split(ctx.widths), biases))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        x, weight = ctx.saved_tensors
        given = [each for each in grads if each is not None]
        if len(given) < len(grads):
            pairs = zip(grads, weight.split(ctx.widths), strict=True)
            weight = torch.cat([each for grad, each in pairs if grad is not None])
        rows, widths = torch.cat(given, -1).flatten(0, -2), [each.shape[-1] for each in given]
        found = [(rows @ weight).view(x.shape), None]
        for joined in (rows.t() @ x.flatten(0, -2), rows.sum(0)):
            parts = iter(joined.split(widths))
            found += [None if grad is None else next(parts) for grad in grads]
        return tuple(found[: len(ctx.needs_input_grad)])


def _siblings(graph: Graph) -> Iterator[list[Node]]:
    """Runs of such layers with only views between them, so that nothing changes meanwhile."""
    for kind, run in itertools.groupby(list(filter(_may_change_values, graph.nodes)), _kind):
        if kind is not None and len(layers := list(run)) > 1:
            yield layers


def _may_change_values(node: Node) -> bool:
    return node.op != "placeholder" and not (node.op == "call_method" and node.target in _VIEWS)


def _kind(node: Node) -> object:
    """What must be equal for layers to merge. None for any call that cannot."""
    if node.target is not F.linear or node.kwargs or node.args[0] in node.args[1:]:
        return None
    if not editing.gives_plain_tensor(node):
        return None
    x, weight, *bias = (each.meta["example_value"] for each in node.all_input_nodes)
    result = node.meta["example_value"]
    trained = all(each.requires_grad for each in (x, weight, *bias, result))
    autocast = weight.element_size() > result.element_size()
    if not (trained and autocast) or any(n.op != "placeholder" for n in node.all_input_nodes[1:]):
        return None
    width = export.size_key(weight.shape[0])
    fits = x.dim() > 1 and weight.dim() == 2 and all(each.shape == (width,) for each in bias)
    narrow = isinstance(width, int) and width <= _WIDEST and width % 8 == 0
    return (node.args[0], [each.dtype for each in (weight, *bias)]) if fits and narrow else None
