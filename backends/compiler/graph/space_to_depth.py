"""Turns a strided convolution of an image into one that tensor cores can take."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truefold.compat.torch_internals.graphs import export

# cuDNN's tensor core kernels take channels in multiples of this.
_CHANNELS = 8


def space_to_depth(
    x: Tensor, weight: Tensor, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> tuple[Tensor, Tensor] | None:
    """Operands that give the same result at stride 1 with no padding, if cuDNN is quicker on them.

    An image has too few channels for tensor cores. Here the pixels of each stride's cell become
    channels, so a patch embedding is a 1 x 1 convolution, and a 7 x 7 stem of stride 2 is 4 x 4.
    """
    channels, *window = list[Any](map(export.size_key, weight.shape[1:]))
    strides, paddings = _pair(stride), _pair(padding)
    if not all(isinstance(each, int) for each in (channels, *window, *strides, *paddings)):
        return None
    if channels >= _CHANNELS or min(strides) < 2 or _pair(dilation) != [1, 1] or groups != 1:
        return None
    if any(size < step for size, step in zip(window, strides, strict=True)):
        return None
    spare = -channels * math.prod(strides) % _CHANNELS and -channels % (_CHANNELS // 2)
    x_ends, weight_ends = list[Any](), list[Any]()
    for size, width, step, before in zip(x.shape[2:], window, strides, paddings, strict=True):
        taps = -(-width // step)
        cells = (size + 2 * before - width) // step + taps
        x_ends[:0] = before, cells * step - size - before
        weight_ends[:0] = 0, taps * step - width
    pairs = ((x, x_ends), (weight, weight_ends))
    x, weight = (
        _cells_as_channels(_padded(each, [*ends, 0, spare]), *strides) for each, ends in pairs
    )
    return x, weight


def _padded(x: Tensor, ends: list[Any]) -> Tensor:
    return x if all(export.size_key(each) == 0 for each in ends) else F.pad(x, ends)


def _cells_as_channels(x: Tensor, tall: int, wide: int) -> Tensor:
    cells: Tensor = x.unflatten(3, (-1, wide)).unflatten(2, (-1, tall))
    return cells.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)


def _pair(value: Any) -> list[Any]:
    pair = (value[0], value[-1]) if isinstance(value, list | tuple) else (value, value)
    return [export.size_key(each) if isinstance(each, torch.SymInt) else each for each in pair]
