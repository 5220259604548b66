"""Where each value of a graph lies in memory. A view is only an offset and strides."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch.fx import Graph, Node

from truefold import symshape
from truefold.backends.compiler.graph import normalize
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.compat.torch_internals.graphs import export
from truefold.symshape import known_true

aten = torch.ops.aten

_RESHAPES = ("reshape", "reshape_as", "flatten", "unflatten", "ravel", "unsqueeze", "squeeze")
_EXPANDS = ("expand", "expand_as", "broadcast_to")
_SPLITS = ("split", "split_with_sizes", "chunk", "unbind")


@dataclass(frozen=True, eq=False)
class Layout:
    """A walk over the memory of `root`, in elements. The numbers are ints and SymInts."""

    root: Node
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0


class Layouts(dict[Node, Layout]):
    """The layout of each tensor on `device` whose sizes follow from the inputs'.

    A value that is no view is dense, mostly with its dims in the order that export saw. A kernel
    writes it so. Of an input or an ATen result that is a guess, which `conform` makes true.
    Where a reshape cannot be a view, a copy is put into the graph.

    Attributes:
        requires: Conditions under which the sizes that export recorded are right. It reasons
            as though no size were 0 or 1.
    """

    def __init__(self, graph: Graph, sizes: Sizes, device: torch.device) -> None:
        super().__init__()
        self._sizes = sizes
        self.requires: list[Any] = []
        for node in list(graph.nodes):
            value = node.meta.get("val")
            if not isinstance(value, torch.Tensor) or value.device != device:
                continue
            if (shape := sizes.shape(value)) is not None and value.layout == torch.strided:
                self[node] = self._view(node, shape) or self._dense(node, shape)

    def is_view(self, node: Node) -> bool:
        """Whether `node` is a view with a layout, or a split into such views."""
        if node in self:
            return self[node].root is not node
        return export.base_name(node.target) in _SPLITS and all(map(self.is_view, node.users))

    def _dense(self, node: Node, shape: tuple[Any, ...], order: Sequence[int] = ()) -> Layout:
        return Layout(node, shape, dense_strides(shape, order or self._order(node, len(shape))))

    def _order(self, node: Node, rank: int) -> Sequence[int]:
        if node.op == "get_attr":
            return range(rank)  # A weight has been made contiguous.
        # Attention's result follows its query, whatever kernel export took it to use.
        attention = node.target is aten.scaled_dot_product_attention.default
        query = self._of(node.args[0]) if attention else None
        if query is not None and len(query.sizes) == rank:
            return self._sizes.dim_order(query.strides)
        return self._sizes.dim_order([self._sizes.convert(s) for s in node.meta["val"].stride()])

    def _view(self, node: Node, shape: tuple[Any, ...]) -> Layout | None:
        if node.target is operator.getitem:
            return self._piece(node, shape)
        name = export.base_name(node.target)
        if node.meta.get("keeps_storage"):
            return None
        if not name or not node.args or (source := self._of(node.args[0])) is None:
            return None
        values = export.named_arguments(node)
        if name in _RESHAPES or name == "contiguous":
            return self._reshaped(node, source, shape, values)
        if name in _EXPANDS:
            kept = zip(source.sizes, source.strides, strict=True)
            strides = [0 if known_true(size == 1) else stride for size, stride in kept]
            pairs = zip(reversed(source.sizes), reversed(shape), strict=False)
            self.requires += [own == whole for own, whole in pairs if not known_true(own == 1)]
            leading = (0,) * (len(shape) - len(strides))
            return replace(source, sizes=shape, strides=(*leading, *strides))
        if (order := _permutation(name, values, len(shape))) is not None:
            return replace(source, sizes=shape, strides=tuple(source.strides[d] for d in order))
        if node.target in (aten.slice.Tensor, aten.select.int):
            return self._sliced(source, shape, values)
        return None

    def _of(self, argument: object) -> Layout | None:
        return self.get(argument) if isinstance(argument, Node) else None

    def _reshaped(
        self, node: Node, source: Layout, shape: tuple[Any, ...], values: dict[str, Any]
    ) -> Layout | None:
        if node.target is aten.contiguous.default:
            wanted = self._dense(node, shape)
            pairs = zip(shape, source.strides, wanted.strides, strict=True)
            if all(known_true(size == 1) or known_true(a == b) for size, a, b in pairs):
                return replace(source, sizes=shape)
            node.target = aten.clone.default
            node.kwargs = {"memory_format": torch.contiguous_format, **node.kwargs}
            return None
        if export.base_name(node.target) == "squeeze" and source.sizes:
            dims = values.get("dim", range(len(source.sizes)))
            sizes = [source.sizes[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
            self.requires += [size != 1 for size in sizes if not isinstance(size, int)]
        if (strides := _view_strides(source, shape)) is None:
            original = node.all_input_nodes[0]
            copy = normalize.insert_copy(node, original, memory_format=torch.contiguous_format)
            node.update_arg(0, copy)
            source = self[copy] = self._dense(copy, source.sizes, range(len(source.sizes)))
            strides = dense_strides(shape, range(len(shape)))
        self.requires.append(math.prod(source.sizes) == math.prod(shape))
        return replace(source, sizes=shape, strides=strides)

    def _sliced(
        self, source: Layout, shape: tuple[Any, ...], values: dict[str, Any]
    ) -> Layout | None:
        dim = values["dim"] % len(source.sizes)
        size, strides = source.sizes[dim], list(source.strides)
        defaults = {"index": 0, "start": 0, "end": size, "step": 1}
        given = {key: values.get(key) for key in defaults}
        index, start, end, step = (
            defaults[key] if value is None else self._sizes.of(value)
            for key, value in given.items()
        )
        if any(number is None for number in (index, start, end, step)):
            return None
        if given["index"] is not None:
            start = _from_front(index, size)
            self.requires += [start >= 0, start < size]
            del strides[dim]
        else:
            start, end = (_clamp(_from_front(each, size), size) for each in (start, end))
            self.requires.append(
                (symshape.sym_max(end - start, 0) + step - 1) // step == shape[dim]
            )
            strides[dim] *= step
        offset = source.offset + start * source.strides[dim]
        return Layout(source.root, shape, tuple(strides), offset)

    def _piece(self, node: Node, shape: tuple[Any, ...]) -> Layout | None:
        """One result of a split, along a dim whose size is fixed."""
        split, index = node.all_input_nodes[0], cast(int, node.args[1])
        name = export.base_name(split.target)
        if name not in _SPLITS or (source := self._of(split.args[0])) is None:
            return None
        dim = export.named_arguments(split)["dim"] % len(source.sizes)
        lengths = [1 if name == "unbind" else piece.shape[dim] for piece in split.meta["val"]]
        if not all(isinstance(n, int) for n in (source.sizes[dim], index, *lengths)):
            return None
        strides = [s for d, s in enumerate(source.strides) if d != dim or name != "unbind"]
        offset = source.offset + sum(lengths[:index]) * source.strides[dim]
        return Layout(source.root, shape, tuple(strides), offset)


def dense_strides(sizes: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    """The strides of a dense tensor whose dims lie in `order`, outermost first."""
    strides, step = {}, 1
    for dim in reversed(order):
        strides[dim], step = step, step * sizes[dim]
    return tuple(strides[dim] for dim in range(len(sizes)))


def _from_front(index: Any, size: Any) -> Any:
    if known_true(index >= 0):
        return index
    return index + size * (1 if known_true(index < 0) else symshape.sym_int(index < 0))


def _clamp(index: Any, size: Any) -> Any:
    if isinstance(index, int) and index >= 2**62:
        return size
    return symshape.sym_min(symshape.sym_max(index, 0), size)


def _permutation(name: str, values: dict[str, Any], rank: int) -> list[int] | None:
    order = list(range(rank))
    if name == "permute":
        return [dim % rank for dim in values["dims"]]
    if name in ("t", "numpy_T"):
        return order[::-1]
    if name not in ("transpose", "mT") or not rank:
        return None
    a, b = values.get("dim0", -2), values.get("dim1", -1)
    order[a], order[b] = order[b], order[a]
    return order


def _view_strides(source: Layout, shape: Sequence[Any]) -> tuple[Any, ...] | None:
    """The strides of `source` seen as `shape`, if that is a view at every size."""
    runs: list[list[Any]] = []  # Stretches that are evenly spaced, innermost first: size, stride.
    for size, stride in reversed(list(zip(source.sizes, source.strides, strict=True))):
        if known_true(size == 1):
            continue
        if runs and known_true(stride == runs[-1][0] * runs[-1][1]):
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    strides, covered = [], 1
    for size in reversed(shape):
        if not runs and not known_true(size == 1):
            return None
        strides.append(runs[0][1] * covered if runs else 1)
        covered *= size
        if runs and known_true(covered == runs[0][0]):
            del runs[0]
            covered = 1
    return None if runs else tuple(reversed(strides))
