"""A user's scan as a torch operator, which is how a compiled graph calls it.

Importing this module registers it. torch's own five go through `truefold::reduce`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals import dispatch
from truefold.reductions.eager import gradients, user_reduction
from truefold.reductions.scans.user_scan import UserScan
from truefold.reductions.transforms.registration import AVAILABLE as AVAILABLE
from truefold.reductions.transforms.registration import register


def _named(handle: str, dim: int, reverse: bool, packed: bool) -> UserScan:
    return UserScan(user_reduction.lookup(handle), dim, reverse, packed)


def _scan(inputs: Sequence[Tensor], *args: Any) -> list[Tensor]:
    return list(_named(*args).run(*(x.detach() for x in inputs)))


def _scan_fake(inputs: Sequence[Tensor], *args: Any) -> list[Tensor]:
    scan, sizes = _named(*args), torch.broadcast_shapes(*(x.shape for x in inputs))
    kinds = scan.definition.record(scan.types(inputs))[2]
    return [inputs[0].new_empty(sizes, dtype=kind) for kind in kinds]


def _setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.arguments = inputs[1:]
    ctx.save_for_backward(*inputs[0])


def _backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    inputs, needed = ctx.saved_tensors, list(ctx.needs_input_grad[0])
    found = iter(torch.ops.truefold.defined_scan_backward(inputs, needed, grads, *ctx.arguments))
    return [next(found) if need else None for need in needed], *[None] * 4


def _gradients(
    inputs: Sequence[Tensor], needed: list[bool], grads: Any, *args: Any
) -> list[Tensor]:
    with dispatch.autograd_restored():
        found = gradients.through_torch(_named(*args).run, inputs, needed, grads)
    return [
        x.new_zeros(x.shape) if each is None else each.contiguous()
        for x, each, need in zip(inputs, found, needed, strict=True)
        if need
    ]


def _gradients_fake(inputs: Sequence[Tensor], needed: list[bool], *args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, need in zip(inputs, needed, strict=True) if need]


_HOW = "str handle, int dim, bool reverse, bool packed"

register(
    "defined_scan", f"(Tensor[] inputs, {_HOW}) -> Tensor[]", _scan, _scan_fake, _setup, _backward
)
register(
    "defined_scan_backward",
    f"(Tensor[] inputs, bool[] needed, Tensor?[] grads, {_HOW}) -> Tensor[]",
    *(_gradients, _gradients_fake),
)
