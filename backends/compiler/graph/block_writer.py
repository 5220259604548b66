"""From the nodes of a flat graph to the steps of a block, which are JSON."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from truefold.backends.compiler.errors import Problem
from truefold.backends.compiler.graph import markers, normalize
from truefold.backends.compiler.graph.own_operators import IN_ATEN
from truefold.backends.runtime.errors import FormatError
from truefold.backends.runtime.format import aliasing
from truefold.backends.runtime.program import operators
from truefold.backends.runtime.program.linker import Block
from truefold.backends.runtime.program.operators import Operation
from truefold.compat.torch_internals.graphs import export

Argument = Any

_PYTHON_NAMES = {function: name for name, function in operators.PYTHON.items()} | {
    torch.sym_sqrt: "sqrt",
    torch.sym_sum: "sym_sum",
    operator.not_: "sym_not",
    math.pow: "pow",
    min: "sym_min",
    max: "sym_max",
}


@dataclass
class Context:
    """What the blocks of one module share while they are written.

    Attributes:
        device: The device that the graphs were exported on.
        weights: The module's tensors. Constants that a graph holds itself are added.
        unlisted: If it is not None, operators off the allowlist are collected here and not
            refused. That is for a module that never leaves this process.
        problems: What could not be written.
    """

    device: torch.device
    weights: dict[str, torch.Tensor]
    unlisted: dict[str, Operation] | None = None
    problems: list[Problem] = field(default_factory=list)


class BlockWriter:
    """Collects the steps of one block."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.context = context
        placeholders = graph.find_nodes(op="placeholder")
        self.values: dict[Node, Argument] = {n: {"value": i} for i, n in enumerate(placeholders)}
        self.steps: list[dict[str, Any]] = []
        self._inputs = len(placeholders)

    def add(self, op: str, *args: Argument, **kwargs: Argument) -> Argument:
        """Appends a step, and gives the argument that stands for its result."""
        self.steps.append({"op": op, "args": list(args), **({"kwargs": kwargs} if kwargs else {})})
        return {"value": self._inputs + len(self.steps) - 1}

    def call(self, node: Node) -> None:
        """Appends the step that does what `node` does."""
        if node.target is markers.written:
            self.values[node] = self.value(node.all_input_nodes[0])
            return
        if node.target is markers.dequantized:
            self.values[node] = self._dequantized(node)
            return
        if str(node.target) in IN_ATEN:
            self.values[node] = self._traced(node)
            return
        args, kwargs = list(node.args), dict(node.kwargs)
        if export.is_operator(node.target):
            args, kwargs = export.by_position(node)
        elif node.target is torch.sym_sum and not isinstance(args[0], list | tuple):
            args = [args]
        op = self._name(node)
        encoded = {key: self.argument(value, node) for key, value in kwargs.items()}
        self.values[node] = self.add(op, *self.argument(args, node), **encoded)

    def finish(self, graph: Graph) -> Block:
        """The block, whose outputs are those of `graph`."""
        output = graph.output_node()
        outputs = self.argument(output.args[0], output)
        return {"inputs": self._inputs, "steps": self.steps, "outputs": outputs}

    def value(self, node: Node) -> Argument:
        """The argument that stands for `node`."""
        if node not in self.values:
            self.values[node] = self._attribute(node)
        return self.values[node]

    def argument(self, value: Any, user: Node) -> Argument:
        """`value`, an argument of `user`, as JSON."""
        if isinstance(value, Node):
            return self.value(value)
        if isinstance(value, list | tuple):
            return [self.argument(item, user) for item in value]
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if isinstance(value, torch.dtype):
            return {"dtype": aliasing.dtype_name(value)}
        if isinstance(value, torch.device):
            return {"device": "module" if value.type == self.context.device.type else "cpu"}
        if isinstance(value, torch.memory_format):
            return {"memory_format": str(value).removeprefix("torch.")}
        if value is torch.strided:
            return {"layout": "strided"}
        self.context.problems.append((user, f"{user.target} has the argument {value!r}"))
        return None

    def _dequantized(self, node: Node) -> Argument:
        words, scales, zeros, bits = self.argument(node.args, node)
        matrix, add = node.meta["val"], self.add
        options = {"dtype": {"dtype": "int32"}, "device": {"device": "module"}}
        shifts = add("aten.arange.start_step", 0, 32, bits, **options)
        fields = add("aten.unsqueeze.default", words, 3)  # [outputs, groups, words, 1]
        shifted = add("aten.bitwise_right_shift.Tensor", fields, shifts)
        levels = add("aten.bitwise_and_.Scalar", shifted, 2**bits - 1)
        centred = add("aten.sub.Tensor", add("aten.flatten.using_ints", levels, 2), zeros)
        return add(
            "aten.reshape.default", add("aten.mul_.Tensor", centred, scales), [*matrix.shape]
        )

    def _traced(self, node: Node) -> Argument:
        """Appends the ATen calls that stand for one of our own operators."""
        function, operands = IN_ATEN[str(node.target)], node.all_input_nodes

        def call(*values: Any) -> Any:
            return function(*map_arg(node.args, dict(zip(operands, values, strict=True)).get))

        graph = make_fx(call, tracing_mode="symbolic")(
            *(each.meta["val"] for each in operands)
        ).graph
        normalize.normalize(graph)
        inputs = graph.find_nodes(op="placeholder")
        self.values.update(zip(inputs, map(self.value, operands), strict=True))
        for each in graph.nodes:
            if each.op == "call_function":
                self.call(each)
        return self.value(graph.output_node().all_input_nodes[0])

    def _attribute(self, node: Node) -> Argument:
        if "graph" in node.meta:
            return {"block": write(node.meta["graph"], self.context)}
        weights, name = self.context.weights, str(node.target)
        if (constant := node.meta.get("constant")) is not None:
            name = f"constant.{len(weights)}"
            weights[name] = constant.detach().clone()
        tensor = weights[name]
        if tensor.device.type == self.context.device.type:
            return {"weight": name}
        # A CPU tensor in a GPU program. Weights all move with the module, so bring it back.
        if any(u.target is torch.ops.aten.copy_.default and u.args[0] is node for u in node.users):
            self.context.problems.append((None, f"{name} is updated, and is not on the GPU"))
        if tensor.dim():
            return self.add("aten._to_copy.default", {"weight": name}, device={"device": "cpu"})
        scalar, dtype = self.argument([tensor.item(), tensor.dtype], node)
        return self.add("aten.scalar_tensor.default", scalar, dtype=dtype, device={"device": "cpu"})

    def _name(self, node: Node) -> str:
        target: Any = node.target
        python = export.higher_order_name(target) or _PYTHON_NAMES.get(target)
        if python in operators.PYTHON:
            return f"python.{python}"
        name = str(target) if export.is_operator(target) else python or _describe(target)
        problem = node.meta.get("problem")
        try:
            operators.resolve(name)
        except FormatError:
            if self.context.unlisted is not None and export.is_operator(target):
                self.context.unlisted[name] = operators.of(target)
            elif export.base_name(target) or not export.is_operator(target):
                # A custom operator is listed in the header, and `load` must be told to allow it.
                problem = problem or f"{name} is not among the operators that a file may call"
        if problem:
            self.context.problems.append((node, problem))
        return name


def write(graph: Graph, context: Context) -> Block:
    """The block that makes one call for each node of `graph`."""
    writer = BlockWriter(graph, context)
    for node in graph.nodes:
        if node.op.startswith("call_"):
            writer.call(node)
    return writer.finish(graph)


def _describe(target: object) -> str:
    return getattr(target, "__name__", None) or str(target)
