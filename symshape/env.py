"""`ShapeEnv`: the symbols of one trace, and the guards under which it holds."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from truefold.symshape import codegen, encoding, prover, rewriting
from truefold.symshape.codegen import Values, as_int
from truefold.symshape.errors import GuardError, LimitError
from truefold.symshape.expression import Expr, Pool
from truefold.symshape.functions import sym_max
from truefold.symshape.guards import Guard, Trace
from truefold.symshape.node import node_of
from truefold.symshape.operations import value_of
from truefold.symshape.wrappers import (
    BoolLike,
    IntLike,
    Number,
    Symbolic,
    SymInt,
    from_json,
    plain,
    to_json,
    wrap_node,
)

# `from_json` must stay importable from here: that is where older pickles of a number look for it.
__all__ = ["ShapeEnv", "from_json", "to_json"]

_FORMAT = 1


class ShapeEnv:
    """Declares symbols, and records a guard for each branch taken on them.

    Trace in one thread at a time. `holds` and compiled functions may be called from any number.

    >>> env = ShapeEnv()
    >>> n = env.symbol("n", hint=48)
    >>> n // 16 if n % 16 == 0 else n
    n // 16
    >>> env.holds({"n": 64}), env.holds({"n": 65})
    (True, False)
    """

    def __init__(self) -> None:
        self._trace = Trace(self, Pool())

    def __repr__(self) -> str:
        return f"<ShapeEnv of {len(self._trace.symbols)} symbols, {len(self._trace.guards)} guards>"

    def __reduce__(self) -> tuple[Any, ...]:
        return ShapeEnv.from_json, (self.to_json(),)

    def symbol(
        self,
        name: str | None = None,
        hint: int | None = None,
        min: int | None = 0,
        max: int | None = None,
    ) -> SymInt:
        """Declares an integer.

        Args:
            name: Any text that is new to this environment; by default `s0`, `s1` and so on.
            hint: An example value, which decides branches. With none, a branch that the known
                facts do not settle raises `UndecidableError`.
            min: Its least value, or None for no limit.
            max: Its greatest value, or None for no limit.
        """
        trace = self._trace
        if name is None:
            number = len(trace.symbols)
            while (name := f"s{number}") in trace.symbols:
                number += 1
        if not isinstance(name, str) or not name:
            raise TypeError(f"a symbol's name must be a non-empty str, not {reprlib.repr(name)}")
        if name in trace.symbols:
            raise ValueError(f"there is already a symbol named {name!r}")
        low = -math.inf if min is None else self._short_int(min, f"the min of {name!r}")
        high = math.inf if max is None else self._short_int(max, f"the max of {name!r}")
        if low > high:
            raise ValueError(f"the range of {name!r} is empty: min is {low} and max is {high}")
        symbol = trace.pool.symbol(name, low, high)
        if hint is not None:
            hint = self._short_int(hint, f"the hint of {name!r}")
            codegen.check_ranges([symbol], {name: hint})
            trace.hints[symbol] = hint
        trace.symbols[name] = symbol
        trace.check = None
        return SymInt(node_of(trace, symbol))

    def _short_int(self, value: object, what: str) -> int:
        number: int = self._trace.pool.integer(as_int(value, what)).value
        return number

    def sizes_and_strides(
        self,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        *,
        name: str | None = None,
        dynamic: Sequence[int] | None = None,
    ) -> tuple[tuple[IntLike, ...], tuple[IntLike, ...]]:
        """Symbolic sizes and strides, with those of an example tensor as their hints.

        A stride that is a product of sizes in the example is that product, and 0 and 1 stay as
        they are. Any other stride gets a symbol of its own.

        Args:
            shape: The example's sizes.
            strides: Its strides; contiguous by default.
            name: Names the symbols `NAME_size0`, `NAME_stride1` and so on.
            dynamic: The dimensions whose sizes are symbols; by default, all.

        >>> ShapeEnv().sizes_and_strides((8, 3, 32), dynamic=[0, 2])
        ((s0, 3, s1), (3*s1, s1, 1))
        """
        shape = [as_int(size, "a size") for size in shape]
        steps = None if strides is None else [as_int(stride, "a stride") for stride in strides]
        rank = len(shape)
        dims = range(rank) if dynamic is None else [as_int(dim, "a dimension") for dim in dynamic]
        if steps is not None and len(steps) != rank:
            raise ValueError(
                f"the shape {shape} has {rank} sizes, but there are {len(steps)} strides"
            )
        if any(number < 0 for number in (*shape, *(steps or ()))):
            raise ValueError(f"sizes and strides cannot be negative, but got {shape} and {steps}")
        if any(not -rank <= dim < rank for dim in dims):
            raise IndexError(f"dynamic is {list(dims)}, but the shape has {rank} dimensions")
        if name and any(
            x.startswith((f"{name}_size", f"{name}_stride")) for x in self._trace.symbols
        ):
            raise ValueError(f"there are already sizes named {name!r}")
        sizes = tuple(
            self.symbol(name and f"{name}_size{dim}", size)
            if dim in dims or dim - rank in dims
            else size
            for dim, size in enumerate(shape)
        )
        if steps is None:
            steps = [math.prod(size or 1 for size in shape[dim + 1 :]) for dim in range(rank)]
        found: dict[int, IntLike] = {}
        next_stride: dict[int, IntLike] = {1: 1}
        for dim in sorted(range(rank), key=lambda dim: (steps[dim], shape[dim] > 1, -dim)):
            step = steps[dim]
            stride = next_stride.get(step) if step else 0
            if stride is None:
                stride = self.symbol(name and f"{name}_stride{dim}", step)
            found[dim] = stride
            extent = sizes[dim] if shape[dim] else sym_max(sizes[dim], 1)
            next_stride[step * (shape[dim] or 1)] = stride * extent
        return sizes, tuple(found[dim] for dim in range(rank))

    @property
    def symbols(self) -> dict[str, SymInt]:
        """Each symbol by its name, in the order of declaration."""
        trace = self._trace
        return {name: SymInt(node_of(trace, symbol)) for name, symbol in trace.symbols.items()}

    @property
    def ranges(self) -> dict[str, tuple[int | None, int | None]]:
        """Each symbol's `(min, max)`, as declared."""
        return {name: encoding.declared_range(x) for name, x in self._trace.symbols.items()}

    @property
    def hints(self) -> dict[str, int]:
        """The hint of each symbol that has one."""
        hints = self._trace.hints
        return {name: hints[x] for name, x in self._trace.symbols.items() if x in hints}

    @property
    def guards(self) -> tuple[Guard, ...]:
        """The guards so far, in order. Each may lean on the ranges and the guards before it."""
        return tuple(self._trace.guards)

    def require(self, condition: BoolLike, message: str = "") -> None:
        """States that `condition` must hold. It becomes a guard, and needs no hint.

        Raises:
            GuardError: The hints or the known facts contradict it.
        """
        expr = self._expr(condition)
        if expr.kind is not bool:
            raise TypeError(f"expected a condition, but {condition} is a number")
        self._trace.require(expr, str(message))

    def bounds(self, value: Number) -> tuple[Any, Any]:
        """`(low, high)`, ends included, under the ranges and guards. An open end is infinite.

        The true range may be narrower, and is never wider.

        >>> env = ShapeEnv()
        >>> env.bounds((env.symbol("n", min=1, max=1000) + 127) // 128)
        (1, 8)
        """
        facts = self._trace.facts
        expr = rewriting.simplify(facts, self._expr(value))
        return prover.tight_bounds(facts, expr) if expr.kind is int else facts.bounds(expr)

    def simplify(self, value: Number) -> Any:
        """`value`, rewritten with what the guards since it was made have shown."""
        return self._wrap(rewriting.simplify(self._trace.facts, self._expr(value)))

    def _wrap(self, expr: Expr) -> Any:
        return wrap_node(node_of(self._trace, expr))

    def _expr(self, value: object) -> Expr:
        if isinstance(value, Symbolic):
            if value.node.trace is not self._trace:
                raise ValueError(f"{value} belongs to another ShapeEnv; adopt brings it into this")
            return value.node.expr
        return self._trace.pool.constant(plain(value))

    def holds(self, values: Values) -> bool:
        """Whether `values`, one for each symbol, are in range and pass every guard."""
        try:
            return (self._trace.check or self.compile_guards())(values)
        except TypeError:
            # Some value is not a number. This converts it, or says which it is.
            exact = codegen.read_values(list(self._trace.symbols.values()), values)
            return self.compile_guards()(exact)

    def compile_guards(self) -> Callable[[Values], bool]:
        """`holds` as a plain function, for the symbols and guards that there are now."""
        trace = self._trace
        if trace.check is None:
            trace.check = codegen.compile_check(list(trace.symbols.values()), trace.checks)
        return trace.check

    def explain(self, values: Values) -> str | None:
        """Why `holds(values)` is false: the range or guard, the values and the line. Else None."""
        symbols = list(self._trace.symbols.values())
        given = codegen.read_values(symbols, values)
        failure = codegen.range_failure(symbols, given)
        if failure:
            return failure
        known: dict[Expr, Any] = {symbol: given[symbol.name] for symbol in symbols}
        for guard in self._trace.guards:
            if not _passes(guard.expr, known):
                return guard.describe_failure(known)
        return None

    def check(self, values: Values) -> None:
        """Raises `GuardError`, with the text of `explain`, unless `holds(values)`."""
        if not self.holds(values):
            raise GuardError(self.explain(values))

    def with_hints(self, hints: Mapping[str, int | None], *, keep_guards: bool = False) -> ShapeEnv:
        """A new environment with the same symbols and ranges, to trace again at other values.

        Args:
            hints: New hints by name. None takes a hint away; a symbol left out keeps its own.
            keep_guards: Start from this environment's guards, which the hints must then pass.

        >>> env = ShapeEnv()
        >>> bool(env.symbol("n", hint=7) > 8), bool(env.with_hints({"n": 9}).symbols["n"] > 8)
        (False, True)
        """
        trace = self._trace
        for name in hints:
            if name not in trace.symbols:
                raise ValueError(f"there is no symbol named {name!r}, only {list(trace.symbols)}")
        other = ShapeEnv.__new__(ShapeEnv)
        other._trace = Trace(other, trace.pool)
        for name, symbol in trace.symbols.items():
            hint = hints.get(name, trace.hints.get(symbol))
            other.symbol(name, hint, *encoding.declared_range(symbol))
        if keep_guards:
            for guard in trace.guards:
                other._restore(guard)
        return other

    def _restore(self, guard: Guard) -> None:
        trace = self._trace
        if not _passes(guard.expr, trace.hints):
            raise GuardError(f"the hints break a guard: {guard.describe_failure(trace.hints)}")
        trace.add(guard)

    def adopt(self, value: Number) -> Any:
        """`value`, from another environment, over this one's symbols of the same names.

        Its guards do not come with it; `with_hints(..., keep_guards=True)` brings those.
        """
        return from_json(to_json(value), self)

    def to_json(self, *, locations: bool = True) -> dict[str, Any]:
        """The symbols, hints and guards, as values that `json.dumps` takes.

        Args:
            locations: Keep each guard's file name and line.
        """
        trace = self._trace
        nodes, positions = encoding.encode(guard.expr for guard in trace.guards)
        symbols = [
            [name, *encoding.declared_range(symbol), trace.hints.get(symbol)]
            for name, symbol in trace.symbols.items()
        ]
        guards = [
            [positions[g.expr], *((g.filename, g.lineno) if locations else ("", 0)), g.message]
            for g in trace.guards
        ]
        encoding.check_size(symbols, nodes, guards)
        return {"symshape": _FORMAT, "symbols": symbols, "nodes": nodes, "guards": guards}

    @staticmethod
    def from_json(data: Any) -> ShapeEnv:
        """The inverse of `to_json`. Raises `ValueError` for anything that is malformed."""
        if not isinstance(data, dict) or "symshape" not in data:
            raise ValueError(f"expected what ShapeEnv.to_json returns, not {reprlib.repr(data)}")
        if data["symshape"] != _FORMAT:
            found = reprlib.repr(data["symshape"])
            raise ValueError(f"the JSON has format {found}, and this symshape reads {_FORMAT}")
        for key in ("symbols", "nodes", "guards"):
            if key not in data:
                raise ValueError(f"the JSON of a ShapeEnv lacks {key!r}")
        encoding.check_size(data["symbols"], data["nodes"], data["guards"])
        env = ShapeEnv()
        for row in data["symbols"]:
            match row:
                case [str(name), *numbers] if (
                    name and len(numbers) == 3 and all(type(x) is int or x is None for x in numbers)
                ):
                    env.symbol(name, numbers[2], numbers[0], numbers[1])
                case _:
                    raise ValueError(f"{reprlib.repr(row)} is not [name, min, max, hint]")
        nodes = encoding.decode(data["nodes"], env._trace.pool, env._trace.symbols)
        for row in data["guards"]:
            match row:
                case [position, str(filename), int(lineno), str(message)] if (
                    encoding.pick(nodes, position).kind is bool
                ):
                    env._restore(Guard(nodes[position], filename, lineno, message))
                case _:
                    raise ValueError(f"{reprlib.repr(row)} is not [condition, file, line, message]")
        return env


def _passes(condition: Expr, known: dict[Expr, Any]) -> bool:
    """False if `condition` is false or undefined at `known`. True if a symbol has no value."""
    try:
        return bool(value_of(condition, known))
    except KeyError:
        return True
    except LimitError:
        raise
    except (ArithmeticError, ValueError):
        return False
