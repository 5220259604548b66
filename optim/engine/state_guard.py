"""Holds an optimizer's state, and knows when nobody else can have touched it.

A kernel writes through raw addresses, so a step must first check that no tensor has moved or been
reshaped. Three of a parameter's five tensors are state, and for a thousand small parameters
checking those takes longer than the kernel. But state can change only through a reference to it.
So once the vault holds the only references, it is sealed, and stays so until it is asked for the
state again. While it is sealed, a step checks parameters and gradients alone.
"""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim import options
from truefold.optim.engine.operands import Operands, Scaling, gather
from truefold.optim.options import Group

States = defaultdict[Tensor, Any]

_GRAD = attrgetter("grad")


class _Seal(NamedTuple):
    """The operands at the time of sealing, and the parameters that they were gathered from."""

    operands: Operands
    groups: list[list[Tensor]]
    stepped: list[Tensor]
    stateless: list[Tensor]


class Vault:
    """An optimizer's state."""

    def __init__(self, states: States) -> None:
        self._states = states
        self._seal: _Seal | None = None
        self._quiet_steps = 0

    def open(self) -> States:
        """The state, to do anything with."""
        self._seal = None
        self._quiet_steps = 0
        return self._states

    def operands(self, groups: list[Group], scaling: Scaling) -> Operands | None:
        """As `gather`. Sealed operands have the same state as the operands before them."""
        if self._seal is not None:
            if (operands := _unchanged(self._seal, groups, scaling)) is not None:
                return operands
            self.open()
        # Counting references takes as long as several steps, so each failure doubles the wait.
        self._quiet_steps += 1
        due = self._quiet_steps > 1 and self._quiet_steps.bit_count() == 1
        alone = due and internals.COUNTS_HOLDERS and self._is_sole_holder()
        operands = gather(groups, self._states, scaling)
        if alone and operands is not None:
            self._seal = _Seal(
                operands._replace(grads=[], scaling=Scaling()),
                [list(group["params"]) for group in groups],
                operands.written[: len(operands.grads)],
                [p for group in groups for p in group["params"] if not self._states.get(p)],
            )
        return operands

    def _is_sole_holder(self) -> bool:
        usual = _usual_holders()
        return all(usual[kind] == count for kind, count in self._holders())

    def _holders(self) -> Iterator[tuple[str, object]]:
        """How many references there are to each thing through which the state could change."""
        yield "states", sys.getrefcount(self._states)
        for state in self._states.values():
            yield "state", sys.getrefcount(state) if isinstance(state, dict) else None
            for value in state.values():
                if isinstance(value, Tensor):
                    yield "tensor", internals.holders(value)


@functools.cache
def _usual_holders() -> dict[str, object]:
    """The counts in a vault that is known to be the only holder. They vary with the versions."""
    with torch.inference_mode(False):
        probe = Vault(defaultdict(dict))
        probe.open()[torch.zeros(1, device="cpu")]["step"] = torch.zeros(1, device="cpu")
    return dict(probe._holders())


def _unchanged(seal: _Seal, groups: list[Group], scaling: Scaling) -> Operands | None:
    """The sealed operands with today's gradients and options, if the groups are as they were."""
    structure = seal.operands.structure
    if [options.rule_of(group) for group in groups] != structure.rules:
        return None
    for group, params in zip(groups, seal.groups, strict=True):
        if len(group["params"]) != len(params) or not all(map(is_, group["params"], params)):
            return None
    if any(param.grad is not None for param in seal.stateless):
        return None
    grads = list(map(_GRAD, seal.stepped))
    hyperparameters = [options.hyperparameters_of(group) for group in groups]
    return Operands(structure, seal.operands.written, grads, hyperparameters, scaling, sealed=True)
