"""From a functional graph to groups with kernels. `lower` and torch.compile meet at `plan`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch.fx import Graph, Node

from truefold import symshape
from truefold.backends.compiler.fusion import matmul_passes
from truefold.backends.compiler.fusion.block_writer import FusedWriter, known_number
from truefold.backends.compiler.fusion.fusion_group import Subgraph, Subgraphs
from truefold.backends.compiler.fusion.layouts import Layouts
from truefold.backends.compiler.fusion.partition import Group, partition
from truefold.backends.compiler.graph import block_writer, normalize
from truefold.backends.compiler.graph.sizes import Sizes

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Planner(Protocol[T_co]):
    """Gives a fusion group its kernels: ahead of time for `lower`, on call for torch.compile."""

    def __call__(self, subgraph: Subgraph, env: symshape.ShapeEnv) -> T_co | str:
        """The group's kernels at the sizes that `env` allows, or why it has none."""


@dataclass(frozen=True)
class Fusion(Generic[T]):
    """What becomes of each node of a graph.

    Attributes:
        groups: The group of each node that has one.
        launches: What the planner gave for each group that has kernels. Groups that do the same
            have the same object.
        requires: The conditions on the sizes under which the kernels are right.
        why: For a node that is left to ATen, the reason.
    """

    groups: dict[Node, Group]
    launches: dict[Group, T]
    requires: list[Any]
    why: Callable[[Node], str]


def plan(
    graph: Graph,
    layouts: Layouts,
    sizes: Sizes,
    planner: Planner[T],
    claimed: Mapping[Node, Group] | None = None,
) -> Fusion[T]:
    """Partitions a graph that has been through `detach_numbers`, and plans each group.

    `claimed` has the groups that are already formed, each of nodes that follow each other.
    """
    subgraphs, claimed = Subgraphs(layouts, sizes), claimed or {}
    groups = partition(
        graph,
        fusable=lambda node: node not in claimed and subgraphs.obstacle(node) is None,
        fits=lambda group: subgraphs.refusal(group) is None,
        is_view=layouts.is_view,
        main_inputs=functools.cache(subgraphs.main_inputs),
    )
    groups.update(claimed)
    requires = _conditions(layouts, groups)
    launches, left = _plan(groups, subgraphs, planner, sizes.env, requires)

    def why(node: Node) -> str:
        if node in groups:
            return left[groups[node]]
        if "why" in node.meta:
            return str(node.meta["why"])
        unit = (node, *(user for user in node.users if user.target is operator.getitem))
        return (
            subgraphs.obstacle(node) or subgraphs.refusal(Group(unit)) or "its result is read early"
        )

    return Fusion(groups, launches, requires, why)


def fuse(
    graph: Graph,
    sizes: Sizes,
    context: block_writer.Context,
    planner: Planner[dict[str, Any]],
    fixed: Collection[str] = (),
    claim: Callable[[Layouts], Mapping[Node, Group]] = lambda layouts: {},
) -> dict[str, Any]:
    """The fused block of `graph`, with its symbols, slots and conditions. `graph` is used up.

    `fixed` names the weights that are sure to stay contiguous and aligned. `claim` forms groups
    before the partitioner does.
    """
    matmul_passes.broadcast_outer_products(graph)
    detach_numbers(graph, sizes)
    normalize.remove_unused(graph)
    layouts = Layouts(graph, sizes, context.device)
    fusion = plan(graph, layouts, sizes, planner, claim(layouts))
    writer = FusedWriter(
        graph, context, sizes, layouts, fusion.groups, fusion.launches, fusion.why, fixed
    )
    return {
        "symbols": sizes.to_json(),
        "block": writer.write(),
        "slots": writer.slots,
        "requires": [symshape.to_json(condition) for condition in fusion.requires],
        "addressed": writer.addressed,
    }


def detach_numbers(graph: Graph, sizes: Sizes) -> None:
    """Makes scalars that depend only on sizes constants, and puts each `getitem` by its tuple."""
    for node in list(graph.nodes):
        if node.op == "call_function" and sizes.of(node) is not None:
            node.target, node.args, node.kwargs = known_number, (), {}
        elif node.target is operator.getitem and node.prev is not node.args[0]:
            node.args[0].append(node)


def _conditions(layouts: Layouts, groups: Mapping[Node, Group]) -> list[Any]:
    """What must hold for the fused block: export's sizes are right, and no kernel's is 0."""
    touched = (each for node in groups for each in (node, *node.all_input_nodes) if each in layouts)
    shapes = {repr(layouts[node].sizes): layouts[node].sizes for node in touched}
    conditions = [*(size >= 1 for shape in shapes.values() for size in shape), *layouts.requires]
    distinct = {repr(condition): condition for condition in conditions}
    return [condition for condition in distinct.values() if not symshape.known_true(condition)]


def _plan(
    groups: Mapping[Node, Group],
    subgraphs: Subgraphs,
    planner: Planner[T],
    env: symshape.ShapeEnv,
    requires: list[Any],
) -> tuple[dict[Group, T], dict[Group, str]]:
    """The slot of each group that gets kernels, and for each other, why not."""
    env = env.with_hints({}, keep_guards=True)
    distinct = list(dict.fromkeys(reversed(list(groups.values()))))
    try:
        for condition in requires:
            env.require(env.adopt(condition))
    except symshape.GuardError:
        return {}, dict.fromkeys(distinct, "a tensor is empty at every size")
    planned: dict[Hashable, T | str] = {}
    outcomes = {}
    for group in distinct:
        if (key := subgraphs.key(group)) not in planned:
            subgraph = subgraphs.subgraph(group)
            planned[key] = subgraph.too_slight() or planner(subgraph, env)
        outcomes[group] = planned[key]
    left = {group: why for group, why in outcomes.items() if isinstance(why, str)}
    return {group: slot for group, slot in outcomes.items() if not isinstance(slot, str)}, left
