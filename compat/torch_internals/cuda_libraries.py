"""Ways around the time that cuBLAS and cuDNN take to start."""

from __future__ import annotations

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
    arguments = (query, key, value, mask, dropout, causal)
    if mask is None and query.dim() == key.dim() == 4 and query.is_cuda:
        batch, heads, length, width = query.shape
        # Other widths would need padding.
        if batch * heads * length * key.shape[2] <= _FEW_SCORES and width % 8 == 0:
            grouped = [options.get("enable_gqa", False)] * hasattr(_C._SDPAParams, "enable_gqa")
            if _C._can_use_flash_attention(_C._SDPAParams(*arguments, *grouped), False):
                flash = _C._VariableFunctions._scaled_dot_product_flash_attention
                return flash(query, key, value, dropout, causal, scale=options.get("scale"))[0]
    return _C._nn.scaled_dot_product_attention(*arguments, **options)
