"""`torch.compile(model, backend="truefold")`, which torch finds through an entry point."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from truefold import frameguard
from truefold.backends.compiler.errors import LoweringError
from truefold.backends.compiler.fusion import jit_planner, pipeline
from truefold.backends.compiler.graph import block_writer, flat
from truefold.backends.compiler.graph.sizes import Sizes
from truefold.backends.runtime.fusion.backend import Method
from truefold.compat import routes
from truefold.compat.torch_internals.graphs import aot_autograd, export
from truefold.symshape import torch_bridge

_log = logging.getLogger(__name__)

# Backward operators that are no more than pointwise work and sums.
_DECOMPOSED = (
    "_log_softmax_backward_data",
    "_softmax_backward_data",
    "gelu_backward",
    "leaky_relu_backward",
    "native_dropout_backward",
    "sigmoid_backward",
    "silu_backward",
    "tanh_backward",
    "threshold_backward",
)


def backend(graph: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Any:
    """Fuses the forward and the backward pass of `graph`, each under frameguard."""
    if given := {name: value for name, value in settings.items() if value}:
        raise ValueError(f"the truefold backend takes no mode and no options, but got {given}")
    inner = aot_autograd.backend(frameguard.wrap_backend(_compile), _DECOMPOSED)
    return frameguard.wrap_backend(inner)(graph, example_inputs)


def _compile(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    try:
        run = _fuse(module)
    except LoweringError as reason:
        _log.info("a graph is left to ATen: %s", reason)
        return aot_autograd.boxed(lambda inputs: module(*inputs))
    return aot_autograd.boxed(lambda inputs: run(inputs))


def _fuse(module: GraphModule) -> Method:
    device = flat.home_device([node.meta.get("val") for node in module.graph.nodes])
    if (route := routes.choose(device)).name == "aten":
        raise LoweringError([(None, route.reason)])
    if writers := list(filter(export.writes_arguments, flat.all_nodes(module))):
        raise LoweringError((node, f"{node.target} works in place") for node in writers)
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("val") for node in placeholders]
    sizes = Sizes(torch_bridge.from_traced(examples), examples, [n.name for n in placeholders])
    graph = flat.from_module(module)
    context = block_writer.Context(device, {}, unlisted={})
    with aot_autograd.outside_tracing():
        plain = block_writer.write(graph, context)
        if context.problems:
            raise LoweringError(context.problems)
        fused = pipeline.fuse(graph, sizes, context, jit_planner.planned_when_called(device))
        method = {**fused, "plain": plain, "updated": []}
        processed = {"weights": context.weights, "methods": {"forward": method}}
        return Method(
            processed, "forward", [], torch.empty(0, device=device).device, 0, context.unlisted
        )
