"""The family of the row kernel: every fold is over the reduced axes, or the serial one."""

from __future__ import annotations

from dataclasses import replace

from truefold.kernelgen.emit import row_kernel
from truefold.kernelgen.emit.expanding import flags_in_force
from truefold.kernelgen.families import reloads
from truefold.kernelgen.families.chaining import chained
from truefold.kernelgen.families.launches import Plan, launch_of, plan_splits
from truefold.kernelgen.ir.computation import ITEM_BYTES, Computation, roots_of
from truefold.kernelgen.ir.expression import walk
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.stages import is_lane_by_lane, need_no_fold, partial_states, stages
from truefold.kernelgen.tiling import forcing
from truefold.kernelgen.tiling.column_tiles import sweeps_apart
from truefold.kernelgen.tiling.layout import Layout, lay_out
from truefold.kernelgen.tiling.operands import spec_of
from truefold.kernelgen.tiling.sizing import ceil_div
from truefold.kernelgen.tiling.workload import Workload


def plan(computation: Computation, processors: int) -> Plan:
    layout = lay_out(computation)
    if axes := _transposed_axes(computation, layout):
        computation = replace(computation, reduced=axes)
        layout = lay_out(computation)
    work = _workload(computation, layout)
    if not sweeps_apart(layout, work, processors):
        return _plan(computation, layout, work, processors)
    plans = []
    for part in reloads.between_sweeps(computation):
        layout = lay_out(part)
        work = _workload(part, layout)
        plans.append(_plan(part, layout, replace(work, read_again=work.stages > 0), processors))
    return chained(computation, plans)


def _plan(computation: Computation, layout: Layout, work: Workload, processors: int) -> Plan:
    tile, splits = forcing.choose(layout, work, processors)
    fields = (fold.args[field] for fold, field in partial_states(computation.stores))
    named, offsets = plan_splits(layout, tile, splits, fields)
    launches = []
    for kernel in row_kernel.generate(spec_of(computation, layout, tile, flags_in_force())):
        grid = (ceil_div(layout.rows, kernel.rows), named["splits"] if kernel.per_split else 1, 1)
        launches.append(launch_of(kernel, grid, computation, layout, named, offsets))
    return Plan(tile.schedule, tuple(computation.outputs), offsets[-1], tuple(launches))


def _transposed_axes(computation: Computation, layout: Layout) -> tuple[int, ...]:
    """The leader's innermost axes, if pointwise work transposes. Its tile then needs lanes too."""
    if layout.reduced or layout.serial or len(layout.kept) < 2:
        return ()
    if not (need_no_fold(computation.stores) and layout.transposes(*layout.kept[:2])):
        return ()
    strides, known = computation.accesses[layout.leader].strides, layout.known
    moving = sorted(computation.real(computation.moving(strides)))
    return tuple(axis for axis in moving if known(strides[axis] < layout.kept[0].size))


def _workload(computation: Computation, layout: Layout) -> Workload:
    groups = stages(roots_of(computation.stores))
    folds = [fold for stage in groups for fold in stage]
    row = computation.real(computation.reduced)
    elementwise = [each for each in computation.stores if computation.store_axes(each) & row]
    with_the_fold = len(groups) == 1 and layout.across_rows(layout.leader)
    axes = computation.axes_under(roots_of(computation.stores))
    loaded = [axes[each] for each in axes if each.op is Op.LOAD and axes[each] & row]
    return Workload(
        stages=len(groups),
        stores_elements=bool(elementwise) and not (with_the_fold and need_no_fold(elementwise)),
        state_bytes=sum(ITEM_BYTES[arg.dtype] for fold in folds for arg in fold.args),
        lane_by_lane=is_lane_by_lane(computation.stores, "tl_reduce" in flags_in_force()),
        element_nodes=len(list(walk(roots_of(elementwise)))),
        loads=sum(not (layout.kept and each <= row) for each in loaded),
        crosswise=any(
            layout.is_dense(each.access, axis) for each in elementwise for axis in layout.kept[:1]
        ),
    )
