"""Puts a Python function in place of an ATen kernel, with the original still within reach."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from truefold.compat.flags import features

# Takes the operator's arguments, and returns its result, or NotImplemented for torch's own.
Replacement = Callable[..., Any]


def replace(replacements: Mapping[str, Replacement], keys: tuple[str, ...]) -> Callable[[], None]:
    """Installs a replacement for each operator, below autograd. Returns what undoes that."""
    flags = features()
    if not flags.aten_override or not hasattr(torch.library, "get_kernel"):
        raise RuntimeError(
            "replacing torch's kernels needs torch 2.9 or later, with the aten_override feature "
            f"on; this is torch {flags.torch_version}"
        )
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, replacement in replacements.items():
                for key in keys:
                    original = torch.library.get_kernel(f"aten::{name}", key)
                    library.impl(name, _or_else(replacement, original), key, with_keyset=True)
    except BaseException:
        library._destroy()
        raise
    return library._destroy


def _or_else(replacement: Replacement, original: Any) -> Callable[..., Any]:
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        result = replacement(*args, **kwargs)
        return original.call_boxed(keyset, *args, **kwargs) if result is NotImplemented else result

    return kernel
