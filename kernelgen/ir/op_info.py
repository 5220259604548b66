"""What a row of the table of operations holds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from truefold.kernelgen.ir.expression import Node

# The detail of a node that is computed by its `fast_approx`.
APPROXIMATE = object()


@dataclass(frozen=True)
class Either:
    """One form where a condition holds, and another where it does not.

    The condition is the operands' kind of type, a 16-bit type to narrow to, or a feature flag.
    """

    when: Literal["bool", "float", "fp32", "int32", "bf16", "tl_propagate_nan", "tl_inline_asm"]
    then: Form
    otherwise: Form


# A template of Triton, or a function that builds the same value from simpler operations. In a
# template `{0}` is an operand, `{type}` the result's type, and `{detail}` the node's detail.
Form = str | Callable[..., Node] | Either
# From the result's gradient, the result and the operands, to each operand's gradient, if any.
Derivative = Callable[..., Sequence[Node | None]]


@dataclass(frozen=True)
class Typing:
    """How torch brings an operator's operands to one type.

    Attributes:
        takes: The types for which there is a kernel.
        operands: That type: the result's, the one that they promote to, or bool.
        scalars: Beside 16-bit floats, a Python number is either `converted` to that type, or
            only `widened` to the fp32 in which it is computed. Tensors are always converted, and
            so is anything beside integers.
        discontinuous: The last bit of an operand can change the result by much.
    """

    takes: Literal["floats", "integers", "any"]
    operands: Literal["result", "promoted", "bool"] = "result"
    scalars: Literal["widened", "converted"] = "widened"
    discontinuous: bool = False


@dataclass(frozen=True)
class OpInfo:
    """All that an operation means. Each function gets a node's detail last, if it has one.

    Attributes:
        triton: How a kernel computes it.
        torch: How torch does.
        derivative: torch's own rule, at kinks too.
        typing: Its rule for types and scalars.
        aten: The ATen operators that are just this, with their arguments in the same order.
        fast_approx: A quicker form, right to a few ulps of fp32, for 16-bit results.
    """

    triton: Form
    torch: Callable[..., Tensor]
    derivative: Derivative
    typing: Typing
    aten: tuple[str, ...] = ()
    fast_approx: Callable[..., Node] | None = None
