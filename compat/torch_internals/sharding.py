"""What we need of a DTensor: its local shard, and where that lies in the whole."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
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

    def groups(self) -> list[Any]:
        """This rank's process group along each of the dimensions."""
        return [self.mesh.get_group(dim) for dim in self.dims]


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
    placements: tuple[Any, ...]


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offset: tuple[int, ...]
    sizes: tuple[int, ...]

    def slices(self) -> tuple[slice, ...]:
        """The slices that select it."""
        return tuple(slice(at, at + size) for at, size in zip(self.offset, self.sizes, strict=True))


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
    spread = Spread(tensor._spec.mesh, dims) if dims else None
    return Shard(shape, offset, spread, tensor._spec.placements)


def boxes(shard: Shard) -> tuple[tuple[Box, ...], int]:
    """The part of each rank of a shard's spread, in row-major order, and this rank's place there.

    Raises:
        ValueError: The parts are not rectangular.
    """
    assert shard.spread is not None
    mesh, dims = shard.spread
    cuts = {dim: shard.placements[dim] for dim in dims}
    # FSDP over tensor parallelism is a "strided" shard: it divides what later dimensions left.
    strided = [dim for dim in dims if getattr(cuts[dim], "split_factor", 1) != 1]
    for dim in strided:
        later = [mesh.size(d) for d in dims if d > dim and cuts[d].dim == cuts[dim].dim]
        if cuts[dim].split_factor != math.prod(later):
            raise ValueError(f"the shards of {shard.placements} are not rectangular")
    order = [dim for dim in dims if dim not in strided] + strided[::-1]

    places = list(itertools.product(*(range(mesh.size(dim)) for dim in dims)))
    result = []
    for place in places:
        offset, sizes = [0] * len(shard.shape), list(shard.shape)
        for dim in order:
            axis = cuts[dim].dim
            chunk = -(-sizes[axis] // mesh.size(dim))
            start = min(place[dims.index(dim)] * chunk, sizes[axis])
            offset[axis] += start
            sizes[axis] = min(chunk, sizes[axis] - start)
        result.append(Box(tuple(offset), tuple(sizes)))
    return tuple(result), places.index(tuple(mesh.get_coordinate()[dim] for dim in dims))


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
    for group in spread.groups():
        torch.distributed.all_reduce(value, group=group)
