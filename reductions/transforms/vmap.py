"""Under `vmap`, a reduction is the same reduction of the whole batch, along shifted dims."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truefold.kernelgen.aten.catalog import OPERATIONS, Arguments, Operation
from truefold.kernelgen.errors import NoKernel


def run(unbatched: Callable[..., Any], operation: Operation, x: Tensor, given: Arguments) -> Any:
    """`operation` on `x`, which the innermost transform batches. `unbatched` gets the batch."""
    try:
        call = operation.resolve(x.shape, x.dtype, given)
    except NoKernel:
        return operation.in_torch(x, given)
    if not call.dims or not x.numel():
        return operation.in_torch(x, given)
    return operation.pack(_Batched.apply(x, operation, call.dims, lambda: given, unbatched))  # type: ignore[no-untyped-call]


class _Batched(torch.autograd.Function):
    """It is applied only under a vmap, so only its `vmap` rule ever runs."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """torch.func requires it. Gradients are recorded below, by the call that `vmap` makes."""

    @staticmethod
    def vmap(
        info: Any,
        in_dims: Any,
        x: Tensor,
        operation: Operation,
        dims: tuple[int, ...],
        given: Any,
        unbatched: Callable[..., Any],
    ) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        x, arguments = x.movedim(in_dims[0], 0), given()
        if operation.name.endswith("_of_all"):
            operation = OPERATIONS["a" + operation.name.removesuffix("_of_all")]
        flattened = len(dims) > 1 and not operation.many_dims
        dim = tuple(each + 1 for each in dims) if operation.many_dims else dims[0] + 1
        found = unbatched(operation, x.flatten(1) if flattened else x, dim, *arguments[1:])
        results = (found,) if isinstance(found, Tensor) else tuple(found)
        if flattened and arguments.keepdim:
            results = tuple(result.reshape(-1, *[1] * len(dims)) for result in results)
        return results, (0,) * len(results)
