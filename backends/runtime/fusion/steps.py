"""The steps of a fused program that are not ATen calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from truefold.backends.runtime.errors import brief
from truefold.backends.runtime.program.operators import Operation, resolve
from truefold.compat.torch_internals.calls import cuda_libraries

_ATTENTION = "aten.scaled_dot_product_attention.default"
# The CPU makes such a mask in less time than the GPU takes to load torch's kernels for it.
_SMALL_MASK = 1 << 16


class OffPlan(Exception):
    """A tensor is not what export said that it would be, as can happen at a size of 0 or 1."""


def operations(device: torch.device) -> dict[str, Operation]:
    return {
        "truefold.launch": Operation(_launch),
        "truefold.conform": Operation(functools.partial(_conform, device)),
        "truefold.attention_mask": Operation(_attention_mask),
        _ATTENTION: resolve(_ATTENTION)._replace(call=cuda_libraries.attention),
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


def _attention_mask(
    memo: list[bool | None],
    make: Callable[..., Any],
    operands: Sequence[Any],
    dtype: torch.dtype,
    make_on_cpu: Callable[..., Any] | None = None,
    elements: int = 0,
) -> tuple[torch.Tensor | None, bool]:
    """Attention's `attn_mask` and `is_causal`, for a bool mask that depends on sizes alone.

    The first call at each size looks at the mask. If it hides nothing, or just the future, no
    later call builds it, and attention can take its fastest kernel.
    """
    if not memo and make_on_cpu and elements <= _SMALL_MASK:
        memo.append(_as_flag(*make_on_cpu(None, *operands)))
    if not memo or memo[0] is None:
        (mask,) = make(None, *operands)
        if not memo and not (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
            memo.append(_as_flag(mask))
        if not memo or memo[0] is None:
            additive = torch.full(mask.shape, -math.inf, dtype=dtype, device=mask.device)
            return additive.masked_fill_(mask, 0), False
    return None, memo[0]


def _as_flag(mask: torch.Tensor) -> bool | None:
    """The `is_causal` that says the same as `mask`, if there is one."""
    if mask.all():
        return False
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
    return True if (mask == causal).all() else None
