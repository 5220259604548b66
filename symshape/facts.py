"""What an environment knows so far, and the ranges and remainders that follow from it.

Facts are only ever added. So a conclusion stays true for good, and the caches are emptied only
to let stronger conclusions be drawn.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

from truefold.symshape import intervals
from truefold.symshape.errors import MAX_BITS
from truefold.symshape.expression import Expr, Monomial, Pool, Symbol
from truefold.symshape.intervals import EVERYTHING, INF, Interval

Congruence = tuple[int, int]
"""`(modulus, residue)`: the value is `residue` plus a multiple of `modulus`, which may be 0."""

# How far a new range is pushed down into operands, and into sums of how many terms.
_NARROWING_DEPTH = 6
_NARROWING_TERMS = 4
_RELATIONS_PER_TERM = 4


class Facts:
    """The store. Integer facts are filed under their base (see `Pool.primitive`).

    Attributes:
        ranges: What guards have added to the declared ranges.
        excluded: Values that a base does not take.
        congruences: Known remainders by constants.
        truths: Conditions whose outcome is known.
        relations: For a term, the latest sums with a known range in which it appears.
        replacements: Symbols that an equality has eliminated.
        chain_lengths: For a symbol, the longest run of replacements that leads to it.
        mentions: For a symbol, the conditions to restate once it is eliminated.
        eliminated: Symbols whose conditions have yet to be restated.
        remainders: The union of the masks of the divisions known to leave a fixed remainder.
        guarded: The union of the guards' masks. Nothing has been learned of other symbols.
        linked: The union of the masks of the linear sums in `relations`.
        ranged_masks: The mask of each sum in `ranges`.
        simplified: The cache of `rewriting.simplify`.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.ranges: dict[Expr, Interval] = {}
        self.excluded: dict[Expr, set[int]] = {}
        self.congruences: dict[Expr, Congruence] = {}
        self.truths: dict[Expr, bool] = {}
        self.relations: dict[Monomial, list[Expr]] = {}
        self.replacements: dict[Expr, Expr] = {}
        self.chain_lengths: dict[Expr, int] = {}
        self.mentions: dict[Expr, list[Expr]] = {}
        self.eliminated: list[Expr] = []
        self.remainders = self.guarded = self.linked = 0
        self.ranged_masks: set[int] = set()
        self.simplified: dict[Expr, Expr] = {}
        self._bounds: dict[Expr, Interval] = {}
        self._residues: dict[Expr, Congruence] = {}

    def forget_conclusions(self) -> None:
        self.simplified.clear()
        self._bounds.clear()
        self._residues.clear()

    def bounds(self, expr: Expr) -> Interval:
        """A range that holds every value of `expr`."""
        found = self._bounds.get(expr)
        if found is not None:
            return found
        value = expr.value
        if value is not None:
            return (value, value) if value == value else EVERYTHING
        if expr.op == "sum":
            found = self._sum_bounds(expr)
        elif isinstance(expr, Symbol):
            found = (expr.low, expr.high)
        else:
            found = self._atom_bounds(expr)
        if expr in self.ranges:
            found = intervals.intersect(found, self.ranges[expr])
        self._bounds[expr] = found
        return found

    def _sum_bounds(self, expr: Expr) -> Interval:
        low = high = 0
        try:
            for monomial, coefficient in expr.terms.items():
                least, most = self.product_bounds(monomial) if monomial else (1, 1)
                if coefficient < 0:
                    least, most = most, least
                low += coefficient * least
                high += coefficient * most
        except OverflowError:  # An infinity met an int that is too long for a float.
            return EVERYTHING
        if expr.mask in self.ranged_masks:
            scale, base, offset = self.pool.primitive(expr)
            if base is not expr and base in self.ranges:
                scaled = intervals.mul(self.ranges[base], (scale, scale))
                return intervals.intersect((low, high), intervals.add(scaled, (offset, offset)))
        return low, high

    def product_bounds(self, monomial: Monomial) -> Interval:
        known = self._bounds
        if len(monomial) == 1:
            return known.get(monomial[0]) or self.bounds(monomial[0])
        low: Any = 1
        high: Any = 1
        for atom in monomial:
            least, most = known.get(atom) or self.bounds(atom)
            if least < 0 or not most:
                return self._signed_product_bounds(monomial)
            high = INF if most == INF or high == INF else high * most
            low *= least
        return low, high

    def _signed_product_bounds(self, monomial: Monomial) -> Interval:
        product: Interval = (1, 1)
        for atom, run in itertools.groupby(monomial):
            squares, odd = divmod(len(list(run)), 2)
            factor = self.bounds(atom)
            for each in [intervals.square(factor)] * squares + [factor] * odd:
                product = intervals.mul(product, each)
        return product

    def _atom_bounds(self, expr: Expr) -> Interval:
        if expr.kind is bool or expr.args[0].kind is bool:
            return 0, 1
        operands = list(map(self.bounds, expr.args))
        if expr.kind is int and expr.args[0].kind is int:
            rule = intervals.INTEGER_RULES.get(expr.op)
            return rule(*operands) if rule else EVERYTHING
        return intervals.inexact(expr.op, operands)

    def settle(self, expr: Expr) -> Expr:
        """The integer `expr`, or the constant that is its only possible value."""
        low, high = self.bounds(expr)
        return self.pool.integer(low) if low == high else expr

    def congruence(self, expr: Expr) -> Congruence:
        """The most that is known of the integer `expr`'s remainders."""
        if expr.value is not None:
            return 0, expr.value
        found = self._residues.get(expr)
        if found is None:
            found = self._sum_congruence(expr) if expr.op == "sum" else (1, 0)
            if expr in self.congruences:
                found = combine(found, self.congruences[expr])
            self._residues[expr] = found
        return found

    def _sum_congruence(self, expr: Expr) -> Congruence:
        scale, base, offset = self.pool.primitive(expr)
        if base is not expr:
            modulus, residue = self.congruence(base)
            return abs(scale * modulus), scale * residue + offset
        modulus = residue = 0
        for monomial, coefficient in expr.terms.items():
            m, r = 0, coefficient
            for atom in monomial:
                n, s = self.congruence(atom)
                m, r = math.gcd(m * n, m * s, n * r), r * s
            modulus, residue = math.gcd(modulus, m), residue + r
        return modulus, residue

    def rules_out(self, expr: Expr, value: int) -> bool:
        """Whether the integer `expr` is known never to be `value`."""
        low, high = self.bounds(expr)
        if not low <= value <= high:
            return True
        if expr.value is not None or not (expr.args or self.guarded):
            return False
        scale, base, offset = self.pool.primitive(expr)
        value, remainder = divmod(value - offset, scale)
        if remainder or value in self.excluded.get(base, ()):
            return True
        if base.mask & self.remainders:
            modulus, residue = self.congruence(base)
            if (value - residue) % modulus:
                return True
        if value == 0 and base.op == "sum" and len(base.terms) == 1:
            return all(self.rules_out(atom, 0) for atom in base.args)
        return False

    def exclude(self, expr: Expr, value: int) -> None:
        """Records that the non-constant integer `expr` is not `value`."""
        scale, base, offset = self.pool.primitive(expr)
        value, remainder = divmod(value - offset, scale)
        if remainder:
            return
        self.excluded.setdefault(base, set()).add(value)
        self.narrow(base, EVERYTHING)
        if value == 0 and base.op == "sum" and len(base.terms) == 1:
            for atom in base.args:
                self.exclude(atom, 0)

    def narrow(self, expr: Expr, to: Interval, depth: int = _NARROWING_DEPTH) -> None:
        """Records that the integer `expr` lies in `to`, and what that says of its parts."""
        if expr.value is not None:
            return
        scale, base, offset = self.pool.primitive(expr)
        before = self.bounds(base)
        if base is not expr:
            to = intervals.unscale(to, scale, offset)
        after = intervals.intersect(before, intervals.shorten(to))
        if base in self.excluded or base in self.congruences:
            after = intervals.intersect(after, self._trim(base, *after))
        if after == before:
            return
        if base.op == "sum":
            self.ranged_masks.add(base.mask)
        if len(base.terms) > 1 and base not in self.ranges:
            self.linked |= base.mask if base.degree == 1 else 0
            for monomial in base.terms:
                related = self.relations.setdefault(monomial, [])
                related[:] = [base, *related[: _RELATIONS_PER_TERM - 1]]
        self.ranges[base] = after
        self.forget_conclusions()
        if after[0] == after[1] and base.op == "symbol":
            self.eliminated.append(base)
        if depth and base.args:
            self._narrow_parts(base, after, depth - 1)

    def _trim(self, base: Expr, low: Any, high: Any) -> Interval:
        """Moves each end inwards, past the values that `base` cannot take."""
        modulus, residue = self.congruences.get(base, (1, 0))
        excluded = self.excluded.get(base, ())
        if low != -INF:
            low += (residue - low) % modulus
            while low in excluded:
                low += modulus
        if high != INF:
            high -= (high - residue) % modulus
            while high in excluded:
                high -= modulus
        return low, high

    def _narrow_parts(self, base: Expr, to: Interval, depth: int) -> None:
        low, high = to
        op, args = base.op, base.args
        if op == "sum" and len(base.terms) == 1:
            self._narrow_factors(next(iter(base.terms)), to, depth)
        elif op == "sum" and len(base.terms) <= _NARROWING_TERMS:
            terms = {
                m: intervals.mul(self.product_bounds(m), (c, c)) for m, c in base.terms.items()
            }
            for monomial, coefficient in base.terms.items():
                rest = to
                for other, interval in terms.items():
                    if other is not monomial:
                        rest = intervals.add(rest, intervals.negate(interval))
                rest = intervals.unscale(rest, coefficient, 0)
                if intervals.intersect(rest, own := self.product_bounds(monomial)) != own:
                    self.narrow(self.pool.polynomial({monomial: 1}), rest, depth)
        elif op == "floordiv" and (args[1].value or 0) > 0:
            by = args[1].value
            self.narrow(args[0], intervals.add(intervals.mul(to, (by, by)), (0, by - 1)), depth)
        elif op == "mod" and low == high:
            self.remainders |= base.mask
            if args[1].value and args[0].value is None:
                self._add_congruence(args[0], abs(args[1].value), low, depth)
        elif op in ("min", "max", "group"):
            each = (-INF if op == "max" else low, INF if op == "min" else high)
            for arg in args:
                self.narrow(arg, each, depth)

    def _narrow_factors(self, monomial: Monomial, to: Interval, depth: int) -> None:
        if len(monomial) > _NARROWING_TERMS or any(self.bounds(x)[0] < 0 for x in monomial):
            return
        for index, atom in enumerate(monomial):
            others = self.product_bounds(monomial[:index] + monomial[index + 1 :])[0]
            most = intervals.floor_over(to[1], others) if others > 0 else INF
            self.narrow(atom, (int(to[0] > 0), most), depth)

    def _add_congruence(self, expr: Expr, modulus: int, residue: int, depth: int) -> None:
        scale, base, offset = self.pool.primitive(expr)
        shared = math.gcd(scale, modulus)
        modulus //= shared
        residue = (residue - offset) // shared * pow(scale // shared, -1, modulus)
        merged = combine(self.congruences.get(base, (1, 0)), (modulus, residue))
        if merged[0].bit_length() <= MAX_BITS:
            self.congruences[base] = merged
            self.forget_conclusions()
            self.narrow(base, EVERYTHING, depth)


def combine(a: Congruence, b: Congruence) -> Congruence:
    """One congruence that says all that two do, by the Chinese remainder theorem."""
    (m, r), (n, s) = a, b
    shared = math.gcd(m, n)
    steps = (s - r) // shared * pow(m // shared, -1, n // shared)
    modulus = m // shared * n
    return modulus, (r + m * steps) % modulus
