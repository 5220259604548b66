"""Python's rules for numbers, on expressions: promotion, result types and errors.

Where Python's result type, or whether it raises, depends on a value, that is a branch like any
other, and it is guarded. So `a // b` guards `b != 0`, unless that is already known.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from truefold.symshape import division, logic
from truefold.symshape.expression import Expr
from truefold.symshape.guards import Trace
from truefold.symshape.printing import show
from truefold.symshape.rewriting import build, extreme, finish, simplify


def apply(trace: Trace, name: str, a: Expr, b: Expr | None = None) -> Expr:
    """The expression for `SymNode`'s method `name`."""
    facts = trace.facts
    if b is None:
        return _RULES[name](trace, simplify(facts, a))
    if not (a.mask | b.mask) & facts.guarded:
        return _RULES[name](trace, a, b)
    result = _RULES[name](trace, simplify(facts, a), simplify(facts, b))
    facts.simplified.setdefault(result, result)
    return result


def _number(trace: Trace, a: Expr) -> Expr:
    return build(trace.facts, "int", a) if a.kind is bool else a


def _truth(trace: Trace, a: Expr) -> Expr:
    return a if a.kind is bool else logic.compare(trace.facts, "ne", a, trace.pool.zero)


def _checked(trace: Trace, op: str, *args: Expr) -> Expr:
    """Builds `op`, and raises now if Python would at the hints, as it does for `floor(inf)`."""
    result = build(trace.facts, op, *args)
    trace.hint(result)
    return result


def _happens(trace: Trace, condition: Expr) -> bool:
    """Whether the `condition` for an error is met. With no hint, it is guarded not to be."""
    return trace.decide(condition, unhinted=False)


def _is(trace: Trace, op: str, a: Expr) -> Expr:
    """`a` compared with 0."""
    return logic.compare(trace.facts, op, a, trace.pool.zero)


def _ring(op: str, trace: Trace, a: Expr, b: Expr) -> Expr:
    if a.kind is not int or b.kind is not int:
        a, b = _number(trace, a), _number(trace, b)
        if a.kind is float or b.kind is float:
            return _checked(trace, op, a, b)
    pool = trace.pool
    result = pool.mul(a, b) if op == "mul" else pool.add(a, b, 1 if op == "add" else -1)
    return finish(trace.facts, result) if trace.guards else result


def _divide(op: str, trace: Trace, a: Expr, b: Expr) -> Expr:
    facts = trace.facts
    a, b = _number(trace, a), _number(trace, b)
    if not b.value and not facts.bounds(b)[0] > 0 and _happens(trace, _is(trace, "eq", b)):
        raise ZeroDivisionError(f"division of {show(a)} by {show(b)}, which is zero")
    if op == "truediv" or a.kind is float or b.kind is float:
        return _checked(trace, op, a, b)
    return finish(facts, (division.floordiv if op == "floordiv" else division.mod)(facts, a, b))


def _power(trace: Trace, a: Expr, b: Expr) -> Expr:
    facts = trace.facts
    a, b = _number(trace, a), _number(trace, b)
    if a.kind is int and b.kind is int and trace.decide(_is(trace, "ge", b)):
        return _checked(trace, "pow", a, b)
    if _happens(trace, build(facts, "and", _is(trace, "eq", a), _is(trace, "lt", b))):
        raise ZeroDivisionError(f"{show(a)} is zero, and cannot be raised to a negative power")
    if b.kind is float:
        # If this is met, `_checked` refuses the complex result.
        fraction = build(facts, "not", build(facts, "is_integer", b))
        _happens(trace, build(facts, "and", _is(trace, "lt", a), fraction))
    return _checked(trace, "float_pow", a, b)


def _integers(trace: Trace, spelling: str, *operands: Expr) -> list[Expr]:
    if any(operand.kind is float for operand in operands):
        raise TypeError(f"unsupported operand type for {spelling}: 'float'")
    return [_number(trace, operand) for operand in operands]


def _shift(spelling: str, trace: Trace, a: Expr, b: Expr) -> Expr:
    a, b = _integers(trace, spelling, a, b)
    if _happens(trace, _is(trace, "lt", b)):
        raise ValueError(f"negative shift count: {show(b)}")
    scale = _checked(trace, "pow", trace.pool.integer(2), b)
    return (
        _ring("mul", trace, a, scale) if spelling == "<<" else _divide("floordiv", trace, a, scale)
    )


def _bitwise(op: str, spelling: str, trace: Trace, a: Expr, b: Expr) -> Expr:
    if a.kind is bool and b.kind is bool:
        return _compare("ne", trace, a, b) if op == "xor" else build(trace.facts, op, a, b)
    return build(trace.facts, "bit" + op, *_integers(trace, spelling, a, b))


def _compare(op: str, trace: Trace, a: Expr, b: Expr) -> Expr:
    if a.kind is not bool and b.kind is not bool:
        return logic.compare(trace.facts, op, a, b)
    if a.kind is bool and type(b.value) is bool and op in ("eq", "ne"):
        return a if b.value == (op == "eq") else build(trace.facts, "not", a)
    return logic.compare(trace.facts, op, _number(trace, a), _number(trace, b))


def _extreme(op: str, trace: Trace, a: Expr, b: Expr) -> Expr:
    if a.kind is not b.kind:
        # Python returns one of the two as it is, so the type depends on which.
        return b if trace.decide(_compare("lt" if op == "min" else "gt", trace, b, a)) else a
    if a.kind is bool:
        return build(trace.facts, "and" if op == "min" else "or", a, b)
    return extreme(trace.facts, op, (a, b)) if a.kind is int else build(trace.facts, op, a, b)


def _negative(trace: Trace, a: Expr) -> Expr:
    if a.kind is float:
        return build(trace.facts, "neg", a)
    return trace.pool.affine(_number(trace, a), -1)


def _absolute(trace: Trace, a: Expr) -> Expr:
    if a.kind is float:
        return build(trace.facts, "abs", a)
    return build(trace.facts, "max", _number(trace, a), _negative(trace, a))


def _to_integer(op: str, trace: Trace, a: Expr) -> Expr:
    return _checked(trace, op, a) if a.kind is float else _number(trace, a)


def _round(trace: Trace, a: Expr, digits: Expr | None = None) -> Expr:
    if digits is None:
        return _to_integer("round", trace, a)
    a, (digits,) = _number(trace, a), _integers(trace, "round's ndigits", digits)
    if a.kind is int and trace.facts.bounds(digits)[0] >= 0:
        return a
    return _checked(trace, "round_to", a, digits)


def _to_float(trace: Trace, a: Expr) -> Expr:
    return a if a.kind is float else _checked(trace, "float", _number(trace, a))


def _square_root(trace: Trace, a: Expr) -> Expr:
    a = _number(trace, a)
    if _happens(trace, _is(trace, "lt", a)):
        raise ValueError(f"math domain error: {show(a)} is negative, and has no square root")
    return _checked(trace, "sqrt", a)


def _is_integer(trace: Trace, a: Expr) -> Expr:
    return build(trace.facts, "is_integer", a) if a.kind is float else trace.pool.true


_RULES: dict[str, Callable[..., Expr]] = {
    **{op: partial(_ring, op) for op in ("add", "sub", "mul")},
    **{op: partial(_divide, op) for op in ("truediv", "floordiv", "mod")},
    **{op: partial(_compare, op) for op in logic.COMPARISONS},
    "pow": _power,
    "lshift": partial(_shift, "<<"),
    "rshift": partial(_shift, ">>"),
    "and_": partial(_bitwise, "and", "&"),
    "or_": partial(_bitwise, "or", "|"),
    "xor": partial(_bitwise, "xor", "^"),
    "sym_min": partial(_extreme, "min"),
    "sym_max": partial(_extreme, "max"),
    "neg": _negative,
    "pos": _number,
    "abs": _absolute,
    "invert": lambda trace, a: trace.pool.affine(_integers(trace, "~", a)[0], -1, -1),
    "floor": partial(_to_integer, "floor"),
    "ceil": partial(_to_integer, "ceil"),
    "trunc": partial(_to_integer, "int"),
    "sym_int": partial(_to_integer, "int"),
    "round": _round,
    "sym_float": _to_float,
    "sym_sqrt": _square_root,
    "sym_not": lambda trace, a: build(trace.facts, "not", _truth(trace, a)),
    "is_integer": _is_integer,
    "truth": _truth,
}
