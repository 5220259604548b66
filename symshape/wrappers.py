"""`SymInt`, `SymFloat` and `SymBool`: a `SymNode` with Python's operators."""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from truefold.symshape import encoding
from truefold.symshape.expression import Expr, Pool
from truefold.symshape.long_sums import LONG, defer
from truefold.symshape.node import SymNode, active, node_of, operate
from truefold.symshape.semantics import apply

if TYPE_CHECKING:
    from truefold.symshape.env import ShapeEnv

# The one table: SymNode's method, the function that a mode is shown, and how Python calls it.
# The magic method is the node's, in double underscores.
OPERATORS: dict[str, tuple[Callable[..., Any], str]] = {
    "add": (operator.add, "reflected"),
    "sub": (operator.sub, "reflected"),
    "mul": (operator.mul, "reflected"),
    "truediv": (operator.truediv, "reflected"),
    "floordiv": (operator.floordiv, "reflected"),
    "mod": (operator.mod, "reflected"),
    "pow": (operator.pow, "reflected"),
    "lshift": (operator.lshift, "reflected"),
    "rshift": (operator.rshift, "reflected"),
    "and_": (operator.and_, "reflected"),
    "or_": (operator.or_, "reflected"),
    "xor": (operator.xor, "reflected"),
    "eq": (operator.eq, "binary"),
    "ne": (operator.ne, "binary"),
    "lt": (operator.lt, "binary"),
    "le": (operator.le, "binary"),
    "gt": (operator.gt, "binary"),
    "ge": (operator.ge, "binary"),
    "neg": (operator.neg, "unary"),
    "pos": (operator.pos, "unary"),
    "abs": (operator.abs, "unary"),
    "invert": (operator.invert, "unary"),
    "floor": (math.floor, "unary"),
    "ceil": (math.ceil, "unary"),
    "trunc": (math.trunc, "unary"),
}


class Symbolic:
    """What the three wrappers share."""

    __slots__ = ("node",)

    # A set or a dict would compare by hash alone, and so take a branch with no guard.
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, node: SymNode) -> None:
        self.node = node

    def __repr__(self) -> str:
        return self.node.str()

    def __bool__(self) -> bool:
        node = self.node
        results = node.trace.results
        outcome: bool | None = results.get(node)
        if outcome is None:
            outcome = results[node] = node.guard_bool()
        return outcome

    def __int__(self) -> int:
        node = self.node
        return node_of(node.trace, apply(node.trace, "sym_int", node.expr)).guard_int()

    def __float__(self) -> float:
        return self.node.guard_float()

    def __round__(self, ndigits: IntLike | None = None) -> Any:
        if ndigits is None:
            return wrap_node(self.node.round())
        return wrap_node(self.node.round(to_node(self.node, ndigits)))

    def __divmod__(self, other: Number) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Number) -> tuple[Any, Any]:
        return other // self, other % self

    def __reduce__(self) -> tuple[Any, ...]:
        return from_json, (to_json(self), self.node.env)

    def __copy__(self) -> Symbolic:
        return self

    def __deepcopy__(self, memo: object) -> Symbolic:
        # A copy with its own environment would put its guards where nobody looks.
        return self

    def is_integer(self) -> BoolLike:
        result: BoolLike = wrap_node(self.node.is_integer())
        return result

    if TYPE_CHECKING:
        # Each wrapper narrows these where it can. A power's type depends on values (`2 ** n`),
        # and a constant comes back plain, so no result is sure to be symbolic.
        def _unary(self) -> Any: ...
        def _integral(self) -> IntLike: ...
        def _quotient(self, other: Number, /) -> FloatLike: ...
        def _binary(self, other: Number, /) -> Any: ...
        def _ordering(self, other: Number, /) -> BoolLike: ...
        def __eq__(self, other: object) -> BoolLike: ...  # type: ignore[override]
        def __ne__(self, other: object) -> BoolLike: ...  # type: ignore[override]

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _binary
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _binary
        __truediv__ = __rtruediv__ = _quotient
        __pow__ = __rpow__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _binary
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _ordering
        __neg__ = __pos__ = __abs__ = _unary
        __invert__ = __floor__ = __ceil__ = __trunc__ = _integral


class SymInt(Symbolic):
    """A symbolic `int`. Arithmetic stays symbolic; `bool()`, `int()` and indexing add a guard.

    >>> from truefold.symshape import ShapeEnv
    >>> n = ShapeEnv().symbol("n", hint=7)
    >>> (n + 1) * (n - 1), n / 2, n - n
    (n**2 - 1, n / 2, 0)
    """

    __slots__ = ()

    def __index__(self) -> int:
        return self.node.guard_int()

    def bit_length(self) -> int:
        """As `int.bit_length`. It guards on the range with that length, not on the value."""
        size = abs(self)
        length = 0 if self.node.hint is None else int(self.node.hint).bit_length()
        while not size < 1 << length:
            length += 1
        bool(size >= (1 << length) >> 1)
        return length

    if TYPE_CHECKING:

        @overload
        def _arithmetic(self, other: IntLike | SymBool, /) -> IntLike: ...
        @overload
        def _arithmetic(self, other: FloatLike, /) -> FloatLike: ...
        @overload
        def _arithmetic(self, other: Number, /) -> Any: ...
        def _arithmetic(self, other: Number, /) -> Any: ...
        def _bitwise(self, other: Number, /) -> IntLike: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _arithmetic
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _arithmetic
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _bitwise
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _bitwise
        __neg__ = __pos__ = __abs__ = Symbolic._integral


class SymFloat(Symbolic):
    """A symbolic `float`. It is never rearranged, so it rounds exactly as Python would.

    >>> from truefold.symshape import ShapeEnv
    >>> ShapeEnv().symbol("n", hint=7) * 0.5 + 1
    n * 0.5 + 1
    """

    __slots__ = ()

    if TYPE_CHECKING:

        def _arithmetic(self, other: Number, /) -> FloatLike: ...
        def _signed(self) -> FloatLike: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _arithmetic
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _arithmetic
        __neg__ = __pos__ = __abs__ = _signed


class SymBool(Symbolic):
    """A symbolic `bool`. `&`, `|` and `sym_not` stay symbolic; `and`, `or` and `not` branch.

    >>> from truefold.symshape import ShapeEnv
    >>> n = ShapeEnv().symbol("n", hint=7)
    >>> (n > 2) & (n % 2 == 1)
    n >= 3 and n % 2 == 1
    """

    __slots__ = ()

    def __index__(self) -> int:
        return int(self.node.guard_bool())

    if TYPE_CHECKING:

        @overload
        def _logical(self, other: BoolLike, /) -> BoolLike: ...
        @overload
        def _logical(self, other: Number, /) -> Any: ...
        def _logical(self, other: Number, /) -> Any: ...

        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _logical


IntLike = int | SymInt
FloatLike = float | SymFloat
BoolLike = bool | SymBool
Number = int | float | Symbolic

_WRAPPERS: dict[type, type[Symbolic]] = {int: SymInt, float: SymFloat, bool: SymBool}


def wrap_node(node: SymNode) -> Any:
    """The wrapper for `node`'s type, or a plain number if it is a constant.

    >>> from truefold.symshape import ShapeEnv
    >>> node = ShapeEnv().symbol("n").node
    >>> type(wrap_node(node)).__name__, wrap_node(node.sub(node))
    ('SymInt', 0)
    """
    expr = node.expr
    return _WRAPPERS[expr.kind](node) if expr.value is None else expr.value


def plain(value: object) -> int | float:
    """`value`, which may be of a subclass, as an exact int, float or bool."""
    if isinstance(value, int):
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, float):
        return float(value)
    raise TypeError(f"expected a symbolic or plain number, not {type(value).__name__}")


def to_node(beside: SymNode, value: object) -> SymNode:
    """The node of `value`; for a plain number, a constant in the environment of `beside`."""
    if isinstance(value, Symbolic):
        return value.node
    return node_of(beside.trace, beside.trace.pool.constant(plain(value)))


def to_json(value: Number) -> Any:
    """One number as a value that `json.dumps` takes. A finite plain number stands for itself.

    >>> from truefold.symshape import ShapeEnv
    >>> to_json(2 * ShapeEnv().symbol("n") + 1)
    {'nodes': [['symbol', 'n', 0, None], ['sum', [2, 0], [1]]]}
    """
    expr = value.node.expr if isinstance(value, Symbolic) else Pool().constant(plain(value))
    if expr.value is not None and (expr.kind is not float or math.isfinite(expr.value)):
        return expr.value
    return {"nodes": encoding.encode([expr])[0]}


def from_json(data: Any, env: ShapeEnv) -> Any:
    """The inverse of `to_json`, over the symbols of `env`. It adds no guard.

    >>> from truefold.symshape import ShapeEnv
    >>> env = ShapeEnv()
    >>> from_json(to_json(env.symbol("n") // 2), ShapeEnv.from_json(env.to_json()))
    n // 2
    """
    trace = env._trace
    if isinstance(data, (int, float)):
        return trace.pool.constant(plain(data)).value
    if not isinstance(data, dict) or not data.get("nodes"):
        raise ValueError(f"expected what symshape.to_json returns, not {reprlib.repr(data)}")
    encoding.check_size(data["nodes"])
    return wrap_node(node_of(trace, encoding.decode(data["nodes"], trace.pool, trace.symbols)[-1]))


# The commonest operations of all need no expression for the plain int, and no rule of Python's.
_WITH_PLAIN_INT: dict[str, Callable[[Pool, Expr, int], Expr]] = {
    **dict.fromkeys(("mul", "rmul"), Pool.affine),
    **dict.fromkeys(("add", "radd"), lambda pool, a, k: pool.affine(a, 1, k)),
    "sub": lambda pool, a, k: pool.affine(a, 1, -k),
}


def binary_operator(name: str, reflected: bool = False) -> Callable[[Symbolic, object], Any]:
    """The magic method for `SymNode`'s method `name`. It remembers its results."""
    tag = "r" + name if reflected else name
    may_defer = tag in ("add", "radd", "sub")
    affine = _WITH_PLAIN_INT.get(tag)

    def method(self: Symbolic, other: Any) -> Any:
        node = self.node
        trace = node.trace
        if type(other) is int:
            second = None
            key: tuple[object, ...] = (tag, node, other)
        elif isinstance(other, Symbolic):
            second = other.node
            key = (tag, node, second)
        elif isinstance(other, (int, float)):
            second = to_node(node, other)
            key = (tag, node, second)
        elif isinstance(other, numbers.Integral):
            return method(self, int(other))
        elif name in ("eq", "ne") and (isinstance(other, numbers.Number) or hasattr(other, "node")):
            # Python would fall back on identity, and call the two unequal whatever their values.
            raise TypeError(f"cannot compare {self} with a {type(other)}")
        else:
            return NotImplemented
        result = trace.results.get(key)
        if active.modes or (result is None and second is not None and second.trace is not trace):
            pair = (node, to_node(node, other))
            return wrap_node(operate(name, *(pair[::-1] if reflected else pair)))
        if result is not None:
            return result
        if may_defer and (type(node) is not SymNode or len(node.expr.terms) >= LONG):
            total = defer(node, to_node(node, other).expr, -1 if tag == "sub" else 1)
            if total is not None:
                return SymInt(total)
        a = node.expr
        if second is None and affine and a.kind is int and not a.mask & trace.facts.guarded:
            expr = affine(trace.pool, a, other)
        else:
            b = trace.pool.integer(other) if second is None else second.expr
            expr = apply(trace, name, b, a) if reflected else apply(trace, name, a, b)
        result = expr.value
        if result is None:
            result = _WRAPPERS[expr.kind](node_of(trace, expr))
        trace.results[key] = result
        return result

    return method


def _unary_operator(name: str) -> Callable[[Symbolic], Any]:
    return lambda self: wrap_node(operate(name, self.node))


def _install_operators() -> None:
    for name, (_, form) in OPERATORS.items():
        stem = name.rstrip("_")
        methods = {f"__{stem}__": (_unary_operator if form == "unary" else binary_operator)(name)}
        if form == "reflected":
            methods[f"__r{stem}__"] = binary_operator(name, reflected=True)
        for magic, method in methods.items():
            method.__name__ = magic
            setattr(Symbolic, magic, method)


_install_operators()
