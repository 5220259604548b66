"""The scan kernel: pointwise work, and any number of scans along the same axes, in one direction.

A program walks its rows a step at a time, and carries each scan's state from step to step. Where
rows are too few to fill the GPU, they are split. A program that holds its whole split gets the
state before it by look-back. For one that loops, an earlier kernel leaves the total of each split.
Either way, the order of the combines is fixed.

A peeled row has a short step before its aligned middle, and another after it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from truefold.kernelgen.emit.addressing import ALWAYS, Addresser, Place, Reach
from truefold.kernelgen.emit.evaluator import Evaluator
from truefold.kernelgen.emit.folding import Folder
from truefold.kernelgen.emit.generated import Generated, finish_sweep
from truefold.kernelgen.emit.look_back import LookBack
from truefold.kernelgen.emit.prefixes import Scanner
from truefold.kernelgen.emit.triton_writer import TYPES, Shape, Writer, identifier, shape_of
from truefold.kernelgen.ir.computation import Store, roots_of
from truefold.kernelgen.ir.expression import Node, apply, cast, const, settled, walk, where
from truefold.kernelgen.ir.monoids import State
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.scans import in_order, is_scan, reached
from truefold.kernelgen.tiling.kernel_spec import KernelSpec, Tile

_ZERO = const(0, torch.int32)


@functools.lru_cache(maxsize=1024)
def generate(spec: KernelSpec) -> tuple[Generated, ...]:
    """The kernels, in the order in which they run."""
    kernels = []
    for stage in _stages(spec.stores) if spec.tile.split and spec.tile.looped else ():
        kernels.append(_ScanKernel(spec, "totals"))
        kernels[-1].store_totals(stage)
    kernels.append(_ScanKernel(spec, schedule_of(spec.tile)))
    kernels[-1].store()
    return tuple(kernel.finish(number, len(kernels)) for number, kernel in enumerate(kernels))


def looks_back(tile: Tile) -> bool:
    return tile.split and not tile.looped


def schedule_of(tile: Tile) -> str:
    if looks_back(tile):
        return "look_back_scan"
    if tile.split or tile.across_rows:
        return "split_scan" if tile.split else "column_scan"
    return "looped_scan" if tile.looped else "persistent_scan"


def scans_under(roots: Sequence[Node]) -> list[Node]:
    """Each comes after those that it needs."""
    return list(filter(is_scan, walk(roots)))


def total_fields(stores: Sequence[Store]) -> list[Node]:
    """Each field of each scan, in the order in which the scratch keeps the splits' totals."""
    return [field for scan in scans_under(roots_of(stores)) for field in reached(scan)]


def _stages(stores: Sequence[Store]) -> list[list[Node]]:
    """The scans, grouped so that each needs only those of earlier groups."""
    depth: dict[Node, int] = {}
    for scan in scans_under(roots_of(stores)):
        depth[scan] = 1 + max((depth[each] for each in scans_under(scan.args)), default=-1)
    return [[scan for scan in depth if depth[scan] == n] for n in range(max(depth.values()) + 1)]


def _group(spec: KernelSpec) -> int:
    """How many neighbours a reverse scan loads in their own order, to turn them round after.

    Triton makes no wide load of falling addresses, and lays a block of them across its rows. Its
    own reverse scan turns whole warps round, at up to ten shuffles for each element.
    """
    tile = spec.tile
    if tile.across_rows or tile.unroll > 1 or "tl_scan" not in spec.flags:
        return 1
    return min(tile.lanes, max(tile.vector, 2 if tile.rows > 1 else 1))


def _no_fold(fold: Node) -> State:
    raise AssertionError("a scan kernel has each field at hand before it is asked for")


class _ScanKernel:
    """Writes one kernel: `store_totals` or `store`, then `finish`."""

    def __init__(self, spec: KernelSpec, role: str) -> None:
        self._spec, self._tile, self._writer = spec, spec.tile, Writer(spec.flags)
        self._name = self._writer.fresh(f"{identifier(spec.title)}_{role}")
        self._at = at = Addresser(spec, self._writer, own_rows=not looks_back(spec.tile))
        self._folder = Folder(at)
        self._values = Evaluator(at, self._folder, _no_fold)
        self._scanner = Scanner(at, self._folder, spec.tile.lanes)
        self._scans = scans_under(roots_of(spec.stores))
        self._reverse = self._scans[0].detail.reverse
        self._group = _group(spec) if self._reverse else 1
        self._span = spec.tile.lanes * spec.tile.unroll
        self._lane = at.arange(Shape(lanes=spec.tile.lanes))
        self._look_back = LookBack(at, self._folder) if looks_back(spec.tile) else None
        if self._look_back:
            self._split = self._look_back.split
        else:
            self._split = at.program_id("split", 1) if spec.tile.split else const(0, at.index_dtype)

    def store(self) -> None:
        """The sweep that writes the outputs."""
        stores, at = self._spec.stores, self._at
        at.prepare(store.access for store in stores)
        self._values.prepare(roots_of(stores))
        if not self._tile.looped:
            blocks = self._blocks(self._split)
            self._scan(self._scans, {}, blocks, roots_of(stores))
            self._values.store(stores, blocks)
            return
        carries = {scan: self._carry_in(scan) for scan in self._scans}
        if self._tile.peel:
            self._store_end(carries, const(0, at.index_dtype), self._peeled[0])
        steps = self._steps_to(self._peeled[1] if self._tile.peel else at.length)
        if self._tile.split:
            steps = apply(Op.FMIN, steps - self._first_step, self._steps_in_split)
        loads = self._element_loads(roots_of(stores)) if self._tile.prefetch else []
        held = self._loaded(loads, self._first_step)
        with self._loop("step", steps) as step:
            ahead = self._loaded(loads, self._first_step + step + 1)
            blocks = self._blocks(self._first_step + step)
            for (block, load), value in zip(itertools.product(blocks, loads), held, strict=True):
                block.values[load] = self._converted("element", value, load.dtype)
            following = self._scan(self._scans, carries, blocks, roots_of(stores))
            self._values.store(stores, blocks)
            self._carry_on(carries, following)
            if loads:
                self._folder.update(held, ahead)
        if self._tile.peel:
            self._store_end(carries, self._peeled[0] + self._peeled[1], at.length)

    def _store_end(self, carries: dict[Node, State], start: Node, stop: Node) -> None:
        """A step over one ragged end of the row, with an element for each thread."""
        at, keep, lanes = self._at, self._writer.keep, 32 * self._tile.warps
        index = keep("end", at.arange(Shape(lanes=lanes)) + start)
        blocks = [Place(Reach.LANE, index, keep("in_end", index < stop), at.rows)]
        following = self._scan(self._scans, carries, blocks, roots_of(self._spec.stores))
        self._values.store(self._spec.stores, blocks)
        self._carry_on(carries, following)

    def store_totals(self, stage: Sequence[Node]) -> None:
        """The sweep that leaves a split's totals. Nothing needs the last's, so all are whole."""
        folder, tile = self._folder, self._tile
        roots = [arg for scan in stage for arg in scan.args]
        self._values.prepare(roots)
        carries = {scan: self._carry_in(scan) for scan in scans_under(roots)}
        # Lanes that may meet in any order need to meet only once, at the end.
        lanes = {scan: tile.lanes if scan.detail.reduction.combine else 1 for scan in stage}
        totals = {s: folder.start(s.detail.reduction, Shape(tile.rows, lanes[s])) for s in stage}
        # Walked from its end, a split leaves its start in the L2 cache for the next kernel.
        from_the_end = not carries
        with self._loop("step", self._steps_in_split) as step:
            step = self._steps_in_split - 1 - step if from_the_end else step
            blocks = self._blocks(self._first_step + step, masked=False)
            following = self._scan(list(carries), carries, blocks, roots)
            for scan, so_far in totals.items():
                reduction, states = scan.detail.reduction, self._lifted(scan, blocks)
                if lanes[scan] > 1:
                    found = folder.in_thread(reduction, states, in_order=True)
                else:
                    found = self._scanner.total(reduction, states)
                pair = (found, so_far) if from_the_end else (so_far, found)
                folder.update(so_far, in_order(reduction)(*pair))
            self._carry_on(carries, following)
        for scan, total in totals.items():
            if lanes[scan] > 1:
                runs = [(tile.lanes, [total])]
                total = folder.across_lanes(scan.detail.reduction, runs, False, None)
            mask = self._at.mask_text(self._at.rows.valid)
            for address, value in zip(self._totals_at(scan, self._split), total, strict=True):
                self._writer.line(f"tl.store({address}, {self._writer.tensor(value)}{mask})")

    def finish(self, number: int, count: int) -> Generated:
        """The kernel, which is number `number` of `count`."""
        done = finish_sweep(self._name, self._at, self._folder.helpers, number, count)
        return replace(done, per_split=self._tile.split)

    # Scans

    def _scan(
        self,
        scans: Sequence[Node],
        carries: dict[Node, State],
        blocks: Sequence[Place],
        roots: Sequence[Node],
    ) -> dict[Node, State | None]:
        """Gives each block the fields of `scans`, and returns the carries for the next step."""
        # What the epilogue reads is loaded now, to be in flight with the scans' own elements.
        for load in self._element_loads(roots):
            for block in blocks:
                self._values.value(load, block)
        following, scanner = {}, Scanner(self._at, self._folder, shape_of(blocks[0].index).lanes)
        for scan in scans:
            reduction, lifted = scan.detail.reduction, self._lifted(scan, blocks)
            states, following[scan] = scanner.step(reduction, carries.get(scan), lifted)
            if self._look_back:
                total = self._scanner.last_lane(reduction, states[-1])
                carry = self._look_back.carry_in(reduction, total)
                states = [in_order(reduction)(carry, state) for state in states]
            for block, state in zip(blocks, states, strict=True):
                # Rounded once, so that a product has one value for all its readers.
                state = self._scanner.mirrored(tuple(map(settled, state)), self._group)
                block.values.update(zip(reached(scan), state, strict=True))
        return following

    def _element_loads(self, roots: Sequence[Node]) -> list[Node]:
        """Those that change along the row, at addresses that need no other value."""
        loads = (each for each in walk(roots) if each.op is Op.LOAD and not each.args)
        return [each for each in loads if self._values.reach[each] & Reach.LANE]

    def _loaded(self, loads: Sequence[Node], step: Node) -> list[Node]:
        """As they lie in memory, since a conversion would wait for them to arrive."""
        blocks = self._blocks(step) if loads else []
        return [
            self._converted("ahead", self._values.value(load, block), load.detail.dtype)
            for block, load in itertools.product(blocks, loads)
        ]

    def _converted(self, hint: str, value: Node, dtype: torch.dtype) -> Node:
        conversion = "" if value.dtype is dtype else f".to({TYPES[dtype][1]})"
        return self._writer.let(hint, self._writer.text(value) + conversion, dtype, shape_of(value))

    def _lifted(self, scan: Node, blocks: Sequence[Place]) -> list[State]:
        """The elements' states. Padding that comes after every element may hold anything."""
        states = [tuple(self._values.value(arg, each) for arg in scan.args[:-1]) for each in blocks]
        if self._tile.peel:
            identity = scan.detail.reduction.identity
            states = [
                tuple(where(block.valid, *pair) for pair in zip(state, identity, strict=True))
                for block, state in zip(blocks, states, strict=True)
            ]
        return [self._scanner.mirrored(state, self._group) for state in states]

    def _carry_on(self, carries: dict[Node, State], following: dict[Node, State | None]) -> None:
        for scan, state in following.items():
            assert state is not None
            self._folder.update(carries[scan], state)

    def _carry_in(self, scan: Node) -> State:
        """Variables that hold the state of all the splits before this one."""
        reduction, at, writer = scan.detail.reduction, self._at, self._writer
        carry = self._folder.start(reduction, Shape(self._tile.rows))
        if not self._tile.split:
            return carry
        with self._loop("merge", self._steps_to(self._split)) as step:
            states, shape = [], Shape(self._tile.rows, self._tile.lanes)
            for split in self._positions(step):
                earlier = writer.keep("earlier", split < self._split)
                mask = at.mask_text(earlier & at.rows.valid)
                loads = [f"tl.load({address}{mask})" for address in self._totals_at(scan, split)]
                states.append(
                    tuple(
                        where(earlier, writer.let("part", load, empty.dtype, shape), empty)
                        for load, empty in zip(loads, reduction.identity, strict=True)
                    )
                )
            total = self._scanner.total(reduction, states)
            self._folder.update(carry, in_order(reduction)(carry, total))
        return carry

    def _totals_at(self, scan: Node, split: Node) -> list[str]:
        """The address of each field of `scan`'s total over split number `split`."""
        at, order = self._at, total_fields(self._spec.stores)
        if self._tile.across_rows:
            offset = split * at.row_count + at.rows.index
        else:
            offset = at.rows.index * at.argument(("splits",), "splits") + split
        slot = self._writer.tensor(self._writer.keep("slot", offset))
        pointers = (
            at.pointer(
                ("partial", order.index(field)), f"{identifier(hint)}_of_split", field.dtype, True
            )
            for field, hint in zip(reached(scan), scan.detail.reduction.fields, strict=True)
        )
        return [f"{pointer} + {slot}" for pointer in pointers]

    # Steps

    @functools.cached_property
    def _peeled(self) -> tuple[Node, Node]:
        return self._at.peel()

    @property
    def _steps_in_split(self) -> Node:
        return self._at.argument(("steps",), "steps_in_split")

    @property
    def _first_step(self) -> Node:
        return self._split * self._steps_in_split if self._tile.split else self._split

    def _steps_to(self, end: Node) -> Node:
        return apply(Op.QUOTIENT, end + (self._span - 1), self._span)

    @contextlib.contextmanager
    def _loop(self, hint: str, steps: Node) -> Iterator[Node]:
        with self._writer.loop(hint, _ZERO, cast(steps, torch.int32)) as counter:
            yield cast(counter, self._at.index_dtype)

    def _positions(self, step: Node) -> list[Node]:
        """For each block of a step, how many elements are visited before each of its own."""
        keep, unroll = self._writer.keep, self._tile.unroll
        start = self._lane * unroll
        first = keep("position", start if step.op is Op.CONST else start + step * self._span)
        return [keep("position", first + number) for number in range(unroll)]

    def _blocks(self, step: Node, masked: bool = True) -> list[Place]:
        keep, at, group, blocks = self._writer.keep, self._at, self._group, []
        for index in self._positions(step):
            if self._tile.peel:
                head, middle = self._peeled
                valid = keep("inside", index < middle)
                blocks.append(Place(Reach.LANE, index + head, valid, at.rows, index))
                continue
            if self._reverse:
                whole = apply(Op.QUOTIENT, index, group) * group if group > 1 else index
                within = apply(Op.REST, index, group) if group > 1 else 0
                index = keep("column", at.length - group - whole + within)
            valid = (index >= 0 if self._reverse else index < at.length) if masked else ALWAYS
            blocks.append(Place(Reach.LANE, index, keep("inside", valid), at.rows))
        return blocks
