"""Muon, as torch defines it: momentum, then a step along its orthogonalized form."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from truefold.optim.rules import ops
from truefold.optim.rules.newton_schulz import orthogonalize
from truefold.optim.rules.ops import Value
from truefold.optim.rules.rule import Hyperparameter, Moment, Rule, Scalar

_COEFFICIENTS = ("ns_a", "ns_b", "ns_c")
_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")


class _Settings(NamedTuple):
    ns_steps: int
    adjustment: int
    flatten_from_rank: int


def _update(h: Any, p: Value, direction: Value, state: dict[str, Value]) -> Value:
    return ops.add(p * (1 - h.lr * h.weight_decay), direction, -(h.lr * h.lr_scale))


class _Orthogonalization:
    def settings(self, group: Mapping[str, Any]) -> tuple[int, ...]:
        flatten = group["flatten"]
        from_rank = 4 if flatten is None else 0 if flatten else 2**31
        return group["ns_steps"], _ADJUSTMENTS.index(group["adjust_lr_fn"]), from_rank

    def direction(self, h: Any, g: Value, state: dict[str, Value]) -> Value:
        buffer = state["momentum_buffer"] = ops.lerp(state["momentum_buffer"], g, 1 - h.momentum)
        return ops.where(h.nesterov, ops.lerp(g, buffer, h.momentum), buffer)

    def stack_dims(self, rank: int, settings: Sequence[int]) -> int:
        return 0 if rank >= _Settings(*settings).flatten_from_rank else rank - 2

    def lr_scale(self, rows: int, columns: int, settings: Sequence[int]) -> float:
        adjustment, ratio = _ADJUSTMENTS[_Settings(*settings).adjustment], rows / max(columns, 1)
        if adjustment == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        return math.sqrt(ratio if adjustment == "spectral_unclamped" else max(1, ratio))

    def transform(
        self, matrices: Tensor, options: Mapping[str, Scalar], settings: Sequence[int]
    ) -> Tensor:
        a, b, c = (float(options[name]) for name in _COEFFICIENTS)
        return orthogonalize(matrices, (a, b, c), _Settings(*settings).ns_steps, options["eps"])


def _check(group: Mapping[str, Any]) -> None:
    if group["adjust_lr_fn"] not in _ADJUSTMENTS:
        raise ValueError(f"Adjust learning rate function {group['adjust_lr_fn']} is not supported")
    if not isinstance(steps := group["ns_steps"], int) or not 0 <= steps < 100:
        raise ValueError(f"ns_steps must be an int from 0 to 99, got {steps!r}")
    if group["flatten"] not in (None, False, True):
        raise ValueError(f"flatten must be None, False or True, got {group['flatten']!r}")
    if any(isinstance(each, Tensor) and not each.is_cpu for each in group["ns_coefficients"]):
        raise ValueError("ns_coefficients must be on the host, where matrix products read them")


MUON = Rule(
    "Muon",
    _update,
    [
        Hyperparameter("lr", invalid="Learning rate should be >= 0 but is"),
        Hyperparameter("weight_decay", invalid="weight decay should be >= 0 but is"),
        Hyperparameter("momentum", invalid="momentum should be >= 0 but is"),
        Hyperparameter("eps"),
        *(
            Hyperparameter(name, ("ns_coefficients", index), least=-math.inf)
            for index, name in enumerate(_COEFFICIENTS)
        ),
    ],
    [Moment("momentum_buffer")],
    flags=["nesterov"],
    check=_check,
    matrix=_Orthogonalization(),
)
