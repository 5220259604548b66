"""The preprocess function of the `triton` backend."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from truefold import symshape
from truefold.backends.compiler import reference
from truefold.backends.compiler.errors import LoweringError, Problem
from truefold.backends.compiler.fusion import aot_planner, matmul_passes
from truefold.backends.compiler.fusion.block_writer import FusedWriter, known_number
from truefold.backends.compiler.fusion.fusion_group import Recipe, Recipes
from truefold.backends.compiler.fusion.layouts import Layouts
from truefold.backends.compiler.fusion.partition import Group, partition
from truefold.backends.compiler.graph import block_writer, flat, normalize, signatures
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.runtime.backend import MethodCompileSpec
from truefold.backends.runtime.format import aliasing
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

# From a recipe and what is known of its sizes to the content of its slot, or why it has none.
Planner = Callable[[Recipe, symshape.ShapeEnv], dict[str, Any] | str]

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
        methods[name] = method(graph, sizes, context, library.planner(archs[name]), changing)
    if context.problems:
        raise LoweringError(context.problems)
    return {"weights": context.weights, "kernels": library.compile(), "methods": methods}


def method(
    graph: Graph,
    sizes: Sizes,
    context: block_writer.Context,
    planner: Planner,
    changing: frozenset[str] = frozenset(),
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
    matmul_passes.broadcast_outer_products(graph)
    matmul_passes.pad_wide_outputs(graph, context.weights, changing)
    matmul_passes.prepare_masks(graph, sizes)
    _prepare(graph, sizes)

    layouts = Layouts(graph, sizes, context.device)
    recipes = Recipes(layouts, sizes)
    groups = partition(
        graph,
        fusable=lambda node: recipes.obstacle(node) is None,
        fits=lambda group: recipes.refusal(group) is None,
        is_view=layouts.is_view,
    )
    requires = _conditions(layouts, groups)
    launches, left = _plan(groups, recipes, planner, sizes.env, requires)

    def why(node: Node) -> str:
        if node in groups:
            return left[groups[node]]
        unit = (node, *(user for user in node.users if user.target is operator.getitem))
        return recipes.obstacle(node) or recipes.refusal(Group(unit)) or "its result is read early"

    def fixed(name: str) -> bool:
        return name not in changing and context.weights[name].device == context.device

    writer = FusedWriter(graph, context, sizes, layouts, groups, launches, why, fixed)
    return {
        "symbols": sizes.to_json(),
        "block": writer.write(),
        "slots": writer.slots,
        "requires": [symshape.to_json(condition) for condition in requires],
        "plain": plain,
        "addressed": writer.addressed,
        "updated": updated,
    }


def _prepare(graph: Graph, sizes: Sizes) -> None:
    """Cuts the numbers that sizes determine loose, and puts each `getitem` by its tuple."""
    for node in list(graph.nodes):
        if node.op == "call_function" and sizes.of(node) is not None:
            node.target, node.args, node.kwargs = known_number, (), {}
        elif node.target is operator.getitem and node.prev is not node.args[0]:
            node.args[0].append(node)
    normalize.remove_unused(graph)


def _conditions(layouts: Layouts, groups: Mapping[Node, Group]) -> list[Any]:
    """What must hold for the fused block: export's sizes are right, and no kernel's is 0."""
    touched = (each for node in groups for each in (node, *node.all_input_nodes) if each in layouts)
    shapes = {repr(layouts[node].sizes): layouts[node].sizes for node in touched}
    conditions = [*(size >= 1 for shape in shapes.values() for size in shape), *layouts.requires]
    distinct = {repr(condition): condition for condition in conditions}
    return [condition for condition in distinct.values() if not symshape.known_true(condition)]


def _plan(
    groups: Mapping[Node, Group],
    recipes: Recipes,
    planner: Planner,
    env: symshape.ShapeEnv,
    requires: list[Any],
) -> tuple[dict[Group, Any], dict[Group, str]]:
    """The slot of each group that gets kernels, and for each other, why not."""
    env = env.with_hints({}, keep_guards=True)
    distinct = list(dict.fromkeys(reversed(list(groups.values()))))
    try:
        for condition in requires:
            env.require(env.adopt(condition))
    except symshape.GuardError:
        return {}, dict.fromkeys(distinct, "a tensor is empty at every size")
    planned: dict[str, Any] = {}
    outcomes = {}
    for group in distinct:
        recipe = recipes.recipe(group)
        if (key := repr(recipe)) not in planned:
            planned[key] = recipe.too_slight() or planner(recipe, env)
        outcomes[group] = planned[key]
    left = {group: why for group, why in outcomes.items() if isinstance(why, str)}
    return {group: slot for group, slot in outcomes.items() if group not in left}, left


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
