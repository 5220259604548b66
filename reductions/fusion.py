"""`fuse`: a torch function of pointwise work and reductions, as one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from truefold.compat.flags import features
from truefold.compat.torch_internals import dispatch
from truefold.compat.torch_internals.pytree import flatten, unflatten
from truefold.kernelgen.aten import iteration_space, tracing
from truefold.kernelgen.errors import NoKernel, NotFusable
from truefold.kernelgen.ir import autodiff
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.kernelgen.ir.indexing import Assembled
from truefold.reductions.eager import dry_run, eligibility, gradients, plan_cache
from truefold.reductions.eager.plan_cache import Runner

P = ParamSpec("P")
R = TypeVar("R")

_SCALARS = (bool, int, float, str, type(None), torch.dtype)


@dataclass
class _Fused:
    """The function, traced for one set of sizes, strides and scalars."""

    assembled: Assembled
    runner: Runner
    # From the tuple of outputs to what the function returns.
    pack: Callable[[Sequence[Tensor]], Any]
    backwards: dict[object, list[tuple[autodiff.Step, Runner]] | None] = field(default_factory=dict)


def fuse(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, computed by one kernel, with nothing stored but its results.

    It may broadcast, do pointwise work, reduce over the same dims any number of times, and go
    on working with the results. It is traced once for each set of sizes and scalar arguments,
    so it must depend on its arguments alone. Another scalar's value compiles nothing.

    >>> mean_squared_error = fuse(lambda a, b: ((a - b) ** 2).mean(-1))
    >>> mean_squared_error(torch.ones(2, 3), torch.zeros(3))
    tensor([1., 1.])

    Raises:
        NotFusable: On the first call, on any device, if an operation cannot be fused.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, got {function!r}")
    name = getattr(function, "__name__", type(function).__name__)
    title = "fused" if name == "<lambda>" else name

    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        if dispatch.is_dynamo_tracing():
            return function(*args, **kwargs)  # The compiler can fuse it with its neighbours too.
        values = (*args, *kwargs.values())
        tensors = [value for value in values if isinstance(value, Tensor)]

        def with_tensors(*others: Tensor) -> R:
            supply = iter(others)
            filled: Any = [next(supply) if isinstance(each, Tensor) else each for each in values]
            named = dict(zip(kwargs, filled[len(args) :], strict=True))
            return function(*filled[: len(args)], **named)

        try:
            key = (function, tuple(kwargs), *map(_key, values), *_circumstances())
            plan = plan_cache.recall(key, lambda: _plan(title, with_tensors, tensors))
            if isinstance(plan, str):
                raise NoKernel(plan)
        except NoKernel as refusal:
            dry_run.report(refusal)
            return function(*args, **kwargs)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return plan.pack(_Differentiated.apply(plan, with_tensors, *tensors))  # type: ignore[no-any-return, no-untyped-call]
        return plan.pack(plan.runner(*map(Tensor.data_ptr, tensors)))  # type: ignore[no-any-return]

    return functools.wraps(function, updated=())(fused)


def _key(value: Any) -> object:
    if isinstance(value, Tensor):
        return eligibility.tensor_key(value)
    if isinstance(value, _SCALARS):
        return repr(value)  # Which tells 1 from 1.0, and 0.0 from -0.0.
    if isinstance(value, (tuple, list)) and all(isinstance(each, _SCALARS) for each in value):
        return repr(value)
    raise TypeError(f"a fused function takes tensors and scalars, got a {type(value).__name__}")


def _circumstances() -> tuple[object, ...]:
    """All but the arguments that a trace depends on."""
    autocast = dispatch.autocast_state() if dispatch.is_any_autocast_on() else None
    return autocast, torch.get_default_dtype(), eligibility.circumstances()


def _plan(title: str, function: Callable[..., Any], tensors: Sequence[Tensor]) -> _Fused | str:
    """The plan, or why there is none."""
    device = eligibility.admit(tensors, check_route=False)
    specs = [TensorSpec.of(tensor) for tensor in tensors]
    trace = tracing.Trace(device)
    with torch.inference_mode(False):
        returned = trace.run(function, *(trace.input(*each) for each in enumerate(specs)))
    results, structure = flatten(returned)
    if not results or not all(isinstance(result, Tensor) for result in results):
        raise NotFusable(f"cannot fuse {title}: it must return a tensor, or several")
    if not all(result.numel() for result in results):
        raise NoKernel("a result is empty")
    assembled = iteration_space.assemble(title, specs, [trace.lazy(result) for result in results])
    try:
        eligibility.admit(tensors)
    except NoKernel as refusal:
        return str(refusal)
    (runner,) = plan_cache.prepare([assembled.computation], device)
    if isinstance(returned, Tensor):
        return _Fused(assembled, runner, lambda outputs: outputs[0])
    return _Fused(assembled, runner, lambda outputs: unflatten(list(outputs), structure))


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: _Fused, function: Callable[..., Any], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.plan, ctx.function = plan, function
        ctx.autocast = dispatch.autocast_as_now(tensors[0].device.type)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        return plan.runner(*map(Tensor.data_ptr, tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        steps = _backward_steps(ctx.plan, tensors, grads, needed)
        if steps is None:

            def again(*inputs: Tensor) -> list[Tensor]:
                with ctx.autocast():
                    return flatten(ctx.function(*inputs))[0]

            return None, None, *gradients.through_torch(again, tensors, needed, grads)
        found: dict[int | None, Tensor] = {}
        inputs = [*tensors, *(grad for grad in grads if grad is not None)]
        for step, runner in steps:
            outputs = runner(*map(Tensor.data_ptr, inputs[: len(step.computation.inputs)]))
            inputs += outputs
            found.update(zip(step.inputs, outputs, strict=True))
        return None, None, *map(found.get, range(len(tensors)))


def _backward_steps(
    plan: _Fused, tensors: Sequence[Tensor], grads: Sequence[Tensor | None], needed: Sequence[bool]
) -> list[tuple[autodiff.Step, Runner]] | None:
    """Fused kernels for the backward pass; None if torch must do it."""
    if torch.is_grad_enabled():
        return None  # The gradient is to be differentiated in turn.
    try:
        device = eligibility.admit([*tensors, *(grad for grad in grads if grad is not None)])
    except NoKernel:
        return None
    # A saved-tensor hook may hand back an input with other strides.
    if list(map(TensorSpec.of, tensors)) != plan.assembled.computation.inputs:
        return None
    specs = tuple(None if grad is None else TensorSpec.of(grad) for grad in grads)
    key = (specs, needed, features().fingerprint)
    if key not in plan.backwards:
        try:
            steps = autodiff.differentiate(plan.assembled, specs, needed)
        except autodiff.NoGradient:
            plan.backwards[key] = None
        else:
            runners = plan_cache.prepare([step.computation for step in steps], device)
            plan.backwards[key] = list(zip(steps, runners, strict=True))
    return plan.backwards[key]
