"""Expressions as a person writes them. The text is for reading: nothing parses or runs it."""

from __future__ import annotations

from itertools import groupby

from truefold.symshape import logic
from truefold.symshape.expression import Expr, Monomial, Symbol, Terms, reading_order, walk
from truefold.symshape.operations import (
    CALL,
    COMPARISON,
    NOT,
    OPERATIONS,
    POWER,
    PRODUCT,
    SIGN,
    SUM,
)

MAX_LENGTH = 2000
"""Longer text is cut short. Shared parts can make it exponential in the number of operations."""

_Text = tuple[str, int]
"""Text, and the precedence of its outermost operator."""


def show(expr: Expr) -> str:
    texts: dict[Expr, _Text] = {}
    for node in walk([expr]):
        text, precedence = _show_node(node, texts)
        texts[node] = (text if len(text) <= MAX_LENGTH else text[:MAX_LENGTH] + "...", precedence)
    return texts[expr][0]


def _bracket(operand: _Text, precedence: int) -> str:
    return operand[0] if operand[1] >= precedence else f"({operand[0]})"


def _show_node(node: Expr, texts: dict[Expr, _Text]) -> _Text:
    if isinstance(node, Symbol):
        return (node.name if node.name.isidentifier() else repr(node.name)), CALL
    if node.value is not None:
        text = repr(node.value)
        return text, SIGN if text.startswith("-") else CALL
    if node.op == "sum":
        return _show_sum(node.terms, texts)
    if node.op == "group":
        return f"({texts[node.args[0]][0]})", CALL
    if logic.is_relation(node):
        return _show_relation(node, texts), COMPARISON
    operation = OPERATIONS[node.op]
    spelling, precedence = operation.spelling, operation.precedence
    args = list(node.args)
    if node.op in ("min", "max") and node.kind is int:
        args.sort(key=lambda arg: arg.value is not None)
    operands = [texts[arg] for arg in args]
    if precedence == CALL:
        return f"{spelling}({', '.join(text for text, _ in operands)})", CALL
    if precedence in (SIGN, NOT):
        return spelling + _bracket(operands[0], max(precedence + 1, SUM)), precedence
    # `a*b // c` and `-n % 3` mean what they say, but few readers would be sure of it.
    left = POWER if node.op in ("floordiv", "mod") else precedence + (precedence == POWER)
    parts = [_bracket(operands[0], left), *(_bracket(x, precedence + 1) for x in operands[1:])]
    return f" {spelling} ".join(parts), precedence


def _show_sum(terms: Terms, texts: dict[Expr, _Text]) -> _Text:
    ordered = sorted(terms, key=lambda monomial: (terms[monomial] < 0, reading_order(monomial)))
    if len(ordered) > 1 and () in terms and ordered[0] != ():
        ordered.remove(())
        ordered.append(())
    pieces: list[str] = []
    length = 0
    for monomial in ordered:
        coefficient = terms[monomial]
        term = _show_term(monomial, abs(coefficient), texts)
        if pieces:
            pieces.append((" - " if coefficient < 0 else " + ") + _bracket(term, PRODUCT))
        elif coefficient < 0:
            lone = coefficient == -1 and len(monomial) == 1
            pieces.append("-" + _bracket(term, POWER if lone else PRODUCT))
        elif len(ordered) == 1:
            return term
        else:
            pieces.append(_bracket(term, PRODUCT))
        length += len(pieces[-1])
        if length > MAX_LENGTH:
            break
    return "".join(pieces) or "0", SUM if len(ordered) > 1 else PRODUCT


def _show_term(monomial: Monomial, coefficient: int, texts: dict[Expr, _Text]) -> _Text:
    factors = [(str(coefficient), CALL)] if coefficient != 1 or not monomial else []
    for atom, run in groupby(monomial):
        power = len(list(run))
        factors.append(
            texts[atom] if power == 1 else (f"{_bracket(texts[atom], CALL)}**{power}", POWER)
        )
    if len(factors) == 1:
        return factors[0]
    return "*".join(_bracket(factor, POWER) for factor in factors), PRODUCT


def _show_relation(node: Expr, texts: dict[Expr, _Text]) -> str:
    """Writes `a - b <= -1` as `a < b`."""
    base, bound = node.args[0], node.args[1].value
    spelling = OPERATIONS[node.op].spelling
    left = {monomial: c for monomial, c in base.terms.items() if c > 0}
    right = {monomial: -c for monomial, c in base.terms.items() if c < 0 and monomial}
    bound -= min(base.terms.get((), 0), 0)
    if right and (node.op, bound) in (("le", -1), ("ge", 1)):
        spelling, bound = spelling[0], 0
    if bound:
        right[()] = bound
    sides = [_bracket(_show_sum(terms, texts), SUM) for terms in (left, right)]
    return f" {spelling} ".join(sides)
