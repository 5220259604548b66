"""Floor division and modulo of integers, simplified only where Python's answer is kept.

Each rule holds for negative operands too. None is applied until the divisor is known not to be 0.
"""

from __future__ import annotations

import math

from truefold.symshape import intervals
from truefold.symshape.expression import (
    Expr,
    Terms,
    accumulate,
    common_factors,
    divide_terms,
    multiply,
    reading_order,
    without,
)
from truefold.symshape.facts import Facts

_LONG_DIVISION_STEPS = 16


def floordiv(facts: Facts, a: Expr, b: Expr) -> Expr:
    pool = facts.pool
    if b.value:
        return _floordiv_by(facts, a if b.value > 0 else pool.affine(a, -1), abs(b.value))
    if not facts.rules_out(b, 0):
        return pool.atom("floordiv", int, (a, b))
    # (q*b + g*x) // b == q + x // y, where b == g*y
    whole, _, x, y = _reduce(facts, a, b)
    if y.value is not None:
        return pool.add(whole, floordiv(facts, x, y))
    if _is_own_remainder(facts, x, y):
        return whole
    return pool.add(whole, facts.settle(pool.atom("floordiv", int, (x, y))))


def mod(facts: Facts, a: Expr, b: Expr) -> Expr:
    pool = facts.pool
    if b.value:
        if b.value < 0:
            return pool.affine(_mod_by(facts, pool.affine(a, -1), -b.value), -1)
        return _mod_by(facts, a, b.value)
    if not facts.rules_out(b, 0):
        return pool.atom("mod", int, (a, b))
    # (q*b + g*x) % b == g * (x % y), where b == g*y
    _, shared, x, y = _reduce(facts, a, b)
    if y.value is not None:
        return pool.mul(shared, mod(facts, x, y))
    if _is_own_remainder(facts, x, y):
        return pool.mul(shared, x)
    if x.mask & facts.remainders and all(
        any(facts.bounds(pool.atom("mod", int, (atom, y))) == (0, 0) for atom in monomial)
        for monomial in x.terms
    ):
        return pool.zero
    return pool.mul(shared, facts.settle(pool.atom("mod", int, (x, y))))


def _floordiv_by(facts: Facts, a: Expr, by: int) -> Expr:
    pool = facts.pool
    if by == 1:
        return a
    if a.value is not None:
        return pool.integer(a.value // by)
    # (by*q + r) // by == q + r // by
    whole: Terms = {}
    rest: Terms = {}
    for monomial, coefficient in a.terms.items():
        if coefficient % by == 0:
            whole[monomial] = coefficient // by
        elif monomial:
            rest[monomial] = coefficient
    offset = a.terms.get((), 0)
    if offset % by:
        accumulate(whole, {(): offset // by})
    if rest:
        accumulate(whole, _proper_quotient(facts, rest, offset % by, by).terms)
    return pool.polynomial(whole)


def _proper_quotient(facts: Facts, terms: Terms, offset: int, by: int) -> Expr:
    """`(terms + offset) // by`, where `by` divides no coefficient and `0 <= offset < by`."""
    pool = facts.pool
    shared = math.gcd(by, *terms.values())
    if shared > 1:
        # (g*x + c) // (g*d) == (x + c // g) // d
        terms, offset, by = divide_terms(terms, (), shared), offset // shared, by // shared
    if max(terms.values()) < 0:
        # (c - x) // d == -((x + d - 1 - c) // d), so both ways to round up meet in one form.
        flipped = _proper_quotient(facts, divide_terms(terms, (), -1), by - 1 - offset, by)
        return pool.affine(flipped, -1)
    top = pool.polynomial({**terms, (): offset} if offset else terms)
    low, high = facts.bounds(top)
    if intervals.floor_over(low, by) == intervals.floor_over(high, by):
        return pool.integer(low // by)
    inner = [atom for atom in (top, *top.args) if atom.op == "floordiv" and (atom,) in terms]
    if len(inner) == 1 and terms[(inner[0],)] == 1:
        x, k = inner[0].args
        if (k.value or 0) > 0:
            # (x // k + y) // d == (x + k*y) // (k*d)
            merged = pool.add(x, pool.add(top, inner[0], -1), k.value)
            return _floordiv_by(facts, merged, k.value * by)
    return facts.settle(pool.atom("floordiv", int, (top, pool.integer(by))))


def _mod_by(facts: Facts, a: Expr, by: int) -> Expr:
    pool = facts.pool
    if a.mask & facts.remainders:
        modulus, residue = facts.congruence(a)
        if modulus % by == 0:
            return pool.integer(residue % by)
    terms: Terms = {}
    for monomial, coefficient in a.terms.items():
        atom = monomial[0] if len(monomial) == 1 else pool.zero
        if atom.op == "mod" and atom.args[1].value and coefficient * atom.args[1].value % by == 0:
            # c * (x % m) differs from c * x by a multiple of c * m.
            accumulate(terms, atom.args[0].terms, coefficient)
        else:
            accumulate(terms, {monomial: coefficient})
    offset = terms.pop((), 0) % by
    terms = {m: c if -by < c < by else c % by for m, c in terms.items() if c % by}
    if not terms:
        return pool.integer(offset)
    # (g*x + c) % (g*d) == g * ((x + c // g) % d) + c % g
    shared = math.gcd(by, *terms.values())
    if shared > 1:
        top = pool.affine(pool.polynomial(divide_terms(terms, (), shared)), 1, offset // shared)
        return pool.affine(_mod_by(facts, top, by // shared), shared, offset % shared)
    top = pool.polynomial({**terms, (): offset} if offset else terms)
    low, high = facts.bounds(top)
    if intervals.floor_over(low, by) == intervals.floor_over(high, by):
        return pool.affine(top, 1, -(low // by) * by)
    return facts.settle(pool.atom("mod", int, (top, pool.integer(by))))


def _reduce(facts: Facts, a: Expr, b: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """`(q, g, x, y)` such that `a == q*b + g*x` and `b == g*y`, with `x` and `y` small."""
    pool = facts.pool
    whole, rest = _long_division(a.terms, b.terms)
    if rest and b.mask & facts.remainders:
        exact, left_over = _long_division(_through_exact_quotients(facts, a, b), b.terms)
        if not left_over:
            whole, rest = exact, left_over
    if not rest:
        return pool.polynomial(whole), b, pool.zero, pool.one
    factors = common_factors([*b.terms, *rest])
    scale = math.gcd(*b.terms.values(), *rest.values())
    return (
        pool.polynomial(whole),
        pool.polynomial({factors: scale}),
        pool.polynomial(divide_terms(rest, factors, scale)),
        pool.polynomial(divide_terms(b.terms, factors, scale)),
    )


def _through_exact_quotients(facts: Facts, a: Expr, b: Expr) -> Terms:
    """`a` with `n` written as `d * (n // d)`, where `b` has that quotient and it is exact."""
    pool = facts.pool
    for quotient in (b, *b.args):
        if quotient.op == "floordiv" and facts.bounds(pool.atom("mod", int, quotient.args)) == (
            0,
            0,
        ):
            n, d = quotient.args
            multiple, rest = _long_division(a.terms, n.terms)
            if not rest:
                return multiply(multiple, multiply(d.terms, quotient.terms))
    return a.terms


def _long_division(a: Terms, b: Terms) -> tuple[Terms, Terms]:
    """A quotient and a remainder, or no quotient where the remainder would be no shorter."""
    lead = min(b, key=reading_order) if len(b) > 1 else next(iter(b))
    whole: Terms = {}
    rest = a.copy()
    for _ in range(_LONG_DIVISION_STEPS):
        step = {
            cofactor: coefficient // b[lead]
            for monomial, coefficient in rest.items()
            if coefficient % b[lead] == 0 and (cofactor := without(monomial, lead)) is not None
        }
        if not step or len(step) * len(b) > _LONG_DIVISION_STEPS * len(a):
            break
        accumulate(whole, step)
        accumulate(rest, multiply(step, b), -1)
        if not rest:
            break
    return (whole, rest) if len(rest) < len(a) else ({}, a)


def _is_own_remainder(facts: Facts, x: Expr, y: Expr) -> bool:
    """Whether `x` is known to lie from 0 up to, and short of, `y`."""
    if x.op == "mod" and x.args[1] is y:
        return True
    return bool(facts.bounds(x)[0] >= 0 and facts.bounds(facts.pool.add(y, x, -1))[0] > 0)


def undo_division(facts: Facts, cofactor: Terms, quotient: Expr) -> Expr | None:
    """`cofactor * (x // y)` as `(cofactor / y) * (x - x % y)`, if `y` divides `cofactor`."""
    x, y = quotient.args
    if y.value == 0:
        return None
    multiple, rest = _long_division(cofactor, y.terms)
    if rest:
        return None
    pool = facts.pool
    return pool.mul(pool.polynomial(multiple), pool.add(x, mod(facts, x, y), -1))
