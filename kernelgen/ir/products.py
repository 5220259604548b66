"""Inner products and attention, in the terms that their families of kernel read."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch

from truefold.kernelgen.ir import monoids
from truefold.kernelgen.ir.computation import Computation
from truefold.kernelgen.ir.expression import Node, node
from truefold.kernelgen.ir.monoids import Reduction
from truefold.kernelgen.ir.opcodes import Op


@dataclass(frozen=True, eq=False)
class Dot(Reduction):
    """A sum of `activation * weight`, which tensor cores can take.

    Attributes:
        dtype: The type that the two operands have in torch.
        scaled: The weight is `(level - zero) * scale`.
    """

    dtype: torch.dtype = torch.float32
    scaled: bool = False


class Factors(NamedTuple):
    """A term of a dot. `weight` is the weight itself, or else its level, zero and scale."""

    activation: Node
    weight: tuple[Node, ...]


def dequantized(level: Node, zero: Node, scale: Node) -> Node:
    return node(Op.MUL, (node(Op.SUB, (level, zero), level.dtype), scale), level.dtype)


@functools.cache
def dot(dtype: torch.dtype, scaled: bool) -> Dot:
    def lift(activation: Node, weight: Node) -> tuple[Node]:
        return (node(Op.MUL, (activation, weight), weight.dtype),)

    total = monoids.total(torch.float32)
    return Dot("dot", ("total",), total.identity, lift, fold=total.fold, dtype=dtype, scaled=scaled)


def is_dot(value: Node) -> bool:
    return value.op is Op.FOLD and isinstance(value.detail.reduction, Dot)


def factors(fold: Node) -> Factors:
    activation, weight = fold.args[0].args
    if fold.detail.reduction.scaled:
        return Factors(activation, (*weight.args[0].args, weight.args[1]))
    return Factors(activation, (weight,))


@dataclass(frozen=True)
class Attention:
    """`softmax(query . key * scale + bias) . value`, with each operand an expression.

    Attributes:
        computation: Its last three axes are the keys, the keys' width and the values' width. Its
            one store says where the result goes.
        bias: -inf hides a key.
        dtype: The type that the operands have in torch.
    """

    computation: Computation
    query: Node
    key: Node
    value: Node
    bias: Node | None
    scale: float
    dtype: torch.dtype
