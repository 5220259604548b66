"""Turns the functional updates of buffers and inputs back into writes of only what changes.

Export gives `cache[rows] = new` as a changed copy of the cache, which is copied back at the end.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.graph import early_checks, markers, normalize
from truefold.backends.compiler.graph.block_writer import Context
from truefold.backends.compiler.graph.building import Builder
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.runtime.format import aliasing
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

_IN_PLACE = {
    aten.copy.default: aten.copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}
# Each replaces this view of its first argument with its second.
_VIEWS = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
}


def reinplace(graph: Graph, sizes: Sizes, context: Context) -> None:
    """Makes updates in place wherever no reader can tell. Checks then come before any write."""
    position = {node: index for index, node in enumerate(graph.nodes)}
    chains = {}
    for final in graph.find_nodes(op="call_function", target=aten.copy_.default):
        chain = _chain(*final.args[:2]) if _stands_alone(final.args[0], context) else []
        if chain and not any(_is_read_later(update, final, position) for update in chain):
            chains[final] = chain
    updates = [update for chain in chains.values() for update in chain]
    if not updates or not early_checks.hoist(graph, updates, sizes):
        return
    for final, chain in chains.items():
        state = final.args[0]
        graph.erase_node(final)
        for update in chain:
            old = update.all_input_nodes[0]
            write = _write(Builder(update), update, old, set(_aliases(old)))
            update.target, update.args, update.kwargs = markers.written, (old, write), {}
            update.meta["val"] = state.meta["val"]
        _protect_results(graph, chain[-1])
    normalize.remove_unused(graph)


def _stands_alone(state: Node, context: Context) -> bool:
    """Whether `state` is on the module's device, and is read by no other name."""
    if state.op == "placeholder":
        return True
    own, names = context.weights[str(state.target)], state.graph.find_nodes(op="get_attr")
    others = (context.weights.get(str(node.target)) for node in names if node is not state)
    overlapping = any(each is not None and aliasing.may_overlap(own, each) for each in others)
    return own.device == context.device and not overlapping


def _chain(state: Any, value: Any) -> list[Node]:
    """The updates that lead from `state` to `value`, or none if anything else does."""
    chain = []
    while value is not state:
        if value.target not in _IN_PLACE and value.target not in _VIEWS:
            return []
        chain.append(value)
        value = value.args[0]
    return chain[::-1]


def _aliases(node: Node) -> Iterator[Node]:
    """`node`, and all that may be views of it."""
    seen, waiting = {node}, [node]
    while waiting:
        yield (current := waiting.pop())
        views = [u for u in current.users if u not in seen and normalize.may_be_view(u)]
        seen.update(views)
        waiting += views


def _is_read_later(update: Node, final: Node, position: dict[Node, int]) -> bool:
    """Whether the value from before `update` is still wanted after it."""
    old: Any = update.args[0]
    readers = (user for alias in _aliases(old) for user in alias.users if user is not final)
    return any(position[reader] > position[update] for reader in readers)


def _write(add: Builder, update: Any, target: Any, overlapping: Collection[Node]) -> Node:
    """The in-place call that does `update` to `target`, which holds what it was applied to."""

    def apart(operand: Node) -> Node:
        return add(aten.clone.default, operand) if operand in overlapping else operand

    if update.target in _IN_PLACE:
        args, kwargs = torch.fx.map_arg((update.args[1:], update.kwargs), apart)
        return add(_IN_PLACE[update.target], target, *args, **kwargs)
    base, source, *where = export.named_arguments(update).values()
    view = add(_VIEWS[update.target], target, *where)
    if (source.target in _IN_PLACE or source.target in _VIEWS) and len(source.users) == 1:
        inner = source.args[0]
        if inner.target is view.target and _same_view(inner, base, where):
            return _write(add, source, view, overlapping)
    return add(aten.copy_.default, view, apart(source))


def _same_view(view: Node, base: Node, where: list[Any]) -> bool:
    of, *its_place = export.named_arguments(view).values()
    if its_place != where:
        return False
    # Export takes each view anew, so a view of a view has a base of its own.
    if of is base or of.target is not base.target or of.target not in _VIEWS.values():
        return of is base
    outer, *outer_place = export.named_arguments(base).values()
    return _same_view(of, outer, outer_place)


def _protect_results(graph: Graph, state: Node) -> None:
    """Copies the results that were fresh memory, and are now views of the state."""
    output, aliases = graph.output_node(), set(_aliases(state))
    for result in aliases.intersection(output.all_input_nodes):
        output.replace_input_with(result, normalize.insert_copy(output, result))
