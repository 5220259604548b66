"""Holds an optimizer's state, and knows whether anyone else has ever had it.

A kernel writes through raw addresses, so a step first checks that no tensor has moved or been
reshaped. Most of a parameter's tensors are state, and for a thousand small parameters checking
those takes longer than the kernel. But what the optimizer made and never handed out cannot have
changed. So the state is private until `expose` is first called, and is checked at every step from
then on, for good: nothing tells when the last outside reference is gone.

A checkpoint needs only the values. So `lend` gives it new dicts, of views whose storage cannot be
resized. Nothing that is done to those can replace, reshape, move or free a tensor of ours, and
the state stays private.

Frameworks also look at the state before there is any: Lightning does in every run. They then get
nothing but an empty dict, and a weak reference does tell when that is gone. See `reclaim`.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim import options
from truefold.optim.engine.operands import Operands, Scaling, Structure, gather
from truefold.optim.options import Group
from truefold.optim.rules.rule import Rule

States = defaultdict[Tensor, Any]


class _ShownEmpty(defaultdict[Tensor, Any]):
    """States that were empty when first shown. Unlike its base, it takes weak references."""

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, *super().__reduce__()[1:]


class _Gathered(NamedTuple):
    """The tensors of the last step, and the groups' parameters that they were gathered for.

    Attributes:
        token: See `Operands.private`.
        storages: Of the state. Its memory stays ours, even if a walk over the collector's objects
            finds a private tensor and points it elsewhere.
    """

    structure: Structure
    written: list[Tensor]
    token: object
    groups: list[list[Tensor]]
    stepped: list[Tensor]
    left_out: list[Tensor]
    storages: list[UntypedStorage]


class StateGuard:
    """An optimizer's state.

    Attributes:
        private: Nobody else has ever had its dicts or its tensors.
    """

    def __init__(self, states: States | None = None) -> None:
        """Starts empty and private, or with `states` that came from outside."""
        self._states: States = defaultdict(dict) if states is None else states
        self.private = states is None
        self._gathered: _Gathered | None = None
        # The storage of each view that was lent, and our tensor.
        self._loans: list[tuple[StorageWeakRef, Tensor]] = []

    def show(self) -> States:
        """As `expose`, but `reclaim` can undo it while there is no state."""
        if self.private and not self._states:
            self._states = _ShownEmpty(dict)
        return self.expose()

    def reclaim(self) -> None:
        """Starts afresh, in private, if the state was shown and is empty and nobody kept it."""
        if isinstance(self._states, _ShownEmpty) and not self._states:
            shown = weakref.ref(self._states)
            self._states = defaultdict(dict)
            if (kept := shown()) is None:
                self.private = True
            else:
                self._states = kept

    def expose(self) -> States:
        """The state, for anyone to keep and to do anything with."""
        self.private = False
        while self._loans:
            view, tensor = self._loans.pop()
            if not view.expired():
                # Resizing its storage would now leave a state dict dangling.
                tensor.data = internals.unresizable_view(tensor)
        return self.borrow()

    def lend(self) -> States:
        """The state, for anyone to keep, and to read and write its values."""
        if not (self.private and all(map(_is_plain, self._states, self._states.values()))):
            return self.expose()
        self._loans = [loan for loan in self._loans if not loan[0].expired()]
        lent: States = defaultdict(dict)
        for param, state in self._states.items():
            for key, tensor in state.items():
                view = lent[param][key] = internals.unresizable_view(tensor)
                self._loans.append((StorageWeakRef(view.untyped_storage()), tensor))
        return lent

    def note_step(self) -> None:
        """Tells autograd of a step, while it may have saved a view of private state."""
        while self._loans and self._loans[-1][0].expired():
            self._loans.pop()
        if self._loans and (last := self._gathered) is not None:
            internals.advance_versions(last.written[len(last.stepped) :])

    def borrow(self) -> States:
        """The state, for the optimizer to change before its next step, and to show to nobody."""
        self._gathered = None
        return self._states

    def replace(self, states: States) -> None:
        """Replaces the state with a new dict, of the tensors that it has and of new ones."""
        self.private = self.private or not any(self._states.values())
        self._gathered, self._states = None, states

    def operands(self, groups: list[Group], rules: list[Rule], scaling: Scaling) -> Operands | None:
        """As `gather`."""
        if (last := self._gathered) is not None and _still_holds(last, groups, rules):
            grads = [param.grad for param in last.stepped]
            values = list(map(options.values_of, groups, rules))
            return Operands(last.structure, last.written, grads, values, scaling, last.token)
        operands = gather(groups, rules, self.borrow(), scaling)
        if self.private and operands is not None:
            count, taking_part = len(operands.grads), set(operands.structure.positions)
            everyone = [param for group in groups for param in group["params"]]
            self._gathered = _Gathered(
                operands.structure,
                operands.written,
                object(),
                [list(group["params"]) for group in groups],
                operands.written[:count],
                [param for position, param in enumerate(everyone) if position not in taking_part],
                [x.untyped_storage() for x in operands.written[count:] if internals.is_ordinary(x)],
            )
        return operands


def _is_plain(param: object, state: dict[str, object]) -> bool:
    """Whether `state` is a parameter's, and has nothing but tensors that are plain memory."""
    return isinstance(param, Tensor) and all(
        isinstance(value, Tensor) and internals.is_ordinary(value) and not value.requires_grad
        for value in state.values()
    )


def _still_holds(last: _Gathered, groups: list[Group], rules: list[Rule]) -> bool:
    if list(map(options.config_of, groups, rules)) != last.structure.configs:
        return False
    for group, params in zip(groups, last.groups, strict=True):
        if len(group["params"]) != len(params) or not all(map(is_, group["params"], params)):
            return False
    return all(param.grad is None for param in last.left_out)
