"""Moments in 8 bits, as torch operations and as Triton source.

An element is rounded to four significant bits, which makes it one of the 2048 levels that the 11
bits after an fp32's sign can name. Each block of 32 elements, in row-major order, has a scale: the
lowest level of a window that ends at the block's largest element. An element's code is its place
in that window.

    moment     code                  the window spans   what falls below it
    signed     a sign and 7 bits     2**16              becomes 0, for which the lowest place stands
    squared    8 bits                2**32              becomes the window's lowest level

So an outlier costs its neighbours no precision until it pushes them out of the window, and then it
can only shorten their steps. Every level is a bf16, and encoding a level leaves it as it is, so
state passes through a state dict unchanged.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32
SCALE_DTYPE = torch.int16

_DROPPED = 20  # The bits of an fp32 below a level.
_NAN = 0x7FC00000
_PIECE = 1 << 22

SOURCE = f"""
@triton.jit
def decode_signed(code, scale):
    bits = (code.to(tl.int32) << {_DROPPED}) & -0x78100000
    is_zero = bits.to(tl.float32, bitcast=True) == 0
    bits = tl.where(is_zero, bits, bits + (scale.to(tl.int32) << {_DROPPED}))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode_squared(code, scale):
    bits = (code.to(tl.int32) & 255) * {1 << _DROPPED} + (scale.to(tl.int32) << {_DROPPED})
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def place_in_window(bits, noise, levels):
    size = tl.minimum(bits & 0x7FFFFFFF, {_NAN:#x})
    top = (tl.max(size, 1)[:, None] + {(1 << _DROPPED) - 1}) >> {_DROPPED}
    scale = tl.maximum(top - levels, 0)
    return tl.maximum(size + noise - (scale << {_DROPPED}), 0) >> {_DROPPED}, scale


@triton.jit
def encode_signed(x, noise):
    bits = x.to(tl.int32, bitcast=True)
    place, scale = place_in_window(bits, noise, 127)
    return (place | ((bits >> 24) & 128)).to(tl.int8), scale.to(tl.int16)


@triton.jit
def encode_squared(x, noise):
    place, scale = place_in_window(x.to(tl.int32, bitcast=True), noise, 255)
    return place.to(tl.int8), scale.to(tl.int16)
"""


def scale_key(moment: str) -> str:
    """Where the state keeps the scales of `moment`."""
    return f"{moment}_scale"


def blocks(numel: int) -> int:
    """How many scales that many elements have."""
    return -(-numel // BLOCK)


def decode(codes: Tensor, scales: Tensor, squared: bool) -> Tensor:
    """The values, in fp32."""
    wide = _in_blocks(codes.to(torch.int32))
    place = wide & (255 if squared else 127)
    bits = (place + scales[:, None]) << _DROPPED
    if not squared:
        bits = bits.masked_fill_(place == 0, 0) | (wide & -(2**31))
    return _like(bits.view(torch.float32), codes)


def encode(x: Tensor, squared: bool, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Codes and scales. It rounds by 20 random bits for each element, or else to nearest."""
    bits = _in_blocks(x.float()).view(torch.int32)
    size = (bits & 0x7FFFFFFF).clamp_(max=_NAN)
    top = (size.amax(1, keepdim=True) + ((1 << _DROPPED) - 1)) >> _DROPPED
    scales = (top - (255 if squared else 127)).clamp_(min=0)
    nudge = 1 << (_DROPPED - 1) if noise is None else _in_blocks(noise)
    codes = (((size + nudge) >> _DROPPED) - scales).clamp_(min=0)
    if not squared:
        codes |= (bits >> 24) & 128
    return _like(codes.to(torch.int8), x), scales.flatten().to(SCALE_DTYPE)


def pieces(shape: Sequence[int], limit: int) -> Iterator[tuple[tuple[slice, ...], slice]]:
    """Indices of whole blocks, of about `limit` elements, each with the index of its scales.

    >>> [(index[0].stop, scales.stop) for index, scales in pieces((5, 48), 100)]
    [(2, 3), (4, 6), (5, 8)]
    """
    if not shape or not math.prod(shape):
        yield tuple(slice(0, size) for size in shape), slice(None)
        return
    inner = math.prod(shape[1:])
    unit = BLOCK // math.gcd(inner, BLOCK)
    rows = max(1, limit // (inner * unit)) * unit
    for start in range(0, shape[0], rows):
        stop = min(start + rows, shape[0])
        index = (slice(start, stop), *(slice(0, size) for size in shape[1:]))
        yield index, slice(start * inner // BLOCK, blocks(stop * inner))


def decode_into(values: Tensor, codes: Tensor, scales: Tensor, squared: bool) -> None:
    """`decode`, with no temporary of the whole size."""
    for index, own in pieces(codes.shape, _PIECE):
        values[index] = decode(codes[index], scales[own], squared)


def encode_into(codes: Tensor, scales: Tensor, values: Tensor, squared: bool) -> None:
    """`encode` to nearest, with no temporary of the whole size."""
    for index, own in pieces(codes.shape, _PIECE):
        codes[index], scales[own] = encode(values[index].to(codes.device), squared)


def _in_blocks(x: Tensor) -> Tensor:
    flat, missing = x.contiguous().view(-1), -x.numel() % BLOCK
    return (F.pad(flat, (0, missing)) if missing else flat).view(blocks(x.numel()), BLOCK)


def _like(blocked: Tensor, model: Tensor) -> Tensor:
    return blocked.flatten()[: model.numel()].view(model.shape)
