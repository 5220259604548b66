"""The row kernel: pointwise work, and any number of folds over the same axes.

Folds that depend on each other make stages. A kernel sweeps its rows once for each stage, and
once more if it stores elements. A split row needs other programs' states between two sweeps,
so there each sweep is a kernel of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from truefold.kernelgen.emit import partials
from truefold.kernelgen.emit.addressing import ALWAYS, Addresser, Place, Reach
from truefold.kernelgen.emit.evaluator import Evaluator
from truefold.kernelgen.emit.folding import Folder
from truefold.kernelgen.emit.generated import Generated, finish_sweep
from truefold.kernelgen.emit.triton_writer import Shape, Writer, identifier, shape_of
from truefold.kernelgen.ir.computation import Store, roots_of
from truefold.kernelgen.ir.expression import Node, apply, cast, const, where
from truefold.kernelgen.ir.monoids import State
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.stages import is_lane_by_lane, need_no_fold, stages
from truefold.kernelgen.tiling.kernel_spec import KernelSpec

_ZERO = const(0, torch.int32)
# Two instructions for a pair of bf16, where the compiler takes three.
_WIDEN = (
    'tl.inline_asm_elementwise("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "=r,=r,r", '
    "[{}.to(tl.bfloat16)], tl.float32, True, 2)"
)


@functools.lru_cache(maxsize=1024)
def generate(spec: KernelSpec) -> tuple[Generated, ...]:
    """The kernels, in the order in which they run."""
    kernels, tile = [RowKernel(spec)], spec.tile
    merging = tile.merging(is_lane_by_lane(spec.stores, spec.tl_reduce))
    for stage in kernels[0].stages:
        kernels[-1].fold(stage)
        if tile.split:
            only_merges = kernels[-1].is_last_sweep(stage)
            kernels.append(RowKernel(replace(spec, tile=merging if only_merges else tile)))
    kernels[-1].store()
    return tuple(kernel.finish(number, len(kernels)) for number, kernel in enumerate(kernels))


class RowKernel:
    """Writes one kernel: a `fold` for each of its stages, then `store`, then `finish`."""

    def __init__(self, spec: KernelSpec, own_rows: bool = True) -> None:
        self._spec, self._tile = spec, spec.tile
        self._writer = Writer(spec.flags)
        self._name = self._writer.fresh(f"{identifier(spec.title)}_{self._tile.schedule}")
        self._at = Addresser(spec, self._writer, own_rows)
        self._folder = Folder(self._at)
        self._values = Evaluator(self._at, self._folder, self._state_of)
        self._states: dict[Node, State] = {}
        self._per_split = False
        self.stages = stages(roots_of(spec.stores))
        elements = [each for each in spec.stores if self._values.store_reach(each) & Reach.LANE]
        self._row_stores = [each for each in spec.stores if each not in elements]
        # A tensor and its column sums, say. One sweep then does both.
        early = self._tile.across_rows and self._tile.looped and len(self.stages) == 1
        early = early and need_no_fold(elements)
        self._early_stores, self._element_stores = (elements, []) if early else ([], elements)

    def fold(self, folds: Sequence[Node]) -> None:
        """One sweep, after which the folds' states are known, or stored as partial states."""
        tile, values, folder = self._tile, self._values, self._folder
        lifted = [arg for fold in folds for arg in fold.args]
        self._prepare(lifted, self._early_stores, "" if self.is_last_sweep(folds) else "evict_last")
        # With one reduced axis, a later block holds later logical indices.
        in_order = self._spec.reduced <= 1 and not tile.descending
        if tile.looped:
            shape = Shape(tile.rows, tile.lanes)
            runs = {fold: [folder.start(fold.detail.reduction, shape)] for fold in folds}
            for blocks in self._loops():
                values.serial_folds(lifted, blocks)
                for fold, (so_far,) in runs.items():
                    states = [so_far, *(self._lifted(fold, block) for block in blocks)]
                    folder.update(so_far, folder.in_thread(fold.detail.reduction, states, in_order))
                values.store(self._early_stores, blocks)
        else:
            runs = {
                fold: [self._lifted(fold, block) for block in self._whole_row] for fold in folds
            }
        for fold, run in runs.items():
            widths = [(tile.lanes, run)]
            if tile.peel:
                widths.append((2 * tile.peel, [values.lifted(fold, self._ends)]))
            length = None if tile.split else self._at.length
            state = folder.across_lanes(fold.detail.reduction, widths, in_order, length)
            self._states[fold] = state
            if tile.split:
                partials.store(self._at, fold, self._split, state)

    def is_last_sweep(self, folds: Sequence[Node]) -> bool:
        return folds[0] in self.stages[-1] and not self._element_stores

    def store(self) -> None:
        """Writes the outputs: those with one value a row, then a sweep for the others."""
        elements = self._element_stores
        stores = [each for each in self._spec.stores if each not in self._early_stores]
        self._prepare([], stores, "evict_first")
        for store in self._row_stores:
            once = self._split.eq(0) if elements and self._tile.split else ALWAYS
            self._values.store([store], [self._at.rows], once)
        if not elements:
            return
        for blocks in self._loops() if self._tile.looped else [self._whole_row]:
            self._values.store(elements, blocks)
        if self._tile.peel:
            self._values.store(elements, [self._ends])

    def finish(self, number: int, count: int) -> Generated:
        """The kernel, which is number `number` of `count`."""
        done = finish_sweep(self._name, self._at, self._folder.helpers, number, count)
        return replace(done, per_split=self._per_split)

    def _prepare(self, values: Sequence[Node], stores: Sequence[Store], policy: str) -> None:
        self._at.prepare(store.access for store in stores)
        # A row that is swept again should still be in the cache.
        again = self._tile.looped and not self._tile.split and self.stages
        self._values.prepare([*values, *roots_of(stores)], policy if again else "")

    def _lifted(self, fold: Node, block: Place) -> State:
        first, *others = self._values.lifted(fold, block)
        if self._widens_pairs(fold):
            text = _WIDEN.format(self._writer.tensor(first))
            first = self._writer.let("wide", text, torch.float32, shape_of(first))
        return first, *others

    def _widens_pairs(self, fold: Node) -> bool:
        """Whether `fold` takes vectors of bf16 as they were loaded, and nothing else uses them."""
        element = fold.args[0]
        return (
            element.op is Op.LOAD
            and element.detail.dtype is torch.bfloat16
            # In a loop, the compiler does better by comparing pairs as they are.
            and not (fold.detail.reduction.combine and self._tile.looped)
            and sum(map(len, self.stages)) == 1
            and not (self._element_stores or self._early_stores)
            and self._tile.vector > 1
            and "tl_inline_asm" in self._spec.flags
        )

    def _state_of(self, fold: Node) -> State:
        if fold not in self._states:
            stage = next(each for each in self.stages if fold in each)
            self._states.update(partials.merge(self._at, self._folder, stage))
        return self._states[fold]

    # Blocks

    @functools.cached_property
    def _split(self) -> Node:
        self._per_split = True
        return self._at.program_id("split", 1)

    @property
    def _splits(self) -> Node:
        return self._at.argument(("splits",), "splits")

    @functools.cached_property
    def _peeled(self) -> tuple[Node, Node]:
        return self._at.peel()

    @functools.cached_property
    def _ends(self) -> Place:
        return self._at.ends(*self._peeled, self._split.eq(0) if self._tile.split else ALWAYS)

    @property
    def _end(self) -> Node:
        return self._peeled[1] if self._tile.peel else self._at.length

    @functools.cached_property
    def _whole_row(self) -> list[Place]:
        if not self._spec.reduced:
            return [Place(Reach.LANE, const(0, self._at.index_dtype), outer=self._at.rows)]
        tile = self._tile
        full = tile.unroll - (tile.lanes > 1) if tile.fitted else 0
        return [
            self._block(
                const(n * tile.lanes, self._at.index_dtype), None if n < full else self._end
            )
            for n in range(tile.unroll)
        ]

    def _block(self, start: Node, end: Node | None) -> Place:
        keep, lane = self._writer.keep, self._at.arange(Shape(lanes=self._tile.lanes))
        index = keep("column", lane + start)
        valid = ALWAYS if end is None else keep("inside", index < end)
        if self._tile.peel:
            return Place(Reach.LANE, index + self._peeled[0], valid, self._at.rows, index)
        return Place(Reach.LANE, index, valid, self._at.rows)

    def _loops(self) -> Iterator[list[Place]]:
        """Opens a loop over whole steps, with no mask, then one over the half steps left."""
        tile, keep, dtype = self._tile, self._writer.keep, self._at.index_dtype
        self._at.arange(Shape(lanes=tile.lanes))
        step, start, end = tile.lanes * tile.unroll, const(0, dtype), self._end
        if tile.split and not tile.descending:
            chunk = self._at.argument(("steps",), "steps_in_split") * step
            start = keep("start", self._split * chunk)
            # A peeled row's middle can end before its last split starts.
            todo = keep("todo", apply(Op.FMAX, apply(Op.FMIN, end - start, chunk), 0))
        else:
            todo = end
        done, tail = _ZERO, max(1, tile.unroll // 2)
        span = tail * tile.lanes
        halves = cast(apply(Op.QUOTIENT, todo + (span - 1), span), torch.int32)
        if tile.unroll > 1:
            steps = keep("steps", cast(apply(Op.QUOTIENT, todo, step), torch.int32))
            for number in self._descending(steps) if tile.descending else self._ascending(steps):
                first = keep("first", start + cast(number, dtype) * step)
                yield [self._block(first + i * tile.lanes, None) for i in range(tile.unroll)]
            done = steps * 2
        if tile.descending:
            # The last split has the fewest steps, so it takes the rest.
            halves = where((self._split + 1).eq(self._splits), halves, done)
        with self._writer.loop("rest", done, halves) as counter:
            first = keep("first", start + cast(counter, dtype) * span)
            yield [
                self._block(first + i * tile.lanes, end if span > 1 else None) for i in range(tail)
            ]

    def _ascending(self, steps: Node) -> Iterator[Node]:
        with self._writer.loop("step", _ZERO, steps) as counter:
            yield counter

    def _descending(self, steps: Node) -> Iterator[Node]:
        split, splits = (cast(each, torch.int32) for each in (self._split, self._splits))
        last = self._writer.keep("last_step", steps - 1 - split)
        with self._writer.loop("turn", _ZERO, apply(Op.QUOTIENT, last + splits, splits)) as turn:
            yield last - turn * splits
