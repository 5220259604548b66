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

from truefold.kernelgen.emit.expanding import Expander, Flags
from truefold.kernelgen.ir.expression import Node, node, walk
from truefold.kernelgen.ir.opcodes import STRUCTURAL, Op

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

# An operator between two operands.
_INFIX = re.compile(r"\{0\} \S+ \S+")
# An operand that an operator or a `.` applies to, and one that is a whole argument of a call.
_SLOT = re.compile(r"(?<=[(\[ ])\{(\d)\}(?=[,)\]])|\{(\d)\}")
_RESERVED = ("float", "libdevice", "range", "tl", "triton")
_HINTS = {
    Op.SUB: "gap",
    Op.MUL: "product",
    Op.ADD: "sum",
    Op.WHERE: "choice",
    Op.FAST_EXP: "exp",
    Op.FLUSHED_EXP2: "exp",
}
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
    return node(Op.VARIABLE, (), dtype, (text, shape))


def shape_of(value: Node) -> Shape:
    shape = Shape()
    for each in walk([value]):
        if each.op is Op.VARIABLE:
            shape |= each.detail[1]
    return shape


def identifier(text: str) -> str:
    """`text` cut down to a safe name. It may come from a user."""
    safe = re.sub(r"[^a-zA-Z0-9]+", "_", text).strip("_")[:40]
    usable = safe.isidentifier() and not keyword.iskeyword(safe) and safe not in _RESERVED
    return safe if usable else f"k_{safe}"


class Writer:
    """The body of one function. An expression used once is written where it is used."""

    def __init__(self, flags: Flags) -> None:
        self.lines: list[str] = []
        self._expand = Expander(flags)
        self._counts = collections.Counter[str]()
        self._taken = set(_RESERVED)
        self._scopes = collections.ChainMap[Node, str]()

    def fresh(self, hint: str) -> str:
        """A name that nothing has yet."""
        text = hint
        while text in self._taken:
            self._counts[hint] += 1
            text = f"{hint}_{self._counts[hint] + 1}"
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
        with self.block(f"for {counter} in range({', '.join(self.texts([start, stop]))}):"):
            yield name(counter, torch.int32, Shape())

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        """The lines under `header`, whose variables are not seen after them."""
        self.line(header)
        self._scopes = self._scopes.new_child()
        yield
        self._scopes = self._scopes.parents

    @contextlib.contextmanager
    def loop_while(self, flag: Node) -> Iterator[None]:
        """A loop that runs until it sets the integer variable `flag` to zero."""
        with self.block(f"while {self.text(flag)} != 0:"):
            yield

    def once(self, hint: str, text: str, dtype: torch.dtype, shape: Shape) -> Node:
        """`let`, unless a variable in scope holds the same `text`."""
        key = name(text, dtype, shape)
        if key not in self._scopes:
            self._scopes[key] = self._variable(hint, text)
        return name(self._scopes[key], dtype, shape)

    def keep(self, hint: str, value: Node) -> Node:
        """`value` in a variable, unless it is in one already, or constant."""
        value = self._expand(value)
        if value.op in (Op.VARIABLE, Op.CONST):
            return value
        if value not in self._scopes:
            self._scopes[value] = self._variable(hint, self.text(value))
        return name(self._scopes[value], value.dtype, shape_of(value))

    def tensor(self, value: Node) -> str:
        """Like `text`, but never a bare Python number, and safe to put a `.` after."""
        value = self._expand(value)
        text = self.text(value)
        return (
            self._variable("constant", text) if _is_literal(value) else self._operand(value, text)
        )

    def text(self, value: Node) -> str:
        return self.texts([value])[0]

    def texts(self, values: Sequence[Node]) -> list[str]:
        """An expression for each value, after the lines that they need."""
        values = [self._expand(value) for value in values]
        order = walk(values, lambda each: each not in self._scopes)
        uses = collections.Counter(values)
        for each in order:
            if each not in self._scopes:
                uses.update(each.args)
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
        if value.op is Op.VARIABLE:
            return str(value.detail[0])
        if value.op is Op.CONST:
            return self._constant(value)
        template = str(self._expand.form(value))
        # A Python number can stand on the right of an operator, or as a choice of `where`.
        takes_literals = _INFIX.fullmatch(template) or value.op is Op.WHERE
        texts = [
            self._variable("constant", text)
            if _is_literal(arg) and not (position and takes_literals)
            else text
            for position, (arg, text) in enumerate(zip(value.args, texts, strict=True))
        ]

        def fill(slot: re.Match[str]) -> str:
            at = int(slot[1] or slot[2])
            return texts[at] if slot[1] else self._operand(value.args[at], texts[at])

        detail = TYPES[value.detail][1] if value.detail in TYPES else ""
        return _SLOT.sub(fill, template).format(type=TYPES[value.dtype][1], detail=detail)

    def _operand(self, value: Node, text: str) -> str:
        plain = value.op in STRUCTURAL or text.isidentifier()
        return text if plain or not _INFIX.fullmatch(str(self._expand.form(value))) else f"({text})"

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
    if value.op is not Op.CONST:
        return False
    if value.dtype is torch.float32:
        return _is_plain_fp32(ctypes.c_float(value.value).value)
    return value.dtype is torch.int32


def literal(number: float) -> str:
    return repr(number) if math.isfinite(number) else f'float("{number}")'


def _hint(value: Node) -> str:
    if value.dtype is torch.bool:
        return "test"
    return _HINTS.get(value.op, "value")
