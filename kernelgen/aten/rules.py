"""What a rule for an ATen operator is given, and a table of the rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truefold.compat.torch_internals.pytree import flatten
from truefold.kernelgen.aten.lazy import Context, History, Lazy
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir.computation import Known, is_one
from truefold.kernelgen.ir.expression import Node
from truefold.kernelgen.ir.indexing import Index

# The sizes and the type of one result.
Result = tuple[Sequence[int], torch.dtype]


@dataclass(frozen=True)
class AtenCall:
    """An operator's name, its arguments by name, and the results that torch found for it."""

    name: str
    args: dict[str, Any]
    results: Sequence[Result]
    known: Known

    @property
    def first(self) -> Any:
        return next(iter(self.args.values()))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self.results[0][0])

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0][1]

    @property
    def tensors(self) -> list[Lazy]:
        return [each for each in flatten(self.args)[0] if isinstance(each, Lazy)]

    def made_by(
        self, element: Callable[[Context, Index], Node], discontinuous: bool = False
    ) -> list[Lazy]:
        """The result, whose element needs each operand at the same index."""
        self.check_broadcast(self.tensors, self.sizes)
        jumps = discontinuous and any(each.is_computed_float for each in self.tensors)
        history = History.of([each.history for each in self.tensors], discontinuous=jumps)
        on_host = {each.on_host for each in self.tensors} == {True} and not self.sizes
        return [Lazy(self.sizes, self.dtype, element, history, on_host)]

    def check_broadcast(self, tensors: Sequence[Lazy], sizes: Sequence[int]) -> None:
        """Refuses a symbolic size that may be a broadcast 1: it would be read past its end."""
        for tensor in tensors:
            for own, whole in zip(reversed(tensor.sizes), reversed(sizes), strict=False):
                if not (is_one(own) or self.known(own == whole) or self.known(own > 1)):
                    raise self.refusal(f"a size of {own} may be broadcast to {whole}, or not")

    def refusal(self, why: str) -> NotFusable:
        return NotFusable(f"cannot fuse {self.name}: {why}")


Rule = Callable[[AtenCall], list[Lazy]]


class Rules(dict[str, Rule]):
    """The rules of one kind, by their operators' names."""

    def of(self, *names: str) -> Callable[[Rule], Rule]:
        """A decorator that makes a function the rule of these operators."""

        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names, rule))
            return rule

        return register
