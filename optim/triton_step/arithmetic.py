"""A rule's program as Triton statements: those for a tensor's scalars, and those for a block."""

from __future__ import annotations

import struct

import torch

from truefold.optim.rules.forms import FORMS
from truefold.optim.rules.ops import Level, Value
from truefold.optim.rules.program import Program, is_neutral
from truefold.optim.triton_step.skeleton import indent, type_of


class Arithmetic:
    """The text of one program.

    It expects a scalar input in `h_NAME`, in fp64 if it is the group's, and a tensor's elements
    in `NAME_in`. `zero` is an fp64, and `one` has the type of the arithmetic.

    Attributes:
        helpers: Functions that the statements call.
        scalar_lines: They run once in each program.
        shared: The variables that `element_lines` take from those.
        element_lines: They run for each block.
        outputs: The variable to store in each tensor.
    """

    def __init__(self, program: Program, math: torch.dtype, fast_approx: bool) -> None:
        self._fast_approx = fast_approx and math == torch.float32
        self._math = type_of(math)
        self._names: dict[Value, str] = {}
        self.helpers = ""
        self.scalar_lines: list[str] = []
        self.shared = ["one"]
        self.element_lines: list[str] = []

        corrections = [value for value in program.scalars if value.op == "bias_correction"]
        for value in program.scalars:
            if value.level == Level.GROUP:
                self._write(value, self.scalar_lines)
        if corrections:
            self._write_corrections(corrections)
        for value in program.scalars:
            if value not in self._names:
                self._write(value, self.scalar_lines)
        for value in program.elements:
            self._write(value, self.element_lines)
        self.outputs = {name: self._names[value] for name, value in program.outputs.items()}

    def _write(self, value: Value, lines: list[str]) -> None:
        if value.op == "input":
            is_tensor = value.level == Level.ELEMENT
            self._names[value] = f"{value.detail}_in" if is_tensor else f"h_{value.detail}"
            return
        if value.op == "constant":
            text = _constant(float(value.detail))
        else:
            text = self._operand(value.args[0], value.level)
            if not is_neutral(value, value.args[-1].detail):
                operands = [self._operand(arg, value.level) for arg in value.args]
                forms = FORMS[value.op]
                is_fast = self._fast_approx and value.level == Level.ELEMENT
                text = ((is_fast and forms.fast_approx) or forms.triton).format(*operands)
        lines.append(f"{self._name(value)} = {text}")

    def _name(self, value: Value) -> str:
        return self._names.setdefault(value, f"t{len(self._names)}")

    def _operand(self, value: Value, level: Level) -> str:
        """`value` as an operation at `level` reads it."""
        name = self._names[value]
        if value.level == level:
            return name
        if level == Level.TENSOR:
            return name if value.is_bool else f"{name}.to({self._math})"
        shared = f"shared_{name}"
        if shared not in self.shared:
            self.shared.append(shared)
            kind = "tl.int32" if value.is_bool else self._math
            self.scalar_lines.append(f"{shared} = {name}.to({kind})")
        return f"({shared} != 0)" if value.is_bool else shared

    def _write_corrections(self, corrections: list[Value]) -> None:
        # Differences from 1 are taken in fp64, as torch takes them in Python.
        rates = [f"(1 - {self._names[each.args[0]]}).to({self._math})" for each in corrections]
        names = ", ".join(map(self._name, corrections))
        self.scalar_lines.append(f"{names} = bias_corrections({', '.join(rates)}, step)")

        def for_each(template: str) -> list[str]:
            return [template.format(index) for index in range(len(corrections))]

        add = "total{0} = tl.where((bits & 1) == 1, total{0} + rate{0} * (1 - total{0}), total{0})"
        self.helpers = f"""
@triton.jit
def bias_corrections({", ".join(for_each("rate{0}"))}, step):
    # 1 - (1 - rate) ** step, by squaring. Kept as a distance from 1, it never cancels.
{indent(for_each("total{0} = rate{0} * 0"), 1)}
    bits = step.to(tl.int32)
    while bits > 0:
{indent(for_each(add), 2)}
{indent(for_each("rate{0} = rate{0} * (2 - rate{0})"), 2)}
        bits = bits >> 1
    return {", ".join(for_each("total{0}"))}
"""


def _constant(number: float) -> str:
    if number.is_integer() and abs(number) <= 2**24:
        return f"zero + {int(number)}"
    # Triton 2.0.0 rounds a float literal to fp32.
    (bits,) = struct.unpack("q", struct.pack("d", number))
    return f"(zero.to(tl.int64) + {bits}).to(tl.float64, bitcast=True)  # {number}"
