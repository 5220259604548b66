"""How a user's own combine is scanned: by kernels, alone or fused, or in torch.

Alone, it is a fused function of one operation, and gets its plan and its gradient as those do.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from truefold.compat.torch_internals import dispatch
from truefold.kernelgen.aten import scan_rules, tracing
from truefold.kernelgen.aten.lazy import Lazy, reindexed
from truefold.kernelgen.ir.expression import Node
from truefold.kernelgen.ir.monoids import Reduction, State
from truefold.kernelgen.ir.scans import Along
from truefold.kernelgen.ir.torch_eval import Tensors
from truefold.reductions.eager.user_reduction import Definition, Types, common_type
from truefold.reductions.fusion import fuse


@dataclasses.dataclass(frozen=True)
class UserScan:
    """A scan along `dim`, which is not negative. `packed` says that `lift` takes a tuple."""

    definition: Definition
    dim: int
    reverse: bool
    packed: bool

    def run(self, *inputs: Tensor) -> Tensors:
        """The results, by kernels if there can be any."""
        return self._evaluate(*inputs) if tracing.current() else _fused(self)(*inputs)

    def types(self, inputs: Sequence[Tensor]) -> Types:
        return tuple(x.dtype for x in inputs) if self.packed else inputs[0].dtype

    def in_torch(self, *inputs: Tensor) -> Tensors:
        """The results, by torch's vectorised operations."""
        definition, sizes = self.definition, torch.broadcast_shapes(*(x.shape for x in inputs))
        rows = tuple(x.expand(sizes or (1,)).movedim(self.dim, -1) for x in inputs)
        index = torch.arange(rows[0].shape[-1], device=rows[0].device).expand(rows[0].shape)
        with dispatch.without_autocast(index.device.type):
            state = definition.lift(rows if self.packed else rows[0], index)
            state = self._turned(_by_pairs(self._turned(state), definition.combine))
            results = definition.finalize(state, common_type(self.types(inputs)))
        placed = (each.movedim(-1, self.dim).reshape(sizes) for each in results)
        return tuple(each.clone(memory_format=torch.contiguous_format) for each in placed)

    def _turned(self, state: Tensors) -> Tensors:
        return tuple(field.flip(-1) for field in state) if self.reverse else state

    def _evaluate(self, *inputs: Tensor) -> Tensors:
        trace = tracing.current()
        return self._traced(trace, inputs) if trace else self.in_torch(*inputs)

    def _traced(self, trace: tracing.Trace, inputs: Sequence[Tensor]) -> Tensors:
        name, sizes = (
            self.definition.name,
            tuple(torch.broadcast_shapes(*(x.shape for x in inputs))),
        )
        reduction, _, kinds = self.definition.record(self.types(inputs))

        def turned(x: Lazy) -> Lazy:
            whole = reindexed(x, sizes, lambda context, index: index, moves=False)
            return scan_rules.flipped(whole, [self.dim]) if self.reverse else whole

        def formula(along: Along, *values: Node) -> State:
            index = along.position()
            if self.reverse and sizes:
                index = along.space.number(sizes[self.dim] - 1, index.dtype) - index
            return along.scan(_kept_in_order(reduction), *values, index)

        operands = [turned(trace.lazy(x, name)) for x in inputs]
        results = [(sizes, kind) for kind in kinds]
        found = scan_rules.scanned(name, operands, self.dim, formula, results, discontinuous=True)
        sources = functools.reduce(torch.add, inputs)
        return tuple(trace.derive(turned(each), sources, opaque=False) for each in found)


@functools.lru_cache(maxsize=256)
def _fused(scan: UserScan) -> Callable[..., Tensors]:
    def function(*inputs: Tensor) -> Tensors:
        return scan._evaluate(*inputs)

    function.__name__ = scan.definition.name
    return fuse(function)


@functools.lru_cache(maxsize=256)
def _kept_in_order(reduction: Reduction) -> Reduction:
    return dataclasses.replace(reduction, combine=None, combine_in_order=reduction.combine)


def _by_pairs(state: Tensors, combine: Callable[[Tensors, Tensors], Tensors]) -> Tensors:
    """`state` scanned along its last dim, with two combines for each element in all."""

    def cut(fields: Tensors, start: int, stop: int, step: int = 1) -> Tensors:
        return tuple(field[..., start:stop:step] for field in fields)

    if (length := state[0].shape[-1]) < 2:
        return state
    odd = _by_pairs(combine(cut(state, 0, length - 1, 2), cut(state, 1, length, 2)), combine)
    paired = (length - 1) // 2
    even = combine(cut(odd, 0, paired), cut(state, 2, length, 2))
    return tuple(
        torch.cat(
            [x[..., :1], torch.stack([a[..., :paired], b], -1).flatten(-2), a[..., paired:]], -1
        )
        for x, a, b in zip(state, odd, even, strict=True)
    )
