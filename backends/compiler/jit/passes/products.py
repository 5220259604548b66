"""Pads matrix products whose rows are not aligned, which tensor cores take at a crawl."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold.backends.compiler.jit.passes import editing
from truefold.compat.torch_internals.graphs import aot_autograd, export

aten = torch.ops.aten

_ALIGNMENT = 8  # Elements of 16 bits.
_WIDE, _WIDE_ALIGNMENT = 1024, 64
# A smaller product takes no longer than the launches that would pad it.
MIN_MULTIPLICATIONS = 1 << 30


def pad_odd_products(graph: Graph) -> None:
    """Zeros change no sum. A padding fuses with the kernel that makes its operand."""
    padded: dict[tuple[Node, int, int], Node] = {}
    for node in editing.calls(graph, aten.mm.default, aten.addmm.default):
        *biases, a, b = arguments = list[Any](node.args)
        if not any(extra := _padding(a.meta["val"], b.meta["val"])):
            continue
        rows, depth, columns = extra
        widths = [
            *(_of_bias(bias, rows, columns) for bias in biases),
            (rows, depth),
            (depth, columns),
        ]
        operands = [_pad(node, x, pair, padded) for x, pair in zip(arguments, widths, strict=True)]
        result = editing.insert(node, node.target, *operands, **node.kwargs)  # type: ignore[arg-type]
        for dim, count in enumerate((rows, columns)):
            if count:
                result = editing.insert(node, aten.slice.Tensor, result, dim, 0, -count)
        if columns:
            dense = {"memory_format": torch.contiguous_format}
            result = editing.insert(node, aten.clone.default, result, **dense)
        editing.replace(node, result)


def _padding(a: torch.Tensor, b: torch.Tensor) -> tuple[int, int, int]:
    """What to add to the rows, the depth and the columns. Only contiguous dims matter."""
    sizes = (*a.shape, b.shape[1])
    if a.element_size() != 2 or math.prod(map(aot_autograd.typical, sizes)) < MIN_MULTIPLICATIONS:
        return 0, 0, 0
    by_rows = [export.size_key(x.stride(1)) == 1 for x in (a, b)]
    contiguous = (not by_rows[0], by_rows[0] or not by_rows[1], True)
    rows, depth, columns = (
        -size % (_WIDE_ALIGNMENT if size > _WIDE else _ALIGNMENT)
        if matters and isinstance(size, int) and size % _ALIGNMENT and size > 1
        else 0
        for size, matters in zip(sizes, contiguous, strict=True)
    )
    return rows, depth, columns


def _of_bias(bias: Node, rows: int, columns: int) -> tuple[int, int]:
    sizes = [1, 1, *export.shape_key(bias)]
    return rows * (sizes[-2] != 1), columns * (sizes[-1] != 1)


def _pad(
    before: Node, x: Node, widths: tuple[int, int], padded: dict[tuple[Node, int, int], Node]
) -> Node:
    """A transposed operand is padded under its view, so that several products share the copy."""
    if not any(widths):
        return x
    if x.target is aten.t.default and x.meta["val"].dim() == 2:
        under = _pad(before, x.all_input_nodes[0], widths[::-1], padded)
        return editing.insert(before, aten.t.default, under)
    if (key := (x, *widths)) not in padded:
        ends = [0, widths[1], 0, widths[0]][: 2 * x.meta["val"].dim()]
        padded[key] = editing.insert(before, aten.constant_pad_nd.default, x, ends)
    return padded[key]
