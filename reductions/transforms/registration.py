"""What all of our torch operators share: how one is registered, and when a graph may call it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from truefold import compat
from truefold.compat.torch_internals import dispatch
from truefold.reductions.eager import eligibility

AVAILABLE = compat.features().custom_ops


def may_call_operators(*tensors: Tensor | None) -> bool:
    """Whether a graph that is being traced may hand these tensors to an operator of ours.

    torch.export gets torch's own operators, so that an exported program runs without truefold.
    """
    if not (AVAILABLE and dispatch.DYNAMO_TRACES_OPERATORS):
        return False
    if dispatch.are_transforms_active() or dispatch.is_exporting():
        return False
    return all(t is None or type(t) in eligibility.PLAIN or dispatch.is_fake(t) for t in tensors)


def wants_kernels(x: Tensor) -> bool:
    return may_call_operators(x) and eligibility.may_have_kernels(x)


def register(
    name: str, schema: str, real: Any, fake: Any, setup: Any = None, backward: Any = None
) -> None:
    """Defines `torch.ops.truefold.<name>`, on a torch that can."""
    if not AVAILABLE:
        return
    operator = torch.library.custom_op(f"truefold::{name}", real, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    if backward:
        operator.register_autograd(backward, setup_context=setup)
