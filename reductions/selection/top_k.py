"""Top-k of a plain tensor, by kernels or by a stable sort, and its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.kernelgen.errors import NoKernel
from truefold.kernelgen.ir import selection
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.kernelgen.ir.formulas import Row
from truefold.reductions.eager import dry_run, eligibility, plan_cache
from truefold.reductions.eager.plan_cache import Runner


def run(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The values and the indices, under autograd. `dim` is not negative."""
    try:
        key = (describe, k, dim, largest, eligibility.tensor_key(x), eligibility.circumstances())
        runner = plan_cache.recall(key, lambda: _planned(x, k, dim, largest))
    except NoKernel as refusal:
        dry_run.report(refusal)
        return in_torch(x, k, dim, largest)
    if x.requires_grad and torch.is_grad_enabled():
        return _TopK.apply(x, dim, runner)  # type: ignore[no-any-return, no-untyped-call]
    values, indices = runner(x.data_ptr())
    return values, indices


def in_torch(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """`torch.topk` would break ties in no stated way."""
    # On a GPU, torch's sort can put a NaN whose sign bit is set below every number.
    keys = x.detach().masked_fill(x.isnan(), torch.nan) if x.is_floating_point() else x
    order = keys.sort(dim=dim, descending=largest, stable=True).indices
    indices = order.narrow(dim, 0, k).clone(memory_format=torch.contiguous_format)
    return x.gather(dim, indices), indices


def describe(x: TensorSpec, k: int, dim: int, largest: bool) -> Computation:
    """Over the result's dims, and last the row."""
    sizes = (*x.sizes[:dim], k, *x.sizes[dim + 1 :])
    space = Computation("topk", (*sizes, x.sizes[dim]), (len(sizes),), [x])
    value = space.load(0, (*x.strides[:dim], 0, *x.strides[dim + 1 :], x.strides[dim]))
    row, rank = Row(space, tuple(space.real(space.reduced))), Row(space, (dim,)).position()
    found = selection.ranked(row, value, x.dtype, rank, k, largest)
    for each, dtype in zip(found, (x.dtype, torch.int64), strict=True):
        space.store_rows(each, dtype)
    return space


def gradient(grad: Tensor, indices: Tensor, sizes: Sequence[int], dim: int) -> Tensor:
    return grad.new_zeros(sizes).scatter(dim, indices, grad)


def _planned(x: Tensor, k: int, dim: int, largest: bool) -> Runner:
    device = eligibility.admit([x])
    if not 1 <= k <= selection.MAX_K:
        raise NoKernel(f"the kernels take k from 1 to {selection.MAX_K}")
    return plan_cache.prepare([describe(TensorSpec.of(x), k, dim, largest)], device)[0]


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, runner: Runner) -> tuple[Tensor, Tensor]:
        values, indices = runner(x.data_ptr())
        ctx.sizes, ctx.dim = x.shape, dim
        ctx.save_for_backward(indices)
        ctx.mark_non_differentiable(indices)
        return values, indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return gradient(grad, ctx.saved_tensors[0], ctx.sizes, ctx.dim), None, None
