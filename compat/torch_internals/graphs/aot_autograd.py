"""AOTAutograd, which turns what torch.compile captures into functional graphs of ATen calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx import Graph, GraphModule, Node

from truefold.compat import versions
from truefold.compat.torch_internals.graphs import export

Compiler = Callable[..., Callable[..., Any]]
Decompositions = Mapping[Any, Callable[..., Any]]


class Joint(NamedTuple):
    """A graph of both passes.

    Attributes:
        forward: The nodes that the forward pass's results need.
        backward: The nodes that can run only in the backward pass.
        gradients: The backward pass's results.
        parameters: The inputs that outlive a step, and so cost nothing to save.
    """

    graph: Graph
    forward: Collection[Node]
    backward: Collection[Node]
    gradients: Collection[Node]
    parameters: Collection[Node]


def backend(
    *,
    forward: Compiler,
    backward: Compiler,
    inference: Compiler,
    partition: Callable[..., tuple[GraphModule, GraphModule]],
    decompositions: Decompositions,
) -> Compiler:
    """A torch.compile backend. A graph may end with `copy_` calls that update its inputs."""
    versions.require_torch("2.9", "torch.compile(backend='truefold')")
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=inference,
        partition_fn=partition,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )


def decompositions(names: Iterable[str]) -> dict[Any, Callable[..., Any]]:
    """torch's definitions of the ATen operators with these names, in simpler ones."""
    from torch._decomp import get_decompositions

    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names]))


def split(
    module: GraphModule, inputs: Any, choose: Callable[[Joint], list[Node]], **options: Any
) -> tuple[GraphModule, GraphModule]:
    """The two passes of a joint graph, between which the nodes from `choose` are saved.

    torch's own choice stands if the user has given it a memory budget.
    """
    from torch._functorch import config, partitioners

    theirs = partitioners.choose_saved_values_set

    def ours(graph: Graph, info: Any, memory_budget: float = 1) -> list[Node]:
        if memory_budget != 1:
            return theirs(graph, info, memory_budget)
        outputs: Any = graph.output_node().args[0]
        gradients = outputs[options["num_fwd_outputs"] :]
        gradients = [each for each in gradients if isinstance(each, Node)]
        forward = info.required_fw_nodes
        backward = {n for n in info.required_bw_nodes if n not in gradients} | _after_tangents(
            graph
        )
        return choose(Joint(graph, forward, backward, gradients, info.static_lifetime_input_nodes))

    # Dynamo compiles under a lock, so no other thread sees these.
    with mock.patch.object(partitioners, "choose_saved_values_set", ours), config.patch(cse=False):
        return partitioners.min_cut_rematerialization_partition(module, inputs, **options)


def _after_tangents(graph: Graph) -> set[Node]:
    found = {n for n in graph.find_nodes(op="placeholder") if "tangents" in str(n.target)}
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def changed_inputs(graph: Graph) -> set[Node]:
    """The inputs that are changed in place: by the graph, or from its results once it has run."""
    writes = filter(export.writes_arguments, graph.nodes)
    descriptions = export.leaves(graph.output_node().meta.get("desc", ()))
    later = [each.mutated_input for each in descriptions if hasattr(each, "mutated_input")]
    inputs = {n for n in graph.find_nodes(op="placeholder") if n.meta.get("desc") in later}
    return inputs.union(node.all_input_nodes[0] for node in writes if node.all_input_nodes)


def has_memory_budget() -> bool:
    """Whether the user has told torch's partitioner how much it may save."""
    from torch._functorch import config

    return config.activation_memory_budget != 1


def checkpoint_policy(node: Node) -> str | None:
    """ "save" or "recompute", if activation checkpointing has decided that for `node`."""
    name = getattr(node.meta.get("recompute"), "name", "")
    return "recompute" if name.endswith("RECOMPUTE") else "save" if name == "MUST_SAVE" else None


def merge_equal_calls(module: GraphModule) -> None:
    """Common subexpression elimination, which leaves random and in-place calls alone."""
    from torch._functorch.compile_utils import fx_graph_cse

    module.graph = fx_graph_cse(module.graph)


def static_inputs() -> list[int]:
    """While a forward graph is compiled, the positions of its parameters and buffers."""
    return list(torch._guards.TracingContext.get().fw_metadata.static_input_indices or ())  # type: ignore[union-attr]


def decline_donations() -> None:
    """While a forward graph is compiled, promises that no saved tensor will be overwritten.

    torch would otherwise refuse `retain_graph=True` once a backward pass had run without it.
    """
    torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs = []  # type: ignore[union-attr]


def retains_graph() -> bool:
    """Whether the backward pass that is running may be followed by another."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def has_saved_tensor_hooks() -> bool:
    """Whether something packs what autograd saves, as checkpointing and offloading do."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def evaluate(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """While a graph is compiled, the `meta["val"]` of a call whose arguments are nodes."""
    args, kwargs = torch.fx.map_arg((args, kwargs), lambda node: node.meta["val"])
    dispatcher = torch._dispatch.python.enable_python_dispatcher()  # type: ignore[attr-defined]
    with _fake_mode((args, kwargs)), dispatcher, torch.no_grad(), torch._C._DisableAutocast():
        return target(*args, **kwargs)


def _fake_mode(values: Any) -> Any:
    leaves = torch.utils._pytree.tree_leaves(values)
    modes = (each.fake_mode for each in leaves if hasattr(each, "fake_mode"))
    return next(modes, None) or torch._guards.detect_fake_mode() or contextlib.nullcontext()


def typical(size: Any) -> int:
    """One of torch's sizes as it was in the traced call. It adds no guard."""
    hint = size if isinstance(size, int) else size.node.hint
    return 4096 if hint is None else int(hint)


def boxed(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marks `function` as one that takes its inputs in a list, which it is free to empty."""
    function._boxed_call = True  # type: ignore[attr-defined]
    return function


def with_gradients_in_memory(
    backward: Callable[[list[Any]], Any], module: torch.fx.GraphModule
) -> Callable[[list[Any]], Any]:
    """`backward`, but never given the zeros with no storage that autograd makes, as for `sgn`."""
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    gradients = [index for index, name in enumerate(names) if name.startswith("tangents")]

    def run(inputs: list[Any]) -> Any:
        for index in gradients:
            if isinstance(inputs[index], torch.Tensor) and inputs[index]._is_zerotensor():
                inputs[index] = torch.zeros_like(inputs[index])
        return backward(inputs)

    return run


def outside_tracing() -> Any:
    """A context in which tensors are real, though a fake mode may be active around it."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()
