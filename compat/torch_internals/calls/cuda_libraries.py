"""Ways around the time that cuBLAS and cuDNN take to start."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C
# Up to this many scores, either attention kernel takes a few microseconds.
_FEW_SCORES = 1 << 20


def start_cublas(device: torch.device) -> None:
    """Loads cuBLAS, and keeps no memory. No CUDA graph may exist yet: all workspaces are freed."""
    matrix = torch.empty(128, 768, dtype=torch.bfloat16, device=device)
    torch.nn.functional.linear(matrix, matrix)
    _C._cuda_clearCublasWorkspaces()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Any:
    """`scaled_dot_product_attention`, which takes the flash kernel for a small problem.

    torch may prefer cuDNN's, which is slow to load, and builds a plan for each new size.
    """
    if query.is_cuda and query.dim() == key.dim() == 4:
        batch, heads, length, width = query.shape
        if width % 8 == 0:  # torch pads other widths.
            query, key, value = _aligned(query), _aligned(key), _aligned(value)
            small = mask is None and batch * heads * length * key.shape[2] <= _FEW_SCORES
            if small and _suits_flash(query, key, value, None, dropout, causal, **options):
                flash = _C._VariableFunctions._scaled_dot_product_flash_attention
                return flash(query, key, value, dropout, causal, scale=options.get("scale"))[0]
    return _C._nn.scaled_dot_product_attention(query, key, value, mask, dropout, causal, **options)


def _suits_flash(*arguments: Any, scale: float | None = None, enable_gqa: bool = False) -> Any:
    grouped = [enable_gqa] * hasattr(_C._SDPAParams, "enable_gqa")  # From torch 2.5.
    return _C._can_use_flash_attention(_C._SDPAParams(*arguments, *grouped), False)


def _aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy, with rows that the fused kernels can read 16 bytes at a time."""
    if tensor.data_ptr() % 16 or math.gcd(*tensor.stride()[:-1]) * tensor.element_size() % 16:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
