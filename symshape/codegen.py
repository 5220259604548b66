"""Compiles guards and expressions to plain Python functions.

The source is made only of operators from our own table, integer literals and names of our own
making. A symbol's name never enters it: the function gets it as data, to look its value up.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from truefold.symshape.errors import GuardError, LimitError
from truefold.symshape.expression import Expr, Symbol
from truefold.symshape.intervals import INF
from truefold.symshape.logic import is_relation
from truefold.symshape.operations import AND, CALL, OPERATIONS, OR, POWER, SIGN, SUM

Values = Mapping[str, int]

# Python's own compiler recurses over an expression, so long ones are cut into statements.
_MAX_INLINE_LENGTH = 120
_OPERANDS_PER_STATEMENT = 32

_SIGN_OF_TERM = operator.itemgetter(0)
_FALSE_WHERE_UNDEFINED = (
    "except LimitError:raise",
    "except(ArithmeticError,ValueError):return False",
)
_CONVERT_OR_REFUSE = ("except TypeError:return again(values)",)
_BUILTINS = {
    each.__name__: each
    for each in (type, int, sum, TypeError, ArithmeticError, ValueError, LimitError)
}


def compile_check(symbols: Sequence[Symbol], guards: Sequence[Expr]) -> Callable[[Values], bool]:
    """A function that says whether values are in range and pass `guards`, tried in order."""
    # Of the bounds on one expression, only the tightest are checked, where the first one stood.
    checks: dict[Expr, list[Any] | None] = {x: [x.low, x.high] for x in symbols}
    for guard in guards:
        if guard.op in ("ge", "le") and is_relation(guard):
            base, bound = guard.args
            ends = checks.get(base) or [-INF, INF]
            side = guard.op == "le"
            ends[side] = (min if side else max)(ends[side], bound.value)
            checks[base] = ends
        else:
            checks[guard] = None
    writer = _Writer(symbols, checks)
    tests: list[str] = []
    for expr, limits in checks.items():
        before = len(writer.lines)
        test = _between(writer.write(expr), *limits) if limits else writer.write(expr, AND)
        # Earlier guards come first: one of them may be what makes this one's divisor nonzero.
        if tests and (len(writer.lines) > before or len(tests) >= _OPERANDS_PER_STATEMENT):
            writer.lines.insert(before, f"if not({' and '.join(tests)}):return False")
            tests = []
        if test:
            tests.append(test)
    writer.lines.append(f"return {' and '.join(tests) or True}")
    return writer.finish(_FALSE_WHERE_UNDEFINED if writer.may_raise else ())


def _between(text: str, low: float, high: float) -> str:
    if low == -INF:
        return "" if high == INF else f"{text}<={high:d}"
    return f"{text}>={low:d}" if high == INF else f"{low:d}<={text}<={high:d}"


def compile_values(
    symbols: Sequence[Symbol], roots: Sequence[Expr]
) -> Callable[[Values], tuple[Any, ...]]:
    """A function that returns the value of each root, and refuses values that are out of range."""
    writer = _Writer(symbols, roots)
    writer.names["refuse"] = lambda values: check_ranges(symbols, values)
    if tests := [test for x in symbols if (test := _between(writer.write(x), x.low, x.high))]:
        writer.lines.append(f"if not({' and '.join(tests)}):refuse(values)")
    results = "".join([writer.write(root) + "," for root in roots])
    writer.lines.append(f"return({results})")
    return writer.finish(_CONVERT_OR_REFUSE)


def read_values(symbols: Sequence[Symbol], values: Values) -> dict[str, int]:
    """The value of each of `symbols` as an exact int. One with no value is a KeyError."""
    return {x.name: as_int(values[x.name], f"the value of {x.name!r}") for x in symbols}


def as_int(value: Any, what: str) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an int, not {type(value).__name__}")
    return operator.index(value)


def range_failure(symbols: Sequence[Symbol], values: Values) -> str | None:
    """Says which of the values is outside its symbol's range, if one is."""
    for symbol in symbols:
        name, value = symbol.name, values[symbol.name]
        if not symbol.low <= value <= symbol.high:
            limit = f">= {symbol.low}" if value < symbol.low else f"<= {symbol.high}"
            return f"{name} is {value}, but its range requires {name} {limit}"
    return None


def check_ranges(symbols: Sequence[Symbol], values: Values) -> None:
    failure = range_failure(symbols, values)
    if failure:
        raise GuardError(failure)


class _Writer:
    """The body of one function. What is used twice is computed once."""

    def __init__(self, symbols: Sequence[Symbol], roots: Iterable[Expr]) -> None:
        self.symbols = symbols
        self.lines: list[str] = []
        self.may_raise = False
        self.temporaries = 0
        self.names: dict[str, Any] = {}
        self.texts: dict[Expr, str] = {symbol: f"v{i}" for i, symbol in enumerate(symbols)}
        self.shared: set[Expr] = set()
        seen: set[Expr] = set()
        waiting = list(roots)
        for node in waiting:
            if node in seen:
                self.shared.add(node)
            elif node.args:
                seen.add(node)
                for operands in node.terms if node.op == "sum" else (node.args,):
                    waiting += operands

    def write(self, node: Expr, context: int = OR) -> str:
        """Text for `node`, in brackets if it binds more loosely than `context`.

        Brackets are left out where they can be, since they are what Python parses most slowly.
        """
        text = self.texts.get(node)
        if text is not None:
            return text
        if node.value is not None:
            # A minus sign binds tighter than every operator that is written here.
            return self._name(node.value) if node.kind is float else repr(node.value)
        text, precedence = (self._sum(node), SUM) if node.op == "sum" else self._atom(node)
        if node in self.shared or len(text) > _MAX_INLINE_LENGTH:
            text = self.texts[node] = self._assign(text)
            return text
        return text if precedence >= context else f"({text})"

    def _sum(self, node: Expr) -> str:
        terms = []
        for monomial, coefficient in node.terms.items():
            factors = [self.write(atom, SIGN) for atom in monomial]
            if abs(coefficient) != 1 or not monomial:
                factors.append(str(abs(coefficient)))
            terms.append(("-" if coefficient < 0 else "+") + "*".join(factors))
        terms.sort(key=_SIGN_OF_TERM)  # A term with "+" leads, and needs no sign.
        text = "".join(terms[:_OPERANDS_PER_STATEMENT]).removeprefix("+")
        for start in range(_OPERANDS_PER_STATEMENT, len(terms), _OPERANDS_PER_STATEMENT):
            text = self._assign(text) + "".join(terms[start : start + _OPERANDS_PER_STATEMENT])
        return text

    def _atom(self, node: Expr) -> tuple[str, int]:
        operation = OPERATIONS[node.op]
        precedence = operation.precedence
        self.may_raise = self.may_raise or not _is_total(node)
        if node.op in ("min", "max") and len(node.args) == 2:
            # Much faster than a call. As in Python's own, the first wins a tie or a NaN.
            self.shared.update(node.args)
            a, b = map(self.write, node.args)
            return f"({b} if {b}{'<' if node.op == 'min' else '>'}{a} else {a})", CALL
        if precedence in (CALL, POWER):
            operands = ",".join([self.write(arg) for arg in node.args])
            return f"{self._name(operation.function)}({operands})", CALL
        if len(node.args) == 1:
            return operation.spelling + self.write(node.args[0], precedence), precedence
        parts = [self.write(arg, precedence + 1) for arg in node.args]
        return f" {operation.spelling} ".join(parts), precedence

    def _name(self, value: object) -> str:
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def _assign(self, text: str) -> str:
        self.temporaries += 1
        name = f"t{self.temporaries}"
        self.lines.append(f"{name}={text}")
        return name

    def finish(self, handlers: Sequence[str]) -> Callable[[Values], Any]:
        """The function, with its body under the `except` clauses in `handlers`."""
        symbols, body = self.symbols, self.lines
        if symbols:
            # A sum is an int only if its parts are. Others go round again, converted or refused.
            names = [f"v{index}" for index in range(len(symbols))]
            keys = [symbol.name for symbol in symbols]
            if len(names) <= _OPERANDS_PER_STATEMENT:
                self.names.update({"k" + name: key for name, key in zip(names, keys, strict=True)})
                load, total = ";".join([f"{x}=values[k{x}]" for x in names]), "+".join(names)
            else:
                self.names["get"] = operator.itemgetter(*keys)
                load, total = f"{','.join(names)}=loaded=get(values)", "sum(loaded)"
            body = [load, f"if type({total})is not int:return again(values)", *body]
        if handlers:
            body = ["try:", *[" " + line for line in body], *handlers]
        namespace = self.names
        namespace["__builtins__"] = _BUILTINS
        namespace["again"] = lambda values: namespace["compiled"](read_values(symbols, values))
        exec("\n ".join(["def compiled(values):", *body]), namespace)
        function: Callable[[Values], Any] = namespace["compiled"]
        return function


def _is_total(atom: Expr) -> bool:
    """Whether `atom` has a value wherever its operands have."""
    if atom.op == "floordiv" or atom.op == "mod":
        return atom.kind is int and bool(atom.args[1].value)
    return atom.kind is bool or atom.op in ("min", "max", "group")
