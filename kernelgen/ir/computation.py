"""An expression, and the sizes and strides that it runs over.

Sizes may be ints or symbolic. From here to the plan, they are only added, multiplied, divided
and compared, so a symbolic size records as guards exactly when the plan holds. A question whose
"no" is always safe goes through `known`, which a symbolic caller can answer with no guard.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from truefold.kernelgen.ir.expression import COMPUTE_TYPES, Node, Number, cast, node, walk

ITEM_BYTES = {
    dtype: 1 if dtype is torch.bool else info(dtype).bits // 8
    for dtype in COMPUTE_TYPES
    for info in [torch.finfo if dtype.is_floating_point else torch.iinfo]
}

# Short of 2**31, since a kernel counts up to the end of its last block.
INT32_LIMIT = 2**31 - 2**24

Known = Callable[[bool], bool]


class TensorSpec(NamedTuple):
    """All that a plan knows of a tensor. `aligned` says that its address is a multiple of 16."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool = True

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorSpec:
        offset = tensor.storage_offset() * tensor.element_size()
        address = offset if tensor.is_meta else tensor.data_ptr()
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, address % 16 == 0)

    @classmethod
    def contiguous(cls, sizes: Sequence[int], dtype: torch.dtype) -> TensorSpec:
        return cls(tuple(sizes), contiguous_strides(sizes), dtype)


@dataclass(frozen=True)
class Access:
    """A walk over a buffer: at each point, `offset` plus each axis's index times its stride.

    Buffers are numbered inputs first, then outputs. With no buffer, the offset is the value.
    """

    buffer: int | None
    strides: tuple[int, ...]
    offset: int = 0


@dataclass
class Computation:
    """Stores of expressions, at every point of a space with these `sizes`.

    Folds run over the `reduced` axes, and the others make the rows. A `serial` axis is instead
    walked one index at a time, for each element.
    """

    title: str
    sizes: tuple[int, ...]
    reduced: tuple[int, ...]
    inputs: Sequence[TensorSpec]
    serial: int | None = None
    known: Known = bool
    outputs: list[TensorSpec] = field(default_factory=list)
    accesses: list[Access] = field(default_factory=list)
    numbers: list[tuple[Number, torch.dtype]] = field(default_factory=list)
    stores: list[tuple[int, Node]] = field(default_factory=list)

    @property
    def length(self) -> int:
        """How many elements a row has."""
        return math.prod(self.sizes[axis] for axis in self.reduced)

    def spec(self, buffer: int) -> TensorSpec:
        return [*self.inputs, *self.outputs][buffer]

    def used_accesses(self) -> list[Access]:
        """The accesses. One that no store needs stands still, so that it constrains nothing."""
        nodes = walk(value for _, value in self.stores)
        used = {access for access, _ in self.stores} | {access_of(each) for each in nodes}
        still = Access(None, (0,) * len(self.sizes))
        return [each if number in used else still for number, each in enumerate(self.accesses)]

    def number(self, value: Number, dtype: torch.dtype) -> Node:
        """A value passed at launch, so that another value needs no other kernel."""
        dtype = COMPUTE_TYPES[dtype]
        passed = torch.int32 if dtype is torch.bool else dtype
        return cast(node("number", (), passed, _place(self.numbers, (value, passed))), dtype)

    def load(
        self,
        buffer: int,
        strides: Sequence[int],
        offset: int = 0,
        *,
        only_if: Node | None = None,
        plus: Node | None = None,
    ) -> Node:
        """An input's element, widened.

        It is undefined, and memory is not read, where `only_if` is false. `plus` adds a computed
        offset, which makes this a gather; it needs an `only_if` that keeps it in bounds.
        """
        dtype, access = self.inputs[buffer].dtype, self._access(buffer, strides, offset)
        conditions = [each for each in (only_if, plus) if each is not None]
        return node("load", conditions, COMPUTE_TYPES[dtype], (access, dtype))

    def iota(self, strides: Sequence[int], offset: int = 0) -> Node:
        """The sum of each axis's index times its stride."""
        dtype = self.counter(self.span(strides, offset))
        return node("iota", (), dtype, self._access(None, strides, offset))

    def span(self, strides: Sequence[int], offset: int) -> int:
        """How far from zero a walk can get."""
        reach = sum((n - 1) * stride for n, stride in zip(self.sizes, strides, strict=True))
        return reach + (0 if self.known(offset < 0) else offset)

    def counter(self, largest: int) -> torch.dtype:
        """The narrowest type that counts to `largest`."""
        return torch.int32 if self.known(largest < INT32_LIMIT) else torch.int64

    def strides_over(self, axes: Sequence[int]) -> tuple[int, ...]:
        """The walk over a contiguous tensor whose dims are these `axes`."""
        strides = dict(zip(axes, contiguous_strides([self.sizes[a] for a in axes]), strict=True))
        return tuple(strides.get(axis, 0) for axis in range(len(self.sizes)))

    def store(self, value: Node, spec: TensorSpec, strides: Sequence[int]) -> None:
        """Adds an output, and writes `value` to it along `strides`."""
        self.outputs.append(spec)
        access = self._access(len(self.inputs) + len(self.outputs) - 1, strides, 0)
        self.stores.append((access, cast(value, spec.dtype)))

    def store_rows(self, value: Node, dtype: torch.dtype, keepdim: bool = False) -> None:
        """Adds a contiguous output with one element for each row."""
        kept = [a for a in range(len(self.sizes)) if a not in (*self.reduced, self.serial)]
        sizes = [n if a in kept else 1 for a, n in enumerate(self.sizes) if keepdim or a in kept]
        self.store(value, TensorSpec.contiguous(sizes, dtype), self.strides_over(kept))

    def store_elements(self, value: Node, dtype: torch.dtype) -> None:
        """Adds a contiguous output with one element for each point."""
        spec = TensorSpec.contiguous(self.sizes, dtype)
        self.store(value, spec, spec.strides)

    def store_over(self, buffer: int, value: Node) -> None:
        """Overwrites an input, which must be read only at the point that is being written."""
        spec = self.inputs[buffer]
        self.stores.append((self._access(buffer, spec.strides, 0), cast(value, spec.dtype)))

    def _access(self, buffer: int | None, strides: Sequence[int], offset: int) -> int:
        return _place(self.accesses, Access(buffer, tuple(strides), offset))


def access_of(value: Node) -> int | None:
    """The access that a load or an iota makes."""
    return value.detail[0] if value.op == "load" else value.detail if value.op == "iota" else None


def is_one(size: int) -> bool:
    """A symbolic size is not: treating it as any size is right when it is 1, too."""
    return isinstance(size, int) and size == 1


def _place(items: list[Any], item: object) -> int:
    """Where `item` is in `items`, after adding it if it is new."""
    # By text, since comparing symbolic sizes would add a guard that nothing needs.
    texts = [repr(each) for each in items]
    if repr(item) in texts:
        return texts.index(repr(item))
    items.append(item)
    return len(texts)


def by_row(strides: Sequence[int], dims: Sequence[int]) -> list[int]:
    """The walk over a tensor that lacks the reduced `dims`."""
    supply = iter(strides)
    return [0 if axis in dims else next(supply) for axis in range(len(strides) + len(dims))]


def contiguous_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))
