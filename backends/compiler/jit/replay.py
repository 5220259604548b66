"""`mode="reduce-overhead"`: both passes as CUDA graphs, with no result ever overwritten.

A replay writes the memory that its recording wrote. So the results and the gradients are copied
out of it. The saved tensors are only lent: while autograd holds any of them, the forward pass is
not replayed, and a call runs as it would in the default mode.
"""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from truefold.backends.compiler.jit.passes import editing
from truefold.backends.compiler.jit.program import Program
from truefold.backends.compiler.jit.recording import Operands, Recording
from truefold.backends.runtime.fusion.capture_stream import CaptureStream, capture_stream
from truefold.backends.runtime.fusion.cuda_graphs import storage_address
from truefold.backends.runtime.fusion.graph_capture import CaptureError
from truefold.compat.torch_internals.graphs import aot_autograd, export

aten = torch.ops.aten

# Each set of sizes takes one, and so does each layer that shares a graph with others.
MAX_RECORDINGS = 128
_REMEMBERED_CALLS = 4096
# A recording can fail through what another thread happened to do, so one failure is not final.
_MAX_FAILURES = 3
_REINTERPRETING = (aten.view.dtype, aten.view_as_complex.default, aten.view_as_real.default)


def stream_for(device: torch.device) -> CaptureStream | None:
    return capture_stream(device) if device.type == "cuda" else None


def obstacle(program: Program, module: GraphModule, static: Collection[int]) -> str | None:
    """Why a forward pass cannot be replayed, or None."""
    if stream_for(program.device) is None:
        return f"its tensors are on the {program.device.type}"
    views = editing.calls(module.graph, *_REINTERPRETING)
    if any(editing.base_of(node.all_input_nodes[0]).op == "placeholder" for node in views):
        return "it views an input as another type"
    writes = filter(export.writes_arguments, module.graph.nodes)
    changed = {editing.base_of(node.all_input_nodes[0]) for node in writes}
    for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
        tensor = editing.tensor_of(node)
        if tensor is not None and tensor.device != program.device and node.users:
            return f"an input is on the {tensor.device.type}, as a float is under dynamic=True"
        if tensor is None and not isinstance(node.meta.get("val"), int | torch.SymInt):
            return "an input is neither a tensor nor an int"
        if node in changed and index not in static:
            return "it changes an input that is not a parameter or a buffer"
    return program.uncapturable


class _Step:
    """The recordings of both passes at one set of sizes.

    Attributes:
        owners: The saved tensors as they were allocated, until the backward pass is recorded.
        fixed: The storages that the backward pass finds at the same address each time.
    """

    def __init__(self, forward: Recording, saved: list[Any], static: set[int]) -> None:
        self.forward = forward
        self.backward: Recording | None = None
        self.owners = {storage_address(x): x for x in saved if isinstance(x, Tensor)}
        self.fixed = static | forward.lent.keys()


@dataclass
class _Pool:
    """The steps of one set of parameters. They share their memory, and so take turns."""

    parameters: list[weakref.ref[torch.UntypedStorage]]
    steps: dict[Hashable, _Step] = field(default_factory=dict)
    latest: _Step | None = None

    @property
    def handle(self) -> Any:
        return next((step.forward.graph.pool() for step in self.steps.values()), None)


class Replayer:
    """The recordings of one graph.

    Args:
        program: The forward pass.
        static: The inputs that are read where they lie. Every other is copied for each replay.
        results: How many outputs are the user's, ahead of the saved ones. None if there is no
            backward pass.
    """

    def __init__(self, program: Program, static: Sequence[int], results: int | None) -> None:
        stream = stream_for(program.device)
        assert stream is not None
        self._program, self._static, self._results = program, static, results
        self._stream, self._lock, self._failures = stream, threading.RLock(), 0
        self._warm: set[Hashable] = set()
        self._pools: dict[Hashable, _Pool] = {}
        # Which inputs of an ordinary backward pass are on the CPU, once one has run.
        self._on_host: list[int] | None = [] if results is None else None
        weakref.finalize(self, stream.retire, [self._pools]).atexit = False

    def forward(self, inputs: list[Any]) -> list[Any]:
        addresses = tuple([inputs[index].data_ptr() for index in self._static])
        key = self._program.key(inputs)
        with self._lock:
            pool = self._pools.get(addresses)
            lent = pool and pool.latest and pool.latest.forward.is_lent()
            # Such hooks are there to free the saved tensors, whose memory a recording keeps.
            hooked = self._results is not None and aot_autograd.has_saved_tensor_hooks()
            if not (lent or hooked or self._is_off()) and (addresses, key) in self._warm:
                with self._stream.turn():
                    step = (pool and pool.steps.get(key)) or self._record(addresses, key, inputs)
                    if step:
                        self._pools[addresses].latest = step
                        return step.forward.replay(inputs)
        return self._call((addresses, key), self._program, inputs)

    def backward(self, program: Program, inputs: list[Any]) -> list[Any]:
        key = "backward", program.key(inputs)
        if self._on_host is None:
            self._on_host = [i for i, x in enumerate(inputs) if _is_on_host(x, program.device)]
        # A replay reuses the saved tensors' memory, so no second backward pass could follow it.
        if not (program.uncapturable or aot_autograd.retains_graph() or self._is_off()):
            with self._lock, self._stream.turn():
                if step := self._step_that_saved(inputs):
                    if step.backward is None and key in self._warm:
                        self._record_backward(step, program, inputs)
                    if step.backward and step.backward.accepts(inputs):
                        return step.backward.replay(inputs)
        # A recorded attention leaves its seed on the GPU, and only a recorded one reads it there.
        for index in self._on_host:
            inputs[index] = inputs[index].cpu()
        return self._call(key, program, inputs)

    def _is_off(self) -> bool:
        inside_another = (
            self._program.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        )
        return inside_another or self._failures >= _MAX_FAILURES

    def _call(self, key: Hashable, program: Program, inputs: list[Any]) -> list[Any]:
        """An ordinary call. It compiles kernels and readies libraries, which no capture may."""
        results = program(inputs)
        if len(self._warm) >= _REMEMBERED_CALLS:
            self._warm.clear()
        self._warm.add(key)
        return results

    def _step_that_saved(self, inputs: list[Any]) -> _Step | None:
        given = {storage_address(x) for x in inputs if isinstance(x, Tensor)}
        steps = (pool.latest for pool in self._pools.values() if pool.latest)
        return next((s for s in steps if s.forward.lent and given >= s.forward.lent.keys()), None)

    def _record(self, addresses: Hashable, key: Hashable, inputs: list[Any]) -> _Step | None:
        if self._on_host is None or not self._has_room():
            return None
        parameters = [inputs[index].untyped_storage() for index in self._static]
        pool = self._pools.setdefault(addresses, _Pool([weakref.ref(p) for p in parameters]))
        operands = Operands(inputs, self._static, self._program.device)
        if not (captured := self._capture(self._program, operands.take(), pool.handle)):
            return None
        graph, outputs = captured
        results = len(outputs) if self._results is None else self._results
        recording = Recording(graph, operands, outputs, results)
        static = {each.data_ptr() for each in parameters}
        pool.steps[key] = _Step(recording, outputs[results:], static)
        return pool.steps[key]

    def _record_backward(self, step: _Step, program: Program, inputs: list[Any]) -> None:
        tensors = ((i, x) for i, x in enumerate(inputs) if isinstance(x, Tensor))
        in_place = [i for i, x in tensors if storage_address(x) in step.fixed]
        operands = Operands(inputs, in_place, program.device)
        # Through its owner, each saved tensor goes back to the pool at its last use.
        given = operands.take(functools.partial(_over, step.owners))
        step.owners.clear()
        if captured := self._capture(program, given, step.forward.graph.pool()):
            step.backward = Recording(captured[0], operands, captured[1], len(captured[1]))

    def _has_room(self) -> bool:
        """It first drops the recordings of parameters that are gone."""
        for addresses, pool in list(self._pools.items()):
            lent = pool.latest and pool.latest.forward.is_lent()
            if not lent and any(storage() is None for storage in pool.parameters):
                self._stream.retire([self._pools.pop(addresses)])
        return sum(len(pool.steps) for pool in self._pools.values()) < MAX_RECORDINGS

    def _capture(self, program: Program, inputs: list[Any], pool: Any) -> Any:
        try:
            with torch.inference_mode(False), torch.no_grad():
                return self._stream.capture(lambda: program(inputs), pool)
        except CaptureError as error:
            self._failures += 1
            final = self._failures >= _MAX_FAILURES
            outcome = "running without CUDA graphs" if final else "it will be tried again"
            warnings.warn(f"recording a graph failed ({error}); {outcome}", stacklevel=2)
            return None


def _is_on_host(value: Any, device: torch.device) -> bool:
    return isinstance(value, Tensor) and value.device != device


def _over(owners: dict[int, Tensor], value: Any) -> Any:
    """A lent tensor as the same view of the storage that owns its memory."""
    owner = owners.get(storage_address(value)) if isinstance(value, Tensor) else None
    if owner is None or owner.dtype != value.dtype:
        return value
    return owner.as_strided(value.shape, value.stride(), value.storage_offset())
