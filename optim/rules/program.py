"""A rule's arithmetic, traced once into a list of operations that every route reads."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

from truefold.optim.rules.forms import FORMS
from truefold.optim.rules.ops import Level, Value
from truefold.optim.rules.rule import Rule

# A step is one "whole" pass over the elements, or the other two around a matrix stage.
Phase = Literal["whole", "direction", "apply"]


class Program(NamedTuple):
    """One pass of a step.

    Its inputs are named as the rule's options, "step", "lr_scale", "gain" (by which clipping and
    `maximize` multiply the gradient), and the tensors "param", "grad", "direction" and the moments.

    Attributes:
        scalars: The values that all of a tensor's elements share, each after its operands.
        elements: The others, likewise.
        outputs: What to store in each tensor.
    """

    scalars: tuple[Value, ...]
    elements: tuple[Value, ...]
    outputs: dict[str, Value]


@functools.cache
def trace(rule: Rule, moments: tuple[str, ...], phase: Phase, unfused: bool = False) -> Program:
    """The program of a pass. The rule sees `unfused` as `h.unfused`: each operation is a pass."""

    def given(name: str, level: Level = Level.ELEMENT, is_bool: bool = False) -> Value:
        return Value("input", (), level, is_bool, name)

    h = SimpleNamespace(
        **{each.name: given(each.name, Level.GROUP) for each in rule.hyperparameters},
        **{name: given(name, Level.GROUP, is_bool=True) for name in rule.flags},
        step=given("step", Level.TENSOR),
        lr_scale=given("lr_scale", Level.GROUP),
        unfused=unfused,
    )
    state = {name: given(name) for name in moments}
    grad = given("direction") if phase == "apply" else given("grad") * given("gain", Level.TENSOR)
    if rule.matrix is not None and phase == "direction":
        result = {"direction": rule.matrix.direction(h, grad, state)}
    else:
        result = {"param": rule.update(h, given("param"), grad, state)}
    if set(state) != set(moments):
        raise ValueError(f"{rule.name} left the moments {sorted(state)}, not {sorted(moments)}")
    outputs = {**state, **result}
    for name, value in outputs.items():
        if not isinstance(value, Value) or value.level != Level.ELEMENT or value.is_bool:
            raise TypeError(f"the new {name} of {rule.name} must be computed from tensors")
    order = _in_order(outputs.values(), {})
    if rule.counts is False and h.step in order:
        raise ValueError(f"{rule.name} reads `h.step`, so it needs counts=True")
    return Program(
        tuple(value for value in order if value.level != Level.ELEMENT),
        tuple(value for value in order if value.level == Level.ELEMENT),
        outputs,
    )


def evaluate(values: Iterable[Value], inputs: Mapping[str, Any]) -> dict[Value, Any]:
    """Each of `values` by the plain forms, from the numbers or tensors in `inputs`."""
    known: dict[Value, Any] = {}
    for value in values:
        if value.op == "input":
            known[value] = inputs[str(value.detail)]
        elif value.op == "constant":
            known[value] = value.detail
        else:
            args = [known[arg] for arg in value.args]
            known[value] = args[0] if is_neutral(value, args[-1]) else FORMS[value.op].plain(*args)
    return known


def is_neutral(value: Value, last_operand: object) -> bool:
    """Whether `value` is simply its first operand, given its last."""
    return isinstance(last_operand, float) and last_operand == FORMS[value.op].neutral


def _in_order(values: Iterable[Value], seen: dict[Value, None]) -> dict[Value, None]:
    for value in values:
        if value not in seen:
            _in_order(value.args, seen)[value] = None
    return seen
