"""The family of the scan kernel: every computation that has a scan in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from truefold.kernelgen.emit import look_back, scan_kernel
from truefold.kernelgen.emit.expanding import flags_in_force
from truefold.kernelgen.emit.generated import Generated
from truefold.kernelgen.emit.scan_kernel import scans_under
from truefold.kernelgen.families import scan_passes
from truefold.kernelgen.families.chaining import chained
from truefold.kernelgen.families.launches import Launch, Plan, launch_of, plan_splits
from truefold.kernelgen.ir.computation import ITEM_BYTES, Computation, roots_of
from truefold.kernelgen.ir.expression import Node, walk
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.scans import in_order, reached
from truefold.kernelgen.tiling import scan_tiles
from truefold.kernelgen.tiling.layout import Layout, lay_out
from truefold.kernelgen.tiling.operands import spec_of
from truefold.kernelgen.tiling.scan_tiles import ScanWork
from truefold.kernelgen.tiling.sizing import ceil_div


def plan(
    computation: Computation, processors: int, make_plan: Callable[[Computation, int], Plan]
) -> Plan | None:
    """`make_plan` plans the passes that have no scan."""
    if not _has_scans(computation):
        return None
    parts = scan_passes.split(computation)
    plans = [(_one_pass if _has_scans(each) else make_plan)(each, processors) for each in parts]
    # The last pass clears for itself what has to be.
    return chained(dataclasses.replace(computation, zeroed=[]), plans)


def _has_scans(computation: Computation) -> bool:
    return bool(scans_under(roots_of(computation.stores)))


def _bytes(values: Iterable[Node]) -> int:
    return sum(ITEM_BYTES[each.dtype] for each in values)


def _combine_nodes(scan: Node) -> int:
    operands = reached(scan), scan.args[:-1]
    given = {*operands[0], *operands[1]}
    combined = in_order(scan.detail.reduction)(*operands)
    return len(set(walk(combined, lambda each: each not in given)) - given)


def _one_pass(computation: Computation, processors: int) -> Plan:
    flags, stores = flags_in_force(), computation.stores
    scan, fields = scans_under(roots_of(stores))[0], scan_kernel.total_fields(stores)
    layout = lay_out(computation, ordered_by=scan.args[-1].detail)
    loads = [each for each in walk(roots_of(stores)) if each.op is Op.LOAD]
    work = ScanWork(
        held_bytes=_bytes(fields) + max(_bytes(loads), _bytes(each.value for each in stores)),
        combine_nodes=sum(map(_combine_nodes, scans_under(roots_of(stores)))),
        reverse=scan.detail.reverse,
        lane_by_lane="tl_scan" not in flags,
        crosswise=any(
            layout.across_rows(each.access) != layout.across_rows(layout.leader) for each in stores
        ),
    )
    tile, splits = scan_tiles.choose(layout, work, processors)
    kernels, launches = scan_kernel.generate(spec_of(computation, layout, tile, flags)), []
    schedule, outputs = scan_kernel.schedule_of(tile), tuple(computation.outputs)
    if scan_kernel.looks_back(tile):
        return Plan(
            schedule, outputs, *_looking_back(kernels[0], computation, layout, splits, fields)
        )
    named, offsets = plan_splits(layout, tile, splits, fields)
    for kernel in kernels:
        # No split follows the last, so its total is not needed.
        grid = (ceil_div(layout.rows, tile.rows), named["splits"] - (kernel is not kernels[-1]), 1)
        launches.append(launch_of(kernel, grid, computation, layout, named, offsets))
    return Plan(schedule, outputs, offsets[-1], tuple(launches))


def _looking_back(
    kernel: Generated, computation: Computation, layout: Layout, splits: int, fields: Sequence[Node]
) -> tuple[int, tuple[Launch, ...]]:
    """The size of the scratch, and the launches: one that clears it, and the scan."""
    slots = layout.rows * splits
    words = look_back.HEADER_WORDS + slots * look_back.words_of(fields)
    scratch = len(computation.inputs) + len(computation.outputs)
    grid = (ceil_div(words, look_back.CLEARED_AT_ONCE), 1, 1)
    clear = Launch(look_back.CLEAR, grid, ((scratch, 0),), (words,))
    named = {"splits": splits, "slots": slots}
    scan = launch_of(kernel, (slots, 1, 1), computation, layout, named, [0])
    scan = dataclasses.replace(scan, source=dataclasses.replace(scan.source, follows=True))
    return words * look_back.WORD_BYTES, (clear, scan)
