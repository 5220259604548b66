"""`enable`: an unchanged program's own torch calls take our kernels.

The replacement sits below autograd, autocast and vmap, so those stay torch's own.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truefold.compat import routes
from truefold.compat.torch_internals import override
from truefold.kernelgen.aten.catalog import OPERATIONS, SCANS, Arguments
from truefold.kernelgen.errors import NoKernel
from truefold.reductions.eager import dispatch

# Coming back into Python costs about 20 microseconds. These are the sizes from which we win that
# back: torch's sum is nearly as fast as ours, and its logsumexp is slow at any size.
_WORTHWHILE = {"sum": 1 << 26, "mean": 1 << 26, "vector_norm": 1 << 26, "logsumexp": 0}
_USUALLY_WORTHWHILE = 1 << 24
# torch scans a single row with CUB, in one pass like ours, which leaves little to win back.
_ONE_PASS_IN_TORCH = ("cumsum", "cumprod", "logcumsumexp")


def _along(dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Arguments:
    return Arguments(None if dim in ([], ()) else dim, keepdim, dtype)


def _spread(dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Arguments:
    return Arguments(dim or None, keepdim, None, 1 if correction is None else correction)


def _norm(
    order: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Arguments:
    return Arguments(dim or None, keepdim, dtype, order)


def _softmax(dim: int, half_to_float: bool) -> Arguments:
    return Arguments(dim, False, torch.float32 if half_to_float else None)


# For each ATen operator: ours, and how to read its arguments.
_OPERATORS: dict[str, tuple[str, Callable[..., Arguments]]] = {
    **{name: (name, _along) for name in ("argmax", "argmin", "amax", "amin", "aminmax")},
    **{f"{name}.dim": (name, _along) for name in ("max", "min", "any", "all", "mean")},
    **{f"{name}.correction": (name, _spread) for name in ("var", "std", "var_mean", "std_mean")},
    **{name: (f"{name}_of_all", _along) for name in ("max", "min")},
    **{f"_{name}": (name, _softmax) for name in ("softmax", "log_softmax")},
    **{name: (name, _along) for name in SCANS},
    "sum.dim_IntList": ("sum", _along),
    "count_nonzero.dim_IntList": ("count_nonzero", _along),
    "logsumexp": ("logsumexp", Arguments),
    "linalg_vector_norm": ("vector_norm", _norm),
}

_lock = threading.Lock()
_active: list[Enabled] = []
_undo: list[Callable[[], None]] = []


class Enabled:
    """What `enable` returns. Leaving it as a context manager, or `disable()`, undoes the call.

    Attributes:
        calls: How many torch calls have taken our kernels while this was the latest `enable`.
    """

    def __init__(self, min_elements: int | None) -> None:
        self._min_elements = min_elements
        self.calls = 0

    def disable(self) -> None:
        """Undoes this `enable`. torch's kernels are back once every one is undone."""
        with _lock:
            if self in _active:
                _active.remove(self)
            if _undo and not _active:
                _undo.pop()()

    def __enter__(self) -> Enabled:
        return self

    def __exit__(self, *exception: object) -> None:
        self.disable()


def enable(*, min_elements: int | None = None) -> Enabled:
    """Routes torch's own reductions to our kernels, in the whole process, from now on.

    Args:
        min_elements: Smaller tensors stay with torch. By default, each operation has the
            size from which ours is the faster.

    >>> if compat.features().aten_override:
    ...     with enable():
    ...         assert torch.arange(5).argmax() == 4

    Raises:
        RuntimeError: This torch is too old to give its kernels back.
    """
    if min_elements is not None and (type(min_elements) is not int or min_elements < 0):
        raise ValueError(f"min_elements must be an int of 0 or more, got {min_elements!r}")
    with _lock:
        if not _undo:
            keys = ("CUDA",) * bool(torch.version.cuda) + ("CPU",) * routes.interpreting()
            ours = {aten: functools.partial(_take, *entry) for aten, entry in _OPERATORS.items()}
            _undo.append(override.replace(ours, keys))
        _active.append(Enabled(min_elements))
        return _active[-1]


def disable() -> None:
    """Undoes every `enable`."""
    for each in list(_active):
        each.disable()


def _take(name: str, read: Callable[..., Arguments], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    latest = _active[-1:]
    least = latest[0]._min_elements if latest else math.inf
    if x.numel() < (_WORTHWHILE.get(name, _USUALLY_WORTHWHILE) if least is None else least):
        return NotImplemented
    if least is None and name in _ONE_PASS_IN_TORCH and x.numel() == max(x.shape, default=1):
        return NotImplemented
    try:
        runner, _ = dispatch.planned(OPERATIONS[name], x, read(*args, **kwargs))
    except NoKernel:
        return NotImplemented
    latest[0].calls += 1
    results = runner(x.data_ptr())
    return results[0] if len(results) == 1 else results
