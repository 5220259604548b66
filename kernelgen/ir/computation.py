"""An expression, and the sizes and strides that it runs over.

Sizes may be ints or symbolic. From here to the plan, they are only added, multiplied, divided
and compared, so a symbolic size records as guards exactly when the plan holds. A question whose
"no" is always safe goes through `known`, which a symbolic caller can answer with no guard.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from truefold.kernelgen.ir.expression import COMPUTE_TYPES, Node, Number, cast, node, walk
from truefold.kernelgen.ir.opcodes import Op

ITEM_BYTES = {
    dtype: 1 if dtype is torch.bool else info(dtype).bits // 8
    for dtype in COMPUTE_TYPES
    for info in [torch.finfo if dtype.is_floating_point else torch.iinfo]
}

# Short of 2**31, since a kernel counts up to the end of its last block.
INT32_LIMIT = 2**31 - 2**24

Known = Callable[[bool], bool]
Axes = frozenset[int]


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

    @property
    def last_offset(self) -> int:
        """How far its last element lies from its first."""
        return sum((n - 1) * stride for n, stride in zip(self.sizes, self.strides, strict=True))

    def may_overlap(self) -> bool:
        """Whether two elements may have one address. The sizes must be ints."""
        reach = 0
        for stride, size in sorted(zip(self.strides, self.sizes, strict=True)):
            if size > 1 and stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def densified(self) -> TensorSpec:
        """A tensor with no gaps, whose dims lie in the same order. The sizes must be ints."""
        order = sorted(range(len(self.sizes)), key=lambda dim: -self.strides[dim])
        if self.may_overlap():
            order.sort()
        steps = dict(zip(order, contiguous_strides([self.sizes[d] for d in order]), strict=True))
        return TensorSpec(self.sizes, tuple(steps[d] for d in range(len(order))), self.dtype)


@dataclass(frozen=True)
class Access:
    """A walk over a buffer: at each point, `offset` plus each axis's index times its stride.

    Buffers are numbered inputs first, then outputs. With no buffer, the offset is the value.
    """

    buffer: int | None
    strides: tuple[int, ...]
    offset: int = 0


class Load(NamedTuple):
    """The detail of a load, whose arguments are its mask and its computed offset, if any."""

    access: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Store:
    """A write of `value`, made once at each point of the axes along which its address moves.

    Attributes:
        only_if: Nothing is written where it is false.
        plus: A computed offset, which makes this a scatter. `only_if` must keep it in bounds.
        accumulate: Add to what is there, atomically, and so in no fixed order.
    """

    access: int
    value: Node
    only_if: Node | None = None
    plus: Node | None = None
    accumulate: bool = False

    @property
    def address_nodes(self) -> list[Node]:
        return [each for each in (self.only_if, self.plus) if each is not None]

    @property
    def nodes(self) -> list[Node]:
        return [self.value, *self.address_nodes]

    def mapped(self, function: Callable[[Node], Node]) -> Store:
        """The same store, with `function` of each of its nodes."""
        only_if, plus = (each and function(each) for each in (self.only_if, self.plus))
        return dataclasses.replace(self, value=function(self.value), only_if=only_if, plus=plus)


class Region(NamedTuple):
    """A box in a buffer: its sizes, which go with the buffer's strides, and its first element."""

    buffer: int
    sizes: tuple[int, ...]
    offset: int = 0


@dataclass
class Computation:
    """Stores of expressions, over a space with these `sizes`.

    Each fold names its axes. Those over the `reduced` axes cost least: the other axes then make
    the rows, and one kernel does any number of them. A `serial` axis is walked one index at a
    time, for each element. The `zeroed` regions are cleared before any store.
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
    stores: list[Store] = field(default_factory=list)
    zeroed: list[Region] = field(default_factory=list)
    _places: dict[Hashable, int] = field(default_factory=dict, repr=False)

    @property
    def length(self) -> int:
        """How many elements a row has."""
        return math.prod(self.sizes[axis] for axis in self.reduced)

    @property
    def kept(self) -> tuple[int, ...]:
        """The axes that make the rows."""
        return tuple(a for a in range(len(self.sizes)) if a not in (*self.reduced, self.serial))

    def blank(self, more_inputs: Sequence[TensorSpec] = (), title: str = "") -> Computation:
        """The same space and loads, with more inputs and no outputs."""
        return dataclasses.replace(
            self,
            title=title or self.title,
            inputs=[*self.inputs, *more_inputs],
            outputs=[],
            accesses=list(self.accesses),
            numbers=list(self.numbers),
            stores=[],
            zeroed=[],
            _places=dict(self._places),
        )

    def key(self) -> Hashable:
        """Equal for computations that have the same plan."""
        specs = [(s.sizes, s.strides, s.dtype, s.aligned) for s in (*self.inputs, *self.outputs)]
        parts = (self.sizes, self.reduced, self.serial, specs, self.stores, self.zeroed)
        return self.title, structural_key(parts), tuple(self._places)

    def spec(self, buffer: int) -> TensorSpec:
        return [*self.inputs, *self.outputs][buffer]

    def used_accesses(self) -> list[Access]:
        """The accesses. One that no store needs stands still, so that it constrains nothing."""
        used = {store.access for store in self.stores}
        used.update(a for each in walk(roots_of(self.stores)) if (a := access_of(each)) is not None)
        still = Access(None, (0,) * len(self.sizes))
        return [each if number in used else still for number, each in enumerate(self.accesses)]

    def moving(self, strides: Sequence[int]) -> Axes:
        """The axes along which a walk moves."""
        return frozenset(a for a, stride in enumerate(strides) if not self.known(stride == 0))

    def real(self, axes: Iterable[int]) -> Axes:
        """Those of `axes` that can have more than one index."""
        return frozenset(axis for axis in axes if not is_one(self.sizes[axis]))

    def axes_under(self, roots: Iterable[Node]) -> dict[Node, Axes]:
        """For each node under `roots`, the axes along which its value changes."""
        found: dict[Node, Axes] = {}
        for each in walk(roots):
            axes: Axes = frozenset().union(*(found[arg] for arg in each.args))
            if (access := access_of(each)) is not None:
                axes |= self.moving(self.accesses[access].strides)
            found[each] = axes.difference(each.detail.axes) if each.op is Op.FOLD else axes
        return found

    def store_axes(self, store: Store) -> Axes:
        """The axes over which `store` is made."""
        under = self.axes_under(store.address_nodes)
        own = self.moving(self.accesses[store.access].strides)
        return own.union(*(under[each] for each in store.address_nodes))

    def number(self, value: Number, dtype: torch.dtype) -> Node:
        """A value passed at launch, so that another value needs no other kernel."""
        dtype = COMPUTE_TYPES[dtype]
        if dtype is torch.bool:
            return self.number(value != 0 if isinstance(value, float) else value, torch.int64).ne(0)
        place = self._place(self.numbers, (value, dtype), (value, dtype))
        return node(Op.NUMBER, (), dtype, place)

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
        dtype, access = self.spec(buffer).dtype, self.access(buffer, strides, offset)
        conditions = [each for each in (only_if, plus) if each is not None]
        return node(Op.LOAD, conditions, COMPUTE_TYPES[dtype], Load(access, dtype))

    def iota(self, strides: Sequence[int], offset: int = 0) -> Node:
        """The sum of each axis's index times its stride."""
        dtype = self.counter(self.span(strides, offset))
        return node(Op.IOTA, (), dtype, self.access(None, strides, offset))

    def span(self, strides: Sequence[int], offset: int) -> int:
        """How far from zero a walk can get."""
        pairs = zip(self.sizes, strides, strict=True)
        reach = sum((n - 1) * magnitude(stride, self.known) for n, stride in pairs)
        return reach + (0 if self.known(offset < 0) else offset)

    def counter(self, largest: int) -> torch.dtype:
        """The narrowest type that counts to `largest`."""
        return torch.int32 if self.known(largest < INT32_LIMIT) else torch.int64

    def strides_over(self, axes: Sequence[int]) -> tuple[int, ...]:
        """The walk over a contiguous tensor whose dims are these `axes`."""
        strides = dict(zip(axes, contiguous_strides([self.sizes[a] for a in axes]), strict=True))
        return tuple(strides.get(axis, 0) for axis in range(len(self.sizes)))

    def add_output(self, spec: TensorSpec) -> int:
        """A new output's number among the buffers."""
        self.outputs.append(spec)
        return len(self.inputs) + len(self.outputs) - 1

    def temporary(self, value: Node) -> tuple[Store, Node]:
        """Adds an output to keep `value` in, and returns the store to it and the load from it."""
        axes = sorted(self.real(self.axes_under([value])[value]))
        spec = TensorSpec.contiguous([self.sizes[axis] for axis in axes], value.dtype)
        buffer, strides = self.add_output(spec), self.strides_over(axes)
        return Store(self.access(buffer, strides), value), self.load(buffer, strides)

    def write(
        self,
        buffer: int,
        value: Node,
        strides: Sequence[int],
        offset: int = 0,
        *,
        only_if: Node | None = None,
        plus: Node | None = None,
        accumulate: bool = False,
    ) -> None:
        """Adds a `Store`. An input may be written, if no other point reads what this one writes."""
        access, value = self.access(buffer, strides, offset), cast(value, self.spec(buffer).dtype)
        self.stores.append(Store(access, value, only_if, plus, accumulate))

    def store(self, value: Node, spec: TensorSpec, strides: Sequence[int]) -> None:
        """Adds an output, and writes `value` to it along `strides`."""
        self.write(self.add_output(spec), value, strides)

    def store_rows(self, value: Node, dtype: torch.dtype, keepdim: bool = False) -> None:
        """Adds a contiguous output with one element for each row."""
        kept = self.kept
        sizes = [n if a in kept else 1 for a, n in enumerate(self.sizes) if keepdim or a in kept]
        self.store(value, TensorSpec.contiguous(sizes, dtype), self.strides_over(kept))

    def store_elements(self, value: Node, dtype: torch.dtype) -> None:
        """Adds a contiguous output with one element for each point."""
        spec = TensorSpec.contiguous(self.sizes, dtype)
        self.store(value, spec, spec.strides)

    def store_over(self, buffer: int, value: Node) -> None:
        """Overwrites an input, which must be read only at the point that is being written."""
        self.write(buffer, value, self.inputs[buffer].strides)

    def access(self, buffer: int | None, strides: Sequence[int], offset: int = 0) -> int:
        """The number of that `Access`."""
        access = Access(buffer, tuple(strides), offset)
        return self._place(self.accesses, access, (buffer, strides, offset))

    def _place(self, items: list[Any], item: object, parts: object) -> int:
        place = self._places.setdefault(structural_key(parts), len(items))
        if place == len(items):
            items.append(item)
        return place


def roots_of(stores: Iterable[Store]) -> list[Node]:
    """All that `stores` compute: their values, masks and offsets."""
    return [each for store in stores for each in store.nodes]


def access_of(value: Node) -> int | None:
    """The access that a load or an iota makes."""
    if value.op is Op.LOAD:
        return int(value.detail.access)
    return value.detail if value.op is Op.IOTA else None


def structural_key(value: Any) -> Hashable:
    """Equal for equal nests of numbers. Comparing symbolic ones would add a guard.

    Floats go by their bits, which tells 0.0 from -0.0, and finds NaN equal to itself.
    """
    if isinstance(value, (tuple, list)):
        return tuple(map(structural_key, value))
    if isinstance(value, float):
        return value.hex()
    key: Hashable = getattr(value, "node", value)  # A symbolic number's node is interned.
    return key


def magnitude(stride: int, known: Known) -> int:
    """`abs`, with no guard. Only a flip makes a stride negative."""
    return -stride if known(stride < 0) else stride


def is_one(size: int) -> bool:
    """A symbolic size is not: treating it as any size is right when it is 1, too."""
    return isinstance(size, int) and size == 1


def by_row(strides: Sequence[int], dims: Sequence[int]) -> list[int]:
    """The walk over a tensor that lacks the reduced `dims`."""
    supply = iter(strides)
    return [0 if axis in dims else next(supply) for axis in range(len(strides) + len(dims))]


def contiguous_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(sizes[dim + 1 :]) for dim in range(len(sizes)))
