"""torch's symbolic sizes in symshape's terms, with the names that the user gave them."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from truefold import symshape
from truefold.backends.runtime.program.symbols import Source
from truefold.compat.torch_internals.graphs import export
from truefold.symshape import torch_bridge

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_TYPICAL = 64


class Sizes:
    """The sizes of one graph, over the symbols that a call's inputs determine.

    Args:
        traced: torch's symbols, with their ranges and guards.
        inputs: The example value of each input.
        labels: A name for each input, from which unnamed symbols get theirs.

    Attributes:
        env: Those symbols, with their ranges and guards, and no hints.
        inputs: The example value of each input.
    """

    def __init__(
        self, traced: torch_bridge.TracedSizes, inputs: Sequence[Any], labels: Sequence[str]
    ) -> None:
        self._traced, self.inputs = traced, inputs
        self._converted: dict[object, Any] = {}
        self._names: dict[str, str] = {}
        self._sources: dict[str, Source] = {}
        places = list(_places(self.inputs))
        given = export.dimension_names([size for _, _, size in places])
        convert, env = self._traced.convert, self._traced.env
        lines = [(i, dim, _line(convert(size), env)) for i, dim, size in places]
        found = [(line[0], Source(i, dim, *line[1:])) for i, dim, line in lines if line]
        # A size that is the symbol itself is the best source for it.
        for theirs, source in sorted(found, key=lambda pair: pair[1][2:] != (1, 0)):
            twins = [other for other in self._names if given.get(other, "") == given.get(theirs)]
            if twins:  # With a range of 1 to 2, export leaves one `Dim` as unrelated symbols.
                self._names[theirs] = self._names[twins[0]]
            elif theirs not in self._names:
                suffix = "" if source.dim is None else f"_dim{source.dim}"
                label = re.sub(r"\W+", "_", labels[source.input]).strip("_") + suffix
                name = given.get(theirs, label)
                while name in self._sources:
                    name += "_"
                self._names[theirs], self._sources[name] = name, source

        data = env.to_json(locations=False)
        known = [row for row in data["symbols"] if row[0] in self._names]
        ours = {self._names[name]: rest for name, *rest in known}
        data["symbols"] = [[name, *rest] for name, rest in ours.items()]
        if not self._rename(data["nodes"]):
            raise NotImplementedError("export assumed something of a size that no input gives")
        self.env = symshape.ShapeEnv.from_json(data)

    def convert(self, value: Any) -> Any:
        """Our form of one of torch's numbers, or None if the inputs' sizes do not determine it."""
        if isinstance(value, int | float):
            return value
        key = export.size_key(value)
        if key not in self._converted:
            self._converted[key] = self._convert(value)
        return self._converted[key]

    def _convert(self, value: Any) -> Any:
        try:
            data = symshape.to_json(self._traced.convert(value))
        except NotImplementedError:
            return None
        if isinstance(data, dict) and not self._rename(data["nodes"]):
            return None
        return symshape.from_json(data, self.env)

    def of(self, argument: Any) -> Any:
        """`convert` for a node's argument: a number, or the node that computes one."""
        value = argument.meta.get("val") if isinstance(argument, torch.fx.Node) else argument
        return self.convert(value) if isinstance(value, _NUMBERS) else None

    def typical(self, number: Any) -> Any:
        """One of our numbers at middling sizes. That is for estimates, which need not be right."""
        values = {
            name: min(max(_TYPICAL, low or 0), math.inf if high is None else high)
            for name, (low, high) in self.env.ranges.items()
        }
        return symshape.evaluate(number, values)  # type: ignore[arg-type]

    def dim_order(self, strides: Sequence[Any]) -> list[int]:
        """The dims of a tensor with these strides of ours, from the outermost to the innermost."""
        if any(stride is None or not self.typical(stride) for stride in strides):
            return list(range(len(strides)))
        return sorted(range(len(strides)), key=lambda dim: -self.typical(strides[dim]))

    def shape(self, tensor: torch.Tensor) -> tuple[Any, ...] | None:
        """The sizes of an example tensor, or None if one of them depends on data."""
        sizes = tuple(map(self.convert, tensor.shape))
        return None if any(size is None for size in sizes) else sizes

    def to_json(self) -> dict[str, Any]:
        """What the runtime's `Symbols` is made from."""
        sources = {name: list(source) for name, source in self._sources.items()}
        return {"env": self.env.to_json(locations=False), "sources": sources}

    def _rename(self, nodes: list[list[Any]]) -> bool:
        """Gives the symbols in symshape's JSON our names. False if one of them has none."""
        symbols = [row for row in nodes if row[0] == "symbol"]
        for row in symbols:
            row[1] = self._names.get(row[1])
        return all(row[1] for row in symbols)


def _places(inputs: Sequence[Any]) -> Iterator[tuple[int, int | None, Any]]:
    for index, value in enumerate(inputs):
        if isinstance(value, torch.Tensor):
            yield from ((index, dim, size) for dim, size in enumerate(value.shape))
        elif isinstance(value, torch.SymInt):
            yield index, None, value


def _line(size: Any, env: symshape.ShapeEnv) -> tuple[str, int, int] | None:
    """The symbol, scale and offset, if `size` is `scale*symbol + offset`."""
    names = symshape.free_symbols(size)
    if len(names) != 1:
        return None
    (name,) = names
    low, high = env.ranges[name]
    start = low or 0
    values = [symshape.evaluate(size, {name: x}) for x in (start, start + (start != high))]
    scale = (values[1] - values[0]) or 1
    offset = size - scale * env.symbols[name]
    return (name, scale, offset) if isinstance(offset, int) else None
