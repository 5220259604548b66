"""Products and convolutions whose bias, residual and ReLU are left to cuBLAS and cuDNN."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten

# cuDNN counts elements in 32 bits, and only `conv2d` splits a batch that has more.
_MAX_ELEMENTS = 2**31 - 1


def linear_relu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`relu(linear(x, weight, bias))`."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    rows: Tensor = aten._addmm_activation.default(bias, x.reshape(-1, x.shape[-1]), weight.t())
    return rows.view(*x.shape[:-1], -1)


def convolution_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """`relu(conv2d(x, weight, bias, stride, padding, dilation) + residual)`."""
    steps = stride, padding, dilation
    largest = x.numel() // x.shape[1] * max(weight.shape[:2])
    if not (x.is_cuda and torch.backends.cudnn.enabled and largest <= _MAX_ELEMENTS):
        result = F.conv2d(x, weight, bias, *steps)
        return (result if residual is None else result.add_(residual)).relu_()
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, bias, *steps, 1)
    residual = residual.contiguous(memory_format=torch.channels_last)
    return torch.cudnn_convolution_add_relu(x, weight, residual, 1, bias, *steps, 1)
