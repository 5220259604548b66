"""The public reductions. Each has the name, signature, results and errors of torch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from truefold.compat.torch_internals.dispatch import is_dynamo_tracing
from truefold.kernelgen.aten.catalog import OPERATIONS, Arguments, Operation
from truefold.kernelgen.errors import NoKernel
from truefold.reductions.eager import dispatch, dry_run

Dims = int | Sequence[int] | None

_Result = TypeVar("_Result")

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False, **others: Any) -> Tensor:
    """The index of the largest element. The first NaN wins, and then the lowest index.

    >>> argmax(torch.tensor([1, 5, 5, 0]))
    tensor(1)
    """
    if others:
        return _with_others(argmax, torch.argmax, input, others, dim=dim, keepdim=keepdim)
    result: Tensor = run(OPERATIONS["argmax"], input, dim, keepdim)
    return result


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False, **others: Any) -> Tensor:
    """The index of the smallest element. The first NaN wins, and then the lowest index.

    >>> argmin(torch.tensor([1, 5, 5, 0]))
    tensor(3)
    """
    if others:
        return _with_others(argmin, torch.argmin, input, others, dim=dim, keepdim=keepdim)
    result: Tensor = run(OPERATIONS["argmin"], input, dim, keepdim)
    return result


@overload
def max(input: Tensor, **others: Tensor) -> Tensor: ...
@overload
def max(input: Tensor, dim: Tensor, **others: Any) -> Tensor: ...
@overload
def max(
    input: Tensor, dim: int, keepdim: bool = False, **others: Any
) -> torch.return_types.max: ...
def max(input: Tensor, dim: Any = None, keepdim: Any = False, **others: Any) -> Any:
    """The largest values along `dim` and their indices, or with no `dim`, the largest of all.

    >>> max(torch.tensor([[1.0, 5.0], [5.0, 3.0]]), 1).indices
    tensor([1, 0])
    """
    if type(dim) is not int and isinstance(dim, Tensor):
        return torch.max(input, dim, **others)  # The elementwise one, which reduces nothing.
    if others:
        return _with_others(max, torch.max, input, others, dim=dim, keepdim=keepdim)
    return run(
        OPERATIONS["max_of_all" if dim is None and not keepdim else "max"], input, dim, keepdim
    )


@overload
def min(input: Tensor, **others: Tensor) -> Tensor: ...
@overload
def min(input: Tensor, dim: Tensor, **others: Any) -> Tensor: ...
@overload
def min(
    input: Tensor, dim: int, keepdim: bool = False, **others: Any
) -> torch.return_types.min: ...
def min(input: Tensor, dim: Any = None, keepdim: Any = False, **others: Any) -> Any:
    """The smallest values along `dim` and their indices, or with no `dim`, the smallest of all.

    >>> min(torch.tensor([[1.0, 5.0], [5.0, 3.0]]), 1).indices
    tensor([0, 1])
    """
    if type(dim) is not int and isinstance(dim, Tensor):
        return torch.min(input, dim, **others)  # The elementwise one, which reduces nothing.
    if others:
        return _with_others(min, torch.min, input, others, dim=dim, keepdim=keepdim)
    return run(
        OPERATIONS["min_of_all" if dim is None and not keepdim else "min"], input, dim, keepdim
    )


def amax(
    input: Tensor, dim: int | Sequence[int] = (), keepdim: bool = False, **others: Any
) -> Tensor:
    """The largest values, or NaN where there is one.

    >>> amax(torch.tensor([[1.0, 5.0], [5.0, 3.0]]), 1)
    tensor([5., 5.])
    """
    if others:
        return _with_others(amax, torch.amax, input, others, dim=dim, keepdim=keepdim)
    result: Tensor = run(OPERATIONS["amax"], input, None if dim in ((), []) else dim, keepdim)
    return result


def amin(
    input: Tensor, dim: int | Sequence[int] = (), keepdim: bool = False, **others: Any
) -> Tensor:
    """The smallest values, or NaN where there is one.

    >>> amin(torch.tensor([[1.0, 5.0], [5.0, 3.0]]), 1)
    tensor([1., 3.])
    """
    if others:
        return _with_others(amin, torch.amin, input, others, dim=dim, keepdim=keepdim)
    result: Tensor = run(OPERATIONS["amin"], input, None if dim in ((), []) else dim, keepdim)
    return result


def aminmax(
    input: Tensor, *, dim: int | None = None, keepdim: bool = False, **others: Any
) -> torch.return_types.aminmax:
    """The smallest and the largest values, in one pass.

    >>> tuple(aminmax(torch.tensor([[1.0, 5.0], [5.0, 3.0]])))
    (tensor(1.), tensor(5.))
    """
    if others:
        return _with_others(aminmax, torch.aminmax, input, others, dim=dim, keepdim=keepdim)
    result: torch.return_types.aminmax = run(OPERATIONS["aminmax"], input, dim, keepdim)
    return result


def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **others: Any,
) -> Tensor:
    """The sum. Integers and bools are summed as int64.

    >>> sum(torch.tensor([[1.0, 5.0], [5.0, 3.0]]), 1)
    tensor([6., 8.])
    """
    if others:
        return _with_others(sum, torch.sum, input, others, dim=dim, keepdim=keepdim, dtype=dtype)
    result: Tensor = run(OPERATIONS["sum"], input, dim, keepdim, dtype)
    return result


def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **others: Any,
) -> Tensor:
    """The mean.

    >>> mean(torch.tensor([[1.0, 5.0], [5.0, 3.0]]), 1)
    tensor([3., 4.])
    """
    if others:
        return _with_others(mean, torch.mean, input, others, dim=dim, keepdim=keepdim, dtype=dtype)
    result: Tensor = run(OPERATIONS["mean"], input, dim, keepdim, dtype)
    return result


def prod(
    input: Tensor,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **others: Any,
) -> Tensor:
    """The product. Integers and bools are multiplied as int64.

    >>> prod(torch.tensor([[1.0, 5.0], [5.0, 3.0]]), 1)
    tensor([ 5., 15.])
    """
    if others:
        return _with_others(prod, torch.prod, input, others, dim=dim, keepdim=keepdim, dtype=dtype)
    result: Tensor = run(OPERATIONS["prod"], input, dim, keepdim, dtype)
    return result


def any(input: Tensor, dim: Dims = None, keepdim: bool = False, **others: Any) -> Tensor:
    """Whether any element is not zero.

    >>> any(torch.tensor([0, 2]))
    tensor(True)
    """
    if others:
        return _with_others(any, torch.any, input, others, dim=dim, keepdim=keepdim)
    result: Tensor = run(OPERATIONS["any"], input, dim, keepdim)
    return result


def all(input: Tensor, dim: Dims = None, keepdim: bool = False, **others: Any) -> Tensor:
    """Whether no element is zero.

    >>> all(torch.tensor([0, 2]))
    tensor(False)
    """
    if others:
        return _with_others(all, torch.all, input, others, dim=dim, keepdim=keepdim)
    result: Tensor = run(OPERATIONS["all"], input, dim, keepdim)
    return result


def count_nonzero(input: Tensor, dim: Dims = None, **others: Any) -> Tensor:
    """How many elements are not zero.

    >>> count_nonzero(torch.tensor([0.0, 2.0, torch.nan]))
    tensor(2)
    """
    if others:
        return _with_others(count_nonzero, torch.count_nonzero, input, others, dim=dim)
    result: Tensor = run(OPERATIONS["count_nonzero"], input, dim)
    return result


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **others: Any,
) -> Tensor:
    """The variance, which stays exact when the mean dwarfs the spread.

    >>> var(torch.tensor([1.0, 3.0, 5.0]))
    tensor(4.)
    """
    result: Tensor = _spread(var, input, dim, unbiased, keepdim, correction, others)
    return result


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **others: Any,
) -> Tensor:
    """The standard deviation.

    >>> std(torch.tensor([1.0, 3.0, 5.0]))
    tensor(2.)
    """
    result: Tensor = _spread(std, input, dim, unbiased, keepdim, correction, others)
    return result


def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, in one pass.

    >>> var_mean(torch.tensor([1.0, 3.0, 5.0]))
    (tensor(4.), tensor(3.))
    """
    result: tuple[Tensor, Tensor] = _spread(
        var_mean, input, dim, unbiased, keepdim, correction, others
    )
    return result


def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """The standard deviation and the mean, in one pass.

    >>> std_mean(torch.tensor([1.0, 3.0, 5.0]))
    (tensor(2.), tensor(3.))
    """
    result: tuple[Tensor, Tensor] = _spread(
        std_mean, input, dim, unbiased, keepdim, correction, others
    )
    return result


def logsumexp(input: Tensor, dim: Dims = None, keepdim: bool = False, **others: Any) -> Tensor:
    """The log of the sum of exponentials, in one pass and with no overflow.

    >>> logsumexp(torch.tensor([1000.0, -torch.inf]), 0)
    tensor(1000.)
    """
    if others:
        return _with_others(logsumexp, torch.logsumexp, input, others, dim=dim, keepdim=keepdim)
    exact = isinstance(input, Tensor) and not (input.is_floating_point() or input.is_complex())
    result: Tensor = run(
        OPERATIONS["logsumexp"],
        input,
        _required(dim),
        keepdim,
        torch.get_default_dtype() if exact else None,
    )
    return result


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    **others: Any,
) -> Tensor:
    """`torch.linalg.vector_norm`.

    >>> vector_norm(torch.tensor([3.0, -4.0]))
    tensor(5.)
    """
    if others:
        return _with_others(
            vector_norm,
            torch.linalg.vector_norm,
            x,
            others,
            ord=ord,
            dim=dim,
            keepdim=keepdim,
            dtype=dtype,
        )
    if ord is None:
        raise TypeError("vector_norm(): argument 'ord' must be Number, not NoneType")
    result: Tensor = run(OPERATIONS["vector_norm"], x, dim, keepdim, dtype, ord)
    return result


def softmax(
    input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None, **others: Any
) -> Tensor:
    """Exponentials that sum to 1 along `dim`.

    >>> softmax(torch.zeros(2), 0)
    tensor([0.5000, 0.5000])
    """
    if others:
        return _with_others(softmax, torch.softmax, input, others, dim=dim, dtype=dtype)
    result: Tensor = run(OPERATIONS["softmax"], input, _required(dim), False, dtype)
    return result


def log_softmax(
    input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None, **others: Any
) -> Tensor:
    """The log of `softmax`.

    >>> log_softmax(torch.zeros(2), 0)
    tensor([-0.6931, -0.6931])
    """
    if others:
        return _with_others(log_softmax, torch.log_softmax, input, others, dim=dim, dtype=dtype)
    result: Tensor = run(OPERATIONS["log_softmax"], input, _required(dim), False, dtype)
    return result


def _required(dim: Any) -> Any:
    if dim is None:
        raise TypeError("the argument 'dim' is required, and cannot be None")
    return dim


def _spread(
    ours: Callable[..., Any],
    x: Tensor,
    dim: Any,
    unbiased: Any,
    keepdim: Any,
    correction: Any,
    others: dict[str, Any],
) -> Any:
    name = ours.__name__
    if isinstance(dim, bool) and unbiased is None:  # As in `var(x, False)`.
        dim, unbiased = None, dim
    if unbiased is not None and (correction is not None or not isinstance(unbiased, bool)):
        raise TypeError(f"{name}() takes a bool `unbiased` or a `correction`, and not both")
    if correction is None:
        correction = 0 if unbiased is False else 1
    if others:
        given = {"dim": dim, "keepdim": keepdim, "correction": correction}
        return _with_others(ours, getattr(torch, name), x, others, **given)
    return run(OPERATIONS[name], x, dim, keepdim, None, correction)


def _with_others(
    ours: Callable[..., _Result],
    theirs: Callable[..., Any],
    x: Tensor,
    others: dict[str, Any],
    **given: Any,
) -> _Result:
    """A call with keywords beyond our signature: NumPy's names, `out`, or a mistake."""
    given = {
        name: value
        for name, value in given.items()
        if value is not None and value is not False and not (isinstance(value, tuple) and not value)
    }
    others = {name: value for name, value in others.items() if name != "out" or value is not None}
    renamed = {_NUMPY_NAMES.get(name, name): value for name, value in others.items()}
    if others.keys() <= _NUMPY_NAMES.keys() and not renamed.keys() & given.keys():
        return ours(x, **given, **renamed)
    dry_run.report(NoKernel(f"the call passes {', '.join(others)}"))
    if "out" in others and "dim" not in given and theirs in (torch.sum, torch.mean):
        given["dim"] = None  # Only the overload with a dim takes `out`.
    result: _Result = theirs(x, **given, **others)
    return result


def run(
    operation: Operation,
    x: Tensor,
    dim: Any = None,
    keepdim: Any = False,
    dtype: Any = None,
    parameter: Any = None,
) -> Any:
    if is_dynamo_tracing():
        # Dynamo runs an import for real, so this registers the operators on first use.
        from truefold.reductions.transforms import custom_ops

        return custom_ops.traced(operation, x, Arguments(dim, keepdim, dtype, parameter))
    return dispatch.run(operation, x, dim, keepdim, dtype, parameter)
