"""A plan with its kernels loaded and bound, so that a call has only to give the buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from truefold.compat.kernel import Grid, Kernel


class Launch(Protocol):
    """One launch of a plan. The kernel's arguments are the pointers, then the numbers."""

    @property
    def source(self) -> Any:
        """Names the kernel to the function that loads it."""

    @property
    def grid(self) -> Grid: ...

    @property
    def pointers(self) -> Sequence[tuple[int, int]]:
        """Each is a buffer's number and a byte offset. The scratch is the last buffer."""

    @property
    def numbers(self) -> Sequence[float]: ...


class BoundPlan:
    """Makes a plan's launches in order, on the current stream.

    Attributes:
        launches: For each, a function of its pointers' addresses, and those pointers.
    """

    def __init__(
        self,
        launches: Iterable[Launch],
        load: Callable[[Any], Kernel],
        scratch_bytes: int,
        device: torch.device,
    ) -> None:
        self.launches = [
            (load(each.source).bind(each.grid, *each.numbers), tuple(each.pointers))
            for each in launches
        ]
        self._scratch_bytes, self._device = scratch_bytes, device

    def run(self, *buffers: torch.Tensor) -> None:
        """Launches on the inputs and outputs, with a scratch of its own."""
        if self._scratch_bytes:
            # It is freed on return, in the order of the stream that uses it.
            buffers += (torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device),)
        self.run_at([buffer.data_ptr() for buffer in buffers])

    def run_at(self, addresses: Sequence[int]) -> None:
        """Launches on the buffers at these addresses, the scratch included."""
        for launch, pointers in self.launches:
            launch(*[addresses[buffer] + offset for buffer, offset in pointers])
