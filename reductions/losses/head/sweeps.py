"""The products: a sweep over chunks of tokens, and one over blocks of classes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from truefold.compat.torch_internals import matmul
from truefold.reductions.losses.head import chunking, kernels, merging
from truefold.reductions.losses.head.chunking import NARROW_CHUNKS, aligned_spans, spans
from truefold.reductions.losses.head.executors import Executor, Named
from truefold.reductions.losses.head.kernels import Context
from truefold.reductions.losses.head.problem import Head, Settings, Wanted

# The vectors with a value for each token, statistics and their copies among them.
_BYTES_FOR_A_TOKEN = 160
# How many rows of sums are narrowed by way of a copy, before there is room to do without.
_FIRST_NARROWED = 256

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class Shard:
    """Which part of a sharded head this rank has, and how it meets the other parts.

    Attributes:
        classes: How many the whole vocabulary has.
        widest: The most that any rank has. All size their chunks by it, so that they stay in step.
        first: The class of this rank's first row of the weight.
        merge: From this rank's statistics of some tokens to the whole vocabulary's.
        sum_over_tokens: From a total over this rank's tokens to one over all.
    """

    classes: int
    widest: int
    first: int = 0
    merge: Callable[[Named], Named] | None = None
    sum_over_tokens: Callable[[Tensor], Tensor] = lambda total: total


class Sweeps:
    """One pass over a head. It makes the `wanted` gradients, and the statistics if it lacks them.

    `known` has the tensors that the kernels read for each token, or for all: the results'
    gradients, the mean's divisors, and in a backward pass the statistics.
    """

    def __init__(
        self,
        head: Head,
        settings: Settings,
        shard: Shard,
        execute: Executor,
        wanted: Wanted,
        known: Mapping[str, Tensor],
        gain: float = 1.0,
    ) -> None:
        self._head, self._shard, self._execute, self._known = head, shard, execute, dict(known)
        self._context = Context(settings, shard.classes, shard.first, gain)
        self._x, self._weight = (_operand(each, settings.dtype) for each in head[:2])
        self._classes = len(head.weight)
        self._chunking = self._plan(settings, wanted)
        self._of_input = head.input.new_empty(head.input.shape) if wanted.input else None
        self._of_weight = head.weight.new_empty(head.weight.shape) if wanted.weight else None
        self._of_bias = None
        if wanted.bias:
            self._of_bias = head.weight.new_zeros(self._classes, dtype=settings.wide)

    def run(self) -> tuple[Named, Gradients]:
        """`known` with the statistics, and the gradients."""
        done = 0
        if self._of_input is not None or "shift" not in self._known:
            done = self._chunking.summed
            self._over_tokens()
        if self._of_weight is not None or self._of_bias is not None:
            self._over_classes(done)
        of_bias = self._of_bias
        if of_bias is not None and self._head.bias is not None:
            of_bias = of_bias.to(self._head.bias.dtype)
        return self._known, (self._of_input, self._of_weight, of_bias)

    def _plan(self, settings: Settings, wanted: Wanted) -> chunking.Chunking:
        (tokens, width), item_bytes = self._x.shape, self._x.element_size()
        copied = tokens * (self._head.input.dtype is not settings.dtype)
        copied += self._shard.widest * (self._head.weight.dtype is not settings.dtype)
        can_sum = settings.dtype is settings.wide or matmul.has_fp32_output(self._x.device)
        plan = chunking.plan(
            tokens,
            width,
            self._shard.widest,
            item_bytes=item_bytes,
            scratch=settings.max_scratch_bytes,
            held=copied * width * item_bytes + tokens * _BYTES_FOR_A_TOKEN,
            sums=wanted.weight and can_sum and self._head.weight.dtype is not settings.wide,
            sharded=self._shard.merge is not None,
        )
        # A narrower shard has less memory to lend.
        borrowed = min(plan.borrowed, self._classes // 2)
        summed = min(plan.summed - (plan.borrowed - borrowed), self._classes)
        if wanted.weight and not can_sum and tokens > NARROW_CHUNKS * plan.tokens:
            summed = 0
        return dataclasses.replace(plan, borrowed=borrowed, summed=summed)

    def _over_tokens(self) -> None:
        plan, classes = self._chunking, slice(0, self._classes)
        buffer = self._x.new_empty(plan.tokens, chunking.padded(self._classes))
        sums, found = self._weight_sums(), []
        if plan.first:
            found.append(self._in_blocks(plan.first, buffer.view(-1)))
        for rows in spans(plan.first.tokens if plan.first else 0, len(self._x), plan.tokens):
            logits = self._logits(buffer, rows, classes)
            found.append(self._between_products(logits, rows))
            if self._of_input is not None:
                self._add_to_input(self._of_input[rows], logits, classes)
            for first, into in sums:
                self._add_to_weight(into, logits[:, first:], self._x[rows], rows.start)
            self._add_to_bias(logits[:, : plan.summed], 0)
        for name in found[0]:
            parts = [each[name] for each in found]
            self._known[name] = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self._of_weight is not None and sums and sums[0][1].dtype is not self._of_weight.dtype:
            del buffer, logits
            _narrow(sums, self._of_weight)

    def _in_blocks(self, chunk: chunking.FirstChunk, scratch: Tensor) -> Named:
        """Starts the gradients with a chunk that is too large to hold. Gives any new statistics."""
        assert self._of_weight is not None
        rows, found = slice(0, chunk.tokens), dict[str, Tensor]()
        unused = self._of_weight[chunk.lent :].view(-1).view(scratch.dtype)
        lent, _ = _carve(unused, chunk.tokens, chunk.lent)
        buffer, rest = _carve(scratch, chunk.tokens, chunk.classes)
        of_input, _ = _carve(rest.view(self._context.settings.wide), *self._x[rows].shape)
        blocks = [(slice(0, chunk.lent), lent)]
        blocks += [(each, buffer) for each in spans(chunk.lent, self._classes, chunk.classes)]
        if "shift" not in self._known:
            # Backwards, which leaves the first two blocks' logits in their buffers.
            for block, memory in reversed(blocks):
                inputs = self._with_targets(self._logits(memory, rows, block), rows, block)
                part = self._execute(kernels.statistics, self._context_of(block), inputs)
                # One at a time, since those of many blocks would not fit in the scratch.
                pairs = {name: torch.stack([so_far, part[name]]) for name, so_far in found.items()}
                found = merging.merged(pairs) if found else part
        for number, (block, memory) in enumerate(blocks):
            if found and number < 2:
                logits = memory[:, : block.stop - block.start]
            else:
                logits = self._logits(memory, rows, block)
            self._finish_block(logits, rows, block, found)
            if self._of_input is not None:
                self._add_to_input(of_input, logits, block)
        if self._of_input is not None:
            self._of_input[rows] = of_input
        return found

    def _over_classes(self, start: int) -> None:
        if start == self._classes:
            return
        rows, step = slice(0, len(self._x)), min(self._chunking.classes, self._classes - start)
        buffer = self._x.new_empty(len(self._x), chunking.padded(step))
        for block in spans(start, self._classes, step):
            self._finish_block(self._logits(buffer, rows, block), rows, block, {})

    def _finish_block(self, logits: Tensor, rows: slice, block: slice, found: Named) -> None:
        """The logits become their gradient, which is the first for these rows of the weight."""
        inputs = self._inputs(logits, rows, block) | found
        self._execute(kernels.gradient, self._context_of(block), inputs)
        if self._of_weight is not None:
            self._add_to_weight(self._of_weight[block], logits, self._x[rows], 0)
        self._add_to_bias(logits, block.start)

    def _context_of(self, block: slice) -> Context:
        return self._context._replace(first=self._shard.first + block.start)

    def _logits(self, buffer: Tensor, rows: slice, block: slice) -> Tensor:
        x, weight = self._x[rows], self._weight[block]
        logits = buffer[: len(x), : len(weight)]
        for part in aligned_spans(0, len(weight)):
            torch.mm(x, weight[part].t(), out=logits[:, part])
        return logits

    def _between_products(self, logits: Tensor, rows: slice) -> Named:
        """Any new statistics. The logits become their gradient, if there is a use for it."""
        block, found = slice(0, self._classes), {}
        wanted = any(each is not None for each in (self._of_input, self._of_weight, self._of_bias))
        if "shift" not in self._known:
            inputs = self._with_targets(logits, rows, block)
            if wanted and self._shard.merge is None:
                return self._execute(kernels.statistics_and_gradient, self._context, inputs)
            found = self._execute(kernels.statistics, self._context, inputs)
            found = self._shard.merge(found) if self._shard.merge else found
        if wanted:
            inputs = self._inputs(logits, rows, block) | found
            self._execute(kernels.gradient, self._context, inputs)
        return found

    def _with_targets(self, logits: Tensor, rows: slice, block: slice) -> Named:
        """The inputs, and the targets' logits, read before any kernel starts to overwrite them."""
        inputs, first = self._inputs(logits, rows, block), self._shard.first + block.start
        column = inputs["target"] - first if first else inputs["target"]
        column = column.clamp(0, logits.shape[1] - 1)
        inputs["gathered"] = logits.gather(1, column)
        if self._head.bias is not None:
            inputs["target_bias"] = self._head.bias[block][column]
        return inputs

    def _inputs(self, logits: Tensor, rows: slice, block: slice) -> Named:
        inputs = {name: each[rows] if len(each) > 1 else each for name, each in self._known.items()}
        if self._head.bias is not None:
            inputs["bias"] = self._head.bias[None, block]
        if self._head.class_weight is not None and self._context.settings.smoothing:
            own = self._head.class_weight.narrow(0, self._shard.first, self._classes)
            inputs["class_weight"] = own[None, block]
        return {"logits": logits, **inputs}

    def _weight_sums(self) -> list[tuple[int, Tensor]]:
        """Where the chunks add up the weight's gradient: each part's first class, and its rows."""
        gradient, plan, wide = self._of_weight, self._chunking, self._context.settings.wide
        if gradient is None or not plan.summed:
            return []
        if gradient.dtype is wide or plan.first or len(self._x) <= NARROW_CHUNKS * plan.tokens:
            return [(0, gradient)]
        width = gradient.shape[1]
        own = gradient[: 2 * plan.borrowed].view(-1).view(wide).view(plan.borrowed, width)
        more = gradient.new_empty(plan.summed - plan.borrowed, width, dtype=wide)
        return [(first, rows) for first, rows in ((0, own), (plan.borrowed, more)) if len(rows)]

    def _add_to_input(self, into: Tensor, of_logits: Tensor, block: slice) -> None:
        weight = self._weight[block]
        for number, part in enumerate(aligned_spans(0, len(weight))):
            self._add(into, of_logits[:, part], weight[part], block.start or number)

    def _add_to_weight(self, into: Tensor, of_logits: Tensor, x: Tensor, started: int) -> None:
        for part in aligned_spans(0, len(into)):
            self._add(into[part], of_logits[:, part].t(), x, started)

    def _add_to_bias(self, of_logits: Tensor, first: int) -> None:
        if self._of_bias is not None and of_logits.numel():
            sums = self._execute(kernels.column_sums, self._context, {"logits": of_logits})["sums"]
            self._of_bias[first:][: sums.shape[1]].add_(sums[0], alpha=1 / self._context.gain)

    def _add(self, into: Tensor, a: Tensor, b: Tensor, started: int) -> None:
        matmul.addmm_(into, a, b, beta=1 if started else 0, alpha=1 / self._context.gain)


def _operand(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """`matrix` as cuBLAS can read it, so that no product makes a copy of its own."""
    matrix = matrix.to(dtype)
    return matrix if 1 in matrix.stride() and 0 not in matrix.stride() else matrix.contiguous()


def _carve(memory: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """A matrix at the start of some flat memory, and the rest of it."""
    return memory[: rows * columns].view(rows, columns), memory[rows * columns :]


def _narrow(sums: list[tuple[int, Tensor]], gradient: Tensor) -> None:
    """Rounds the fp32 sums into the gradient, in whose memory the first of them may lie."""
    for first, rows in sums:
        if first:
            gradient[first:][: len(rows)].copy_(rows)
            continue
        done = min(_FIRST_NARROWED, len(rows))
        gradient[:done].copy_(rows[:done].clone())
        while done < len(rows):
            # Rows [n, 2n) go where the sums of rows [n/2, n) were.
            span = slice(done, min(2 * done, len(rows)))
            gradient[span].copy_(rows[span])
            done = span.stop
