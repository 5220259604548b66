"""The few calls of the CUDA driver that a launch needs, each with its status checked."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator

INVALID_CONTEXT = 201
INVALID_HANDLE = 400

_MAX_DYNAMIC_SHARED_BYTES = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_PREFERRED_CARVEOUT = 9  # CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
_DEFAULT_SHARED_LIMIT = 48 * 1024


class DriverError(RuntimeError):
    """A driver call failed."""


@functools.cache
def library() -> ctypes.CDLL:
    """The initialised driver."""
    # A machine can hold both makers' drivers, and HIP's streams mean nothing to NVIDIA's.
    if getattr(getattr(sys.modules.get("torch"), "version", None), "hip", None):
        raise DriverError("this torch is built for ROCm, and has no use for the CUDA driver")
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise DriverError(f"cannot load the CUDA driver: {error}") from None
    if not hasattr(cuda, "cuLaunchKernelEx"):
        raise DriverError("the CUDA driver is too old: the kernels need 525 (CUDA 12.0) or later")
    if status := cuda.cuInit(0):
        raise DriverError(f"cuInit failed with status {status}")
    return cuda


def check(status: int, doing: str) -> None:
    """Raises, with the driver's own name and words for it, unless `status` is success."""
    if status:
        name, words = ctypes.c_char_p(b"an unknown status"), ctypes.c_char_p(b"")
        library().cuGetErrorName(status, ctypes.byref(name))
        library().cuGetErrorString(status, ctypes.byref(words))
        said = b": ".join(filter(None, (name.value, words.value))).decode()
        raise DriverError(f"{doing} failed with status {status}, {said}")


def call(function: str, *args: object) -> None:
    """Calls the driver's `function`."""
    check(getattr(library(), function)(*args), function)


def version() -> int:
    """The newest CUDA that the driver supports: 12030 for 12.3."""
    found = ctypes.c_int()
    call("cuDriverGetVersion", ctypes.byref(found))
    return found.value


@functools.cache
def _primary_context(device: int) -> ctypes.c_void_p:
    # The context that torch uses. It is retained for the life of the process, as torch's is.
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    call("cuDeviceGet", ctypes.byref(handle), device)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
    return context


def adopt_if_none(device: int) -> None:
    """Gives a thread with no context that of `device`, as torch's first kernel there would.

    cuBLAS warns if it finds none, which it would on autograd's thread after a kernel of ours.
    """
    current = ctypes.c_void_p()
    call("cuCtxGetCurrent", ctypes.byref(current))
    if not current:
        call("cuCtxSetCurrent", _primary_context(device))


@contextlib.contextmanager
def on_device(device: int) -> Iterator[None]:
    """Makes `device`'s context this thread's current one, for a block."""
    call("cuCtxPushCurrent_v2", _primary_context(device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


@functools.cache
def load_function(
    image: bytes, entry: str, shared_bytes: int, device: int, carveout_percent: int = 0
) -> ctypes.c_void_p:
    """The function `entry` of a cubin or PTX image.

    A module is never unloaded, since a captured CUDA graph may still hold it. Instead each
    distinct image is loaded once.
    """
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    with on_device(device):
        call("cuModuleLoadData", ctypes.byref(module), image)
        call("cuModuleGetFunction", ctypes.byref(function), module, entry.encode())
        if shared_bytes > _DEFAULT_SHARED_LIMIT:
            call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
        if carveout_percent:
            call("cuFuncSetAttribute", function, _PREFERRED_CARVEOUT, carveout_percent)
    return function
