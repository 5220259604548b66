"""`{"weights": "int8"}` and `"int4"`: linear layers' weights as small integers, in groups.

Each group of a row has a scale and a zero point, and a weight is `(integer - zero) * scale`. The
integers are packed into int32 words, [outputs, groups, words]. Each word holds neighbours in a row,
from its low bits up.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.graph import markers, normalize
from truefold.backends.compiler.graph.building import Builder
from truefold.backends.compiler.graph.derived_weights import DerivedWeights
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_BITS = {"int8": 8, "int4": 4}
# The first that divides a layer's inputs is taken.
_GROUP_SIZES = {8: (128, 64, 32), 4: (64, 32)}
# A last layer that widens by more than this is a vocabulary's, whose errors go straight into the
# logits. At 4 bits it alone costs SmolLM2-135M nearly as much as all the rest, so it keeps 8.
_HEAD_RATIO = 4
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def bits_of(spec: Mapping[str, Any]) -> int | None:
    """The bits of a weight that a method's options ask for; None leaves them as they are."""
    if (wanted := spec.get("weights")) not in (None, *_BITS):
        raise ValueError(f"weights is 'int8' or 'int4', got {wanted!r}")
    return _BITS[wanted] if wanted else None


def quantize(graph: Graph, weights: DerivedWeights, bits: int) -> None:
    """Has each linear layer read `markers.dequantized`, and warns of any that cannot."""
    left, layers = [], sorted(graph.find_nodes(op="call_function", target=aten.linear.default))
    for node in layers:
        weight = export.named_arguments(node)["weight"]
        if not weights.is_weight(weight) or (matrix := weight.meta["val"]).dim() != 2:
            continue
        is_head = node is layers[-1] and layers[1:] and len(matrix) > _HEAD_RATIO * matrix.shape[1]
        own = 8 if is_head else bits
        size = next((n for n in _GROUP_SIZES[own] if matrix.shape[1] % n == 0), None)
        if size is None or matrix.dtype not in _FLOATS or not matrix.numel():
            left.append(str(weight.target))
            continue
        parts = _packed(Builder(node), weight, own, size)
        stored = weights.store(parts, [f"int{own}", "scales", "zeros"])
        with graph.inserting_before(node):
            restored = graph.call_function(markers.dequantized, (*stored, own))
        restored.meta["val"] = export.example(matrix, matrix.shape)
        node.replace_input_with(weight, restored)
    normalize.remove_unused(graph)
    if left:
        warnings.warn(
            f"{len(left)} linear weights, such as {left[0]}, stay as they are: int{bits} takes "
            "16- or 32-bit floats whose rows are a multiple of 32 long",
            stacklevel=2,
        )


def _packed(add: Builder, weight: Node, bits: int, size: int) -> list[Node]:
    """The words, scales and zero points, by rounding to the nearest of each group's levels."""
    (outputs, _), dtype, top = weight.meta["val"].shape, weight.meta["val"].dtype, 2**bits - 1
    groups = add(aten.reshape.default, add.cast(weight, torch.float32), [outputs, -1, size])
    # The range takes in 0, which so stays exact.
    low = add(aten.clamp_max.default, add(aten.amin.default, groups, [2], True), 0)
    high = add(aten.clamp_min.default, add(aten.amax.default, groups, [2], True), 0)
    step = add(aten.div.Tensor, add(aten.sub.Tensor, high, low), top)
    smallest = torch.finfo(dtype).tiny * torch.finfo(dtype).eps if dtype is torch.float16 else 1e-30
    scales = add.cast(add(aten.clamp_min.default, step, smallest), dtype)

    def steps(values: Node) -> Node:
        return add(
            aten.round.default, add(aten.div.Tensor, values, add.cast(scales, torch.float32))
        )

    zeros = add(aten.clamp.default, steps(add(aten.neg.default, low)), 0, top)
    levels = add(aten.clamp.default, add(aten.add.Tensor, steps(groups), zeros), 0, top)
    fields = add(
        aten.reshape.default,
        add.cast(levels, torch.int32),
        [outputs, -1, size * bits // 32, 32 // bits],
    )
    words = add(aten.select.int, fields, 3, 0)
    for field in range(1, 32 // bits):
        shifted = add(aten.__lshift__.Scalar, add(aten.select.int, fields, 3, field), field * bits)
        words = add(aten.bitwise_or.Tensor, words, shifted)
    return [words, scales, add.cast(zeros, dtype)]
