"""Chooses what the forward pass saves, as a minimum cut of the joint graph.

Whatever lies past the cut is recomputed. That is free where it fuses into a kernel that the
backward pass runs anyway, so an activation saves its input alone, and dropout only a seed.
"""

from __future__ import annotations

import importlib
import operator
from typing import Any

import torch
from torch.fx import Node

from truefold.backends.compiler.fusion.fusion_group import kind_of
from truefold.backends.compiler.jit.passes import editing, masks
from truefold.compat.torch_internals.graphs import aot_autograd, export
from truefold.compat.torch_internals.graphs.aot_autograd import Joint

# The costs of one byte. A value that the forward pass stores only for saving adds a write.
_SAVED, _STORED_AND_SAVED = 4, 5
# One that is recomputed for an ATen call is written again, but holds no memory in between.
_STORED_AGAIN = 2
_LAST_RESORT = 1 << 70
_FLAGS = (masks.mask_if_needed, masks.is_causal)


def choose(joint: Joint) -> list[Node]:
    """The values to save. Of the cheapest cuts, it is the one that recomputes the least."""
    networkx: Any = importlib.import_module("networkx")  # It comes with torch.
    costs, flow = _Costs(joint), networkx.DiGraph()
    flow.add_nodes_from(["forward", "backward"])
    operands = (
        each for node in joint.backward if node.op != "output" for each in node.all_input_nodes
    )
    needed = [
        node
        for node in dict.fromkeys([*sorted(operands), *joint.gradients])
        if node not in joint.backward
    ]
    flow.add_edges_from(((node, "value"), "backward") for node in needed)
    seen, waiting = set(), list(needed)
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        flow.add_edge((node, "call"), (node, "value"), capacity=costs.of_saving(node))
        if (cost := costs.of_recomputing(node)) is None:
            flow.add_edge("forward", (node, "call"))  # With no capacity, an edge is never cut.
        else:
            flow.add_edge("forward", (node, "call"), capacity=cost)
            flow.add_edges_from(((each, "value"), (node, "call")) for each in node.all_input_nodes)
            waiting += node.all_input_nodes
    _, (_, late) = networkx.minimum_cut(flow, "forward", "backward")
    return sorted(n for n in seen if (n, "call") not in late and (n, "value") in late)


class _Costs:
    def __init__(self, joint: Joint) -> None:
        self._joint = joint
        self._overwritten = aot_autograd.changed_inputs(joint.graph)
        self._depth: dict[Node, int] = {}  # The most ATen calls on a path to it.
        self._read: dict[Node, int] = {}  # The largest stored tensor that recomputing it reads.
        self._normalized: set[Node] = set()  # It needs a reduction, with no ATen call between.
        for node in joint.graph.nodes:
            operands, fuses = node.all_input_nodes, _fuses(node)
            self._depth[node] = max(map(self._depth.__getitem__, operands), default=0) + (not fuses)
            reads = max(map(self._read.__getitem__, operands), default=0)
            self._read[node] = reads if _is_cheap(node) else editing.size_in_bytes(node)
            if kind_of(node) == "reduction" or (fuses and self._normalized & set(operands)):
                self._normalized.add(node)

    def of_saving(self, node: Node) -> int:
        value = node.meta.get("val")
        if isinstance(value, tuple | list) or node.target in _FLAGS or node.op == "get_attr":
            return _LAST_RESORT**2
        if isinstance(value, torch.SymInt):
            return 1
        if node in self._overwritten or editing.is_view(node):
            return _LAST_RESORT
        if aot_autograd.checkpoint_policy(node) == "recompute":
            return _LAST_RESORT
        if not isinstance(value, torch.Tensor):
            return 0 if node.op == "placeholder" else _LAST_RESORT
        if node in self._joint.parameters:
            return 0
        return editing.size_in_bytes(node) * (
            _SAVED if self._is_stored(node) else _STORED_AND_SAVED
        )

    def of_recomputing(self, node: Node) -> int | None:
        """None if it cannot be."""
        policy = aot_autograd.checkpoint_policy(node)
        if node.op == "placeholder":
            return None
        if (
            policy == "recompute"
            or editing.is_view(node)
            or node.target in (operator.getitem, *_FLAGS)
        ):
            return 0
        if node not in self._joint.forward or _is_number(node) or node.op == "get_attr":
            return 0
        if policy == "save" or not _is_cheap(node):
            return None
        size, readers = editing.size_in_bytes(node), editing.readers(node)
        forward = [each for each in readers if each in self._joint.forward]
        generated = 4 * self._read[node] < size
        # Else the backward pass would rebuild a residual stream from its start.
        if not generated and any(_fuses(r) and self._depth[r] > self._depth[node] for r in forward):
            return None
        if all(each in self._joint.forward or _fuses(each) for each in readers):
            return 0
        # A norm's result, or a weight's cast, is needed where no kernel would take it along.
        alone = node in self._normalized or self._depth[node] <= 1
        return None if alone and not generated else size * _STORED_AGAIN

    def _is_stored(self, node: Node) -> bool:
        """Whether the forward pass writes it to memory in any case."""
        readers = (r for r in editing.readers(node) if r in self._joint.forward)
        maker = node.all_input_nodes[0] if node.target is operator.getitem else node
        return not _fuses(maker) or any(
            not _fuses(each) or self._depth[each] > self._depth[node] for each in readers
        )


def _is_number(node: Node) -> bool:
    """Whether it is arithmetic on sizes. Reading a tensor's value is not."""
    symbolic = isinstance(
        node.meta.get("val"), int | float | torch.SymInt | torch.SymFloat | torch.SymBool
    )
    name = export.base_name(node.target)
    return symbolic and (not export.is_operator(node.target) or (name or "").startswith("sym_"))


def _is_cheap(node: Node) -> bool:
    if editing.is_view(node) or _is_number(node):
        return True
    # A size that depends on data, or a copy between devices, makes the host wait.
    devices = {
        x.device
        for x in map(editing.tensor_of, (node, *node.all_input_nodes))
        if x is not None and x.dim()
    }
    waits = node.meta.get("unbacked_bindings") or len(devices) > 1
    return kind_of(node) in ("pointwise", "view") and not waits


def _fuses(node: Node) -> bool:
    return _is_cheap(node) or kind_of(node) is not None or node.target is operator.getitem
