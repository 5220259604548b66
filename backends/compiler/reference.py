"""The preprocess function of the `reference` backend."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from truefold.backends.compiler.errors import LoweringError
from truefold.backends.compiler.graph import (
    block_writer,
    flat,
    normalize,
    quantization,
    reinplace,
    signatures,
    weight_forms,
)
from truefold.backends.compiler.graph.derived_weights import DerivedWeights
from truefold.backends.runtime.backend import MethodCompileSpec
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_IN_PLACE = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.div.Tensor: aten.div_.Tensor,
    aten.exp.default: aten.exp_.default,
    aten.gelu.default: aten.gelu_.default,
    aten.hardswish.default: aten.hardswish_.default,
    aten.hardtanh.default: aten.hardtanh_.default,
    aten.leaky_relu.default: aten.leaky_relu_.default,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.neg.default: aten.neg_.default,
    aten.relu.default: aten.relu_.default,
    aten.rsqrt.default: aten.rsqrt_.default,
    aten.sigmoid.default: aten.sigmoid_.default,
    aten.silu.default: aten.silu_.default,
    aten.sub.Tensor: aten.sub_.Tensor,
    aten.tanh.default: aten.tanh_.default,
}


def preprocess(
    programs: Mapping[str, ExportedProgram], method_compile_spec: MethodCompileSpec
) -> dict[str, Any]:
    """Each program as a block of ATen calls."""
    check_keys("reference", method_compile_spec, ("weights",))
    program = flat.flatten(programs)
    context = block_writer.Context(flat.device_of(programs), program.weights)
    weights, methods = DerivedWeights(context, program.changing_weights()), {}
    for name, graph in program.graphs.items():
        if bits := quantization.bits_of(method_compile_spec[name]):
            weight_forms.as_linear(graph, weights, lambda weight: True)
            quantization.quantize(graph, weights, bits)
        if normalize.updated(graph):
            reinplace.reinplace(graph, signatures.sizes_of(programs[name]), context)
        overwrite_dead_operands(graph)
        methods[name] = block_writer.write(graph, context)
    if context.problems:
        raise LoweringError(context.problems)
    weights.drop_unread(program.graphs.values(), programs)
    return {"weights": context.weights, "methods": methods, "sources": weights.sources(programs)}


def check_keys(backend: str, spec: MethodCompileSpec, known: Collection[str]) -> None:
    """Raises ValueError for an option that is not `known`."""
    for key in (key for options in spec.values() for key in options if key not in known):
        close = difflib.get_close_matches(key, known, 1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        choices = f"its options are {', '.join(known)}"
        raise ValueError(f"the {backend} backend has no option {key!r}{hint}; {choices}")


def overwrite_dead_operands(graph: Graph) -> None:
    """Makes pointwise calls write over an operand that nothing else will read.

    The model may well have done so itself, before it was made functional.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}

    def can_overwrite(operand: Any, node: Node) -> bool:
        return (
            isinstance(operand, Node)
            and normalize.owns_memory(operand)
            and _kind(operand) == _kind(node)
            and all(
                position[u] <= position[node] and normalize.owns_memory(u) for u in operand.users
            )
        )

    chosen = [n for n in graph.nodes if n.target in _IN_PLACE and can_overwrite(n.args[0], n)]
    for node in chosen:
        node.target = _IN_PLACE[node.target]


def _kind(node: Node) -> object:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return node
    return value.dtype, value.device, [export.size_key(size) for size in value.shape]
