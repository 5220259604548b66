"""Rewrites for a mixture of experts, which sorts its tokens by expert and then sorts them back."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import export
from truefold.compat.torch_internals.graphs.export import shape_key

aten = torch.ops.aten

_SORTS = (aten.sort.default, aten.sort.stable)
_SCATTERS = (aten.index_put.default, aten.index_add.default, aten.index_copy.default)
_GATHERS = (aten.index.Tensor, aten.index_select.default)
_MOST_ROWS = 8


def gather_by_inverse(graph: Graph) -> None:
    """Makes a scatter by a sort's order a gather, which fuses and needs no second sort.

    `base[order // k] += x` is `base + x[inverse].view(-1, k, ...).sum(1)`.
    """
    inverses: dict[Node, Node | None] = {
        result: None
        for sort in editing.calls(graph, *_SORTS)
        for result in sort.users
        if result.args[1] == 1 and result.meta["val"].dim() == 1
    }
    for node in editing.calls(graph, *_SCATTERS) if inverses else ():
        if (scatter := _along_rows(node)) is None:
            continue
        base, index, source, adds = scatter
        order, repeats = _undivided(index)
        if order not in inverses or not (adds or repeats == 1):
            continue
        if shape_key(source) != (*shape_key(order), *shape_key(base)[1:]) or not _covers(
            base, order, repeats
        ):
            continue
        if not adds and editing.counts_up(source):
            inverses[node], inverses[order] = order, inverses[order] or node
            continue
        inverse = inverses[order] = inverses[order] or _inverse(node, order)
        result = editing.insert(node, aten.index_select.default, source, 0, inverse)
        if repeats > 1:
            rest = [editing.size(node, base, dim) for dim in range(1, len(shape_key(base)))]
            grouped = editing.insert(node, aten.view.default, result, [-1, repeats, *rest])
            result = editing.insert(node, aten.sum.dim_IntList, grouped, [1])
        if adds:
            result = editing.insert(node, aten.add.Tensor, base, result)
        editing.replace(node, editing.laid_like(node, result))


def add_gathered_rows(graph: Graph) -> None:
    """Writes out a sum of a few gathered rows, so that it can share a kernel with a norm."""
    for node in editing.calls(graph, aten.sum.dim_IntList):
        given, result = export.named_arguments(node), node.meta["val"]
        rows, dims = given["self"], given["dim"] or []
        if editing.base_of(rows).target not in _GATHERS or len(dims) != 1 or given["keepdim"]:
            continue
        (dim,) = dims
        count, is_last = rows.meta["val"].shape[dim], dim in (-1, result.dim())
        if is_last or not isinstance(count, int) or not 1 <= count <= _MOST_ROWS:
            continue
        if not result.is_floating_point() or result.dtype is not rows.meta["val"].dtype:
            continue
        add, wide = (
            functools.partial(editing.insert, node),
            torch.promote_types(result.dtype, torch.float32),
        )
        total: Any = 0  # As torch's sum does, it makes +0.0 of -0.0.
        for index in range(count):
            row = add(aten._to_copy.default, add(aten.select.int, rows, dim, index), dtype=wide)
            total = add(aten.add.Tensor, row, total)
        narrow = add(aten._to_copy.default, total, dtype=result.dtype)
        editing.replace(node, editing.laid_like(node, narrow))


def _along_rows(node: Node) -> tuple[Node, Node, Node, bool] | None:
    """The base, the index, the source, and whether it adds. None unless it scatters whole rows."""
    given = export.named_arguments(node)
    if node.target is aten.index_put.default:
        (index, *others), source, adds = given["indices"], given["values"], given["accumulate"]
        plain = index is not None and not others
    else:
        index, source, adds = given["index"], given["source"], "alpha" in given
        plain = given["dim"] == 0 and given.get("alpha", 1) == 1
    alike = source.meta["val"].dtype is node.meta["val"].dtype
    summable = not adds or node.meta["val"].is_floating_point()
    return (given["self"], index, source, adds) if plain and alike and summable else None


def _undivided(index: Node) -> tuple[Any, int]:
    """`order` and `k`, for an index that is `order // k`."""
    divides = index.target is aten.floor_divide.default or (
        index.target is aten.div.Tensor_mode and index.kwargs.get("rounding_mode")
    )
    if divides and isinstance(divisor := index.args[1], int) and divisor > 0:
        return index.args[0], divisor
    return index, 1


def _covers(base: Node, order: Node, repeats: int) -> bool:
    rows = base.meta["val"].shape[0]
    return bool(export.size_key(rows * repeats) == shape_key(order)[0])


def _inverse(before: Node, order: Node) -> Node:
    options = {"device": order.meta["val"].device}
    places = editing.insert(before, aten.arange.default, editing.size(before, order, 0), **options)
    empty = editing.insert(before, aten.empty_like.default, order)
    return editing.insert(before, aten.index_put.default, empty, [order], places)
