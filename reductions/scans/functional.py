"""The public scans. Each has the name, signature, results and errors of torch's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truefold.kernelgen.aten.catalog import SCANS
from truefold.kernelgen.errors import NoKernel
from truefold.reductions.eager import dry_run
from truefold.reductions.operations import run


def cumsum(
    input: Tensor, dim: int | None = None, *, dtype: torch.dtype | None = None, **others: Any
) -> Tensor:
    """The sum of the elements up to each. Integers and bools are summed as int64.

    >>> cumsum(torch.tensor([1, 2, 3]), 0)
    tensor([1, 3, 6])
    """
    result: Tensor = _scan("cumsum", input, dim, dtype, others)
    return result


def cumprod(
    input: Tensor, dim: int | None = None, *, dtype: torch.dtype | None = None, **others: Any
) -> Tensor:
    """The product of the elements up to each. Integers and bools are multiplied as int64.

    >>> cumprod(torch.tensor([1.0, 2.0, 3.0]), 0)
    tensor([1., 2., 6.])
    """
    result: Tensor = _scan("cumprod", input, dim, dtype, others)
    return result


def cummax(input: Tensor, dim: int | None = None, **others: Any) -> torch.return_types.cummax:
    """The largest value up to each element, and its index. NaN wins, and then the highest index.

    >>> tuple(cummax(torch.tensor([1, 5, 5, 0]), 0))
    (tensor([1, 5, 5, 5]), tensor([0, 1, 2, 2]))
    """
    result: torch.return_types.cummax = _scan("cummax", input, dim, None, others)
    return result


def cummin(input: Tensor, dim: int | None = None, **others: Any) -> torch.return_types.cummin:
    """The smallest value up to each element, and its index. NaN wins, and then the highest index.

    >>> cummin(torch.tensor([3, 5, 3, 0]), 0).indices
    tensor([0, 0, 2, 3])
    """
    result: torch.return_types.cummin = _scan("cummin", input, dim, None, others)
    return result


def logcumsumexp(input: Tensor, dim: int | None = None, **others: Any) -> Tensor:
    """`log(cumsum(exp(input)))`, without overflow.

    >>> logcumsumexp(torch.tensor([1000.0, 1000.0]), 0)
    tensor([1000.0000, 1000.6932])
    """
    result: Tensor = _scan("logcumsumexp", input, dim, None, others)
    return result


def _scan(name: str, x: Tensor, dim: Any, dtype: Any, others: dict[str, Any]) -> Any:
    """`dim` is required, but may come under NumPy's name. Other keywords are torch's to judge."""
    if others:
        others = {key: value for key, value in others.items() if key != "out" or value is not None}
        if dim is None and "axis" in others:
            dim = others.pop("axis")
    if dim is not None and not others:
        return run(SCANS[name], x, dim, False, dtype)
    dry_run.report(NoKernel(f"the call passes {', '.join(others) or 'no dim'}"))
    theirs: Callable[..., Any] = getattr(torch, name)
    given = {key: value for key, value in (("dim", dim), ("dtype", dtype)) if value is not None}
    return theirs(x, **given, **others)
