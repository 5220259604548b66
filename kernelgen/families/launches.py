"""A plan is data: kernels, grids, arguments and scratch. Nothing here touches a device."""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from truefold.compat.kernel import Grid, KernelSource
from truefold.kernelgen.emit import division
from truefold.kernelgen.emit.addressing import Argument
from truefold.kernelgen.emit.generated import Generated
from truefold.kernelgen.ir.computation import ITEM_BYTES, Computation, TensorSpec
from truefold.kernelgen.ir.expression import Node
from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout
from truefold.kernelgen.tiling.sizing import ceil_div


@dataclass(frozen=True)
class Launch:
    """One kernel's launch. Its arguments are the pointers, then the numbers.

    A pointer is a buffer and a byte offset into it. Buffers are numbered inputs first, then
    outputs, then the scratch.
    """

    source: KernelSource
    grid: Grid
    pointers: tuple[tuple[int, int], ...]
    numbers: tuple[float, ...]


@dataclass(frozen=True)
class Plan:
    """What to allocate, and what to launch, in order."""

    schedule: str
    outputs: tuple[TensorSpec, ...]
    scratch_bytes: int
    launches: tuple[Launch, ...]


def plan_splits(
    layout: Layout, tile: Tile, splits: int, fields: Iterable[Node]
) -> tuple[dict[str, int], list[int]]:
    """Shares a row's steps among at most `splits` programs, each of which leaves these `fields`.

    Returns `launch_of`'s `named` and `partials`. The last of those is the size of the scratch.
    """
    named, offsets = {"splits": 1}, [0]
    if tile.split:
        steps = ceil_div(layout.length, tile.lanes * tile.unroll)
        named["steps"] = ceil_div(steps, splits)
        named["splits"] = ceil_div(steps, named["steps"])
        for field in fields:
            section = layout.rows * named["splits"] * ITEM_BYTES[field.dtype]
            offsets.append(offsets[-1] + ceil_div(section, 16) * 16)
    return named, offsets


def launch_of(
    kernel: Generated,
    grid: Grid,
    computation: Computation,
    layout: Layout,
    named: Mapping[str, int],
    partials: Sequence[int] = (),
) -> Launch:
    """`kernel`, with a value for each of its arguments.

    Args:
        named: The numbers that are the family's own.
        partials: Where each section of the scratch starts, in bytes.
    """

    def pointer(argument: Argument) -> tuple[int, int]:
        kind, number = argument[0], int(argument[1])
        if kind == "partial":
            return len(computation.inputs) + len(computation.outputs), partials[number]
        access = computation.accesses[number]
        assert access.buffer is not None
        return access.buffer, access.offset * ITEM_BYTES[computation.spec(access.buffer).dtype]

    def number(argument: Argument) -> float:
        match argument:
            case ("rows",):
                return layout.rows
            case ("length",):
                return layout.length
            case ("size", int(axis)):
                return layout.axes[axis].size
            case ("reciprocal", int(axis)):
                return division.reciprocal(layout.axes[axis].size)
            case ("stride", int(access), int(axis)):
                return layout.axes[axis].strides[access]
            case ("offset", int(access)):
                return computation.accesses[access].offset
            case ("number", int(index)):
                return representable(*computation.numbers[index])
        return named[str(argument[0])]

    count = sum(param.type.startswith("*") for param in kernel.source.params)
    pointers, numbers = kernel.arguments[:count], kernel.arguments[count:]
    return Launch(kernel.source, grid, tuple(map(pointer, pointers)), tuple(map(number, numbers)))


def representable(value: float, dtype: torch.dtype) -> float:
    """`value` as the kernel's type holds it: a float overflows to inf, and an int wraps."""
    if not isinstance(value, int | float):
        return value  # Symbolic.
    if dtype.is_floating_point:
        return ctypes.c_float(value).value if dtype is torch.float32 else float(value)
    return (ctypes.c_int32 if dtype is torch.int32 else ctypes.c_int64)(int(value)).value
