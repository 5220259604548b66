"""The reductions as torch operators, which is how a compiled graph calls them.

Importing this module registers them. A plain eager call never comes here. torch.export gets
torch's own operators where there are any, so that an exported program runs without truefold.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals import dispatch as internals
from truefold.kernelgen.aten.catalog import OPERATIONS, Arguments, Operation, result_sizes
from truefold.kernelgen.errors import NoKernel
from truefold.kernelgen.ir.expression import COMPUTE_TYPES
from truefold.reductions.eager import dispatch, gradients, user_reduction
from truefold.reductions.losses import cross_entropy_passes
from truefold.reductions.losses.cross_entropy_kernels import Settings
from truefold.reductions.transforms.registration import AVAILABLE as AVAILABLE
from truefold.reductions.transforms.registration import register, wants_kernels


def traced(operation: Operation, x: Tensor, given: Arguments) -> Any:
    """What Dynamo records for a built-in operation."""
    if not (isinstance(x, Tensor) and wants_kernels(x)):
        return operation.in_torch(x, given)
    try:
        operation.resolve(x.shape, x.dtype, given)
    except NoKernel:
        return operation.in_torch(x, given)
    dim, keepdim, dtype, parameter = given
    if dtype is None and x.element_size() == 2 and internals.is_autocast_on(x.device.type):
        dtype = dispatch.autocast_type(operation, x, given)
    dims = None if dim is None else list(dim) if isinstance(dim, (tuple, list)) else [dim]
    results = torch.ops.truefold.reduce(x, operation.name, dims, keepdim, dtype, parameter)
    return results[0] if len(results) == 1 else operation.pack(results)


def traced_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, how: Settings) -> Tensor:
    if target.is_floating_point() or not wants_kernels(x):
        raise NoKernel("the compiler takes it as torch's operations")
    settings = (how.ignore_index, how.reduction, how.smoothing, how.dtype)
    loss: Tensor = torch.ops.truefold.cross_entropy(x, target, weight, *settings)[0]
    return loss


# truefold::reduce


def _arguments(name: str, dims: Sequence[int] | None, *rest: Any) -> tuple[Operation, Arguments]:
    operation = OPERATIONS[name]
    dim = None if dims is None else tuple(dims) if operation.many_dims else dims[0]
    return operation, Arguments(dim, *rest)


def _reduce(x: Tensor, *args: Any) -> list[Tensor]:
    operation, given = _arguments(*args)
    found = dispatch.run(operation, x, *given)
    return [each.contiguous() for each in ([found] if isinstance(found, Tensor) else found)]


def _reduce_fake(x: Tensor, *args: Any) -> list[Tensor]:
    operation, given = _arguments(*args)
    call = operation.resolve(x.shape, x.dtype, given)
    sizes = x.shape if operation.elementwise else result_sizes(x.shape, call.dims, call.keepdim)
    return [x.new_empty(sizes, dtype=dtype) for dtype in operation.result_types(call)]


def _reduce_setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, (operation, given) = inputs[0], _arguments(*inputs[1:])
    gradients.save(ctx, operation, operation.resolve(x.shape, x.dtype, given), x, output)


def _reduce_backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    if not ctx.operation.scan or grads[0] is None or torch.is_grad_enabled():
        return gradients.backward(ctx, grads), *[None] * 5
    saved = [each for each in ctx.saved_tensors if each is not None]
    how = (ctx.operation.name, ctx.call.dims, ctx.input_dtype)
    return torch.ops.truefold.scan_backward(grads[0], saved, *how), *[None] * 5


def _scan_gradient(grad: Tensor, saved: Any, name: str, dims: Any, dtype: torch.dtype) -> Tensor:
    with internals.autograd_restored():
        return gradients.of_scan(OPERATIONS[name], tuple(dims), dtype, grad, *saved).contiguous()


def _scan_gradient_fake(grad: Tensor, *args: Any) -> Tensor:
    return grad.new_empty(grad.shape, dtype=args[-1])


# truefold::cross_entropy, and its backward


def _loss(x: Tensor, target: Tensor, weight: Tensor | None, *args: Any) -> list[Tensor]:
    settings = Settings(*args)
    try:
        return list(cross_entropy_passes.forward(x, target, weight, settings))
    except NoKernel:
        return cross_entropy_passes.forward_in_torch(x, target, weight, settings)


def _loss_fake(x: Tensor, target: Tensor, weight: Tensor | None, *args: Any) -> list[Tensor]:
    settings, wide = Settings(*args), COMPUTE_TYPES[x.dtype]
    loss = x.new_empty(target.shape if settings.reduction == "none" else (), dtype=settings.dtype)
    shapes = [target.shape, target.shape, *([()] if settings.reduction == "mean" else [])]
    return [loss, *(x.new_empty(shape, dtype=wide) for shape in shapes)]


def _loss_setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.settings = inputs[3:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:3], *output[1:])


def _loss_backward(ctx: Any, grads: Sequence[Tensor]) -> tuple[Any, ...]:
    x, target, weight, *saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        found = cross_entropy_passes.backward(
            x, target, weight, grads[0], saved, Settings(*ctx.settings)
        )
    else:
        backward = torch.ops.truefold.cross_entropy_backward
        found = backward(x, target, weight, grads[0], saved, *ctx.settings)
    return found, *[None] * 6


def _loss_gradient(
    x: Tensor, target: Tensor, weight: Any, grad: Tensor, saved: Any, *args: Any
) -> Tensor:
    settings = Settings(*args)
    try:
        return cross_entropy_passes.backward_by_kernel(x, target, weight, grad, saved, settings)
    except NoKernel:
        with internals.autograd_restored():
            return cross_entropy_passes.backward_in_torch(
                x, target, weight, grad, settings
            ).contiguous()


# truefold::defined


def _defined(x: Tensor, handle: str, dims: Sequence[int], keepdim: bool) -> list[Tensor]:
    return list(user_reduction.lookup(handle).run(x, tuple(dims), keepdim))


def _defined_fake(x: Tensor, handle: str, dims: Sequence[int], keepdim: bool) -> list[Tensor]:
    sizes = result_sizes(x.shape, dims, keepdim)
    return [
        x.new_empty(sizes, dtype=dtype)
        for dtype in user_reduction.lookup(handle).record(x.dtype)[2]
    ]


def _defined_setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.arguments = inputs[1:]
    ctx.save_for_backward(inputs[0])


def _defined_backward(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return torch.ops.truefold.defined_backward(*ctx.saved_tensors, grads, *ctx.arguments), *[
        None
    ] * 3


def _defined_gradient(
    x: Tensor, grads: Any, handle: str, dims: Sequence[int], keepdim: bool
) -> Tensor:
    # An operator of its own, since tracing the halving loop would fix the row's length.
    again = functools.partial(user_reduction.lookup(handle).in_torch, dims=dims, keepdim=keepdim)
    with internals.autograd_restored():
        (found,) = gradients.through_torch(again, [x], [True], grads)
    return x.new_zeros(x.shape) if found is None else found.contiguous()


def _like_input(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape)


_REDUCE = "str name, int[]? dims, bool keepdim, ScalarType? dtype, Scalar? parameter"
_LOSS = "Tensor x, Tensor target, Tensor? weight"
_SETTINGS = "int ignore_index, str reduction, float smoothing, ScalarType dtype"
_DEFINED = "str handle, int[] dims, bool keepdim"

if AVAILABLE:
    register(
        "reduce",
        f"(Tensor x, {_REDUCE}) -> Tensor[]",
        *(_reduce, _reduce_fake, _reduce_setup, _reduce_backward),
    )
    register(
        "cross_entropy",
        f"({_LOSS}, {_SETTINGS}) -> Tensor[]",
        *(_loss, _loss_fake, _loss_setup, _loss_backward),
    )
    register(
        "cross_entropy_backward",
        f"({_LOSS}, Tensor grad, Tensor[] saved, {_SETTINGS}) -> Tensor",
        *(_loss_gradient, _like_input),
    )
    register(
        "scan_backward",
        "(Tensor grad, Tensor[] saved, str name, int[] dims, ScalarType dtype) -> Tensor",
        *(_scan_gradient, _scan_gradient_fake),
    )
    register(
        "defined",
        f"(Tensor x, {_DEFINED}) -> Tensor[]",
        *(_defined, _defined_fake, _defined_setup, _defined_backward),
    )
    register(
        "defined_backward",
        f"(Tensor x, Tensor?[] grads, {_DEFINED}) -> Tensor",
        *(_defined_gradient, _like_input),
    )
