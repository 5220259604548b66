"""A matrix product of 16-bit operands that is added up, and left, in fp32."""

from __future__ import annotations

import torch
from torch import Tensor

from truefold.compat import versions

# `out_dtype` is older, but at first the tensor that is added had to have the operands' type.
_CUDA_HAS_FP32_OUTPUT = versions.at_least(versions.torch_version(), "2.11")


def has_fp32_output(device: torch.device) -> bool:
    """Whether `addmm_` into fp32 leaves out the rounding to its operands' type."""
    return device.type in ("cpu", "meta") or (device.type == "cuda" and _CUDA_HAS_FP32_OUTPUT)


def addmm_(into: Tensor, a: Tensor, b: Tensor, *, beta: int, alpha: float) -> None:
    """`into.addmm_(a, b)`, where `into` may be fp32 beside 16-bit operands. `beta` is 0 or 1."""
    if into.dtype is a.dtype:
        into.addmm_(a, b, beta=beta, alpha=alpha)
    elif not has_fp32_output(into.device):
        product = torch.addmm(a.new_empty(()), a, b, beta=0, alpha=alpha)
        (into.add_ if beta else into.copy_)(product)
    elif into.is_cuda:
        torch.addmm(into, a, b, into.dtype, beta=beta, alpha=alpha, out=into)
    else:
        into.addmm_(a.to(into.dtype), b.to(into.dtype), beta=beta, alpha=alpha)
