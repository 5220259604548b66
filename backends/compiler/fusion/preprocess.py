"""The preprocess function of the `triton` backend: what only `lower` does to a graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph

from truefold.backends.compiler import reference
from truefold.backends.compiler.errors import LoweringError, Problem
from truefold.backends.compiler.fusion import aot_planner, attention_passes, pipeline, weight_passes
from truefold.backends.compiler.graph import block_writer, flat, normalize, signatures, traits
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.runtime.backend import MethodCompileSpec
from truefold.backends.runtime.format import aliasing
from truefold.compat.torch_internals.graphs import export

_OPTIONS = ("archs", "cuda_graphs")
_WAITING = ("check_errors", "cholesky", "eig", "eigh", "inv", "inverse", "pinv", "solve", "svd")


def preprocess(
    programs: Mapping[str, ExportedProgram], method_compile_spec: MethodCompileSpec
) -> dict[str, Any]:
    """Each program as compiled kernels and ATen calls."""
    reference.check_keys("triton", method_compile_spec, _OPTIONS)
    archs = {name: aot_planner.architectures(spec) for name, spec in method_compile_spec.items()}
    graphs = {name: _wants_graphs(spec) for name, spec in method_compile_spec.items()}
    program = flat.flatten(programs)
    context = block_writer.Context(flat.device_of(programs), program.weights)
    changing = _changing_weights(program)
    library, methods = aot_planner.Library(), {}
    for name, graph in program.graphs.items():
        sizes = signatures.sizes_of(programs[name])
        context.problems += _cpu_only(graph) if archs[name] else []
        context.problems += _uncapturable(graph, sizes, context.device) if graphs[name] else []
        methods[name] = _method(graph, sizes, context, library.planner(archs[name]), changing)
    if context.problems:
        raise LoweringError(context.problems)
    return {
        "weights": context.weights,
        "kernels": library.compile(),
        "methods": methods,
        "sources": traits.weight_sources(programs, context.weights),
    }


def _method(
    graph: Graph,
    sizes: Sizes,
    context: block_writer.Context,
    planner: pipeline.Planner[dict[str, Any]],
    changing: frozenset[str],
) -> dict[str, Any]:
    """One method of the processed module. `graph` is used up.

    `changing` names the weights that some method updates, or that share memory with one.
    """
    plain = block_writer.write(graph, context)
    if context.problems:
        return {}
    placeholders = graph.find_nodes(op="placeholder")
    updated = [placeholders.index(n) for n in normalize.updated(graph) if n in placeholders]
    for name in context.weights.keys() - changing:
        context.weights[name] = _addressable(context.weights[name])
    weight_passes.pad_wide_outputs(graph, context.weights, changing)
    attention_passes.prepare_masks(graph, sizes)
    fixed = {
        n for n, w in context.weights.items() if n not in changing and w.device == context.device
    }
    fused = pipeline.fuse(graph, sizes, context, planner, fixed)
    return {**fused, "plain": plain, "updated": updated}


def _addressable(weight: torch.Tensor) -> torch.Tensor:
    if weight.is_contiguous() and not weight.storage_offset():
        return weight
    with torch.inference_mode(False):
        return weight.clone(memory_format=torch.contiguous_format)


def _changing_weights(program: flat.FlatProgram) -> frozenset[str]:
    nodes = [node for graph in program.graphs.values() for node in normalize.updated(graph)]
    updated = [program.weights[str(node.target)] for node in nodes if node.op == "get_attr"]
    return frozenset(
        name
        for name, weight in program.weights.items()
        if any(weight is other or aliasing.may_overlap(weight, other) for other in updated)
    )


def _wants_graphs(spec: Mapping[str, Any]) -> bool:
    wanted = spec.get("cuda_graphs", False)
    if not isinstance(wanted, int) or wanted < 0:
        raise ValueError(f"cuda_graphs is true, false or how many to keep, got {wanted!r}")
    return bool(wanted)


def _cpu_only(graph: Graph) -> Iterator[Problem]:
    for node in graph.nodes:
        if (export.base_name(node.target) or "").endswith("_for_cpu"):
            yield node, f"{node.target} runs only on the CPU; export without decomposing attention"


def _uncapturable(graph: Graph, sizes: Sizes, device: torch.device) -> Iterator[Problem]:
    for node in graph.nodes:
        name = export.base_name(node.target) or export.higher_order_name(node.target) or ""
        values = [x for x in export.leaves(node.meta.get("val")) if x is not None]
        tensors = [x for x in values if isinstance(x, torch.Tensor)]
        constant = node.op == "get_attr" and all(not x.dim() for x in tensors)
        if any(x.device != device for x in tensors) and not constant:
            yield node, f"{node.target} is on the CPU, which cuda_graphs cannot record"
        elif name not in ("", "sym_size") and (
            not export.is_operator(node.target)
            or name.removeprefix("_").removeprefix("linalg_") in _WAITING
            or any(sizes.shape(x) is None for x in tensors)
            or any(sizes.of(x) is None for x in values if not isinstance(x, torch.Tensor))
        ):
            yield node, f"{name} makes the host wait for the GPU, which cuda_graphs cannot record"
