"""Moves all that can refuse a call ahead of its first write, so that a refusal changes no state."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.graph import normalize
from truefold.backends.compiler.graph.building import Builder, ancestors
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.compat.torch_internals.graphs import export
from truefold.symshape import known_true

aten = torch.ops.aten

_ALONG_A_DIM = ("gather", "index_add", "index_copy", "index_select", "scatter", "scatter_add")
_SAME_ELEMENTS = ("expand", "reshape", "squeeze", "unsqueeze")
_CHECKING = ("add", "all", "ge", "logical_and", "lt", "sym_size")


class _Indexing(NamedTuple):
    """`indices` go along `dim` of `tensor`. If they `wrap`, negative ones count from its end."""

    indices: Node
    tensor: Node
    dim: int
    wrap: bool


def hoist(graph: Graph, updates: Collection[Node], sizes: Sizes) -> bool:
    """Puts the graph's assertions, and a bounds check of its indices, before all `updates`.

    Returns False, with the graph as it was, if an assertion needs the result of one of them.
    Indices that are computed from such a result are the model's own, and are not checked.
    """
    nodes, late = list(graph.nodes), set(updates)
    first = min(map(nodes.index, updates))
    for node in nodes[first:]:
        if export.is_random(node.target) or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    assertions = [node for node in nodes[first:] if normalize.is_check(node)]
    if not late.isdisjoint(assertions):
        return False
    # The update of a view is computed ahead of the node that puts it back.
    nested = ancestors(updates, lambda node: node in updates or _is_nested(node))
    # A kernel's gather refuses nothing: at a bad index it gives NaN, which would be written.
    earlier = [node for node in nodes[:first] if node in nested or _gathers_by_input(node)]
    bounds: dict[tuple[Node, str, bool], _Indexing] = {}
    for each in (each for node in (*earlier, *nodes[first:]) for each in _indexings(node)):
        size = sizes.convert(each.tensor.meta["val"].shape[each.dim])
        indices = _source(each.indices)
        if indices not in late and size is not None and not _counts_up_to(indices, size, sizes):
            known = isinstance(size, int) or each.tensor not in late
            bounds |= {(indices, str(size), each.wrap): each} if known else {}
    needed = [*assertions, *(indices for indices, *_ in bounds)]
    needed += [each.tensor for each in bounds.values() if not isinstance(_length(each), int)]
    for node in filter(ancestors(needed).__contains__, nodes[first:]):
        nodes[first].prepend(node)
    for each in bounds.values():
        _check(Builder(nodes[first]), each)
    return True


def join_bounds_checks(graph: Graph) -> None:
    """Makes one assertion of `hoist`'s, which comes first of all if it checks only inputs.

    On a GPU each is a launch, and one that the kernels on either side cannot overlap.
    """
    assertions = graph.find_nodes(op="call_function", target=aten._assert_async.msg)
    if not (checks := [node for node in assertions if "length" in node.meta]):
        return
    joined = checks[-1]
    both = functools.partial(Builder(joined), aten.logical_and.default)
    inside = functools.reduce(both, (node.args[0] for node in checks))
    joined.args = inside, _message([node.meta["length"] for node in checks])
    for node in checks[:-1]:
        graph.erase_node(node)
    work = sorted(node for node in ancestors([inside]) if node.op != "placeholder")
    if all(export.base_name(node.target) in _CHECKING for node in work):
        place = graph.find_nodes(op="placeholder")[-1]
        for node in (*work, joined):
            if place.next is not node:
                place.append(node)
            place = node


def _is_nested(node: Node) -> bool:
    return export.base_name(node.target) in ("select_scatter", "slice_scatter")


def _gathers_by_input(node: Node) -> bool:
    return any(_source(each.indices).op == "placeholder" for each in _indexings(node))


def _length(indexing: _Indexing) -> Any:
    return indexing.tensor.meta["val"].shape[indexing.dim]


def _indexings(node: Node) -> Iterator[_Indexing]:
    name = export.base_name(node.target)
    values = export.named_arguments(node) if name else {}
    if name == "embedding":
        yield _Indexing(values["indices"], values["weight"], 0, wrap=False)
    elif name in (*_ALONG_A_DIM, "index_fill") and values["self"].meta["val"].dim():
        yield _Indexing(values["index"], values["self"], values["dim"], name == "index_fill")
    elif name in ("index", "index_put"):
        dim = 0
        for indices in values["indices"]:
            is_mask = indices is not None and indices.meta["val"].dtype in (torch.bool, torch.uint8)
            if indices is not None and not is_mask:
                yield _Indexing(indices, values["self"], dim, wrap=True)
            dim += indices.meta["val"].dim() if is_mask else 1


def _source(indices: Node) -> Node:
    while export.base_name(indices.target) in _SAME_ELEMENTS:
        indices = indices.all_input_nodes[0]
    return indices


def _counts_up_to(indices: Node, size: Any, sizes: Sizes) -> bool:
    end = sizes.of(indices.args[0]) if indices.target is aten.arange.default else None
    return end is not None and known_true(end <= size)


def _check(add: Builder, indexing: _Indexing) -> None:
    indices, length = _source(indexing.indices), _length(indexing)
    fixed = length if isinstance(length, int) else None
    if fixed is None:
        length = add(aten.sym_size.int, indexing.tensor, indexing.dim)
    lowest = add(aten.add.Tensor, indices, length) if indexing.wrap else indices
    inside = add(
        aten.logical_and.default,
        add(aten.ge.Scalar, lowest, 0),
        add(aten.lt.Scalar, indices, length),
    )
    check = add(aten._assert_async.msg, add(aten.all.default, inside), _message([fixed]))
    check.meta["length"] = fixed


def _message(lengths: Sequence[int | None]) -> str:
    sizes = dict.fromkeys(lengths)
    # On a GPU, torch takes a message of under 256 bytes.
    named = None not in sizes and len(sizes) <= 8
    where = f" for a dim of size {' or '.join(map(str, sizes))}" if named else ""
    return f"an index is out of range{where}"
