"""Counter-based random numbers: each is a hash of a seed and an element's number.

So a kernel needs no state, any tile gives the same draw, and a backward pass can draw again in
place of saving a mask. Philox would cost 40 instructions more for each element, which is over the
whole budget of a 16-bit kernel at memory speed. Even this hash is shared by two neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from truefold.kernelgen.ir import torch_eval
from truefold.kernelgen.ir.expression import Node, apply, cast, placeholder, where
from truefold.kernelgen.ir.opcodes import Op

# The shifts and multipliers of MurmurHash3's 32-bit finalizer, in which each bit of the input
# flips each bit of the output half of the time.
_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35))
_GOLDEN = 0x9E3779B9
_MANTISSA = 24


def uniform_at(seed: Node, position: Node) -> Node:
    """An fp32 number in [0, 1), for an int64 `seed` and an integer `position`."""
    first, second = (_mix(half) for half in _halves(seed))
    pair, is_odd = apply(Op.QUOTIENT, position, 2), (position & 1).ne(0)
    if pair.dtype is torch.int64:
        pair, upper = _halves(pair)
        second = second + upper * _signed(_GOLDEN)
    # With a key before and after the first mix, no two seeds give shifted copies of one stream.
    bits = _mix(apply(Op.XOR, _mix(pair * _signed(_GOLDEN) + first), second))
    # The points (h, h * golden ratio) are a lattice that fills the square evenly, down to 2**-16.
    bits = where(is_odd, bits * _signed(_GOLDEN), bits)
    return cast(_shifted(bits, 32 - _MANTISSA), torch.float32) * 2.0**-_MANTISSA


def uniform(seed: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """The same numbers for a contiguous tensor of `size`, by torch's operations."""
    holes = placeholder(torch.int64, "seed"), placeholder(torch.int64, "position")
    given = seed, torch.arange(math.prod(size), device=seed.device).view(tuple(size))
    known = dict(zip(holes, given, strict=True))
    return torch_eval.compute([uniform_at(*holes)], known, seed.device)[0]


def _halves(number: Node) -> tuple[Node, Node]:
    return cast(number, torch.int32), cast(_shifted(number, 32), torch.int32)


def _mix(bits: Node) -> Node:
    for shift, multiplier in _ROUNDS:
        bits = apply(Op.XOR, bits, _shifted(bits, shift)) * _signed(multiplier)
    return bits


def _shifted(bits: Node, count: int) -> Node:
    """Shifted right, with zeros coming in. Tritons differ on what `>>` brings in."""
    width = torch.iinfo(bits.dtype).bits
    return apply(Op.SHIFT_RIGHT, bits, count) & ((1 << (width - count)) - 1)


def _signed(word: int) -> int:
    return word - (1 << 32) if word >> 31 else word
