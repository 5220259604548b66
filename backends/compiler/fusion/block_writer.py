"""Writes a partitioned graph as a block of launches, views and ATen calls."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from truefold import symshape
from truefold.backends.compiler.fusion import attention_passes, buffer_reuse, epilogue_passes
from truefold.backends.compiler.fusion.layouts import Layouts
from truefold.backends.compiler.fusion.partition import Group
from truefold.backends.compiler.graph import normalize
from truefold.backends.compiler.graph.block_writer import Argument, BlockWriter, Context, write
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.compat.torch_internals.graphs import export

aten = torch.ops.aten

# Their results are always contiguous, so checking that once is cheaper than a chain of views.
_PREDICTABLE = ("addmm", "baddbmm", "bmm", "embedding", "linear", "mm")


def known_number() -> Any:
    """Stands in a graph for a number that follows from the inputs' sizes."""
    raise NotImplementedError


class FusedWriter(BlockWriter):
    """Collects a fused block, and the slots that it reads.

    Args:
        groups: The group of each fused node.
        launches: For each group that has kernels, the content of its slot. Groups that do the
            same have the same object. Any other group is left to ATen.
        why: For each node that is left to ATen, the reason.
        fixed: The weights that are sure to stay contiguous and aligned.

    Attributes:
        addressed: The weights that are read with no `conform`.
    """

    def __init__(
        self,
        graph: Graph,
        context: Context,
        sizes: Sizes,
        layouts: Layouts,
        groups: dict[Node, Group],
        launches: dict[Group, Any],
        why: Callable[[Node], str],
        fixed: Collection[str],
    ) -> None:
        super().__init__(graph, context)
        self._graph, self._sizes, self._layouts = graph, sizes, layouts
        self._groups, self._launches, self._why, self._fixed = groups, launches, why, fixed
        self.slots: list[dict[str, Any]] = []
        self.addressed: list[str] = []
        self._slot_numbers: dict[object, int] = {}
        self._laid_out: dict[Node, Argument] = {}
        self._position = {node: index for index, node in enumerate(graph.nodes)}
        self._predecessors = buffer_reuse.reuse(self._lifetimes())

    def write(self) -> dict[str, Any]:
        for node in self._graph.nodes:
            group = self._groups.get(node)
            if group is None:
                if node.op == "call_function" and not self._is_lazy(node):
                    self._aten(node)
            elif node is group.nodes[-1] and group in self._launches:
                self._launch(group)
            elif node is group.nodes[-1]:
                for member in itertools.filterfalse(self._is_lazy, group.nodes):
                    self._aten(member)
        return self.finish(self._graph)

    def value(self, node: Node) -> Argument:
        if node in self.values or not self._is_lazy(node):
            return super().value(node)
        layout = self._layouts.get(node)
        if node.target is known_number:
            self.values[node] = self._number(self._sizes.of(node))
        elif self._is_written(node):
            self.call(node)  # The memory that kernels read may be a copy.
        elif layout and (layout.root in self._laid_out or _is_predictable(layout.root)):
            geometry = (self._tuple(layout.sizes), self._tuple(layout.strides))
            view = (self._memory(layout.root), *geometry, self._number(layout.offset))
            self.values[node] = self.add("aten.as_strided.default", *view)
        else:
            self.call(node)
        return self.values[node]

    def _is_lazy(self, node: Node) -> bool:
        """Whether `node` needs a step only if an ATen call or the caller wants it."""
        return node.target is known_number or self._layouts.is_view(node)

    def _is_written(self, view: Node) -> bool:
        users = (user for user in view.users if user.args and user.args[0] is view)
        return any(
            self._is_written(user) if self._is_lazy(user) else export.writes_arguments(user)
            for user in users
        )

    def _aten(self, node: Node) -> None:
        if node.target is attention_passes.attention_mask:
            self._attention_mask(node)
            return
        if node.target in epilogue_passes.CALLS:
            name = f"truefold.{node.target.__name__}"
            self.values[node] = self.add(name, *self.argument(node.args, node))
            self.steps[-1]["why"] = "the library applies the ReLU as it stores the product"
            return
        self.call(node)
        if export.is_operator(node.target) or export.higher_order_name(node.target):
            self.steps[-1]["why"] = self._why(node)

    def _attention_mask(self, node: Node) -> None:
        memo, arguments = self._slot({"memo": None}, node), self.argument(node.args, node)
        # Any device but the context's is written as the CPU.
        elsewhere = dataclasses.replace(self.context, device=torch.device("meta"))
        on_cpu = {"block": write(node.all_input_nodes[0].meta["graph"], elsewhere)}
        elements = self._number(node.meta["elements"])
        self.values[node] = self.add("truefold.attention_mask", memo, *arguments, on_cpu, elements)

    def _launch(self, group: Group) -> None:
        inputs = [self._memory(self._layouts[n].root) for n in group.inputs if n in self._layouts]
        # A write goes into one of the inputs.
        outputs = [self._allocate(n) for n in group.outputs if not export.writes_arguments(n)]
        content = self._launches[group]
        self.add("truefold.launch", self._slot(content, id(content)), *inputs, *outputs)

    def _allocate(self, node: Node) -> Argument:
        if node in self._predecessors:
            buffer = self.values[self._predecessors[node]]
        else:
            sizes, strides, dtype = self._description(node)
            options = {"dtype": dtype, "device": {"device": "module"}}
            buffer = self.add("aten.empty_strided.default", sizes, strides, **options)
        self.values[node] = self._laid_out[node] = buffer
        return buffer

    def _memory(self, root: Node) -> Argument:
        """`root`, sure to be as its layout says."""
        if root not in self._laid_out:
            buffer = self.value(root)
            name = buffer.get("weight")
            if name in self._fixed:
                self.addressed.append(name)
            else:
                buffer = self.add("truefold.conform", buffer, *self._description(root))
            self._laid_out[root] = buffer
        return self._laid_out[root]

    def _description(self, root: Node) -> tuple[Argument, Argument, Argument]:
        layout, dtype = self._layouts[root], self.argument(root.meta["val"].dtype, root)
        return self._tuple(layout.sizes), self._tuple(layout.strides), dtype

    def _tuple(self, numbers: tuple[Any, ...]) -> Argument:
        return self._slot({"sizes": [symshape.to_json(number) for number in numbers]})

    def _number(self, number: Any) -> Argument:
        plain = isinstance(number, int | float)
        return number if plain else self._slot({"number": symshape.to_json(number)})

    def _slot(self, content: dict[str, Any], key: object = None) -> Argument:
        key = json.dumps(content) if key is None else key
        if key not in self._slot_numbers:
            self._slot_numbers[key] = len(self.slots)
            self.slots.append(content)
        return {"slot": self._slot_numbers[key]}

    def _runs_at(self, node: Node) -> int:
        return self._position[self._groups[node].nodes[-1] if node in self._groups else node]

    def _lifetimes(self) -> list[buffer_reuse.Lifetime[Node]]:
        lifetimes = []
        for node, layout in self._layouts.items():
            group = self._groups.get(node)
            ours = group in self._launches
            if layout.root is not node or node.op != "call_function":
                continue
            if group and ours and node not in group.outputs:
                continue
            readers = self._readers(node)
            # An ATen call that may return a view would keep the memory in use for longer.
            private = all(
                self._groups.get(r) in self._launches or normalize.owns_memory(r) for r in readers
            )
            dtype = node.meta["val"].dtype
            kind = repr((layout.sizes, layout.strides, dtype)) if ours and private else None
            size = self._sizes.typical(math.prod(layout.sizes)) * dtype.itemsize
            born = self._runs_at(node)
            last_read = max(map(self._runs_at, readers), default=born)
            lifetimes.append(buffer_reuse.Lifetime(node, born, last_read, size, kind))
        return lifetimes

    def _readers(self, node: Node) -> list[Node]:
        return [r for u in node.users for r in (self._readers(u) if self._is_lazy(u) else (u,))]


def _is_predictable(root: Node) -> bool:
    return export.base_name(root.target) in _PREDICTABLE
