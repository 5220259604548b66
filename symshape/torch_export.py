"""The way back from torch: the sizes and ranges of a graph that it traced, in our terms."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from truefold.compat import versions
from truefold.compat.torch_internals.graphs import symbolic_export
from truefold.symshape.env import ShapeEnv
from truefold.symshape.functions import sym_float, sym_int, sym_max, sym_min, sym_not, sym_sqrt
from truefold.symshape.wrappers import IntLike


def _fold(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _where(condition: Any, then: Any, otherwise: Any) -> Any:
    if not isinstance(then, IntLike) or not isinstance(otherwise, IntLike):
        raise NotImplementedError(f"a choice between {then} and {otherwise}, which are not ints")
    return otherwise + sym_int(condition) * (then - otherwise)


_MEANINGS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("floordiv", "mod", "truediv", "pow")},
    **{
        op: getattr(operator, op)
        for op in ("sub", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "add": _fold(operator.add),
    "mul": _fold(operator.mul),
    "and": _fold(operator.and_),
    "or": _fold(operator.or_),
    "xor": _fold(operator.xor),
    "not": sym_not,
    "min": sym_min,
    "max": sym_max,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": round,
    "int": sym_int,
    "float": sym_float,
    "sqrt": sym_sqrt,
    "trunc_to_float": lambda x: sym_float(sym_int(x)),
    "modular_indexing": lambda x, by, modulus: x // by % modulus,
    "same": lambda x: x,
    "where": _where,
}


class TracedSizes:
    """Converts the symbolic numbers of one of torch's graphs. `from_traced` makes it.

    Attributes:
        env: The symbols of the inputs, under torch's names and with torch's ranges.
    """

    def __init__(
        self, ranges: Mapping[Any, tuple[int | None, int | None]], hints: Mapping[str, int]
    ) -> None:
        self.env = ShapeEnv()
        self._ranges = {expr.name: ends for expr, ends in ranges.items() if expr.is_Symbol}
        self._hints = hints
        self._converted: dict[Any, Any] = {}

    def _convert_input(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return tuple(self.convert(size) for size in value.shape)
        symbolic = isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
        return self.convert(value) if symbolic else value

    def convert(self, value: Any) -> Any:
        """Our number for one of the graph's: a size, a stride or a node's `meta["val"]`.

        A symbol that the inputs lack, such as the length of a `nonzero`, is declared in `env`
        when it is first met, with no hint.

        Raises:
            NotImplementedError: The expression uses a function that symshape lacks.
        """
        if isinstance(value, (int, float)):
            return value
        expr = symbolic_export.expression_of(value)
        op, operands = symbolic_export.take_apart(expr)
        if op == "const":
            return operands[0]
        if expr not in self._converted:
            if op == "symbol":
                (name,) = operands
                low, high = self._ranges.get(name, (None, None))
                self._converted[expr] = self.env.symbol(
                    name, self._hint(name, low, high), low, high
                )
            else:
                self._converted[expr] = _MEANINGS[op](*map(self.convert, operands))
        return self._converted[expr]

    def _hint(self, name: str, low: int | None, high: int | None) -> int | None:
        hint = self._hints.get(name)
        if hint is None or (low is not None and hint < low) or (high is not None and hint > high):
            return None
        return hint


class ExportedSizes(TracedSizes):
    """The sizes of one exported program. `from_exported` makes it.

    Attributes:
        env: The symbols of the inputs, under torch's names and with the recorded ranges.
        inputs: For each of the user's inputs, by its placeholder's name: a tensor's sizes as a
            tuple, or the number or constant that the input is.
    """

    def __init__(self, program: Any, *, hints: bool, guards: bool) -> None:
        ranges = symbolic_export.recorded_ranges(program)
        super().__init__(ranges, symbolic_export.example_values(program) if hints else {})
        self.inputs: dict[str, Any] = {
            name: self._convert_input(value)
            for name, value in symbolic_export.input_values(program).items()
        }
        for expr, (low, high) in ranges.items():
            if not expr.is_Symbol and all(x in self._converted for x in expr.free_symbols):
                if low is not None:
                    self.env.require(self.convert(expr) >= low)
                if high is not None:
                    self.env.require(self.convert(expr) <= high)
        if guards:
            for condition in symbolic_export.traced_guards(program):
                self.env.require(self.convert(condition), "the program was exported assuming this")


def from_traced(values: Sequence[Any]) -> TracedSizes:
    """The sizes and ranges of a graph that torch.compile or `make_fx` traced. Needs torch 2.9.

    The symbols have no hints, and torch's guards are left for torch to check.

    Args:
        values: The graph's example inputs, which are its placeholders' `meta["val"]`.
    """
    versions.require_torch("2.9", "torch_bridge.from_traced")
    sizes = TracedSizes(symbolic_export.traced_ranges(values), hints={})
    for value in values:
        sizes._convert_input(value)
    return sizes


def from_exported(program: Any, *, hints: bool = True, guards: bool = True) -> ExportedSizes:
    """The sizes, ranges and guards of a `torch.export.ExportedProgram`. Needs torch 2.9.

    Args:
        program: The program, fresh from `torch.export.export` or loaded from a file.
        hints: Take the example's sizes as hints. Without, the symbols have none.
        guards: Take too what tracing assumed beyond the ranges, such as that a size is even.
    """
    versions.require_torch("2.9", "torch_bridge.from_exported")
    return ExportedSizes(program, hints=hints, guards=guards)
