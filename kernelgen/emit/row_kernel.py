"""From a blueprint to Triton source. Every kernel of every schedule is written here.

Folds that depend on each other make stages. A kernel sweeps its rows once for each stage, and
once more if it stores elements. A split row needs other programs' states between two sweeps,
so there each sweep is a kernel of its own.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from truefold.compat.kernel import KernelSource
from truefold.kernelgen.emit.addressing import ALWAYS, Addresser, Argument, Place, Reach
from truefold.kernelgen.emit.folding import Folder
from truefold.kernelgen.emit.triton_writer import Shape, Writer, identifier, shape_of
from truefold.kernelgen.ir.computation import access_of
from truefold.kernelgen.ir.expression import (
    Node,
    apply,
    cast,
    const,
    group,
    rebuild,
    substitute,
    walk,
    where,
)
from truefold.kernelgen.ir.monoids import State
from truefold.kernelgen.ir.stages import is_lane_by_lane, partial_states, stages
from truefold.kernelgen.tiling.kernel_spec import Blueprint

_ZERO = const(0, torch.int32)


@dataclass(frozen=True)
class Generated:
    """A kernel, what to pass for each parameter, and how its grid covers the rows."""

    source: KernelSource
    arguments: tuple[Argument, ...]
    rows: int
    per_split: bool


@functools.lru_cache(maxsize=1024)
def generate(blueprint: Blueprint) -> tuple[Generated, ...]:
    """The kernels, in the order in which they run."""
    kernels, tile = [_Kernel(blueprint)], blueprint.tile
    merging = tile.merging(is_lane_by_lane(blueprint.stores, blueprint.tl_reduce))
    for stage in stages(blueprint.stores):
        kernels[-1].fold(stage)
        if tile.split:
            only_merges = kernels[-1].is_last_sweep(stage)
            kernels.append(_Kernel(replace(blueprint, tile=merging if only_merges else tile)))
    kernels[-1].store()
    return tuple(kernel.finish(number, len(kernels)) for number, kernel in enumerate(kernels))


class _Kernel:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._tile = blueprint, blueprint.tile
        self._writer = Writer(blueprint.propagate_nan)
        self._name = self._writer.fresh(f"{identifier(blueprint.title)}_{self._tile.schedule}")
        self._at = Addresser(blueprint, self._writer)
        self._folder = Folder(self._at)
        self._states: dict[Node, State] = {}
        self._padding: dict[Node, Node] = {}
        self._per_split = False
        self._policy = ""
        self._reach: dict[Node, Reach] = {}
        for each in walk(value for _, value in blueprint.stores):
            self._reach[each] = self._reach_of(each)

    def fold(self, folds: Sequence[Node]) -> None:
        """One sweep, after which the folds' states are known, or stored as partial states."""
        tile, lifted = self._tile, [arg for fold in folds for arg in fold.args]
        self._prepare(lifted, "" if self.is_last_sweep(folds) else "evict_last")
        # With one reduced axis, a later block holds later logical indices.
        in_order = self._blueprint.reduced <= 1
        if tile.looped:
            shape = Shape(tile.rows, tile.lanes)
            runs = {fold: [self._folder.start(fold.detail, shape)] for fold in folds}
            for blocks in self._loops():
                for each in walk(lifted, lambda each: each.op not in ("fold", "serial")):
                    if each.op == "serial" and self._reach[each] & Reach.LANE:
                        self._serial(each, blocks)
                for fold, (so_far,) in runs.items():
                    states = [so_far, *(self._lifted(fold, block) for block in blocks)]
                    self._folder.update(
                        so_far, self._folder.in_thread(fold.detail, states, in_order)
                    )
        else:
            runs = {
                fold: [self._lifted(fold, block) for block in self._whole_row] for fold in folds
            }
        for fold, run in runs.items():
            widths = [(tile.lanes, run)]
            if tile.peel:
                widths.append((2 * tile.peel, [self._lifted(fold, self._ends)]))
            length = None if tile.split else self._at.length
            self._states[fold] = self._folder.across_lanes(fold.detail, widths, in_order, length)
            if tile.split:
                self._store_partial(fold)

    def is_last_sweep(self, folds: Sequence[Node]) -> bool:
        return folds[0] in stages(self._blueprint.stores)[-1] and not self._element_stores()

    def store(self) -> None:
        """Writes the outputs: those with one value a row, then a sweep for the others."""
        elements = self._element_stores()
        self._at.prepare(access for access, _ in self._blueprint.stores)
        self._prepare([value for _, value in self._blueprint.stores], "evict_first")
        for access, value in self._blueprint.stores:
            if (access, value) not in elements:
                once = self._split.eq(0) if elements and self._tile.split else ALWAYS
                self._at.store(access, self._at.rows, self._bind(value, self._at.rows), once)
        if not elements:
            return

        def store_all(blocks: Sequence[Place]) -> None:
            # Every load comes first, since the compiler moves none past a store.
            values = [(a, block, self._bind(v, block)) for block in blocks for a, v in elements]
            for access, block, value in values:
                self._at.store(access, block, value)

        for blocks in self._loops() if self._tile.looped else [self._whole_row]:
            store_all(blocks)
        if self._tile.peel:
            store_all([self._ends])

    def finish(self, number: int, count: int) -> Generated:
        tile = self._tile
        arguments = [
            *sorted(key for key in self._at.params if key[0] == "pointer"),
            *sorted(key for key in self._at.params if key[0] == "partial"),
            *(key for key in self._at.params if key[0] not in ("pointer", "partial")),
        ]
        params = tuple(self._at.params[key] for key in arguments)
        span = tile.lanes * tile.unroll
        sizes = f"rows of any length, {span} at a time" if tile.looped else f"rows of up to {span}"
        part = f", kernel {number + 1} of {count}" if count > 1 else ""
        hints = ["# These are whole vectors, which the compiler must see to use wide loads."]
        body = [f"    {line}" for line in hints + self._at.hints if self._at.hints]
        head = f"@triton.jit\ndef {self._name}({', '.join(param.name for param in params)}):"
        functions = [*self._folder.helpers, "\n".join([head, *body, *self._writer.lines])]
        title = f"# {self._name}{part}: {sizes}; {tile.rows} to a program.\n"
        text = title + "\n\n\n".join(functions) + "\n"
        source = KernelSource(
            self._name, text, params, tile.warps, leads=number + 1 < count, follows=number > 0
        )
        return Generated(source, tuple(arguments), tile.rows, self._per_split)

    # Blocks

    @functools.cached_property
    def _split(self) -> Node:
        self._per_split = True
        return self._at.program_id("split", 1)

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
        if not self._blueprint.reduced:
            return [Place(Reach.LANE, const(0, self._at.index_dtype), outer=self._at.rows)]
        starts = range(0, self._tile.lanes * self._tile.unroll, self._tile.lanes)
        return [self._block(const(start, self._at.index_dtype), self._end) for start in starts]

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
        if tile.split:
            chunk = self._at.argument(("steps",), "steps_in_split") * step
            start = keep("start", self._split * chunk)
            # A peeled row's middle can end before its last split starts.
            todo = keep("todo", apply("max", apply("min", end - start, chunk), 0))
        else:
            todo = end
        done, tail = _ZERO, max(1, tile.unroll // 2)
        if tile.unroll > 1:
            steps = keep("steps", cast(apply("quotient", todo, step), torch.int32))
            with self._writer.loop("step", _ZERO, steps) as counter:
                first = keep("first", start + cast(counter, dtype) * step)
                yield [self._block(first + i * tile.lanes, None) for i in range(tile.unroll)]
            done = steps * 2
        span = tail * tile.lanes
        halves = cast(apply("quotient", todo + (span - 1), span), torch.int32)
        with self._writer.loop("rest", done, halves) as counter:
            first = keep("first", start + cast(counter, dtype) * span)
            yield [
                self._block(first + i * tile.lanes, end if span > 1 else None) for i in range(tail)
            ]

    # Values

    def _reach_of(self, value: Node) -> Reach:
        if value.op == "fold":
            return Reach.ROW
        reach = functools.reduce(Reach.__or__, (self._reach[arg] for arg in value.args), Reach.NONE)
        if (access := access_of(value)) is not None:
            reach |= self._at.reach(access)
        return reach & ~Reach.SERIAL if value.op == "serial" else reach

    def _element_stores(self) -> list[tuple[int, Node]]:
        return [each for each in self._blueprint.stores if self._at.reach(each[0]) & Reach.LANE]

    def _prepare(self, values: Sequence[Node], policy: str) -> None:
        """Writes what a sweep over `values` needs and does not change."""
        nodes = walk(values, lambda each: each.op != "fold")
        self._at.prepare(each.detail[0] for each in nodes if each.op == "load")
        self._policy = ""
        self._hoist(values, self._at.rows, Reach.LANE | Reach.SERIAL)
        # A row that is swept again should still be in the cache.
        again = self._tile.looped and not self._tile.split and stages(self._blueprint.stores)
        self._policy = policy if again else ""

    def _hoist(self, values: Sequence[Node], place: Place, changing: Reach) -> None:
        for each in walk(values, lambda each: bool(self._reach[each] & changing)):
            if not self._reach[each] & changing and each.op != "serial":
                bound = self._writer.keep("fixed", self._bind(each, place))
                self._home(each, place).values[each] = bound

    def _home(self, value: Node, place: Place) -> Place:
        """The outermost place at which `value` is the same as at `place`."""
        outward = place.outward()
        return next((each for each in outward if self._reach[value] & each.level), outward[-1])

    def _bind(self, root: Node, place: Place) -> Node:
        """`root` at `place`, as an expression of the kernel's variables."""

        def pending(each: Node) -> bool:
            return each.op != "field" and each not in self._home(each, place).values

        for each in walk([root], pending):
            home = self._home(each, place)
            if each not in home.values:
                home.values[each] = self._bound(
                    each, home, lambda a: self._home(a, place).values[a]
                )
        return self._home(root, place).values[root]

    def _bound(self, value: Node, place: Place, known: Callable[[Node], Node]) -> Node:
        if value.op == "field":
            (folded,) = value.args
            if folded.op == "serial":
                self._serial(folded, [place])
                return place.values[folded].args[value.detail]  # type: ignore[no-any-return]
            if folded not in self._states:
                self._states[folded] = self._merge_partials(folded)
            return self._states[folded][value.detail]  # type: ignore[no-any-return]
        args = [known(arg) for arg in value.args]
        if value.op == "detach":
            return args[0]
        if value.op == "number":
            return self._at.argument(("number", value.detail), "scalar", value.dtype)
        if value.op == "iota":
            return cast(self._at.offset(value.detail, place.outward()), value.dtype)
        if value.op == "load":
            return self._load(value, place, args)
        return rebuild(value.op, args, value.dtype, value.detail)

    def _lifted(self, fold: Node, block: Place) -> State:
        """The state of each element of `block`, and the identity in its padding."""
        # With several reduced axes, an index in the padding may have overflowed.
        passengers = fold.detail.passengers if self._blueprint.reduced <= 1 else ()
        state = []
        for number, (arg, empty) in enumerate(zip(fold.args, fold.detail.identity, strict=True)):
            as_it_is = number in passengers or self._pad(arg, block, empty)
            value = self._bind(arg, block)
            state.append(value if as_it_is else where(block.valid, value, empty))
        return tuple(state)

    def _pad(self, value: Node, block: Place, identity: Node) -> bool:
        """Has the loads under `value` fill the padding, if that makes it the identity there.

        A load does so for free, where a select would cost an instruction for each element.
        """
        if block.valid is ALWAYS:
            return False
        nodes = walk([value], lambda each: each.op not in ("field", "load"))
        loads = [each for each in nodes if each.op == "load" and self._home(each, block) is block]
        fills = {load: identity if load is value else const(0, load.dtype) for load in loads}
        if not fills or substitute([value], fills)[0] is not identity:
            return False
        for load, fill in fills.items():
            made = load in block.values and self._padding.get(block.values[load]) is not fill
            fits = fill.value in (0, 1) or math.isinf(fill.value) or load.detail[1] is torch.int32
            if load.args or made or not fits:
                return False
        for load, fill in fills.items():
            if load not in block.values:
                block.values[load] = self._load(load, block, [], fill)
                self._padding[block.values[load]] = fill
        return True

    def _load(
        self, value: Node, place: Place, args: Sequence[Node], other: Node | None = None
    ) -> Node:
        reach = self._reach[value]
        policy = self._policy if reach == Reach.ROW | Reach.LANE else ""
        return self._at.load(value.detail[0], place, reach, *args, other=other, policy=policy)

    def _serial(self, folded: Node, places: Sequence[Place]) -> None:
        """One loop for all `places`, so that they share what they load."""
        places = [place for place in places if folded not in place.values]
        if not places:
            return
        runs = []
        for place in places:
            self._hoist(folded.args, place, Reach.SERIAL)
            shape = Shape(self._tile.rows) | shape_of(place.index)
            runs.append(self._folder.start(folded.detail, shape))
        size = self._at.argument(("size", -1), "inner_size", torch.int32)
        with self._writer.loop("inner", _ZERO, size) as counter:
            for place, so_far in zip(places, runs, strict=True):
                step = Place(Reach.SERIAL, cast(counter, self._at.index_dtype), outer=place)
                states = [so_far, self._lifted(folded, step)]
                self._folder.update(so_far, self._folder.in_thread(folded.detail, states, True))
                place.values[folded] = group(so_far)

    # Partial states

    def _partials(self, fold: Node, split: Node) -> list[str]:
        """The address of each field of `fold`'s partial state number `split`."""
        at, order = self._at, partial_states(self._blueprint.stores)
        if self._tile.across_rows:
            offset = split * at.row_count + at.rows.index
        else:
            offset = at.rows.index * at.argument(("splits",), "splits") + split
        text = self._writer.tensor(self._writer.keep("slot", offset))
        return [
            f"{at.pointer(('partial', order.index((fold, i))), hint, arg.dtype, True)} + {text}"
            for i, arg in enumerate(fold.args)
            for hint in [f"partial_{identifier(fold.detail.fields[i])}"]
        ]

    def _store_partial(self, fold: Node) -> None:
        mask = self._at.mask_text(self._at.rows.valid)
        for address, value in zip(
            self._partials(fold, self._split), self._states[fold], strict=True
        ):
            self._writer.line(f"tl.store({address}, {self._writer.tensor(value)}{mask})")

    def _merge_partials(self, fold: Node) -> State:
        at, lanes, reduction = self._at, self._tile.lanes, fold.detail
        shape, lane = Shape(self._tile.rows, lanes), at.arange(Shape(lanes=lanes))
        splits = at.argument(("splits",), "splits")
        so_far = self._folder.start(reduction, shape)
        blocks = cast(apply("quotient", splits + (lanes - 1), lanes), torch.int32)
        with self._writer.loop("merge", _ZERO, blocks) as counter:
            split = self._writer.keep("which", cast(counter, at.index_dtype) * lanes + lane)
            inside = self._writer.keep("inside", split < splits)
            mask = at.mask_text(inside & at.rows.valid)
            state = tuple(
                where(inside, self._writer.let("part", f"tl.load({a}{mask})", e.dtype, shape), e)
                for a, e in zip(self._partials(fold, split), reduction.identity, strict=True)
            )
            self._folder.update(so_far, self._folder.in_thread(reduction, [so_far, state], False))
        return self._folder.across_lanes(reduction, [(lanes, [so_far])], False, at.length)
