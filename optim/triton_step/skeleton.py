"""The Triton source that the update and the norm share: how a program finds its elements.

Both kernels take their tensors from a table (see `tables.py`), so sizes, strides, addresses and
hyperparameters are data. A program owns one chunk of one tensor. It takes what it can in 16-byte
accesses, and the rest by strides.

All source keeps to what Triton 2.0.0 compiles. `oldest` selects the forms that only it needs.
"""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import torch

from truefold.compat.kernel import Param
from truefold.optim.options import NARROW_DTYPES
from truefold.optim.triton_step.tables import Columns, Row

TABLE_PARAMS = (
    Param("rows", "*i64"),
    Param("owners", "*i32"),
    Param("tickets", "*i32"),
    Param("live", "*i64"),
)

SCALAR = """
@triton.jit
def scalar(address, otherwise):
    # The fp32 at an even address, the fp64 just before an odd one, or `otherwise` at 0.
    wide = (address & 1) == 1
    narrow = ((address & 1) == 0) & (address != 0)
    single = tl.load(address.to(tl.pointer_type(tl.float32)), mask=narrow).to(tl.float64)
    double = tl.load((address - 1).to(tl.pointer_type(tl.float64)), mask=wide)
    return tl.where(wide, double, tl.where(narrow, single, otherwise))
"""


class Geometry(NamedTuple):
    """How a kernel divides its work, in elements.

    Attributes:
        chunk: What one program owns.
        block: What it loads at once from dense, aligned tensors.
        strided_block: What it loads at once from others, whose offsets take more registers.
        prefetch: It loads each dense block while it computes the one before.
    """

    chunk: int
    block: int
    strided_block: int
    warps: int
    prefetch: bool = False


def fma_source(oldest: bool) -> str:
    """Defines `fma`."""
    return f"""
@triton.jit
def fma(a, b, c):
    # Left to choose what to fuse, the compiler may round the dense and strided loops apart.
    return {"a * b + c" if oldest else "tl.math.fma(a, b, c)"}
"""


def chunk_lines(geometry: Geometry, columns: Columns) -> list[str]:
    """Finds a program's tensor, and the `count` elements of it from `first` on that it owns."""
    return [
        "program = tl.program_id(0)",
        "owner = tl.load(owners + program)",
        f"row = rows + owner * {columns.row_words}",
        f"numel = tl.load(row + {field('numel')})",
        f"first = (program - tl.load(row + {field('first_program')})) * {geometry.chunk}",
        f"count = tl.where(numel - first < {geometry.chunk}, numel - first, {geometry.chunk})",
        "count = count.to(tl.int32)",
        f"dense = tl.load(row + {field('dense')}) != 0",
        f"dims = rows + tl.load(row + {field('dims')})",
        f"rank = tl.load(row + {field('rank')}).to(tl.int32)",
        f"grad = tl.load(live + tl.load(row + {field('grad')}))",
    ]


def ticket_lines(counter: str, geometry: Geometry, ordering: str) -> list[str]:
    """Counts this program off once all its threads get here. Thread 0 gets the count before."""
    # One lane of a vector, since Triton 2.0.0 garbles the result of a scalar atomic.
    return [
        "tl.debug_barrier()",
        f"thread = tl.arange(0, {32 * geometry.warps})",
        f"ticket = tl.atomic_add({counter} + thread, 1, mask=thread == 0{ordering})",
    ]


def offset_lines(columns: Columns, oldest: bool) -> list[str]:
    """Turns `lane` into the offset of each strided operand, by the sum that `Table` describes."""
    names = columns.strided
    jump = {name: word for word, name in enumerate(names, 1)}
    lines = ["flat = first + lane"]
    lines += [f"{name}_offset = flat * tl.load(dims + {jump[name]})" for name in names]
    # On Triton 2.0.0, a loop that carries several blocks costs the kernel its vector accesses.
    for together in [[name] for name in names] if oldest else [list(names)]:
        lines += [
            "for dim in range(1, rank):",
            f"    record = dims + dim * {columns.dim_words}",
            "    wraps = flat // tl.load(record)",
            *(f"    {name}_offset += wraps * tl.load(record + {jump[name]})" for name in together),
        ]
    return lines


def type_of(dtype: torch.dtype) -> str:
    """Triton's name for `dtype`."""
    return f"tl.{short(dtype)}"


def convert(value: str, stored: torch.dtype, target: torch.dtype) -> str:
    """`value` as `target`, on its way from or to memory that holds `stored`."""
    # Not every Triton converts between 16 and 64 bits.
    if stored in NARROW_DTYPES and target != torch.float32:
        value += ".to(tl.float32)"
    return f"{value}.to({type_of(target)})"


def pointer(address: str, dtype: torch.dtype) -> str:
    """An integer as a pointer."""
    return f"{address}.to(tl.pointer_type({type_of(dtype)}))"


def aligned(address: str, dtype: torch.dtype) -> str:
    """A multiple of 16 as a pointer."""
    # Both say that 16-byte accesses are safe: Triton 2.0 heeds the division, later ones the hint.
    return f"tl.multiple_of({pointer(f'({address} // 16 * 16)', dtype)}, 16)"


def field(name: str) -> int:
    """Which word of a row holds one of `Row`'s fields."""
    return Row._fields.index(name)


def indent(lines: Sequence[str], depth: int) -> str:
    """`lines` as a block."""
    return textwrap.indent("\n".join(lines), "    " * depth)


def short(dtype: torch.dtype) -> str:
    """Such as "float32"."""
    return str(dtype).removeprefix("torch.")
