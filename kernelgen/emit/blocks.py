"""A computation's nodes over blocks of any rank, for kernels that walk several sets of axes.

The row kernel's blocks have rows and lanes. A product has rows, columns and a depth, and each of
its operands moves along two of them. These kernels serve one lowered program, whose weights have
fixed shapes, so a size that is an int is written into the source.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from truefold.compat.kernel import Grid, KernelSource, Param
from truefold.kernelgen.emit.addressing import ALWAYS
from truefold.kernelgen.emit.expanding import Flags
from truefold.kernelgen.emit.triton_writer import TYPES, Shape, Writer, identifier, name, shape_of
from truefold.kernelgen.families.launches import Launch, representable
from truefold.kernelgen.ir.computation import Computation, Store, structural_key
from truefold.kernelgen.ir.expression import (
    COMPUTE_TYPES,
    Node,
    apply,
    cast,
    const,
    node,
    rebuild,
    walk,
)
from truefold.kernelgen.ir.opcodes import Op


class Walk(NamedTuple):
    """Flat indices along some `axes`, the outermost first, and which of them exist."""

    axes: Sequence[int]
    index: Node  # type: ignore[assignment]
    valid: Node = ALWAYS


class Kernel:
    """The text of one kernel, and the value of each of its parameters.

    Args:
        parts: What it computes. They have the same inputs, and their outputs follow each other.
    """

    def __init__(self, title: str, parts: Sequence[Computation], flags: Flags) -> None:
        self.writer, self.flags = Writer(flags), flags
        self.name = self.writer.fresh(identifier(title))
        self.helpers: list[str] = []
        self.known = parts[0].known
        spans = (part.span(a.strides, a.offset) for part in parts for a in part.accesses)
        wide = any(parts[0].counter(span) is torch.int64 for span in spans)
        self.index_dtype = torch.int64 if wide else torch.int32
        self._buffers = len(parts[0].inputs) + sum(len(part.outputs) for part in parts)
        self._pointers: dict[Hashable, tuple[Param, tuple[int, int]]] = {}
        self._numbers: dict[Hashable, tuple[Param, Any]] = {}

    def pointer(self, hint: str, dtype: torch.dtype, buffer: int, aligned: bool = True) -> str:
        if buffer not in self._pointers:
            param = Param(self.writer.fresh(hint), f"*{TYPES[dtype][0]}", aligned)
            self._pointers[buffer] = param, (buffer, 0)
        return self._pointers[buffer][0].name

    def scratch(self, hint: str, dtype: torch.dtype) -> str:
        return self.pointer(hint, dtype, self._buffers)

    def argument(self, hint: str, value: Any, dtype: torch.dtype) -> Node:
        """A number that is passed at launch."""
        key = (hint, structural_key(value), dtype)
        if key not in self._numbers:
            whole = not isinstance(value, int | float) and not dtype.is_floating_point
            hinted = whole and hint == "stride" and self.known(value % 16 == 0)
            param = Param(self.writer.fresh(hint), TYPES[dtype][0], hinted)
            self._numbers[key] = param, representable(value, dtype)
        return name(self._numbers[key][0].name, dtype, Shape())

    def size(self, value: Any, hint: str = "size", dtype: torch.dtype | None = None) -> Node:
        dtype = dtype or self.index_dtype
        return const(value, dtype) if isinstance(value, int) else self.argument(hint, value, dtype)

    def program_id(self, hint: str, axis: int) -> Node:
        return self.writer.let(hint, f"tl.program_id({axis})", torch.int32, Shape())

    def arange(self, hint: str, count: int, later_dims: int = 0) -> Node:
        """0 to `count`, along the dim of a block that has `later_dims` after it."""
        spread = f"[:{', None' * later_dims}]" if later_dims else ""
        shape = Shape(rows=count) if later_dims else Shape(lanes=count)
        return self.writer.once(hint, f"tl.arange(0, {count}){spread}", torch.int32, shape)

    def walk(self, space: Computation, axes: Sequence[int], index: Node, inside: bool) -> Walk:
        """`index` along `axes`. It is masked unless it is sure to stay `inside` them."""
        index = self.writer.keep("index", cast(index, self.index_dtype))
        if inside:
            return Walk(axes, index)
        return Walk(axes, index, self.writer.keep("inside", index < self.size(extent(space, axes))))

    def line(self, hint: str, template: str, *values: Node, shape: Shape | None = None) -> Node:
        """A new fp32 variable that holds `template`, filled with `values`."""
        text = template.format(*map(self.writer.tensor, values))
        return self.writer.let(hint, text, torch.float32, shape or Shape())

    def launch(self, comment: str, grid: Grid, warps: int, **options: Any) -> Launch:
        """The finished kernel, which takes part in programmatic dependent launch.

        `options` are those of `KernelSource`.
        """
        pointers, numbers = self._pointers.values(), self._numbers.values()
        params = tuple(param for param, _ in (*pointers, *numbers))
        head = f"@triton.jit\ndef {self.name}({', '.join(param.name for param in params)}):"
        functions = [*self.helpers, "\n".join([head, *self.writer.lines])]
        text = f"# {self.name}: {comment}\n" + "\n\n\n".join(functions) + "\n"
        source = KernelSource(self.name, text, params, warps, leads=True, follows=True, **options)
        return Launch(source, grid, tuple(at for _, at in pointers), tuple(n for _, n in numbers))


class Evaluator:
    """Writes the nodes of one computation, each load once in a scope.

    Args:
        first_output: The kernel's number for the computation's first output.
        streamed: The inputs that are read once, and so need no place in the cache.

    Attributes:
        folded: The variable of each field of a fold that has been written.
    """

    def __init__(
        self, kernel: Kernel, space: Computation, first_output: int, streamed: Sequence[int] = ()
    ) -> None:
        self.kernel, self.space, self._writer = kernel, space, kernel.writer
        self._first_output, self._streamed = first_output, streamed
        self.folded: dict[Node, Node] = {}

    def value(
        self, root: Node, walks: Sequence[Walk], given: Mapping[Node, Node] | None = None
    ) -> Node:
        """`root` over the block that `walks` make, where some nodes may be `given`."""
        done = {**self.folded, **(given or {})}
        for each in walk([root], lambda each: each not in done):
            if each not in done:
                done[each] = self._bound(each, [done[arg] for arg in each.args], walks)
        return done[root]

    def store(self, store: Store, value: Node, walks: Sequence[Walk]) -> None:
        """Makes `store`, with the kernel's own `value`."""
        conditions = [self.value(each, walks) for each in store.address_nodes]
        pointer, mask, _ = self._address(store.access, conditions, walks)
        dtype = self._dtype(store.access)
        text = self._writer.tensor(cast(value, torch.int32) if dtype is torch.bool else value)
        self._writer.line(f"tl.store({pointer}, {text}.to({TYPES[dtype][1]}){mask})")

    def _bound(self, value: Node, args: list[Node], walks: Sequence[Walk]) -> Node:
        if value.op is Op.NUMBER:
            number, dtype = self.space.numbers[value.detail]
            return self.kernel.argument("scalar", number, dtype)
        if value.op is Op.IOTA:
            return cast(self._offset(value.detail, walks), value.dtype)
        if value.op is Op.LOAD:
            return self._load(value, args, walks)
        return rebuild(value.op, args, value.dtype, value.detail)

    def _dtype(self, access: int) -> torch.dtype:
        buffer = self.space.accesses[access].buffer
        assert buffer is not None
        return self.space.spec(buffer).dtype

    def _load(self, value: Node, conditions: list[Node], walks: Sequence[Walk]) -> Node:
        """What a mask hides reads as zero."""
        access, dtype = value.detail
        axes = self.space.axes_under([value])[value]
        moving = [each for each in walks if not axes.isdisjoint(each.axes)]
        pointer, options, shape = self._address(access, conditions, moving)
        options += ", other=0" if options else ""
        if self.space.accesses[access].buffer in self._streamed:
            options += ', eviction_policy="evict_first"'
        loaded = self._writer.once("loaded", f"tl.load({pointer}{options})", dtype, shape)
        text = self._writer.text(loaded)
        if dtype is torch.bool:
            return name(f"({text} != 0)", dtype, shape)
        compute = COMPUTE_TYPES[dtype]
        return name(text if compute is dtype else f"{text}.to({TYPES[compute][1]})", compute, shape)

    def _address(
        self, access: int, conditions: list[Node], walks: Sequence[Walk]
    ) -> tuple[str, str, Shape]:
        """The pointers, and their mask. `conditions` are an `only_if` and a `plus`, or fewer."""
        space, buffer = self.space, self.space.accesses[access].buffer
        assert buffer is not None
        spec, output = space.spec(buffer), buffer - len(space.inputs)
        hint, number = (
            (f"in{buffer}", buffer) if output < 0 else ("out", self._first_output + output)
        )
        pointer = self.kernel.pointer(hint, spec.dtype, number, spec.aligned)
        mask = functools.reduce(
            Node.__and__, [*(each.valid for each in walks), *conditions[:1]], ALWAYS
        )
        terms = [self._offset(access, walks), *conditions[1:]]
        # The pointers must be as large a block as their mask.
        own = space.moving(space.accesses[access].strides)
        for at in (each.index for each in walks if own.isdisjoint(each.axes)):
            terms += [node(Op.MUL, (at, const(0, at.dtype)), at.dtype)] * (shape_of(at) != Shape())
        shape = functools.reduce(Shape.__or__, map(shape_of, terms))
        texts = (self._writer.text(self._writer.keep("at", each)) for each in terms)
        options = (
            "" if mask is ALWAYS else f", mask={self._writer.text(self._writer.keep('mask', mask))}"
        )
        return " + ".join([pointer, *(text for text in texts if text != "0")]), options, shape

    def _offset(self, number: int, walks: Sequence[Walk]) -> Node:
        """Axes that the access walks as one are not taken apart, which keeps its loads wide."""
        space, size, access = self.space, self.kernel.size, self.space.accesses[number]
        total = size(access.offset, "stride")
        for each in walks:
            runs: list[list[Any]] = []  # From the innermost: size, stride.
            for axis in reversed(each.axes):
                if runs and space.known(access.strides[axis] == runs[-1][0] * runs[-1][1]):
                    runs[-1][0] *= space.sizes[axis]
                else:
                    runs.append([space.sizes[axis], access.strides[axis]])
            inner = 1
            for at, (length, stride) in enumerate(runs, 1):
                index = each.index
                if not space.known(stride == 0):
                    index = apply(Op.QUOTIENT, index, size(inner)) if at > 1 else index
                    index = apply(Op.REST, index, size(length)) if at < len(runs) else index
                    total += index * size(stride, "stride")
                inner *= length
        return total


def extent(space: Computation, axes: Sequence[int]) -> int:
    return math.prod(space.sizes[axis] for axis in axes)
