"""Functions that take symbolic and plain numbers alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, overload

from truefold.symshape import codegen
from truefold.symshape.expression import Pool, Symbol, symbols_in
from truefold.symshape.operations import value_of
from truefold.symshape.wrappers import (
    BoolLike,
    FloatLike,
    IntLike,
    Number,
    Symbolic,
    binary_operator,
    plain,
    wrap_node,
)


def guard_int(value: IntLike) -> int:
    """The value as a plain int, with a guard that it stays so.

    >>> from truefold.symshape import ShapeEnv
    >>> env = ShapeEnv()
    >>> guard_int(env.symbol("n", hint=7) + 1), str(env.guards[0])
    (8, 'n == 7')
    """
    return value.node.guard_int() if isinstance(value, Symbolic) else operator.index(value)


def guard_float(value: Number) -> float:
    """The value as a plain float, with a guard that it stays so.

    >>> from truefold.symshape import ShapeEnv
    >>> guard_float(ShapeEnv().symbol("n", hint=7) / 2)
    3.5
    """
    return value.node.guard_float() if isinstance(value, Symbolic) else float(plain(value))


def guard_bool(value: Number) -> bool:
    """Whether the value is true, with a guard that it stays so.

    >>> from truefold.symshape import ShapeEnv
    >>> guard_bool(ShapeEnv().symbol("n", hint=7) > 4)
    True
    """
    return bool(value if isinstance(value, Symbolic) else plain(value))


def known_true(condition: BoolLike) -> bool:
    """Whether `condition` follows from the ranges and guards so far. It never adds a guard.

    >>> from truefold.symshape import ShapeEnv
    >>> n = ShapeEnv().symbol("n", hint=7)
    >>> known_true(n // 2 <= n), known_true(n > 4)
    (True, False)
    """
    if not isinstance(condition, Symbolic):
        return bool(plain(condition))
    node = condition.node
    if not node.is_bool():
        raise TypeError(f"expected a condition, but {condition} is a number")
    return node.trace.known(node.expr) is True


def sym_int(value: Number) -> IntLike:
    """`int(value)`, kept symbolic.

    >>> from truefold.symshape import ShapeEnv
    >>> sym_int(ShapeEnv().symbol("n") * 1.5)
    int(n * 1.5)
    """
    return wrap_node(value.node.sym_int()) if isinstance(value, Symbolic) else int(plain(value))


def sym_float(value: Number) -> FloatLike:
    """`float(value)`, kept symbolic.

    >>> from truefold.symshape import ShapeEnv
    >>> sym_float(ShapeEnv().symbol("n")), sym_float(3)
    (float(n), 3.0)
    """
    return wrap_node(value.node.sym_float()) if isinstance(value, Symbolic) else float(plain(value))


def sym_sqrt(value: Number) -> FloatLike:
    """`math.sqrt(value)`, kept symbolic.

    >>> from truefold.symshape import ShapeEnv
    >>> sym_sqrt(ShapeEnv().symbol("n")), sym_sqrt(9)
    (sqrt(n), 3.0)
    """
    return wrap_node(value.node.sym_sqrt()) if isinstance(value, Symbolic) else math.sqrt(value)


def sym_not(value: Number) -> BoolLike:
    """`not value`, kept symbolic.

    >>> from truefold.symshape import ShapeEnv
    >>> sym_not(ShapeEnv().symbol("n") > 4)
    n <= 4
    """
    return wrap_node(value.node.sym_not()) if isinstance(value, Symbolic) else not plain(value)


_MIN = (min, binary_operator("sym_min"), binary_operator("sym_min", reflected=True))
_MAX = (max, binary_operator("sym_max"), binary_operator("sym_max", reflected=True))


def _extreme(ways: Sequence[Callable[[Any, Any], Any]], a: Any, b: Any) -> Any:
    on_plain, forward, reflected = ways
    if type(b) is not int and not isinstance(b, Symbolic):
        b = plain(b)
    if isinstance(a, Symbolic):
        return forward(a, b)
    if type(a) is not int:
        a = plain(a)
    return reflected(b, a) if isinstance(b, Symbolic) else on_plain(a, b)


@overload
def sym_min(a: IntLike, b: IntLike, *more: IntLike) -> IntLike: ...
@overload
def sym_min(a: Number, b: Number, *more: Number) -> Any: ...
def sym_min(a: Number, b: Number, *more: Number) -> Any:
    """`min`, kept symbolic. Between an int and a float it guards, since the type is at stake.

    >>> from truefold.symshape import ShapeEnv
    >>> n = ShapeEnv().symbol("n")
    >>> sym_min(n, 512), sym_min(n, n + 1)
    (min(n, 512), n)
    """
    return reduce(sym_min, (b, *more), a) if more else _extreme(_MIN, a, b)


@overload
def sym_max(a: IntLike, b: IntLike, *more: IntLike) -> IntLike: ...
@overload
def sym_max(a: Number, b: Number, *more: Number) -> Any: ...
def sym_max(a: Number, b: Number, *more: Number) -> Any:
    """`max`, kept symbolic. Between an int and a float it guards, since the type is at stake.

    >>> from truefold.symshape import ShapeEnv
    >>> n = ShapeEnv().symbol("n")
    >>> sym_max(n, 1), sym_max(n, 0)
    (max(n, 1), n)
    """
    return reduce(sym_max, (b, *more), a) if more else _extreme(_MAX, a, b)


@overload
def evaluate(value: BoolLike, values: codegen.Values) -> bool: ...
@overload
def evaluate(value: IntLike, values: codegen.Values) -> int: ...
@overload
def evaluate(value: FloatLike, values: codegen.Values) -> float: ...
@overload
def evaluate(value: Number, values: codegen.Values) -> Any: ...
def evaluate(value: Number, values: codegen.Values) -> Any:
    """The plain number that `value` is when its symbols have `values`.

    An expression may have been simplified with the guards made before it, so the result is that
    of the traced code wherever `ShapeEnv.holds` is true.

    Raises:
        GuardError: One of its symbols is given a value outside the declared range.

    >>> from truefold.symshape import ShapeEnv
    >>> evaluate(ShapeEnv().symbol("n", hint=7) // 2 + 1, {"n": 9})
    5
    """
    if not isinstance(value, Symbolic):
        return plain(value)
    symbols = symbols_in(value.node.expr)
    given = codegen.read_values(symbols, values)
    codegen.check_ranges(symbols, given)
    return value_of(value.node.expr, {symbol: given[symbol.name] for symbol in symbols})


def compile_expressions(
    expressions: Iterable[Number],
) -> Callable[[codegen.Values], tuple[Any, ...]]:
    """One fast function that does what `evaluate` would for each expression, and returns a tuple.

    >>> from truefold.symshape import ShapeEnv
    >>> n = ShapeEnv().symbol("n")
    >>> launch = compile_expressions([(n + 127) // 128, 4 * n, 1])
    >>> launch({"n": 1000})
    (8, 4000, 1)
    """
    constants = Pool()
    roots = [
        each.node.expr if isinstance(each, Symbolic) else constants.constant(plain(each))
        for each in expressions
    ]
    symbols: list[Symbol] = sorted(symbols_in(*roots), key=lambda symbol: symbol.name)
    return codegen.compile_values(symbols, roots)


def free_symbols(*values: Number) -> tuple[str, ...]:
    """The names of the symbols in `values`, in the order in which they were declared.

    >>> from truefold.symshape import ShapeEnv
    >>> env = ShapeEnv()
    >>> a, b = env.symbol("a"), env.symbol("b")
    >>> free_symbols(b // 2 + a, 3)
    ('a', 'b')
    """
    roots = [value.node.expr for value in values if isinstance(value, Symbolic)]
    return tuple(dict.fromkeys(symbol.name for symbol in symbols_in(*roots)))


def is_integer(value: Number) -> BoolLike:
    return value.is_integer() if isinstance(value, Symbolic) else float(value).is_integer()
