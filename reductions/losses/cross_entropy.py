"""`cross_entropy`, which reads the logits once each way and saves no probabilities."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truefold.compat.torch_internals import dispatch
from truefold.kernelgen.errors import NoKernel
from truefold.kernelgen.ir.expression import COMPUTE_TYPES
from truefold.reductions.eager import dry_run, eligibility
from truefold.reductions.eager.eligibility import PLAIN
from truefold.reductions.fusion import fuse
from truefold.reductions.losses import cross_entropy_passes as passes
from truefold.reductions.losses.cross_entropy_kernels import (
    Settings,
    class_dim,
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
            return passes.CrossEntropy.apply(x, target, weight, settings, overwrite)  # type: ignore[no-any-return, no-untyped-call]
        return passes.forward(x, target, weight, settings)[0]
    except NoKernel as refusal:
        _report(refusal)
    return F.cross_entropy(x, target, weight, None, ignore_index, None, reduction, smoothing)


def _report(refusal: NoKernel) -> None:
    if not dispatch.is_dynamo_tracing():
        dry_run.report(refusal)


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
        if not isinstance(weight, Tensor) or weight.shape != (passes.classes_of(x.shape),):
            raise NoKernel("the weight does not have one element for each class")
        if weight.requires_grad or weight.dtype not in (x.dtype, dtype):
            raise NoKernel("the weight needs a gradient, or is of another type")
    return Settings(ignore_index, reduction, float(smoothing), dtype)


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
