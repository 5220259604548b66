"""The matrix-vector kernel: inner products of a few rows with weights that are read once.

A program loads its weights, waits for the kernel before it, makes the products, and stores whatever
follows from them. Parts with the same inputs share a launch, each with a range of its programs.

A norm may come first. A program of one row repeats it, which saves a launch. For 16 rows that would
take longer than the product, so a kernel of its own leaves the normed rows in the scratch.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from truefold.compat.kernel import WAIT_MARKER
from truefold.kernelgen.emit.addressing import ALWAYS, Addresser
from truefold.kernelgen.emit.blocks import Evaluator, Kernel, Walk, extent
from truefold.kernelgen.emit.expanding import Flags
from truefold.kernelgen.emit.folding import Folder
from truefold.kernelgen.emit.triton_writer import TYPES, Shape
from truefold.kernelgen.families.launches import Launch
from truefold.kernelgen.ir.computation import Computation, roots_of
from truefold.kernelgen.ir.expression import Node, apply, bitcast, cast, const, walk, where
from truefold.kernelgen.ir.monoids import State, fields_of
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.products import dequantized, factors
from truefold.kernelgen.ir.stages import stages
from truefold.kernelgen.tiling.decoding import DOT_ROWS, MatvecTile
from truefold.kernelgen.tiling.kernel_spec import KernelSpec, Operand, Tile
from truefold.kernelgen.tiling.sizing import ceil_div

# An fp32 is proportional to its bits while they are no more than this many.
_LINEAR_BITS = 24
# Activations meet packed weights times 2**_GAIN, which leaves them the range 2**-41 to 2**64.
_GAIN = 64


@dataclass(frozen=True)
class Part:
    """A computation whose activations move along `rows`, and whose weights along `columns`.

    Attributes:
        within_group: If the weights are packed, the last two axes: a group's words and fields.
        weights: The inputs that the weights are loaded from.
        staged: For each activation that is in the scratch, the element at which its rows start.
    """

    computation: Computation
    dots: tuple[Node, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    within_group: tuple[int, ...]
    weights: tuple[int, ...]
    staged: Mapping[Node, int] = field(default_factory=dict)


def generate(
    parts: Sequence[Part], tiles: Sequence[MatvecTile], constant: Collection[int], flags: Flags
) -> Launch:
    """One launch of all `parts`. No earlier kernel writes the `constant` inputs."""
    spaces = [part.computation for part in parts]
    kernel = Kernel(f"{spaces[0].title}_{tiles[0].schedule}", spaces, flags)
    program, start, first_output = kernel.program_id("program", 0), 0, len(spaces[0].inputs)
    for number, (part, tile) in enumerate(zip(parts, tiles, strict=True), 1):
        space, schedule = part.computation, _SCHEDULES[tile.schedule][bool(part.within_group)]
        count = schedule.programs(part, tile)
        header = "else:"
        if number < len(parts):
            end = kernel.size(start + count, "end", torch.int32)
            header = f"{'elif' if number > 1 else 'if'} {kernel.writer.text(program < end)}:"
        with kernel.writer.block(header) if parts[1:] else contextlib.nullcontext():
            values = Evaluator(kernel, space, first_output, part.weights)
            own = program - kernel.size(start, "end", torch.int32)
            schedule(values, part, tile, own).write(constant)
        start, first_output = start + count, first_output + len(space.outputs)
    shapes = dict.fromkeys(f"{tile.rows} x {tile.columns}" for tile in tiles)
    comment = f"{' or '.join(shapes)} points to a program."
    tile = tiles[0]
    return kernel.launch(
        comment,
        (start, 1, 1),
        tile.warps,
        num_stages=tile.stages,
        max_registers=tile.registers,
        carveout=tile.carveout,
    )


def staged(parts: Sequence[Part]) -> tuple[list[Part], int]:
    """`parts` with a place in the scratch for each activation, and the bytes of that."""
    found, end = [], 0
    for part in parts:
        places = {}
        for activation in dict.fromkeys(factors(fold).activation for fold in part.dots):
            places[activation], end = end, end + DOT_ROWS * part.computation.length
        found.append(replace(part, staged=places))
    return found, end * parts[0].dots[0].detail.reduction.dtype.itemsize


def _plain_loads(roots: Iterable[Node]) -> list[Node]:
    """The loads under `roots` that are outside every fold, and need no other value."""
    found = walk(roots, lambda each: each.op is not Op.FIELD)
    return [each for each in found if each.op is Op.LOAD and not each.args]


_Load = tuple[Node, list[Walk]]


class _Block(NamedTuple):
    """A stretch of the depth.

    Attributes:
        flat: Along its weights, and so along the activations.
        stored: Along the elements of a row of the matrix: its weights, or their packed words.
        grouped: Along the groups, words and fields, if the weights are packed.
    """

    flat: Walk
    stored: Walk
    grouped: list[Walk]


class _Schedule(abc.ABC):
    """What the schedules share.

    A block of weights is [columns, lanes]. If they are packed it is [columns, groups, words,
    fields], over which a word and a scale are each loaded once and broadcast.
    """

    def __init__(self, values: Evaluator, part: Part, tile: MatvecTile, program: Node):
        self._values, self._part, self._tile = values, part, tile
        self._kernel, self._writer, self._space = values.kernel, values.kernel.writer, values.space
        self._tile_number = program
        self._group = [self._space.sizes[axis] for axis in part.within_group]
        self._rank = 1 + len(self._group)

    @staticmethod
    def programs(part: Part, tile: MatvecTile) -> int:
        return ceil_div(extent(part.computation, part.columns), tile.columns)

    def write(self, constant: Collection[int]) -> None:
        part, values, stores = self._part, self._values, self._space.stores
        held = self._held_blocks()
        if all(buffer in constant for buffer in part.weights):
            for fold, block in itertools.product(part.dots, held):
                self._weights(fold, block)
        points = [self._rows(), self._columns(0)]
        self._wait(held, constant, [(load, points) for load in _plain_loads(roots_of(stores))])
        for fold, total in zip(part.dots, self._products(held), strict=True):
            values.folded[fields_of(fold)[0]] = total
        for store, value in [(store, values.value(store.value, points)) for store in stores]:
            values.store(store, value, points)

    def _wait(self, held: list[_Block], constant: Collection[int], loads: list[_Load]) -> None:
        """Waits for the kernel before, and makes `loads`, each as early as it can be made."""
        # A norm's weight, or a bias, comes from DRAM, whose latency would follow the wait.
        for load, walks in loads:
            if self._space.accesses[load.detail.access].buffer in constant:
                self._values.value(load, walks)
        self._writer.line(WAIT_MARKER)
        # The compiler moves no load up past a reduction, so all that can start now are made now.
        for load, walks in loads:
            self._values.value(load, walks)

    @abc.abstractmethod
    def _rows(self) -> Walk:
        """The program's rows."""

    @abc.abstractmethod
    def _held_blocks(self) -> list[_Block]:
        """The blocks whose weights are loaded before the wait."""

    @abc.abstractmethod
    def _products(self, held: list[_Block]) -> list[Node]:
        """The result of each dot, at the program's points."""

    @property
    def _batch(self) -> list[int]:
        """The dim in front of a block's own, if there is one."""
        return []

    def _columns(self, later_dims: int) -> Walk:
        axes, count = self._part.columns, self._tile.columns
        index = self._tile_number * count + self._kernel.arange("column", count, later_dims)
        return self._kernel.walk(self._space, axes, index, extent(self._space, axes) % count == 0)

    def _block(self, number: Callable[[int], Node], inside: bool) -> _Block:
        """`number` gives the block's number, for a walk of that many dims."""
        kernel, space, lanes = self._kernel, self._space, self._tile.lanes

        def along(axes: Sequence[int], count: int, later_dims: int = 0) -> Walk:
            index = number(later_dims + 1) * count + kernel.arange("lane", count, later_dims)
            return kernel.walk(space, axes, index, inside)

        flat = along(space.reduced, lanes)
        if not self._group:
            return _Block(flat, flat, [flat])
        (*groups, word, place), (words, fields) = space.reduced, self._group
        grouped = [
            along(groups, lanes // (fields * words), later_dims=2),
            kernel.walk(space, [word], kernel.arange("word", words, 1), inside=True),
            kernel.walk(space, [place], kernel.arange("field", fields), inside=True),
        ]
        return _Block(flat, along([*groups, word], lanes // fields), grouped)

    def _weights(self, fold: Node, block: _Block) -> list[Node]:
        """The weights, or their levels, zeros and scales. They are zero past the end of a row."""
        walks, given = [self._columns(self._rank), *block.grouped], self._words(fold, block)
        return [self._values.value(each, walks, given) for each in factors(fold).weight]

    def _words(self, fold: Node, block: _Block) -> dict[Node, Node]:
        """If the weights are packed, the load of their words, with its value."""
        given = {}
        for load in (each for each in _plain_loads(factors(fold).weight) if not each.is_float):
            # Loaded as rows, the words leave each thread with the same lanes of every column.
            words = self._values.value(load, [self._columns(1), block.stored])
            groups = self._tile.lanes // math.prod(self._group)
            shape = [*self._batch, self._tile.columns, groups, self._group[0], 1]
            given[load] = self._reshaped("words", words, shape)
        return given

    def _reshaped(self, hint: str, value: Node, shape: list[int]) -> Node:
        text = f"tl.reshape({self._writer.text(value)}, {shape})"
        return self._writer.once(hint, text, value.dtype, Shape())

    def _activations(self, fold: Node, block: _Block) -> Node:
        x = self._values.value(factors(fold).activation, [self._rows(), block.flat])
        return self._writer.keep("x", where(block.flat.valid, x, 0))

    def _in_scratch(self, activation: Node, block: _Block) -> str:
        """The pointers to a block of a staged activation."""
        kernel, dtype = self._kernel, self._part.dots[0].detail.reduction.dtype
        start = self._part.staged[activation]
        at = self._writer.keep("at", self._rows().index * self._space.length + start)
        terms = self._writer.texts([at, block.flat.index])
        return " + ".join([kernel.scratch("normed", dtype), *terms])


class _Fma(_Schedule):
    """One row to a program, which holds all its weights in registers."""

    def __init__(self, values: Evaluator, part: Part, tile: MatvecTile, program: Node):
        super().__init__(values, part, tile, program)
        self._row = const(0, torch.int32)
        if part.rows:
            # Programs with the same weights are neighbours, and so find them in the L2 cache.
            rows = self._kernel.size(extent(self._space, part.rows), "rows", torch.int32)
            self._row = self._writer.keep("row", apply(Op.REST, program, rows))
            self._tile_number = self._writer.keep("tile", apply(Op.QUOTIENT, program, rows))

    @staticmethod
    def programs(part: Part, tile: MatvecTile) -> int:
        return _Schedule.programs(part, tile) * extent(part.computation, part.rows)

    def _rows(self) -> Walk:
        return Walk(self._part.rows, cast(self._row, self._kernel.index_dtype))

    def _held_blocks(self) -> list[_Block]:
        def block(number: int) -> _Block:
            inside = (number + 1) * self._tile.lanes <= self._space.length
            return self._block(lambda _: const(number, torch.int32), inside)

        return list(map(block, range(self._tile.blocks)))

    def _wait(self, held: list[_Block], constant: Collection[int], loads: list[_Load]) -> None:
        activations = [factors(fold).activation for fold in self._part.dots]
        own = itertools.product(_plain_loads(activations), held)
        super()._wait(held, constant, [*loads, *((x, [self._rows(), b.flat]) for x, b in own)])
        for folds in stages(activations):
            self._statistics(folds, held)

    def _statistics(self, folds: Sequence[Node], held: list[_Block]) -> None:
        kernel, lanes = self._kernel, self._tile.lanes
        tile = Tile(rows=1, lanes=lanes, unroll=1, warps=self._tile.warps)
        spec = KernelSpec("", (), (Operand("", None, ()),), 0, 0, False, tile, kernel.flags)
        folder, length = Folder(Addresser(spec, self._writer)), kernel.size(self._space.length)
        for fold in folds:
            run = [self._lifted(fold, block.flat) for block in held]
            state = folder.across_lanes(fold.detail.reduction, [(lanes, run)], False, length)
            self._values.folded.update(zip(fields_of(fold), state, strict=True))
        kernel.helpers += folder.helpers

    def _lifted(self, fold: Node, at: Walk) -> State:
        values = (self._values.value(arg, [self._rows(), at]) for arg in fold.args)
        pairs = zip(values, fold.detail.reduction.identity, strict=True)
        return tuple(where(at.valid, value, empty) for value, empty in pairs)

    def _products(self, held: list[_Block]) -> list[Node]:
        terms = ([self._term(fold, block) for block in held] for fold in self._part.dots)
        return [
            self._kernel.line("total", "tl.sum({}, 1)", functools.reduce(Node.__add__, each))
            for each in terms
        ]

    def _term(self, fold: Node, block: _Block) -> Node:
        return self._activations(fold, block) * self._weights(fold, block)[0]


class _Norm(_Fma):
    """One row to a program, which only stores its activations, for `_Dot` to read."""

    @staticmethod
    def programs(part: Part, tile: MatvecTile) -> int:
        return extent(part.computation, part.rows)

    def write(self, constant: Collection[int]) -> None:
        held, writer = self._held_blocks(), self._writer
        self._wait(held, constant, [])
        for activation, block in itertools.product(self._part.staged, held):
            x = writer.tensor(self._values.value(activation, [self._rows(), block.flat]))
            mask = "" if block.flat.valid is ALWAYS else f", mask={writer.text(block.flat.valid)}"
            writer.line(f"tl.store({self._in_scratch(activation, block)}, {x}{mask})")


class _PackedFma(_Fma):
    """The same for packed weights, each of which costs one mask and one multiply-add.

    The low 24 bits of a word, read as fp32, are that integer times 2**-149, and subnormal numbers
    multiply at full speed. So a field stays where it is, and the activations, which all columns
    share, make up for its place. The zero and the scale apply to a group's sum.
    """

    def _term(self, fold: Node, block: _Block) -> Node:
        """Each group's share of a product, [columns, groups]."""
        (words,), (_, zeros, scales) = self._words(fold, block).values(), self._weights(fold, block)
        bits, size = 32 // self._group[1], math.prod(self._group)
        columns, groups = self._tile.columns, self._tile.lanes // size
        start = self._kernel.arange("field", self._group[1]) * bits
        place = apply(Op.REST, start, _LINEAR_BITS)
        mask = apply(Op.SHIFT_LEFT, 2**bits - 1, place)
        masked = bitcast(apply(Op.SHIFT_RIGHT, words, start - place) & mask, torch.float32)
        gain = bitcast(apply(Op.SHIFT_LEFT, 127 + _GAIN - place, 23), torch.float32)
        x = self._reshaped("x", self._activations(fold, block), [groups, *self._group])
        terms = self._reshaped("terms", masked * (x * gain), [columns, groups, size])
        levels = self._kernel.line("levels", "tl.sum({}, 2)", terms)
        ones = self._kernel.line("ones", "tl.sum({}, 1)", self._reshaped("x", x, [groups, size]))
        zeros, scales = (self._reshaped("of_group", v, [columns, groups]) for v in (zeros, scales))
        return (levels * 2.0 ** (149 - _GAIN) - zeros * ones) * scales


class _Dot(_Schedule):
    """Up to 16 rows on tensor cores. The loop is pipelined, and its last step is loaded first.

    A narrow tile cannot keep several warps busy, so each takes one of a step's blocks. Those make
    the batch dim of the product, in front of a block's own dims.
    """

    @property
    def _span(self) -> int:
        return self._tile.lanes * self._tile.blocks

    @property
    def _steps(self) -> int:
        return (self._space.length - 1) // self._span

    @property
    def _batch(self) -> list[int]:
        return [self._tile.blocks] if self._tile.blocks > 1 else []

    def _rows(self) -> Walk:
        index = self._kernel.arange("row", self._tile.rows, 1)
        return self._kernel.walk(self._space, self._part.rows, index, inside=False)

    def _loop(self, steps: int) -> contextlib.AbstractContextManager[Node]:
        return self._writer.loop("step", const(0, torch.int32), const(steps, torch.int32))

    def _step(self, step: Node, inside: bool) -> _Block:
        def number(dims: int) -> Node:
            count = self._tile.blocks
            return (
                step * count + self._kernel.arange("block", count, dims + 1) if count > 1 else step
            )

        return self._block(number, inside)

    def _held_blocks(self) -> list[_Block]:
        return [self._step(const(self._steps, torch.int32), self._space.length % self._span == 0)]

    def _activations(self, fold: Node, block: _Block) -> Node:
        if not self._part.staged:
            return super()._activations(fold, block)
        mask = self._writer.text(self._writer.keep("mask", self._rows().valid & block.flat.valid))
        text = f"tl.load({self._in_scratch(factors(fold).activation, block)}, mask={mask}, other=0)"
        return self._writer.once("x", text, fold.detail.reduction.dtype, Shape())

    def _products(self, held: list[_Block]) -> list[Node]:
        tile, dots = self._tile, self._part.dots
        zeros = f"tl.zeros({[*self._batch, tile.rows, tile.columns]}, tl.float32)"
        totals = [self._kernel.line("total", zeros) for _ in dots]

        def accumulate(block: _Block) -> None:
            for fold, total in zip(dots, totals, strict=True):
                self._accumulate(total, fold, block)

        if self._steps:
            with self._loop(self._steps) as step:
                accumulate(self._step(step, inside=True))
        accumulate(*held)
        return [
            self._kernel.line("total", "tl.sum({}, 0)", t) if self._batch else t for t in totals
        ]

    def _accumulate(self, total: Node, fold: Node, block: _Block) -> None:
        x, parts = self._activations(fold, block), self._weights(fold, block)
        weights = dequantized(*parts) if self._group else parts[0]
        kind = TYPES[fold.detail.reduction.dtype][1]
        a, b = (f"{self._writer.tensor(each)}.to({kind})" for each in (x, weights))
        if self._group:
            b = f"tl.reshape({b}, {[*self._batch, self._tile.columns, self._tile.lanes]})"
        into, order = self._writer.text(total), (0, 2, 1) if self._batch else (1, 0)
        self._writer.line(f"{into} = tl.dot({a}, tl.permute({b}, {order}), {into})")


# For weights that are plain, and packed.
_SCHEDULES: dict[str, tuple[type[_Schedule], type[_Schedule]]] = {
    "fma": (_Fma, _PackedFma),
    "dot": (_Dot, _Dot),
    "norm": (_Norm, _Norm),
}
