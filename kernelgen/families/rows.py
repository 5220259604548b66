"""The family of the row kernel: every fold is over the reduced axes, or the serial one."""

from __future__ import annotations

from truefold.kernelgen.emit import row_kernel
from truefold.kernelgen.emit.expanding import Flags, flags_in_force
from truefold.kernelgen.families.launches import Plan, launch_of, plan_splits
from truefold.kernelgen.ir.computation import ITEM_BYTES, Computation, roots_of
from truefold.kernelgen.ir.expression import walk
from truefold.kernelgen.ir.stages import is_lane_by_lane, need_no_fold, partial_states, stages
from truefold.kernelgen.tiling import forcing
from truefold.kernelgen.tiling.heuristics import Workload, ceil_div
from truefold.kernelgen.tiling.layout import Layout, lay_out
from truefold.kernelgen.tiling.operands import spec_of


def plan(computation: Computation, processors: int) -> Plan:
    flags, layout = flags_in_force(), lay_out(computation)
    tile, splits = forcing.choose(layout, _workload(computation, layout, flags), processors)
    fields = (fold.args[field] for fold, field in partial_states(computation.stores))
    named, offsets = plan_splits(layout, tile, splits, fields)
    launches = []
    for kernel in row_kernel.generate(spec_of(computation, layout, tile, flags)):
        grid = (ceil_div(layout.rows, kernel.rows), named["splits"] if kernel.per_split else 1, 1)
        launches.append(launch_of(kernel, grid, computation, layout, named, offsets))
    return Plan(tile.schedule, tuple(computation.outputs), offsets[-1], tuple(launches))


def _workload(computation: Computation, layout: Layout, flags: Flags) -> Workload:
    groups = stages(roots_of(computation.stores))
    folds = [fold for stage in groups for fold in stage]
    row = computation.real(computation.reduced)
    elementwise = [each for each in computation.stores if computation.store_axes(each) & row]
    with_the_fold = len(groups) == 1 and layout.across_rows(layout.leader)
    return Workload(
        stages=len(groups),
        stores_elements=bool(elementwise) and not (with_the_fold and need_no_fold(elementwise)),
        state_bytes=sum(ITEM_BYTES[arg.dtype] for fold in folds for arg in fold.args),
        lane_by_lane=is_lane_by_lane(computation.stores, "tl_reduce" in flags),
        element_nodes=len(list(walk(roots_of(elementwise)))),
        crosswise=any(
            layout.is_dense(each.access, axis) for each in elementwise for axis in layout.kept[:1]
        ),
    )
