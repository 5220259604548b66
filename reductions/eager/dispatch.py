"""Eager dispatch: the plan cache first, then vmap, DTensor and the ATen fallback."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from truefold.compat.flags import features
from truefold.compat.routes import interpreting
from truefold.compat.torch_internals import dispatch as internals
from truefold.compat.torch_internals.dispatch import escapes_likeness_test
from truefold.kernelgen.aten.catalog import Arguments, Call, Operation
from truefold.kernelgen.errors import NoKernel
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.reductions.eager import dry_run, eligibility, gradients, plan_cache
from truefold.reductions.eager.dry_run import inspecting
from truefold.reductions.eager.eligibility import PLAIN
from truefold.reductions.eager.plan_cache import Runner, plans

# Tensors of one shape that differ in type, strides or device, each with its plan at hand.
_SHORTCUTS_FOR_A_KEY = 4


def run(
    operation: Operation,
    x: Tensor,
    dim: Any = None,
    keepdim: Any = False,
    dtype: Any = None,
    parameter: Any = None,
) -> Any:
    """`operation` on `x`. The first part is all that a plain call with a known plan pays for."""
    key: Any = None
    if type(x) in PLAIN and not inspecting:
        if not (x.is_cuda or interpreting()):
            return operation.in_torch(x, Arguments(dim, keepdim, dtype, parameter))
        try:
            address = x.data_ptr()
            flags = features().fingerprint
            # With their types, since 1, 1.0 and True are one key, and torch accepts only one.
            key = (
                operation, tuple(dim) if type(dim) is list else dim, type(dim), keepdim,
                type(keepdim), dtype, parameter, x.shape, address & 15, flags,
            )  # fmt: skip
            shortcuts = plans.get(key, ())
        except (TypeError, RuntimeError):
            key, shortcuts = None, ()
        for is_alike, runner, differentiable in shortcuts:
            # One call into torch checks all else: strides, type, device, transforms, autocast.
            if is_alike(x) and not escapes_likeness_test():
                if differentiable:
                    return _differentiably(operation, differentiable, runner, x)
                return operation.pack(runner(address))
    return _run_slowly(operation, x, Arguments(dim, keepdim, dtype, parameter), key)


def planned(operation: Operation, x: Tensor, given: Arguments) -> tuple[Runner, Call]:
    """The plan for this call, made if need be.

    Raises:
        NoKernel: The call is torch's to compute, or to reject.
    """
    device = eligibility.admit([x])
    call = operation.resolve(x.shape, x.dtype, given)
    key = (operation, call, eligibility.tensor_key(x), features().fingerprint)

    def make() -> Runner:
        return plan_cache.prepare([operation.describe(TensorSpec.of(x), call)], device)[0]

    return plan_cache.recall(key, make), call


def autocast_type(operation: Operation, x: Tensor, given: Arguments) -> torch.dtype | None:
    """float32, if autocast makes torch compute this call in it. It is torch that is asked."""
    dim = 0 if given.dim is not None else None
    one = Arguments(dim, parameter=given.parameter and 0)
    probe = operation.in_torch(torch.ones(1, dtype=x.dtype, device=x.device), one)
    return torch.float32 if isinstance(probe, Tensor) and probe.dtype is torch.float32 else None


_autocast_types: dict[tuple[Operation, torch.dtype, str], torch.dtype | None] = {}


def _run_slowly(operation: Operation, x: Tensor, given: Arguments, key: Hashable) -> Any:
    if isinstance(x, Tensor) and internals.is_innermost_vmap_over(x) and not inspecting:
        from truefold.reductions.transforms import vmap

        return vmap.run(run, operation, x, given)
    try:
        if eligibility.is_sharded(x) and x.dim() and x.numel() and not operation.scan:
            from truefold.reductions.transforms import dtensor

            call = operation.resolve(x.shape, x.dtype, _under_autocast(operation, x, given))
            return dtensor.built_in(operation, x, call)  # type: ignore[arg-type]
        eligibility.admit([x])
        runner, call = planned(operation, x, _under_autocast(operation, x, given))
    except NoKernel as refusal:
        dry_run.report(refusal)
    else:
        if key and len(known := plans.get(key, ())) < _SHORTCUTS_FOR_A_KEY:
            shortcut = (internals.likeness_test(x), runner, call if x.requires_grad else None)
            plan_cache.remember(key, (*known, shortcut))
        return _differentiably(operation, call, runner, x)
    return operation.in_torch(x, given)


def _under_autocast(operation: Operation, x: Tensor, given: Arguments) -> Arguments:
    if (
        given.dtype is not None
        or x.element_size() != 2
        or not internals.is_autocast_on(x.device.type)
    ):
        return given
    operation.resolve(x.shape, x.dtype, given)
    key = (operation, x.dtype, x.device.type)
    if key not in _autocast_types:
        _autocast_types[key] = autocast_type(operation, x, given)
    return given._replace(dtype=_autocast_types[key])


def _differentiably(operation: Operation, call: Call, runner: Runner, x: Tensor) -> Any:
    floats = operation.results[0] is None and call.dtype.is_floating_point
    if floats and x.requires_grad and torch.is_grad_enabled():
        return operation.pack(_Reduce.apply(x, operation, call, runner))  # type: ignore[no-untyped-call]
    return operation.pack(runner(x.data_ptr()))


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, operation: Operation, call: Call, runner: Runner
    ) -> tuple[Tensor, ...]:
        results = runner(x.data_ptr())
        ctx.set_materialize_grads(False)
        gradients.save(ctx, operation, call, x, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients.backward(ctx, grads), None, None, None
