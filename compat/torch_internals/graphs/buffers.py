"""Allocations, views and copies that skip the dispatcher, and tensors over borrowed memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def allocator(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """`empty_strided` of two tuples and a type. A GPU must be the current one when it is called."""
    quick = getattr(_C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return quick or functools.partial(_empty_strided, device)


def _empty_strided(device: torch.device, sizes: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


def viewer() -> Callable[[Tensor, Any, Any, int], Tensor]:
    """`as_strided` with no checks, whose offset counts from the tensor's own first element."""
    return _C._dynamo.guards._reinterpret_tensor  # type: ignore[no-any-return]


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source. Few launches do it, if each side has one type and the strides agree."""
    torch._foreach_copy_(list(targets), list(sources))


def increment_all(tensors: Sequence[Tensor]) -> None:
    torch._foreach_add_(list(tensors), 1)


def borrowed(tensor: Tensor) -> Tensor:
    """A flat tensor over all of `tensor`'s storage, which does not keep that from being freed."""
    storage = tensor.untyped_storage()
    alias = _C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(alias)


def users_of(storage: torch.UntypedStorage) -> int:
    """How many tensors and storage objects hold this memory."""
    return int(_C._storage_Use_Count(storage._cdata))
