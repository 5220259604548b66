"""The sampling kernel. One program takes a row, sweeps it a few times, and sorts nothing.

Every filter keeps the logits from some floor upward. Those of top-k and min-p are found first.
Top-p's is never found: a draw that lies outside the nucleus shows that the nucleus is above it,
so the next draw is among the larger logits only. That takes about `1 + ln(1 / top_p)` draws.

A draw has two steps. In a sweep each lane sums the weights that it meets, so a lane is drawn by
its sum, and then one of that lane's elements by its weight.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch

from truefold.kernelgen.emit.addressing import Place, Reach
from truefold.kernelgen.emit.generated import Generated
from truefold.kernelgen.emit.top_k_kernel import BlockKernel
from truefold.kernelgen.emit.triton_writer import Shape
from truefold.kernelgen.ir import monoids, random, selection
from truefold.kernelgen.ir.expression import Node, apply, cast, const, is_finite, where
from truefold.kernelgen.ir.monoids import Reduction, State
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.tiling.kernel_spec import KernelSpec

Test = Callable[[Node], Node]

_FP32 = torch.finfo(torch.float32)
_LOWEST = const(_FP32.min, torch.float32)
_SUM, _COUNT = monoids.total(torch.float32), monoids.total(torch.int32)
_ARGMAX = monoids.extremum(torch.float32, torch.int32, largest=True)
_MAX, _MIN = (monoids.bound(torch.float32, largest) for largest in (True, False))
# Any odd numbers with well-mixed bits. They give each row, and each draw, a seed of its own.
_ROW_STEP, _DRAW_STEP = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
# Half of the step between two uniform numbers, so that none is zero.
_HALF_STEP = 2.0**-25
# The k-th largest lane's maximum is seldom more than this many values below the k-th logit.
_SINGLE_STEPS = 2


@functools.lru_cache(maxsize=256)
def generate(spec: KernelSpec, draw: Node, depth: int) -> Generated:
    """The kernel for stores of `draw`, and of any folds that it needs.

    No lane meets more than `depth` elements.
    """
    return _Sample(spec, draw, depth).written()


class _Sample(BlockKernel):
    def __init__(self, spec: KernelSpec, draw: Node, depth: int) -> None:
        super().__init__(spec)
        self._draw = draw
        self._steps = cast(self._at.arange(Shape(lanes=depth)), torch.int32)

    def written(self) -> Generated:
        for stage in self.stages[:-1]:
            self.fold(stage)
        self._prepare(self._draw.args, [], "")
        operands = zip(self._draw.detail.reduction.fields[2:], self._draw.args[2:], strict=True)
        self._given = {name: self._values.value(each, self._at.rows) for name, each in operands}
        self._states[self._draw] = self._drawn()
        self.store()
        return self._finished(f"a row to a program, in sweeps of {self._tile.lanes} lanes.")

    def _drawn(self) -> State:
        """The drawn logit and its position. With no distribution, they are the argmax's."""
        keep, given, position = self._writer.keep, self._given, self._draw.args[1]
        (bests,) = self._sweep([_ARGMAX], lambda x, at: [(x, self._values.value(position, at))])
        self._peak, likeliest = _ARGMAX.finalize(*self._across(_ARGMAX, *bests))
        drawing = keep("drawing", (given["temperature"] > 0) & is_finite(self._peak))
        result = self._variable("result", self._peak), self._variable("chosen", likeliest)
        # Greedy decoding needs no more sweeps. Triton 2.0.0 makes them all the same.
        branch = self._writer.block(f"if {self._writer.text(drawing)}:")
        with branch if self._at.spec.tl_reduce else contextlib.nullcontext():
            pairs = zip(self._at_random(bests[0], drawing), result, strict=True)
            self._folder.update(result, [where(drawing, *pair) for pair in pairs])
        return result

    def _at_random(self, lane_maxima: Node, drawing: Node) -> State:
        keep, given = self._writer.keep, self._given
        temperature = apply(Op.CLAMP, given["temperature"], _FP32.tiny, 1 / _FP32.tiny)
        self._rate = keep("rate", 1 / temperature)
        self._seed = keep("seed", given["seed"] + given["row"] * _ROW_STEP)

        floor = self._top_k_floor(lane_maxima, drawing) if "top_k" in given else _LOWEST
        top_k_floor = floor
        if "min_p" in given:
            share = apply(Op.FMIN, given["min_p"], 1)
            least = apply(Op.FMAX, self._peak + temperature * apply(Op.LOG, share), floor)
            floor = keep("floor", where(given["min_p"] > 0, least, floor))
        tests: list[Test] = [lambda x: x >= floor]
        if "top_p" in given and "min_p" in given:
            tests.append(lambda x: x >= top_k_floor)  # Top-p is a share of what top-k leaves.
        masses = self._masses(tests)
        logit, token = self._pick(masses[0], tests[0], const(0, torch.int32))
        if "top_p" in given:
            nucleus = keep("nucleus", given["top_p"] * self._total(masses[-1]))
            logit, token = self._within(nucleus, logit, token, drawing & ~(given["top_p"] >= 1))
        return logit, token

    def _top_k_floor(self, lane_maxima: Node, drawing: Node) -> Node:
        """The k-th largest logit, by counting those above a pivot until two bounds meet."""
        keep, length = self._writer.keep, cast(self._at.length, torch.int64)
        limits = (self._given["top_k"] > 0) & (self._given["top_k"] < length)
        k = keep("k", cast(where(limits, self._given["top_k"], length), torch.int32))
        keys = keep("keys", selection.ordered_bits(lane_maxima))
        leading = where(keys >= self._kth_largest(keys, k, 32), lane_maxima, torch.inf)
        start = apply(Op.FMAX, self._bound(leading, largest=False), _LOWEST)
        low = self._variable("low", where(limits & (k <= self._tile.lanes), start, _LOWEST))
        high, turn = self._variable("high", self._peak), self._variable("turn", const(0, k.dtype))
        going = self._variable("going", drawing & limits & (low < high))
        with self._writer.loop_while(going):
            middle = low * 0.5 + high * 0.5
            halves = (turn >= _SINGLE_STEPS) & (low < middle) & (middle < high)
            pivot = keep("pivot", where(halves, middle, low))

            def sides(x: Node, _: Place) -> list[State]:
                above = x > pivot
                nearest = where(above, x, torch.inf), where(above, -torch.inf, x)
                return [(cast(above, torch.int32),), nearest[:1], nearest[1:]]

            (counts,), (nexts,), (previous,) = self._sweep([_COUNT, _MIN, _MAX], sides)
            enough = keep("enough", self._total(counts) >= k)
            new_low = keep("new_low", where(enough, self._bound(nexts, largest=False), low))
            new_high = keep("new_high", where(enough, high, self._bound(previous, largest=True)))
            goes_on = cast(new_low < new_high, torch.int32)
            self._folder.update([low, high, turn, going], [new_low, new_high, turn + 1, goes_on])
        return low

    def _within(self, nucleus: Node, logit: Node, token: Node, filters: Node) -> State:
        """Draws again while the logits above the drawn one weigh as much as `nucleus`."""
        logit, token = self._variable("logit", logit), self._variable("token", token)
        turn, going = (
            self._variable("turn", const(1, torch.int32)),
            self._variable("going", filters),
        )
        with self._writer.loop_while(going):
            (masses,) = self._masses([lambda x: x > logit])
            above = self._total(masses)
            other, index = self._pick(masses, lambda x: x > logit, turn)
            outside = self._writer.keep(
                "outside", (above > 0) & ~(above < nucleus) & (other > logit)
            )
            self._folder.update(
                [logit, token, turn, going],
                [
                    where(outside, other, logit),
                    where(outside, index, token),
                    turn + 1,
                    cast(outside, torch.int32),
                ],
            )
        return logit, token

    def _pick(self, masses: Node, test: Test, turn: Node) -> State:
        """A draw among the logits that pass `test`, whose weights the lanes have summed."""
        at, keep, lanes = self._at, self._writer.keep, self._tile.lanes
        seed = keep("draw_seed", self._seed + cast(turn, torch.int64) * _DRAW_STEP)
        lane = self._race(masses, self._lane, seed, 0)
        index = keep("column", cast(self._steps * lanes + lane, at.index_dtype))
        logits = self._logits(Place(Reach.LANE, index, keep("inside", index < at.length), at.rows))
        step = self._race(self._weights(logits, test), self._steps, seed, lanes)
        logit = self._bound(where(self._steps.eq(step), logits, -torch.inf), largest=True)
        return logit, step * lanes + lane

    def _race(self, weights: Node, runners: Node, seed: Node, skipped: int) -> Node:
        """One of `runners`: the first to arrive, where the weights are their rates.

        An earlier race has used `skipped` of the seed's numbers.
        """
        counters = runners + skipped
        waits = -apply(Op.LOG1P, -(random.uniform_at(seed, counters) + _HALF_STEP))
        speeds = where(weights > 0, apply(Op.FAST_DIV, weights, waits), -1)
        return self._across(_ARGMAX, speeds, runners)[1]

    def _masses(self, tests: Sequence[Test]) -> list[Node]:
        """For each test, each lane's sum of the weights of the logits that pass it."""
        sums = self._sweep(
            [_SUM] * len(tests), lambda x, _: [(self._weights(x, test),) for test in tests]
        )
        return [each for (each,) in sums]

    def _weights(self, logits: Node, test: Test) -> Node:
        return where(test(logits), apply(Op.FLUSHED_EXP, (logits - self._peak) * self._rate), 0)

    def _sweep(
        self, reductions: Sequence[Reduction], lift: Callable[[Node, Place], Sequence[State]]
    ) -> list[State]:
        """Each lane's state for each reduction. Element `i` of the row goes to lane `i % lanes`."""
        folder = self._folder
        runs = [folder.start(each, Shape(lanes=self._tile.lanes)) for each in reductions]
        for blocks in self._loops():
            lifted = [lift(self._logits(block), block) for block in blocks]
            for reduction, so_far, *states in zip(reductions, runs, *lifted, strict=True):
                folder.update(so_far, folder.in_thread(reduction, [so_far, *states], True))
        return runs

    def _logits(self, block: Place) -> Node:
        logits = self._values.value(self._draw.args[0], block)
        return self._writer.keep("logits", where(block.valid, logits, -torch.inf))

    def _variable(self, hint: str, value: Node) -> Node:
        """A scalar that a loop may update. No Triton minds carrying an int32, unlike a bit."""
        value = cast(value, torch.int32) if value.dtype is torch.bool else value
        return self._at.broadcast(hint, value, Shape())
