"""Rounding to 16 bits without losing small updates, as torch operations and as Triton source.

The two forms draw the same random bits: a hash of the seed, the parameter's position, its step
count and the element's index. No generator's state is read or advanced.
"""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from truefold.optim.engine.layout import Numbering

# The multipliers of a two-round xorshift hash, and an odd one that spreads consecutive values.
# Each is below 2**31, since every Triton and every device has signed 32-bit arithmetic.
_FIRST, _SECOND, _SPREAD = 0x21F0AAAD, 0x735A2D97, 0x61C88647
_SMALLEST_NORMAL_FP16 = 2.0**-14

SOURCE = f"""
@triton.jit
def mix(x):
    x = (x ^ ((x >> 16) & 0xFFFF)) * {_FIRST:#x}
    x = (x ^ ((x >> 15) & 0x1FFFF)) * {_SECOND:#x}
    return x ^ ((x >> 15) & 0x1FFFF)


@triton.jit
def key_of_step(key, step):
    return mix(key + step.to(tl.int32) * {_SPREAD:#x})


@triton.jit
def draw(key, element):
    bits = mix(element + key)
    return bits & 0xFFFF, ((bits * {_SPREAD:#x}) >> 16) & 0xFFFF, (bits >> 16) & 0xFFFF


@triton.jit
def draw_for_codes(key, element):
    signed = element * {_SPREAD:#x} + key
    squared = element * {_SECOND:#x} + mix(key + 1)
    return (signed >> 12) & 0xFFFFF, (squared >> 12) & 0xFFFFF


@triton.jit
def stochastic_bf16(x, noise):
    cut = ((x.to(tl.int32, bitcast=True) + noise) & -0x10000).to(tl.float32, bitcast=True)
    return tl.where(x == x, cut, x).to(tl.bfloat16)


@triton.jit
def stochastic_fp16(x, noise):
    bits = x.to(tl.int32, bitcast=True)
    size = (bits & 0x7FFFFFFF).to(tl.float32, bitcast=True)
    lift = tl.where(size < {_SMALLEST_NORMAL_FP16}, {_SMALLEST_NORMAL_FP16}, 0.0)
    cut = ((size + lift).to(tl.int32, bitcast=True) + (noise >> 3)) & -0x2000
    lowered = (cut.to(tl.float32, bitcast=True) - lift).to(tl.int32, bitcast=True)
    signed = (lowered | (bits ^ (bits & 0x7FFFFFFF))).to(tl.float32, bitcast=True)
    return tl.where(x == x, signed, x).to(tl.float16)
"""


class Noise:
    """The random bits of the elements at `index`, at the step whose count is `step`."""

    def __init__(
        self, key: int, step: Tensor, numbering: Numbering, index: Sequence[slice]
    ) -> None:
        self._key = _mix(step.to(torch.int32) * _SPREAD + key)
        self._element = self._key.new_full((), _wrapped(numbering.origin))
        for part, stride in zip(index, numbering.strides, strict=True):
            along = torch.arange(part.start, part.stop, device=step.device).to(torch.int32)
            self._element = self._element.unsqueeze(-1) + along * _wrapped(stride)

    @functools.cached_property
    def _bits(self) -> Tensor:
        return _mix(self._element + self._key)

    def for_param(self) -> Tensor:
        """Sixteen bits for each element."""
        return self._bits & 0xFFFF

    def for_moment(self, squared: bool) -> Tensor:
        """Sixteen others."""
        return ((self._bits if squared else self._bits * _SPREAD) >> 16) & 0xFFFF

    def for_codes(self, squared: bool) -> Tensor:
        """Twenty bits for an 8-bit moment, whose kernel cannot spare a hash for each element.

        They are an arithmetic sequence from a random start. So each element's are uniform, and
        independent from step to step, which is all that unbiased rounding needs.
        """
        stride, start = (_SECOND, _mix(self._key + 1)) if squared else (_SPREAD, self._key)
        return ((self._element * stride + start) >> 12) & 0xFFFFF


def key_of(seed: int, position: int) -> int:
    """The int32 from which one parameter's random bits are made."""
    digest = hashlib.blake2s(struct.pack("<QQ", seed, position), digest_size=4).digest()
    return int.from_bytes(digest, "little", signed=True)


def stochastic(x: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """`x` rounded to one of its two neighbours in `dtype`, so that its mean is `x`."""
    x = x.float()
    if dtype == torch.bfloat16:
        cut = ((x.view(torch.int32) + noise) & -0x10000).view(torch.float32)
    else:
        # Subnormals are spaced like the lowest normal numbers, so they are rounded up there.
        size = x.abs()
        lift = (size < _SMALLEST_NORMAL_FP16).float() * _SMALLEST_NORMAL_FP16
        bits = ((size + lift).view(torch.int32) + (noise >> 3)) & -0x2000
        cut = (bits.view(torch.float32) - lift).copysign(x)
    # The carry can turn a NaN's bits into a zero's.
    return torch.where(x == x, cut, x).to(dtype)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _FIRST
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _SECOND
    return x ^ ((x >> 15) & 0x1FFFF)


def _wrapped(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31
