"""The index at which a tensor is read, as a function of a computation's axes."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

from truefold.kernelgen.ir.computation import Computation
from truefold.kernelgen.ir.expression import Node


@dataclass(frozen=True)
class Coordinate:
    """An index along one dim: `offset`, plus each axis's index times its step.

    It is within the dim only where `valid` holds.
    """

    steps: tuple[int, ...]
    offset: int = 0
    valid: Node | None = None

    def scaled(self, factor: int, shift: int = 0) -> Coordinate:
        steps = tuple(step * factor for step in self.steps)
        return Coordinate(steps, self.offset * factor + shift, self.valid)

    def __add__(self, other: Coordinate) -> Coordinate:
        steps = tuple(a + b for a, b in zip(self.steps, other.steps, strict=True))
        masks = [each.valid for each in (self, other) if each.valid is not None]
        valid = functools.reduce(Node.__and__, masks) if masks else None
        return Coordinate(steps, self.offset + other.offset, valid)


Index = tuple[Coordinate, ...]


class Assembled(NamedTuple):
    """A computation, and for each load in it, the input and the index that it reads, if plain."""

    computation: Computation
    walks: dict[Node, tuple[int, Index] | None]
