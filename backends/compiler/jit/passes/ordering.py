"""Orders a graph so that the calls that could share a kernel are neighbours.

A group runs where its last node stands, so a matrix product that autograd happened to put between
two of its nodes would split it. ATen calls keep their order. Fusable work on a computed tensor
moves up behind it. Any other fusable work waits until something needs it.
"""

from __future__ import annotations

import heapq
import itertools
import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.fusion.block_writer import known_number
from truefold.backends.compiler.fusion.fusion_group import kind_of
from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

# Enough to concatenate the gradients of a query, a key and a value.
_GROWTH = 4
_PRODUCTS = (aten.mm.default, aten._grouped_mm.default)


def order_for_fusion(graph: Graph) -> None:
    """Nothing moves past a call that works in place."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    order: list[Node] = []
    for writes, run in itertools.groupby(nodes, export.writes_arguments):
        stretch = list(run)
        order += stretch if writes else _ordered(stretch)
    for node in order:
        graph.output_node().prepend(node)


def _is_flexible(node: Node) -> bool:
    if node.target is operator.getitem or node.op == "get_attr" or editing.is_view(node):
        return True
    return kind_of(node) is not None or node.target is known_number


def _ordered(nodes: list[Node]) -> list[Node]:
    position = {node: index for index, node in enumerate(nodes)}
    fixed = _input_gradients_first([node for node in nodes if not _is_flexible(node)])
    ready_after = {node: index for index, node in enumerate(fixed)}
    for node in filter(_is_flexible, nodes):
        operands = (ready_after.get(each, -1) for each in node.all_input_nodes)
        ready_after[node] = max(operands, default=-1)
    placed: dict[Node, None] = {}
    # The nodes that read something placed, by the call that each still waits for.
    followers: list[tuple[int, int]] = []

    def place(wanted: Iterable[Node]) -> None:
        needed, waiting = set(), list(wanted)
        while waiting:
            if (each := waiting.pop()) in position and each not in placed and each not in needed:
                needed.add(each)
                waiting += each.all_input_nodes
        for each in sorted(needed, key=position.__getitem__):
            placed[each] = None
            for user in each.users:
                if user in position and _follows(user, each):
                    heapq.heappush(followers, (ready_after[user], position[user]))

    def catch_up(done: int) -> None:
        while followers and followers[0][0] <= done:
            place([nodes[heapq.heappop(followers)[1]]])

    for index, call in enumerate(fixed):
        place(call.all_input_nodes)
        catch_up(index - 1)
        place([call])
        catch_up(index)
    place(nodes)
    return list(placed)


def _follows(user: Node, operand: Node) -> bool:
    """Whether it should run as soon as it can. A far larger result would only hold memory."""
    if not _is_flexible(user) or editing.base_of(operand).op != "call_function":
        return False
    return editing.is_view(user) or editing.elements(user) <= editing.elements(operand) * _GROWTH


def _input_gradients_first(calls: list[Node]) -> list[Node]:
    """Puts a weight's gradient after its layer's input gradient.

    The kernel that takes the input gradient on can then also recompute the layer's input.
    """
    for index in range(len(calls) - 1):
        first, second = calls[index : index + 2]
        products = first.target is second.target and first.target in _PRODUCTS
        if products and _is_final(first) and not _is_final(second):
            bases = [set(map(editing.base_of, node.all_input_nodes)) for node in (first, second)]
            if bases[0] & bases[1]:
                calls[index : index + 2] = second, first
    return calls


def _is_final(node: Node) -> bool:
    """Whether only the caller reads it, perhaps after a cast."""
    return all(
        reader.op == "output" or (reader.target is aten._to_copy.default and _is_final(reader))
        for reader in editing.readers(node)
    )
