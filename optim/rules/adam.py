"""Adam and AdamW. A resumed run repeats its bits only while the order of operations stays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.rules import ops
from truefold.optim.rules.ops import Value
from truefold.optim.rules.rule import BETAS, LR, WEIGHT_DECAY, Hyperparameter, Moment, Rule

_NUMBERS = ("lr", "beta1", "beta2", "eps", "weight_decay")


def _update(h: Any, p: Value, g: Value, state: dict[str, Value]) -> Value:
    g = ops.add(g, p, ops.where(h.decoupled_weight_decay, 0, h.weight_decay))
    p = p * ops.where(h.decoupled_weight_decay, 1 - h.lr * h.weight_decay, 1)
    m = state["exp_avg"] = ops.lerp(state["exp_avg"], g, 1 - h.beta1)
    v = state["exp_avg_sq"] = ops.addcmul(state["exp_avg_sq"] * h.beta2, g, g, 1 - h.beta2)
    if "max_exp_avg_sq" in state:
        v = state["max_exp_avg_sq"] = ops.maximum(state["max_exp_avg_sq"], v)
    root = ops.sqrt(ops.bias_correction(h.beta2, h.step))
    # Moving the second correction out of the denominator saves a pass, where there are passes.
    inside, outside = (1.0, root) if h.unfused else (root, 1.0)
    denominator = ops.div_add(ops.sqrt(v), inside, h.eps * outside)
    step_size = h.lr * outside / ops.bias_correction(h.beta1, h.step)
    return ops.addcdiv(p, m, denominator, -step_size)


class _Fused:
    def suits(self, options: Mapping[str, Any], moments: Sequence[str]) -> bool:
        if not internals.HAS_FUSED_ADAM or any(isinstance(options[n], Tensor) for n in _NUMBERS):
            return False
        # Its maximum drops the NaN that a beta2 of 0 makes of an infinite second moment.
        return "max_exp_avg_sq" not in moments or options["beta2"] != 0

    def run(
        self,
        columns: Mapping[str, Sequence[Tensor]],
        options: Mapping[str, Any],
        found_inf: Tensor | None,
    ) -> None:
        order = ("param", "grad", "step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        internals.fused_adam(
            [columns[name] for name in order if name in columns],
            decoupled=options["decoupled_weight_decay"],
            maximize=options["maximize"],
            found_inf=found_inf,
            **{name: options[name] for name in _NUMBERS},
        )


ADAM = Rule(
    "Adam",
    _update,
    [LR, *BETAS, Hyperparameter("eps", invalid="Invalid epsilon value"), WEIGHT_DECAY],
    [
        Moment("exp_avg"),
        Moment("exp_avg_sq", squared=True),
        Moment("max_exp_avg_sq", squared=True, when=lambda group: group["amsgrad"]),
    ],
    flags=["decoupled_weight_decay"],
    counts=True,
    sparse_hint=", please consider SparseAdam instead",
    fused=_Fused(),
)
