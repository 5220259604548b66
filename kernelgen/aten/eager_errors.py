"""Asks torch whether it would raise on a call. Meta tensors skip many of eager's checks."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch

from truefold.compat.torch_internals import dispatch, tracing
from truefold.kernelgen.aten.lazy import Lazy

# An older torch lacks on the CPU many 16-bit kernels that it has on a GPU.
_CPU_ONLY = re.compile(r"not implemented for '(Half|BFloat16)'")
_STAND_INS = {
    "size": (2,),
    "device": torch.device("cpu"),
    "pin_memory": None,
    "memory_format": None,
}


class _Tensor(NamedTuple):
    dtype: torch.dtype
    has_dims: bool


def error_of(operator: Any, args: Mapping[str, Any]) -> str | None:
    """What a pointwise operator raises on such types and numbers, found on tiny CPU tensors."""
    return _tried(operator, tuple((name, *_described(name, value)) for name, value in args.items()))


def overflow_of(number: Any, dtype: torch.dtype) -> str | None:
    """What a 0-dim tensor of `number` raises on a GPU. On the CPU only `full` checks it."""
    args = dict.fromkeys(("size", "layout", "device", "pin_memory"))
    return error_of(torch.ops.aten.full.default, args | {"fill_value": number, "dtype": dtype})


def _described(name: str, value: Any) -> tuple[type, Hashable]:
    """With its type, since 1, 1.0 and True are one key."""
    if name in _STAND_INS:
        value = _STAND_INS[name]
    elif isinstance(value, Lazy):
        value = _Tensor(value.dtype, bool(value.sizes))
    elif hasattr(value, "node"):
        value = 1  # A symbolic number.
    return type(value), value


@functools.lru_cache(maxsize=4096)
def _tried(operator: Any, described: tuple[tuple[str, type, Any], ...]) -> str | None:
    with dispatch.unintercepted(), dispatch.without_autocast("cpu"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        args = {
            name: torch.ones((2,) * value.has_dims, dtype=value.dtype, device="cpu")
            if isinstance(value, _Tensor)
            else value
            for name, _, value in described
        }
        try:
            tracing.call_by_name(operator, args)
        except (RuntimeError, TypeError, OverflowError) as error:
            return None if _CPU_ONLY.search(str(error)) else str(error).splitlines()[0]
    return None
