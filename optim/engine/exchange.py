"""Deals sharded tensors out among their ranks, each one whole to one rank, and back."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from truefold.compat.torch_internals import sharding
from truefold.compat.torch_internals.sharding import Box, Shard, Spread


class Exchange(NamedTuple):
    """How tensors of one shape and placement travel: one all-to-all for each mesh dimension.

    A rank's shards lie in slots of one size, as many as the ranks divide evenly. Rank 0 owns the
    first share of the tensors, rank 1 the next, and so on.

    Attributes:
        shape: Of a whole tensor.
        boxes: Each rank's part of it.
        rank: Which of those is this rank's.
    """

    shape: tuple[int, ...]
    spread: Spread
    boxes: tuple[Box, ...]
    rank: int

    @staticmethod
    def of(shard: Shard, local: Tensor, stack_dims: int) -> Exchange | None:
        """The exchange of a tensor, or None if only its first `stack_dims` are divided."""
        if shard.spread is None:
            return None
        boxes, rank = sharding.boxes(shard)
        if boxes[rank].sizes != tuple(local.shape):
            raise RuntimeError(
                f"a tensor of shape {list(shard.shape)} with the placements {shard.placements} "
                f"should have a shard of {list(boxes[rank].sizes)} here, not {list(local.shape)}"
            )
        if 0 in shard.shape or all(
            box.sizes[stack_dims:] == shard.shape[stack_dims:] for box in boxes
        ):
            return None
        return Exchange(shard.shape, shard.spread, boxes, rank)

    @property
    def slot(self) -> int:
        """The elements of a slot: the largest shard's, and more to keep the next one aligned."""
        return -(-max(math.prod(box.sizes) for box in self.boxes) // 8) * 8

    def padded(self, count: int) -> int:
        """How many slots `count` tensors take."""
        return self._share(count) * len(self.boxes)

    def gather(self, slots: Tensor, count: int) -> Tensor:
        """From this rank's slots to the whole tensors that it owns. Both are flat."""
        held = slots.view(self.padded(count), 1, self.slot)  # (tensors, ranks so far, slot)
        for group in self.spread.groups():
            arrived = _all_to_all(held.unflatten(0, (group.size(), -1)), group)
            held = arrived.permute(1, 2, 0, 3).contiguous().flatten(1, 2)
        whole = slots.new_empty(self._owned(count), *self.shape)
        for part, slot in self._pairs(whole, held):
            part.copy_(slot)
        return whole.view(-1)

    def scatter(self, whole: Tensor, count: int) -> Tensor:
        """The inverse of `gather`."""
        held = whole.new_empty(self._share(count), len(self.boxes), self.slot)
        for part, slot in self._pairs(whole.view(self._owned(count), *self.shape), held):
            slot.copy_(part)
        for group in reversed(self.spread.groups()):
            leaving = held.unflatten(1, (-1, group.size())).permute(2, 0, 1, 3).contiguous()
            held = _all_to_all(leaving, group).flatten(0, 1)
        return held.view(-1)

    def _share(self, count: int) -> int:
        return -(-count // len(self.boxes))

    def _owned(self, count: int) -> int:
        share = self._share(count)
        return max(0, min(share, count - self.rank * share))

    def _pairs(self, whole: Tensor, held: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each rank, its part of the owned tensors, and the slots of that part."""
        slots = held[: len(whole)]
        pairs = []
        for rank, box in enumerate(self.boxes):
            part = whole[(slice(None), *box.slices())]
            pairs.append((part, slots[:, rank, : math.prod(box.sizes)].view(part.shape)))
        return pairs


def _all_to_all(leaving: Tensor, group: torch.distributed.ProcessGroup) -> Tensor:
    arrived = torch.empty_like(leaving)
    torch.distributed.all_to_all_single(arrived, leaving, group=group)
    return arrived
