"""Hands a ReLU, and the sums before it, to the library call that they follow.

Only work that would be a pass of its own over memory is handed over, and only in 16 bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.fusion import claims, convolution_passes
from truefold.backends.compiler.graph import normalize
from truefold.backends.compiler.graph.building import Builder
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.runtime.fusion import epilogues
from truefold.compat.torch_internals.graphs import export
from truefold.compat.torch_internals.graphs.export import shape_key

aten = torch.ops.aten

CALLS = (epilogues.convolution_relu, epilogues.linear_relu)
_LIBRARIES = (aten.conv2d.default, aten.linear.default, *CALLS)
# The 16-bit elements in a 16-byte vector, which is what the fused kernels read.
_VECTOR = 8


def absorb_relus(graph: Graph, sizes: Sizes) -> None:
    writes = [node for node in graph.nodes if export.writes_arguments(node)]
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        stored = any(user.target in _LIBRARIES for user in node.users)
        if not stored or node.meta["val"].dtype not in (torch.float16, torch.bfloat16):
            continue
        terms = _terms(node.all_input_nodes[0])
        # The call moves to where the ReLU stands, and its operands must be the same there.
        if any(min(terms) < write < node for write in writes):
            continue
        if terms[1:]:
            _after_convolution(node, terms)
        elif terms[0].target is aten.linear.default:
            _after_linear(node, terms[0], sizes)
    normalize.remove_unused(graph)


def _after_linear(relu: Node, linear: Node, sizes: Sizes) -> None:
    x, weight, bias = export.named_arguments(linear).values()
    plain = _is_aligned(weight, 2) and (bias is None or shape_key(bias) == shape_key(weight)[:1])
    if plain and len(linear.users) == 1 and not claims.has_few_rows(x, sizes):
        _become(relu, linear, epilogues.linear_relu, x, weight, bias)


def _after_convolution(relu: Node, terms: list[Node]) -> None:
    """A shortcut's convolution has a bias too, which joins that of the other."""
    candidates = [each for each in terms if _is_plain_convolution(each)]
    if not candidates or any(each.meta["val"].dtype != relu.meta["val"].dtype for each in terms):
        return
    terms.remove(convolution := max(candidates))
    biases = [each for each in terms if shape_key(each) == (shape_key(convolution)[1], 1, 1)]
    rest = [each for each in terms if each not in biases]
    residual = rest[0] if rest else None
    if rest[1:] or not biases or (residual and shape_key(residual) != shape_key(convolution)):
        return
    if residual and not convolution_passes.has_format(residual, torch.channels_last):
        return
    add, (bias, *others) = Builder(relu), biases
    for each in others:
        bias = add(aten.add.Tensor, bias, each)
    x, weight, _, *steps, _ = export.named_arguments(convolution).values()
    operands = x, weight, add(aten.reshape.default, bias, [-1]), residual
    pairs = ([each[0], each[-1]] for each in steps)
    _become(relu, convolution, epilogues.convolution_relu, *operands, *pairs)


def _terms(node: Node) -> list[Node]:
    """The terms of a sum, as far back as nothing else reads its partial sums."""
    if node.target is aten.add.Tensor and len(node.users) == 1:
        a, b, alpha = export.named_arguments(node).values()
        tensors = all(isinstance(x, Node) and torch.is_tensor(x.meta.get("val")) for x in (a, b))
        if tensors and alpha == 1 and a is not b:
            return [*_terms(a), *_terms(b)]
    return [node]


def _is_plain_convolution(node: Node) -> bool:
    if node.target is not aten.conv2d.default or len(node.users) > 1:
        return False
    x, weight, bias, *_, groups = export.named_arguments(node).values()
    if bias is not None or groups != 1 or not _is_aligned(weight, 4) or len(shape_key(x)) != 4:
        return False
    return convolution_passes.has_format(node, torch.channels_last)


def _is_aligned(weight: Node, rank: int) -> bool:
    shape = weight.meta["val"].shape
    whole = all(isinstance(n, int) and not n % _VECTOR for n in shape[:2])
    return len(shape) == rank and whole


def _become(relu: Node, product: Node, target: Callable[..., Any], *args: Any) -> None:
    relu.target, relu.args, relu.kwargs = target, args, {}
    relu.meta["val"] = product.meta["val"]
