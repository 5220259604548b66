"""`fuse`: a torch function of pointwise work and reductions, as one kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from truefold.compat.torch_internals import dispatch
from truefold.kernelgen.errors import NoKernel
from truefold.reductions.eager import dry_run, eligibility, fused_plan, plan_cache

P = ParamSpec("P")
R = TypeVar("R")

_SCALARS = (bool, int, float, str, type(None), torch.dtype)


def fuse(function: Callable[P, R]) -> Callable[P, R]:
    """`function`, computed by one kernel, with nothing stored but its results.

    It may broadcast, gather, do pointwise work, reduce over the same dims any number of times,
    and go on working with the results. It is traced once for each set of sizes and scalar
    arguments, so it must depend on its arguments alone. Another scalar's value compiles nothing.

    Grad mode and detaching are honoured. A function with a hook or a custom `autograd.Function`
    is run by torch, and `explain` says why.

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
            plan = plan_cache.recall(key, lambda: fused_plan.plan(title, with_tensors, tensors))
            if isinstance(plan, str):
                raise NoKernel(plan)
        except NoKernel as refusal:
            dry_run.report(refusal)
            return function(*args, **kwargs)
        return plan(with_tensors, tensors)  # type: ignore[no-any-return]

    return functools.wraps(function, updated=())(fused)


def _key(value: Any) -> object:
    if isinstance(value, Tensor):
        return eligibility.tensor_key(value), value.requires_grad
    if isinstance(value, _SCALARS):
        return repr(value)  # Which tells 1 from 1.0, and 0.0 from -0.0.
    if isinstance(value, (tuple, list)) and all(isinstance(each, _SCALARS) for each in value):
        return repr(value)
    raise TypeError(f"a fused function takes tensors and scalars, got a {type(value).__name__}")


def _circumstances() -> tuple[object, ...]:
    """All but the arguments that a trace depends on."""
    autocast = dispatch.autocast_state() if dispatch.is_any_autocast_on() else None
    return autocast, torch.is_grad_enabled(), torch.get_default_dtype(), eligibility.circumstances()
