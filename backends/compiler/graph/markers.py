"""Calls that passes put in a graph, and that the block writer turns into ATen steps or none."""

from __future__ import annotations

from torch import Tensor


def written(tensor: Tensor, write: Tensor) -> Tensor:
    """`tensor` itself, once the in-place call `write` has run. Its readers so keep their order."""
    raise NotImplementedError


def dequantized(words: Tensor, scales: Tensor, zeros: Tensor, bits: int) -> Tensor:
    """The matrix that `quantization` has packed."""
    raise NotImplementedError
