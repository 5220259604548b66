"""Getting data onto a GPU without waiting for it, and without a CUDA graph recording the copy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from truefold.compat import launcher

# The driver queues a copy of ordinary host memory up to this size, and returns at once.
_QUEUED_BYTES = 64 << 10


def in_progress() -> bool:
    """Whether a CUDA graph is recording the current stream."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def suspended(device: torch.device) -> Iterator[None]:
    """Runs a block now and once, in memory outside any graph's pool, even during a capture."""
    if device.type != "cuda" or not in_progress():
        yield
        return
    # In torch's default mode, the driver forbids this thread to wait for any stream.
    with launcher.relaxed_capture():
        stream = _idle_stream(device)
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()


def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    # torch deals its streams out in a circle, so one may be the very stream being recorded.
    while True:
        stream = torch.cuda.Stream(device)
        with torch.cuda.stream(stream):
            if not torch.cuda.is_current_stream_capturing():
                return stream


def upload(data: bytes, device: torch.device) -> Tensor:
    """A new tensor on `device` that holds `data`, which must not be empty."""
    host = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    with suspended(device):
        if len(data) <= _QUEUED_BYTES:
            return host.to(device, non_blocking=True, copy=True)
        result = torch.empty_like(host, device=device)
        for start in range(0, len(data), _QUEUED_BYTES):
            piece = slice(start, start + _QUEUED_BYTES)
            result[piece].copy_(host[piece], non_blocking=True)
        return result


def moved(value: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`value` on `device`. The host waits only if it is the host that needs the value."""
    return value.to(device, dtype, non_blocking=device.type == "cuda" and not value.is_pinned())
