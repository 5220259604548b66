"""Decides branches: from the facts if they suffice, and else from the hints, with a guard."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from truefold.symshape import learning, logic, prover, rewriting
from truefold.symshape.errors import GuardError, UndecidableError
from truefold.symshape.expression import Expr, Pool, Symbol, symbols_in
from truefold.symshape.facts import Facts
from truefold.symshape.operations import value_of
from truefold.symshape.printing import show

# A guard is blamed on the innermost frame outside these modules.
_NOT_THE_USER = ("truefold.symshape.", "truefold.compat.", "torch.")


class Guard:
    """A condition that a trace relied on. It prints as the condition.

    Attributes:
        filename: The file of the user's line that made it.
        lineno: That line's number.
        message: What `ShapeEnv.require` was told to say when it fails, or "".
    """

    __slots__ = ("expr", "filename", "lineno", "message")

    def __init__(self, expr: Expr, filename: str, lineno: int, message: str = "") -> None:
        self.expr = expr
        self.filename = filename
        self.lineno = lineno
        self.message = message

    def __str__(self) -> str:
        return show(self.expr)

    def __repr__(self) -> str:
        return f"<Guard {self} at {self.filename}:{self.lineno}>"

    def describe_failure(self, known: dict[Expr, Any]) -> str:
        values = [f"{show(x)} = {known[x]}" for x in symbols_in(self.expr) if x in known]
        # What the facts had already refuted arrives as a plain False, with its text lost.
        settled = self.expr.value is not None
        return "".join(
            (
                f"{self.message}: " if self.message else "",
                "the condition cannot hold, given the ranges and the guards so far"
                if settled
                else f"{self} is false",
                f" for {', '.join(values)}" if values else "",
                f" (from {self.filename}:{self.lineno})" if self.filename else "",
            )
        )


class Trace:
    """The state behind a `ShapeEnv`.

    Attributes:
        env: The `ShapeEnv` itself.
        hints: The hinted symbols' values, and those of the expressions computed from them.
        checks: For each guard, the condition that `holds` tests in its place.
        nodes: The one `SymNode` of each expression.
        results: The wrappers' cache of operations. It is emptied when something is learned.
        check: The compiled guards, until there is another guard or symbol.
    """

    def __init__(self, env: Any, pool: Pool) -> None:
        self.env = env
        self.pool = pool
        self.facts = Facts(pool)
        self.symbols: dict[str, Symbol] = {}
        self.hints: dict[Expr, Any] = {}
        self.guards: list[Guard] = []
        self.checks: list[Expr] = []
        self.nodes: dict[Expr, Any] = {}
        self.results: dict[object, Any] = {}
        self.check: Callable[[Any], bool] | None = None

    def hint(self, expr: Expr) -> Any:
        """The value of `expr` at the hints, or None if it depends on a symbol with none."""
        try:
            return value_of(expr, self.hints)
        except KeyError:
            return None

    def decide(self, condition: Expr, unhinted: bool | None = None, message: str = "") -> bool:
        """The outcome of a branch on `condition`.

        Args:
            condition: A bool expression.
            unhinted: The outcome to guard on if neither facts nor hints give one.
            message: What to say when a guard that `condition` is true fails.
        """
        facts = self.facts
        condition = rewriting.simplify(facts, condition)
        if condition.value is not None:
            return bool(condition.value)
        outcome: bool | None = self.hint(condition)
        if outcome is None:
            outcome = self.known(condition)
            if outcome is not None:
                return outcome
            if unhinted is None:
                raise self._undecidable(f"whether {show(condition)}", condition)
            outcome = unhinted
        taken = condition if outcome else logic.negate(facts, condition)
        if not prover.proves(facts, taken):
            self.add(Guard(taken, *_users_line(), message if outcome else ""))
        return outcome

    def known(self, condition: Expr) -> bool | None:
        """The outcome of `condition` if the facts settle it. Adds no guard."""
        facts = self.facts
        condition = rewriting.simplify(facts, condition)
        if prover.proves(facts, condition):
            return True
        return False if prover.proves(facts, logic.negate(facts, condition)) else None

    def require(self, condition: Expr, message: str) -> None:
        # A failure at the hints is guarded too, since the caller may catch it and go another way.
        if not self.decide(condition, unhinted=True, message=message):
            raise GuardError(Guard(condition, *_users_line(), message).describe_failure(self.hints))

    def specialize(self, expr: Expr) -> Any:
        """The value of the number `expr`, guarded to stay so."""
        facts = self.facts
        expr = rewriting.simplify(facts, expr)
        if expr.value is not None:
            return expr.value
        value = self.hint(expr)
        if value is None:
            if expr.kind is int:
                low, high = prover.tight_bounds(facts, expr)
                if low == high:
                    return low
            raise self._undecidable(f"the value of {show(expr)}", expr)
        # `==` would pass -0.0 for 0.0, and would never pass NaN.
        op = "identical" if expr.kind is float and not abs(value) > 0 else "eq"
        self.decide(rewriting.build(facts, op, expr, self.pool.constant(value)))
        return value

    def add(self, guard: Guard) -> None:
        self.checks.append(logic.cheapest_form(self.facts, guard.expr))
        self.guards.append(guard)
        self.check = None
        self.results.clear()
        learning.learn(self.facts, guard.expr, self.hints)

    def _undecidable(self, question: str, expr: Expr) -> UndecidableError:
        blind = ", ".join(
            "{} in [{}, {}]".format(show(symbol), *self.facts.bounds(symbol))
            for symbol in symbols_in(expr)
            if symbol not in self.hints
        )
        error = UndecidableError(
            f"cannot tell {question}: there is no hint for {blind}. Give a hint or a narrower "
            "range, or state what must hold with ShapeEnv.require"
        )
        if expr.kind is bool:
            error.condition = self.env._wrap(expr)
        return error


def _users_line() -> tuple[str, int]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_USER):
            return frame.f_code.co_filename, frame.f_lineno or 0
        frame = frame.f_back
    return "", 0
