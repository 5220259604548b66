"""Recomputes the mask of a ReLU that follows a norm, from the input that the norm's gradient reads.

The ReLU's result is saved for the next layer in any case, so the minimum cut would read it again.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.fusion.fusion_group import kind_of
from truefold.backends.compiler.jit.passes import editing

aten = torch.ops.aten


def recompute_masks(graph: Graph) -> None:
    for mask in editing.calls(graph, aten.le.Scalar):
        result = mask.all_input_nodes[0]
        if result.target is aten.relu.default and (steps := _steps_from_a_norms_input(result)):
            copies: dict[Node, Node] = {}
            with graph.inserting_before(mask):
                for step in steps:
                    copies[step] = graph.node_copy(step, lambda n, known=copies: known.get(n, n))  # type: ignore[misc]
            mask.replace_input_with(result, copies[result])


def _steps_from_a_norms_input(result: Node) -> list[Node]:
    """The pointwise calls that make `result` of one large tensor, if its moments are taken."""
    steps, size = list[Node](), editing.elements(result)
    while kind_of(result) == "pointwise" and not _is_normalized(result):
        large = [each for each in result.all_input_nodes if editing.elements(each) == size]
        if len(large) != 1:
            return []
        steps.insert(0, result)
        result = large[0]
    return steps if _is_normalized(result) else []


def _is_normalized(x: Node) -> bool:
    casts = (user for user in x.users if user.target is aten._to_copy.default)
    readers = (user for each in (x, *casts) for user in each.users)
    return any(user.target is aten.var_mean.correction for user in readers)
