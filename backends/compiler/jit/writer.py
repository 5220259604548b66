"""Writes a partitioned graph as one straight-line function, which drops each value at its last use.

Its text holds only numbered names and the operators' keywords. All else reaches it as an object.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from truefold.backends.compiler.fusion.block_writer import known_number
from truefold.backends.compiler.fusion.fusion_group import kind_of
from truefold.backends.compiler.fusion.layouts import Layout, Layouts
from truefold.backends.compiler.fusion.partition import Group
from truefold.backends.compiler.fusion.pipeline import Fusion
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.compiler.jit.kernels import Kernels
from truefold.backends.compiler.jit.passes import cleanup, editing
from truefold.compat.torch_internals.calls import aten_calls
from truefold.compat.torch_internals.graphs import buffers, export

# Takes the inputs in a list, which it empties, then the launchers and the numbers for their sizes.
Function = Callable[[list[Any], Sequence[Callable[..., None]], Sequence[Any]], list[Any]]

_VARIABLE = re.compile(r"\bv\d+")
# Their results are always contiguous and aligned.
_PREDICTABLE = ("addmm", "bmm", "mm")
_IN_PLACE = {
    getattr(getattr(torch.ops.aten, name), overload): getattr(
        getattr(torch.ops.aten, f"{name}_"), overload
    )
    for name, overload in (
        ("index_add", "default"),
        ("index_copy", "default"),
        ("index_put", "default"),
        ("scatter", "src"),
        ("scatter", "value"),
        ("scatter_add", "default"),
    )
}


class Writer:
    """Writes each node as its own call.

    Attributes:
        called: The nodes that it has written so.
    """

    def __init__(self, module: GraphModule, graph: Graph) -> None:
        self._module, self._graph = module, graph
        placeholders = graph.find_nodes(op="placeholder")
        self._values = {node: f"v{index}" for index, node in enumerate(placeholders)}
        self._inputs = list(self._values.values())
        self._steps: list[str] = []
        self._objects: dict[str, Any] = {}
        self.called: list[Node] = []

    def function(self) -> Function:
        for node in self._graph.nodes:
            if node.op == "call_function":
                self._write(node)
        results = self._argument(self._graph.output_node().args[0], self._graph.output_node())
        lines = [
            f"[{', '.join(self._inputs)}] = inputs; inputs.clear()",
            *self._steps,
            f"return {results}",
        ]
        last_use = {name: at for at, line in enumerate(lines) for name in _VARIABLE.findall(line)}
        for name, at in last_use.items():
            lines[at] += f"; del {name}" * (at < len(lines) - 1)
        text = "\n    ".join(["def run(inputs, launch, numbers):", *lines])
        exec(compile(text, "<compiled graph>", "exec"), self._objects)
        function: Function = self._objects.pop("run")
        return function

    def _write(self, node: Node) -> None:
        self._values[node] = self._call(node)

    def _call(self, node: Node) -> str:
        target = self._target(node)
        args, kwargs = list(node.args), dict(node.kwargs)
        if export.is_operator(target):
            args, kwargs = export.by_position(node)
            target = aten_calls.caller(target) if export.base_name(target) else target
        arguments = [self._argument(each, node) for each in args]
        if kwargs:
            arguments.append(f"**{self._argument(kwargs, node)}")
        self.called.append(node)
        if target is operator.getitem:
            return self._step("{}[{}]".format(*arguments))
        return self._step(f"{self._object(target)}({', '.join(arguments)})")

    def _target(self, node: Node) -> Any:
        return node.target

    def _argument(self, value: Any, user: Node) -> str:
        if isinstance(value, Node):
            return self._value(value, user)
        if not any(isinstance(leaf, Node) for leaf in _leaves(value)):
            return self._object(value)
        if isinstance(value, dict):
            pairs = (f"{self._object(k)}: {self._argument(v, user)}" for k, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        is_slice = isinstance(value, slice)
        parts = (value.start, value.stop, value.step) if is_slice else value
        items = "".join(f"{self._argument(each, user)}, " for each in parts)
        return (
            f"slice({items})"
            if is_slice
            else f"[{items}]"
            if isinstance(value, list)
            else f"({items})"
        )

    def _value(self, node: Node, user: Node) -> str:
        if node.op == "get_attr":
            return self._object(operator.attrgetter(str(node.target))(self._module))
        return self._values[node]

    def _step(self, expression: str) -> str:
        name = f"v{len(self._inputs) + len(self._steps)}"
        self._steps.append(f"{name} = {expression}")
        return name

    def _object(self, value: object) -> str:
        name = f"c{len(self._objects)}"
        self._objects[name] = value
        return name


class FusedWriter(Writer):
    """Writes each group as a launch, and each chain of views as one step.

    Attributes:
        kernels: What `launch[i]` stands for.
        numbers: What `numbers[i]` stands for.
    """

    def __init__(
        self,
        module: GraphModule,
        graph: Graph,
        sizes: Sizes,
        layouts: Layouts,
        fusion: Fusion[Kernels],
        device: torch.device,
    ) -> None:
        super().__init__(module, graph)
        self._sizes, self._layouts, self._fusion = sizes, layouts, fusion
        self._empty = self._object(buffers.allocator(device))
        self._view = self._object(buffers.viewer())
        self._raw_memory = bool(cleanup.raw_memory_readers(graph))
        self._ours: set[Node] = set()
        self._checked: dict[Node, str] = {}
        self._places: dict[str, int] = {}
        self.kernels = list(dict.fromkeys(fusion.launches.values()))
        self.numbers: list[Any] = []

    def _write(self, node: Node) -> None:
        group = self._fusion.groups.get(node)
        if group is None:
            self._aten(node)
        elif node is group.nodes[-1] and group in self._fusion.launches:
            self._launch(group)
        elif node is group.nodes[-1]:
            for member in group.nodes:
                self._aten(member)

    def _aten(self, node: Node) -> None:
        if node.target is known_number or self._layouts.is_view(node):
            return
        self._values[node] = self._call(node)
        if export.writes_arguments(node):
            self._checked = {n: name for n, name in self._checked.items() if n in self._ours}
        elif node in self._layouts and export.base_name(node.target) in _PREDICTABLE:
            self._checked[node] = self._values[node]
        elif node in self._layouts and kind_of(node) == "pointwise":
            self._values[node] = self._memory(node)  # A pass may have chosen its strides.

    def _target(self, node: Node) -> Any:
        """A scatter into a tensor that nothing else reads need not copy it first."""
        if (in_place := _IN_PLACE.get(node.target)) is None:
            return node.target
        base = node.all_input_nodes[0]
        private = len(base.users) == 1 and export.returns_fresh_memory(base.target)
        once = _leaves((node.args, node.kwargs)).count(base) == 1
        alike = editing.same_strides(base.meta["val"], node.meta["val"])
        return in_place if private and once and alike else node.target

    def _launch(self, group: Group) -> None:
        layouts = self._layouts
        inputs = [self._memory(layouts[node].root) for node in group.inputs if node in layouts]
        for node in group.outputs:
            dtype = self._object(node.meta["val"].dtype)
            buffer = self._step(f"{self._empty}({self._geometry(layouts[node])}, {dtype})")
            self._values[node] = self._checked[node] = buffer
            self._ours.add(node)
        index = self.kernels.index(self._fusion.launches[group])
        outputs = [self._values[node] for node in group.outputs]
        self._steps.append(f"launch[{index}]({', '.join(inputs + outputs)})")

    def _value(self, node: Node, user: Node) -> str:
        if node.target is known_number:
            return self._number(self._sizes.of(node))
        if not self._layouts.is_view(node):
            return super()._value(node, user)
        layout = self._layouts[node]
        # These may need the very storage that the graph was given, and not a copy.
        aliases = user.op == "output" or export.writes_arguments(user) or self._raw_memory
        if layout.root not in self._ours and (aliases or editing.is_view(user)):
            return self._call(node)
        base, offset = self._memory(layout.root), self._number(layout.offset)
        return self._step(f"{self._view}({base}, {self._geometry(layout)}, {offset})")

    def _memory(self, root: Node) -> str:
        """`root`, sure to be aligned and as its layout says."""
        if root not in self._checked:
            x, strides = super()._value(root, root), self._tuple(self._layouts[root].strides)
            fits = f"{x}.stride() == {strides} and not {x}.data_ptr() & 15"
            self._checked[root] = self._step(
                f"{x} if {fits} else {self._object(conform)}({x}, {strides})"
            )
        return self._checked[root]

    def _geometry(self, layout: Layout) -> str:
        return f"{self._tuple(layout.sizes)}, {self._tuple(layout.strides)}"

    def _tuple(self, numbers: tuple[Any, ...]) -> str:
        if all(isinstance(each, int) for each in numbers):
            return self._object(numbers)
        return f"({''.join(f'{self._number(each)}, ' for each in numbers)})"

    def _number(self, number: Any) -> str:
        if isinstance(number, int | float):
            return self._object(number)
        place = self._places.setdefault(repr(number), len(self.numbers))
        self.numbers[place : place + 1] = [number]
        return f"numbers[{place}]"


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    torch.fx.node.map_aggregate(value, found.append)
    return found


def conform(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """`tensor`, or a copy, at an aligned address and with these strides wherever they matter."""
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if tensor.data_ptr() % 16 or any(size > 1 and a != b for size, a, b in dims):
        return copy_into(tensor.new_empty_strided(tensor.shape, strides), tensor)
    return tensor


def copy_into(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, which also takes a target that is expanded as its source is."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(source[once])
    return target
