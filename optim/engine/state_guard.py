"""Holds an optimizer's state, and knows whether anyone else has ever had it.

A kernel writes through raw addresses, so a step first checks that no tensor has moved or been
reshaped. Most of a parameter's tensors are state, and for a thousand small parameters checking
those takes longer than the kernel. But what the optimizer made and never handed out cannot have
changed. So the state is private until `expose` is first called, and is checked at every step from
then on, for good: nothing tells when the last outside reference is gone.
"""

from __future__ import annotations

from collections import defaultdict
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim import options
from truefold.optim.engine.operands import Operands, Scaling, Structure, gather
from truefold.optim.options import Group
from truefold.optim.rules.rule import Rule

States = defaultdict[Tensor, Any]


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
    """An optimizer's state."""

    def __init__(self, states: States | None = None) -> None:
        """Starts empty and private, or with `states` that came from outside."""
        self._states: States = defaultdict(dict) if states is None else states
        self._private = states is None
        self._gathered: _Gathered | None = None

    def expose(self) -> States:
        """The state, for anyone to keep and to do anything with."""
        self._private = False
        return self.borrow()

    def borrow(self) -> States:
        """The state, for the optimizer to change before its next step, and to show to nobody."""
        self._gathered = None
        return self._states

    def replace(self, states: States) -> None:
        """Replaces the state with a new dict, of the tensors that it has and of new ones."""
        self._private = self._private or not any(self._states.values())
        self._gathered, self._states = None, states

    def operands(self, groups: list[Group], rules: list[Rule], scaling: Scaling) -> Operands | None:
        """As `gather`."""
        if (last := self._gathered) is not None and _still_holds(last, groups, rules):
            grads = [param.grad for param in last.stepped]
            values = list(map(options.values_of, groups, rules))
            return Operands(last.structure, last.written, grads, values, scaling, last.token)
        operands = gather(groups, rules, self.borrow(), scaling)
        if self._private and operands is not None:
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


def _still_holds(last: _Gathered, groups: list[Group], rules: list[Rule]) -> bool:
    if list(map(options.config_of, groups, rules)) != last.structure.configs:
        return False
    for group, params in zip(groups, last.groups, strict=True):
        if len(group["params"]) != len(params) or not all(map(is_, group["params"], params)):
            return False
    return all(param.grad is None for param in last.left_out)
