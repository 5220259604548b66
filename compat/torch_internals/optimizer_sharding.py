"""What an optimizer needs of a DTensor: its local shard, and where that lies in the whole."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# DTensor's module, and its name before torch 2.5. No DTensor exists until one is imported.
_MODULES = ("torch.distributed.tensor", "torch.distributed._tensor")


class Spread(NamedTuple):
    """The ranks that hold the different parts of a tensor: some dimensions of a device mesh."""

    mesh: Any
    dims: tuple[int, ...]


class Shard(NamedTuple):
    """This rank's part of a DTensor.

    Attributes:
        shape: The shape of the whole tensor.
        offset: The index in it of this part's first element.
        spread: None if this rank holds all of it.
    """

    shape: tuple[int, ...]
    offset: tuple[int, ...]
    spread: Spread | None


def dtensor_classes() -> tuple[type, ...]:
    """DTensor, for `isinstance`; nothing if it has not been imported."""
    modules = [sys.modules[name] for name in _MODULES if name in sys.modules]
    return tuple(module.DTensor for module in modules if hasattr(module, "DTensor"))


def has_dtensor(tensors: Iterable[Tensor]) -> bool:
    """Whether any of `tensors` is a DTensor. torch.compile can trace this."""
    return any(type(tensor).__name__ == "DTensor" for tensor in tensors)


def shard_of(tensor: Any) -> Shard:
    """Where a DTensor's local part lies.

    Raises:
        ValueError: The tensor is a sum that is still to be taken across ranks.
    """
    return _shard(tensor._spec, type(tensor).__module__)


@functools.lru_cache(maxsize=4096)
def _shard(spec: Any, home: str) -> Shard:
    if any(placement.is_partial() for placement in spec.placements):
        raise ValueError(f"a parameter must be sharded or replicated, but is {spec.placements}")
    package = next(name for name in _MODULES if home.startswith(name))
    locate = importlib.import_module(f"{package}._utils").compute_local_shape_and_global_offset
    if spec.mesh.get_coordinate() is None:
        return Shard(tuple(spec.shape), (0,) * len(spec.shape), None)
    _, offset = locate(spec.shape, spec.mesh, spec.placements)
    dims = tuple(i for i, placement in enumerate(spec.placements) if not placement.is_replicate())
    return Shard(tuple(spec.shape), tuple(offset), Spread(spec.mesh, dims) if dims else None)


def local_part(tensor: Any, like: Any) -> Tensor:
    """The part of a DTensor that lines up with the local part of `like`.

    It is the tensor's own memory if the two are placed alike, and else a copy.
    """
    if tensor._spec.placements == like._spec.placements:
        local = tensor._local_tensor
    else:
        local = tensor.detach().redistribute(like.device_mesh, like.placements)._local_tensor
    # The result of a collective is a wrapper until it has been waited for.
    part: Tensor = local.wait() if hasattr(local, "wait") else local
    return part


def sum_across(value: Tensor, spread: Spread) -> None:
    """Replaces `value`, on each rank, with its sum over the ranks of `spread`."""
    for dim in spread.dims:
        torch.distributed.all_reduce(value, group=spread.mesh.get_group(dim))
