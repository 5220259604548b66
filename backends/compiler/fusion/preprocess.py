"""The preprocess function of the `triton` backend: what only `lower` does to a graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from truefold.backends.compiler import reference
from truefold.backends.compiler.errors import LoweringError, Problem
from truefold.backends.compiler.fusion import (
    aot_planner,
    attention_operands,
    attention_passes,
    claims,
    convolution_passes,
    epilogue_passes,
    pipeline,
    weight_passes,
)
from truefold.backends.compiler.fusion.layouts import Layouts
from truefold.backends.compiler.fusion.partition import Group
from truefold.backends.compiler.graph import (
    block_writer,
    early_checks,
    flat,
    normalize,
    quantization,
    reinplace,
    signatures,
    weight_forms,
)
from truefold.backends.compiler.graph.derived_weights import DerivedWeights
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.runtime.backend import MethodCompileSpec
from truefold.compat.torch_internals.graphs import export

_OPTIONS = ("archs", "cuda_graphs", "weights")
_WAITING = ("check_errors", "cholesky", "eig", "eigh", "inv", "inverse", "pinv", "solve", "svd")


def preprocess(
    programs: Mapping[str, ExportedProgram], method_compile_spec: MethodCompileSpec
) -> dict[str, Any]:
    """Each program as compiled kernels and ATen calls."""
    reference.check_keys("triton", method_compile_spec, _OPTIONS)
    archs = {name: aot_planner.architectures(spec) for name, spec in method_compile_spec.items()}
    graphs = {name: _wants_graphs(spec) for name, spec in method_compile_spec.items()}
    bits = {name: quantization.bits_of(spec) for name, spec in method_compile_spec.items()}
    program = flat.flatten(programs)
    context = block_writer.Context(flat.device_of(programs), program.weights)
    sizes = {name: signatures.sizes_of(each) for name, each in programs.items()}
    trial = block_writer.Context(context.device, dict(context.weights))
    for name, graph in program.graphs.items():
        trial.problems += _cpu_only(graph) if archs[name] else []
        trial.problems += _uncapturable(graph, sizes[name], context.device) if graphs[name] else []
        block_writer.write(graph, trial)
    if trial.problems:
        raise LoweringError(trial.problems)

    changing = program.changing_weights()
    weights = DerivedWeights(context, changing)
    by_rows = {
        weight.target
        for name, graph in program.graphs.items()
        for node, weight in weight_forms.products(graph, weights).items()
        if bits[name] or claims.has_few_rows(weight_forms.input_of(node), sizes[name])
    }
    for name, graph in program.graphs.items():
        _derive_weights(graph, weights, by_rows, bits[name])
    weights.drop_unread(program.graphs.values(), programs)
    for name in context.weights.keys() - changing:
        context.weights[name] = _addressable(context.weights[name])

    library = aot_planner.Library()
    methods = {
        name: _method(
            graph, sizes[name], context, functools.partial(library.planner, archs[name]), changing
        )
        for name, graph in program.graphs.items()
    }
    if context.problems:
        raise LoweringError(context.problems)
    return {
        "weights": context.weights,
        "kernels": library.compile(),
        "methods": methods,
        "sources": weights.sources(programs),
    }


def _derive_weights(
    graph: Graph, weights: DerivedWeights, by_rows: Collection[object], bits: int | None
) -> None:
    """The passes that change which weights `graph` reads.

    `by_rows` names the matrices that some method's kernels need stored as a linear layer's.
    """
    convolution_passes.fold_batch_norms(graph, weights)
    convolution_passes.add_height(graph)
    convolution_passes.use_channels_last(graph, weights)
    attention_operands.expand_repeats(graph)
    attention_operands.read_in_place(graph)
    attention_operands.shrink_biases(graph)
    attention_operands.pack_biases(graph)
    weight_forms.as_linear(graph, weights, lambda weight: weight.target in by_rows)
    normalize.merge_duplicates(graph)
    attention_operands.merge_projections(graph, weights, by_rows)
    weights.fold(graph)
    if bits:
        quantization.quantize(graph, weights, bits)


def _method(
    graph: Graph,
    sizes: Sizes,
    context: block_writer.Context,
    planner: Callable[[bool], pipeline.Planner[dict[str, Any]]],
    changing: frozenset[str],
) -> dict[str, Any]:
    """One method of the processed module. `graph` is used up.

    `changing` names the weights that some method updates, or that share memory with one.
    """
    placeholders = graph.find_nodes(op="placeholder")
    updated = [placeholders.index(n) for n in normalize.updated(graph) if n in placeholders]
    reinplace.reinplace(graph, sizes, context)
    plain = block_writer.write(graph, context)
    early_checks.join_bounds_checks(graph)
    weight_passes.pad_wide_outputs(graph, context.weights, changing, sizes)
    attention_passes.prepare_masks(graph, sizes)
    epilogue_passes.absorb_relus(graph, sizes)
    here = {n: w for n, w in context.weights.items() if w.device == context.device}
    constant = here.keys() - changing
    state = {n for n in changing & here.keys() if _is_addressable(here[n])}

    def claim(layouts: Layouts) -> Mapping[Node, Group]:
        return claims.Claims(graph, layouts, sizes, constant, state).groups

    # A step of products with few rows is many short kernels, whose launches are worth hiding.
    products = graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    few = [claims.has_few_rows(node.all_input_nodes[0], sizes) for node in products]
    overlap = bool(few) and all(few)
    fused = pipeline.fuse(graph, sizes, context, planner(overlap), constant | state, claim)
    return {**fused, "plain": plain, "updated": updated}


def _is_addressable(weight: torch.Tensor) -> bool:
    return weight.is_contiguous() and not weight.storage_offset()


def _addressable(weight: torch.Tensor) -> torch.Tensor:
    if _is_addressable(weight):
        return weight
    with torch.inference_mode(False):
        return weight.clone(memory_format=torch.contiguous_format)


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
