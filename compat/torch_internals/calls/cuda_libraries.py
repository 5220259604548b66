"""The private calls that start cuBLAS, and that reach the flash attention kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def start_cublas(device: torch.device) -> None:
    """Loads cuBLAS, and keeps no memory. No CUDA graph may exist yet: all workspaces are freed."""
    matrix = torch.empty(128, 768, dtype=torch.bfloat16, device=device)
    torch.nn.functional.linear(matrix, matrix)
    _C._cuda_clearCublasWorkspaces()


def suits_flash(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, enable_gqa: bool
) -> bool:
    """Whether `flash_attention` takes these, and is turned on."""
    grouped = [enable_gqa] * hasattr(_C._SDPAParams, "enable_gqa")  # From torch 2.5.
    params = _C._SDPAParams(query, key, value, None, dropout, causal, *grouped)
    return bool(_C._can_use_flash_attention(params, False))


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, causal: bool, scale: float | None
) -> Tensor:
    """`scaled_dot_product_attention` with no mask, on the flash kernel."""
    flash = _C._VariableFunctions._scaled_dot_product_flash_attention
    result: Tensor = flash(query, key, value, dropout, causal, scale=scale)[0]
    return result
