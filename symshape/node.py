"""`SymNode`: one type for symbolic ints, floats and bools, with plain methods."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from truefold.symshape import semantics
from truefold.symshape.expression import Expr
from truefold.symshape.guards import Trace
from truefold.symshape.printing import show
from truefold.symshape.rewriting import simplify

if TYPE_CHECKING:
    from truefold.symshape.env import ShapeEnv


class Mode(Protocol):
    """What takes over the operations on nodes while it is active. See `SymDispatchMode`."""

    def _dispatch_nodes(self, name: str, nodes: tuple[SymNode, ...]) -> SymNode: ...


class _Active(threading.local):
    modes: tuple[Mode, ...] = ()


active = _Active()
"""Each thread's stack of modes, the innermost last."""


def node_of(trace: Trace, expr: Expr) -> SymNode:
    node: SymNode | None = trace.nodes.get(expr)
    if node is None:
        node = trace.nodes[expr] = SymNode(trace, expr)
    return node


def operate(name: str, first: SymNode, *others: SymNode) -> SymNode:
    trace = first.trace
    for other in others:
        if not isinstance(other, SymNode):
            raise TypeError(
                f"SymNode.{name} takes a SymNode, not {type(other).__name__}; "
                "use wrap_int, wrap_float or wrap_bool, or a wrapper's .node"
            )
        if other.trace is not trace:
            raise ValueError(
                f"{first.str()} and {other.str()} belong to different ShapeEnvs; "
                "ShapeEnv.adopt brings a value into another"
            )
    modes = active.modes
    if modes:
        # The innermost mode is off while it runs, so what it computes goes to the next.
        active.modes = modes[:-1]
        try:
            return modes[-1]._dispatch_nodes(name, (first, *others))
        finally:
            active.modes = modes
    return node_of(trace, semantics.apply(trace, name, first.expr, *[x.expr for x in others]))


def _unary(name: str) -> Callable[[SymNode], SymNode]:
    def method(self: SymNode) -> SymNode:
        return operate(name, self)

    method.__name__ = name
    return method


def _binary(name: str) -> Callable[[SymNode, SymNode], SymNode]:
    def method(self: SymNode, other: SymNode) -> SymNode:
        return operate(name, self, other)

    method.__name__ = name
    return method


class SymNode:
    """An expression in a `ShapeEnv`, whatever its type.

    Its methods take and return nodes, and mean what the operators of the same names do in Python.
    It has no operators of its own: those belong to `SymInt`, `SymFloat` and `SymBool`.

    >>> from truefold.symshape import ShapeEnv
    >>> node = ShapeEnv().symbol("n", hint=7).node
    >>> half = node.truediv(node.wrap_int(2))
    >>> half.is_float(), half.str(), half.hint
    (True, 'n / 2', 3.5)
    """

    __slots__ = ("expr", "trace")

    def __init__(self, trace: Trace, expr: Expr) -> None:
        self.trace = trace
        self.expr = expr

    @property
    def env(self) -> ShapeEnv:
        env: ShapeEnv = self.trace.env
        return env

    @property
    def hint(self) -> int | float | bool | None:
        """The value at the hints, or None if it has none. Reading it adds no guard."""
        trace = self.trace
        value: float | None = trace.hint(simplify(trace.facts, self.expr))
        return value

    @property
    def constant(self) -> int | float | bool | None:
        """The value, if the expression is a constant."""
        value: float | None = self.expr.value
        return value

    def is_int(self) -> bool:
        return self.expr.kind is int

    def is_float(self) -> bool:
        return self.expr.kind is float

    def is_bool(self) -> bool:
        return self.expr.kind is bool

    def wrap_int(self, value: int) -> SymNode:
        return self._wrap(value, int)

    def wrap_float(self, value: float) -> SymNode:
        return self._wrap(value, float)

    def wrap_bool(self, value: bool) -> SymNode:
        return self._wrap(value, bool)

    def _wrap(self, value: float, kind: type) -> SymNode:
        if type(value) is not kind:
            raise TypeError(f"expected a plain {kind.__name__}, not {type(value).__name__}")
        return node_of(self.trace, self.trace.pool.constant(value))

    def guard_int(self) -> int:
        """The value of an int, with a guard that it stays so."""
        if not self.is_int():
            raise TypeError(f"expected an int, but {self.str()} is a {self.expr.kind.__name__}")
        return int(self.trace.specialize(self.expr))

    def guard_float(self) -> float:
        """The value as a float, with a guard that it stays so."""
        return float(self.guard_bool() if self.is_bool() else self.trace.specialize(self.expr))

    def guard_bool(self) -> bool:
        """Whether the value is true, with a guard that it stays so."""
        expr = self.expr if self.is_bool() else semantics.apply(self.trace, "truth", self.expr)
        return self.trace.decide(expr)

    add = _binary("add")
    sub = _binary("sub")
    mul = _binary("mul")
    truediv = _binary("truediv")
    floordiv = _binary("floordiv")
    mod = _binary("mod")
    pow = _binary("pow")
    lshift = _binary("lshift")
    rshift = _binary("rshift")
    and_ = _binary("and_")
    or_ = _binary("or_")
    xor = _binary("xor")
    eq = _binary("eq")
    ne = _binary("ne")
    lt = _binary("lt")
    le = _binary("le")
    gt = _binary("gt")
    ge = _binary("ge")
    sym_min = _binary("sym_min")
    sym_max = _binary("sym_max")
    neg = _unary("neg")
    pos = _unary("pos")
    abs = _unary("abs")
    invert = _unary("invert")
    floor = _unary("floor")
    ceil = _unary("ceil")
    trunc = _unary("trunc")
    is_integer = _unary("is_integer")
    sym_int = _unary("sym_int")
    sym_float = _unary("sym_float")
    sym_sqrt = _unary("sym_sqrt")
    sym_not = _unary("sym_not")

    def round(self, ndigits: SymNode | None = None) -> SymNode:
        return operate("round", self) if ndigits is None else operate("round", self, ndigits)

    def str(self) -> str:
        return show(self.expr)
