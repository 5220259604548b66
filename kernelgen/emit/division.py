"""Division by a size that is known only at launch, as a multiplication by its reciprocal.

A GPU has no integer division, and emulates one in some 25 instructions. Barrett's method takes
five. Unlike the usual multiplier and shift, it needs no logarithm, which a symbolic size lacks.
"""

from __future__ import annotations

import torch

from truefold.kernelgen.emit.triton_writer import Writer, shape_of
from truefold.kernelgen.ir.expression import Node, cast


def reciprocal(divisor: int) -> int:
    """In units of 2**-32, and too small by at most one of them."""
    nonzero = divisor + 1 // (divisor + 1)  # 1 in place of 0, with no branch on a symbolic size.
    return (2**32 - 1) // nonzero


def quotient(writer: Writer, dividend: Node, divisor: Node, by_reciprocal: Node) -> Node:
    """`dividend // divisor`, of int32 numbers that are not negative."""
    factors = ", ".join(f"{writer.tensor(x)}.to(tl.uint32)" for x in (dividend, by_reciprocal))
    text = f"tl.umulhi({factors}).to(tl.int32)"
    # The product is too small by less than a half, so this is the quotient or the number before.
    estimate = writer.once("estimate", text, torch.int32, shape_of(dividend))
    return estimate + cast(dividend - estimate * divisor >= divisor, torch.int32)
