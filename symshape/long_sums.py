"""Keeps a running total of many different sizes linear in their number.

Each step of such a total would copy all the terms so far. Instead the steps are noted, and are
carried out together when the total is looked at. That is safe only while the total certainly has
terms left, since a constant has to come back as a plain number.
"""

from __future__ import annotations

from truefold.symshape.errors import MAX_TERMS
from truefold.symshape.expression import Expr, accumulate
from truefold.symshape.node import SymNode
from truefold.symshape.rewriting import simplify

LONG = 32
"""A sum with fewer terms is cheaper to copy than to defer."""


class _PendingSum(SymNode):
    """`before + sign * addend`.

    Attributes:
        room: How many more terms may be added without any risk of all cancelling, or of passing
            the limit. It starts at the length of the sum, so the steps between copies double.
    """

    __slots__ = ("addend", "before", "room", "sign", "total")

    def __init__(self, before: SymNode, addend: Expr, sign: int, room: int) -> None:
        self.trace = before.trace
        self.before = before
        self.addend = addend
        self.sign = sign
        self.room = room
        self.total: Expr | None = None

    @property
    def expr(self) -> Expr:  # type: ignore[override]
        if self.total is None:
            steps = []
            node: SymNode = self
            while isinstance(node, _PendingSum) and node.total is None:
                steps.append(node)
                node = node.before
            terms = node.expr.terms.copy()
            for step in reversed(steps):
                accumulate(terms, step.addend.terms, step.sign)
            self.total = self.trace.pool.polynomial(terms)
        return self.total


def defer(node: SymNode, addend: Expr, sign: int) -> SymNode | None:
    """A node for `node + sign * addend` if `node` is a long sum and this can wait; else None."""
    facts = node.trace.facts
    if type(node) is _PendingSum and node.total is None:
        room = node.room
    else:
        length = len(node.expr.terms)
        if length < LONG or simplify(facts, node.expr) is not node.expr:
            return None
        room = min(length - 2, MAX_TERMS - length)
    if addend.kind is not int:
        return None
    addend = simplify(facts, addend)
    room -= len(addend.terms)
    return _PendingSum(node, addend, sign, room) if room >= 0 else None
