"""Conditions in normal form.

A comparison of integers becomes `base <= k`, `base >= k`, `base == k` or `base != k`, so `a < b`,
`b > a` and `not 2*a >= 2*b` are one expression. Comparisons of floats stay as they were written:
with NaN, `not x < y` is not `x >= y`.
"""

from __future__ import annotations

from collections.abc import Iterable

from truefold.symshape.expression import Expr, by_age, common_factors, divide_terms
from truefold.symshape.facts import Facts
from truefold.symshape.intervals import EVERYTHING
from truefold.symshape.operations import OPERATIONS

COMPARISONS = frozenset(("lt", "le", "gt", "ge", "eq", "ne"))

_SMALL = 2**64

MAX_FLATTENED = 32
"""Nested `and`, `or`, `min` and `max` merge up to this many operands, which bounds each step."""


def compare(facts: Facts, op: str, a: Expr, b: Expr) -> Expr:
    if a.kind is float or b.kind is float:
        return _compare_floats(facts, op, a, b)
    pool = facts.pool
    if b.value is not None:
        difference, bound = a, b.value
    elif a is b:
        difference, bound = pool.zero, 0
    else:
        difference, bound = pool.add(a, b, -1), 0
    # Most comparisons of sizes end here, before anything is built.
    low, high = facts.bounds(difference)
    if low > bound or high < bound or low == high:
        return pool.true if OPERATIONS[op].function(low, bound) else pool.false
    if not bound and difference.degree > 1 and () not in difference.terms:
        # A positive common factor changes no sign: n*a == n*b is a == b.
        factors = tuple(x for x in common_factors(difference.terms) if facts.bounds(x)[0] > 0)
        if factors:
            reduced = pool.polynomial(divide_terms(difference.terms, factors))
            return compare(facts, op, reduced, pool.zero)
    scale, base, offset = pool.primitive(difference)
    bound -= offset
    if op == "eq" or op == "ne":
        if bound % scale:
            return pool.false if op == "eq" else pool.true
        return _relation(facts, op, base, bound // scale)
    if op == "lt":
        op, bound = "le", bound - 1
    elif op == "gt":
        op, bound = "ge", bound + 1
    if (op == "le") == (scale > 0):
        return _relation(facts, "le", base, bound // scale)
    return _relation(facts, "ge", base, -(-bound // scale))


def _relation(facts: Facts, op: str, base: Expr, bound: int) -> Expr:
    low, high = facts.bounds(base)
    if op == "le":
        always, never = high <= bound, low > bound
    elif op == "ge":
        always, never = low >= bound, high < bound
    else:
        always, never = low == high == bound, facts.rules_out(base, bound)
        if op == "ne":
            always, never = never, always
    if always or never:
        return facts.pool.true if always else facts.pool.false
    return recall(facts, facts.pool.atom(op, bool, (base, facts.pool.integer(bound))))


def _compare_floats(facts: Facts, op: str, a: Expr, b: Expr) -> Expr:
    pool, test = facts.pool, OPERATIONS[op].function
    if a.value is not None and b.value is not None:
        return pool.constant(test(a.value, b.value))
    left, right = facts.bounds(a), facts.bounds(b)
    if EVERYTHING not in (left, right):
        outcome = test(left[0], right[1])
        apart = left[1] < right[0] or right[1] < left[0]
        if apart or (op not in ("eq", "ne") and outcome == test(left[1], right[0])):
            return pool.constant(outcome)
    return recall(facts, pool.atom(op, bool, (a, b)))


def recall(facts: Facts, condition: Expr) -> Expr:
    """`condition`, or its outcome if that has been recorded."""
    outcome = facts.truths.get(condition)
    if outcome is None:
        return condition
    return facts.pool.true if outcome else facts.pool.false


def is_relation(condition: Expr) -> bool:
    """Whether `condition` compares a non-constant integer with a constant, as `compare` writes."""
    if condition.op not in ("le", "ge", "eq", "ne"):
        return False
    base, bound = condition.args
    return base.kind is int and base.value is None and type(bound.value) is int


def negate(facts: Facts, condition: Expr) -> Expr:
    """The opposite of `condition`, by its form alone."""
    pool, op, args = facts.pool, condition.op, condition.args
    if condition.value is not None:
        return pool.false if condition.value else pool.true
    if op == "not":
        return args[0]
    if op == "eq" or op == "ne":
        return pool.atom("ne" if op == "eq" else "eq", bool, args)
    if is_relation(condition):
        opposite, step = ("ge", 1) if op == "le" else ("le", -1)
        return pool.atom(opposite, bool, (args[0], pool.integer(args[1].value + step)))
    return pool.atom("not", bool, (condition,))


def cheapest_form(facts: Facts, condition: Expr) -> Expr:
    """A bound that says the same as `condition` where the facts hold, if there is one.

    For a positive `n`, `(n + 3) // 4 != 1` is `n >= 5`, which merges with the check of its range.
    """
    if not is_relation(condition):
        return condition
    op, base, bound = condition.op, condition.args[0], condition.args[1].value
    top, by = (base.args[0], base.args[1].value or 0) if base.op == "floordiv" else (base, 1)
    polynomial = all(atom.op == "symbol" for atom in top.args) and top.op in ("symbol", "sum")
    if not polynomial or not 0 < by < _SMALL or not -_SMALL < bound < _SMALL:
        return condition
    if op == "ne":
        low, high = facts.bounds(base)
        if bound not in (low, high):
            return condition
        op, bound = ("ge", bound + 1) if bound == low else ("le", bound - 1)
    elif op == "eq" or by == 1:
        return condition
    return compare(facts, op, top, facts.pool.integer(bound * by + (by - 1 if op == "le" else 0)))


def connect(facts: Facts, op: str, conditions: Iterable[Expr]) -> Expr:
    """The `and` or the `or` of `conditions`."""
    pool = facts.pool
    neutral, decisive = (pool.true, pool.false) if op == "and" else (pool.false, pool.true)
    parts = dict.fromkeys(flatten(op, conditions))
    parts.pop(neutral, None)
    if decisive in parts or any(negate(facts, part) in parts for part in parts):
        return decisive
    if len(parts) < 2:
        return next(iter(parts), neutral)
    return recall(facts, pool.atom(op, bool, tuple(sorted(parts, key=by_age))))


def flatten(op: str, operands: Iterable[Expr]) -> list[Expr]:
    return [
        part
        for operand in operands
        for part in (
            operand.args if operand.op == op and len(operand.args) < MAX_FLATTENED else (operand,)
        )
    ]
