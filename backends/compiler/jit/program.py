"""One pass of a compiled graph, from its ATen calls to something that runs."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from truefold import symshape
from truefold.backends.compiler.fusion import matmul_passes, pipeline
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.compiler.jit import capturable, kernels, report
from truefold.backends.compiler.jit.layouts import TracedLayouts
from truefold.backends.compiler.jit.passes import batching, cleanup, ordering
from truefold.backends.compiler.jit.writer import FusedWriter, Writer
from truefold.backends.runtime.program.symbols import Symbols
from truefold.compat.torch_internals.calls import aten_calls
from truefold.symshape import torch_bridge

_REMEMBERED_SIZES = 1024


class AtenProgram:
    """Runs every node through ATen, for the reason given."""

    def __init__(self, module: GraphModule, reason: str) -> None:
        writer = Writer(module, module.graph)
        self._function = writer.function()
        self.kernels: list[report.Kernel] = []
        self.left = report.left_to_aten(writer.called, lambda node: reason)

    def __call__(self, inputs: list[Any]) -> list[Any]:
        with aten_calls.no_autocast():
            return self._function(inputs, (), ())


class Program:
    """Runs a graph as kernels and ATen calls. It empties the list of inputs that it is given.

    Attributes:
        uncapturable: Why a CUDA graph cannot stand in for it, or None.
    """

    def __init__(self, module: GraphModule, device: torch.device) -> None:
        graph = Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        placeholders = graph.find_nodes(op="placeholder")
        examples = [node.meta.get("val") for node in placeholders]
        sizes = Sizes(torch_bridge.from_traced(examples), examples, [n.name for n in placeholders])
        _prepare(graph, sizes, device)
        layouts = TracedLayouts(graph, sizes, device)
        fusion = pipeline.plan(
            graph, layouts, sizes, functools.partial(kernels.Kernels, device=device)
        )
        writer = FusedWriter(module, graph, sizes, layouts, fusion, device)

        self.device, self._function, self._kernels = device, writer.function(), writer.kernels
        self._numbers = symshape.compile_expressions(writer.numbers)
        self._symbols = Symbols(sizes.to_json())
        self._sources = list(self._symbols.sources.values())
        self._tables: dict[Hashable, tuple[Any, Any]] = {}
        self._lock = threading.Lock()
        launches = collections.Counter(fusion.launches.values())
        self.kernels = [
            report.Kernel(tuple(each.subgraph.operations), each.subgraph.shape, count)
            for each, count in launches.items()
        ]
        self.left = report.left_to_aten(writer.called, fusion.why)
        self.uncapturable = capturable.obstacle(graph, sizes, device)

    def key(self, inputs: Sequence[Any]) -> Hashable:
        """Equal for calls with the same sizes."""
        return tuple([source.read(inputs) for source in self._sources])

    def __call__(self, inputs: list[Any]) -> list[Any]:
        on_device = torch.cuda.device(self.device.index if self.device.type == "cuda" else -1)
        with on_device, aten_calls.no_autocast():
            table = self._tables.get(self.key(inputs)) or self._table(inputs)
            return self._function(inputs, *table)

    def _table(self, inputs: Sequence[Any]) -> tuple[Any, Any]:
        values = self._symbols.values(inputs)
        with self._lock:
            if len(self._tables) >= _REMEMBERED_SIZES:
                self._tables.clear()
            table = kernels.bind_all(self._kernels, values, self.device), self._numbers(values)
            return self._tables.setdefault(self.key(inputs), table)


def _prepare(graph: Graph, sizes: Sizes, device: torch.device) -> None:
    matmul_passes.broadcast_outer_products(graph)
    cleanup.move_scalars(graph, device)
    pipeline.detach_numbers(graph, sizes)
    graph.eliminate_dead_code()
    cleanup.unshare_views(graph)
    ordering.order_for_fusion(graph)
    batching.batch_casts(graph, device)
    batching.batch_updates(graph)
    pipeline.detach_numbers(graph, sizes)
