"""Stochastic gradient descent with momentum, as torch defines it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from truefold.optim.rules import ops
from truefold.optim.rules.ops import Value
from truefold.optim.rules.rule import LR, WEIGHT_DECAY, Hyperparameter, Moment, Rule


def _update(h: Any, p: Value, g: Value, state: dict[str, Value]) -> Value:
    g = ops.add(g, p, h.weight_decay)
    if "momentum_buffer" in state:
        # Dampening applies only to a gradient that joins earlier ones.
        rate = ops.where(ops.equal(h.momentum, 0), 1, ops.where(h.step > 1, 1 - h.dampening, 1))
        buffer = state["momentum_buffer"] = ops.add(state["momentum_buffer"] * h.momentum, g, rate)
        g = ops.where(h.nesterov, ops.add(g, buffer, h.momentum), buffer)
    return ops.add(p, g, -h.lr)


def _may_be_set(value: float | Tensor) -> bool:
    return isinstance(value, Tensor) or value != 0


def _check(group: Mapping[str, Any]) -> None:
    if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
        raise ValueError("Nesterov momentum requires a momentum and zero dampening")


SGD = Rule(
    "SGD",
    _update,
    [LR, Hyperparameter("momentum"), Hyperparameter("dampening", least=-math.inf), WEIGHT_DECAY],
    [Moment("momentum_buffer", when=lambda group: _may_be_set(group["momentum"]))],
    flags=["nesterov"],
    counts=lambda group: _may_be_set(group["momentum"]) and _may_be_set(group["dampening"]),
    check=_check,
    takes_sparse=True,
)
