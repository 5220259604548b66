"""`torch.compile(model, backend="truefold")`, which torch finds through an entry point."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from truefold import frameguard
from truefold.backends.compiler.graph import flat, in_place
from truefold.backends.compiler.jit import replay, report, saving
from truefold.backends.compiler.jit.passes import (
    attention,
    bounds,
    channels_last,
    cleanup,
    convolutions,
    decompositions,
    dropout,
    experts,
    head,
    masks,
    narrowing,
    one_hot,
    products,
    relu_masks,
    siblings,
)
from truefold.backends.compiler.jit.program import AtenProgram, Program
from truefold.compat import routes
from truefold.compat.torch_internals.graphs import aot_autograd, export

_MODES = (None, "default", "reduce-overhead")
_warned: set[str] = set()


def backend(
    graph: GraphModule, example_inputs: Sequence[Any], mode: str | None = None, **others: Any
) -> Any:
    """Fuses the forward and the backward pass of `graph`, each under frameguard."""
    if mode not in _MODES:
        raise ValueError(
            f'the truefold backend has the modes "default" and "reduce-overhead", but got {mode!r}'
        )
    if given := {name: value for name, value in others.items() if value}:
        raise ValueError(f"the truefold backend takes no options, but got {given}")
    compilation = _Compilation(_home(graph, example_inputs), replays=mode == "reduce-overhead")
    return frameguard.wrap_backend(compilation.compile)(graph, example_inputs)


class _Compilation:
    """The way of one of Dynamo's graphs through AOTAutograd, and what its two passes share."""

    def __init__(self, device: torch.device, replays: bool) -> None:
        self._device, self._route, self._replays = device, routes.choose(device), replays
        self._fuses = self._route.name != "aten"
        self._notes: list[str] = []
        self._backward: Callable[[], Program | AtenProgram] | None = None
        self._results: int | None = None  # How many of the forward pass's outputs are the user's.
        self._replayer: replay.Replayer | None = None

    def compile(self, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        if any(in_place.refused_casts(flat.all_nodes(module))):
            return module.forward  # It raises torch's own error.
        if not self._fuses:
            _warn_once(f"truefold leaves a whole graph to ATen: {self._route.reason}")
        for part in [each for each in module.modules() if isinstance(each, GraphModule)]:
            self._notes += head.fuse_heads(part.graph)
            attention.prepare_operands(part.graph)
            convolutions.prepare_operands(part.graph)
            siblings.merge_linear_layers(part.graph)
            part.recompile()
        inner = aot_autograd.backend(
            forward=frameguard.wrap_backend(self._compile_forward),
            backward=frameguard.wrap_backend(self._compile_backward),
            inference=frameguard.wrap_backend(self._compile_inference),
            partition=self._partition,
            decompositions=decompositions.table() if self._fuses else {},
        )
        return inner(module, example_inputs)

    def _rewrite(self, module: GraphModule) -> None:
        """The passes that see both directions at once."""
        cleanup.simplify_calls(module.graph)
        cleanup.remove_idle_calls(module.graph)
        dropout.draw_seeds_at_once(module.graph)
        aot_autograd.merge_equal_calls(module)
        self._notes += masks.drop_masks(module)
        if self._fuses:
            one_hot.sum_in_closed_form(module.graph)
            experts.gather_by_inverse(module.graph)
            experts.add_gathered_rows(module.graph)
            narrowing.narrow_indices(module.graph)
            products.pad_odd_products(module.graph)
            channels_last.convolve_channels_last(module.graph)
            relu_masks.recompute_masks(module.graph)
        module.graph.eliminate_dead_code()

    def _partition(
        self, joint: GraphModule, inputs: Any, **options: Any
    ) -> tuple[GraphModule, GraphModule]:
        self._rewrite(joint)
        self._results = options["num_fwd_outputs"]
        forward, backward = aot_autograd.split(joint, inputs, saving.choose, **options)
        self._backward = functools.cache(functools.partial(self._program, backward))
        return forward, backward

    def _program(self, module: GraphModule) -> Program | AtenProgram:
        if self._fuses:
            return Program(module, self._device)
        return AtenProgram(module, self._route.reason)

    def _compile_inference(self, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        self._rewrite(module)
        return self._compile_forward(module, example_inputs)

    def _compile_forward(self, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        aot_autograd.decline_donations()
        if self._fuses:
            bounds.check_indices(module.graph, self._device)
        program = self._program(module)
        run: Callable[[list[Any]], list[Any]] = program
        if self._replays and isinstance(program, Program):
            static = aot_autograd.static_inputs()
            if reason := replay.obstacle(program, module, static):
                self._notes.append(f"it runs without CUDA graphs: {reason}")
                _warn_once(f"truefold runs a graph without CUDA graphs: {reason}")
            else:
                self._replayer = replay.Replayer(program, static, self._results)
                run = self._replayer.forward

        def describe() -> list[report.GraphReport]:
            if self._backward is None:
                return [report.GraphReport("inference", program.kernels, program.left, self._notes)]
            return [
                report.GraphReport("forward", program.kernels, program.left, self._notes),
                report.GraphReport("backward", self._backward().kernels, self._backward().left, []),
            ]

        def forward(inputs: list[Any]) -> list[Any]:
            for watcher in report.watchers:
                watcher[describe] = None
            return run(inputs)

        return aot_autograd.boxed(forward)

    def _compile_backward(self, module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        program = self._program(module)
        self._backward = lambda: program
        run: Callable[[list[Any]], list[Any]] = program
        if self._replayer and isinstance(program, Program):
            run = functools.partial(self._replayer.backward, program)
        return aot_autograd.boxed(aot_autograd.with_gradients_in_memory(run, module))


def _home(graph: GraphModule, inputs: Sequence[Any]) -> torch.device:
    """Where the kernels run: on the graph's first accelerator. Work elsewhere stays with ATen."""
    values = export.leaves([inputs, [node.meta.get("example_value") for node in graph.graph.nodes]])
    devices = (x.device for x in values if isinstance(x, torch.Tensor))
    return next((each for each in devices if each.type != "cpu"), torch.device("cpu"))


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=2)
