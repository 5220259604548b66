"""A rule's program as a list of torch's calls, in place wherever a tensor is not needed again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from truefold.optim.rules.forms import FORMS
from truefold.optim.rules.ops import Level, Value
from truefold.optim.rules.program import Program, evaluate, is_neutral


class Schedule:
    """The calls of `program` at given scalars. What those make idle is left out."""

    def __init__(self, program: Program, inputs: Mapping[str, Any], math: torch.dtype) -> None:
        self._math = math
        self._scalars = evaluate(program.scalars, inputs)
        self._operands: dict[Value, list[Value]] = {}
        self._outputs = {name: self._visit(value) for name, value in program.outputs.items()}
        self._inputs = {v: str(v.detail) for v in self._operands if v.op == "input"}

        last_reader = {arg: value for value, args in self._operands.items() for arg in args}
        kept = {v for v, name in self._inputs.items() if name not in self._outputs}
        kept |= set(self._outputs.values())
        self._calls = []
        for value, args in self._operands.items():
            if args:
                spent = [a for a in args if a.level == Level.ELEMENT and last_reader[a] is value]
                spent = [arg for arg in dict.fromkeys(spent) if arg not in kept]
                in_place = args[0] in spent and args[0] not in args[1:]
                self._calls.append((value, *self._call(value, args, in_place), spent))

    def run(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The outputs. It may overwrite the tensors that are named as one, and no others.

        No output shares memory with any of `tensors`, unless it is the very one of its name.
        """
        known = {value: tensors[name] for value, name in self._inputs.items()}
        for value, call, args, spent in self._calls:
            known[value] = call(*[known[a] if isinstance(a, Value) else a for a in args])
            for arg in spent:
                del known[arg]
        homes = {id(tensor): name for name, tensor in tensors.items()}
        results = {name: known[value] for name, value in self._outputs.items()}
        return {n: x if homes.get(id(x), n) == n else x.clone() for n, x in results.items()}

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
        if forms.aten is None or args[0].level != Level.ELEMENT:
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


def _rounded(operand: Any, math: torch.dtype) -> Any:
    return (
        operand.to(math) if isinstance(operand, Tensor) and operand.is_floating_point() else operand
    )
