"""Gathers the nodes that the generator can express into groups, each to become a kernel."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from torch.fx import Graph, Node

from truefold.compat.torch_internals.graphs import export

# How many earlier groups are tried as a group's sibling.
_SIBLINGS = 8


@dataclass(frozen=True, eq=False)
class Group:
    """Nodes in the graph's order. They all run where the last of them stood."""

    nodes: tuple[Node, ...]

    @functools.cached_property
    def members(self) -> frozenset[Node]:
        return frozenset(self.nodes)

    @functools.cached_property
    def inputs(self) -> list[Node]:
        operands = (each for node in self.nodes for each in node.all_input_nodes)
        return [each for each in dict.fromkeys(operands) if each not in self.members]

    @functools.cached_property
    def outputs(self) -> list[Node]:
        return [node for node in self.nodes if not self.members.issuperset(node.users)]


def partition(
    graph: Graph,
    fusable: Callable[[Node], bool],
    fits: Callable[[Group], bool],
    is_view: Callable[[Node], bool],
    main_inputs: Callable[[Group], Collection[Node]],
) -> dict[Node, Group]:
    """The group of each node that has one.

    From the last node to the first, each joins the groups of all that read it, which keeps it
    out of memory. Failing that it joins the group that runs first, as one more output. Then
    siblings merge: groups that read the same tensor, with no ATen call between them.

    Args:
        graph: In which the `getitem`s of a node follow it at once.
        fusable: Whether the generator knows a node's operation.
        fits: Whether the nodes of a group make one kernel.
        is_view: Whether a node is a view, which runs only when something reads it.
        main_inputs: The tensors that a group spends most of its time on reading.
    """
    grouping = _Grouping(graph, fits, is_view)
    for node in reversed(graph.nodes):
        if node.target is not operator.getitem and not is_view(node) and fusable(node):
            grouping.join_readers(node)
    recent: list[Node] = []
    for node in graph.nodes:
        if (group := grouping.groups.get(node)) is None:
            if export.is_operator(node.target) and not is_view(node):
                recent.clear()
        elif node is group.nodes[-1]:
            for other in dict.fromkeys(grouping.groups[each] for each in recent[-_SIBLINGS:]):
                if not set(main_inputs(group)).isdisjoint(main_inputs(other)):
                    grouping.adopt([*group.nodes, *other.nodes])
                    group = grouping.groups[node]
            recent.append(node)
    return grouping.groups


class _Grouping:
    def __init__(
        self, graph: Graph, fits: Callable[[Group], bool], is_view: Callable[[Node], bool]
    ) -> None:
        self.groups: dict[Node, Group] = {}
        self._fits, self._is_view = fits, functools.cache(is_view)
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        # How many calls have changed a tensor in place. No read may move past one.
        writes = itertools.accumulate(map(export.writes_arguments, graph.nodes))
        self._writes = dict(zip(graph.nodes, writes, strict=True))

    def join_readers(self, node: Node) -> None:
        unit = [node, *(user for user in node.users if user.target is operator.getitem)]
        readers = (reader for each in unit for reader in self._readers(each))
        ordered = sorted({self.groups[r] for r in readers if r in self.groups}, key=self._end)
        for others in dict.fromkeys([tuple(ordered), tuple(ordered[:1]), ()]):
            if self.adopt([*unit, *(member for other in others for member in other.nodes)]):
                return

    def adopt(self, nodes: Iterable[Node]) -> bool:
        """Makes `nodes` and the views between them one group, if they can be."""
        members = set(nodes)
        views = {view for node in members for view in self._views(node)} - members
        members.update([view for view in views if members.issuperset(self._readers(view))])
        group = Group(tuple(sorted(members, key=self._position.__getitem__)))
        if possible := self._can_run_together(group) and self._fits(group):
            self.groups.update(dict.fromkeys(group.nodes, group))
        return possible

    def _can_run_together(self, group: Group) -> bool:
        if self._writes[group.nodes[0]] != self._writes[group.nodes[-1]]:
            return False
        if any(map(self._is_view, group.outputs)):
            return False
        outside = (u for node in group.outputs for u in node.users if u not in group.members)
        waiting = (r for u in outside for r in (self._readers(u) if self._is_view(u) else (u,)))
        return all(r not in group.members and self._runs_at(r) > self._end(group) for r in waiting)

    def _end(self, group: Group) -> int:
        return self._position[group.nodes[-1]]

    def _runs_at(self, node: Node) -> int:
        return self._end(self.groups[node]) if node in self.groups else self._position[node]

    def _readers(self, node: Node) -> list[Node]:
        return [r for u in node.users for r in (self._readers(u) if self._is_view(u) else (u,))]

    def _views(self, node: Node) -> list[Node]:
        return [view for u in node.users if self._is_view(u) for view in (u, *self._views(u))]
