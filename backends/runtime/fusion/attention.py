"""Which of torch's kernels runs an attention, and with what mask."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals.calls import cuda_libraries

# Up to this many scores, either attention kernel takes a few microseconds.
_FEW_SCORES = 1 << 20
# The CPU makes such a mask in less time than the GPU takes to load torch's kernels for it.
_SMALL_MASK = 1 << 16


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    """`scaled_dot_product_attention`, which takes the flash kernel for a small problem.

    torch may prefer cuDNN's, which is slow to load, and builds a plan for each new size.
    """
    if query.is_cuda and query.dim() == key.dim() == 4:
        batch, heads, length, width = query.shape
        if width % 8 == 0:  # torch pads other widths.
            query, key, value = _aligned(query), _aligned(key), _aligned(value)
            small = mask is None and batch * heads * length * key.shape[2] <= _FEW_SCORES
            operands = (query, key, value, dropout, causal)
            if small and cuda_libraries.suits_flash(*operands, options.get("enable_gqa", False)):
                return cuda_libraries.flash_attention(*operands, options.get("scale"))
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, dropout, causal, **options
    )


def _aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy, with rows that the fused kernels can read 16 bytes at a time."""
    if tensor.data_ptr() % 16 or math.gcd(*tensor.stride()[:-1]) * tensor.element_size() % 16:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def size_only_mask(
    memo: list[bool | None],
    make: Callable[..., Any],
    operands: Sequence[Any],
    dtype: torch.dtype,
    make_on_cpu: Callable[..., Any] | None = None,
    elements: int = 0,
) -> tuple[Tensor | None, bool]:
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


def _as_flag(mask: Tensor) -> bool | None:
    """The `is_causal` that says the same as `mask`, if there is one."""
    if mask.all():
        return False
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
    return True if (mask == causal).all() else None
