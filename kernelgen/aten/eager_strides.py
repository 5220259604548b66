"""Gives eager's strides to the operators that are composed of others when they are traced.

Those others choose other strides, unless the operands lie alike. `fuse`, `lower` and torch.compile
each trace with `DECOMPOSITIONS`, whose copies cost a kernel nothing. The table also mends one
shape: a traced `vector_norm` of torch 2.11 keeps a dim of size 1 that is counted from the end.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals.graphs.export import size_key

aten = torch.ops.aten

_BINARY = (
    *(aten.div.Tensor_mode, aten.floor_divide.default, aten.logaddexp.default, aten.xlogy.Tensor),
    *(aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default),
)


def may_differ(operator: Any, args: Sequence[Any]) -> bool:
    """Whether a trace of this call may have other strides, or sizes, than eager's result."""
    if operator is aten.linalg_vector_norm.default:
        dims = (args[2] if len(args) > 2 else None) or ()
        return any(-args[0].dim() <= dim < 0 and size_key(args[0].shape[dim]) == 1 for dim in dims)
    if operator is aten.pow.Scalar:
        return not args[1].is_contiguous()
    if operator is aten.zero.default:
        return not args[0].is_contiguous()
    if operator is aten.clamp.Tensor:
        return _deciding_bound(*args) is not None
    if operator not in _BINARY or not all(isinstance(x, Tensor) for x in args[:2]):
        return False
    if all(x.is_contiguous() for x in args[:2]):
        return False
    return len({tuple(map(size_key, x.stride())) for x in args[:2]}) > 1


def _as_in_eager(operator: Any, a: Any, b: Any, **mode: Any) -> Any:
    if not may_differ(operator, (a, b)):
        return NotImplemented
    if operator is aten.pow.Scalar:  # Eager's result is contiguous, however the exponent lies.
        return operator(a, b.contiguous())
    values = operator(a.contiguous(), b.contiguous(), **mode)
    # A comparison is traced whole, and so lies as any pointwise result does in eager.
    return aten.copy.default(torch.empty_like(a == b, dtype=values.dtype), values)


def _zero(x: Tensor) -> Any:
    return torch.zeros_like(x) if may_differ(aten.zero.default, [x]) else NotImplemented


def _deciding_bound(x: Tensor, *bounds: Tensor | None) -> Tensor | None:
    """The bound whose order of dims a GPU's result takes, where an expanded `x` has none."""

    def is_expanded(each: Tensor) -> bool:
        return 0 in map(size_key, each.stride())

    if x.is_cpu or not is_expanded(x):
        return None
    whole = (b for b in bounds if b is not None and b.dim() == x.dim() and not is_expanded(b))
    return next((each for each in whole if not each.is_contiguous()), None)


def _clamp(x: Tensor, *bounds: Tensor | None) -> Any:
    if (bound := _deciding_bound(x, *bounds)) is None:
        return NotImplemented
    values = aten.clamp.Tensor(x.contiguous(), *bounds)
    like = x == torch.empty_like(bound, dtype=x.dtype)
    if list(map(size_key, like.shape)) != list(map(size_key, values.shape)):
        return values
    return aten.copy.default(torch.empty_like(like, dtype=values.dtype), values)


def _vector_norm(*args: Any, **options: Any) -> Any:
    if not may_differ(aten.linalg_vector_norm.default, args):
        return NotImplemented
    x, order, dims, *keepdim = args
    dims = [dim + x.dim() if -x.dim() <= dim < 0 else dim for dim in dims]
    return aten.linalg_vector_norm(x, order, dims, *keepdim, **options)


DECOMPOSITIONS: dict[Any, Any] = {
    **{each: functools.partial(_as_in_eager, each) for each in (*_BINARY, aten.pow.Scalar)},
    aten.zero.default: _zero,
    aten.clamp.Tensor: _clamp,
    aten.linalg_vector_norm.default: _vector_norm,
}
