"""The forward and backward passes of `cross_entropy`, by kernels and by torch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truefold.kernelgen.errors import NoKernel
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.kernelgen.ir.expression import COMPUTE_TYPES
from truefold.reductions.eager import eligibility, gradients, plan_cache
from truefold.reductions.eager.plan_cache import Runner
from truefold.reductions.losses.cross_entropy_kernels import (
    Settings,
    class_dim,
    describe_backward,
    describe_backward_in_place,
    describe_forward,
)


def in_torch(x: Tensor, target: Tensor, weight: Tensor | None, settings: Settings) -> Tensor:
    return F.cross_entropy(
        x.to(settings.dtype),
        target,
        None if weight is None else weight.to(settings.dtype),
        ignore_index=settings.ignore_index,
        reduction=settings.reduction,
        label_smoothing=settings.smoothing,
    )


def forward(
    x: Tensor, target: Tensor, weight: Tensor | None, settings: Settings
) -> tuple[Tensor, ...]:
    """The loss, then what `backward` needs: each row's shift and log-sum, and the divisor."""
    tensors = [x, target] if weight is None else [x, target, weight]
    by_row, *rest = _runners(describe_forward, tensors, settings)
    if x.is_cpu:
        outside = (target != settings.ignore_index) & (
            (target < 0) | (target >= classes_of(x.shape))
        )
        if outside.any():
            raise IndexError(f"Target {target[outside].flatten()[0].item()} is out of bounds.")
    shift, log_sum, losses, *weights = by_row(*map(Tensor.data_ptr, tensors))
    if not rest:
        return losses, shift, log_sum
    loss, *divisor = rest[0](*map(Tensor.data_ptr, (losses, *weights)))
    return loss, shift, log_sum, *divisor


def backward(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor,
    saved: Sequence[Tensor],
    settings: Settings,
    overwrite: bool = False,
) -> Tensor:
    """The logits' gradient: by a kernel, unless it is to be differentiated in turn."""
    if not torch.is_grad_enabled():
        with contextlib.suppress(NoKernel):
            return backward_by_kernel(x, target, weight, grad, saved, settings, overwrite)
    return backward_in_torch(x, target, weight, grad, settings)


def backward_by_kernel(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor,
    saved: Sequence[Tensor],
    settings: Settings,
    overwrite: bool = False,
) -> Tensor:
    tensors = [x, target, *([] if weight is None else [weight]), grad, *saved]
    describe = describe_backward_in_place if overwrite else describe_backward
    (runner,) = _runners(describe, tensors, settings)
    results = runner(*map(Tensor.data_ptr, tensors))
    if not overwrite:
        return results[0]
    gradient = x.detach()
    gradient[:0].zero_()  # Raises the version, so that autograd knows of the kernel's write.
    return gradient


def forward_in_torch(
    x: Tensor, target: Tensor, weight: Tensor | None, settings: Settings
) -> list[Tensor]:
    """What `forward` gives, for a compiled graph that finds no kernel when it runs."""
    wide = x.to(COMPUTE_TYPES[x.dtype])
    log_sum = wide.logsumexp(class_dim(x.dim())).contiguous()
    found = [in_torch(x, target, weight, settings).contiguous(), torch.zeros_like(log_sum), log_sum]
    if settings.reduction == "mean":
        counted = target[target != settings.ignore_index]
        weights = torch.ones_like(counted) if weight is None else weight[counted]
        found.append(weights.sum(dtype=wide.dtype))
    return found


def backward_in_torch(
    x: Tensor, target: Tensor, weight: Tensor | None, grad: Tensor, settings: Settings
) -> Tensor:
    again = functools.partial(in_torch, target=target, weight=weight, settings=settings)
    (found,) = gradients.through_torch(again, [x], [True], [grad])
    assert found is not None
    return found


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, target: Tensor, weight: Tensor | None, how: Settings, overwrite: bool
    ) -> Tensor:
        loss, *saved = forward(x, target, weight, how)
        ctx.settings, ctx.overwrite = how, overwrite
        ctx.save_for_backward(x, target, weight, *saved)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, target, weight, *saved = ctx.saved_tensors
        found = backward(x, target, weight, grad, saved, ctx.settings, ctx.overwrite)
        return found, None, None, None, None


def classes_of(sizes: Sequence[int]) -> int:
    return sizes[class_dim(len(sizes))]


def _runners(describe: Any, tensors: Sequence[Tensor], settings: Settings) -> list[Runner]:
    key = (describe, settings, *map(eligibility.tensor_key, tensors), eligibility.circumstances())

    def make() -> list[Runner]:
        device = eligibility.admit(tensors)
        return plan_cache.prepare(describe(list(map(TensorSpec.of, tensors)), settings), device)

    return plan_cache.recall(key, make)
