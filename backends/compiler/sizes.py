"""torch's symbolic sizes in symshape's terms, with the names that the user gave them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from truefold import symshape
from truefold.backends.runtime.symbols import Source
from truefold.compat.torch_internals import export
from truefold.symshape import torch_bridge


class Sizes:
    """The sizes of one program, over the symbols that a call's inputs determine.

    Args:
        program: An exported program, or what `compat` makes in its likeness of another graph.
        labels: A name for each input, from which unnamed symbols get theirs.

    Attributes:
        env: Those symbols, with their ranges and no hints.
        inputs: The example value of each input.
    """

    def __init__(self, program: Any, labels: Sequence[str]) -> None:
        self._exported = torch_bridge.from_exported(program, hints=False, guards=False)
        self.inputs = export.user_inputs(program)
        self.env = symshape.ShapeEnv()
        self._names: dict[str, str] = {}
        self._sources: dict[str, Source] = {}
        places = list(_places(self.inputs))
        given = export.dimension_names([size for _, _, size in places])
        convert, env = self._exported.convert, self._exported.env
        lines = [(i, dim, _line(convert(size), env)) for i, dim, size in places]
        found = [(line[0], Source(i, dim, *line[1:])) for i, dim, line in lines if line]
        # A size that is the symbol itself is the best source for it.
        for theirs, source in sorted(found, key=lambda pair: pair[1][2:] != (1, 0)):
            if theirs not in self._names:
                suffix = "" if source.dim is None else f"_dim{source.dim}"
                label = re.sub(r"\W+", "_", labels[source.input]).strip("_") + suffix
                name = given.get(theirs, label)
                while name in self._sources:
                    name += "_"
                self._names[theirs], self._sources[name] = name, source
                self.env.symbol(name, None, *env.ranges[theirs])

    def convert(self, value: Any) -> Any:
        """Our form of one of torch's numbers, or None if the inputs' sizes do not determine it."""
        try:
            theirs = self._exported.convert(value)
        except NotImplementedError:
            return None
        if not isinstance(data := symshape.to_json(theirs), dict):
            return theirs
        if any(name not in self._names for name in symshape.free_symbols(theirs)):
            return None
        for row in data["nodes"]:
            if row[0] == "symbol":
                row[1] = self._names[row[1]]
        return symshape.from_json(data, self.env)

    def shape(self, tensor: torch.Tensor) -> tuple[Any, ...] | None:
        """The sizes of an example tensor, or None if one of them depends on data."""
        sizes = tuple(map(self.convert, tensor.shape))
        return None if any(size is None for size in sizes) else sizes

    def to_json(self) -> dict[str, Any]:
        """What the runtime's `Symbols` is made from."""
        sources = {name: list(source) for name, source in self._sources.items()}
        return {"env": self.env.to_json(locations=False), "sources": sources}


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
