"""Does 16-bit arithmetic in 16 bits, two elements to an instruction, with no change of a bit.

torch computes a sum or a product of 16-bit floats in fp32, and rounds it. fp32 has more than twice
their digits, so that gives what one rounding of the exact result gives.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from truefold.kernelgen.ir.computation import Computation, roots_of
from truefold.kernelgen.ir.expression import Node, apply, fits, node, settled, walk
from truefold.kernelgen.ir.opcodes import Op

_PACKED_TYPES = (torch.float16, torch.bfloat16)


def packed(value: Node, bound: Callable[[Node], Node]) -> Node | None:
    """`value` as one packed operation, if it is a rounded sum or product of 16-bit floats.

    Args:
        bound: Gives an operand as an expression of the kernel's variables.
    """
    if value.op is not Op.NARROW or value.detail not in _PACKED_TYPES:
        return None
    (exact,), dtype = value.args, value.detail
    if exact.op not in (Op.ADD, Op.SUB, Op.MUL, Op.ROUNDED_MUL):
        return None
    if not all(fits(arg, dtype) for arg in exact.args):
        return None
    a, b = (unrounded(bound(arg), dtype) for arg in exact.args)
    # Before sm_90, bf16 has no instruction but this one. Adding -0.0 keeps the sign of a zero.
    operands = {Op.ADD: (a, 1, b), Op.SUB: (b, -1, a)}.get(exact.op, (a, b, -0.0))
    return apply(Op.PACKED_FMA, *operands, detail=dtype)


def uncontracted(value: Node, args: list[Node], inline_asm: bool) -> list[Node]:
    """The operands of `value`, with a product that it rounds to 16 bits kept from contraction.

    LLVM makes a 16-bit product of that too, but then contracts it with a 16-bit sum that reads
    it, and the rounding between them is lost. It cannot see into the assembly that rounds to bf16.
    """
    exposed = (torch.float16,) if inline_asm else _PACKED_TYPES
    rounds = value.op is Op.NARROW and value.detail in exposed
    return [settled(args[0])] if rounds and args[0].op is Op.MUL else args


def with_wide_operands(computation: Computation) -> Computation:
    """`computation`, in a form whose bf16 operands LLVM cannot convert to fp16.

    Where a sum or a product is rounded to fp16 and no operand has more digits, LLVM does it in
    fp16. It counts bf16 as such, and overlooks its range. It cannot see through a rounded product.
    """
    nodes = walk(roots_of(computation.stores))
    held = {each.detail.dtype if each.op is Op.LOAD else each.detail for each in nodes}
    buffers = {spec.dtype for spec in (*computation.inputs, *computation.outputs)}
    if torch.bfloat16 not in held or torch.float16 not in held | buffers:
        return computation

    def hidden(value: Node) -> Node:
        plain = value.op in (Op.LOAD, Op.CONST, Op.NARROW, Op.ROUNDED_MUL) or not value.is_float
        return value if plain else apply(Op.ROUNDED_MUL, value, 1)

    done: dict[Node, Node] = {}
    for each in nodes:
        rounds = each.op is Op.NARROW and each.detail is torch.float16
        args = (hidden(done[arg]) if rounds else done[arg] for arg in each.args)
        done[each] = node(each.op, args, each.dtype, each.detail)
    stores = [store.mapped(done.__getitem__) for store in computation.stores]
    for at, store in enumerate(stores):
        buffer = computation.accesses[store.access].buffer
        if buffer is not None and computation.spec(buffer).dtype is torch.float16:
            stores[at] = replace(store, value=hidden(store.value))
    return replace(computation, stores=stores)


def unrounded(value: Node, dtype: torch.dtype) -> Node:
    """`value` without its rounding to `dtype`, for a reader that converts it to `dtype` anyway."""
    is_rounded = value.op is Op.NARROW and value.detail is dtype and value.is_float
    return value.args[0] if is_rounded else value
