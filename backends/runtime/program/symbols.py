"""A method's symbolic sizes, and how to read their values off a call's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from truefold import symshape
from truefold.backends.runtime.errors import brief, natural


class Source(NamedTuple):
    """An input's size at `dim`, or with no `dim` the input itself, is `scale*symbol + offset`."""

    input: int
    dim: int | None
    scale: int
    offset: int

    def read(self, inputs: Sequence[Any]) -> int:
        value = inputs[self.input]
        size: int = value if self.dim is None else value.shape[self.dim]
        return size


class Symbols:
    """Made from `{"env": a ShapeEnv's JSON, "sources": {symbol: source}}`."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.env = symshape.ShapeEnv.from_json(data["env"])
        self.sources = {name: _source(*data["sources"][name]) for name in self.env.symbols}

    def values(self, inputs: Sequence[Any]) -> dict[str, int]:
        """Each symbol's value, rounded down where the size is not of the form that it should be."""
        return {
            name: (source.read(inputs) - source.offset) // source.scale
            for name, source in self.sources.items()
        }

    def expression(self, data: Any) -> Any:
        """The number or condition that `symshape.to_json` gave `data` for."""
        return symshape.from_json(data, self.env)


def _source(position: object, dim: object, scale: int, offset: int) -> Source:
    if type(scale) is not int or type(offset) is not int or not scale:
        raise ValueError(f"a size cannot be {brief(scale)} times a symbol, plus {brief(offset)}")
    return Source(natural(position), None if dim is None else natural(dim), scale, offset)
