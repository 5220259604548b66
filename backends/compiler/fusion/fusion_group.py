"""A group of nodes in the terms of the reductions generator."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from truefold import symshape
from truefold.backends.compiler.fusion.layouts import Layouts
from truefold.backends.compiler.fusion.partition import Group
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.runtime.format import aliasing
from truefold.compat.torch_internals import tracing
from truefold.compat.torch_internals.graphs import export
from truefold.kernelgen.aten import iteration_space, lazy, lowering
from truefold.kernelgen.errors import NotFusable
from truefold.kernelgen.ir.computation import Computation, TensorSpec

# Past these a kernel gains nothing, and takes ever longer to compile.
_MAX_OPERATIONS = 64
_MAX_BUFFERS = 24

_SYMBOLIC = (symshape.SymInt, symshape.SymFloat, symshape.SymBool)
_UNREMARKABLE = ("_to_copy", "add", "mul", "sub", "div")
_LIBRARY_KERNELS = {
    "a matrix product": "_grouped_mm addbmm addmm addmv baddbmm bmm dot einsum linear matmul mm mv",
    "a convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d convolution "
    "convolution_backward",
}


@dataclass(frozen=True)
class _Value:
    """A subgraph's value: its inputs are numbered first, and then its calls."""

    number: int


class _Call(NamedTuple):
    target: Any
    args: Any
    kwargs: Any
    results: list[tuple[tuple[Any, ...], torch.dtype]]


@dataclass(frozen=True)
class Subgraph:
    """What a group computes, with no trace of where.

    Attributes:
        inputs: Each is a walk over a buffer, from an offset.
        outputs: Each is a value, and the strides to store it with.
        buffers: For each input, the first that is the same walk, and is read in its place.
        constant: The inputs that are weights which no call changes, where `claims` has said so.
    """

    inputs: list[tuple[TensorSpec, Any]]
    calls: list[_Call]
    outputs: list[tuple[_Value, tuple[Any, ...]]]
    buffers: list[int]
    constant: list[int]

    @property
    def operations(self) -> list[str]:
        return [
            rule_name(call.target) or call.target.__name__
            for call in self.calls
            if call.target is not operator.getitem
        ]

    @property
    def shape(self) -> str:
        """The first output's type and sizes."""
        (sizes, dtype), *_ = self.calls[self.outputs[0][0].number - len(self.inputs)].results
        return f"{aliasing.dtype_name(dtype)}{list(sizes)}"

    def computation(
        self,
        convert: Callable[[Any], Any] = lambda number: number,
        known: Any = symshape.known_true,
    ) -> Computation:
        """The generator's form, with each symbolic number put through `convert`.

        Raises:
            NotFusable: The calls do not make one kernel.
        """
        specs, _, results = self.lowered(convert, known, {})
        outputs, strides = zip(*results, strict=True)
        return iteration_space.assemble(
            self.title, specs, outputs, strides, known, at_seams=True
        ).computation

    def lowered(
        self, convert: Callable[[Any], Any], known: Any, rules: Mapping[Any, Callable[..., Any]]
    ) -> tuple[list[TensorSpec], list[lazy.Lazy], list[tuple[Any, tuple[Any, ...]]]]:
        """The inputs' specs, the lazy inputs, and the lazy outputs with their strides.

        `rules` come before the generator's own.
        """

        values: list[Any] = []
        of = _resolver(values, convert)
        specs = [TensorSpec(of(s.sizes), of(s.strides), s.dtype) for s, _ in self.inputs]
        values += [lazy.source(i, specs[i], of(self.inputs[i][1])) for i in self.buffers]
        for target, args, kwargs, results in self.calls:
            if target is operator.getitem:
                values.append(values[args[0].number][args[1]])
                continue
            if target in rules:
                values.append(rules[target](*of(args), **of(kwargs)))
                continue
            made = lowering.lower(target, of(args), of(kwargs), of(results), known)
            values.append(made if export.returns_several(target) else made[0])
        return specs, values[: len(specs)], list(of(self.outputs))

    def run_in_aten(self, convert: Callable[[Any], Any], *buffers: torch.Tensor) -> None:
        """Does a launch's work by torch's operations, which take an empty tensor too."""

        values: list[Any] = []
        of = _resolver(values, convert)
        for (spec, offset), x in zip(self.inputs, buffers, strict=False):
            walk = (spec.sizes, spec.strides, offset + x.storage_offset())
            values.append(x.as_strided(*of(walk)))
        for target, args, kwargs, _ in self.calls:
            values.append(target(*of(args), **of(kwargs)))
        for (value, _), x in zip(self.outputs, buffers[len(self.inputs) :], strict=True):
            x.copy_(of(value))

    def too_slight(self) -> str | None:
        """Why a kernel of its own would not repay compiling, or None."""
        (call, *others), kind = self.calls, lowering.kind_of(self.operations[0])
        floats = call.results[0][1].is_floating_point and self.inputs
        if not others and "empty" in self.operations[0]:
            return "it only allocates"
        if others or floats or kind == "reduction":
            return None
        return "it is one small step, with nothing to fuse it with"

    @property
    def title(self) -> str:
        names = dict.fromkeys(name for name in self.operations if lowering.kind_of(name) != "view")
        notable = [name for name in names if name not in _UNREMARKABLE] or list(names)
        return "_".join(name.rpartition(":")[2].strip("_") for name in notable[:3])


class Subgraphs:
    """Answers the partitioner's questions about one graph."""

    def __init__(self, layouts: Layouts, sizes: Sizes) -> None:
        self._layouts, self._sizes = layouts, sizes
        self._refusals: dict[Hashable, str | None] = {}
        self._descriptions: dict[Node, tuple[str, str]] = {}

    def obstacle(self, node: Node) -> str | None:
        """Why `node` cannot be in any kernel, or None."""
        if (kind := kind_of(node)) is None:
            return _why_unknown(node)
        if kind == "view" and not self._layouts.is_view(node):
            return "it is a view whose strides are not known in advance"
        if self._results(node) is None:
            return "its size depends on data, or it is not on the kernels' device"
        for operand in node.all_input_nodes:
            if operand not in self._layouts and not self._is_number(operand, node):
                return "an operand depends on data, or is not on the kernels' device"
        shapes = [
            self._layouts[n].sizes for n in (node, *node.all_input_nodes) if n in self._layouts
        ]
        if any(symshape.known_true(size == 0) for shape in shapes for size in shape):
            return "a tensor is empty"
        return None

    def refusal(self, group: Group) -> str | None:
        """Why the nodes of `group` do not make one kernel, or None."""
        operations = sum(not self._layouts.is_view(node) for node in group.nodes)
        buffers = len(set(self._buffers(group))) + len(group.outputs)
        if operations > _MAX_OPERATIONS or buffers > _MAX_BUFFERS:
            return "it has too many operands for one kernel"
        if not group.outputs or any(node not in self._layouts for node in group.outputs):
            return "its results are not all plain tensors"
        if (key := self.key(group)) not in self._refusals:
            try:
                self.subgraph(group).computation()
                self._refusals[key] = None
            except (NotFusable, symshape.UndecidableError) as error:
                self._refusals[key] = str(error)
        return self._refusals[key]

    def key(self, group: Group) -> Hashable:
        """Equal for groups with equal subgraphs, such as those of a model's layers."""
        number = {node: index for index, node in enumerate((*group.inputs, *group.nodes))}
        calls = ((*self._describe(n), *map(number.get, n.all_input_nodes)) for n in group.nodes)
        inputs = (self._describe(node)[1] for node in group.inputs)
        return (*inputs, *calls, *map(number.get, group.outputs), *self._buffers(group))

    def _buffers(self, group: Group) -> list[int]:
        tensors = (node for node in group.inputs if node in self._layouts)
        walks = [(self._layouts[node].root, self._describe(node)[1]) for node in tensors]
        return [walks.index(walk) for walk in walks]

    def main_inputs(self, group: Group) -> list[Node]:
        """The tensors of which `group` reads the most elements."""
        counts = {}
        for layout in (self._layouts[n] for n in group.inputs if n in self._layouts):
            dims = zip(layout.sizes, layout.strides, strict=True)
            walked = (size for size, stride in dims if not symshape.known_true(stride == 0))
            counts[layout.root] = self._sizes.typical(math.prod(walked))
        return [root for root, count in counts.items() if count == max(counts.values())]

    def _describe(self, node: Node) -> tuple[str, str]:
        """Its call and its value, in words that hold no name."""
        if node not in self._descriptions:
            slot: dict[Node, Any] = {
                operand: _Value(i) for i, operand in enumerate(node.all_input_nodes)
            }
            call = node.target, torch.fx.map_arg((node.args, node.kwargs), slot.get)
            layout = self._layouts.get(node)
            where = (layout.strides, layout.offset) if layout else self._sizes.of(node)
            constant = layout and "unchanging" in layout.root.meta
            self._descriptions[node] = repr(call), repr((self._results(node), where, constant))
        return self._descriptions[node]

    def subgraph(self, group: Group) -> Subgraph:
        layouts = self._layouts
        tensors = [node for node in group.inputs if node in layouts]
        values: dict[Node, Any] = {n: _Value(i) for i, n in enumerate((*tensors, *group.nodes))}
        values |= {node: self._sizes.of(node) for node in group.inputs if node not in layouts}
        inputs = [
            (
                TensorSpec(layouts[n].sizes, layouts[n].strides, n.meta["val"].dtype),
                layouts[n].offset,
            )
            for n in tensors
        ]
        calls = [
            _Call(
                n.target, *torch.fx.map_arg((n.args, n.kwargs), values.get), self._results(n) or []
            )
            for n in group.nodes
        ]
        outputs = [(values[n], layouts[n].strides) for n in group.outputs]
        constant = [i for i, n in enumerate(tensors) if "unchanging" in layouts[n].root.meta]
        return Subgraph(inputs, calls, outputs, self._buffers(group), constant)

    def _results(self, node: Node) -> list[tuple[tuple[Any, ...], torch.dtype]] | None:
        if node in self._layouts:
            return [(self._layouts[node].sizes, node.meta["val"].dtype)]
        examples = node.meta.get("val")
        if not isinstance(examples, tuple | list):
            return None
        shapes = [self._sizes.shape(x) if isinstance(x, torch.Tensor) else None for x in examples]
        results = [(s, x.dtype) for s, x in zip(shapes, examples, strict=True) if s is not None]
        return results if len(results) == len(examples) else None

    def _is_number(self, operand: Node, user: Node) -> bool:
        number = self._sizes.of(operand)
        if isinstance(number, symshape.SymFloat | symshape.SymBool):
            # The generator promotes any symbolic number as it would an int.
            tensors = [n.meta["val"] for n in user.all_input_nodes if n in self._layouts]
            return bool(tensors) and all(x.is_floating_point() for x in tensors)
        return number is not None


def rule_name(target: object) -> str | None:
    """The name under which the generator would have a rule for `target`."""
    return tracing.operator_name(target) if export.is_operator(target) else None


def kind_of(node: Node) -> lowering.Kind | None:
    """What the generator takes `node` for; None if it has no rule."""
    return lowering.kind_of(rule_name(node.target) or "")


def _why_unknown(node: Node) -> str:
    if (name := export.base_name(node.target)) is None:
        return "it is not an ATen operator"
    for what, names in _LIBRARY_KERNELS.items():
        if name in names.split():
            return f"it is {what}, which the vendor's library does best"
    if "attention" in name:
        return "it is attention, which has fused kernels of its own"
    if name == "copy_":
        return "it updates a buffer or an input"
    if export.is_random(node.target):
        return "it draws random numbers from torch's generator"
    return "the generator has no rule for it"


def _resolver(values: list[Any], convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Gives a nest with each `_Value` looked up in `values`, and each symbolic number converted."""

    def one(item: Any) -> Any:
        if isinstance(item, _Value):
            return values[item.number]
        return convert(item) if isinstance(item, _SYMBOLIC) else item

    return lambda nest: map_aggregate(nest, one)
