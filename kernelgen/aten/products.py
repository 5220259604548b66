"""`linear` and attention on lazy tensors, for callers that know their rows to be few.

They are not in the table of rules: with many rows, the vendor's libraries do better.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truefold.kernelgen.aten import iteration_space
from truefold.kernelgen.aten.axes import SplitAxis
from truefold.kernelgen.aten.lazy import Context, History, Lazy, Site
from truefold.kernelgen.aten.pointwise_rules import operand
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir import products
from truefold.kernelgen.ir.computation import Computation, Known, TensorSpec, is_one
from truefold.kernelgen.ir.expression import Node, apply, bitcast, cast, const, convert, where
from truefold.kernelgen.ir.indexing import Coordinate, Index
from truefold.kernelgen.ir.opcodes import Op

# The biased exponent of the fp32 numbers whose last bit is worth 1.
_UNIT_EXPONENT = 150


@dataclass(frozen=True)
class Packed:
    """A matrix as integers of `bits` bits, with a scale and a zero point for each group of a row.

    Attributes:
        words: int32, [outputs, groups, words]. The fields of a word are neighbours in a row,
            from its low bits up.
        scales: [outputs, groups, 1], and so are `zeros`.
    """

    words: Lazy
    scales: Lazy
    zeros: Lazy
    bits: int

    @property
    def row(self) -> tuple[int, int, int]:
        """A row's groups, words and fields."""
        return self.words.sizes[1], self.words.sizes[2], 32 // self.bits

    def element(self, context: Context, index: Index) -> Node:
        """The weight at [output, group, word, field]."""
        at, field = index[:3], cast(index[3].position(context.space), torch.int32)
        # Converting an integer is eight times slower than arithmetic. So a field stays where it
        # is in a mantissa, under the exponent that makes its last bit worth 1.
        in_half = 16 // self.bits
        half = apply(
            Op.SHIFT_RIGHT, context.element(self.words, at), apply(Op.QUOTIENT, field, in_half) * 16
        )
        shift = apply(Op.REST, field, in_half) * self.bits
        # An instruction has room for one literal. With this in a register, `& |` is one.
        unit = context.number(_UNIT_EXPONENT, torch.int32)
        exponent = apply(Op.SHIFT_LEFT, unit - shift, 23)
        bits = half & apply(Op.SHIFT_LEFT, 2**self.bits - 1, shift) | exponent
        level = bitcast(bits, torch.float32) - bitcast(exponent, torch.float32)
        return products.dequantized(
            level, *(context.element(x, at) for x in (self.zeros, self.scales))
        )

    def unpacked(self) -> Lazy:
        """The matrix, as [outputs, groups, words, fields]."""
        sizes = (self.words.sizes[0], *self.row)
        return Lazy(sizes, self.scales.dtype, self.element, History.of([]))


def linear(x: Lazy, weight: Lazy | Packed, bias: Lazy | None) -> Lazy:
    packed = isinstance(weight, Packed)
    outputs = (weight.words if isinstance(weight, Packed) else weight).sizes[0]
    row = weight.row if isinstance(weight, Packed) else weight.sizes[1:]
    sizes = (*x.sizes[:-1], outputs)
    dims = tuple(range(len(sizes), len(sizes) + len(row)))
    site = Site(iteration_space.PRODUCT, (*sizes, *row), dims)

    def element(context: Context, index: Index) -> Node:
        folded, inner, inside = iteration_space.enter(
            context, site, (*index, *[context.zero] * len(row))
        )
        own = inside[len(sizes) - 1 :]
        along = context.offset(own[1:], TensorSpec.contiguous(row, x.dtype).strides)
        activation = inner.element(x, (*index[:-1], along))
        (total,) = folded.fold(
            products.dot(x.dtype, packed), activation, weight.element(inner, own)
        )
        return total if bias is None else total + operand(context, index, bias, x.dtype)

    return Lazy(sizes, x.dtype, element, History.of([x.history], site))


def attention(
    inputs: Sequence[TensorSpec], args: dict[str, Any], strides: Sequence[int], known: Known
) -> products.Attention:
    """`scaled_dot_product_attention` of [batch, heads, length, width] tensors, stored by `strides`.

    Heads that share their keys make an axis of their own, whether by `enable_gqa` or by a repeat.
    """
    heads, shared = (args[name].sizes[1] for name in ("query", "key"))
    groups = heads // shared
    for _ in range(2):
        try:
            return _attention(inputs, args, strides, known, groups)
        except SplitAxis as need:
            groups *= need.inner
            if need.axis != 1:
                break
    raise NotFusable("cannot fuse attention: an operand is a reshape of a computed value")


def _attention(
    inputs: Sequence[TensorSpec],
    args: dict[str, Any],
    strides: Sequence[int],
    known: Known,
    groups: int,
) -> products.Attention:
    query, key, value, mask = (args[name] for name in ("query", "key", "value", "attn_mask"))
    batch, heads, length, width = query.sizes
    sizes = (batch, heads // groups, groups, length, key.sizes[2], width, value.sizes[3])
    space = Computation("attention", sizes, (), inputs, known=known)
    context = Context(space, exact=True)
    row, group, member, position, past, depth, across = (
        Coordinate(tuple(int(a == axis and not is_one(n)) for a, n in enumerate(sizes)))
        for axis in range(len(sizes))
    )
    head = group.scaled(groups) + member

    def cached(tensor: Lazy, last: Coordinate) -> Node:
        own = head if tensor.sizes[1] == heads else group
        return context.element(tensor, (row, own, past, last))

    if any(each is not None and each.history.sites for each in (query, key, value, mask)):
        raise NotFusable("cannot fuse attention with a reduction before it")
    if key.sizes[1] not in (heads, heads // groups) or value.sizes[1] != key.sizes[1]:
        raise NotFusable("cannot fuse attention: its keys and values are repeated in two ways")
    bias = None if mask is None else context.element(mask, (row, head, position, past))
    if args["is_causal"]:
        bias = past.position(space) <= position.position(space)
    if bias is not None and bias.dtype is torch.bool:
        bias = where(bias, const(0, torch.float32), -math.inf)
    result = TensorSpec((batch, heads, length, sizes[-1]), tuple(strides), query.dtype)
    steps = context.offset((row, head, position, across), strides).steps
    space.store(convert(const(0, torch.float32), query.dtype), result, steps)
    scale = width**-0.5 if args["scale"] is None else args["scale"]
    operands = context.element(query, (row, head, position, depth)), cached(key, depth)
    return products.Attention(space, *operands, cached(value, across), bias, scale, query.dtype)
