"""Computes once, at lowering, whatever depends on weights alone.

A pass that wants a weight in another form says so in ATen calls, and leaves the rest to `fold`.
Those calls are kept as a derivation, which `load_state_dict` runs again on new weights.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from truefold.backends.compiler.graph import block_writer, normalize, traits
from truefold.backends.compiler.graph.building import ancestors
from truefold.backends.runtime import weight_sources
from truefold.backends.runtime.format import aliasing
from truefold.compat.torch_internals.graphs import export

# A table that is looked up at fixed indices, such as a relative position bias, may grow to this.
_TABLE_BYTES = 16 << 20


class DerivedWeights:
    """The weights of one module, and how those that are not the model's came about.

    Args:
        changing: The weights that some method updates, or that share memory with one.
    """

    def __init__(self, context: block_writer.Context, changing: Collection[str]) -> None:
        self._context, self._weights, self._changing = context, context.weights, changing
        self._derivations: dict[str, dict[str, Any]] = {}

    def is_weight(self, node: object) -> bool:
        """Whether `node` reads a weight on the module's device that no call changes."""
        if not isinstance(node, Node) or node.op != "get_attr" or node.target in self._changing:
            return False
        own = "constant" not in node.meta and "graph" not in node.meta
        return own and self._weights[str(node.target)].device == self._context.device

    def constants(self, graph: Graph) -> set[Node]:
        """The nodes that have the same value in every call."""
        found: set[Node] = set()
        for node in graph.nodes:
            if self.is_weight(node) or (_is_pure(node) and found.issuperset(node.all_input_nodes)):
                found.add(node)
        return found

    def fold(self, graph: Graph) -> None:
        """Replaces each largest constant expression with a weight, unless that takes more memory.

        What is made from no weight, such as a causal mask, is cheaper to make than to read.
        """
        constant = self.constants(graph)
        results = normalize.memory_of(graph.output_node().all_input_nodes)
        wanted = {node for node in constant if not constant.issuperset(node.users)}
        chosen = []
        for node in reversed(graph.nodes):
            if node in wanted and node.op == "call_function":
                if node not in results and self._is_worth_storing(node):
                    chosen.append(node)
                else:
                    wanted.update(node.all_input_nodes)
        for node in reversed(chosen):
            self.store([node], ["folded"])
        normalize.remove_unused(graph)

    def store(self, nodes: Sequence[Node], roles: Sequence[str]) -> list[Node]:
        """Replaces constant `nodes` with weights, named for their largest source and `roles`."""
        graph, cone = nodes[0].graph, sorted(ancestors(nodes))
        sources = [node for node in cone if node.op == "get_attr"]
        recipe = Graph()
        copies = {node: recipe.placeholder(node.name) for node in sources}
        for node in cone:
            if node not in copies:
                copies[node] = recipe.node_copy(node, copies.__getitem__)
        recipe.output([copies[node] for node in nodes])
        inputs = [
            [node.target, aliasing.dtype_name(value.dtype), list(value.shape)]
            for node in sources
            for value in [node.meta["val"]]
        ]
        derivation = {"inputs": inputs, "block": block_writer.write(recipe, self._context)}
        if (key := json.dumps(derivation)) not in self._derivations:
            stem = str(max(sources, key=_bytes).target)
            with torch.inference_mode(False):
                values = weight_sources.derive(derivation, self._weights, self._context.device)
                names = [self._add(f"{stem} ({r})", v) for r, v in zip(roles, values, strict=True)]
            self._derivations[key] = derivation | {"outputs": names}
        stored = []
        for node, name in zip(nodes, self._derivations[key]["outputs"], strict=True):
            with graph.inserting_before(node):
                stored.append(graph.get_attr(name))
            stored[-1].meta["val"] = export.example(node.meta["val"], node.meta["val"].shape)
            node.replace_all_uses_with(stored[-1])
        return stored

    def drop_unread(self, graphs: Iterable[Graph], programs: Mapping[str, ExportedProgram]) -> None:
        """Drops the weights that only derivations read, if a state dict can bring them back.

        Vectors cost nothing, and with them a state dict that lacks some can still be loaded.
        """
        read = {str(node.target) for graph in graphs for node in graph.find_nodes(op="get_attr")}
        derivations = self._derivations.values()
        inputs = {name for each in derivations for name, *_ in each["inputs"]}
        kept, spent = (
            {self._weights[name].data_ptr() for name in names & self._weights.keys()}
            for names in (read, inputs)
        )
        unread = spent - kept
        restorable = {name for program in programs.values() for name in program.state_dict}
        restorable.update(name for each in derivations for name in each["outputs"])
        for name in restorable & self._weights.keys():
            weight = self._weights[name]  # By address, since a tied weight has several names.
            if weight.dim() > 1 and weight.data_ptr() in unread:
                del self._weights[name]

    def sources(self, programs: Mapping[str, ExportedProgram]) -> dict[str, Any]:
        """The `sources` of the processed module."""
        sources: dict[str, Any] = traits.weight_sources(programs, self._weights)
        if derivations := list(self._derivations.values()):
            made = {name for each in derivations for name in each["outputs"]}
            sources["constants"] = [name for name in sources["constants"] if name not in made]
            sources["derivations"] = derivations
        return sources

    def _add(self, name: str, value: torch.Tensor) -> str:
        while name in self._weights:
            name += "'"
        self._weights[name] = value.clone(memory_format=torch.contiguous_format)
        return name

    def _is_worth_storing(self, node: Node) -> bool:
        value = node.meta["val"]
        if not isinstance(value, torch.Tensor) or value.device != self._context.device:
            return False
        if export.returns_view(node.target) or _is_piece(node) or not value.numel():
            return False
        cone = ancestors([node])
        held = sum(_bytes(each) for each in cone if each.op == "get_attr")
        is_table = any(export.base_name(each.target) in ("embedding", "index") for each in cone)
        return held > 0 and _bytes(node) <= max(held, _TABLE_BYTES * is_table)


def _is_pure(node: Node) -> bool:
    """Whether a call gives tensors of fixed sizes that follow from its arguments."""
    if node.target is not operator.getitem and not normalize.is_repeatable(node):
        return False
    values = export.leaves(node.meta.get("val"))
    return "problem" not in node.meta and all(
        isinstance(x, torch.Tensor) and all(isinstance(n, int) for n in x.shape) for x in values
    )


def _is_piece(node: Node) -> bool:
    return node.target is operator.getitem and export.returns_view(node.all_input_nodes[0].target)


def _bytes(node: Node) -> int:
    value = node.meta["val"]
    return int(value.numel() * value.element_size())
