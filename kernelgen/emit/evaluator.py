"""A computation's nodes at a place in a kernel. This is what fuses a prologue or an epilogue.

Each value is written once, at the outermost place at which it is the same: a row's mean outside
the loop over the row, and a scalar outside everything.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from truefold.kernelgen.emit import packing
from truefold.kernelgen.emit.addressing import ALWAYS, Addresser, Place, Reach
from truefold.kernelgen.emit.folding import Folder
from truefold.kernelgen.emit.triton_writer import Shape, shape_of
from truefold.kernelgen.ir.computation import Store, access_of, roots_of
from truefold.kernelgen.ir.expression import (
    Node,
    cast,
    const,
    group,
    rebuild,
    substitute,
    walk,
    where,
)
from truefold.kernelgen.ir.monoids import State
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.stages import is_parallel, is_serial


class Evaluator:
    """Turns nodes into expressions of a kernel's variables.

    Args:
        state_of: The state that a fold over the row has ended with.
    """

    def __init__(self, at: Addresser, folder: Folder, state_of: Callable[[Node], State]) -> None:
        self._at, self._writer, self._folder, self._state_of = at, at.writer, folder, state_of
        self._padding: dict[Node, Node] = {}
        self._policy = ""
        self.reach: dict[Node, Reach] = {}
        for each in walk(roots_of(at.spec.stores)):
            self.reach[each] = self._reach_of(each)

    def store_reach(self, store: Store) -> Reach:
        reaches = (self.reach[each] for each in store.address_nodes)
        return functools.reduce(Reach.__or__, reaches, self._at.reach(store.access))

    def prepare(self, values: Sequence[Node], eviction_policy: str = "") -> None:
        """Writes what a sweep over `values` needs and does not change."""
        nodes = walk(values, lambda each: not is_parallel(each))
        self._at.prepare(each.detail.access for each in nodes if each.op is Op.LOAD)
        self._policy = ""
        self._hoist(values, self._at.rows, Reach.LANE | Reach.SERIAL)
        self._policy = eviction_policy

    def value(self, root: Node, place: Place) -> Node:
        """`root` at `place`."""

        def pending(each: Node) -> bool:
            return each.op is not Op.FIELD and each not in self._home(each, place).values

        for each in walk([root], pending):
            home = self._home(each, place)
            if each not in home.values:
                home.values[each] = self._bound(
                    each, home, lambda a: self._home(a, place).values[a]
                )
        return self._home(root, place).values[root]

    def store(
        self, stores: Sequence[Store], places: Sequence[Place], only_if: Node = ALWAYS
    ) -> None:
        """Makes each store at each place."""
        # Every load comes first, since the compiler moves none past a store.
        bound = [
            (self._bound_store(store, place, only_if), place, self.store_reach(store))
            for place in places
            for store in stores
        ]
        for each in bound:
            self._at.store(*each)

    def lifted(self, fold: Node, block: Place) -> State:
        """The state of each element of `block`, and the identity in its padding."""
        reduction = fold.detail.reduction
        # With several reduced axes, an index in the padding may have overflowed.
        passengers = reduction.passengers if self._at.spec.reduced <= 1 else ()
        state = []
        for number, (arg, empty) in enumerate(zip(fold.args, reduction.identity, strict=True)):
            as_it_is = number in passengers or self._pad(arg, block, empty)
            value = self.value(arg, block)
            state.append(value if as_it_is else where(block.valid, value, empty))
        return tuple(state)

    def serial_folds(self, values: Sequence[Node], places: Sequence[Place]) -> None:
        """Writes one loop for all `places`, for each serial fold, so that they share its loads."""
        for each in walk(values, lambda each: each.op is not Op.FOLD):
            if is_serial(each) and self.reach[each] & Reach.LANE:
                self._serial(each, places)

    def _bound_store(self, store: Store, place: Place, only_if: Node) -> Store:
        return replace(
            store,
            value=self.value(store.value, place),
            only_if=only_if & self.value(store.only_if, place) if store.only_if else only_if,
            plus=store.plus and self.value(store.plus, place),
        )

    def _reach_of(self, value: Node) -> Reach:
        if is_parallel(value):
            return Reach.ROW
        reach = functools.reduce(Reach.__or__, (self.reach[arg] for arg in value.args), Reach.NONE)
        if (access := access_of(value)) is not None:
            reach |= self._at.reach(access)
        return reach & ~Reach.SERIAL if is_serial(value) else reach

    def _hoist(self, values: Sequence[Node], place: Place, changing: Reach) -> None:
        for each in walk(values, lambda each: bool(self.reach[each] & changing)):
            if not self.reach[each] & changing and not is_serial(each):
                self._home(each, place).values[each] = self._kept(self.value(each, place))

    def _kept(self, value: Node) -> Node:
        """`value` in a variable, but for a last rounding, which a store may do for it."""
        if value.op is not Op.NARROW:
            return self._writer.keep("fixed", value)
        kept = self._writer.keep("fixed", value.args[0])
        return rebuild(Op.NARROW, [kept], value.dtype, value.detail)

    def _home(self, value: Node, place: Place) -> Place:
        """The outermost place at which `value` is the same as at `place`."""
        outward = place.outward()
        return next((each for each in outward if self.reach[value] & each.level), outward[-1])

    def _bound(self, value: Node, place: Place, known: Callable[[Node], Node]) -> Node:
        if value.op is Op.FIELD:
            (folded,) = value.args
            if is_serial(folded):
                self._serial(folded, [place])
            state = place.values[folded].args if is_serial(folded) else self._state_of(folded)
            return state[int(value.detail)]
        args = [known(arg) for arg in value.args]
        if value.op is Op.NUMBER:
            return self._at.argument(("number", value.detail), "scalar", value.dtype)
        if value.op is Op.IOTA:
            return cast(self._at.offset(value.detail, place.outward()), value.dtype)
        if value.op is Op.LOAD:
            return self._load(value, place, args)
        inline_asm = "tl_inline_asm" in self._at.spec.flags
        if inline_asm and (packed := packing.packed(value, known)):
            return packed
        args = packing.uncontracted(value, args, inline_asm)
        return rebuild(value.op, args, value.dtype, value.detail)

    def _pad(self, value: Node, block: Place, identity: Node) -> bool:
        """Has the loads under `value` fill the padding, if that makes it the identity there.

        A load does so for free, where a select would cost an instruction for each element.
        """
        if block.valid is ALWAYS:
            return False
        nodes = walk([value], lambda each: each.op not in (Op.FIELD, Op.LOAD))
        loads = [each for each in nodes if each.op is Op.LOAD and self._home(each, block) is block]
        fills = {load: identity if load is value else const(0, load.dtype) for load in loads}
        if not fills or substitute([value], fills)[0] is not identity:
            return False
        for load, fill in fills.items():
            made = load in block.values and self._padding.get(block.values[load]) is not fill
            fits = (
                fill.value in (0, 1) or math.isinf(fill.value) or load.detail.dtype is torch.int32
            )
            if load.args or made or not fits:
                return False
        for load, fill in fills.items():
            if load not in block.values:
                block.values[load] = self._load(load, block, [], fill)
                self._padding[block.values[load]] = fill
        return True

    def _load(
        self, value: Node, place: Place, args: Sequence[Node], other: Node | None = None
    ) -> Node:
        reach = self.reach[value]
        policy = self._policy if reach == Reach.ROW | Reach.LANE else ""
        return self._at.load(value.detail.access, place, reach, *args, other=other, policy=policy)

    def _serial(self, folded: Node, places: Sequence[Place]) -> None:
        """One loop for all `places`, so that they share what they load."""
        places = [place for place in places if folded not in place.values]
        if not places:
            return
        runs = []
        for place in places:
            self._hoist(folded.args, place, Reach.SERIAL)
            shape = Shape(self._at.tile.rows) | shape_of(place.index)
            runs.append(self._folder.start(folded.detail.reduction, shape))
        size = self._at.argument(("size", -1), "inner_size", torch.int32)
        with self._writer.loop("inner", const(0, torch.int32), size) as counter:
            for place, so_far in zip(places, runs, strict=True):
                step = Place(Reach.SERIAL, cast(counter, self._at.index_dtype), outer=place)
                states = [so_far, self.lifted(folded, step)]
                self._folder.update(
                    so_far, self._folder.in_thread(folded.detail.reduction, states, True)
                )
                place.values[folded] = group(so_far)
