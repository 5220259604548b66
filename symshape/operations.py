"""The operations that an atom can be: what each means, takes and gives, and how it is written."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from truefold.symshape.errors import MAX_BITS, LimitError
from truefold.symshape.expression import Expr

# Python's precedence, from the loosest to the tightest.
OR, AND, NOT, COMPARISON, BIT_OR, BIT_XOR, BIT_AND, SUM, PRODUCT, SIGN, POWER, CALL = range(12)


class Operation:
    """One row of the table.

    Attributes:
        function: Its meaning, on plain numbers.
        spelling: The operator between its operands, or the name before them.
        signatures: The kind of the result for each accepted run of operands, where `i`, `f` and
            `b` stand for the three kinds and `i+` for two or more.
    """

    __slots__ = ("function", "precedence", "signatures", "spelling")

    def __init__(
        self,
        function: Callable[..., Any],
        spelling: str,
        precedence: int,
        signatures: dict[str, type],
    ) -> None:
        self.function = function
        self.spelling = spelling
        self.precedence = precedence
        self.signatures = signatures


def natural_power(base: int, exponent: int) -> int:
    if exponent < 0:
        raise ValueError(f"an integer power has the negative exponent {exponent}")
    # The first test spares computing a result that would fill the memory.
    if (base.bit_length() - 1) * exponent <= MAX_BITS:
        result: int = base**exponent
        if result.bit_length() <= MAX_BITS:
            return result
    raise LimitError(f"an integer power has more than {MAX_BITS} bits, which is the limit")


def real_power(base: float, exponent: float) -> float:
    result = float(base) ** exponent
    if not isinstance(result, float):
        raise ValueError(f"{base} ** {exponent} is complex, and no symbolic number is")
    return result


def _round_to(value: float, digits: int) -> float:
    # Python would first compute 10 ** -digits, however long.
    return 0 if type(value) is int and -digits > value.bit_length() else round(value, digits)


def _identical(a: float, b: float) -> bool:
    """Equality that tells -0.0 from 0.0, and takes NaN for NaN."""
    return repr(a) == repr(b)


def _mixed(kind: type) -> dict[str, type]:
    return {"if": kind, "fi": kind, "ff": kind}


_FLOAT = _mixed(float)
_ANY_TO_FLOAT = {"ii": float, **_FLOAT}
_NUMBER = {"ii": int, **_FLOAT}
_TEST = {"ii": bool, **_mixed(bool)}

OPERATIONS = {
    "group": Operation(operator.pos, "", CALL, {"i": int}),
    "floordiv": Operation(operator.floordiv, "//", PRODUCT, _NUMBER),
    "mod": Operation(operator.mod, "%", PRODUCT, _NUMBER),
    "pow": Operation(natural_power, "**", POWER, {"ii": int}),
    "min": Operation(min, "min", CALL, {"i+": int, "ff": float}),
    "max": Operation(max, "max", CALL, {"i+": int, "ff": float}),
    "bitand": Operation(operator.and_, "&", BIT_AND, {"ii": int}),
    "bitor": Operation(operator.or_, "|", BIT_OR, {"ii": int}),
    "bitxor": Operation(operator.xor, "^", BIT_XOR, {"ii": int}),
    "add": Operation(operator.add, "+", SUM, _FLOAT),
    "sub": Operation(operator.sub, "-", SUM, _FLOAT),
    "mul": Operation(operator.mul, "*", PRODUCT, _FLOAT),
    "truediv": Operation(operator.truediv, "/", PRODUCT, _ANY_TO_FLOAT),
    "float_pow": Operation(real_power, "**", POWER, _ANY_TO_FLOAT),
    "neg": Operation(operator.neg, "-", SIGN, {"f": float}),
    "abs": Operation(abs, "abs", CALL, {"f": float}),
    "sqrt": Operation(math.sqrt, "sqrt", CALL, {"i": float, "f": float}),
    "float": Operation(float, "float", CALL, {"i": float}),
    "int": Operation(int, "int", CALL, {"f": int, "b": int}),
    "floor": Operation(math.floor, "floor", CALL, {"f": int}),
    "ceil": Operation(math.ceil, "ceil", CALL, {"f": int}),
    "round": Operation(round, "round", CALL, {"f": int}),
    "round_to": Operation(_round_to, "round", CALL, {"ii": int, "fi": float}),
    "lt": Operation(operator.lt, "<", COMPARISON, _TEST),
    "le": Operation(operator.le, "<=", COMPARISON, _TEST),
    "gt": Operation(operator.gt, ">", COMPARISON, _TEST),
    "ge": Operation(operator.ge, ">=", COMPARISON, _TEST),
    "eq": Operation(operator.eq, "==", COMPARISON, _TEST),
    "ne": Operation(operator.ne, "!=", COMPARISON, _TEST),
    "identical": Operation(_identical, "identical", CALL, {"ff": bool}),
    "is_integer": Operation(float.is_integer, "is_integer", CALL, {"f": bool}),
    "not": Operation(operator.not_, "not ", NOT, {"b": bool}),
    "and": Operation(lambda *tests: all(tests), "and", AND, {"b+": bool}),
    "or": Operation(lambda *tests: any(tests), "or", OR, {"b+": bool}),
}

_LETTERS: dict[type, str] = {int: "i", float: "f", bool: "b"}


def result_kind(op: str, args: Sequence[Expr]) -> type:
    """What `op` gives for these operands. Raises TypeError if it does not take them."""
    signatures = OPERATIONS[op].signatures
    letters = "".join([_LETTERS[arg.kind] for arg in args])
    kind = signatures.get(letters)
    if kind is None and len(letters) > 1 and len(set(letters)) == 1:
        kind = signatures.get(letters[0] + "+")
    if kind is None:
        kinds = ", ".join(arg.kind.__name__ for arg in args[:4])
        raise TypeError(f"{op} does not take ({kinds}{', ...' if len(args) > 4 else ''})")
    return kind


def value_of(expr: Expr, known: dict[Expr, Any]) -> Any:
    """The value of `expr`, given its symbols' in `known`, where partial results are kept too.

    Raises:
        KeyError: With a symbol that has no value.
    """
    value = expr.value
    if value is None:
        value = known.get(expr)
    if value is not None:
        return value
    if expr.op == "symbol":
        raise KeyError(expr)
    if expr.op == "sum":
        value = 0
        for monomial, product in expr.terms.items():
            for atom in monomial:
                product *= value_of(atom, known)
            value += product
    else:
        value = OPERATIONS[expr.op].function(*[value_of(arg, known) for arg in expr.args])
    known[expr] = value
    return value
