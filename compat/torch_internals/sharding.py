"""What we need of a DTensor: its local shard, and where that lies in the whole."""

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
    shape, offset, dims = _locate(tensor._spec, type(tensor).__module__)
    return Shard(shape, offset, Spread(tensor._spec.mesh, dims) if dims else None)


@functools.lru_cache(maxsize=4096)
def _locate(spec: Any, home: str) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    if any(placement.is_partial() for placement in spec.placements):
        raise ValueError(f"a parameter must be sharded or replicated, but is {spec.placements}")
    if spec.mesh.get_coordinate() is None:
        return tuple(spec.shape), (0,) * len(spec.shape), ()
    package = next(name for name in _MODULES if home.startswith(name))
    locate = importlib.import_module(f"{package}._utils").compute_local_shape_and_global_offset
    _, offset = locate(spec.shape, spec.mesh, spec.placements)
    dims = tuple(i for i, placement in enumerate(spec.placements) if not placement.is_replicate())
    return tuple(spec.shape), tuple(offset), dims


def placed_alike(first: Any, second: Any) -> bool:
    """Whether the local parts of two DTensors line up."""
    one, other = first._spec, second._spec
    return one is other or (one.placements == other.placements and one.mesh == other.mesh)


def placed_like(tensor: Any, model: Any) -> Any:
    """`tensor` itself if it is placed as `model` is, and else a copy that is: a collective."""
    if placed_alike(tensor, model):
        return tensor
    return tensor.detach().redistribute(model.device_mesh, model.placements)


def local_part(tensor: Any) -> Tensor:
    """A DTensor's own memory on this rank."""
    local = tensor._local_tensor
    # The result of a collective is a wrapper until it has been waited for.
    part: Tensor = local if type(local) is Tensor or not hasattr(local, "wait") else local.wait()
    return part


def sum_across(value: Tensor, spread: Spread) -> None:
    """Replaces `value`, on each rank, with its sum over the ranks of `spread`."""
    for dim in spread.dims:
        torch.distributed.all_reduce(value, group=spread.mesh.get_group(dim))
