"""The object that torch expects inside a `torch.SymInt`, over numbers from another library.

torch's C++ and Python both call a symbolic number's `.node` by method name. The names have grown
with each release, and this class answers to all of them.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

from truefold.compat import versions

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_WRAPPERS: dict[type, Any] = dict(zip((int, float, bool), _SYMBOLIC, strict=True))

# The types of constant that torch can take out of a node. It has no way to take a float.
_UNWRAPPED = (int, bool) if versions.torch_at_least("2.11") else (bool,)

# A slice with no end stops at the largest int64. Older releases branch on how a size compares
# with that, and count on their own sizes being smaller.
_OPEN_END = None if versions.torch_at_least("2.9") else 2**63 - 1


class Numbers(Protocol):
    """What a node needs of the other library, besides Python's operators on its numbers.

    Each function takes plain numbers too. `bool()`, `int()` and `float()` are expected to guard.
    """

    def kind(self, value: Any) -> type: ...
    def hint(self, value: Any) -> Any: ...
    def constant(self, value: Any) -> Any: ...
    def known_true(self, condition: Any) -> bool: ...
    def expect(self, condition: Any) -> bool: ...
    def sym_min(self, a: Any, b: Any, /) -> Any: ...
    def sym_max(self, a: Any, b: Any, /) -> Any: ...
    def sym_not(self, value: Any, /) -> Any: ...
    def sym_int(self, value: Any, /) -> Any: ...
    def sym_float(self, value: Any, /) -> Any: ...
    def sym_sqrt(self, value: Any, /) -> Any: ...
    def is_contiguous(self, sizes: Any, strides: Any, order: Any, /) -> Any: ...


def _operator(function: Callable[..., Any]) -> Callable[..., Node]:
    return lambda self, *others: self._new(function(self.value, *[x.value for x in others]))


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[[Node, Node], Node]:
    def method(self: Node, other: Node) -> Node:
        if _is_open_end(self) and other.is_symbolic():
            return self._new(function(math.inf, 0))
        if _is_open_end(other) and self.is_symbolic():
            return self._new(function(0, math.inf))
        return self._new(function(self.value, other.value))

    return method


def _is_open_end(node: Node) -> bool:
    return type(node.value) is int and node.value == _OPEN_END


def _function(name: str) -> Callable[..., Node]:
    def method(self: Node, *others: Node) -> Node:
        return self._new(getattr(self.numbers, name)(self.value, *[x.value for x in others]))

    return method


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


class Node:
    """One number. Any guard that torch asks for lands in that number's own environment."""

    # torch's Python reads these of a node; None means "not cached" and "not a constant".
    _hint = constant = None

    def __init__(self, value: Any, numbers: Numbers) -> None:
        self.value = value
        self.numbers = numbers

    def _new(self, value: Any) -> Node:
        return Node(value, self.numbers)

    wrap_int = wrap_float = wrap_bool = _new

    def clone(self) -> Node:
        return self

    @property
    def shape_env(self) -> type[_ShapeEnv]:
        return _ShapeEnv

    @property
    def expr(self) -> _Expression:
        return _Expression(self)

    @property
    def hint(self) -> Any:
        return self.numbers.hint(self.value)

    def has_hint(self) -> bool:
        return self.hint is not None

    def is_int(self) -> bool:
        return self.numbers.kind(self.value) is int

    def is_float(self) -> bool:
        return self.numbers.kind(self.value) is float

    def is_bool(self) -> bool:
        return self.numbers.kind(self.value) is bool

    def is_nested_int(self) -> bool:
        return False

    def nested_int(self) -> None:
        return None

    def is_constant(self) -> bool:
        return type(self.value) in _UNWRAPPED

    def is_symbolic(self) -> bool:
        return not isinstance(self.value, (int, float))

    def maybe_as_int(self) -> Any:
        return self.numbers.constant(self.value)

    maybe_as_float = maybe_as_bool = maybe_as_int

    def guard_int(self, file: str = "", line: int = 0) -> int:
        return int(self.value)

    def guard_float(self, file: str = "", line: int = 0) -> float:
        return float(self.value)

    def guard_bool(self, file: str = "", line: int = 0) -> bool:
        return bool(self.value)

    int_ = guard_int
    bool_ = guard_size_oblivious = guard_bool

    def expect_true(self, file: str = "", line: int = 0) -> bool:
        return self.numbers.expect(self.value)

    def expect_size(self, file: str = "", line: int = 0) -> bool:
        return self.numbers.expect(self.value >= 0)

    def statically_known_true(self, file: str = "", line: int = 0) -> bool:
        return self.numbers.known_true(self.value)

    def guard_or_false(self, file: str = "", line: int = 0) -> bool:
        return bool(self.value) if self.has_hint() else self.statically_known_true()

    def guard_or_true(self, file: str = "", line: int = 0) -> bool:
        return not self.sym_not().guard_or_false()

    add = _operator(operator.add)
    sub = _operator(operator.sub)
    mul = _operator(operator.mul)
    mod = _operator(operator.mod)
    floordiv = int_floordiv = _operator(operator.floordiv)
    truediv = int_truediv = float_truediv = _operator(operator.truediv)
    pow = float_pow = pow_by_natural = _operator(operator.pow)
    lshift = _operator(operator.lshift)
    rshift = _operator(operator.rshift)
    and_ = sym_and = bitwise_and = _operator(operator.and_)
    or_ = sym_or = bitwise_or = _operator(operator.or_)
    bitwise_xor = _operator(operator.xor)
    eq = _comparison(operator.eq)
    ne = _comparison(operator.ne)
    lt = _comparison(operator.lt)
    le = _comparison(operator.le)
    gt = _comparison(operator.gt)
    ge = _comparison(operator.ge)
    neg = _operator(operator.neg)
    pos = _operator(operator.pos)
    abs = _operator(operator.abs)
    floor = _operator(math.floor)
    ceil = _operator(math.ceil)
    is_integer = _operator(lambda value: value.is_integer())
    sym_min = _function("sym_min")
    sym_max = _function("sym_max")
    sym_not = _function("sym_not")
    sym_int = trunc = _function("sym_int")
    sym_float = _function("sym_float")
    sym_sqrt = _function("sym_sqrt")

    def round(self, ndigits: int | None = None) -> Node:
        return self._new(round(self.value, ndigits))

    def sym_sum(self, nodes: Sequence[Node]) -> Node:
        return self._new(sum(node.value for node in nodes))

    def sym_ite(self, then: Node, otherwise: Node) -> Node:
        if not (then.is_int() and otherwise.is_int()):
            return then if self.value else otherwise
        return otherwise.add(self.sym_int().mul(then.sub(otherwise)))

    def is_contiguous(self, sizes: Sequence[Node], strides: Sequence[Node]) -> Node:
        return self._new(self.numbers.is_contiguous(_values(sizes), _values(strides), None))

    def is_channels_last_contiguous_2d(
        self, sizes: Sequence[Node], strides: Sequence[Node]
    ) -> Node:
        return self._new(len(sizes) == 4 and _packed(_values(sizes), _values(strides)))

    def is_channels_last_contiguous_3d(
        self, sizes: Sequence[Node], strides: Sequence[Node]
    ) -> Node:
        return self._new(len(sizes) == 5 and _packed(_values(sizes), _values(strides)))

    def is_channels_last_strides_2d(self, sizes: Sequence[Node], strides: Sequence[Node]) -> Node:
        return self._new(len(sizes) == 4 and self._like_channels_last(sizes, strides))

    def is_channels_last_strides_3d(self, sizes: Sequence[Node], strides: Sequence[Node]) -> Node:
        return self._new(len(sizes) == 5 and self._like_channels_last(sizes, strides))

    def _like_channels_last(self, size_nodes: Sequence[Node], stride_nodes: Sequence[Node]) -> Any:
        """Whether strides grow from the channels outwards. A tie goes to the contiguous format."""
        sizes, strides = _values(size_nodes), _values(stride_nodes)
        result, least = strides[1] != 0, strides[1]
        for dim in reversed(_channels_last(len(sizes))):
            result &= (sizes[dim] != 0) & (strides[dim] >= least)
            if dim == 0:
                result &= least != strides[1]
            least = strides[dim] * self.numbers.sym_max(sizes[dim], 1)
        return result

    def is_non_overlapping_and_dense(self, sizes: Sequence[Node], strides: Sequence[Node]) -> Node:
        """Whether some order of the dimensions is contiguous. The hints suggest which."""
        lengths, steps = _values(sizes), _values(strides)
        order = list(range(len(sizes)))
        if all(stride.has_hint() for stride in strides):
            order.sort(key=lambda dim: -strides[dim].hint)
        if self._new(self.numbers.is_contiguous(lengths, steps, order)).guard_or_false():
            return self._new(True)
        # No other order works at the hints. To keep it so, guard on the order that was tried.
        if all(each.has_hint() for each in (*sizes, *strides)):
            for outer, inner in itertools.pairwise(order):
                bool(steps[outer] >= steps[inner])
        return self._new(False)

    def __repr__(self) -> str:
        return repr(self.value)

    _graph_repr = str = __repr__


class _Expression:
    """Stands where torch's Python looks for sympy: no number, and with none of torch's symbols."""

    is_number = is_Boolean = is_Symbol = False
    free_symbols: frozenset[object] = frozenset()
    args = ()

    def __init__(self, node: Node) -> None:
        self.node = node


class _ShapeEnv:
    """The two calls that torch's Python makes on a node's environment, to decide a condition."""

    @staticmethod
    def evaluate_sym_node(
        node: Node, size_oblivious: bool = False, fallback_value: bool | None = None
    ) -> bool:
        if fallback_value is None:
            return node.guard_bool()
        return node.guard_or_true() if fallback_value else node.guard_or_false()

    @staticmethod
    def _maybe_evaluate_static(expr: _Expression) -> bool | None:
        node = expr.node
        if node.statically_known_true():
            return True
        return False if node.sym_not().statically_known_true() else None


def _values(nodes: Sequence[Node]) -> list[Any]:
    return [node.value for node in nodes]


def _packed(sizes: list[Any], strides: list[Any]) -> Any:
    """Channels-last contiguity, for which torch makes no exception of an empty tensor."""
    result, expected = True, 1
    for dim in reversed(_channels_last(len(sizes))):
        result &= (sizes[dim] == 1) | (strides[dim] == expected)
        expected *= sizes[dim]
    return result


def wrap(value: Any, numbers: Numbers) -> Any:
    """`value` as a `torch.SymInt`, `torch.SymFloat` or `torch.SymBool`."""
    return _WRAPPERS[numbers.kind(value)](Node(value, numbers))


def unwrap(value: Any) -> Any:
    """The number inside what `wrap` made, or None if one of torch's own nodes is there."""
    return value.node.value if isinstance(value.node, Node) else None


def python_shape_rules() -> AbstractContextManager[Any]:
    """A context in which meta tensors use torch's Python rules; many in C++ need plain sizes."""
    from torch._dispatch.python import enable_python_dispatcher

    context: AbstractContextManager[Any] = enable_python_dispatcher()
    return context
