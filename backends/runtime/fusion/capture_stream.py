"""The stream on which a GPU's CUDA graphs are recorded, and the turns that calls take on it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from truefold.backends.runtime.fusion import graph_capture
from truefold.backends.runtime.program.linker import Linked
from truefold.compat import driver
from truefold.compat.torch_internals.calls.memory_pool import LastingPool

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING

T = TypeVar("T")


class CaptureStream:
    """Makes the calls on one GPU take turns, whichever thread and stream they come from.

    They must, since a graph has fixed buffers, and all share this stream's cuBLAS workspace. The
    stream is our own, as one from torch's pool could be given to anyone.
    """

    def __init__(self, device: torch.device) -> None:
        handle = ctypes.c_void_p()
        with driver.on_device(device.index):
            driver.call("cuStreamCreate", ctypes.byref(handle), _NON_BLOCKING)
        self._device, self._stream = device, torch.cuda.ExternalStream(handle.value, device)
        self._default = torch.cuda.default_stream(device)
        self._lock, self._finished = threading.RLock(), torch.cuda.Event()
        self._recent = [torch.cuda.Event(), torch.cuda.Event()]
        self._workspaces = LastingPool(device.index)
        self._retired: list[object] = []

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A block whose work on the caller's stream comes after that of every earlier turn."""
        caller = torch.cuda.current_stream(self._device)
        with self._lock:
            self._finished.wait(caller)
            try:
                yield
            finally:
                self._finished.record(caller)
                self._free_retired()

    def capture(self, work: Callable[[], T], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, T]:
        """Within a turn, `graph_capture.capture` on this stream."""
        with self.entered():
            return graph_capture.capture(work, pool)

    def retire(self, graphs: Iterable[object]) -> None:
        """Keeps graphs, or what owns them, until none is running. A finalizer may call it."""
        with self._lock:
            self._retired += graphs
            self._free_retired()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Within a turn, moves a block to this stream, in order with the caller's."""
        caller = torch.cuda.current_stream(self._device)
        self._finished.record(caller)
        self._finished.wait(self._stream)
        try:
            with torch.cuda.stream(self._stream):
                self._pin_workspaces()
                yield
        finally:
            self._finished.record(self._stream)
            self._finished.wait(caller)

    def run(self, function: Linked, *args: Any) -> Sequence[Any]:
        """Within a turn, lets work for the default stream do without a workspace of its own."""
        if torch.cuda.current_stream(self._device) != self._default:
            return function(*args)
        # A result's memory comes back only once the GPU gets there, so the host must stay near.
        self._recent.reverse()
        self._recent[0].synchronize()
        with self.entered():
            results = function(*args)
        self._recent[0].record(self._default)
        for result in results:
            # The memory is this stream's, which must not reuse it while the caller's work reads it.
            if isinstance(result, torch.Tensor) and result.device == self._device:
                result.record_stream(self._default)
        return results

    def _free_retired(self) -> None:
        # Waiting would invalidate a capture by this thread, so then a later turn does it.
        if self._retired and not torch.cuda.is_current_stream_capturing():
            self._finished.synchronize()
            self._retired.clear()

    def _pin_workspaces(self) -> None:
        """Has torch make this thread's cuBLAS and cuBLASLt workspaces, if it has none.

        torch frees them whenever it likes (torch.compile does, as it records), though our graphs
        point to them. Freed in a lasting pool, they are never unmapped, or given to a tensor.
        """
        with self._workspaces.allocating():
            torch.cuda.current_blas_handle()
            tiny = torch.empty(8, 8, dtype=torch.bfloat16, device=self._device)
            torch.addmm(tiny[0], tiny, tiny)


_streams_lock = threading.Lock()
_stream = functools.cache(CaptureStream)


def capture_stream(device: torch.device) -> CaptureStream:
    with _streams_lock:
        return _stream(device)
