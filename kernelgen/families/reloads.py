"""Cuts a computation in two, so that the second part reads back what the first has stored.

Work that cannot share a kernel with a store would otherwise compute the stored value again, from
all of its inputs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from truefold.kernelgen.families.chaining import chained
from truefold.kernelgen.families.launches import Plan
from truefold.kernelgen.ir.computation import Computation, Store, roots_of
from truefold.kernelgen.ir.expression import Node, convert, substitute, walk
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.stages import is_parallel


def plan(
    computation: Computation, processors: int, make_plan: Callable[[Computation, int], Plan]
) -> Plan | None:
    """Takes a stored value that comes of folds over some axes, and is then folded over others.

    A norm's input gradient, summed over the batch for a position embedding, is one.
    """
    stores = computation.stores
    folds = list(filter(is_parallel, walk(roots_of(stores))))
    axes = {each: computation.real(each.detail.axes) for each in folds}
    if len(set(axes.values())) < 2 or computation.zeroed or computation.serial is not None:
        return None
    # The parts change the order of the stores, which must therefore not meet each other or a load.
    if not all(_is_alone(computation, each) for each in stores):
        return None
    whole = _copy(computation)
    for store in (each for each in stores if _can_be_read(whole, each)):
        value = store.value
        own = {axes[each] for each in walk([value]) if each in axes}
        outer = [each for each in folds if own and axes[each] not in own and value in walk([each])]
        if later := [each for each in stores if not set(outer).isdisjoint(walk(each.nodes))]:
            first = dataclasses.replace(whole, stores=[s for s in stores if s not in later])
            second = dataclasses.replace(
                whole,
                reduced=tuple(sorted(outer[0].detail.axes)),
                stores=_substituted(later, {value: _load(whole, store)}),
            )
            return chained(computation, [make_plan(each, processors) for each in (first, second)])
    return None


def between_sweeps(computation: Computation) -> tuple[Computation, Computation]:
    """One stage of folds with all that is made of them for a row, and then the elements' stores.

    An element that the folds compute anyway, such as a batch norm's masked gradient, is stored
    with them.
    """
    whole, row = _copy(computation), computation.real(computation.reduced)
    folded = set(walk(filter(is_parallel, walk(roots_of(whole.stores)))))
    early, late, loads = [], [], {}
    for store in whole.stores:
        if not whole.store_axes(store) & row:
            early.append(store)
        elif store.value in folded and _can_be_read(whole, store):
            early.append(store)
            loads[store.value] = _load(whole, store)
        else:
            late.append(store)
    axes = whole.axes_under(roots_of(late))
    for each in walk(roots_of(late), lambda value: bool(axes[value] & row)):
        if not axes[each] & row and any(map(is_parallel, walk([each]))):
            store, loads[each] = whole.temporary(each)
            early.append(store)
    return (
        dataclasses.replace(whole, stores=early),
        dataclasses.replace(whole, stores=_substituted(late, loads)),
    )


def _copy(computation: Computation) -> Computation:
    outputs, stores = list(computation.outputs), computation.stores
    return dataclasses.replace(computation.blank(), outputs=outputs, stores=stores)


def _buffer(computation: Computation, store: Store) -> int:
    buffer = computation.accesses[store.access].buffer
    assert buffer is not None
    return buffer


def _is_alone(computation: Computation, store: Store) -> bool:
    """Whether `store` is to an output that no other store writes."""
    buffer = _buffer(computation, store)
    written = [_buffer(computation, each) for each in computation.stores]
    return buffer >= len(computation.inputs) and written.count(buffer) == 1


def _can_be_read(computation: Computation, store: Store) -> bool:
    """Whether `store` keeps a computed value, at every point and with no rounding."""
    value, dtype = store.value, computation.spec(_buffer(computation, store)).dtype
    plain = not store.address_nodes and not store.accumulate and _is_alone(computation, store)
    computed = bool(value.args) and value.op is not Op.LOAD
    return plain and computed and convert(value, dtype) is value


def _load(computation: Computation, store: Store) -> Node:
    access = computation.accesses[store.access]
    return computation.load(_buffer(computation, store), access.strides, access.offset)


def _substituted(stores: Sequence[Store], loads: Mapping[Node, Node]) -> list[Store]:
    return [each.mapped(lambda value: substitute([value], loads)[0]) for each in stores]
