"""Exported programs as plain graphs: user inputs in, user outputs out, and weights by name."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node

from truefold.backends.compiler.errors import LoweringError, Problem
from truefold.backends.compiler.graph import in_place, normalize
from truefold.backends.runtime.format import aliasing
from truefold.compat.torch_internals.graphs import export
from truefold.kernelgen.aten import eager_strides

aten = torch.ops.aten

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_GRAD_MODE = "wrap_with_set_grad_enabled"


@dataclass(frozen=True)
class FlatProgram:
    """The methods of a model, in the form that is easiest for a backend.

    Attributes:
        graphs: For each method, a graph of ATen calls. Its placeholders are the flattened
            inputs, and its output is the list of flattened outputs. A `get_attr` node names a
            weight, or has a branch of `cond` as `meta["graph"]`. Nothing is changed in place,
            but for `copy_` calls at the end, which update buffers and inputs. Nothing depends
            on strides.
        weights: Copies of the tensors that the graphs use. Methods share what the model shares.
    """

    graphs: dict[str, Graph]
    weights: dict[str, torch.Tensor]

    def changing_weights(self) -> frozenset[str]:
        """The weights that some method updates, or that share memory with one."""
        nodes = [node for graph in self.graphs.values() for node in normalize.updated(graph)]
        updated = [self.weights[str(node.target)] for node in nodes if node.op == "get_attr"]
        return frozenset(
            name
            for name, weight in self.weights.items()
            if any(weight is other or aliasing.may_overlap(weight, other) for other in updated)
        )


def flatten(programs: Mapping[str, ExportedProgram]) -> FlatProgram:
    """What a preprocess function is given, made simple. The programs are left as they are.

    >>> program = torch.export.export(torch.nn.Linear(4, 2), (torch.ones(3, 4),))
    >>> flat = flatten({"forward": program})
    >>> [str(node.target) for node in flat.graphs["forward"].nodes]
    ['input', 'weight', 'bias', 'aten.linear.default', 'output']
    """
    weights: dict[str, torch.Tensor] = {}
    graphs = {name: _method(name, program, weights) for name, program in programs.items()}
    used = {node.target for graph in graphs.values() for node in graph.find_nodes(op="get_attr")}
    # A graph reads a tied weight by one of its names, and the others cost nothing to keep.
    read = {id(tensor) for name, tensor in weights.items() if name in used}
    kept = {name: tensor for name, tensor in weights.items() if id(tensor) in read}
    try:
        return FlatProgram(graphs, aliasing.snapshot(kept))
    except TypeError as error:
        raise LoweringError([(None, f"the weight {error}")]) from None


def functional(program: ExportedProgram) -> ExportedProgram:
    """`program` with no in-place operation. Making it so takes seconds, so only if need be."""
    nodes = list(all_nodes(program.graph_module))
    if refused := list(in_place.refused_casts(nodes)):
        raise LoweringError(refused)
    # The same rewrite takes a tensor subclass, such as one of torchao's, apart into plain weights.
    wrapped = any(hasattr(weight, "__tensor_flatten__") for weight in program.state_dict.values())
    if not wrapped and not any(map(_needs_rewriting, nodes)):
        return program
    try:
        return export.functionalize(program, eager_strides.DECOMPOSITIONS)  # type: ignore[no-any-return]
    except AssertionError as error:
        constants = program.graph_signature.inputs_to_lifted_tensor_constants
        writers = [n for n in nodes if export.writes_arguments(n) and str(n.args[0]) in constants]
        if not writers:
            raise
        advice = "reach state through register_buffer alone, or use hf.lower for a language model"
        raise LoweringError(
            (node, f"{node.target} updates a tensor that export took for a constant; {advice}")
            for node in writers
        ) from error


def from_module(module: GraphModule) -> Graph:
    """A normalized copy of a functional graph whose placeholders are all inputs."""
    graph = Graph()
    inputs = [_input(graph, node) for node in module.graph.find_nodes(op="placeholder")]
    graph.output(_inline(module, graph, inputs))
    normalize.normalize(graph)
    return graph


def all_nodes(module: GraphModule) -> Iterator[Node]:
    """The nodes of `module`, and of its subgraphs."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from part.graph.nodes


def device_of(programs: Mapping[str, ExportedProgram]) -> torch.device:
    """The device that `programs` were exported on."""
    nodes = (node for program in programs.values() for node in program.graph.nodes)
    return home_device([node.meta.get("val") for node in nodes])


def home_device(values: Sequence[Any]) -> torch.device:
    """The device of a program with these values: its accelerator, if it uses one."""
    devices = {x.device for x in export.leaves(values) if isinstance(x, torch.Tensor)}
    others = sorted(devices - {torch.device("cpu")}, key=str)
    if len(others) > 1:
        raise LoweringError([(None, f"it uses several devices: {', '.join(map(str, others))}")])
    return others[0] if others else torch.device("cpu")


def _needs_rewriting(node: Node) -> bool:
    if export.higher_order_name(node.target) == "wrap_with_autocast":
        return True
    if node.target in eager_strides.DECOMPOSITIONS:
        examples = torch.fx.map_arg(node.args, lambda each: each.meta["val"])
        return eager_strides.may_differ(node.target, examples)
    return export.writes_arguments(node) and node.target is not aten.detach_.default


def _method(name: str, program: ExportedProgram, weights: dict[str, torch.Tensor]) -> Graph:
    program = functional(program)
    graph, problems = Graph(), list[Problem]()
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = list(zip(program.graph_signature.input_specs, placeholders, strict=True))
    values = {n: _input(graph, n) for spec, n in specs if spec.kind == InputKind.USER_INPUT}
    by_target = {node.name: value for node, value in values.items()}
    for spec, node in specs:
        if spec.kind in _WEIGHTS and spec.target is not None:
            source = program.state_dict if spec.target in program.state_dict else program.constants
            values[node] = graph.get_attr(_name(weights, name, spec.target, source[spec.target]))
            values[node].meta = dict(node.meta)
            by_target[spec.target] = values[node]
        elif spec.kind != InputKind.USER_INPUT:
            what = "calls an operator with side effects" if spec.target is None else spec.target
            problems.append((next(iter(node.users), None), f"{what} ({spec.kind.name.lower()})"))
    if problems:
        raise LoweringError(problems)

    results = _inline(program.graph_module, graph, [values[node] for node in placeholders])
    outputs, updates = [], []
    for output, result in zip(program.graph_signature.output_specs, results, strict=True):
        if output.kind == OutputKind.USER_OUTPUT:
            outputs.append(result)
        elif output.kind.name.endswith("_MUTATION") and output.target in by_target:
            updates.append((by_target[output.target], result))
        else:
            raise LoweringError([(None, f"it has an output of the kind {output.kind.name}")])
    for target, result in updates:
        graph.call_function(aten.copy_.default, (target, result)).meta["val"] = target.meta["val"]
    graph.output(outputs)
    normalize.normalize(graph)
    return graph


def _input(graph: Graph, original: Node) -> Node:
    node = graph.placeholder(str(original.target))
    node.meta = dict(original.meta)
    return node


def _name(weights: dict[str, torch.Tensor], method: str, name: str, tensor: Any) -> str:
    """The weight's own name, unless another method has a different tensor by that name."""
    while not _same(weights.setdefault(name, tensor), tensor):
        name = f"{method}.{name}"
    return name


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or ((a.dtype, a.device) == (b.dtype, b.device) and a.is_set_to(b))


def _inline(module: GraphModule, graph: Graph, inputs: Sequence[Any]) -> list[Any]:
    """Copies the calls of `module` into `graph`, and gives its results."""
    values: dict[Node, Any] = dict(
        zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
    )
    for node in module.graph.nodes:
        args = torch.fx.map_arg(node.args, values.__getitem__)
        if node.op == "output":
            return export.leaves(args[0])
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif export.higher_order_name(node.target) == _GRAD_MODE:
            values[node] = _inline(args[1], graph, args[2:])
        elif node.target is operator.getitem and isinstance(args[0], list):
            values[node] = args[0][args[1]]
        elif node.op != "placeholder":
            for operand in node.all_input_nodes:
                if isinstance(values[operand], GraphModule | torch.Tensor):
                    values[operand] = _attribute(graph, operand, values[operand])
            values[node] = graph.node_copy(node, values.__getitem__)
    raise AssertionError("a graph ends with its output")


def _attribute(graph: Graph, original: Node, value: GraphModule | torch.Tensor) -> Node:
    node = graph.get_attr(str(original.target))
    node.meta = dict(original.meta)
    if isinstance(value, GraphModule):
        node.meta["graph"] = from_module(value)
    else:
        node.meta["constant"] = value
        node.meta.setdefault("val", value)
    return node
