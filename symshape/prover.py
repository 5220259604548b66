"""Proofs that intervals alone cannot give, because they forget how terms move together.

`n - n // 2`, `n*m - n` and `n - min(n, 5)` are never negative, yet each is a difference of two
unbounded ranges. The search here swaps one term at a time for something that cancels, within a
fixed number of steps. Giving up costs only a guard that was not needed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from truefold.symshape import division, intervals, logic
from truefold.symshape.errors import LimitError
from truefold.symshape.expression import Expr, Monomial, Terms, accumulate, multiply, without
from truefold.symshape.facts import Facts
from truefold.symshape.intervals import EVERYTHING, INF, Interval

_STEPS = 24
_DEPTH = 4
_MAX_TERMS = 16
_MAX_SHIFTED_DEGREE = 6
_OPENABLE = ("floordiv", "mod", "min", "max")


def proves(facts: Facts, condition: Expr) -> bool:
    """Whether `condition` follows from `facts`."""
    return _Search(facts).proves(condition)


def at_least(facts: Facts, a: Expr, b: Expr) -> bool:
    """Whether the integer `a` is known never to be less than `b`."""
    (a_low, a_high), (b_low, b_high) = facts.bounds(a), facts.bounds(b)
    if a_low >= b_high:
        return True
    moving = len(a.terms) + len(b.terms) - (() in a.terms) - (() in b.terms)
    if a_high < b_low or moving < 2:
        return False
    return bool(_Search(facts).lower(facts.pool.add(a, b, -1), 0) >= 0)


def tight_bounds(facts: Facts, expr: Expr) -> Interval:
    """The narrowest range for the integer `expr` that the search finds."""
    low = _Search(facts).lower(expr, INF)
    return low, -_Search(facts).lower(facts.pool.affine(expr, -1), INF)


class _Search:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.steps = _STEPS
        self.proved: dict[Expr, bool] = {}

    def proves(self, condition: Expr) -> bool:
        condition = logic.recall(self.facts, condition)
        if condition.value is not None:
            return bool(condition.value)
        if condition not in self.proved:
            self.proved[condition] = self._proves(condition)
        return self.proved[condition]

    def _proves(self, condition: Expr) -> bool:
        op, args = condition.op, condition.args
        if op == "and" or op == "or":
            return (all if op == "and" else any)(map(self.proves, args))
        if op == "not" and args[0].op in ("and", "or"):
            opposites = [logic.negate(self.facts, part) for part in args[0].args]
            return (any if args[0].op == "and" else all)(map(self.proves, opposites))
        if not logic.is_relation(condition):
            return False
        base, bound = args[0], args[1].value
        if op == "ge":
            return self._above(base, 1, bound)
        if op == "le":
            return self._above(base, -1, -bound)
        if op == "eq":
            return self._above(base, 1, bound) and self._above(base, -1, -bound)
        return (
            self.facts.rules_out(base, bound)
            or self._above(base, 1, bound + 1)
            or self._above(base, -1, 1 - bound)
        )

    def _above(self, base: Expr, sign: int, bound: int) -> bool:
        if len(base.terms) == 1:
            low, high = self.facts.bounds(base)
            return bool((low if sign > 0 else -high) >= bound)
        self.steps = _STEPS
        return bool(self.lower(self.facts.pool.affine(base, sign), bound) >= bound)

    def lower(self, expr: Expr, goal: Any, depth: int = _DEPTH) -> Any:
        """A lower bound of `expr`. The search stops at one that reaches `goal`."""
        best = self.facts.bounds(expr)[0]
        if best >= goal or not depth or self.steps <= 0 or not self._is_promising(expr):
            return best
        self.steps -= 1
        try:
            for found in self._candidates(expr, goal, depth - 1):
                best = max(best, found)
                if best >= goal:
                    break
        except LimitError:
            pass  # An intermediate form was too large; the bounds found so far stand.
        return best

    def _is_promising(self, expr: Expr) -> bool:
        """Whether two terms may move together, and no other one is free to fall without end."""
        facts = self.facts
        if not 1 < len(expr.terms) - (() in expr.terms) <= _MAX_TERMS:
            return False
        masks = []
        seen = shared = 0
        for monomial in expr.terms:
            mask = 0
            for atom in monomial:
                mask |= atom.mask
                if atom.args:
                    shared |= atom.mask & facts.linked
            masks.append(mask)
            shared |= seen & mask
            seen |= mask
        tied = 0
        for (monomial, coefficient), mask in zip(expr.terms.items(), masks, strict=True):
            if mask & shared or monomial in facts.relations:
                tied += 1
            elif facts.product_bounds(monomial)[coefficient < 0] in EVERYTHING:
                return False
        return tied > 1

    def _candidates(self, expr: Expr, goal: Any, depth: int) -> Iterator[Any]:
        if 1 < expr.degree <= _MAX_SHIFTED_DEGREE:
            yield self._from_least_corner(expr)
        openable = [atom for atom in expr.args if atom.op in _OPENABLE]
        for atom in sorted(openable, key=lambda atom: (-atom.depth, atom.serial))[:2]:
            yield from self._by_opening(expr, atom, goal, depth)
        for monomial in expr.terms:
            for relation in self.facts.relations.get(monomial, ()):
                yield self._by_relation(expr, monomial, relation, goal, depth)

    def _from_least_corner(self, expr: Expr) -> Any:
        """Writes each atom as its least value plus a natural number, and looks for only gains."""
        shifted: Terms = {}
        for monomial, coefficient in expr.terms.items():
            term: Terms = {(): coefficient}
            for atom in monomial:
                low = self.facts.bounds(atom)[0]
                if low == -INF:
                    return -INF
                term = multiply(term, {(atom,): 1, (): low} if low else atom.terms)
            accumulate(shifted, term)
        least = shifted.pop((), 0)
        return least if all(coefficient > 0 for coefficient in shifted.values()) else -INF

    def _by_opening(self, expr: Expr, atom: Expr, goal: Any, depth: int) -> Iterator[Any]:
        """Bounds `rest + cofactor * atom` through what `atom` is made of."""
        facts, pool = self.facts, self.facts.pool
        inside = {without(m, (atom,)) or (): c for m, c in expr.terms.items() if atom in m}
        rest = pool.polynomial({m: c for m, c in expr.terms.items() if atom not in m})
        cofactor = pool.polynomial(inside)
        least, most = facts.bounds(cofactor)

        def with_atom_as(value: Expr) -> Any:
            return self.lower(pool.add(rest, pool.mul(cofactor, value)), goal, depth)

        if atom.op in ("min", "max"):
            # The atom is one of its operands, and on one side of them all.
            each_is_a_bound = most <= 0 if atom.op == "min" else least >= 0
            yield (max if each_is_a_bound else min)(map(with_atom_as, atom.args))
            return
        x, y = atom.args
        if atom.op == "floordiv":
            scale = abs(y.value or 1)
            product = division.undo_division(facts, pool.affine(cofactor, scale).terms, atom)
            if product is not None:
                yield self._scaled_lower(pool.add(product, rest, scale), scale, goal, depth)
                return
        if most <= 0 and facts.bounds(y)[0] > 0:
            if atom.op == "mod" and y.value is None:
                yield with_atom_as(pool.affine(y, 1, -1))
            if facts.bounds(x)[0] >= 0:
                yield with_atom_as(x)

    def _by_relation(
        self, expr: Expr, term: Monomial, relation: Expr, goal: Any, depth: int
    ) -> Any:
        """Cancels `term` against a sum whose range is known: a < b and b < c give a < c."""
        pool = self.facts.pool
        ours, theirs = expr.terms[term], relation.terms[term]
        scale, weight = abs(theirs), ours if theirs > 0 else -ours
        known = intervals.mul(self.facts.bounds(relation), (weight, weight))[0]
        if known == -INF:
            return known
        rest = pool.add(pool.affine(expr, scale, known), relation, -weight)
        return self._scaled_lower(rest, scale, goal, depth)

    def _scaled_lower(self, scaled: Expr, scale: int, goal: Any, depth: int) -> Any:
        """A lower bound of an integer, from an expression that is at most `scale` times it."""
        wanted = intervals.plus(intervals.times(goal, scale), 1 - scale)
        return -intervals.floor_over(-self.lower(scaled, wanted, depth), scale)
