"""A program is a few lines of torch. A batch is several, in one function, on one path."""

import dataclasses
import functools
import linecache
import math
import re
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.differential.tensors import TYPES, Input


class StraightThrough(torch.autograd.Function):
    """`round`, with the identity's gradient."""

    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


def hooked(x):
    """A copy of `x` whose gradient is doubled by a hook."""
    copy = x.clone()
    if copy.requires_grad:
        copy.register_hook(lambda grad: grad * 2)
    return copy


# The names that a program's text may use.
SCOPE = {
    "__name__": __name__,
    "torch": torch,
    "F": F,
    "inf": math.inf,
    "nan": math.nan,
    "StraightThrough": StraightThrough,
    "hooked": hooked,
    **TYPES,
}

_VALUE_UNUSED = re.compile(r"_as\(\{\d\}\)|\{\d\}\.(zero_|fill_|copy_)")


@dataclass(frozen=True)
class Step:
    """`name = template.format(*operands)`.

    Attributes:
        discontinuous: The last bit of an operand, a computed float, can change the result by much.
        context: What the step runs under, such as "torch.no_grad()".
    """

    name: str
    template: str
    operands: tuple[str, ...]
    discontinuous: bool = False
    context: str = ""

    def __str__(self):
        line = f"{self.name} = {self.template.format(*self.operands)}"
        return f"with {self.context}: {line}" if self.context else line


@dataclass(frozen=True)
class Program:
    """No name in it is in any other program of its batch."""

    label: str
    inputs: tuple[Input, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]

    def pruned(self):
        """Without the steps and inputs that no output needs."""
        live, steps = set(self.outputs), []
        for step in reversed(self.steps):
            if step.name in live:
                live.update(step.operands)
                steps.insert(0, step)
        inputs = tuple(each for each in self.inputs if each.name in live)
        return Program(self.label, inputs, tuple(steps), self.outputs)

    @property
    def is_smooth(self):
        """Whether no output's value depends on a discontinuous step."""
        read = set(self.outputs)
        for step in reversed(self.steps):
            if step.name in read:
                if step.discontinuous:
                    return False
                used = _VALUE_UNUSED.sub("", step.template)
                read.update(x for at, x in enumerate(step.operands) if f"{{{at}}}" in used)
        return True

    def with_inputs(self, **changes):
        inputs = tuple(dataclasses.replace(each, **changes) for each in self.inputs)
        return dataclasses.replace(self, inputs=inputs)


@dataclass(frozen=True)
class Batch:
    """Programs that share a trace, and where they can a kernel, since those are what cost time.

    Attributes:
        path: "fuse", "lower" or "compile".
        rows: The dynamic size at each call. With several, it is traced as a symbol.
        mode: The caller's: "enable_grad", "no_grad" or "inference_mode".
        schedule: Forces this schedule, with small tiles, in place of the heuristic's choice.
        joined: Outputs of one shape are connected, so that the backend makes one kernel of them.
        traced: At most this many programs share a trace.
    """

    programs: tuple[Program, ...]
    path: str
    rows: tuple[int, ...] = (1,)
    mode: str = "enable_grad"
    tl_reduce: bool = True
    schedule: str | None = None
    joined: bool = False
    traced: int | None = None

    def of(self, programs):
        return dataclasses.replace(self, programs=tuple(programs))

    @property
    def keeps_fp32(self):
        """Whether 16-bit intermediates may go unrounded, as they do in a smooth fused function."""
        return self.path == "fuse" and all(each.is_smooth for each in self.programs)

    def __str__(self):
        flags = f"tl_reduce={self.tl_reduce}, schedule={self.schedule}"
        lines = [f"# {self.path}, {self.mode}, n in {self.rows}, {flags}"]
        for each in (each for program in self.programs for each in program.inputs):
            words = f"{each.values}, {each.layout}" + ", requires grad" * each.requires_grad
            tensor = each.make(self.rows[0], "cpu")
            shown = f" = {tensor.tolist()}" if tensor.numel() <= 8 else ""
            lines.append(f"# {each.name}: {each.dtype}{list(each.shape)}, {words}{shown}")
        return "\n".join([*lines, source(self.programs)])


def source(programs, last_lines=()):
    """One function of all the programs' inputs, which returns all their outputs."""
    arguments = ", ".join(each.name for program in programs for each in program.inputs)
    returned = ", ".join(name for program in programs for name in program.outputs)
    body = [*(str(step) for program in programs for step in program.steps), *last_lines]
    return "\n    ".join([f"def program({arguments}):", *body, f"return ({returned},)"])


def define(text):
    scope = dict(SCOPE)
    exec(_compiled(text), scope)
    return scope["program"]


@functools.lru_cache(maxsize=256)
def _compiled(text):
    path = f"<program {hash(text):x}>"
    linecache.cache[path] = (len(text), None, text.splitlines(True), path)
    return compile(text, path, "exec")
