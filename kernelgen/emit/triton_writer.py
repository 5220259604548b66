"""Writes pointwise expressions as lines of Triton that every version from 2.0.0 reads alike."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import keyword
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from truefold.kernelgen.ir.expression import Node, node, walk

# For each torch type, its name in a signature and in a kernel's body.
TYPES = {
    torch.bool: ("u8", "tl.uint8"),
    torch.uint8: ("u8", "tl.uint8"),
    torch.int8: ("i8", "tl.int8"),
    torch.int16: ("i16", "tl.int16"),
    torch.int32: ("i32", "tl.int32"),
    torch.int64: ("i64", "tl.int64"),
    torch.float16: ("fp16", "tl.float16"),
    torch.bfloat16: ("bf16", "tl.bfloat16"),
    torch.float32: ("fp32", "tl.float32"),
    torch.float64: ("fp64", "tl.float64"),
}

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
    "fast_div": "/",  # Within 2 ulps in fp32.
    "quotient": "//",  # Both of these round toward zero.
    "rest": "%",
}
_CALLS = {
    "where": "tl.where",
    "max": "tl.maximum",
    "min": "tl.minimum",
    "fast_exp": "tl.exp",
    "div": "libdevice.div_rn",
    "rounded_mul": "libdevice.mul_rn",
    "sqrt": "libdevice.sqrt_rn",
    "root": "libdevice.sqrt_rn",  # Differs in its gradient, which is 0 at 0, as a norm's is.
}
LIBDEVICE = frozenset(
    [
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atan2",
        "atanh",
        "ceil",
        "cos",
        "cosh",
        "erf",
        "erfc",
        "exp",
        "exp2",
        "expm1",
        "floor",
        "fmod",
        "log",
        "log10",
        "log1p",
        "log2",
        "pow",
        "rint",
        "rsqrt",
        "sin",
        "sinh",
        "tan",
        "tanh",
        "trunc",
    ]
)

_RESERVED = ("float", "libdevice", "range", "tl", "triton")
_LONGEST_INLINE = 60
_SMALLEST_NORMAL_FP32 = 2.0**-126


class Shape(NamedTuple):
    """How many rows and lanes a block has. 1 is a value that is the same for all of them."""

    rows: int = 1
    lanes: int = 1

    def __or__(self, other: Shape) -> Shape:
        return Shape(max(self.rows, other.rows), max(self.lanes, other.lanes))


def name(text: str, dtype: torch.dtype, shape: Shape) -> Node:
    """A variable of the kernel, as a leaf of further expressions."""
    return node("name", (), dtype, (text, shape))


def shape_of(value: Node) -> Shape:
    shape = Shape()
    for each in walk([value]):
        if each.op == "name":
            shape |= each.detail[1]
    return shape


def identifier(text: str) -> str:
    """`text` cut down to a safe name. It may come from a user."""
    safe = re.sub(r"[^a-zA-Z0-9]+", "_", text).strip("_")[:40]
    usable = safe.isidentifier() and not keyword.iskeyword(safe) and safe not in _RESERVED
    return safe if usable else f"k_{safe}"


class Writer:
    """The body of one function. An expression used once is written where it is used."""

    def __init__(self, propagate_nan: bool) -> None:
        self.lines: list[str] = []
        self._propagate_nan = propagate_nan
        self._taken = set(_RESERVED)
        self._scopes = collections.ChainMap[Node, str]()

    def fresh(self, hint: str) -> str:
        """A name that nothing has yet."""
        candidates = (f"{hint}_{n}" if n > 1 else hint for n in range(1, len(self._taken) + 2))
        text = next(each for each in candidates if each not in self._taken)
        self._taken.add(text)
        return text

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._scopes.maps) + text)

    def let(self, hint: str, text: str, dtype: torch.dtype, shape: Shape) -> Node:
        """A new variable that holds `text`."""
        variable = self.fresh(hint)
        self.line(f"{variable} = {text}")
        return name(variable, dtype, shape)

    @contextlib.contextmanager
    def loop(self, hint: str, start: Node, stop: Node) -> Iterator[Node]:
        """A `for` loop, whose counter is 32 bits wide on every Triton."""
        counter = self.fresh(hint)
        self.line(f"for {counter} in range({', '.join(self.texts([start, stop]))}):")
        self._scopes = self._scopes.new_child()
        yield name(counter, torch.int32, Shape())
        self._scopes = self._scopes.parents

    def keep(self, hint: str, value: Node) -> Node:
        """`value` in a variable, unless it is in one already, or constant."""
        if value.op in ("name", "const"):
            return value
        if value not in self._scopes:
            self._scopes[value] = self._variable(hint, self.text(value))
        return name(self._scopes[value], value.dtype, shape_of(value))

    def tensor(self, value: Node) -> str:
        """Like `text`, but never a bare Python number, and safe to put a `.` after."""
        text = self.text(value)
        return self._variable("constant", text) if _is_literal(value) else _operand(value, text)

    def text(self, value: Node) -> str:
        return self.texts([value])[0]

    def texts(self, values: Sequence[Node]) -> list[str]:
        """An expression for each value, after the lines that they need."""
        order = walk(values, lambda each: each not in self._scopes)
        uses = collections.Counter(values)
        for each in order:
            if each not in self._scopes:
                # These are spelled with each operand more than once.
                uses.update(each.args * (2 if each.op in ("maximum", "minimum", "abs") else 1))
        written: dict[Node, str] = {}
        for each in order:
            text = self._scopes.get(each) or self._spell(each, [written[a] for a in each.args])
            shared = uses[each] > 1 or (len(text) > _LONGEST_INLINE and each not in values)
            if shared and each.args and not text.isidentifier():
                text = self._scopes[each] = self._variable(_hint(each), text)
            written[each] = text
        return [written[value] for value in values]

    def _variable(self, hint: str, text: str) -> str:
        variable = self.fresh(hint)
        self.line(f"{variable} = {text}")
        return variable

    def _spell(self, value: Node, texts: list[str]) -> str:
        op, kind = value.op, TYPES[value.dtype][1]
        if op == "name":
            return str(value.detail[0])
        if op == "const":
            return self._constant(value)
        # A Python number can stand on the right of an operator, or as a choice of `where`.
        args = [
            self._variable("constant", text)
            if _is_literal(arg) and not (position and (op in _INFIX or op == "where"))
            else text
            for position, (arg, text) in enumerate(zip(value.args, texts, strict=True))
        ]
        operands = [_operand(arg, text) for arg, text in zip(value.args, args, strict=True)]
        if op == "not":
            return f"{operands[0]} == 0"
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(operands)
        if op == "cast":
            return f"{operands[0]}.to({kind})"
        if op == "bitcast":
            return f"{operands[0]}.to({kind}, bitcast=True)"
        if op == "round":
            return f"{operands[0]}.to({TYPES[value.detail][1]}).to({kind})"
        if op == "abs":
            if value.is_float:
                return f"libdevice.abs({args[0]})"
            return f"tl.where({operands[0]} < 0, 0 - {operands[0]}, {args[0]})"
        if op in ("maximum", "minimum"):
            return self._keeping_nan(op, value.is_float, *args)
        if op in LIBDEVICE or (op == "fast_exp" and value.dtype is torch.float64):
            return f"libdevice.{op.removeprefix('fast_')}({', '.join(args)})"
        return f"{_CALLS[op]}({', '.join(args)})"

    def _keeping_nan(self, op: str, is_float: bool, a: str, b: str) -> str:
        if not is_float:
            return f"tl.{op}({a}, {b})"
        if self._propagate_nan:
            return f"tl.{op}({a}, {b}, propagate_nan=tl.PropagateNan.ALL)"
        return f"tl.where(({a} {'>' if op == 'maximum' else '<'} {b}) | ({a} != {a}), {a}, {b})"

    def _constant(self, value: Node) -> str:
        number, kind = value.value, TYPES[value.dtype][1]
        if value.dtype is torch.float32:
            number = ctypes.c_float(number).value
        if _is_literal(value):
            return literal(number)
        if value.dtype is torch.bool:
            text = f"{self._variable('constant', str(int(number)))} != 0"
        elif not value.is_float or _is_plain_fp32(number):
            text = f"{self._variable('constant', literal(number))}.to({kind})"
        else:
            # Triton rounds a literal to fp32, and drops the sign of a zero.
            codes, bits = ("fi", "tl.int32") if value.dtype is torch.float32 else ("dq", "tl.int64")
            (pattern,) = struct.unpack(codes[1], struct.pack(codes[0], number))
            variable = self.fresh("bits")
            self.line(f"{variable} = {pattern}  # {number!r}")
            text = f"{variable}.to({bits}).to({kind}, bitcast=True)"
        self._scopes[value] = self._variable("constant", text)
        return self._scopes[value]


def _is_plain_fp32(number: float) -> bool:
    if number == 0:
        return math.copysign(1, number) > 0
    exact = ctypes.c_float(number).value == number
    return math.isnan(number) or (exact and abs(number) >= _SMALLEST_NORMAL_FP32)


def _is_literal(value: Node) -> bool:
    """Whether a bare Python number has the type and the value of `value`."""
    if value.op != "const":
        return False
    if value.dtype is torch.float32:
        return _is_plain_fp32(ctypes.c_float(value.value).value)
    return value.dtype is torch.int32


def literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def _operand(value: Node, text: str) -> str:
    infix = value.op in _INFIX or value.op == "not"
    return f"({text})" if infix and not text.isidentifier() else text


def _hint(value: Node) -> str:
    if value.dtype is torch.bool:
        return "test"
    hints = {"sub": "gap", "mul": "product", "add": "sum", "where": "choice", "fast_exp": "exp"}
    return hints.get(value.op, "value")
