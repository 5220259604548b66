"""A rule's program as a list of torch's calls, in place wherever a tensor is not needed again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.optim.rules.forms import FORMS
from truefold.optim.rules.ops import Level, Value
from truefold.optim.rules.program import Program, evaluate, is_neutral


class _Call(NamedTuple):
    """One of torch's operations, on slots. Those that are `spent` are not read again."""

    function: Callable[..., Tensor]
    reads: list[int]
    writes: int
    spent: list[int]


class Schedule:
    """The calls of `program` at given scalars. What those make idle is left out."""

    def __init__(self, program: Program, inputs: Mapping[str, Any], math: torch.dtype) -> None:
        self._math = math
        self._scalars = evaluate(program.scalars, inputs)
        self._operands: dict[Value, list[Value]] = {}
        outputs = {name: self._visit(value) for name, value in program.outputs.items()}
        given_as = {str(value.detail): value for value in self._operands if value.op == "input"}
        kept = {*outputs.values(), *(v for name, v in given_as.items() if name not in outputs)}
        last_reader = {arg: value for value, args in self._operands.items() for arg in args}

        # A run keeps its values in a list, where the scalars come after the tensors.
        slot = {value: index for index, value in enumerate(self._operands)}
        self._start: list[Any] = [None] * len(slot)
        self._inputs = [(name, slot[value]) for name, value in given_as.items()]
        self._calls: list[_Call] = []
        homes = {value: name for name, value in given_as.items()}
        for value, args in self._operands.items():
            if not args:
                continue
            spent = {arg for arg in args if arg in slot and last_reader[arg] is value} - kept
            in_place = args[0] in spent and args[0] not in args[1:] and _has_aten_form(value, args)
            if in_place and args[0] in homes:
                homes[value] = homes[args[0]]
            function, given = self._call(value, args, in_place)
            reads = [slot[x] if isinstance(x, Value) else self._keep(x) for x in given]
            self._calls.append(_Call(function, reads, slot[value], [slot[arg] for arg in spent]))
        self._outputs = [(n, slot[v], homes.get(v, n) != n) for n, v in outputs.items()]

    def run(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs. It may overwrite the tensors that are named as one, and no others.

        No output shares memory with any of `tensors`, unless it is the very one of its name.
        """
        known = self._start.copy()
        for name, slot in self._inputs:
            known[slot] = tensors[name]
        for function, reads, writes, spent in self._calls:
            known[writes] = function(*map(known.__getitem__, reads))
            for slot in spent:
                known[slot] = None
        return {
            name: known[at].clone() if astray else known[at] for name, at, astray in self._outputs
        }

    def _keep(self, scalar: object) -> int:
        self._start.append(scalar)
        return len(self._start) - 1

    def _visit(self, value: Value) -> Value:
        """What `value` comes to. That is then in `_operands`, after all that it needs."""
        if value.level != Level.ELEMENT or value in self._operands:
            return value
        if value.op == "where" and isinstance(taken := self._scalars.get(value.args[0]), bool):
            if (branch := value.args[1 if taken else 2]).level == Level.ELEMENT:
                return self._visit(branch)
        elif value.args and is_neutral(value, self._scalars.get(value.args[-1])):
            return self._visit(value.args[0])
        self._operands[value] = [self._visit(arg) for arg in value.args]
        return value

    def _call(
        self, value: Value, args: list[Value], in_place: bool
    ) -> tuple[Callable[..., Tensor], list[Any]]:
        forms = FORMS[value.op]
        given = [self._scalars.get(arg, arg) for arg in args]
        given = [_rounded(each, self._math) for each in given]
        if value.op == "where":
            return self._where, given
        if forms.aten is None or not _has_aten_form(value, args):
            return forms.plain, given
        # torch would wrap each of these numbers in a new tensor at every use.
        for index, each in enumerate(given):
            if isinstance(each, float) and index != forms.number:
                given[index] = torch.tensor(each, dtype=self._math, device="cpu")
        return functools.partial(forms.aten, in_place), given

    def _where(self, condition: Tensor | bool, x: Tensor | float, y: Tensor | float) -> Tensor:
        """A new tensor, of the elements' shape even if it is a scalar that is chosen."""
        tensors = [each for each in (condition, x, y) if isinstance(each, Tensor)]
        model = max(tensors, key=Tensor.dim)
        if isinstance(condition, bool):
            condition = model.new_full((), condition, dtype=torch.bool)
        chosen: Tensor = FORMS["where"].plain(condition, x, y)
        return chosen.to(self._math)


def _has_aten_form(value: Value, args: list[Value]) -> bool:
    return FORMS[value.op].aten is not None and args[0].level == Level.ELEMENT


def _rounded(operand: Any, math: torch.dtype) -> Any:
    return (
        operand.to(math) if isinstance(operand, Tensor) and operand.is_floating_point() else operand
    )
