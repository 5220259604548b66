"""A bounded cache of CUDA graphs, one for each set of sizes that comes again."""

from __future__ import annotations

import collections
import ctypes
import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from truefold.compat import driver

Run = Callable[..., Sequence[Any]]

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_MAX_PATIENCE = 1024
_REMEMBERED_SIZES = 4096


class _Lane:
    """Makes the replays on one GPU take turns, whichever thread and stream they come from.

    They must, since a graph has fixed buffers, and all share the capture stream's cuBLAS
    workspace. That stream is our own, as one from torch's pool could be given to anyone.
    """

    def __init__(self, device: torch.device) -> None:
        handle = ctypes.c_void_p()
        with driver.on_device(device.index):
            driver.call("cuStreamCreate", ctypes.byref(handle), _NON_BLOCKING)
        self.capture_stream = torch.cuda.ExternalStream(handle.value, device)
        self.lock = threading.RLock()
        self.finished = torch.cuda.Event()


_lane = functools.cache(_Lane)
_lanes_lock = threading.Lock()


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Sequence[Any]
    run: Run  # It holds the weights and kernels that the graph points to.


class GraphCache:
    """The graphs of one method, which share one pool of memory.

    Args:
        device: The GPU.
        limit: The most graphs to keep. The one used least recently makes way.
        updated: The positions of the inputs that the method changes.
    """

    def __init__(self, device: torch.device, limit: int, updated: Sequence[int]) -> None:
        self._device, self._limit, self._updated = device, limit, updated
        with _lanes_lock:
            self._lane = _lane(device)
        self.recordings: collections.OrderedDict[Hashable, _Recording] = collections.OrderedDict()
        self._sightings: collections.Counter[Hashable] = collections.Counter()
        # How often sizes must come to be recorded. It doubles with each eviction, so that more
        # sizes than the cache holds cost a few recordings, and not one for each call.
        self._patience = 2

    def call(self, key: Hashable, run: Run, inputs: Sequence[Any]) -> Sequence[Any]:
        """What `run(*inputs)` gives, in memory that no later call touches."""
        if not self._limit or torch.cuda.is_current_stream_capturing():
            return run(*inputs)
        with self._lane.lock:
            if recording := self.recordings.get(key):
                self.recordings.move_to_end(key)
                return self._replay(recording, inputs)
        # This also readies cuBLAS and cuDNN for this thread, which a capture could not.
        outputs = run(*inputs)
        with self._lane.lock:
            if len(self._sightings) >= _REMEMBERED_SIZES:
                self._sightings.clear()
            self._sightings[key] += 1
            if self._sightings[key] >= self._patience and key not in self.recordings:
                del self._sightings[key]
                self._record(key, run, inputs)
        return outputs

    def clear(self) -> None:
        with self._lane.lock:
            self._lane.finished.synchronize()
            self.recordings.clear()

    def _replay(self, recording: _Recording, inputs: Sequence[Any]) -> Sequence[Any]:
        stream = torch.cuda.current_stream(self._device)
        self._lane.finished.wait(stream)
        try:
            for fixed, given in zip(recording.inputs, inputs, strict=True):
                if isinstance(fixed, torch.Tensor):
                    fixed.copy_(given)
            recording.graph.replay()
            for index in self._updated:
                inputs[index].copy_(recording.inputs[index])
            return [x.clone() if isinstance(x, torch.Tensor) else x for x in recording.outputs]
        finally:
            self._lane.finished.record(stream)

    def _record(self, key: Hashable, run: Run, inputs: Sequence[Any]) -> None:
        graph = torch.cuda.CUDAGraph()
        pool = next((each.graph.pool() for each in self.recordings.values()), None)
        with torch.inference_mode(False):
            fixed = [x.new_empty(x.shape) if isinstance(x, torch.Tensor) else x for x in inputs]
            # Their memory may still be in use on this stream, and a replay may be on another.
            stream = torch.cuda.current_stream(self._device)
            self._lane.finished.wait(stream)
            self._lane.finished.record(stream)
            try:
                with torch.cuda.stream(self._lane.capture_stream):
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        outputs = run(*fixed)
                    finally:
                        graph.capture_end()
            except RuntimeError as error:
                self._limit = 0
                warnings.warn(f"running without CUDA graphs, as one failed: {error}", stacklevel=2)
                return
        self.recordings[key] = _Recording(graph, fixed, outputs, run)
        if len(self.recordings) > self._limit:
            self._lane.finished.synchronize()
            self.recordings.popitem(last=False)
            self._patience = min(2 * self._patience, _MAX_PATIENCE)
