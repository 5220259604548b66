"""Gathers the nodes that the generator can express into groups, each to become a kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch.fx import Graph, Node


@dataclass(frozen=True, eq=False)
class Group:
    """Nodes in the graph's order. They all run where the last of them stood."""

    nodes: tuple[Node, ...]

    @property
    def inputs(self) -> list[Node]:
        operands = (each for node in self.nodes for each in node.all_input_nodes)
        return [each for each in dict.fromkeys(operands) if each not in self.nodes]

    @property
    def outputs(self) -> list[Node]:
        return [node for node in self.nodes if any(u not in self.nodes for u in node.users)]


def partition(
    graph: Graph,
    fusable: Callable[[Node], bool],
    fits: Callable[[Group], bool],
    is_view: Callable[[Node], bool],
) -> dict[Node, Group]:
    """The group of each node that has one.

    From the last node to the first, each joins the groups of all that read it, which keeps it
    out of memory. Failing that it joins the group that runs first, as one more output.

    Args:
        graph: In which the `getitem`s of a node follow it at once.
        fusable: Whether the generator knows a node's operation.
        fits: Whether the nodes of a group make one kernel.
        is_view: Whether a node is a view, which runs only when something reads it.
    """
    position = {node: index for index, node in enumerate(graph.nodes)}
    groups: dict[Node, Group] = {}

    def runs_at(node: Node) -> int:
        return position[groups[node].nodes[-1] if node in groups else node]

    def readers(node: Node) -> list[Node]:
        return [r for u in node.users for r in (readers(u) if is_view(u) else (u,))]

    def views(node: Node) -> list[Node]:
        return [view for user in node.users if is_view(user) for view in (user, *views(user))]

    def joined(unit: list[Node], others: Iterable[Group]) -> Group:
        members = {node for other in others for node in other.nodes}
        between = [v for node in unit for v in views(node) if members.issuperset(readers(v))]
        return Group(tuple(sorted({*unit, *between, *members}, key=position.__getitem__)))

    def can_run_together(group: Group) -> bool:
        outside = (u for node in group.nodes for u in node.users if u not in group.nodes)
        waiting = (r for user in outside for r in (readers(user) if is_view(user) else (user,)))
        last = position[group.nodes[-1]]
        stored = (user for node in group.nodes if is_view(node) for user in node.users)
        return all(user in group.nodes for user in stored) and all(
            runs_at(r) > last for r in waiting
        )

    for node in reversed(graph.nodes):
        if node.target is operator.getitem or is_view(node) or not fusable(node):
            continue
        unit = [node, *(user for user in node.users if user.target is operator.getitem)]
        after = {groups[reader] for each in unit for reader in readers(each) if reader in groups}
        ordered = sorted(after, key=lambda group: position[group.nodes[-1]])
        for others in dict.fromkeys([tuple(ordered), tuple(ordered[:1]), ()]):
            if can_run_together(group := joined(unit, others)) and fits(group):
                groups.update(dict.fromkeys(group.nodes, group))
                break
    return groups
