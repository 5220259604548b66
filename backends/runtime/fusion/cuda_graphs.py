"""A bounded cache of CUDA graphs, one for each set of sizes that comes again."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from truefold.backends.runtime.fusion.capture_stream import capture_stream
from truefold.backends.runtime.fusion.graph_capture import CaptureError
from truefold.backends.runtime.program.linker import Linked
from truefold.compat.torch_internals.pytree import flatten

_MAX_PATIENCE = 1024
# A recording can fail through what another thread happened to do, so one failure is not final.
_MAX_FAILURES = 3
_REMEMBERED_SIZES = 4096
# Smaller results are copied out of a graph's memory, in a few microseconds. Larger ones are made
# outside it, which saves holding them twice, and costs the host a change of streams.
_LARGE_RESULT_BYTES = 6 << 20


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Sequence[Any]
    storages: frozenset[int]  # Those of `inputs` and `outputs`, which the next replay writes.
    tail: Linked | None  # From `outputs` to the results.


class GraphCache:
    """The graphs of one method, which share one pool of memory.

    Args:
        device: The GPU.
        limit: The most graphs to keep. The one used least recently makes way.
        updated: The positions of the inputs that the method changes.
        whole: The method. It holds the weights that the graphs point to.
        halves: Gives the method as a head and a short tail, or None if it is all too short.
    """

    def __init__(
        self,
        device: torch.device,
        limit: int,
        updated: Sequence[int],
        whole: Linked,
        halves: Callable[[], tuple[Linked, Linked] | None],
    ) -> None:
        self._stream, self._limit, self._updated = capture_stream(device), limit, updated
        self._whole, self._halves = whole, halves
        self.recordings: collections.OrderedDict[Hashable, _Recording] = collections.OrderedDict()
        self._sightings: collections.Counter[Hashable] = collections.Counter()
        # How often sizes must come to be recorded. It doubles with each eviction, so that more
        # sizes than the cache holds cost a few recordings, and not one for each call.
        self._patience = 2
        self._failures = 0

    def call(self, key: Hashable, table: object, inputs: Sequence[Any]) -> Sequence[Any]:
        """The method's results at the sizes `key`, in memory that no later call touches."""
        if self._failures >= _MAX_FAILURES or torch.cuda.is_current_stream_capturing():
            return self._whole(table, *inputs)
        with self._stream.turn():
            if recording := self.recordings.get(key):
                self.recordings.move_to_end(key)
                return self._replay(recording, table, inputs)
            # This also readies cuBLAS and cuDNN for this thread, which a capture could not.
            results = self._stream.run(self._whole, table, *inputs)
            if len(self._sightings) >= _REMEMBERED_SIZES:
                self._sightings.clear()
            self._sightings[key] += 1
            if self._sightings[key] >= self._patience:
                del self._sightings[key]
                large = sum(x.nbytes for x in _tensors(results)) >= _LARGE_RESULT_BYTES
                head, tail = (self._halves() if large else None) or (self._whole, None)
                self._record(key, head, tail, table, inputs)
            return results

    def clear(self) -> None:
        # The graphs point to the weights, which must outlast them.
        self._stream.retire(
            [(self.recordings.popitem(), self._whole) for _ in list(self.recordings)]
        )

    def _replay(self, recording: _Recording, table: object, inputs: Sequence[Any]) -> list[Any]:
        for fixed, given in zip(recording.inputs, inputs, strict=True):
            if isinstance(fixed, torch.Tensor):
                fixed.copy_(given)
        recording.graph.replay()
        results = recording.outputs
        if recording.tail:
            # The host gets through this while the GPU is busy with the graph.
            results = self._stream.run(recording.tail, table, *results)
        for index in self._updated:
            inputs[index].copy_(recording.inputs[index])
        return [
            x.clone()
            if isinstance(x, torch.Tensor) and storage_address(x) in recording.storages
            else x
            for x in results
        ]

    def _record(
        self, key: Hashable, head: Linked, tail: Linked | None, table: object, inputs: Sequence[Any]
    ) -> None:
        pool = next((each.graph.pool() for each in self.recordings.values()), None)
        with torch.inference_mode(False):
            fixed = [x.new_empty(x.shape) if isinstance(x, torch.Tensor) else x for x in inputs]
            try:
                graph, outputs = self._stream.capture(lambda: head(table, *fixed), pool)
            except CaptureError as error:
                self._failures += 1
                final = self._failures >= _MAX_FAILURES
                outcome = "running without CUDA graphs" if final else "it will be tried again"
                warnings.warn(f"recording a graph failed ({error}); {outcome}", stacklevel=2)
                return
        storages = frozenset(map(storage_address, _tensors([fixed, outputs])))
        self.recordings[key] = _Recording(graph, fixed, outputs, storages, tail)
        if len(self.recordings) > self._limit:
            self._stream.retire([self.recordings.popitem(last=False)])
            self._patience = min(2 * self._patience, _MAX_PATIENCE)


def _tensors(values: object) -> list[torch.Tensor]:
    return [leaf for leaf in flatten(values)[0] if isinstance(leaf, torch.Tensor)]


def storage_address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
