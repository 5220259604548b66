"""A pool of torch's GPU allocator that is never given back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_C: Any = torch._C


class LastingPool:
    """What is freed here stays mapped, and is handed out again only inside `allocating`."""

    def __init__(self, device: int) -> None:
        self._which = (device, torch.cuda.graph_pool_handle())
        self._held = False

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        """Sends the current stream's allocations here, for one thread at a time."""
        if torch.cuda.get_allocator_backend() != "native":
            yield  # The others have no pools.
            return
        end = getattr(_C, "_cuda_endAllocateToPool", None)  # Its name from torch 2.8.
        _C._cuda_beginAllocateCurrentStreamToPool(*self._which)
        try:
            yield
        finally:
            (end or _C._cuda_endAllocateCurrentStreamToPool)(*self._which)
            # Each beginning takes a hold on the pool. The first is kept.
            if self._held:
                _C._cuda_releasePool(*self._which)
            self._held = True
