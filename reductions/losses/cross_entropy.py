"""`cross_entropy`, which reads the logits once each way and saves no probabilities."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truefold.compat.torch_internals import dispatch
from truefold.kernelgen.errors import NoKernel
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.kernelgen.ir.expression import COMPUTE_TYPES
from truefold.reductions.eager import dry_run, eligibility, gradients, plan_cache
from truefold.reductions.eager.eligibility import PLAIN
from truefold.reductions.eager.plan_cache import Runner
from truefold.reductions.fusion import fuse
from truefold.reductions.losses.cross_entropy_kernels import (
    Settings,
    class_dim,
    describe_backward,
    describe_backward_in_place,
    describe_forward,
)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`. For the backward pass it keeps two numbers a row.

    A class index out of range is an error on the CPU, as in torch. On a GPU, where torch's
    assertion would end the process's use of the card, the loss and its gradient are NaN.

    >>> cross_entropy(torch.zeros(2, 4), torch.tensor([3, -100]))
    tensor(1.3863)
    """
    if size_average is None and reduce is None:
        return _loss(input, target, weight, ignore_index, reduction, label_smoothing, False)
    _report(NoKernel("size_average and reduce are deprecated"))
    return F.cross_entropy(
        input, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
    )


def cross_entropy_(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy`, whose backward pass may overwrite the logits with their gradient.

    That saves a tensor of their size. Do not read them once the backward pass has begun; if
    autograd needs them again, it raises. A leaf, such as a parameter, is never overwritten.

    >>> cross_entropy_(torch.zeros(2, 4), torch.tensor([3, -100]))
    tensor(1.3863)
    """
    return _loss(input, target, weight, ignore_index, reduction, label_smoothing, True)


def _loss(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    overwrite: bool,
) -> Tensor:
    try:
        settings = _settings(x, target, weight, ignore_index, reduction, smoothing)
        if dispatch.is_dynamo_tracing():
            from truefold.reductions.transforms import custom_ops

            return custom_ops.traced_cross_entropy(x, target, weight, settings)
        if eligibility.is_sharded(x) and x.numel() and not target.is_floating_point():
            from truefold.reductions.transforms import dtensor

            return dtensor.cross_entropy(x, target, weight, settings)  # type: ignore[arg-type]
        if target.is_floating_point():
            return _from_probabilities(x, target, weight, settings)
        if torch.is_grad_enabled() and x.requires_grad and not dispatch.is_intercepted():
            overwrite = overwrite and x.is_contiguous() and dispatch.is_overwrite_checked(x)
            return _CrossEntropy.apply(x, target, weight, settings, overwrite)  # type: ignore[no-any-return, no-untyped-call]
        return forward(x, target, weight, settings)[0]
    except NoKernel as refusal:
        _report(refusal)
    return F.cross_entropy(x, target, weight, None, ignore_index, None, reduction, smoothing)


def _report(refusal: NoKernel) -> None:
    if not dispatch.is_dynamo_tracing():
        dry_run.report(refusal)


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
        outside = (target != settings.ignore_index) & ((target < 0) | (target >= _classes(x.shape)))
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


def _settings(
    x: Any, target: Any, weight: Any, ignore_index: Any, reduction: Any, smoothing: Any
) -> Settings:
    """Checks the call. Whatever is amiss is torch's to report."""
    if not (isinstance(x, Tensor) and isinstance(target, Tensor) and x.dim()):
        raise NoKernel("the input or the target is not a tensor with classes")
    if type(x) in PLAIN and not (eligibility.may_have_kernels(x) or dry_run.inspecting):
        raise NoKernel("the logits are not on a GPU")
    if x.dtype not in COMPUTE_TYPES or not x.is_floating_point():
        raise NoKernel(f"there is no kernel for {x.dtype}")
    if reduction not in ("none", "mean", "sum") or type(ignore_index) is not int:
        raise NoKernel("the reduction or the ignored index is not valid")
    if not isinstance(smoothing, (int, float)) or not 0 <= smoothing <= 1:
        raise NoKernel("label_smoothing is not between 0 and 1")
    if target.is_floating_point():
        fits = target.shape == x.shape and ignore_index < 0
    else:
        rows = (x.shape[0], *x.shape[2:]) if x.dim() > 1 else ()
        fits = target.dtype is torch.int64 and target.shape == rows
    if not fits:
        raise NoKernel("the target's shape or type does not fit the input")
    widened = x.dtype is not torch.float64 and dispatch.is_autocast_on(x.device.type)
    dtype = torch.float32 if widened else x.dtype
    if weight is not None:
        if not isinstance(weight, Tensor) or weight.shape != (_classes(x.shape),):
            raise NoKernel("the weight does not have one element for each class")
        if weight.requires_grad or weight.dtype not in (x.dtype, dtype):
            raise NoKernel("the weight needs a gradient, or is of another type")
    return Settings(ignore_index, reduction, float(smoothing), dtype)


def _classes(sizes: Sequence[int]) -> int:
    return sizes[class_dim(len(sizes))]


def _runners(describe: Any, tensors: Sequence[Tensor], settings: Settings) -> list[Runner]:
    key = (describe, settings, *map(eligibility.tensor_key, tensors), eligibility.circumstances())

    def make() -> list[Runner]:
        device = eligibility.admit(tensors)
        return plan_cache.prepare(describe(list(map(TensorSpec.of, tensors)), settings), device)

    return plan_cache.recall(key, make)


class _CrossEntropy(torch.autograd.Function):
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


@fuse
def _against_probabilities(
    x: Tensor, target: Tensor, weight: Tensor | None, smoothing: float, dtype: torch.dtype
) -> Tensor:
    axis = class_dim(x.dim())
    if smoothing:
        target = target * (1 - smoothing) + smoothing / x.shape[axis]
    if weight is not None:
        target = target * weight.view(-1, *[1] * (x.dim() - axis - 1))
    return -(x.to(dtype).log_softmax(axis) * target).sum(axis)


def _from_probabilities(x: Tensor, target: Tensor, weight: Tensor | None, how: Settings) -> Tensor:
    eligibility.admit([x, target, *([] if weight is None else [weight])])
    losses = _against_probabilities(x, target, weight, how.smoothing, how.dtype)
    if how.reduction == "none":
        return losses
    return losses.mean() if how.reduction == "mean" else losses.sum()
