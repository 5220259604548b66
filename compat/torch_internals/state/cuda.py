"""The current CUDA device, and the current stream of every device. Never starts CUDA.

Before CUDA starts, the state reads as what it will be just after: device 0 and the default
streams. So starting CUDA is no change, and a block that starts it can still be undone.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch

from truefold.compat.torch_internals.state.record import Shortcut, State

_C: Any = torch._C
_cuda: Any = torch.cuda
_started = _cuda.is_initialized

_WRITERS = (
    "set_device",
    "set_stream",
    "_set_stream_by_id",
    "_exchange_device",
    "_maybe_exchange_device",
    "_cuda_setDevice",
    "_cuda_setStream",
    "_cuda_exchangeDevice",
    "_cuda_maybeExchangeDevice",
)


class _Stream(NamedTuple):
    stream_id: int
    device_index: int
    device_type: int

    def __repr__(self) -> str:
        return f"<stream {self.stream_id} of cuda:{self.device_index}>"


# Each device's default stream, once CUDA is seen to have started. A forked child may not use it.
_defaults: list[tuple[int, int, int]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_defaults.clear)


def _notice_start() -> list[tuple[int, int, int]]:
    _defaults[:] = map(_C._cuda_getDefaultStream, range(_C._cuda_getDeviceCount()))
    return _defaults


def _read_device() -> int:
    return _C._cuda_getDevice() if _started() else 0


def _read_streams() -> tuple[_Stream, ...]:
    """The current streams that are not their device's default."""
    if not _defaults and not _started():
        return ()
    streams: tuple[_Stream, ...] = ()
    for default in _defaults or _notice_start():
        current = _C._cuda_getCurrentStream(default[1])
        if current != default:
            streams += (_Stream(*current),)
    return streams


def _write_streams(streams: tuple[_Stream, ...]) -> None:
    wanted = {stream.device_index: stream for stream in streams}
    device = _read_device()
    for default in _defaults:
        stream = wanted.get(default[1]) or _Stream(*default)
        # Setting a stream selects its device, which would give an untouched one a context.
        if _C._cuda_getCurrentStream(stream.device_index) != stream:
            _C._cuda_setStream(**stream._asdict())
    if _read_device() != device:
        torch.cuda.set_device(device)


def _at_rest() -> bool:
    """Whether a glance shows device 0 and default streams. The default's handle is null."""
    if len(_defaults) == 1:
        return not _C._cuda_getCurrentRawStream(0)
    return not _cuda._initialized


STATES = (
    [
        State(
            "cuda.streams",
            _read_streams,
            _write_streams,
            _WRITERS,
            shortcut=Shortcut(_at_rest, True, ()),
        ),
        State(
            "cuda.device",
            _read_device,
            torch.cuda.set_device,
            _WRITERS,
            shortcut=Shortcut(_at_rest, True, 0),
        ),
    ]
    if torch.backends.cuda.is_built()
    else []
)
