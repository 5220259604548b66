"""Lion: a step of fixed size along the sign of the momentum."""

from __future__ import annotations

from typing import Any

from truefold.optim.rules import ops
from truefold.optim.rules.ops import Value
from truefold.optim.rules.rule import BETAS, LR, WEIGHT_DECAY, Moment, Rule


def _update(h: Any, p: Value, g: Value, state: dict[str, Value]) -> Value:
    direction = ops.sign(ops.lerp(state["exp_avg"], g, 1 - h.beta1))
    state["exp_avg"] = ops.lerp(state["exp_avg"], g, 1 - h.beta2)
    return ops.add(p * (1 - h.lr * h.weight_decay), direction, -h.lr)


LION = Rule("Lion", _update, [LR, *BETAS, WEIGHT_DECAY], [Moment("exp_avg")])
