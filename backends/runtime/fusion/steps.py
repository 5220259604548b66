"""The steps of a fused program that are not ATen calls."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from truefold.backends.runtime.errors import brief
from truefold.backends.runtime.fusion import attention, epilogues
from truefold.backends.runtime.program.operators import Operation, resolve

_ATTENTION = "aten.scaled_dot_product_attention.default"


class OffPlan(Exception):
    """A tensor is not what export said that it would be, as can happen at a size of 0 or 1."""


def operations(device: torch.device) -> dict[str, Operation]:
    return {
        "truefold.launch": Operation(_launch),
        "truefold.conform": Operation(functools.partial(_conform, device)),
        "truefold.attention_mask": Operation(attention.size_only_mask),
        "truefold.convolution_relu": Operation(epilogues.convolution_relu),
        "truefold.linear_relu": Operation(epilogues.linear_relu),
        _ATTENTION: resolve(_ATTENTION)._replace(call=attention.attention),
    }


def check_addressable(name: str, weight: torch.Tensor, device: torch.device) -> None:
    """Raises unless kernels can read `weight` as they were compiled to, with no `conform`."""
    plain = weight.is_contiguous() and weight.storage_offset() == 0
    if not plain or weight.data_ptr() % 16 or weight.device != device:
        raise ValueError(f"the weight {brief(name)} is not contiguous, aligned and on {device}")


def _launch(group: Callable[..., None], *buffers: torch.Tensor) -> None:
    group(*buffers)


def _conform(
    device: torch.device,
    tensor: torch.Tensor,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
) -> torch.Tensor:
    """`tensor`, laid out as the kernels that read it expect. It is copied only if it is not."""
    if tensor.shape != sizes or tensor.dtype is not dtype or tensor.device != device:
        raise OffPlan
    actual = tensor.stride()
    in_order = actual == strides or all(
        a == b or size == 1 for a, b, size in zip(actual, strides, sizes, strict=True)
    )
    if in_order and not (tensor.storage_offset() or tensor.data_ptr() % 16 or tensor.is_neg()):
        return tensor
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device).copy_(tensor)
