"""The Newton-Schulz iteration on a batch of matrices, in cuBLAS's products.

A step is `x = z @ x`, with `z = a + b * gram + c * gram @ gram` and `gram = x @ x.mT` on the
shorter side. Every product but the last is symmetric.
"""

from __future__ import annotations

import torch
from torch import Tensor

# The fewest rows of a panel of a symmetric product, and the most panels.
PANEL_ROWS = 512
MOST_PANELS = 4
# From this ratio of the sides on, three square products cost less than the two that they replace.
PAIRING_RATIO = 2

Coefficients = tuple[float, float, float]


def orthogonalize(x: Tensor, coefficients: Coefficients, steps: int, eps: float | Tensor) -> Tensor:
    """Each matrix of `x`, with its singular values moved towards 1. It overwrites `x`."""
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps))
    tall = x.shape[1] > x.shape[2]
    x = x.mT if tall else x
    iterate = _iterate_large if len(_panels(x.shape[1])) > 1 else _iterate_small
    x = iterate(x, torch.empty_like(x), coefficients, steps)
    return x.mT if tall else x


def _iterate_small(x: Tensor, spare: Tensor, coefficients: Coefficients, steps: int) -> Tensor:
    """In the fewest launches, and with torch's roundings."""
    a, b, c = coefficients
    gram, polynomial = x.new_empty(2, len(x), x.shape[1], x.shape[1])
    for _ in range(steps):
        torch.bmm(x, x.mT, out=gram)
        torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial)
        x, spare = torch.baddbmm(x, polynomial, x, beta=a, out=spare), x
    return x


def _iterate_large(x: Tensor, spare: Tensor, coefficients: Coefficients, steps: int) -> Tensor:
    """In the fewest multiplications, and with no copy of `x`.

    The next step's gram is `z @ gram @ z`, so a long `x` takes two steps in one product. Each
    step that is taken so magnifies the first gram's rounding errors by about `a * a`.
    """
    pairs = steps // 2 if x.shape[2] >= PAIRING_RATIO * x.shape[1] else 0
    for turn in range(steps - pairs):
        gram = _symmetric_product(x, x.mT)
        z = _polynomial(gram, coefficients)
        if turn < pairs:
            gram = _symmetric_product(_symmetric_product(z, gram), z)
            z = _symmetric_product(_polynomial(gram, coefficients), z)
        x, spare = torch.bmm(z, x, out=spare), x
        del gram, z  # So that the squares never take more memory than two of `x`.
    return x


def _symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    result = left.new_empty(len(left), left.shape[1], left.shape[1])
    for rows, onward in _panels(left.shape[1]):
        torch.bmm(left[:, rows], right[:, :, onward], out=result[:, rows, onward])
    return _mirrored(result)


def _polynomial(gram: Tensor, coefficients: Coefficients) -> Tensor:
    a, b, c = coefficients
    z = gram.clone()
    for rows, onward in _panels(gram.shape[1]):
        z[:, rows, onward].baddbmm_(gram[:, rows], gram[:, :, onward], beta=b, alpha=c)
    z.diagonal(dim1=1, dim2=2).add_(a)
    return _mirrored(z)


def _panels(side: int) -> list[tuple[slice, slice]]:
    """Bands of a symmetric matrix's rows, each with its columns from the diagonal on."""
    count = max(1, min(side // PANEL_ROWS, MOST_PANELS))
    # Whole tiles of a product, and aligned addresses.
    unit = max(1, PANEL_ROWS // 4)
    height = -(-side // (count * unit)) * unit
    return [(slice(start, start + height), slice(start, side)) for start in range(0, side, height)]


def _mirrored(matrices: Tensor) -> Tensor:
    for rows, _ in _panels(matrices.shape[1])[:-1]:
        matrices[:, rows.stop :, rows] = matrices[:, rows, rows.stop :].mT
    return matrices
