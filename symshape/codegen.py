"""Compiles guards and expressions to plain Python functions.

The source is made only of operators from our own table, integer literals and names of our own
making. A symbol's name never enters it: the function gets it as data, to look its value up.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from truefold.symshape.errors import GuardError, LimitError
from truefold.symshape.expression import Expr, Symbol, walk
from truefold.symshape.intervals import INF
from truefold.symshape.operations import CALL, OPERATIONS, POWER

Values = Mapping[str, int]

# Python's own compiler recurses over an expression, so long ones are cut into statements.
_MAX_INLINE_LENGTH = 120
_OPERANDS_PER_STATEMENT = 32


def compile_check(symbols: Sequence[Symbol], guards: Sequence[Expr]) -> Callable[[Values], bool]:
    """A function that says whether values are in range and pass `guards`, tried in order."""
    writer = _Writer(symbols, guards)
    tests = writer.range_tests()
    for guard in guards:
        before = len(writer.lines)
        test = writer.write(guard)
        # Earlier guards come first: one of them may be what makes this one's divisor nonzero.
        if tests and (len(writer.lines) > before or len(tests) >= _OPERANDS_PER_STATEMENT):
            writer.lines.insert(before, f"if not({' and '.join(tests)}):return False")
            tests = []
        tests.append(test)
    writer.lines.append(f"return {' and '.join(tests) or True}")
    return writer.finish("False")


def compile_values(
    symbols: Sequence[Symbol], roots: Sequence[Expr]
) -> Callable[[Values], tuple[Any, ...]]:
    """A function that returns the value of each root, and refuses values that are out of range."""
    writer = _Writer(symbols, roots)
    writer.names["refuse"] = lambda values: check_ranges(symbols, values)
    if tests := writer.range_tests():
        writer.lines.append(f"if not({' and '.join(tests)}):refuse(values)")
    results = "".join([writer.write(root) + "," for root in roots])
    writer.lines.append(f"return({results})")
    return writer.finish(None)


def read_values(symbols: Sequence[Symbol], values: Values) -> dict[str, int]:
    """The value of each of `symbols` as an exact int."""
    found = {}
    for symbol in symbols:
        try:
            value = values[symbol.name]
        except KeyError:
            raise ValueError(f"no value was given for the symbol {symbol.name!r}") from None
        found[symbol.name] = as_int(value, f"the value of {symbol.name!r}")
    return found


def as_int(value: Any, what: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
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

    def __init__(self, symbols: Sequence[Symbol], roots: Sequence[Expr]) -> None:
        self.symbols = symbols
        self.lines: list[str] = []
        self.names: dict[str, Any] = {f"k{i}": symbol.name for i, symbol in enumerate(symbols)}
        self.texts: dict[Expr, str] = {symbol: f"v{i}" for i, symbol in enumerate(symbols)}
        used = list(roots)
        for node in walk(roots):
            if node.op == "sum":
                for monomial in node.terms:
                    used += monomial
            else:
                used += node.args
        self.uses = Counter(used)

    def range_tests(self) -> list[str]:
        tests = []
        for index, symbol in enumerate(self.symbols):
            low = "" if symbol.low == -INF else f"{symbol.low:d}<="
            high = "" if symbol.high == INF else f"<={symbol.high:d}"
            if low or high:
                tests.append(f"{low}v{index}{high}")
        return tests

    def write(self, node: Expr) -> str:
        """Text for `node` that is safe as an operand."""
        text = self.texts.get(node)
        if text is not None:
            return text
        if node.value is not None:
            if node.kind is float:
                return self._name(node.value)
            return repr(node.value) if node.value >= 0 else f"({node.value})"
        text = self._sum(node) if node.op == "sum" else self._atom(node)
        if self.uses[node] > 1 or len(text) > _MAX_INLINE_LENGTH:
            text = self._assign(text)
        else:
            text = f"({text})"
        self.texts[node] = text
        return text

    def _sum(self, node: Expr) -> str:
        terms = []
        for monomial, coefficient in node.terms.items():
            factors = list(map(self.write, monomial))
            if abs(coefficient) != 1 or not monomial:
                factors.append(str(abs(coefficient)))
            terms.append(("-" if coefficient < 0 else "+") + "*".join(factors))
        terms.sort(key=operator.itemgetter(0))  # A term with "+" leads, and needs no sign.
        text = "".join(terms[:_OPERANDS_PER_STATEMENT]).removeprefix("+")
        for start in range(_OPERANDS_PER_STATEMENT, len(terms), _OPERANDS_PER_STATEMENT):
            text = self._assign(text) + "".join(terms[start : start + _OPERANDS_PER_STATEMENT])
        return text

    def _atom(self, node: Expr) -> str:
        operation = OPERATIONS[node.op]
        operands = list(map(self.write, node.args))
        if operation.precedence in (CALL, POWER):
            return f"{self._name(operation.function)}({','.join(operands)})"
        if len(operands) == 1:
            return operation.spelling + operands[0]
        return f" {operation.spelling} ".join(operands)

    def _name(self, value: object) -> str:
        name = f"c{len(self.names)}"
        self.names[name] = value
        return name

    def _assign(self, text: str) -> str:
        name = f"t{len(self.lines)}_{len(self.texts)}"
        self.lines.append(f"{name}={text}")
        return name

    def finish(self, when_undefined: str | None) -> Callable[[Values], Any]:
        """The function. It returns `when_undefined`, if given, where the arithmetic raises."""
        symbols, count = self.symbols, range(len(self.symbols))
        source = ["def compiled(values):"]
        if symbols:
            # Anything but exact ints goes round again, converted or refused.
            loads = ";".join([f"v{i}=values[k{i}]" for i in count])
            exact = " is ".join([f"type(v{i})" for i in count])
            source += [
                f" try:{loads}",
                " except KeyError:v0=None",
                f" if not(int is {exact}):return compiled(read(values))",
            ]
        if when_undefined is None:
            source += [" " + line for line in self.lines]
        else:
            source += [" try:", *["  " + line for line in self.lines]]
            source += [" except LimitError:raise", f" except undefined:return {when_undefined}"]
        namespace = {
            **self.names,
            "__builtins__": {"type": type, "int": int, "KeyError": KeyError},
            "read": lambda values: read_values(symbols, values),
            "LimitError": LimitError,
            "undefined": (ArithmeticError, ValueError),
        }
        exec(compile("\n".join(source), "<symshape>", "exec"), namespace)
        function: Callable[[Values], Any] = namespace["compiled"]
        return function
