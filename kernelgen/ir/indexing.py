"""The index at which a tensor is read, as a function of a computation's axes."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from truefold.kernelgen.ir.computation import Axes, Computation, structural_key
from truefold.kernelgen.ir.expression import Node, cast


class Term(NamedTuple):
    """A computed `index`, which is less than `size` where it is valid, times `step`."""

    index: Node  # type: ignore[assignment]
    size: int
    step: int = 1


@dataclass(frozen=True)
class Coordinate:
    """An index along one dim: `offset`, each axis's index times its step, and computed `terms`.

    It is within the dim only where `valid` holds.
    """

    steps: tuple[int, ...]
    offset: int = 0
    valid: Node | None = None
    terms: tuple[Term, ...] = ()

    def scaled(self, factor: int, shift: int = 0) -> Coordinate:
        steps = tuple(step * factor for step in self.steps)
        terms = tuple(term._replace(step=term.step * factor) for term in self.terms)
        return Coordinate(steps, self.offset * factor + shift, self.valid, terms)

    def __add__(self, other: Coordinate) -> Coordinate:
        steps = tuple(a + b for a, b in zip(self.steps, other.steps, strict=True))
        valid = _both(self.valid, other.valid)
        return Coordinate(steps, self.offset + other.offset, valid, self.terms + other.terms)

    def at(self, index: Node, size: int) -> Coordinate:
        """A computed `index` along a dim of `size`, which is valid where this one is."""
        return Coordinate((0,) * len(self.steps), 0, self.valid, (Term(index, size),))

    def only_if(self, condition: Node) -> Coordinate:
        return Coordinate(self.steps, self.offset, _both(self.valid, condition), self.terms)

    def key(self) -> Hashable:
        return structural_key((self.steps, self.offset, self.valid, self.terms))

    def axes(self, space: Computation) -> Axes:
        """The axes along which it moves."""
        computed = [term.index for term in self.terms]
        under = space.axes_under(computed)
        return space.moving(self.steps).union(*(under[each] for each in computed))

    def computed(self, space: Computation) -> Node | None:
        """The sum of the terms."""
        if not self.terms:
            return None
        dtype = space.counter(sum(term.size * term.step for term in self.terms))
        parts = (_times(space, cast(term.index, dtype), term.step) for term in self.terms)
        return functools.reduce(Node.__add__, parts)

    def position(self, space: Computation) -> Node:
        """The index itself, as a value."""
        walked, computed = space.iota(self.steps, self.offset), self.computed(space)
        if computed is None:
            return walked
        return cast(walked, torch.int64) + cast(computed, torch.int64)


Index = tuple[Coordinate, ...]


class Assembled(NamedTuple):
    """A computation, and what its backward pass needs to know of how it was made.

    Attributes:
        outputs: The index at which each output is stored.
        gradients: For each load, where its gradient goes in a dense tensor like its input. It is
            None if that cannot be said.
    """

    computation: Computation
    outputs: list[Index]
    gradients: dict[Node, Coordinate | None]


def flattened(index: Index, strides: Sequence[int], rank: int) -> Coordinate:
    """The offset of an element, in a space of `rank` axes."""
    parts = (each.scaled(stride) for each, stride in zip(index, strides, strict=True))
    return sum(parts, Coordinate((0,) * rank))


def _both(a: Node | None, b: Node | None) -> Node | None:
    return a & b if a and b and a is not b else a or b


def _times(space: Computation, index: Node, step: int) -> Node:
    # The power of two is written out, so that the compiler sees that a gathered row is aligned.
    unit = next(each for each in (16, 8, 4, 1) if space.known(step % each == 0))
    if space.known(step == 1):
        return index
    return index * space.number(step // unit, index.dtype) * unit
