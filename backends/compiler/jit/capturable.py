"""Whether a CUDA graph can stand in for a pass: a replay runs none of the host's work."""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.fusion.fusion_group import kind_of
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.compiler.jit.passes import cleanup, editing, masks
from truefold.backends.compiler.jit.report import name_of
from truefold.compat.torch_internals.graphs import export


def obstacle(graph: Graph, sizes: Sizes, device: torch.device) -> str | None:
    """Why it cannot, or None. The inputs are for the caller to judge."""
    bases = (editing.base_of(n.all_input_nodes[0]) for n in cleanup.raw_memory_readers(graph))
    if any(base.op == "placeholder" for base in bases):
        return "as_strided depends on where an input lies in its storage"
    constants: set[Node] = set()
    for node in graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        if export.higher_order_name(node.target) not in (None, "auto_functionalized_v2"):
            return f"{name_of(node)} decides or keeps state on the host"
        values = export.leaves(node.meta.get("val"))
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        numbers = [
            x for x in values if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool)
        ]
        if any(known is None for known in (*map(sizes.shape, tensors), *map(sizes.of, numbers))):
            return f"{name_of(node)} makes the host wait for the GPU"
        copies = node.target is torch.ops.aten._to_copy.default and node.args[0] in constants
        if copies and tensors[0].device == device:
            return "it copies a tensor from the CPU"
        if (elsewhere := [x for x in tensors if x.device != device]) and not _is_attentions(node):
            # A kernel takes such a scalar by value, which is the same in every call.
            fixed = (node.op == "get_attr" or kind_of(node)) and not elsewhere[0].dim()
            if not (fixed and constants.issuperset(node.all_input_nodes)):
                return f"{name_of(node)} works on the {elsewhere[0].device.type}"
            constants.add(node)
    return None


def _is_attentions(node: Node) -> bool:
    """Attention has its seed on the CPU, and looks at its mask, only outside a recording."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    return "attention" in name_of(call) or isinstance(call.target, masks.MaskKind)
