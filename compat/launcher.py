"""Launches a compiled kernel through the CUDA driver, on torch's current stream.

Triton's own launcher costs more than a whole torch operation. This one packs the arguments
into a prepared buffer and makes one driver call.
"""

from __future__ import annotations

import contextlib
import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from truefold.compat import driver, targets
from truefold.compat.kernel import Binary, Grid, capability

# CUlaunchConfig: the grid, the block and shared memory; then the stream and the attributes.
# The kernel's arguments follow it in the same buffer.
_SHAPE = "7I4x"
_STREAM = "QQI4x"
_STREAM_OFFSET = struct.calcsize(_SHAPE)

# A CUlaunchAttribute that sets CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION.
_START_EARLY = (ctypes.c_uint64 * 9)(6, 1)
_EARLY_STARTS_IN_GRAPHS = 12030  # An older driver could not capture such a launch.

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

# A buffer, a pointer to it, and one to the address of each argument in it. `struct` is quickest
# on a bytearray, and ctypes on pointers that it has already converted.
_Frame = tuple[bytearray, object, object]


def device_arch(device: int) -> str:
    """The architecture of CUDA device number `device`, such as "sm_90"."""
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def best_binary(binaries: Iterable[Binary], arch: str) -> Binary:
    """Of one kernel's builds, the latest that a card of `arch` can load under this driver.

    Raises:
        driver.DriverError: There is none. The message gives the obstacle of each.
    """
    obstacles = []
    for binary in sorted(binaries, key=lambda each: -capability(each.arch)):
        obstacle = targets.obstacle(binary, arch, driver.version())
        if obstacle is None:
            return binary
        obstacles.append(f"{binary.entry} was {obstacle}")
    raise driver.DriverError("; ".join(obstacles) or "the kernel was compiled for no GPU")


def image_for(binary: Binary, arch: str) -> bytes:
    """What a card of `arch` can load: the cubin within its generation, the PTX after it."""
    if capability(arch) < capability(binary.arch):
        raise driver.DriverError(
            f"{binary.entry} was compiled for {binary.arch}, and cannot run on this {arch} GPU"
        )
    return binary.cubin if targets.takes_cubin(arch, binary.arch) else binary.ptx.encode()


@contextlib.contextmanager
def relaxed_capture() -> Iterator[None]:
    """Lets this thread allocate and wait for other streams, while a CUDA graph is captured.

    On ROCm it does nothing, so HIP refuses those calls as it would without it.
    """
    if torch.version.hip:
        yield
        return
    mode = ctypes.c_int(_RELAXED)
    driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
    try:
        yield
    finally:
        driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))


class CudaKernel:
    """A kernel loaded on one GPU. Threads may share it, and a CUDA graph may capture it."""

    def __init__(self, binary: Binary, device: int) -> None:
        arch = device_arch(device)
        image = image_for(best_binary([binary], arch), arch)
        self.binary = binary
        self.device = device
        # A multiprocessor has 1 KiB more than one program may take.
        percent = min(100 * binary.carveout // (targets.shared_memory_limit(arch) // 1024 + 1), 100)
        function = driver.load_function(image, binary.entry, binary.shared_bytes, device, percent)
        self._function = ctypes.c_void_p.from_param(function.value)
        self._launch = driver.library().cuLaunchKernelEx
        self._stream = torch._C._cuda_getCurrentRawStream
        # With one GPU, a thread's context is the right one or none, and the driver tells us.
        self._other_devices = torch.cuda.device_count() > 1
        self._codes = [param.struct_code for param in binary.params]
        self._pack = struct.Struct(_SHAPE + _STREAM + "".join(self._codes)).pack_into
        self._block = (binary.threads, 1, 1, binary.shared_bytes)
        early = binary.follows and driver.version() >= _EARLY_STARTS_IN_GRAPHS
        self._attributes = (ctypes.addressof(_START_EARLY), 1) if early else (0, 0)
        # A launch borrows a frame, so that no other thread can write it meanwhile.
        self._frames: list[_Frame] = []

    def launch(self, grid: Grid, *args: float) -> None:
        """Runs `grid` programs. A pointer is passed as its address."""
        try:
            frame = self._frames.pop()
        except IndexError:
            frame = self._new_frame()
        stream = self._stream(self.device)
        self._pack(frame[0], 0, *grid, *self._block, stream, *self._attributes, *args)
        if 0 not in grid:
            self._submit(frame)
        self._frames.append(frame)

    def bind(self, grid: Grid, *last_args: float) -> Callable[..., None]:
        """A quicker `launch` for one grid and fixed last arguments. It takes the others."""
        if 0 in grid:
            return lambda *args: None
        free = len(self._codes) - len(last_args)
        pack = struct.Struct(_STREAM + "".join(self._codes[:free])).pack_into
        launch, function, stream, device = self._launch, self._function, self._stream, self.device
        other_devices, (attributes, count) = self._other_devices, self._attributes
        frames: list[Any] = []

        def bound(*args: float) -> None:
            try:
                frame = frames.pop()
            except IndexError:
                frame = self._new_frame()
                self._pack(frame[0], 0, *grid, *self._block, 0, 0, 0, *args, *last_args)
            buffer, config, addresses = frame
            pack(buffer, _STREAM_OFFSET, stream(device), attributes, count, *args)
            if other_devices:
                self._submit(frame)
            elif status := launch(config, function, addresses, None):
                self._recover(status, frame)
            frames.append(frame)

        return bound

    def _new_frame(self) -> _Frame:
        layout, offsets = _SHAPE + _STREAM, []
        for code in [*self._codes, *"Q" * self.binary.hidden_params]:
            layout += code
            offsets.append(struct.calcsize(layout) - struct.calcsize(code))
        buffer = bytearray(struct.calcsize(layout))
        config = ctypes.c_char.from_buffer(buffer)
        start = ctypes.addressof(config)
        addresses = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        return buffer, ctypes.byref(config), ctypes.byref(addresses)

    def _submit(self, frame: _Frame) -> None:
        if self._other_devices and torch._C._cuda_getDevice() != self.device:
            self._recover(driver.INVALID_CONTEXT, frame)
        elif status := self._launch(frame[1], self._function, frame[2], None):
            self._recover(status, frame)

    def _recover(self, status: int, frame: _Frame) -> None:
        """Launches again under our own context, if the thread had another or none."""
        if status in (driver.INVALID_CONTEXT, driver.INVALID_HANDLE):
            if torch._C._cuda_getDevice() == self.device:
                driver.adopt_if_none(self.device)
            with driver.on_device(self.device):
                status = self._launch(frame[1], self._function, frame[2], None)
        driver.check(status, f"launching {self.binary.entry}")
