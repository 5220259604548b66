"""Cuts a computation into passes, each of which one kernel can do.

A kernel folds over one set of axes, and stores a value for each row or for each element. What a
pass needs of a fold over other axes, an earlier pass leaves in a temporary: a loss for each row
before the mean over rows, say. Passes also clear what a scatter will not reach.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from truefold.kernelgen.ir.computation import (
    Axes,
    Computation,
    Region,
    Store,
    roots_of,
)
from truefold.kernelgen.ir.expression import COMPUTE_TYPES, Node, const, substitute, walk
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.stages import is_parallel, is_serial


class _Pass(NamedTuple):
    """Passes of one level need only those of lower levels."""

    level: int
    kept: Axes
    reduced: Axes


def split(computation: Computation) -> list[Computation]:
    """The passes, in order. They share its buffers, and have the temporaries as further outputs."""
    whole = computation.blank()
    whole.outputs = list(computation.outputs)
    stores, zeroed, finishing = list(computation.stores), list(computation.zeroed), []
    for region in computation.zeroed:
        if _adds_narrowly(whole, stores, region.buffer):
            wide = _widen(whole, stores, zeroed, region.buffer)
            finishing.append((wide, region.buffer))
    cutter = _Cutter(whole)
    for store in stores:
        cutter.place(store)
    return [
        *(_fill(whole, region) for region in zeroed),
        *cutter.passes(),
        *(_copy(whole, *pair) for pair in finishing),
    ]


class _Cutter:
    def __init__(self, whole: Computation) -> None:
        self._whole, self._row = whole, whole.real(whole.reduced)
        self._stores: dict[_Pass, list[Store]] = {}
        # For each value in a temporary: its load, and the level of the pass that stores it.
        self._stored: dict[Node, tuple[Node, int]] = {}

    def place(self, store: Store) -> int:
        """Puts `store` in a pass, after what it needs, and returns that pass's level."""
        whole = self._whole
        axes = whole.real(whole.store_axes(store))
        folded = [whole.real(each.detail.axes) for each in _outermost_folds(store.nodes)]
        fitting = [each for each in folded if each <= axes or not each & axes]
        reduced = self._row if self._row in fitting else next(iter(fitting), frozenset[int]())
        if not fitting and axes - self._row == whole.real(whole.kept):
            reduced = self._row if self._row <= axes or not self._row & axes else reduced
        foreign = self._foreign(store.nodes, reduced if fitting else None)
        loads = {each: self._load(each) for each in foreign}
        level = max((level + 1 for _, level in loads.values()), default=0)
        in_place = {each: load for each, (load, _) in loads.items()}
        store = store.mapped(lambda value: substitute([value], in_place)[0])
        self._stores.setdefault(_Pass(level, axes - reduced, reduced), []).append(store)
        return level

    def passes(self) -> list[Computation]:
        whole, found = self._whole, []
        for each in sorted(self._stores, key=lambda each: each.level):
            stores, axes = self._stores[each], each.kept | each.reduced
            serial = whole.serial if any(map(is_serial, walk(roots_of(stores)))) else None
            sizes = tuple(n if a in axes or a == serial else 1 for a, n in enumerate(whole.sizes))
            reduced = tuple(sorted(each.reduced))
            found.append(
                dataclasses.replace(
                    whole, sizes=sizes, reduced=reduced, serial=serial, stores=stores
                )
            )
        return found

    def _foreign(self, roots: Sequence[Node], reduced: Axes | None) -> list[Node]:
        """The largest values under `roots` that come of other folds, and are no larger."""
        whole, axes = self._whole, self._whole.axes_under(roots)
        folded: dict[Node, frozenset[Axes]] = {}
        for each in axes:
            own = [frozenset([whole.real(each.detail.axes)])] if is_parallel(each) else None
            folded[each] = frozenset[Axes]().union(*(own or (folded[arg] for arg in each.args)))

        def is_foreign(value: Node) -> bool:
            others = folded[value] and reduced not in folded[value] and value.op is not Op.FOLD
            varies = whole.serial in axes[value] or any(
                axes[value] & each for each in folded[value]
            )
            return bool(others) and not varies

        return [each for each in walk(roots, lambda n: not is_foreign(n)) if is_foreign(each)]

    def _load(self, value: Node) -> tuple[Node, int]:
        if value not in self._stored:
            store, load = self._whole.temporary(value)
            self._stored[value] = load, self.place(store)
        return self._stored[value]


def _outermost_folds(roots: Sequence[Node]) -> list[Node]:
    return list(filter(is_parallel, walk(roots, lambda each: not is_parallel(each))))


def _adds_narrowly(whole: Computation, stores: Sequence[Store], buffer: int) -> bool:
    dtype = whole.spec(buffer).dtype
    adds = (each for each in stores if each.accumulate)
    return COMPUTE_TYPES[dtype] is not dtype and any(
        whole.accesses[each.access].buffer == buffer for each in adds
    )


def _widen(whole: Computation, stores: list[Store], zeroed: list[Region], buffer: int) -> int:
    """Has the sums for a narrow output made in a temporary, since each addition would round."""
    spec = whole.spec(buffer)
    wide = whole.add_output(spec._replace(dtype=COMPUTE_TYPES[spec.dtype]))
    zeroed[:] = [each._replace(buffer=wide) if each.buffer == buffer else each for each in zeroed]
    for number, store in enumerate(stores):
        if (access := whole.accesses[store.access]).buffer == buffer:
            moved = whole.access(wide, access.strides, access.offset)
            stores[number] = dataclasses.replace(store, access=moved)
    return wide


def _pointwise(whole: Computation, title: str, sizes: tuple[int, ...]) -> Computation:
    return Computation(title, sizes, (), whole.inputs, known=whole.known, outputs=whole.outputs)


def _fill(whole: Computation, region: Region) -> Computation:
    spec, fill = whole.spec(region.buffer), _pointwise(whole, "zero", region.sizes)
    fill.write(region.buffer, const(0, COMPUTE_TYPES[spec.dtype]), spec.strides, region.offset)
    return fill


def _copy(whole: Computation, source: int, target: int) -> Computation:
    spec = whole.spec(target)
    copy = _pointwise(whole, "narrow", spec.sizes)
    copy.write(target, copy.load(source, spec.strides), spec.strides)
    return copy
