"""A plan is data: kernels, grids, arguments and scratch. Nothing here touches a device."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import torch

from truefold import compat
from truefold.compat.kernel import KernelSource
from truefold.kernelgen.emit import row_kernel
from truefold.kernelgen.emit.addressing import Argument
from truefold.kernelgen.ir.computation import ITEM_BYTES, Computation, TensorSpec
from truefold.kernelgen.ir.stages import is_lane_by_lane, partial_states, stages
from truefold.kernelgen.tiling import forcing, heuristics
from truefold.kernelgen.tiling.heuristics import ceil_div
from truefold.kernelgen.tiling.kernel_spec import Blueprint, Operand, ScheduleName, Step, Tile
from truefold.kernelgen.tiling.layout import Layout, lay_out


@dataclass(frozen=True)
class Launch:
    """One kernel's launch. Its arguments are the pointers, then the numbers.

    A pointer is a buffer and a byte offset into it. Buffers are numbered inputs first, then
    outputs, then the scratch.
    """

    source: KernelSource
    grid: tuple[int, int, int]
    pointers: tuple[tuple[int, int], ...]
    numbers: tuple[float, ...]


@dataclass(frozen=True)
class Plan:
    """What to allocate, and what to launch, in order."""

    schedule: ScheduleName
    outputs: tuple[TensorSpec, ...]
    scratch_bytes: int
    launches: tuple[Launch, ...]


def make_plan(computation: Computation, processors: int = heuristics.PROCESSORS) -> Plan:
    """The plan under the flags in force, for a GPU with that many multiprocessors.

    No size of the computation may be zero.
    """
    flags, layout = compat.features(), lay_out(computation)
    stores = tuple(computation.stores)
    tile, splits = forcing.choose(layout, _workload(computation, layout), processors)
    operands = _operands(computation, layout, tile)
    blueprint = Blueprint(
        computation.title,
        stores,
        operands,
        len(layout.kept),
        len(layout.reduced),
        layout.wide,
        tile,
        flags.tl_reduce,
        flags.tl_propagate_nan,
    )
    sizes = {"rows": layout.rows, "length": layout.length}
    offsets = [0]
    if tile.split:
        steps = ceil_div(layout.length, tile.lanes * tile.unroll)
        sizes["steps"] = ceil_div(steps, splits)
        sizes["splits"] = splits = ceil_div(steps, sizes["steps"])
        for fold, field in partial_states(stores):
            section = layout.rows * splits * ITEM_BYTES[fold.args[field].dtype]
            offsets.append(offsets[-1] + ceil_div(section, 16) * 16)

    def pointer(argument: Argument) -> tuple[int, int]:
        kind, number = argument[0], int(argument[1])
        if kind == "partial":
            return len(computation.inputs) + len(computation.outputs), offsets[number]
        access = computation.accesses[number]
        assert access.buffer is not None
        return access.buffer, access.offset * ITEM_BYTES[computation.spec(access.buffer).dtype]

    def number(argument: Argument) -> float:
        match argument:
            case ("size", int(axis)):
                return layout.axes[axis].size
            case ("stride", int(access), int(axis)):
                return layout.axes[axis].strides[access]
            case ("offset", int(access)):
                return computation.accesses[access].offset
            case ("number", int(index)):
                return _representable(*computation.numbers[index])
        return sizes[str(argument[0])]

    launches = []
    for kernel in row_kernel.generate(blueprint):
        count = sum(param.type.startswith("*") for param in kernel.source.params)
        grid = (ceil_div(layout.rows, kernel.rows), splits if kernel.per_split else 1, 1)
        pointers = tuple(map(pointer, kernel.arguments[:count]))
        numbers = tuple(map(number, kernel.arguments[count:]))
        launches.append(Launch(kernel.source, grid, pointers, numbers))
    return Plan(tile.schedule, tuple(computation.outputs), offsets[-1], tuple(launches))


def plan_for(computation: Computation, device: torch.device) -> Plan:
    if device.type != "cuda":
        return make_plan(computation)
    return make_plan(computation, torch.cuda.get_device_properties(device).multi_processor_count)


def _workload(computation: Computation, layout: Layout) -> heuristics.Workload:
    groups = stages(computation.stores)
    folds = [fold for stage in groups for fold in stage]
    elementwise = [
        access
        for access, _ in computation.stores
        if any(layout.moves(access, axis) for axis in layout.reduced)
    ]
    return heuristics.Workload(
        stages=len(groups),
        stores_elements=bool(elementwise),
        state_bytes=sum(ITEM_BYTES[arg.dtype] for fold in folds for arg in fold.args),
        lane_by_lane=is_lane_by_lane(computation.stores, compat.features().tl_reduce),
        crosswise=any(layout.is_dense(a, axis) for a in elementwise for axis in layout.kept[:1]),
    )


def _operands(computation: Computation, layout: Layout, tile: Tile) -> tuple[Operand, ...]:
    vector_axes = layout.kept if tile.across_rows else layout.reduced
    operands = []
    for number, access in enumerate(computation.used_accesses()):
        vectors = (
            tile.vector > 1
            and not tile.peel
            and layout.allows_vectors(number, vector_axes[0], tile.vector)
        )
        other = Step.VECTORS if vectors else Step.ANY
        # Knowing that an outer stride is 1 gains nothing, and would make more kernels.
        innermost = [axes[0] for axes in (layout.kept, layout.reduced) if axes]
        steps = tuple(
            Step.ZERO
            if not layout.moves(number, axis)
            else Step.ONE
            if any(axis is each for each in innermost) and layout.is_dense(number, axis)
            else other
            for axis in layout.axes
        )
        if access.buffer is None:
            shifted = not layout.known(access.offset == 0)
            operands.append(Operand("position", None, steps, shifted=shifted))
            continue
        inputs = len(computation.inputs)
        name = f"in{access.buffer}" if access.buffer < inputs else f"out{access.buffer - inputs}"
        dtype = computation.spec(access.buffer).dtype
        peeled = tile.peel > 0 and _in_phase(layout, number, ITEM_BYTES[dtype], tile.vector)
        operands.append(Operand(name, dtype, steps, vectors, peeled))
    return tuple(operands)


def _in_phase(layout: Layout, access: int, item_bytes: int, width: int) -> bool:
    """Whether `access` is aligned at the same elements of every row as the leader."""
    leader = layout.leader
    return access == leader or bool(
        layout.aligned[access]
        and layout.aligned[leader]
        and item_bytes >= layout.item_bytes
        and access > leader  # The first peeled operand sets the phase.
        and layout.is_dense(access, layout.reduced[0])
        and all(
            layout.known((a.strides[access] - a.strides[leader]) % width == 0) for a in layout.kept
        )
    )


def _representable(value: float, dtype: torch.dtype) -> float:
    """`value` as the kernel's type holds it: a float overflows to inf, and an int wraps."""
    if not isinstance(value, int | float):
        return value  # Symbolic.
    if dtype.is_floating_point:
        return ctypes.c_float(value).value if dtype is torch.float32 else float(value)
    return (ctypes.c_int32 if dtype is torch.int32 else ctypes.c_int64)(int(value)).value
