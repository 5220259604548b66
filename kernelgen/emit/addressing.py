"""Where a kernel is: its arguments, its rows and blocks, and the loads and stores at them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from truefold.compat.kernel import Param
from truefold.kernelgen.emit import division
from truefold.kernelgen.emit.packing import unrounded
from truefold.kernelgen.emit.triton_writer import TYPES, Shape, Writer, literal, name, shape_of
from truefold.kernelgen.ir.computation import ITEM_BYTES, Store
from truefold.kernelgen.ir.expression import COMPUTE_TYPES, Node, apply, cast, const, where
from truefold.kernelgen.ir.opcodes import Op
from truefold.kernelgen.tiling.kernel_spec import KernelSpec, StrideKind

# What the plan must pass for a parameter, such as ("stride", access, axis). A "pointer" is to an
# access, and a "partial" to a section of the scratch.
Argument = tuple[str | int, ...]

ALWAYS = const(True, torch.bool)

# From seven axes on, Triton 3.6 finds an address too long to compute again in each load's layout,
# and passes it through shared memory. Its own division counts as one operation there.
_MOST_AXES_BY_RECIPROCAL = 5


class Reach(enum.IntFlag):
    """The kinds of axis along which a value changes."""

    NONE = 0
    ROW = 1
    LANE = 2
    SERIAL = 4


@dataclass(eq=False)
class Place:
    """A program's rows, a block of them, or one step of a serial fold within either.

    Attributes:
        index: The flat index along the axes of `level`.
        valid: Which of those indices exist.
        aligned_index: In the middle of a peeled row, `index` counted from its aligned start.
        values: What the expression's nodes are here.
    """

    level: Reach
    index: Node
    valid: Node = ALWAYS
    outer: Place | None = None
    aligned_index: Node | None = None
    values: dict[Node, Node] = field(default_factory=dict)

    def outward(self) -> list[Place]:
        return [self, *self.outer.outward()] if self.outer else [self]


class Addresser:
    """Declares parameters as they are first needed, and turns places into addresses.

    With `own_rows`, a program has the block of rows of its own number.
    """

    def __init__(self, spec: KernelSpec, writer: Writer, own_rows: bool = True) -> None:
        self.spec, self.tile, self.writer = spec, spec.tile, writer
        self.index_dtype = torch.int64 if spec.wide else torch.int32
        self.params: dict[Argument, Param] = {}
        self.hints: list[str] = []
        self._axes = {
            Reach.ROW: range(spec.kept),
            Reach.LANE: range(spec.kept, spec.kept + spec.reduced),
            Reach.SERIAL: range(spec.kept + spec.reduced, len(spec.operands[0].steps)),
        }
        self._row_pointers: dict[int, str] = {}
        self._aligned_pointers: dict[int, str] = {}
        self._arange: dict[Shape, Node] = {}
        self.rows = Place(Reach.ROW, const(0, self.index_dtype))
        if spec.kept and own_rows:
            self.move_to(self.program_id("row" if self.tile.rows == 1 else "block", 0))

    def move_to(self, block: Node) -> None:
        """Makes block number `block` the rows that loads and stores are at."""
        self._row_pointers.clear()
        if self.tile.rows == 1:
            self.rows = Place(Reach.ROW, self.writer.keep("row", block))
            return
        first = block * self.tile.rows
        row = self.writer.keep("row", first + self.arange(Shape(rows=self.tile.rows)))
        self.rows = Place(Reach.ROW, row, self.writer.keep("in_rows", row < self.row_count))

    def argument(
        self, key: Argument, hint: str, dtype: torch.dtype | None = None, in_vectors: bool = False
    ) -> Node:
        """A number passed at launch. `in_vectors` promises a multiple of the tile's vector."""
        dtype, width = dtype or self.index_dtype, self.tile.vector
        if key not in self.params:
            self.params[key] = Param(text := self.writer.fresh(hint), TYPES[dtype][0])
            if in_vectors and width > 1:
                # One instruction, where a signed `//` would take three.
                self.hints.append(f"{text} = ({text} >> {width.bit_length() - 1}) * {width}")
        return name(self.params[key].name, dtype, Shape())

    def pointer(self, key: Argument, hint: str, dtype: torch.dtype, aligned: bool) -> str:
        if key not in self.params:
            self.params[key] = Param(self.writer.fresh(hint), f"*{TYPES[dtype][0]}", aligned)
        return self.params[key].name

    @property
    def row_count(self) -> Node:
        return self.argument(("rows",), "rows", in_vectors=self._is_vectorised(Reach.ROW))

    @property
    def length(self) -> Node:
        return self.argument(("length",), "length", in_vectors=self._is_vectorised(Reach.LANE))

    def reach(self, access: int) -> Reach:
        steps = self.spec.operands[access].steps
        moving = [
            k for k, axes in self._axes.items() if any(steps[a] != StrideKind.ZERO for a in axes)
        ]
        return Reach(sum(moving))

    def program_id(self, hint: str, axis: int) -> Node:
        number = self.writer.let(hint, f"tl.program_id({axis})", torch.int32, Shape())
        return cast(number, self.index_dtype)

    def arange(self, shape: Shape) -> Node:
        """The numbers of a block's rows, or of its lanes. Ask first outside any loop."""
        if shape == Shape():
            return const(0, self.index_dtype)
        if shape not in self._arange:
            text = f"tl.arange(0, {shape.rows * shape.lanes}){self.spread(shape.rows > 1)}"
            hint = "row_in_block" if shape.rows > 1 else "lane"
            self._arange[shape] = self.writer.let(hint, text, torch.int32, shape)
        return cast(self._arange[shape], self.index_dtype)

    def spread(self, along_rows: bool) -> str:
        """The subscript that lays a 1-D block along the tile. Neighbours in memory go last."""
        if 1 in (self.tile.rows, self.tile.lanes):
            return ""
        return "[None, :]" if along_rows == self.tile.across_rows else "[:, None]"

    @property
    def lane_axis(self) -> int:
        return int(self.spread(along_rows=False) == "[None, :]")

    def broadcast(self, hint: str, value: Node, shape: Shape) -> Node:
        """`value` as a whole block, in a variable of its own."""
        text = self.writer.tensor(value)
        if shape_of(value) != shape:
            sizes = shape[::-1] if self.tile.across_rows else shape
            dims = list(sizes) if self.spread(True) else [shape.rows * shape.lanes]
            text = f"tl.broadcast_to({text}, {dims})"
        return self.writer.let(hint, text, value.dtype, shape)

    def prepare(self, accesses: Iterable[int]) -> None:
        """Writes the pointers to the rows' starts, which must stand outside any loop."""
        for access in accesses:
            operand = self.spec.operands[access]
            if operand.dtype is None or access in self._row_pointers:
                continue
            text = self.pointer(("pointer", access), operand.name, operand.dtype, operand.aligned)
            if self.reach(access) & Reach.ROW:
                offset = self.writer.tensor(self.offset(access, [self.rows]))
                self.writer.line(f"{(row := self.writer.fresh(f'{text}_row'))} = {text} + {offset}")
                text = row
            self._row_pointers[access] = text

    def peel(self) -> tuple[Node, Node]:
        """How many elements precede the row's first aligned one, and the middle's length."""
        writer, width = self.writer, self.tile.vector
        peeled = {i: each.dtype for i, each in enumerate(self.spec.operands) if each.peeled}
        self.prepare(peeled)
        head = None
        for access, dtype in peeled.items():
            assert dtype is not None
            pointer, size = self._row_pointers[access], ITEM_BYTES[dtype]
            address = f"{pointer}.to(tl.int64)"
            if head is None:
                text = f"((0 - {address} // {size}) & {self.tile.peel - 1})"
                text += f".to({TYPES[self.index_dtype][1]})"
                head = writer.let("head", text, self.index_dtype, Shape())
            unit = min(16, width * size)
            aligned = f"({address} + {writer.text(head)} * {size}) // {unit} * {unit}"
            middle = self._aligned_pointers[access] = writer.fresh(f"{pointer}_middle")
            # Triton 2.0.0 learns the alignment from the arithmetic, and later ones from the hint.
            typed = f"({aligned}).to(tl.pointer_type({TYPES[dtype][1]}))"
            writer.line(f"{middle} = tl.multiple_of({typed}, {unit})")
        assert head is not None
        return head, writer.keep("middle", apply(Op.QUOTIENT, self.length - head, width) * width)

    def ends(self, head: Node, middle: Node, valid: Node) -> Place:
        """The block that holds both ragged ends of a peeled row."""
        lane = self.arange(Shape(lanes=2 * self.tile.peel))
        index = self.writer.keep("end", where(lane < head, lane, lane + middle))
        valid = self.writer.keep("in_ends", (index < self.length) & valid)
        return Place(Reach.LANE, index, valid, self.rows)

    def offset(self, access: int, places: Sequence[Place]) -> Node:
        """How far `access` has moved at these places' indices."""
        operand, total = self.spec.operands[access], const(0, self.index_dtype)
        for place in places:
            for axis, index in self._indices(place):
                step = operand.steps[axis]
                if step is StrideKind.ONE:
                    total += index
                elif step is not StrideKind.ZERO:
                    key, hint = ("stride", access, axis), f"{operand.name}_stride{axis}"
                    total += index * self.argument(key, hint, in_vectors=step is StrideKind.VECTORS)
        if operand.shifted:
            total += self.argument(("offset", access), f"{operand.name}_start")
        return total

    def load(
        self,
        access: int,
        place: Place,
        reach: Reach,
        only_if: Node = ALWAYS,
        plus: Node | None = None,
        *,
        other: Node | None,
        policy: str,
    ) -> Node:
        operand = self.spec.operands[access]
        assert operand.dtype is not None
        mask, compute = self._mask(place, reach, only_if), COMPUTE_TYPES[operand.dtype]
        pointer, shape = self._address(access, place, plus, mask)
        if other is None and mask is not ALWAYS and not self.spec.tl_reduce:
            # On Triton 2.0.0, what a masked narrow lane holds can spill into its neighbour.
            other = const(0, compute) if ITEM_BYTES[operand.dtype] < 4 else None
        options = self.mask_text(mask)
        options += (
            f", other={literal(other.value if other.is_float else int(other.value))}"
            if other
            else ""
        )
        options += f', eviction_policy="{policy}"' if policy else ""
        text = f"tl.load({pointer}{options})"
        if operand.dtype is torch.bool:
            text += " != 0"
        elif operand.dtype is not compute:
            text += f".to({TYPES[compute][1]})"
        return self.writer.let(f"{operand.name}_value", text, compute, shape)

    def store(self, store: Store, place: Place, reach: Reach) -> None:
        """Makes `store`, whose nodes are expressions of the kernel's variables."""
        dtype = self.spec.operands[store.access].dtype
        assert dtype is not None
        mask = self._mask(place, reach, store.only_if or ALWAYS)
        pointer, shape = self._address(store.access, place, store.plus, mask)
        value = (
            cast(store.value, torch.int32) if dtype is torch.bool else unrounded(store.value, dtype)
        )
        if store.accumulate:
            value = self.broadcast("addend", value, shape)
        text = self.writer.tensor(value)
        text += "" if value.dtype is dtype else f".to({TYPES[dtype][1]})"
        if store.accumulate:
            # Nothing reads the sum before the kernel ends. Triton 2.0.0 cannot be told so.
            order = ', sem="relaxed"' if self.spec.tl_reduce else ""
            self.writer.line(f"tl.atomic_add({pointer}, {text}{self.mask_text(mask)}{order})")
        else:
            self.writer.line(f"tl.store({pointer}, {text}{self.mask_text(mask)})")

    def mask_text(self, mask: Node) -> str:
        return "" if mask is ALWAYS else f", mask={self.writer.text(mask)}"

    def _is_vectorised(self, level: Reach) -> bool:
        along = Reach.ROW if self.tile.across_rows else Reach.LANE
        return (level is along or self.tile.both_ways) and not self.tile.peel

    def _indices(self, place: Place) -> list[tuple[int, Node]]:
        """The flat index of `place`, taken apart along its axes."""
        axes, rest, indices = self._axes[place.level], place.index, []
        for axis in axes[:-1]:
            in_vectors = axis == axes[0] and self._is_vectorised(place.level)
            size = self.argument(("size", axis), f"size{axis}", in_vectors=in_vectors)
            inner, rest = self._divided(rest, size, axis, place.level)
            indices.append((axis, inner))
        return [*indices, *((axis, rest) for axis in axes[-1:])]

    def _divided(self, index: Node, size: Node, axis: int, level: Reach) -> tuple[Node, Node]:
        """The remainder and the quotient of `index` by the `size` of an axis."""
        width = self.tile.vector if self._is_vectorised(level) else 1
        # Triton follows vectors through its own division, and must be told of them after ours.
        # That is safe for rows, which `move_to` lays out. Lanes are in each kernel's own order.
        can_hint = width == 1 or (level is Reach.ROW and shape_of(index).rows >= width)
        is_short = len(self._axes[level]) <= _MOST_AXES_BY_RECIPROCAL
        if self.spec.wide or not (self.spec.tl_reduce and can_hint and is_short):
            return apply(Op.REST, index, size), apply(Op.QUOTIENT, index, size)
        reciprocal = self.argument(("reciprocal", axis), f"reciprocal{axis}", torch.int64)
        outer, shape = division.quotient(self.writer, index, size, reciprocal), shape_of(index)
        text = self.writer.text(outer)
        if width > 1:
            text = f"tl.max_constancy({text}, {[1, width] if self.spread(True) else [width]})"
        outer = self.writer.once("outer", text, torch.int32, shape)
        return self.writer.keep("index", index - outer * size), outer

    def _address(
        self, access: int, place: Place, plus: Node | None, mask: Node
    ) -> tuple[str, Shape]:
        """A block of pointers, at least as large as `mask`."""
        pointer, within = self._row_pointers[access], place.outward()[:-1]
        offset = self.offset(access, within)
        if access in self._aligned_pointers and place.aligned_index is not None:
            pointer, offset = self._aligned_pointers[access], place.aligned_index
        shape = Shape(self.tile.rows if self.reach(access) & Reach.ROW else 1)
        for term in (offset, plus):
            if term is not None and term is not const(0, term.dtype):
                pointer += f" + {self.writer.tensor(term)}"
                shape |= shape_of(term)
        if shape != (needed := shape | shape_of(mask)):
            zeros = self.broadcast("zero", const(0, torch.int32), needed)
            pointer += f" + {self.writer.text(zeros)}"
        return pointer, needed

    def _mask(self, place: Place, reach: Reach, only_if: Node) -> Node:
        masks = [each.valid for each in place.outward() if each.level & reach]
        return functools.reduce(Node.__and__, masks, only_if)
