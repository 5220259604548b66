"""Runs a block: a flat list of calls, each result dropped after its last use.

Walking the list on every call would be slower than the eager module, so it is linked once
into a straight-line function. That function's text is made of numbered names and torch's own
keywords alone. Whatever came from the file reaches it as an object, never as text.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from truefold.backends.runtime.errors import FormatError, brief, natural, text
from truefold.backends.runtime.format import aliasing
from truefold.backends.runtime.program import operators
from truefold.backends.runtime.program.operators import Operation

# {"inputs": count, "steps": [{"op", "args", "kwargs"}], "outputs": [argument]}
Block = dict[str, Any]
# Takes the table that {"slot": i} arguments read, then the inputs.
Linked = Callable[..., Sequence[Any]]

MAX_INPUTS = 1 << 16
MAX_ARGUMENTS = 1 << 19
MAX_NESTING = 32

_MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")


@dataclass(frozen=True)
class Scope:
    """What a block's names refer to.

    Attributes:
        weights: The module's tensors.
        device: The module's device.
        extra: Operations beyond the allowlist, which a backend provides.
        slots: The length of the table that is passed with each call.
        custom_operators: Those that the block may call, each as `namespace::name`.
    """

    weights: Mapping[str, torch.Tensor]
    device: torch.device
    extra: Mapping[str, Operation]
    slots: int = 0
    custom_operators: Collection[str] = ()


def link(block: Block, scope: Scope, depth: int = 0) -> Linked:
    """The function that runs `block`. A malformed block raises one of Python's own errors."""
    writer = _Writer(block, scope, depth)
    return writer.function(range(writer.inputs), range(writer.inputs, writer.end), writer.outputs)


def link_halves(block: Block, scope: Scope, last_steps: int) -> tuple[Linked, Linked]:
    """Two functions: the second takes what the first gives, and runs the block's last steps."""
    writer = _Writer(block, scope, 0)
    cut = writer.end - last_steps
    live = [value for value in range(cut) if writer.last_use[value] >= cut]
    head = writer.function(range(writer.inputs), range(writer.inputs, cut), _names(live))
    return head, writer.function(live, range(cut, writer.end), writer.outputs)


def _names(values: Iterable[int]) -> list[str]:
    return [f"v{value}" for value in values]


class _Writer:
    """Turns steps into expressions. Values are numbered: the inputs, then each step's result."""

    def __init__(self, block: Block, scope: Scope, depth: int) -> None:
        self.inputs = natural(block["inputs"])
        if self.inputs > MAX_INPUTS:
            raise FormatError(f"a block has {self.inputs} inputs, over the limit of {MAX_INPUTS}")
        self._scope, self._depth = scope, depth
        self._objects: dict[str, Any] = {}
        self._argument_count = 0
        self.last_use = list(range(self.inputs))
        self._calls = [self._call(step) for step in block["steps"]]
        self.outputs = self._arguments(block["outputs"], depth)
        self.end = len(self.last_use)

    def function(self, given: Iterable[int], made: range, results: Sequence[str]) -> Linked:
        """A function of the values `given` that runs the steps of those `made`."""
        dead: dict[int, list[int]] = {}
        for value in made:
            dead.setdefault(self.last_use[value], []).append(value)
        lines = [f"def run({', '.join(['slots', *_names(given)])}):"]
        for value in made:
            lines.append(f"    v{value} = {self._calls[value - self.inputs]}")
            if value in dead:
                lines.append(f"    del {', '.join(_names(dead[value]))}")
        lines.append(f"    return [{', '.join(results)}]")
        exec(compile("\n".join(lines), "<lowered program>", "exec"), self._objects)
        # Left among its own globals, it would keep the weights until a garbage collection.
        function: Linked = self._objects.pop("run")
        return function

    def _call(self, step: dict[str, Any]) -> str:
        name = text(step["op"])
        operation = (
            self._scope.extra.get(name)
            or operators.resolve_custom(name, self._scope.custom_operators)
            or operators.resolve(name)
        )
        arguments = self._arguments(step["args"], self._depth)
        given = step.get("kwargs", {})
        if unknown := given.keys() - set(operation.keywords):
            raise ValueError(f"{name} has no keyword {brief(min(unknown))}")
        for keyword in operation.keywords:
            if keyword in given:
                arguments.append(f"{keyword}={self._argument(given[keyword], self._depth)}")
        self.last_use.append(len(self.last_use))
        return f"{self._object(operation.call)}({', '.join(arguments)})"

    def _arguments(self, values: object, depth: int) -> list[str]:
        if not isinstance(values, list):
            raise ValueError(f"expected a list of arguments, got {brief(values)}")
        if depth > MAX_NESTING:
            raise FormatError(f"the program is nested deeper than the limit of {MAX_NESTING}")
        self._argument_count += len(values)
        if self._argument_count > MAX_ARGUMENTS:
            raise FormatError(f"a block has more arguments than the limit of {MAX_ARGUMENTS}")
        return [self._argument(value, depth) for value in values]

    def _argument(self, value: Any, depth: int) -> str:
        if isinstance(value, list):
            if all(type(item) is int for item in value):
                return self._object(value)
            return f"[{', '.join(self._arguments(value, depth + 1))}]"
        if value is None or isinstance(value, int | float | str):
            return self._object(value)
        ((kind, content),) = value.items()
        if kind == "value":
            if natural(content) >= len(self.last_use):
                raise ValueError(f"value {content} is used before it is made")
            self.last_use[content] = len(self.last_use)
            return f"v{content:d}"
        if kind == "slot":
            if natural(content) >= self._scope.slots:
                raise ValueError(f"there is no slot {content}")
            return f"slots[{content:d}]"
        return self._object(self._constant(kind, content, depth))

    def _constant(self, kind: str, content: Any, depth: int) -> object:
        match kind, content:
            case "weight", str():
                if not isinstance(weight := self._scope.weights[content], torch.Tensor):
                    raise ValueError(f"the weight {brief(content)} is not a tensor")
                return weight
            case "dtype", str():
                return aliasing.dtype_named(content)
            case "device", "module" | "cpu":
                return self._scope.device if content == "module" else torch.device("cpu")
            case "layout", "strided":
                return torch.strided
            case "memory_format", str() if content in _MEMORY_FORMATS:
                return getattr(torch, content)
            case "complex", [real, imaginary]:
                return complex(real, imaginary)
            case "block", dict():
                return link(content, self._scope, depth + 1)
        raise ValueError(f"{brief({kind: content})} is not an argument")

    def _object(self, value: object) -> str:
        name = f"c{len(self._objects)}"
        self._objects[name] = value
        return name
