"""The Newton-Schulz iteration on a batch of matrices, in cuBLAS's products."""

from __future__ import annotations

import torch
from torch import Tensor

# The fewest rows of a panel of a symmetric product, and the most panels.
PANEL_ROWS = 512
MOST_PANELS = 4


def orthogonalize(
    x: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float | Tensor
) -> Tensor:
    """Each matrix of `x`, with its singular values moved towards 1. It overwrites `x`.

    A step is `x = a * x + (b * gram + c * gram @ gram) @ x`, with `gram = x @ x.mT` on the shorter
    side. The scratch is one more `x` and two of `gram`.
    """
    a, b, c = coefficients
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps))
    tall, side = x.shape[1] > x.shape[2], min(x.shape[1:])
    gram, polynomial = x.new_empty(2, len(x), side, side)
    spare = torch.empty_like(x)
    if tall:
        x, spare = x.mT, spare.mT
    panels = _panels(side)
    for _ in range(steps):
        for rows, onward in panels:
            torch.bmm(x[:, rows], x[:, onward].mT, out=gram[:, rows, onward])
        _mirror(gram, panels)
        for rows, onward in panels:
            part, out = gram[:, rows, onward], polynomial[:, rows, onward]
            torch.baddbmm(part, gram[:, rows], gram[:, :, onward], beta=b, alpha=c, out=out)
        _mirror(polynomial, panels)
        x, spare = torch.baddbmm(x, polynomial, x, beta=a, out=spare), x
    return x.mT if tall else x


def _panels(side: int) -> list[tuple[slice, slice]]:
    """Bands of a symmetric matrix's rows, each with its columns from the diagonal on."""
    count = max(1, min(side // PANEL_ROWS, MOST_PANELS))
    # Whole tiles of a product, and aligned addresses.
    unit = max(1, PANEL_ROWS // 4)
    height = -(-side // (count * unit)) * unit
    return [(slice(start, start + height), slice(start, side)) for start in range(0, side, height)]


def _mirror(matrices: Tensor, panels: list[tuple[slice, slice]]) -> None:
    for rows, _ in panels[:-1]:
        matrices[:, rows.stop :, rows] = matrices[:, rows, rows.stop :].mT
