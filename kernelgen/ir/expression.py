"""The one representation under every kernel: a graph of operations on single elements.

A node knows no sizes. Equal nodes are the same object, so a graph is cheap to hash, and a
shared subexpression is computed once.
"""

from __future__ import annotations

import math
import operator
import struct
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Union

import torch

from truefold.kernelgen.ir.opcodes import Op

Number = bool | int | float
Value = Union["Node", Number]

# Kernels compute in five types. Old Tritons abort on, or silently misround, the narrow ones.
COMPUTE_TYPES = {
    torch.bool: torch.bool,
    torch.uint8: torch.int32,
    torch.int8: torch.int32,
    torch.int16: torch.int32,
    torch.int32: torch.int32,
    torch.int64: torch.int64,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}

_COMPARISONS: dict[Op, Callable[[Any, Any], bool]] = {
    op: getattr(operator, op.name.lower()) for op in (Op.LT, Op.LE, Op.GT, Op.GE, Op.EQ, Op.NE)
}
_PREDICATES = {*_COMPARISONS, Op.ISNAN, Op.ISINF}
# Each of these gives one of its operands.
_CHOOSING = {Op.WHERE, Op.MAXIMUM, Op.MINIMUM, Op.RELU, Op.DETACH, Op.OPAQUE}
# The operand that leaves the other as it is, but for the sign of a zero.
_NEUTRAL = {Op.ADD: 0, Op.SUB: 0, Op.MUL: 1, Op.OR: 0}


class Node:
    """An operation on `args`, or a leaf. `detail` is what else the operation needs to know."""

    __slots__ = ("__weakref__", "args", "detail", "dtype", "op")
    op: Op
    args: tuple[Node, ...]
    dtype: torch.dtype
    detail: Any

    def __add__(self, other: Value) -> Node:
        return apply(Op.ADD, self, other)

    def __sub__(self, other: Value) -> Node:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Value) -> Node:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Value) -> Node:
        return apply(Op.MUL, self, other)

    def __truediv__(self, other: Value) -> Node:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Value) -> Node:
        return apply(Op.DIV, other, self)

    def __neg__(self) -> Node:
        return self * -1  # Triton's `-x` is `0 - x`, which loses the sign of a zero.

    def __and__(self, other: Value) -> Node:
        return apply(Op.AND, self, other)

    def __or__(self, other: Value) -> Node:
        return apply(Op.OR, self, other)

    def __invert__(self) -> Node:
        return apply(Op.NOT, self)

    def __lt__(self, other: Value) -> Node:
        return apply(Op.LT, self, other)

    def __le__(self, other: Value) -> Node:
        return apply(Op.LE, self, other)

    def __gt__(self, other: Value) -> Node:
        return apply(Op.GT, self, other)

    def __ge__(self, other: Value) -> Node:
        return apply(Op.GE, self, other)

    def eq(self, other: Value) -> Node:
        return apply(Op.EQ, self, other)

    def ne(self, other: Value) -> Node:
        return apply(Op.NE, self, other)

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    @property
    def value(self) -> Number:
        """A constant's value."""
        return struct.unpack("d", self.detail)[0] if self.is_float else self.detail  # type: ignore[no-any-return]


_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_interning = threading.Lock()
# Remembered, so that a long chain of additions is not walked again at each link.
_settled_sums: weakref.WeakSet[Node] = weakref.WeakSet()


def node(op: Op, args: Iterable[Node], dtype: torch.dtype, detail: Hashable = None) -> Node:
    """The node with exactly these parts."""
    key = (op, tuple(args), dtype, detail)
    with _interning:
        found = _interned.get(key)
        if found is None:
            found = _interned[key] = Node()
            found.op, found.args, found.dtype, found.detail = key
    return found


def const(value: Number, dtype: torch.dtype) -> Node:
    """A constant that is written into the source."""
    if dtype.is_floating_point:
        # By its bits, since NaN differs from itself and -0.0 equals 0.0.
        return node(Op.CONST, (), dtype, struct.pack("d", value))
    return node(Op.CONST, (), dtype, bool(value) if dtype is torch.bool else int(value))


def group(members: Iterable[Node]) -> Node:
    """Several values of one type, treated as one."""
    members = tuple(members)
    return node(Op.GROUP, members, members[0].dtype)


def placeholder(dtype: torch.dtype, label: Hashable = None) -> Node:
    """A leaf that `substitute` will replace."""
    return node(Op.PLACEHOLDER, (), dtype, label)


def apply(op: Op, *values: Value, detail: Hashable = None) -> Node:
    """`op` on operands of one type. A Python number takes the type of the nodes beside it."""
    dtype = next(value.dtype for value in values if isinstance(value, Node))
    args = _nodes(op, values, dtype)
    return rebuild(op, args, torch.bool if op in _PREDICATES else dtype, detail)


def where(condition: Node, a: Value, b: Value) -> Node:
    """`a` where `condition` holds, and `b` elsewhere. At least one of them is a node."""
    dtype = next(value.dtype for value in (a, b) if isinstance(value, Node))
    return rebuild(Op.WHERE, (condition, *_nodes(Op.WHERE, (a, b), dtype)), dtype)


def is_nan(x: Node) -> Node:
    return x.ne(x) if x.is_float else const(False, torch.bool)


def is_inf(x: Node) -> Node:
    return apply(Op.ABS, x).eq(torch.inf) if x.is_float else const(False, torch.bool)


def is_finite(x: Node) -> Node:
    return apply(Op.ABS, x) < torch.inf if x.is_float else const(True, torch.bool)


def cast(x: Node, dtype: torch.dtype) -> Node:
    """`x` in the type in which `dtype` is computed, and not rounded to `dtype` itself."""
    dtype = COMPUTE_TYPES[dtype]
    if x.dtype is dtype:
        return x
    if dtype is torch.bool:
        return x.ne(0)
    if x.dtype is torch.bool:
        return where(x, const(1, dtype), 0)
    if x.op is Op.CONST and not x.is_float:
        return const(x.value, dtype)
    return rebuild(Op.CAST, (x,), dtype, dtype)


def convert(x: Node, dtype: torch.dtype) -> Node:
    """`x.to(dtype)` as torch computes it: rounded, or wrapped, to what `dtype` can hold."""
    x = cast(x, dtype)
    return x if x.dtype is dtype or fits(x, dtype) else rebuild(Op.NARROW, (x,), x.dtype, dtype)


def fits(x: Node, dtype: torch.dtype) -> bool:
    """Whether `x` plainly holds nothing but values of `dtype`."""
    pending, seen = [x], set[Node]()
    while pending:
        each = pending.pop()
        if each.op in _CHOOSING or (each.is_float and each.op in (Op.NEG, Op.ABS)):
            fresh = set(each.args[each.op is Op.WHERE :]) - seen
            seen |= fresh
            pending += fresh
        elif each.op is Op.CONST:
            if each.value not in (0, 1) and math.isfinite(each.value):
                return False
        elif each.op is Op.LOAD:
            if each.detail.dtype is not dtype:
                return False
        elif each.op is not Op.NARROW or each.detail is not dtype:
            return False
    return True


def bitcast(x: Node, dtype: torch.dtype) -> Node:
    """The bits of `x`, read as another type of the same width."""
    return x if x.dtype is dtype else rebuild(Op.BITCAST, (x,), dtype, dtype)


def settled(x: Node) -> Node:
    """`x`, with the products that it ends in rounded, so that it has one value wherever it is used.

    Otherwise `a * b - peak` becomes one fused instruction, whose `a * b` is not quite the one of
    which `peak` is the largest. For large values the difference overflows `exp`.
    """

    def is_open_sum(each: Node) -> bool:
        return each.is_float and each.op in (Op.ADD, Op.SUB) and each not in _settled_sums

    terms = walk([x], is_open_sum)
    products = [each for each in terms if each.is_float and each.op is Op.MUL]
    products = [each for each in products if each.args[1] is not const(-1, each.dtype)]  # Exact.
    done = {each: node(Op.ROUNDED_MUL, each.args, each.dtype) for each in products}
    for each in list(filter(is_open_sum, terms)):
        done[each] = node(each.op, (done.get(arg, arg) for arg in each.args), each.dtype)
        _settled_sums.add(done[each])
    return done.get(x, x)


def rebuild(op: Op, args: Iterable[Node], dtype: torch.dtype, detail: Hashable = None) -> Node:
    """Like `node`, but mapped over groups, and simplified where an operand is constant."""
    args = tuple(args)
    for arg in args:
        if arg.op is Op.GROUP:
            columns = [a.args if a.op is Op.GROUP else (a,) * len(arg.args) for a in args]
            return group(rebuild(op, each, dtype, detail) for each in zip(*columns, strict=True))
    return _simplified(op, args) or node(op, args, dtype, detail)


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """Every node under `roots`, after its arguments. Those of a node not entered are left out."""
    seen: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, expanded = stack.pop()
        if current in seen:
            continue
        if expanded or not enter(current):
            seen[current] = None
        else:
            stack.append((current, True))
            stack.extend((arg, False) for arg in reversed(current.args))
    return list(seen)


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`roots`, with some of the nodes under them replaced."""
    roots, done = list(roots), dict(replacements)
    for each in walk(roots, lambda n: n not in replacements):
        if each not in done:
            done[each] = rebuild(each.op, (done[a] for a in each.args), each.dtype, each.detail)
    return [done[root] for root in roots]


def _nodes(op: Op, values: Iterable[Value], dtype: torch.dtype) -> tuple[Node, ...]:
    args = tuple(value if isinstance(value, Node) else const(value, dtype) for value in values)
    if any(arg.dtype is not dtype for arg in args):
        raise TypeError(f"{op.name} of mixed types: {[arg.dtype for arg in args]}")
    return args


def _simplified(op: Op, args: tuple[Node, ...]) -> Node | None:
    known = [arg.value if arg.op is Op.CONST else None for arg in args]
    if op is Op.WHERE:
        if known[0] is not None or args[1] is args[2]:
            return args[1] if known[0] else args[2]
    elif op in _COMPARISONS and None not in known:
        return const(_COMPARISONS[op](*known), torch.bool)
    elif op is Op.NOT and known[0] is not None and args[0].dtype is torch.bool:
        return const(not known[0], torch.bool)
    elif op in (Op.MUL, Op.ROUNDED_MUL) and args[0] is args[1] and known[0] == 0:
        return const(0, args[0].dtype)
    elif op is Op.NARROW and known[0] == 0:
        return args[0]
    elif op in _NEUTRAL:
        if known[1] == _NEUTRAL[op]:
            return args[0]
        if known[0] == _NEUTRAL[op] and op is not Op.SUB:
            return args[1]
    elif op is Op.AND and args[0].dtype is torch.bool:
        for fixed, other in (args, args[::-1]):
            if fixed.op is Op.CONST:
                return other if fixed.value else fixed
    return None
