"""Hands dense tensors to one of torch's fused steps, with clipping, which those do not have."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from truefold.compat.torch_internals import optimizer as internals
from truefold.optim.engine import layout
from truefold.optim.engine.param_info import ParamInfo
from truefold.optim.rules.rule import FusedStep, Scalar


def is_fusable(info: ParamInfo) -> bool:
    """Whether a fused step is right for a parameter's layout and dtypes."""
    variant = info.variant
    return (
        info.obstacle is None
        and layout.is_dense(info.dims)
        and variant.param == variant.grad == variant.state
        and not variant.random
    )


def run(
    step: FusedStep,
    columns: dict[str, list[Tensor]],
    options: Mapping[str, Any],
    found_inf: Tensor | None,
    clip: Scalar,
    piece_size: int,
) -> None:
    """Steps `columns`. It scales at most about `piece_size` gradients' elements at a time."""
    internals.count_step(columns["step"], found_inf)
    if not isinstance(clip, Tensor) and clip == 1:
        step.run(columns, options, found_inf)
        return
    for batch in _batches(list(columns.values()), piece_size):
        part: dict[str, Sequence[Tensor]] = dict(zip(columns, batch, strict=True))
        part["grad"] = internals.products(part["grad"], clip)
        step.run(part, options, found_inf)


def _batches(columns: list[list[Tensor]], limit: int) -> Iterator[list[tuple[Tensor, ...]]]:
    """Columns of dense tensors, dealt out about `limit` elements at a time."""
    batch: list[Sequence[Tensor]] = []
    size = 0
    for row in zip(*columns, strict=True):
        numel = row[0].numel()
        for start in range(0, numel, limit):
            count = min(limit, numel - start)
            batch.append(row if count == numel else [_run_of(x, start, count) for x in row])
            size += count
            if size >= limit:
                yield list(zip(*batch, strict=True))
                batch, size = [], 0
    if batch:
        yield list(zip(*batch, strict=True))


def _run_of(tensor: Tensor, start: int, count: int) -> Tensor:
    """Some of a dense tensor's elements, in memory order. A step count stands for them all."""
    if not tensor.dim():
        return tensor
    return tensor.as_strided((count,), (1,), tensor.storage_offset() + start)
