"""The built-in operations' gradients.

They keep what torch's keep for the backward pass, and are made of torch's differentiable
operations, so that they have gradients in turn.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals.dispatch import softmax_backward
from truefold.kernelgen.aten.catalog import Arguments, Call, Operation, row_length
from truefold.kernelgen.errors import NoKernel
from truefold.reductions.scans import gradients as scan_gradients

_BOUNDS = ("amax", "amin", "aminmax", "max_of_all", "min_of_all")
_INDEXED = ("max", "min", "cummax", "cummin")
_NEEDS_NO_INPUT = ("sum", "mean", "softmax", "log_softmax", "cumsum", *_INDEXED)
_NEEDS_NO_RESULT = ("sum", "mean", "prod", "var", "var_mean", "cumsum", "cumprod")


def save(ctx: Any, operation: Operation, call: Call, x: Tensor, results: Sequence[Tensor]) -> None:
    """Keeps in `ctx` what `backward` needs."""
    name = operation.name
    ctx.operation, ctx.call, ctx.sizes, ctx.input_dtype = operation, call, x.shape, x.dtype
    kept = results[1:] if name in _INDEXED else results[:1] if "std" in name else results
    ctx.save_for_backward(
        None if name in _NEEDS_NO_INPUT else x, *(() if name in _NEEDS_NO_RESULT else kept)
    )


def backward(ctx: Any, grads: Sequence[Tensor | None]) -> Tensor | None:
    """The input's gradient, from those of the results."""
    operation, call, sizes = ctx.operation, ctx.call, ctx.sizes
    x, *results = ctx.saved_tensors
    if operation.name == "vector_norm" and call.parameter == 0:
        return None  # As torch does for this count.
    if operation.scan:
        saved = results if x is None else [x, *results]
        return (
            None
            if grads[0] is None
            else of_scan(operation, call.dims, ctx.input_dtype, grads[0], *saved)
        )
    if not operation.elementwise:
        shape = [1 if dim in call.dims else size for dim, size in enumerate(sizes)]
        results = [result.reshape(shape) for result in results]
        grads = [None if grad is None else grad.reshape(shape) for grad in grads]
    x = None if x is None else x.to(call.dtype)
    terms = [
        _term(operation, call, sizes, x, results, number, grad)
        for number, grad in enumerate(grads)
        if grad is not None and grad.is_floating_point()
    ]
    return sum(terms[1:], terms[0]).to(ctx.input_dtype) if terms else None


def of_scan(
    operation: Operation, dims: tuple[int, ...], dtype: torch.dtype, grad: Tensor, *saved: Tensor
) -> Tensor:
    """The gradient of a scan's input, of `dtype`. A kernel's has no gradient in turn."""
    if not torch.is_grad_enabled():
        with contextlib.suppress(NoKernel):
            return scan_gradients.by_kernel(operation.name, dims, dtype, grad, *saved)
    dim = dims[0] if dims else 0
    if operation.name == "cumsum":
        return grad.flip(dim).cumsum(dim).flip(dim).to(dtype)
    if operation.name in _INDEXED:
        return torch.zeros_like(grad).scatter_add(dim, saved[0], grad)
    given, x = Arguments(dim), saved[0].to(grad.dtype)
    (found,) = through_torch(lambda x: operation.in_torch(x, given), [x], [True], [grad])
    assert found is not None
    return found.to(dtype)


def through_torch(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    needed: Sequence[bool],
    grads: Sequence[Any],
) -> list[Tensor | None]:
    """The gradients of `function`, found by running it again under autograd."""
    higher_order = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each is its own node, in case one input is passed twice, or was made from another.
        inputs = [
            (x.view_as(x) if higher_order and x.requires_grad else x.detach().requires_grad_())
            if need
            else x
            for x, need in zip(inputs, needed, strict=True)
        ]
        results = function(*inputs)
    results = [results] if isinstance(results, Tensor) else results
    pairs = [
        (r, g) for r, g in zip(results, grads, strict=True) if g is not None and r.requires_grad
    ]
    if not pairs:
        return [None] * len(inputs)
    found = iter(
        torch.autograd.grad(
            [result for result, _ in pairs],
            [x for x, need in zip(inputs, needed, strict=True) if need],
            [grad.reshape(result.shape) for result, grad in pairs],
            create_graph=higher_order,
            allow_unused=True,
        )
    )
    return [next(found) if need else None for need in needed]


def _term(
    operation: Operation,
    call: Call,
    sizes: Sequence[int],
    x: Any,
    results: Sequence[Tensor],
    number: int,
    grad: Tensor,
) -> Tensor:
    """What result `number` adds to the input's gradient."""
    name, dims, length = operation.name, call.dims, row_length(sizes, call.dims)
    if name == "sum":
        return grad.expand(sizes)
    if name == "mean" or (name.endswith("_mean") and number == 1):
        return grad.expand(sizes) / length
    if operation.elementwise:
        return softmax_backward(grad, results[0], dims[0] if dims else 0, name == "log_softmax")
    if name in ("max", "min"):
        return grad.new_zeros(sizes).scatter(dims[0], results[0], grad) if dims else grad
    if name in _BOUNDS:
        tied = x == results[number]
        if name.endswith("_of_all") or (name == "aminmax" and len(dims) == len(sizes) > 1):
            tied = tied | x.isnan()
        return grad / tied.sum(dims, keepdim=True) * tied  # type: ignore[no-any-return]
    if name == "logsumexp":
        return grad * (x - results[0]).exp()  # type: ignore[no-any-return]
    if name.startswith(("var", "std")):
        if name.startswith("std"):
            grad = (grad / (2 * results[0])).masked_fill(results[0] == 0, 0)
        centred: Tensor = x - x.mean(dims, keepdim=True)
        return 2 / (length - call.parameter) * grad * centred
    if name == "vector_norm" and call.parameter == 2:
        return grad * (x / results[0]).masked_fill(results[0] == 0, 0)  # type: ignore[no-any-return]
    # Products and other norms have many cases at zero, which torch has already got right.
    dim = None if len(dims) == len(sizes) else dims if operation.many_dims else dims[0]
    given = Arguments(dim, parameter=call.parameter if name == "vector_norm" else None)
    (found,) = through_torch(lambda x: operation.in_torch(x, given), [x], [True], [grad])
    assert found is not None
    return found
