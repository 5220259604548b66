"""Folds that choose elements of a row: the one of a given rank, or one at random.

Neither can be made by merging states, so they have no `combine`, and only `families.selection`
plans them. Their first two fields are the chosen element's value and its position.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from truefold.kernelgen.ir.expression import (
    Node,
    apply,
    bitcast,
    cast,
    convert,
    is_nan,
    settled,
    where,
)
from truefold.kernelgen.ir.formulas import Row
from truefold.kernelgen.ir.monoids import Reduction, extreme
from truefold.kernelgen.ir.opcodes import Op

# The winners are put in order by comparing every pair, which past this costs more than a sort.
MAX_K = 512
# A draw picks one of 4096 lanes, and then one of at most as many elements that the lane has met.
DRAW_LANES = 4096
MAX_CLASSES = DRAW_LANES**2
DRAW_TYPES = (torch.float16, torch.bfloat16, torch.float32)
# What shapes a draw's distribution, in the order in which it applies, and each one's type.
DRAW_SETTINGS = {
    "temperature": torch.float32,
    "top_k": torch.int64,
    "top_p": torch.float32,
    "min_p": torch.float32,
}

# For each type of float: its bits as an integer, and the bits of the plainest NaN.
_AS_INTEGER = {
    torch.float32: (torch.int32, 0x7FC << 20),
    torch.float64: (torch.int64, 0x7FF8 << 48),
}
# Widened to fp32, a 16-bit float leaves the lower bits zero.
_KEY_BITS = {torch.bfloat16: 16, torch.float16: 19, torch.float64: 64, torch.int64: 64}


@dataclass(frozen=True, eq=False, kw_only=True)
class TopK(Reduction):
    """The element that a stable sort would put at a rank below `k`. The rank is the last operand.

    Attributes:
        dtype: The type to which the values are rounded.
    """

    k: int
    largest: bool
    dtype: torch.dtype

    def key(self, value: Node) -> Node:
        """An integer that is larger for an element that comes earlier."""
        key = ordered_bits(value)
        if self.largest:
            return key
        # The unused bits stay zero. A negation would keep them so too, but ptxas can lose one.
        return apply(Op.XOR, key, -1 << (torch.iinfo(key.dtype).bits - self.key_bits))

    @property
    def key_bits(self) -> int:
        """How many of a key's upper bits can be other than zero."""
        return _KEY_BITS.get(self.dtype, 32)


@dataclass(frozen=True, eq=False)
class Draw(Reduction):
    """An element drawn from the softmax of the values. `fields` names the operands."""


def is_selection(value: Node) -> bool:
    return value.op is Op.FOLD and isinstance(value.detail.reduction, (TopK, Draw))


def ordered_bits(value: Node) -> Node:
    """An integer in the order of `value`. Both zeros are one, and every NaN is above infinity."""
    if not value.is_float:
        return value
    dtype, nan = _AS_INTEGER[value.dtype]
    bits = bitcast(value, dtype)
    return where(is_nan(value), nan, where(bits < 0, extreme(dtype, largest=False) - bits, bits))


def ranked(
    row: Row, value: Node, dtype: torch.dtype, rank: Node, k: int, largest: bool
) -> tuple[Node, Node]:
    """The value and the index at `rank` among the row's `k` largest, or smallest."""
    value, position = convert(settled(value), dtype), row.position()
    if row.axes:
        value, position, _ = _top_k(k, largest, dtype).over(row.axes, value, position, rank)
    return value, cast(position, torch.int64)


def drawn(row: Row, logit: Node, seed: Node, number: Node, settings: Mapping[str, Node]) -> Node:
    """The index that `seed` draws in row `number`, under some of `DRAW_SETTINGS`."""
    position = row.position()
    if row.axes:
        given = [cast(value, DRAW_SETTINGS[name]) for name, value in settings.items()]
        operands = (settled(logit), position, seed, cast(number, torch.int64), *given)
        position = _draw(*settings).over(row.axes, *operands)[1]
    return cast(position, torch.int64)


@functools.cache
def _top_k(k: int, largest: bool, dtype: torch.dtype) -> TopK:
    return TopK("top_k", ("value", "position", "rank"), (), k=k, largest=largest, dtype=dtype)


@functools.cache
def _draw(*settings: str) -> Draw:
    return Draw("draw", ("logit", "position", "seed", "row", *settings), ())
