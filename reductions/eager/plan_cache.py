"""Runs plans, and remembers them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from truefold.compat import routes
from truefold.compat.bound_plan import BoundPlan
from truefold.compat.torch_internals.dispatch import allocator
from truefold.kernelgen.ir.computation import Computation
from truefold.kernelgen.plan import Plan, plan_for
from truefold.kernelgen.tiling import forcing
from truefold.reductions.eager import dry_run

# From the inputs' addresses to the outputs.
Runner = Callable[..., tuple[torch.Tensor, ...]]

T = TypeVar("T")

MAX_PLANS = 4096

# Keyed by all that a plan depends on. When it is full, the oldest plan goes.
plans: dict[Hashable, Any] = {}
_plans_lock = threading.Lock()


def remember(key: Hashable, plan: Any) -> None:
    with _plans_lock:
        if len(plans) >= MAX_PLANS and key not in plans:
            del plans[next(iter(plans))]
        plans[key] = plan


def recall(key: Hashable, make: Callable[[], T]) -> T:
    """What was remembered under `key`, or else what `make` gives. An inspection makes it anew."""
    found: T | None = None if dry_run.is_inspected() else plans.get(key)
    if found is None:
        remember(key, found := make())
    return found


def forget() -> None:
    with _plans_lock:
        plans.clear()


forcing.listeners.append(forget)


def prepare(computations: Sequence[Computation], device: torch.device) -> list[Runner]:
    """A runner for each computation, with its kernels compiled and loaded."""
    if dry_run.is_inspected():
        raise dry_run.Described(computations, device)
    return [_runner(plan_for(each, device), len(each.inputs), device) for each in computations]


def _runner(plan: Plan, inputs: int, device: torch.device) -> Runner:
    allocators = [allocator(out.sizes, out.strides, out.dtype, device) for out in plan.outputs]
    count = len(allocators)
    if plan.scratch_bytes:
        allocators.append(allocator((plan.scratch_bytes,), (1,), torch.uint8, device))
    load = functools.partial(routes.load, device=device)
    bound = BoundPlan(plan.launches, load, plan.scratch_bytes, device)
    run_at = bound.run_at

    def run(*addresses: int) -> tuple[torch.Tensor, ...]:
        tensors = [allocate() for allocate in allocators]
        run_at([*addresses, *map(torch.Tensor.data_ptr, tensors)])
        # The scratch is freed here, in the order of the stream that uses it.
        return tuple(tensors[:count])

    launch, pointers = bound.launches[0]
    direct = tuple((buffer, 0) for buffer in range(inputs + count))
    if inputs != 1 or len(bound.launches) > 1 or pointers != direct or count not in (1, 2):
        return run

    # On a small tensor the loops above cost a tenth of the call, and most plans need none.
    first, last = allocators[0], allocators[-1]

    def run_one(address: int) -> tuple[torch.Tensor, ...]:
        out = first()
        launch(address, out.data_ptr())
        return (out,)

    def run_two(address: int) -> tuple[torch.Tensor, ...]:
        a, b = first(), last()
        launch(address, a.data_ptr(), b.data_ptr())
        return a, b

    return run_one if count == 1 else run_two
