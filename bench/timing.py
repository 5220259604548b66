"""How every benchmark takes a time."""

from __future__ import annotations

import functools
import gc
import platform
import statistics
import time
from collections.abc import Callable

import torch

from truefold import compat

# Several times any L2 cache, so that reading it leaves nothing else there.
_FLUSH_BYTES = 512 << 20
_HEAD_START_CYCLES = 1_000_000


def machine() -> str:
    """The card and the versions, for the head of a table."""
    flags = compat.features()
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else platform.machine()
    return f"{card}, torch {flags.torch_version}, Triton {flags.triton_version}"


def require_gpu() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU")


@functools.cache
def _flush_buffer() -> torch.Tensor:
    return torch.zeros(_FLUSH_BYTES // 4, device="cuda")


def flush_l2() -> None:
    """Evicts the L2 cache by reading, which leaves no dirty lines for the next kernel to write."""
    _flush_buffer().sum()


def gpu_microseconds(call: Callable[[], object], runs: int = 15) -> float:
    """The median time that `call` keeps the GPU busy, with the L2 cache flushed before each run.

    The GPU waits while the host prepares the call, so that a peer's kernel is not blamed for
    its launcher. `wall_microseconds` has the host's time.
    """
    call()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for start, end in events:
        torch.cuda._sleep(_HEAD_START_CYCLES)
        flush_l2()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return 1e3 * float(statistics.median(start.elapsed_time(end) for start, end in events))


def wall_microseconds(call: Callable[[], object], calls: int = 100, runs: int = 7) -> float:
    """The median wall time of a call, among `calls` made back to back, host work included."""
    on_gpu = torch.cuda.is_initialized()
    wait: Callable[[], None] = torch.cuda.synchronize if on_gpu else lambda: None
    call()
    times = []
    for _ in range(runs):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        times.append((time.perf_counter() - start) / calls)
    return 1e6 * statistics.median(times)


def extra_bytes(call: Callable[[], object]) -> int:
    """The peak GPU memory that `call` allocates, its results included."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def temporary_bytes(call: Callable[[], object]) -> int:
    """The peak GPU memory that `call` allocates beyond its results."""
    gc.disable()  # Someone else's garbage, freed meanwhile, would count as a temporary.
    try:
        torch.cuda.reset_peak_memory_stats()
        _results = call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    finally:
        gc.enable()
