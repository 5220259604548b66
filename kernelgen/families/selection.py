"""The family of top-k and sampling: it takes each such fold out of a computation.

The pointwise work before a selection is done inside its kernels. Its results go straight to the
outputs that are nothing else, and by way of a temporary to whatever remains, which is planned anew.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from truefold.kernelgen.emit import sample_kernel
from truefold.kernelgen.emit.expanding import flags_in_force
from truefold.kernelgen.families import top_k
from truefold.kernelgen.families.chaining import chained
from truefold.kernelgen.families.launches import Plan, launch_of
from truefold.kernelgen.families.top_k import Slots, Writes
from truefold.kernelgen.ir.computation import Axes, Computation, Store, roots_of
from truefold.kernelgen.ir.expression import Node, substitute, walk
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.monoids import fields_of
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.selection import TopK, is_selection
from truefold.kernelgen.ir.stages import is_parallel
from truefold.kernelgen.tiling import selection as tiles
from truefold.kernelgen.tiling.layout import lay_out
from truefold.kernelgen.tiling.operands import spec_of

Planner = Callable[[Computation], Plan]


def plan(computation: Computation, planner: Planner) -> Plan | None:
    """The plan, if there is a selection. `planner` makes those of the other parts."""
    if not (folds := _selections(computation.stores)):
        return None
    cutter = _Cutter(computation, planner)
    while found := _selections(cutter.stores):
        cutter.take(found)
    whole = chained(dataclasses.replace(computation, zeroed=[]), cutter.finished())
    schedule = "top_k" if isinstance(folds[0].detail.reduction, TopK) else "sample"
    return dataclasses.replace(whole, schedule=schedule)


class _Cutter:
    def __init__(self, computation: Computation, planner: Planner) -> None:
        self._whole, self._planner = computation.blank(), planner
        self._whole.outputs, self._zeroed = list(computation.outputs), computation.zeroed
        self._plans: list[Plan] = []
        self.stores = list(computation.stores)

    def take(self, folds: Sequence[Node]) -> None:
        """Plans the first of `folds`, or the other folds that it needs before it can be."""
        fold, whole = folds[0], self._whole
        reduction, operands = fold.detail.reduction, _operands(fold)
        k = reduction.k if isinstance(reduction, TopK) else 1
        # These differ only in the rank that they read.
        alike = [
            each for each in folds if (each.detail, _operands(each)) == (fold.detail, operands)
        ]
        under = whole.axes_under(operands)
        space = self._over(
            frozenset[int]().union(*map(under.__getitem__, operands)), fold.detail.axes
        )
        fields = [
            each for each in walk(operands, lambda n: n.op is not Op.FIELD) if each.op is Op.FIELD
        ]
        in_groups = isinstance(reduction, TopK) and top_k.group_size(space, k)
        if fields and (in_groups or not self._can_fold_inside(alike, fields)):
            self._hoist(fields)
        elif isinstance(reduction, TopK):
            writes = self._results(space, alike, k, operands)
            self._plans += top_k.plans(space, reduction, operands[0], writes)
        else:
            self._plans.append(
                _sampling(space, fold, self._results(space, alike, k, fields_of(fold)))
            )

    def finished(self) -> list[Plan]:
        """All the plans, with that of the stores that remain."""
        if not self.stores:
            return self._plans
        rest = dataclasses.replace(self._remaining(self.stores), zeroed=self._zeroed)
        return [*self._plans, self._planner(rest)]

    def _can_fold_inside(self, alike: Sequence[Node], fields: Sequence[Node]) -> bool:
        """Not if another kernel needs the same folds: in another order, a sum would differ."""
        folds = {each.args[0] for each in walk(fields) if each.op is Op.FIELD}
        ranks = [arg for fold in alike for arg in fold.args[len(_operands(fold)) :]]
        outside = walk([*roots_of(self.stores), *ranks], lambda each: each not in alike)
        axes = alike[0].detail.axes
        return folds.isdisjoint(outside) and all(
            is_parallel(f) and f.detail.axes == axes for f in folds
        )

    def _hoist(self, fields: Sequence[Node]) -> None:
        """Has an earlier kernel leave `fields` in temporaries, for all their readers."""
        whole, loads, stores = self._whole, {}, []
        for field in fields:
            store, loads[field] = whole.temporary(field)
            stores.append(store)
        self._plans.append(self._planner(self._remaining(stores)))
        self._replace(loads)

    def _results(
        self, space: Computation, alike: Sequence[Node], k: int, values: Sequence[Node]
    ) -> Writes:
        """Where a selection must write its two `values`. The stores then no longer hold it."""
        whole, writes = self._whole, []
        loads: dict[Node, Node] = {}
        for store in list(self.stores):
            if (direct := self._as_slots(store, space, alike, k)) is not None:
                writes.append((values[direct[0]], direct[1]))
                self.stores.remove(store)
        needed = set(walk(roots_of(self.stores)))
        for number, value in enumerate(values[:2]):
            if readers := [fold for fold in alike if fields_of(fold)[number] in needed]:
                writes.append((value, slots := Slots.temporary(space, k, value.dtype)))
                loads |= {fields_of(fold)[number]: _load(whole, slots, fold, k) for fold in readers}
        self._replace(loads)
        return writes

    def _as_slots(
        self, store: Store, space: Computation, alike: Sequence[Node], k: int
    ) -> tuple[int, Slots] | None:
        """Which field `store` writes, and where, if it writes every winner and computes nothing."""
        whole, field, access = self._whole, store.value, self._whole.accesses[store.access]
        assert access.buffer is not None
        dtype = whole.spec(access.buffer).dtype
        if field.op in (Op.CAST, Op.NARROW) and field.detail is dtype:
            field = field.args[0]  # The store does as much.
        if field.op is not Op.FIELD or field.args[0] not in alike or store.address_nodes:
            return None
        cleared = any(region.buffer == access.buffer for region in self._zeroed)
        if store.accumulate or cleared or access.buffer < len(whole.inputs):
            return None
        rows, along = space.real(space.kept), whole.real(whole.store_axes(store))
        strides, step = tuple(s if a in rows else 0 for a, s in enumerate(access.strides)), 1
        if k > 1:
            if len(along - rows) != 1:
                return None
            (axis,) = along - rows
            every_rank = Row(whole, (axis,)).position()
            if field.args[0].args[2] is not every_rank or not whole.known(whole.sizes[axis] == k):
                return None
            along, step = along - {axis}, access.strides[axis]
        return (
            (field.detail, Slots(access.buffer, strides, step, access.offset))
            if along == rows
            else None
        )

    def _replace(self, nodes: Mapping[Node, Node]) -> None:
        roots = roots_of(self.stores)
        found = dict(zip(roots, substitute(roots, nodes), strict=True))
        self.stores = [each.mapped(found.__getitem__) for each in self.stores]

    def _remaining(self, stores: list[Store]) -> Computation:
        """A computation of `stores`, over only the axes that they have."""
        whole, under = self._whole, self._whole.axes_under(roots_of(stores))
        folded = [each.detail.axes for each in under if each.op is Op.FOLD]
        axes = frozenset[int]().union(*under.values(), *map(whole.store_axes, stores), *folded)
        parallel = (each.detail.axes for each in under if is_parallel(each))
        reduced = whole.reduced if axes.issuperset(whole.reduced) else next(parallel, ())
        serial = whole.serial if whole.serial in axes else None
        return dataclasses.replace(
            self._over(axes, frozenset(reduced)), serial=serial, stores=stores
        )

    def _over(self, axes: Axes, reduced: Axes) -> Computation:
        whole = self._whole
        sizes = tuple(n if axis in axes else 1 for axis, n in enumerate(whole.sizes))
        return dataclasses.replace(
            whole, sizes=sizes, reduced=tuple(sorted(reduced)), serial=None, stores=[]
        )


def _selections(stores: Sequence[Store]) -> list[Node]:
    """Each comes after any that it needs."""
    return list(filter(is_selection, walk(roots_of(stores))))


def _operands(fold: Node) -> Sequence[Node]:
    """What decides the winners, which leaves out top-k's rank."""
    return fold.args[:2] if isinstance(fold.detail.reduction, TopK) else fold.args


def _load(whole: Computation, slots: Slots, fold: Node, k: int) -> Node:
    """What `fold` gives, from the slots that have been filled."""
    if k == 1:
        return whole.load(slots.buffer, slots.strides)
    rank = fold.args[2]
    if rank.op is Op.IOTA:
        access = whole.accesses[rank.detail]
        if whole.known(access.offset >= 0) and whole.known(
            whole.span(access.strides, access.offset) < k
        ):
            strides = [a + b for a, b in zip(slots.strides, access.strides, strict=True)]
            return whole.load(slots.buffer, strides, access.offset)
    inside = (rank >= 0) & (rank < whole.number(k, rank.dtype))
    return whole.load(slots.buffer, slots.strides, only_if=inside, plus=rank)


def _sampling(space: Computation, draw: Node, writes: Writes) -> Plan:
    for value, slots in writes:
        space.write(slots.buffer, value, slots.strides, slots.offset)
    layout = lay_out(space)
    tile = tiles.drawing(layout)
    spec = spec_of(space, layout, tile, flags_in_force())
    kernel = sample_kernel.generate(spec, draw, tiles.depth(layout, tile))
    return top_k.single(space, launch_of(kernel, (layout.rows, 1, 1), space, layout, {}))
