"""Records a CUDA graph, and leaves the process sound if that fails."""

from __future__ import annotations

import contextlib
import ctypes
import gc
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from truefold.compat import driver

T = TypeVar("T")

_NOT_CAPTURING, _CAPTURING = 0, 1  # CUstreamCaptureStatus; the third is "invalidated".
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
# Whatever broke the capture can break the one that stands in for it.
_ATTEMPTS_TO_END = 32


class CaptureError(RuntimeError):
    """A graph could not be recorded. None of its work ran."""


def capture(work: Callable[[], T], pool: Any = None) -> tuple[torch.cuda.CUDAGraph, T]:
    """A graph of what `work` puts on the current stream, which is not the default one.

    Args:
        work: It has run before on this thread and stream, so its libraries are ready.
        pool: Another graph's `pool()`, to share its memory.

    Raises:
        CaptureError: `work` raised a RuntimeError, or something invalidated the capture, such as
            another thread's `torch.cuda.synchronize()`.
    """
    graph, spare = torch.cuda.CUDAGraph(), torch.empty(1, device="cuda")
    with _no_collection():
        try:
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                result = work()
            finally:
                fault = _end(graph, spare)
        except RuntimeError as error:
            raise CaptureError(str(error).partition("\n")[0]) from error
    if fault:
        raise CaptureError(fault)
    return graph, result


def _end(graph: torch.cuda.CUDAGraph, spare: torch.Tensor) -> str | None:
    """Ends the capture, and says what was wrong with it.

    When CUDA reports a bad capture, torch 2.11's `capture_end` raises before it has told the
    generators and the allocators. Random numbers then raise for good, and no memory is given
    back. So a bad capture is swapped for a trivial one, which torch can end in full.
    """
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    fault = None
    for _ in range(_ATTEMPTS_TO_END):
        try:
            if _status(stream) != _CAPTURING:
                fault = fault or "a call that a capture forbids was made during it"
                _discard(stream)
                driver.call("cuStreamBeginCapture_v2", stream, _RELAXED)
                spare.zero_()  # torch warns of an empty graph.
            graph.capture_end()
            return fault
        except RuntimeError as error:
            fault = fault or str(error).partition("\n")[0]
    _discard(stream)
    return fault


def _status(stream: ctypes.c_void_p) -> int:
    status = ctypes.c_int()
    driver.call("cuStreamIsCapturing", stream, ctypes.byref(status))
    return status.value


def _discard(stream: ctypes.c_void_p) -> None:
    """Takes `stream` out of capture. The driver does so even as it reports the invalidation."""
    if _status(stream) != _NOT_CAPTURING:
        recorded = ctypes.c_void_p()
        if not driver.library().cuStreamEndCapture(stream, ctypes.byref(recorded)):
            driver.call("cuGraphDestroy", recorded)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A finalizer that frees a graph or waits for the GPU would invalidate the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
