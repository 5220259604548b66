"""The Triton source of the gradients' norm."""

from __future__ import annotations

import functools

import torch

from truefold.compat.kernel import KernelSource, Param
from truefold.optim.engine.param_info import math_dtype
from truefold.optim.triton_step.skeleton import (
    SCALAR,
    TABLE_PARAMS,
    Geometry,
    aligned,
    chunk_lines,
    convert,
    fma_source,
    indent,
    offset_lines,
    pointer,
    short,
    ticket_lines,
    type_of,
)
from truefold.optim.triton_step.tables import NO_GRADIENT, Columns

# Its two blocks are equal, so that the order of the sum does not depend on an address.
GEOMETRY = Geometry(chunk=32768, block=1024, strided_block=1024, warps=4)
COLUMNS = Columns(addressed=(), strided=("grad",))


@functools.cache
def norm_source(dtype: torch.dtype, geometry: Geometry, oldest: bool) -> KernelSource:
    """The kernel that sums the squares of a table's gradients, always in the same order.

    It leaves the sum at `total`, added to what was there if `carry`, and its root at `grad_norm`.
    """
    math = math_dtype(dtype)
    block, partials = geometry.block, geometry.block // 2
    # The only fence in Triton 2.0.0 is the one before a scalar atomic.
    fence = ["tl.atomic_add(tickets, 0)"] * oldest
    text = f"""\
# The norm of a table of {short(dtype)} gradients.
{SCALAR}
{fma_source(oldest)}

@triton.jit
def gradient_norm(
    rows, owners, tickets, live, partials, total, grad_norm, grad_scale, programs, carry
):
{indent(chunk_lines(geometry, COLUMNS), 1)}
    zero = (numel * 0).to(tl.float64)
    unscale = 1 / scalar(grad_scale, zero + 1).to({type_of(math)})
    present = tl.where(grad != {NO_GRADIENT}, count, 0)
    vectors = tl.where(dense & ((grad & 15) == 0), present, 0) // {block} * {block}
    squares = tl.zeros([{block}], {type_of(math)})
    for start in range(0, vectors, {block}):
        index = first + (start + tl.arange(0, {block}))
        g = {convert(f"tl.load({aligned('grad', dtype)} + index)", dtype, math)} * unscale
        squares = fma(g, g, squares)
    for start in range(vectors, present, {block}):
        lane = start + tl.arange(0, {block})
{indent(offset_lines(COLUMNS, oldest), 2)}
        loaded = tl.load({pointer("grad", dtype)} + grad_offset, mask=lane < present, other=0.0)
        g = {convert("loaded", dtype, math)} * unscale
        squares = fma(g, g, squares)
    tl.store(partials + program, tl.sum(squares, 0).to(tl.float64))

    # Whichever program finishes last adds up the partial sums.
{indent([*fence, *ticket_lines("tickets", geometry, "")], 1)}
    if tl.sum(tl.where(thread == 0, ticket, 0), 0) == programs - 1:
{indent(fence, 2)}
        sums = tl.zeros([{partials}], tl.float64)
        for start in range(0, programs, {partials}):
            which = start + tl.arange(0, {partials})
            partial = tl.load(partials + which, mask=which < programs, volatile=True)
            sums += tl.where(which < programs, partial, zero)
        before = tl.where(carry != 0, tl.load(total, mask=carry != 0), zero)
        result = tl.sum(sums, 0) + before
        tl.debug_barrier()
        tl.store(total, result)
        if (grad_norm & 1) == 1:
            tl.store((grad_norm - 1).to(tl.pointer_type(tl.float64)), tl.sqrt(result))
        else:
            tl.store(grad_norm.to(tl.pointer_type(tl.float32)), tl.sqrt(result).to(tl.float32))
        tl.store(tickets, 0)
"""
    params = (
        *TABLE_PARAMS,
        Param("partials", "*fp64"),
        Param("total", "*fp64"),
        Param("grad_norm", "i64"),
        Param("grad_scale", "i64"),
        Param("programs", "i32"),
        Param("carry", "i32"),
    )
    return KernelSource("gradient_norm", text, params, geometry.warps)
