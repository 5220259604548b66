"""Expressions in normal form, and the arithmetic of polynomials.

An integer expression is a polynomial with integer coefficients over *atoms*: symbols, and
operations that polynomials cannot express, such as `n // 2`. Floats and bools are atoms alone.
A `Pool` makes each expression once, so within a pool equal expressions are the same object.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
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


class Expr:
    """One immutable node.

    Attributes:
        op: `const`, `symbol`, `sum`, or a key of `operations.OPERATIONS`.
        kind: `int`, `float` or `bool`.
        args: The operands. Those of a sum are its distinct atoms.
        terms: An integer expression as a polynomial; empty for the other kinds.
        value: A constant's value, and otherwise None.
        serial: Its age in the pool. Operands are always older.
    """

    __slots__ = ("args", "degree", "depth", "kind", "op", "serial", "split", "terms", "value")

    def __init__(
        self, op: str, kind: type, args: tuple[Expr, ...], serial: int, depth: int, degree: int
    ) -> None:
        self.op = op
        self.kind = kind
        self.args = args
        self.serial = serial
        self.depth = depth
        self.degree = degree
        self.terms = _NO_TERMS
        self.value: Any = None
        self.split: tuple[int, Expr, int] | None = None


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
        self._serials = itertools.count()
        self.zero = self.integer(0)
        self.one = self.integer(1)
        self.true = self.constant(True)
        self.false = self.constant(False)

    def integer(self, value: int) -> Expr:
        found = self._made.get(value)
        if found is None:
            _check_length(value)
            found = Expr("const", int, (), next(self._serials), 0, 0)
            found.value = value
            found.terms = {(): value} if value else {}
            found = self._made.setdefault(value, found)
        return found

    def constant(self, value: float) -> Expr:
        if type(value) is int:
            return self.integer(value)
        # By text, since True == 1.0, 0.0 == -0.0 and nan != nan.
        key = repr(value)
        found = self._made.get(key)
        if found is None:
            found = Expr("const", type(value), (), next(self._serials), 0, 0)
            found.value = value
            found = self._made.setdefault(key, found)
        return found

    def symbol(self, name: str, low: float, high: float) -> Symbol:
        made = Symbol("symbol", int, (), next(self._serials), 0, 1)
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
            depth, degree = 0, 1
            for arg in args:
                if arg.depth > depth:
                    depth = arg.depth
                if arg.degree > degree:
                    degree = arg.degree
            _check_depth(depth + 1)
            found = Expr(op, kind, args, next(self._serials), depth + 1, degree)
            if kind is int:
                found.terms = {(found,): 1}
            found = self._made.setdefault(key, found)
        return found

    def polynomial(self, terms: Terms) -> Expr:
        """The sum of `terms`, which has no zero coefficient and is never changed again."""
        if len(terms) < 2:
            if not terms:
                return self.zero
            ((monomial, coefficient),) = terms.items()
            if not monomial:
                return self.integer(coefficient)
            if coefficient == 1 and len(monomial) == 1:
                return monomial[0]
        key = frozenset(terms.items())
        return self._made.get(key) or self._made.setdefault(key, self._new_sum(terms))

    def _new_sum(self, terms: Terms) -> Expr:
        if len(terms) > MAX_TERMS:
            raise LimitError(f"a sum has {len(terms)} terms, and the limit is {MAX_TERMS}")
        atoms: dict[Expr, None] = {}
        depth = degree = 0
        for monomial, coefficient in terms.items():
            if not -_TOO_LONG < coefficient < _TOO_LONG:
                _check_length(coefficient)
            factors = 0
            for atom in monomial:
                atoms[atom] = None
                factors += atom.degree
                if atom.depth > depth:
                    depth = atom.depth
            if factors > degree:
                degree = factors
        _check_depth(depth + 1)
        if degree > MAX_DEGREE:
            raise LimitError(f"a product has degree {degree}, and the limit is {MAX_DEGREE}")
        made = Expr("sum", int, tuple(atoms), next(self._serials), depth + 1, degree)
        made.terms = terms
        return made

    def add(self, a: Expr, b: Expr, times: int = 1) -> Expr:
        """`a + times * b`."""
        terms = a.terms.copy()
        accumulate(terms, b.terms, times)
        return self.polynomial(terms)

    def affine(self, a: Expr, times: int, plus: int = 0) -> Expr:
        """`times * a + plus`."""
        if times == 1 and not plus:
            return a
        terms: Terms = {(): plus} if plus else {}
        accumulate(terms, a.terms, times)
        return self.polynomial(terms)

    def mul(self, a: Expr, b: Expr) -> Expr:
        if b.value is not None:
            return self.affine(a, b.value)
        if a.value is not None:
            return self.affine(b, a.value)
        count = len(a.terms) * len(b.terms)
        if count > 1 and (count > MAX_EXPANSION or any(x.op == "group" for x in a.args + b.args)):
            a, b = self.group(a), self.group(b)
        return self.polynomial(multiply(a.terms, b.terms))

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
        if a.split is None:
            terms = a.terms.copy()
            offset = terms.pop((), 0)
            scale = math.gcd(*terms.values())
            if min(terms.values()) < 0 and terms[min(terms, key=reading_order)] < 0:
                scale = -scale
            if scale != 1:
                terms = {monomial: c // scale for monomial, c in terms.items()}
            a.split = (scale, a if scale == 1 and not offset else self.polynomial(terms), offset)
        return a.split


def accumulate(total: Terms, terms: Terms, times: int = 1) -> None:
    """Adds `times * terms` to `total`."""
    for monomial, coefficient in terms.items():
        updated = total.get(monomial, 0) + times * coefficient
        if updated:
            total[monomial] = updated
        else:
            total.pop(monomial, None)


def multiply(a: Terms, b: Terms) -> Terms:
    product: Terms = {}
    for left, x in a.items():
        for right, y in b.items():
            monomial = tuple(sorted(left + right, key=by_age)) if left and right else left or right
            updated = product.get(monomial, 0) + x * y
            if updated:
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


def symbols_in(*roots: Expr) -> Iterator[Symbol]:
    return (node for node in walk(roots) if isinstance(node, Symbol))


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(f"an expression nests more than {MAX_DEPTH} deep, which is the limit")


def _check_length(value: int) -> None:
    if value.bit_length() > MAX_BITS:
        raise LimitError(f"an integer has {value.bit_length()} bits, and the limit is {MAX_BITS}")
