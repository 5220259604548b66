"""The head of DTensors. Neither the weight nor the logits travel: only each token's statistics."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from truefold.compat.torch_internals.sharding import shard_of
from truefold.compat.torch_internals.state.dynamo import never_compile
from truefold.kernelgen.ir.computation import contiguous_strides
from truefold.reductions.losses.head import merging, passes, sweeps
from truefold.reductions.losses.head.executors import Named
from truefold.reductions.losses.head.problem import Head, Settings


def run(head: Head, settings: Settings) -> list[Tensor]:
    """The results, replicated across the ranks that share the vocabulary."""
    x, weight = head.input, head.weight
    if not (isinstance(x, DTensor) and isinstance(weight, DTensor)):
        raise RuntimeError(
            "input and linear_weight must both be DTensors if one is, "
            f"got a {type(x).__name__} and a {type(weight).__name__}"
        )
    mesh, classes = weight.device_mesh, weight.shape[0]
    # Each dim of the mesh splits the classes, or the tokens, or nothing.
    by_class = [Shard(0) if _splits(p, 0, 2) else Replicate() for p in weight.placements]
    by_token = _token_placements(x, by_class)
    class_dims, token_dims = (
        [n for n, p in enumerate(placements) if p.is_shard()] for placements in (by_class, by_token)
    )
    widest, narrowest = _extents(classes, [mesh.size(n) for n in class_dims])
    if not (narrowest and x.numel()):
        raise ValueError(
            f"a rank has no part of an input of {tuple(x.shape)} or of {classes} classes"
        )

    def local(tensor: Any, placements: Sequence[Placement], partial: Sequence[int] = ()) -> Any:
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        of_grad = [Partial() if n in partial else p for n, p in enumerate(placements)]
        if tuple(placements) != tensor.placements:
            tensor = tensor.redistribute(mesh, placements)
        part = tensor.to_local(grad_placements=of_grad)
        # The result of a collective is a wrapper, and kernels read only plain tensors.
        return part if type(part) in (Tensor, torch.nn.Parameter) else part.clone()

    weight = weight if tuple(by_class) == weight.placements else weight.redistribute(mesh, by_class)
    target = local(head.target, by_token)
    part = Head(
        local(x, by_token, class_dims).reshape(-1, x.shape[-1]),
        local(weight, by_class, token_dims),
        local(head.bias, by_class, token_dims),
        target.reshape(-1),
        local(head.class_weight, [Replicate()] * mesh.ndim),
    )
    shard = sweeps.Shard(
        classes,
        widest,
        shard_of(weight).offset[0],
        functools.partial(_merged, [mesh.get_group(n) for n in class_dims]) if class_dims else None,
        functools.partial(_summed, [mesh.get_group(n) for n in token_dims]),
    )
    results = passes.run(part, settings, shard)
    if settings.reduction != "none":
        return [DTensor.from_local(each, mesh, [Replicate()] * mesh.ndim) for each in results]
    whole: Any = {"shape": x.shape[:-1], "stride": contiguous_strides(x.shape[:-1])}
    return [DTensor.from_local(r.view(target.shape), mesh, by_token, **whole) for r in results]


never_compile(run, callees=True)


def _splits(placement: Placement, dim: int, rank: int) -> bool:
    return type(placement) is Shard and placement.dim % rank == dim


def _token_placements(x: DTensor, by_class: Sequence[Placement]) -> list[Placement]:
    """The input's own shards of its leading dims, where they leave every rank some tokens."""
    found: list[Placement] = [Replicate()] * len(by_class)
    for dim in range(x.dim() - 1):
        pairs = enumerate(zip(x.placements, by_class, strict=True))
        dims = [
            n for n, (own, other) in pairs if _splits(own, dim, x.dim()) and other.is_replicate()
        ]
        if _extents(x.shape[dim], [x.device_mesh.size(n) for n in dims])[1]:
            for n in dims:
                found[n] = Shard(dim)
    return found


def _extents(size: int, ranks: Sequence[int]) -> tuple[int, int]:
    """The largest and the smallest part of `size`, once it is chunked by each number in turn."""
    sizes = {size}
    for count in ranks:
        steps = {each: math.ceil(each / count) for each in sizes}
        sizes = {*steps.values(), *(max(n - step * (count - 1), 0) for n, step in steps.items())}
    return max(sizes), min(sizes)


def _merged(groups: Sequence[Any], found: Named) -> Named:
    for group in groups:
        mine = torch.stack(list(found.values()))
        parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, mine, group)
        found = merging.merged(dict(zip(found, torch.stack(parts, 1), strict=True)))
    return found


def _summed(groups: Sequence[Any], total: Tensor) -> Tensor:
    for group in groups:
        dist.all_reduce(total, group=group)
    return total
