"""A dry run, in which a call is described and not run. `explain` and `precompile` make one."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence

import torch

from truefold.kernelgen.errors import NoKernel
from truefold.kernelgen.ir.computation import Computation

# The threads in which a call is to be described and not run.
inspecting: set[int] = set()


class Described(BaseException):
    """Ends an inspected call with what it would have run, or with why it would have run torch."""

    def __init__(
        self, computations: Sequence[Computation], device: torch.device | None, reason: str = ""
    ) -> None:
        self.computations, self.device, self.reason = computations, device, reason


@contextlib.contextmanager
def inspection() -> Iterator[None]:
    inspecting.add(threading.get_ident())
    try:
        yield
    finally:
        inspecting.discard(threading.get_ident())


def is_inspected() -> bool:
    return threading.get_ident() in inspecting


def report(refusal: NoKernel) -> None:
    """Called before torch takes over, so that an inspection learns why."""
    if is_inspected():
        raise Described((), None, str(refusal))
