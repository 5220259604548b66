"""The decode attention kernel: a few queries over a long cache, by online softmax.

The queries that share a cache make the rows of one tile, so each key is read once. The cache's
blocks are dealt out in turn to `splits` programs, which so stay even however far it is filled. Each
program first looks through its part of the mask, and reads only the span that is visible.
A second kernel merges the programs' partial results.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from truefold.compat.kernel import WAIT_MARKER
from truefold.kernelgen.emit.blocks import Evaluator, Kernel, Walk, extent
from truefold.kernelgen.emit.expanding import Flags
from truefold.kernelgen.emit.triton_writer import TYPES, Shape
from truefold.kernelgen.families.launches import Launch
from truefold.kernelgen.ir.expression import Node, apply, cast, const, where
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.ir.products import Attention
from truefold.kernelgen.tiling.decoding import DOT_MINIMUM, AttentionTile
from truefold.kernelgen.tiling.sizing import ceil_div, power_of_two

_ZERO = const(0, torch.int32)
# The elements of the mask that a program looks at in one step.
_MASK_BLOCK = 2048
# The elements of a result that one program merges.
_MERGED = 64


class Axes(NamedTuple):
    """An attention's axes: those that pick a cache, those that pick a query of it, and the rest."""

    caches: tuple[int, ...]
    rows: tuple[int, ...]
    keys: int
    key_width: int
    value_width: int


def partial_floats(attention: Attention) -> int:
    """The length of a partial result: its weighted values, then its peak and its total."""
    return _padded(attention.computation.sizes[-1]) + 4


class _Base:
    def __init__(
        self, title: str, attention: Attention, axes: Axes, tile: AttentionTile, flags: Flags
    ):
        self._attention, self._axes, self._tile = attention, axes, tile
        self._space = space = attention.computation
        self._kernel = Kernel(title, [space], flags)
        self._writer = self._kernel.writer
        self._values = Evaluator(self._kernel, space, len(space.inputs))
        self._cache = self._kernel.walk(
            space, axes.caches, self._kernel.program_id("cache", 0), True
        )
        self._width = _padded(space.sizes[axes.value_width])
        self._splits = const(tile.splits, torch.int32)

    def _along(self, axis: int, later_dims: int = 0) -> Walk:
        size = self._space.sizes[axis]
        index = self._kernel.arange("element", _padded(size), later_dims)
        return self._kernel.walk(self._space, [axis], index, size == _padded(size))

    def _partial(self, row: Node, split: Node) -> str:
        """Where the partial result of a query and a split starts."""
        kernel, space = self._kernel, self._space
        scratch = kernel.scratch("partials", torch.float32)
        rows = kernel.size(extent(space, self._axes.rows), "rows", torch.int32)
        number = (cast(self._cache.index, torch.int32) * rows + row) * self._splits + split
        at = self._writer.keep("partial", number * partial_floats(self._attention))
        return f"{scratch} + {self._writer.text(at)}"

    def _store(self, mixed: Node, total: Node, rows: Walk, across: Walk) -> None:
        """As in torch, a query that sees no key gives zeros."""
        share = self._writer.keep("share", apply(Op.FAST_DIV, 1, total))
        result = where(total.eq(0), const(0, torch.float32), mixed * share)
        self._values.store(self._space.stores[0], result, [self._cache, rows, across])


class _Sweep(_Base):
    def launch(self) -> Launch:
        kernel, axes, tile, attention = self._kernel, self._axes, self._tile, self._attention
        split = kernel.program_id("split", 1) if tile.splits > 1 else _ZERO
        row = kernel.arange("row", tile.rows, 1)
        rows = kernel.walk(self._space, axes.rows, row, inside=False)
        depth, across = _padded(self._space.sizes[axes.key_width]), self._along(axes.value_width)
        kind = TYPES[attention.dtype][1]
        exact = ', input_precision="ieee"' if attention.dtype is torch.float32 else ""

        def operand(hint: str, value: Node, down: Walk, along: Walk, shape: list[int]) -> Node:
            found = where(
                down.valid & along.valid, self._values.value(value, [self._cache, down, along]), 0
            )
            return kernel.line(hint, f"tl.broadcast_to({{}}, {shape}).to({kind})", found)

        query = operand(
            "query", attention.query, rows, self._along(axes.key_width), [tile.rows, depth]
        )
        first, last = self._visible_steps(split)
        peak = kernel.line("peak", f'tl.full([{tile.rows}, 1], float("-inf"), tl.float32)')
        total = kernel.line("total", f"tl.zeros([{tile.rows}, 1], tl.float32)")
        mixed = kernel.line("mixed", f"tl.zeros([{tile.rows}, {self._width}], tl.float32)")
        length = self._space.sizes[axes.keys]
        whole = self._space.known(length % tile.keys == 0)
        with self._each_step(first, last) as step:
            start = (step * self._splits + split) * tile.keys
            down, along = (
                kernel.walk(
                    self._space, [axes.keys], start + kernel.arange("key", tile.keys, n), whole
                )
                for n in (1, 0)
            )
            bias = self._bias(rows, along)
            # Loaded transposed: `tl.trans` would cost barriers, behind which the values would wait.
            downward = self._along(axes.key_width, later_dims=1)
            keys = operand("keys", attention.key, downward, along, [depth, tile.keys])
            values = operand("values", attention.value, down, across, [tile.keys, self._width])
            scores = kernel.line("scores", f"tl.dot({{}}, {{}}{exact})", query, keys)
            scores *= kernel.argument("scale", attention.scale, torch.float32)
            scores = self._writer.keep("scores", where(along.valid, scores + bias, -math.inf))
            higher = apply(Op.FMAX, peak, kernel.line("top", "tl.max({}, 1)[:, None]", scores))
            higher = self._writer.keep("higher", higher)
            shift = self._writer.keep("shift", _finite(higher))
            weights = self._writer.keep("weights", apply(Op.FAST_EXP, scores - shift))
            decay = self._writer.keep("decay", apply(Op.FAST_EXP, peak - shift))
            more = kernel.line("more", "tl.sum({}, 1)[:, None]", weights)
            product = f"tl.dot({{}}.to({kind}), {{}}, {{}}{exact})"
            updated = [
                higher,
                total * decay + more,
                kernel.line("next", product, weights, values, mixed * decay),
            ]
            old, new = self._writer.texts([peak, total, mixed]), self._writer.texts(updated)
            self._writer.line(f"{', '.join(old)} = {', '.join(new)}")
        if tile.splits == 1:
            self._store(mixed, total, rows, across)
        else:
            at, mask = self._partial(row, split), self._writer.text(rows.valid)
            element = self._writer.text(kernel.arange("element", self._width))
            for place, value in ((element, mixed), (self._width, peak), (self._width + 1, total)):
                self._writer.line(
                    f"tl.store({at} + {place}, {self._writer.text(value)}, mask={mask})"
                )
        grid = (extent(self._space, axes.caches), tile.splits, 1)
        comment = f"up to {tile.rows} queries to a program, {tile.keys} keys at a time."
        return kernel.launch(
            comment, grid, tile.warps, num_stages=tile.stages, carveout=tile.carveout
        )

    def _bias(self, rows: Walk, keys: Walk) -> Node:
        if (bias := self._attention.bias) is None:
            return const(0, torch.float32)
        return self._values.value(bias, [self._cache, rows, keys])

    @contextlib.contextmanager
    def _each_step(self, first: Node, last: Node) -> Iterator[Node]:
        """A loop. With one step at most it is a branch, in which nothing is rescaled."""
        if self._tile.steps != 1:
            with self._writer.loop("step", first, last) as step:
                yield step
        else:
            with self._writer.block(f"if {self._writer.text(last > 0)}:"):
                yield _ZERO

    def _visible_steps(self, split: Node) -> tuple[Node, Node]:
        """The first of this program's blocks that some query sees, and the one after the last."""
        kernel, space, tile, bias = self._kernel, self._space, self._tile, self._attention.bias
        length = space.sizes[self._axes.keys]
        blocks = kernel.size(ceil_div(length, tile.keys), "blocks", torch.int32)
        own = apply(Op.QUOTIENT, blocks - split + self._splits - 1, self._splits)
        steps = self._writer.keep("steps", own)
        if bias is None or self._axes.keys not in (moving := space.axes_under([bias])[bias]):
            return _ZERO, steps
        axes = [axis for axis in self._axes.rows if axis in moving]
        count = extent(space, axes)
        height = power_of_two(count) if isinstance(count, int) else tile.rows
        rows = kernel.walk(space, axes, kernel.arange("row", height, 1), inside=False)
        span = max(_MASK_BLOCK // height // tile.keys, 1)
        span = min(span, power_of_two(tile.steps or span))
        lane = kernel.arange("lane", span * tile.keys)
        first, last = (
            self._writer.let(hint, self._writer.text(value), torch.int32, Shape())
            for hint, value in (("first", steps), ("last", _ZERO))
        )
        looks = apply(Op.QUOTIENT, steps + (span - 1), span)
        looks = const(ceil_div(tile.steps, span), torch.int32) if tile.steps else looks
        with self._writer.loop("look", _ZERO, looks) as look:
            step = self._writer.keep("which", look * span + apply(Op.QUOTIENT, lane, tile.keys))
            index = (step * self._splits + split) * tile.keys + apply(Op.REST, lane, tile.keys)
            keys = kernel.walk(space, [self._axes.keys], index, inside=False)
            shown = self._values.value(bias, [self._cache, rows, keys]).ne(-math.inf)
            seen = self._writer.keep("seen", shown & keys.valid & rows.valid)
            for bound, extreme, others in (
                (first, "min", where(seen, step, steps)),
                (last, "max", where(seen, step + 1, 0)),
            ):
                name, found = self._writer.texts([bound, others])
                self._writer.line(f"{name} = tl.{extreme}imum({name}, tl.{extreme}({found}))")
        return first, last


class _Merge(_Base):
    """One warp to a program, so that it has no barrier."""

    def launch(self) -> Launch:
        kernel, text, tile = self._kernel, self._writer.text, self._tile
        axis, width = self._axes.value_width, min(_MERGED, self._width)
        row, piece = kernel.program_id("row", 1), kernel.program_id("piece", 2)
        at = self._partial(row, kernel.arange("split", tile.splits, 1))
        element = self._writer.keep("element", piece * width + kernel.arange("element", width))
        self._writer.line(WAIT_MARKER)  # So the next product starts while attention runs.
        mixed, peaks, totals = (
            kernel.line(hint, f"tl.load({at} + {place})")
            for hint, place in (
                ("mixed", text(element)),
                ("peaks", self._width),
                ("totals", self._width + 1),
            )
        )
        shift = _finite(kernel.line("peak", "tl.max({})", peaks))
        decay = self._writer.keep("decay", apply(Op.FAST_EXP, peaks - shift))
        self._store(
            kernel.line("mixed", "tl.sum({}, 0)", mixed * decay),
            kernel.line("total", "tl.sum({})", totals * decay),
            kernel.walk(self._space, self._axes.rows, row, inside=True),
            kernel.walk(self._space, [axis], element, self._space.sizes[axis] % width == 0),
        )
        caches, rows = (extent(self._space, each) for each in self._axes[:2])
        grid = (caches, rows, ceil_div(self._space.sizes[axis], width))
        comment = f"{width} elements of one query to a program."
        return kernel.launch(comment, grid, warps=1, carveout=tile.carveout)


def generate(attention: Attention, axes: Axes, tile: AttentionTile, flags: Flags) -> list[Launch]:
    launches = [_Sweep("decode_attention", attention, axes, tile, flags).launch()]
    if tile.splits > 1:
        launches.append(_Merge("decode_attention_merge", attention, axes, tile, flags).launch())
    return launches


def _padded(width: int) -> int:
    return max(power_of_two(width), DOT_MINIMUM)


def _finite(peak: Node) -> Node:
    """What to take from the scores. Until a key has been seen, the peak would make them NaN."""
    return where(peak.eq(-math.inf), 0, peak)
