"""What a call would run, found without running it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from truefold.compat import compiler, routes
from truefold.compat.kernel import Binary, KernelSource, capability
from truefold.kernelgen.plan import Plan, plan_for
from truefold.reductions.eager import dry_run


@dataclass(frozen=True)
class Explanation:
    """Where a call goes, and why.

    Attributes:
        route: "gpu", "interpreter", or "aten" for torch's own operations.
        reason: Why it is that route.
        schedule: The first kernel's schedule; None on the "aten" route.
        kernels: The kernels, in the order in which they run.
    """

    route: routes.RouteName
    reason: str
    schedule: str | None = None
    kernels: tuple[KernelSource, ...] = ()

    @property
    def source(self) -> str | None:
        """The kernels' Triton source; None on the "aten" route."""
        return "\n\n".join(kernel.text for kernel in self.kernels) or None

    def __repr__(self) -> str:
        schedule = f", schedule={self.schedule!r}" if self.schedule else ""
        return f"Explanation(route={self.route!r}, reason={self.reason!r}{schedule})"


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The route that `function(*args, **kwargs)` would take. Nothing is compiled or run.

    >>> explain(reductions.sum, torch.ones(3, dtype=torch.complex64))
    Explanation(route='aten', reason='there is no kernel for torch.complex64')
    """
    described = _describe(function, args, kwargs)
    if described.device is None:
        return Explanation("aten", described.reason)
    route = routes.choose(described.device)
    if route.name == "aten":
        return Explanation(*route)
    plans = _plans(described, described.device)
    return Explanation(*route, plans[0].schedule, _sources(plans))


def precompile(
    function: Callable[..., Any], /, *args: Any, arch: str, **kwargs: Any
) -> list[Binary]:
    """Compiles the kernels of `function(*args, **kwargs)` for `arch`, into the disk cache.

    It needs no GPU, and the tensors may be on the meta device. Each kernel has `.source`,
    `.cubin` and `.ptx`.

    >>> x = torch.empty(4096, 1000, dtype=torch.bfloat16, device="meta")
    >>> if compat.features().triton:
    ...     (kernel,) = precompile(reductions.argmax, x, dim=-1, arch="sm_90")
    ...     assert kernel.cubin and "def argmax_persistent" in kernel.source

    Raises:
        ValueError: The call would be left to torch, so it has no kernel.
        truefold.compat.compiler.CompileError: There is no usable Triton.
    """
    capability(arch)
    return compiler.compile_kernels(kernels_of(function, *args, **kwargs), arch)


def kernels_of(
    function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[KernelSource, ...]:
    """The sources that `precompile` compiles."""
    described = _describe(function, args, kwargs)
    if described.device is None:
        raise ValueError(f"this call has no kernel to compile: {described.reason}")
    return _sources(_plans(described, described.device))


def _describe(function: Callable[..., Any], args: Any, kwargs: Any) -> dry_run.Described:
    try:
        with dry_run.inspection():
            function(*args, **kwargs)
    except dry_run.Described as described:
        # Its frames lead back to it, and such a cycle would keep the caller's tensors alive.
        described.__context__ = None
        return described.with_traceback(None)
    raise TypeError(f"{function!r} is not one of truefold's reductions, and called none")


def _plans(described: dry_run.Described, device: torch.device) -> list[Plan]:
    return [plan_for(computation, device) for computation in described.computations]


def _sources(plans: list[Plan]) -> tuple[KernelSource, ...]:
    return tuple(launch.source for plan in plans for launch in plan.launches)
