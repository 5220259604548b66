"""Runs a model's head and its cross-entropy as `reductions.linear_cross_entropy`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from truefold import reductions
from truefold.compat.torch_internals import dispatch, layers, pytree
from truefold.hf.training import logits
from truefold.hf.training.logits import DeferredLogits, Formula, Tape


def obstacle(head: nn.Module) -> str | None:
    """Why a model's output embedding cannot be fused, if it cannot."""
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        return f"it is not a plain nn.Linear, but a patched one or a {type(head).__module__} layer"
    if layers.has_forward_hooks(head) and not isinstance(head, FSDPModule):
        return "a forward hook reads its logits"
    return None


def run_fused(model: nn.Module, path: str, forward: Callable[[], Any]) -> tuple[Any, str | None]:
    """The outputs of `forward` with the head at `path` deferred, and why that failed, if it did.

    Logits that were never computed are None in the outputs.
    """
    head = model.get_submodule(path)
    model.set_submodule(path, stand_in := _StandIn(head))
    try:
        outputs = forward()
    finally:
        model.set_submodule(path, head)

    def settled(x: Any) -> Any:
        if isinstance(x, DeferredLogits) and x.tape.fused and x.tape.read_by is None:
            return None
        return logits.computed(x, "return") if isinstance(x, DeferredLogits) else x

    outputs = pytree.tree_map(settled, outputs)
    reader = next((tape.read_by for tape in stand_in.tapes if tape.read_by), None)
    return outputs, reader and f"the model's own code reads the logits, in `{reader}`"


class _StandIn(nn.Module):
    """Takes the head's place, so that the head and its hooks run once, when it is known how."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.tapes: list[Tape] = []
        vars(self)["head"] = head

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["head"], name)

    def forward(self, hidden: Tensor) -> Tensor:
        head, dtype = self.head, dispatch.autocast_dtype(hidden.device.type) or hidden.dtype
        self.tapes.append(Tape(functools.partial(head, hidden), functools.partial(_loss, head)))
        return self.tapes[-1].defer(Formula(hidden, head.weight.shape[0], dtype))


def _loss(head: nn.Linear, formula: Formula, target: Tensor, **options: Any) -> Tensor:
    """Computed inside the head's own call, where FSDP2 has gathered its weight."""
    scale = formula.scale * (formula.cap or 1.0)
    autocast = dispatch.is_autocast_on(formula.hidden.device.type)
    losses = []

    def scaled(x: Any) -> Any:
        return x if x is None or math.isclose(scale, 1.0) else x * scale

    def forward(hidden: Tensor) -> Tensor:
        loss = reductions.linear_cross_entropy(
            scaled(hidden),
            head.weight,
            target,
            linear_bias=scaled(head.bias),
            softcap=formula.cap,
            dtype=torch.float32 if autocast else formula.dtype,
            **options,
        )
        losses.append(loss)
        return loss

    vars(head)["forward"] = forward
    try:
        returned: Tensor = head(formula.hidden)
    finally:
        del head.forward
    # FSDP2 may round what is returned to 16 bits, and hangs its backward hook on that copy.
    return returned if returned is losses[0] else losses[0] + 0 * returned
