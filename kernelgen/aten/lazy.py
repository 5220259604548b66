"""Tensors that are never stored: each knows how to give its element at an index.

Asking the outputs for their elements pulls one expression out of a whole torch function, with
every view and broadcast folded into the strides of the loads.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from truefold.kernelgen.aten.trampoline import Trampoline
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir.computation import Axes, Computation, Known, TensorSpec, is_one
from truefold.kernelgen.ir.expression import COMPUTE_TYPES, Node, Number, apply, const, convert
from truefold.kernelgen.ir.indexing import Coordinate, Index, flattened
from truefold.kernelgen.ir.opcodes import Op

# At how many indices a kernel may compute one tensor for each element of its result. Slices and
# concatenations multiply that number, so with no limit the source would grow exponentially.
MAX_PATHS = 16
# How many reductions in a row may each need the one before. Over a long row each is a sweep that
# computes all before it again, so with no limit the source would grow quadratically.
MAX_STAGES = 8

_DIRECT = frozenset[Hashable]([()])


@dataclass(frozen=True)
class Context:
    """Where an element is asked for.

    Attributes:
        computation: None inside a user's combine, where numbers must be written out.
        exact: Round each tensor to its type, as eager torch does. If not, 16-bit floats stay in
            fp32. It holds for a whole kernel, so a tensor has one value for all its readers.
        within: The kinds of fold that enclose this element.
        bound: The axes of the output, and of those folds.
        gradients: For each load made, where its gradient goes.
    """

    computation: Computation | None
    exact: bool = False
    within: tuple[str, ...] = ()
    bound: Axes = frozenset()
    gradients: dict[Node, Coordinate | None] = field(default_factory=dict)
    _seen: dict[Hashable, Node] = field(default_factory=dict)
    _trampoline: Trampoline = field(default_factory=Trampoline)

    @property
    def space(self) -> Computation:
        if self.computation is None:
            raise NotFusable("only pointwise operations can be used here")
        return self.computation

    @property
    def zero(self) -> Coordinate:
        return Coordinate((0,) * (len(self.computation.sizes) if self.computation else 0))

    def number(self, value: Number, dtype: torch.dtype) -> Node:
        if self.computation is None:
            return const(value, COMPUTE_TYPES[dtype])
        return self.computation.number(value, dtype)

    def offset(self, index: Index, strides: Sequence[int]) -> Coordinate:
        return flattened(index, strides, len(self.zero.steps))

    def element(self, tensor: Lazy, index: Index) -> Node:
        """The element of `tensor`, which is broadcast to `index`."""
        trailing = index[len(index) - len(tensor.sizes) :]
        own = tuple(
            self.zero if is_one(n) else c for n, c in zip(tensor.sizes, trailing, strict=True)
        )
        key = (tensor, *(each.key() for each in own), "serial" in self.within)

        def compute() -> None:
            value = tensor.element(self, own)
            wraps = not tensor.dtype.is_floating_point
            self._seen[key] = convert(value, tensor.dtype) if self.exact or wraps else value

        if key not in self._seen:
            self._trampoline.run(compute)
        return self._seen[key]


@dataclass(frozen=True, eq=False)
class Site:
    """A reduction in the function: its name, its input's sizes, and the dims that it folds."""

    name: str
    sizes: tuple[int, ...]
    dims: tuple[int, ...]

    @property
    def row_sizes(self) -> list[int]:
        return [self.sizes[dim] for dim in self.dims if not is_one(self.sizes[dim])]


@dataclass(frozen=True)
class History:
    """What went into a lazy tensor.

    Attributes:
        sites: The reductions, in the order in which they were made.
        paths: The distinct chains of slices, transposes and gathers that lead to computed tensors.
        discontinuous: Some operation can turn the last bit of a computed float into a jump.
        stages: The longest chain of reductions and scans.
        scanned: A scan did, so it can be computed only in order.
        seams: For each last dim that was joined from pieces, its length and a piece's.
    """

    sites: tuple[Site, ...] = ()
    paths: frozenset[Hashable] = frozenset()
    discontinuous: bool = False
    stages: int = 0
    scanned: bool = False
    seams: frozenset[tuple[int, int]] = frozenset()

    @staticmethod
    def of(
        operands: Sequence[History], site: Site | None = None, discontinuous: bool = False
    ) -> History:
        """That of a tensor which is computed from `operands`."""
        sites = [*(s for each in operands for s in each.sites), *([site] if site else [])]
        return History(
            tuple(dict.fromkeys(sites)),
            _DIRECT.union(*(each.paths for each in operands)),
            discontinuous or any(each.discontinuous for each in operands),
            max((each.stages for each in operands), default=0) + (site is not None),
            any(each.scanned for each in operands),
            frozenset[tuple[int, int]]().union(*(each.seams for each in operands)),
        )

    def moved(self) -> History:
        """That of the same tensor, read at another index."""
        return dataclasses.replace(self, paths=frozenset(object() for _ in self.paths))


@dataclass(frozen=True, eq=False)
class Lazy:
    """A tensor. One that is `on_host`, as `torch.tensor(0.3)` is, counts as a number on CUDA."""

    sizes: tuple[int, ...]
    dtype: torch.dtype
    element: Callable[[Context, Index], Node]
    history: History = History()
    on_host: bool = False

    @property
    def is_computed_float(self) -> bool:
        """Whether its value depends on how steps are rounded."""
        return self.dtype.is_floating_point and bool(self.history.paths)

    def is_reduced(self, known: Known = bool) -> bool:
        """Whether it is smaller than the input of a reduction that went into it."""
        return any(known(math.prod(s.sizes) > math.prod(self.sizes)) for s in self.history.sites)

    @property
    def must_be_stored(self) -> bool:
        """Whether it costs too much to be computed anew wherever it is read."""
        return len(self.history.paths) > MAX_PATHS or self.history.stages > MAX_STAGES


class Walk(NamedTuple):
    """How a view lies in a buffer."""

    strides: tuple[int, ...]
    offset: int = 0


def source(buffer: int, spec: TensorSpec, offset: int = 0, gradient: Walk | None = None) -> Lazy:
    """A view into input number `buffer`. `gradient` is the same view into that input's gradient."""

    def element(context: Context, index: Index) -> Node:
        space, at = context.space, context.offset(index, spec.strides)
        computed = {"only_if": at.valid, "plus": at.computed(space)}
        value = space.load(buffer, at.steps, at.offset + offset, **computed)
        place = gradient and context.offset(index, gradient.strides).scaled(1, gradient.offset)
        # Two indices can give one load, through an expanded input. Neither then owns it.
        earlier = context.gradients.setdefault(value, place)
        if place is None or (earlier and earlier.key() != place.key()):
            context.gradients[value] = None
        return value

    return Lazy(spec.sizes, spec.dtype, element)


def reindexed(
    tensor: Lazy, sizes: Sequence[int], move: Callable[[Context, Index], Index], moves: bool = True
) -> Lazy:
    """A view: `move` takes an index of the view to one of `tensor`.

    One that `moves` no element, as a broadcast does not, adds no work to what reads both.
    """
    return Lazy(
        tuple(sizes),
        tensor.dtype,
        lambda context, index: context.element(tensor, move(context, index)),
        tensor.history.moved() if moves else tensor.history,
    )


def marked(tensor: Lazy, op: Op, *others: Lazy) -> Lazy:
    """`tensor`, behind an operation that tells autograd how to treat it."""

    def element(context: Context, index: Index) -> Node:
        return apply(op, *(context.element(each, index) for each in (tensor, *others)))

    history = History.of([each.history for each in (tensor, *others)]) if others else tensor.history
    return Lazy(tensor.sizes, tensor.dtype, element, history)
