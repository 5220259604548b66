"""Expressions in normal form, and the arithmetic of polynomials.

An integer expression is a polynomial with integer coefficients over *atoms*: symbols, and
operations that polynomials cannot express, such as `n // 2`. Floats and bools are atoms alone.
A `Pool` makes each expression once, so within a pool equal expressions are the same object.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from truefold.symshape.errors import MAX_BITS, MAX_DEGREE, MAX_DEPTH, MAX_TERMS, LimitError

Monomial = tuple["Expr", ...]
"""A product of atoms, oldest first, a power being a repeat. The empty product is 1."""

Terms = dict[Monomial, int]

MAX_EXPANSION = 256
"""A product that would have more terms than this is left as a product of `group` atoms."""

by_age = attrgetter("serial")

_NO_TERMS: Terms = {}
_TOO_LONG = 1 << MAX_BITS
_TOO_NEGATIVE = -_TOO_LONG

# In a mask, the lowest bit says that there is a group inside, and symbols share the others.
_GROUPED = 1
_SYMBOL_BITS = 29


class Expr:
    """One immutable node.

    Attributes:
        op: `const`, `symbol`, `sum`, or a key of `operations.OPERATIONS`.
        kind: `int`, `float` or `bool`.
        args: The operands. Those of a sum are its distinct atoms.
        serial: Its age in the pool. Operands are always older.
        mask: A bit for each symbol inside. Expressions whose masks do not meet share no symbol.
        terms: An integer expression as a polynomial; empty for the other kinds.
        value: A constant's value, and otherwise None.
    """

    __slots__ = ("args", "degree", "depth", "kind", "mask", "op", "serial", "terms", "value")

    def __init__(
        self,
        op: str,
        kind: type,
        args: tuple[Expr, ...],
        serial: int,
        depth: int = 0,
        degree: int = 0,
        mask: int = 0,
        terms: Terms = _NO_TERMS,
        value: Any = None,
    ) -> None:
        self.op = op
        self.kind = kind
        self.args = args
        self.serial = serial
        self.depth = depth
        self.degree = degree
        self.mask = mask
        self.terms = terms
        self.value = value


class Symbol(Expr):
    """An integer unknown and its declared range, whose ends may be infinite."""

    __slots__ = ("high", "low", "name")

    name: str
    low: float
    high: float


class Pool:
    """The expressions of one family of environments. They are freed with it."""

    def __init__(self) -> None:
        self._made: dict[object, Expr] = {}
        self._sums: dict[object, Expr] = {}
        self._splits: dict[Expr, tuple[int, Expr, int]] = {}
        self._serials = itertools.count()
        self._symbol_bits = itertools.cycle(range(1, _SYMBOL_BITS + 1))
        self.zero = self.integer(0)
        self.one = self.integer(1)
        self.true = self.constant(True)
        self.false = self.constant(False)

    def integer(self, value: int) -> Expr:
        found = self._made.get(value)
        if found is None:
            if not _TOO_NEGATIVE < value < _TOO_LONG:
                raise _too_long(value)
            terms: Terms = {(): value} if value else {}
            made = Expr("const", int, (), next(self._serials), 0, 0, 0, terms, value)
            found = self._made.setdefault(value, made)
        return found

    def constant(self, value: float) -> Expr:
        if type(value) is int:
            return self.integer(value)
        # By text, since True == 1.0, 0.0 == -0.0 and nan != nan.
        made = Expr("const", type(value), (), next(self._serials), value=value)
        return self._made.setdefault(repr(value), made)

    def symbol(self, name: str, low: float, high: float) -> Symbol:
        found = self._made.get((name, low, high))
        if found is None:
            made = Symbol(
                "symbol", int, (), next(self._serials), 0, 1, 1 << next(self._symbol_bits)
            )
            made.name, made.low, made.high = name, low, high
            made.terms = {(made,): 1}
            found = self._made.setdefault((name, low, high), made)
        assert isinstance(found, Symbol)
        return found

    def atom(self, op: str, kind: type, args: tuple[Expr, ...]) -> Expr:
        """`op` applied to `args`, as it stands."""
        key = (op, args)
        found = self._made.get(key)
        if found is None:
            depth, degree, mask = 0, 1, _GROUPED if op == "group" else 0
            for arg in args:
                mask |= arg.mask
                if arg.depth > depth:
                    depth = arg.depth
                if arg.degree > degree:
                    degree = arg.degree
            if depth >= MAX_DEPTH:
                raise _too_deep()
            found = Expr(op, kind, args, next(self._serials), depth + 1, degree, mask)
            if kind is int:
                found.terms = {(found,): 1}
            found = self._made.setdefault(key, found)
        return found

    def polynomial(self, terms: Terms) -> Expr:
        """The sum of `terms`, which has no zero coefficient and is never changed again."""
        atoms: dict[Expr, None] = {}
        depth = degree = mask = 0
        for monomial in terms:
            factors = 0
            for atom in monomial:
                factors += atom.degree
                if atom not in atoms:
                    atoms[atom] = None
                    mask |= atom.mask
                    if atom.depth > depth:
                        depth = atom.depth
            if factors > degree:
                degree = factors
        if not atoms:
            return self.integer(terms.get((), 0))
        return self._sum(terms, tuple(atoms), depth + 1, degree, mask)

    def _sum(
        self, terms: Terms, atoms: tuple[Expr, ...], depth: int, degree: int, mask: int
    ) -> Expr:
        if len(atoms) == 1 and terms == atoms[0].terms:
            return atoms[0]
        # Keeping only the hash halves the objects that the garbage collector must visit.
        key: object = hash(frozenset(terms.items()))
        while (found := self._sums.get(key)) is not None:
            if found.terms == terms:
                return found
            key = (key,)
        if depth > MAX_DEPTH:
            raise _too_deep()
        if degree > MAX_DEGREE:
            raise LimitError(f"a product has degree {degree}, and the limit is {MAX_DEGREE}")
        if len(terms) > MAX_TERMS:
            raise LimitError(f"a sum has {len(terms)} terms, and the limit is {MAX_TERMS}")
        for coefficient in terms.values():
            if not _TOO_NEGATIVE < coefficient < _TOO_LONG:
                raise _too_long(coefficient)
        made = Expr("sum", int, atoms, next(self._serials), depth, degree, mask, terms)
        self._sums[key] = made
        return made

    def _merged(self, terms: Terms, a: Expr, b: Expr, degree: int) -> Expr:
        """`polynomial(terms)`, when those are known to hold every atom of `a` and of `b`."""
        atoms, depth = (a.args, a.depth) if a.op == "sum" else ((a,), a.depth + 1)
        others, other_depth = (b.args, b.depth) if b.op == "sum" else ((b,), b.depth + 1)
        if len(others) > 4:
            atoms = tuple(dict.fromkeys(atoms + others))
        else:
            for atom in others:
                if atom not in atoms:
                    atoms += (atom,)
        if other_depth > depth:
            depth = other_depth
        return self._sum(terms, atoms, depth, degree, a.mask | b.mask)

    def add(self, a: Expr, b: Expr, times: int = 1) -> Expr:
        """`a + times * b`, where `times` is not 0."""
        if b.value is not None:
            return self.affine(a, 1, times * b.value)
        if a.value is not None:
            return self.affine(b, times, a.value)
        terms = a.terms.copy()
        if accumulate(terms, b.terms, times):
            return self.polynomial(terms)
        return self._merged(terms, a, b, a.degree if a.degree > b.degree else b.degree)

    def affine(self, a: Expr, times: int, plus: int = 0) -> Expr:
        """`times * a + plus`."""
        if a.value is not None or not times:
            return self.integer(times * (a.value or 0) + plus)
        if times == 1 and not plus:
            return a
        terms = a.terms.copy()
        if times != 1:
            for monomial in terms:
                terms[monomial] *= times
        if plus and (constant := terms.pop((), 0) + plus):
            terms[()] = constant
        if a.op == "sum":
            return self._sum(terms, a.args, a.depth, a.degree, a.mask)
        return self._sum(terms, (a,), a.depth + 1, a.degree, a.mask)

    def mul(self, a: Expr, b: Expr) -> Expr:
        if b.value is not None:
            return self.affine(a, b.value)
        if a.value is not None:
            return self.affine(b, a.value)
        if len(a.terms) * len(b.terms) > MAX_EXPANSION or (a.mask | b.mask) & _GROUPED:
            a, b = self.group(a), self.group(b)
        return self._merged(multiply(a.terms, b.terms), a, b, a.degree + b.degree)

    def group(self, a: Expr) -> Expr:
        """`a` as a single term: a sum in brackets that are never multiplied out."""
        return a if len(a.terms) < 2 else self.atom("group", int, (a,))

    def primitive(self, a: Expr) -> tuple[int, Expr, int]:
        """`(scale, base, offset)` such that the non-constant `a` is `scale * base + offset`.

        `base` has no constant term, no common divisor and a positive first coefficient. So
        `2*n - 2*m + 1` and `m - n` share a base, and a fact about one is found from the other.
        """
        if a.op != "sum":
            return 1, a, 0
        split = self._splits.get(a)
        if split is None:
            terms = a.terms.copy()
            offset = terms.pop((), 0)
            scale = math.gcd(*terms.values())
            if min(terms.values()) < 0 and terms[min(terms, key=reading_order)] < 0:
                scale = -scale
            if scale != 1:
                for monomial in terms:
                    terms[monomial] //= scale
            same = scale == 1 and not offset
            base = a if same else self._sum(terms, a.args, a.depth, a.degree, a.mask)
            split = self._splits[a] = (scale, base, offset)
        return split


def accumulate(total: Terms, terms: Terms, times: int = 1) -> bool:
    """Adds `times * terms` to `total`, and says whether a term cancelled."""
    cancelled = False
    for monomial, coefficient in terms.items():
        updated = total.get(monomial, 0) + times * coefficient
        if updated:
            total[monomial] = updated
        else:
            total.pop(monomial, None)
            cancelled = True
    return cancelled


def multiply(a: Terms, b: Terms) -> Terms:
    product: Terms = {}
    for left, x in a.items():
        for right, y in b.items():
            monomial = left + right
            if left and right and left[-1].serial > right[0].serial:
                monomial = tuple(sorted(monomial, key=by_age))
            if monomial not in product:
                product[monomial] = x * y
            elif updated := product[monomial] + x * y:
                product[monomial] = updated
            else:
                del product[monomial]
    return product


def without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """`monomial` divided by `factors`, or None if it lacks one of them."""
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


def common_factors(monomials: Iterable[Monomial]) -> Monomial:
    """The largest product that divides each of `monomials`."""
    first, *others = monomials
    for other in others:
        if not first:
            break
        rest, shared = list(other), []
        for atom in first:
            if atom in rest:
                rest.remove(atom)
                shared.append(atom)
        first = tuple(shared)
    return first


def divide_terms(terms: Terms, factors: Monomial, by: int = 1) -> Terms:
    """`terms` over `by * factors`, which divides every one of them."""
    return {without(monomial, factors) or (): c // by for monomial, c in terms.items()}


def reading_order(monomial: Monomial) -> tuple[int, list[int]]:
    """Sorts terms as they are written: higher powers first, then by the age of their atoms."""
    return -len(monomial), [atom.serial for atom in monomial]


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every node under `roots`, once, operands before their users."""
    seen = set(roots)
    waiting = list(seen)
    while waiting:
        for arg in waiting.pop().args:
            if arg not in seen:
                seen.add(arg)
                waiting.append(arg)
    return sorted(seen, key=by_age)


def symbols_in(*roots: Expr) -> list[Symbol]:
    return [node for node in walk(roots) if isinstance(node, Symbol)]


def _too_deep() -> LimitError:
    return LimitError(f"an expression nests more than {MAX_DEPTH} deep, which is the limit")


def _too_long(value: int) -> LimitError:
    return LimitError(f"an integer has {value.bit_length()} bits, and the limit is {MAX_BITS}")
