"""`define`: a new reduction, from functions written in torch's own operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals import dispatch
from truefold.kernelgen.aten import tracing
from truefold.kernelgen.aten.catalog import resolve_dims
from truefold.kernelgen.errors import NoKernel
from truefold.reductions.eager.user_reduction import Definition, Identity
from truefold.reductions.scans.user_scan import UserScan


def define(
    name: str,
    *,
    identity: Identity,
    lift: Callable[[Tensor, Tensor], Any],
    combine: Callable[[Any, Any], Any],
    finalize: Callable[[Any], Any] | None = None,
) -> Defined:
    """A reduction over a state that is a tuple. Call it as `(input, dim=None, keepdim=False)`.

    Args:
        name: For kernels and messages.
        identity: The state of no elements, as numbers, or a function from the input's type to
            them. In an integer field, an infinity stands for the type's limit.
        lift: From elements, and their logical indices in the row, to states. 16-bit floats
            arrive as float32, and float32 results go back to the input's type.
        combine: From two states to one. Kernels reorder elements, so it must be associative
            and commutative; `check_laws` tests that. For `scan` alone, associative is enough.
        finalize: From a row's state to a tensor, or a tuple of them. By default, the state.

    All three functions must be pointwise.

    >>> spread = define(
    ...     "spread",
    ...     identity=(torch.inf, -torch.inf),
    ...     lift=lambda x, index: (x, x),
    ...     combine=lambda a, b: (torch.minimum(a[0], b[0]), torch.maximum(a[1], b[1])),
    ...     finalize=lambda state: state[1] - state[0],
    ... )
    >>> spread(torch.tensor([[3.0, 9.0, 4.0]]), dim=1)
    tensor([6.])
    """
    if not isinstance(name, str):
        raise TypeError(f"define: the name must be a string, got {name!r}")
    for role, function in (("lift", lift), ("combine", combine), ("finalize", finalize or tuple)):
        if not callable(function):
            raise TypeError(f"{name}: {role} must be a function, got {function!r}")
    return Defined(Definition(name, identity, lift, combine, finalize or (lambda state: state)))


class Defined:
    """A reduction that `define` has made."""

    def __init__(self, _definition: Definition, /) -> None:
        self._definition = _definition
        self.name = _definition.name

    def __repr__(self) -> str:
        return f"<reduction {self.name!r}>"

    def __call__(
        self, input: Tensor, dim: int | Sequence[int] | None = None, keepdim: bool = False
    ) -> Any:
        if not isinstance(input, Tensor):
            raise TypeError(f"{self.name} takes a tensor, got a {type(input).__name__}")
        try:
            dims = resolve_dims(dim, input.dim())
        except NoKernel as why:
            raise IndexError(f"{self.name}: {why}") from None
        results: Sequence[Tensor]
        if dispatch.is_dynamo_tracing() or dispatch.is_exporting():
            from truefold.reductions.transforms import custom_ops

            if custom_ops.AVAILABLE:
                results = torch.ops.truefold.defined(input, self._definition.handle, dims, keepdim)
            else:
                results = self._definition.in_torch(input, dims, keepdim)
        elif (trace := tracing.current()) is not None:
            results = self._definition.fused(trace, input, dims, keepdim)
        else:
            results = self._definition.run(input, dims, keepdim)
        return results[0] if len(results) == 1 else tuple(results)

    def scan(self, input: Tensor | Sequence[Tensor], dim: int, *, reverse: bool = False) -> Any:
        """The results at each element, over the elements up to it. Their order is kept.

        Args:
            input: A tensor, or a tuple of tensors that broadcast, which `lift` gets as a tuple.
            dim: The dim to run along.
            reverse: Start from its end. `combine`'s first state is the one met first.

        >>> recurrence = define(  # h[t] = a[t] * h[t - 1] + b[t]
        ...     "recurrence",
        ...     identity=(1.0, 0.0),
        ...     lift=lambda ab, index: ab,
        ...     combine=lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]),
        ...     finalize=lambda state: state[1],
        ... )
        >>> recurrence.scan((torch.tensor(0.5), torch.tensor([4.0, 0.0, 1.0])), dim=0)
        tensor([4., 2., 2.])
        """
        packed = isinstance(input, (tuple, list))
        inputs: list[Any] = list(input) if isinstance(input, (tuple, list)) else [input]
        if not inputs or not all(isinstance(each, Tensor) for each in inputs):
            kinds = ", ".join(type(each).__name__ for each in inputs)
            raise TypeError(f"{self.name}.scan takes a tensor or a tuple of them, got ({kinds})")
        if not isinstance(reverse, bool):
            raise TypeError(f"{self.name}.scan: reverse must be a bool, got {reverse!r}")
        rank = max(1, *(each.dim() for each in inputs))
        if type(dim) is not int or not -rank <= dim < rank:
            raise IndexError(f"{self.name}.scan: dim is {dim!r}, not one of {-rank} to {rank - 1}")
        how = (dim % rank, reverse, packed)
        results: Sequence[Tensor]
        if dispatch.is_dynamo_tracing() or dispatch.is_exporting():
            from truefold.reductions.transforms import scan_ops

            if scan_ops.AVAILABLE:
                results = torch.ops.truefold.defined_scan(inputs, self._definition.handle, *how)
            else:
                results = UserScan(self._definition, *how).in_torch(*inputs)
        else:
            results = UserScan(self._definition, *how).run(*inputs)
        return results[0] if len(results) == 1 else tuple(results)
