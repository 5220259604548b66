"""Removes calls that do nothing, and gives the rest the forms that fusion expects."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.fusion.fusion_group import kind_of
from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import aot_autograd, export
from truefold.kernelgen.aten.lowering import ON_ONE_DEVICE

aten, prims = torch.ops.aten, torch.ops.prims

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)


def raw_memory_readers(graph: Graph) -> list[Node]:
    """The calls that depend on where in its storage a tensor lies."""
    names = ("as_strided", "sym_storage", "sym_stride")
    return [n for n in graph.nodes if (export.base_name(n.target) or "").startswith(names)]


def remove_idle_calls(graph: Graph) -> None:
    """Drops aliases, and the copies that mattered only while tensors could be changed in place."""
    changed = aot_autograd.changed_inputs(graph)
    raw = raw_memory_readers(graph)
    for node in editing.calls(graph, aten.alias.default, aten.detach.default, aten.clone.default):
        source = node.all_input_nodes[0]
        if node.target is not aten.clone.default:
            idle = graph.output_node() not in node.users
        else:
            idle = not raw and editing.base_of(source) not in changed and _is_idle_copy(node)
        if idle:
            editing.replace(node, source)


def _is_idle_copy(node: Node) -> bool:
    copy, source = editing.tensor_of(node), editing.tensor_of(node.args[0])
    if copy is None or source is None or source.is_conj() or source.is_neg():
        return False
    in_place = export.size_key(source.storage_offset()) == 0 and editing.same_strides(copy, source)
    return in_place and all(export.returns_fresh_memory(r.target) for r in editing.readers(node))


def simplify_calls(graph: Graph) -> None:
    """Makes each piece of a split a view of its own, and each cast and gather the usual one."""
    for node in editing.calls(graph, prims.convert_element_type.default):
        node.target, node.kwargs = aten._to_copy.default, {"dtype": node.args[1]}
        node.args = node.args[:1]
    for node in editing.calls(graph, aten._unsafe_index.Tensor):
        node.target = aten.index.Tensor
    for node in editing.calls(graph, aten.cat.default):
        _drop_empty_pieces(node)
    for node in editing.calls(graph, *_SPLITS):
        source, dim = node.args[0], export.named_arguments(node)["dim"]
        unbinds = node.target is aten.unbind.int
        lengths = [1 if unbinds else piece.shape[dim] for piece in node.meta["val"]]
        if all(isinstance(length, int) for length in lengths):
            ends = [0, *itertools.accumulate(lengths)]
            for piece in list(node.users):
                index: Any = piece.args[1]
                piece.target = aten.select.int if unbinds else aten.slice.Tensor
                piece.args = (source, dim, *([index] if unbinds else ends[index : index + 2]))
            graph.erase_node(node)


def _drop_empty_pieces(cat: Node) -> None:
    """A key-value cache that starts empty puts one before each layer's keys and values."""

    def matters(piece: Node) -> bool:
        value = piece.meta["val"]
        return value.dtype != cat.meta["val"].dtype or 0 not in map(export.size_key, value.shape)

    pieces: Any = cat.args[0]
    kept = list(filter(matters, pieces))
    # Without a piece of the result's own type, the rest might promote to another.
    if any(each.meta["val"].dtype == cat.meta["val"].dtype for each in kept):
        cat.update_arg(0, kept)


def scalar_on_device(scalar: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A fill, since a copy from the CPU would wait for the GPU."""
    return torch.full((), scalar.item(), dtype=scalar.dtype, device=device)


def move_scalars(graph: Graph, device: torch.device) -> None:
    """Gives kernels the 0-dim CPU tensors that `dynamic=True` makes of a model's floats."""
    moved: dict[Node, Node] = {}
    for node in list(graph.nodes):
        result = editing.tensor_of(node)
        if result is None or result.device != device or kind_of(node) != "pointwise":
            continue
        if export.base_name(node.target) in ON_ONE_DEVICE:
            continue  # It raises, as in eager.
        for operand in node.all_input_nodes:
            scalar = editing.tensor_of(operand)
            if scalar is None or scalar.dim() or scalar.device == device:
                continue
            # Beside a 16-bit tensor, torch keeps a CPU scalar wide and rounds one on the GPU.
            if result.dtype in (scalar.dtype, torch.float32, torch.float64):
                if operand not in moved:
                    example = export.example(result, (), scalar.dtype)
                    moved[operand] = editing.insert_as(
                        node, example, scalar_on_device, operand, device
                    )
                node.replace_input_with(operand, moved[operand])


def unshare_views(graph: Graph) -> None:
    """Gives each reader views of its own, so that they can join whichever kernel it joins."""
    for node in reversed(list(graph.nodes)):
        if editing.is_view(node):
            for user in list(node.users)[1:]:
                with graph.inserting_after(node):
                    user.replace_input_with(node, graph.node_copy(node))
