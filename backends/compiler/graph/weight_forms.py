"""What both built-in backends do with weights that products read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.graph import normalize
from truefold.backends.compiler.graph.building import Builder
from truefold.backends.compiler.graph.derived_weights import DerivedWeights
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_PRODUCTS = (aten.addmm.default, aten.matmul.default, aten.mm.default)


def products(graph: Graph, weights: DerivedWeights) -> dict[Node, Node]:
    """Each `x @ matrix` that is a linear layer in all but name, with its weight."""
    found = {}
    for node in (node for node in graph.nodes if node.target in _PRODUCTS):
        values = export.named_arguments(node)
        matrix = values["mat2" if "mat2" in values else "other"]
        weight = matrix.args[0] if _is_transpose(matrix) else matrix
        plain = values.get("alpha", 1) == values.get("beta", 1) == 1
        if node.target is aten.addmm.default:
            sizes = (values["self"].meta["val"].shape, matrix.meta["val"].shape[1:])
            plain = plain and [*map(export.size_key, sizes[0])] == [*map(export.size_key, sizes[1])]
        if plain and weights.is_weight(weight) and matrix.meta["val"].dim() == 2:
            found[node] = weight
    return found


def input_of(product: Node) -> Node:
    """The `x` of one of `products`."""
    x: Node = export.named_arguments(product)[
        "mat1" if product.target is aten.addmm.default else "self"
    ]
    return x


def as_linear(graph: Graph, weights: DerivedWeights, wanted: Callable[[Node], bool]) -> None:
    """Makes `linear` calls of the products with a `wanted` weight, which is stored by rows."""
    for node, weight in products(graph, weights).items():
        if wanted(weight):
            operands: list[Any] = list(export.named_arguments(node).values())
            *bias, x, matrix = operands[: 3 if node.target is aten.addmm.default else 2]
            if matrix is weight:
                (weight,) = weights.store([Builder(node)(aten.t.default, weight)], ["transposed"])
            node.target, node.args, node.kwargs = aten.linear.default, (x, weight, *bias), {}
    normalize.remove_unused(graph)


def _is_transpose(node: Node) -> bool:
    name = export.base_name(node.target)
    if name == "permute":
        return [dim % 2 for dim in export.named_arguments(node)["dims"]] == [1, 0]
    if name == "transpose":
        _, a, b = export.named_arguments(node).values()
        return bool(a % 2 != b % 2)
    return name in ("t", "numpy_T", "mT")
