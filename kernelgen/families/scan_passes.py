"""Cuts a computation into passes that only scan, and passes that have no scan.

A scan kernel runs along one set of axes in one direction, and folds nothing. What it needs of a
fold or of another kind of scan, an earlier pass leaves in a temporary: a softmax's peak and sum
before its cumsum, say. So does it leave what a fold needs of it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from truefold.kernelgen.ir.computation import Axes, Computation, Store
from truefold.kernelgen.ir.expression import Node, substitute, walk
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.scans import is_scan


class _Way(NamedTuple):
    """Scans that share one can share a kernel. Their index says how their axes are ordered."""

    axes: Axes
    index: Node  # type: ignore[assignment]
    reverse: bool


class _Pass(NamedTuple):
    """Passes of one level need only those of lower levels. One with no `way` has no scan."""

    level: int
    way: _Way | None = None
    axes: Axes = frozenset()


def split(computation: Computation) -> list[Computation]:
    """The passes, in order. They share its buffers, and have the temporaries as further outputs."""
    whole = computation.blank()
    whole.outputs = list(computation.outputs)
    cutter, rest = _Cutter(whole, {region.buffer for region in computation.zeroed}), []
    for store in computation.stores:
        if cutter.way_of(store):
            cutter.place(store)
        else:
            rest.append(store)
    rest = [cutter.without_foreign(store, None)[0] for store in rest if not cutter.joins(store)]
    last = dataclasses.replace(whole, stores=rest, zeroed=computation.zeroed)
    return [*cutter.passes(), *([last] if rest else [])]


class _Cutter:
    def __init__(self, whole: Computation, zeroed: set[int]) -> None:
        self._whole, self._zeroed = whole, zeroed
        self._stores: dict[_Pass, list[Store]] = {}
        # For each field in a temporary: its load, and the level of the pass that stores it.
        self._stored: dict[Node, tuple[Node, int]] = {}

    def way_of(self, store: Store) -> _Way | None:
        """That of a scan in whose kernel `store` can be made."""
        outermost = walk(store.nodes, lambda each: each.op not in (Op.FOLD, Op.SCAN))
        ways = [_way(each) for each in outermost if is_scan(each)]
        return ways[-1] if ways and self._is_plain(store) else None

    def place(self, store: Store) -> int:
        """Puts `store` in a pass, after what it needs, and returns that pass's level."""
        way, axes = self.way_of(store), self._axes(store)
        store, level = self.without_foreign(store, way)
        self._stores.setdefault(_Pass(level, way, axes) if way else _Pass(level), []).append(store)
        return level

    def joins(self, store: Store) -> bool:
        """Puts pointwise work in a scan's pass over the same elements, if there is one."""
        if self._is_plain(store) and not any(each.op is Op.FIELD for each in walk(store.nodes)):
            for each, stores in self._stores.items():
                if each.way and each.axes == self._axes(store):
                    stores.append(store)
                    return True
        return False

    def without_foreign(self, store: Store, way: _Way | None) -> tuple[Store, int]:
        """`store`, loading what a pass of this `way` cannot compute, and its earliest level."""
        loads = {field: self._load(field) for field in _foreign(store.nodes, way)}
        in_place = {field: load for field, (load, _) in loads.items()}
        level = max((level + 1 for _, level in loads.values()), default=0)
        return store.mapped(lambda value: substitute([value], in_place)[0]), level

    def passes(self) -> list[Computation]:
        whole, found = self._whole, []
        for each in sorted(self._stores, key=lambda each: each.level):
            part = dataclasses.replace(whole, stores=self._stores[each])
            if each.way:
                sizes = tuple(n if axis in each.axes else 1 for axis, n in enumerate(whole.sizes))
                reduced = tuple(sorted(each.way.axes))
                part = dataclasses.replace(part, sizes=sizes, reduced=reduced, serial=None)
            found.append(part)
        return found

    def _axes(self, store: Store) -> Axes:
        return self._whole.real(self._whole.store_axes(store))

    def _is_plain(self, store: Store) -> bool:
        """Whether it may be made in any pass. A write to an input must wait for all its readers."""
        buffer = self._whole.accesses[store.access].buffer or 0
        fresh = buffer >= len(self._whole.inputs) and buffer not in self._zeroed
        return fresh and not store.accumulate

    def _load(self, field: Node) -> tuple[Node, int]:
        if field not in self._stored:
            store, load = self._whole.temporary(field)
            self._stored[field] = load, self.place(store)
        return self._stored[field]


def _way(scan: Node) -> _Way:
    return _Way(scan.detail.axes, scan.args[-1], scan.detail.reverse)


def _foreign(roots: Sequence[Node], way: _Way | None) -> list[Node]:
    """The outermost fields under `roots` that a pass of this `way` cannot compute."""

    def is_foreign(value: Node) -> bool:
        if value.op is not Op.FIELD:
            return False
        return _way(value.args[0]) != way if is_scan(value.args[0]) else way is not None

    return list(filter(is_foreign, walk(roots, lambda each: not is_foreign(each))))
