"""What a plan remembers of one parameter. It holds no tensor, so it keeps no memory alive."""

from __future__ import annotations

from typing import NamedTuple

import torch

from truefold.compat.torch_internals import optimizer as internals
from truefold.compat.torch_internals.sharding import Shard, Spread
from truefold.optim.engine import layout, rounding
from truefold.optim.engine.operands import Entry, Operands, Slots
from truefold.optim.options import NARROW_DTYPES
from truefold.optim.triton_step.kernels import TYPES, Variant

_REAL = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


class Member(NamedTuple):
    """One parameter of a plan. A complex tensor is described as its real view.

    Attributes:
        number: Its place in `Operands.grads`.
        dims: How to walk `operands` together.
        grad_dims: How to walk the gradient alone.
        key: What its random bits are made from.
        spread: The ranks that hold its other shards.
        obstacle: Why no kernel can take it, if none can.
    """

    number: int
    slots: Slots
    group: int
    clips: bool
    device: torch.device
    variant: Variant
    operands: tuple[str, ...]
    dims: tuple[layout.Dim, ...]
    grad_dims: tuple[layout.Dim, ...]
    key: int
    numbering: layout.Numbering
    spread: Spread | None
    obstacle: str | None


def describe(operands: Operands, number: int, slots: Slots, shard: Shard | None) -> Member:
    """The member for one parameter. A missing gradient is taken to be like the parameter."""
    entry = operands.entry(slots)
    param = entry.param
    grad = param if entry.grad is None else entry.grad
    group = operands.structure.groups[number]
    rule = operands.structure.rules[group]
    dtypes = [_REAL.get(tensor.dtype, tensor.dtype) for tensor in (param, grad, entry.exp_avg)]
    variant = Variant(
        dtypes[0],
        dtypes[1],
        dtypes[2],
        rule.rounding if param.dtype in NARROW_DTYPES else "nearest",
        rule.dither_moments and dtypes[2] in NARROW_DTYPES,
        rule.amsgrad,
    )
    entry = entry._replace(grad=grad)
    strides = {
        name: layout.real_strides(tensor)
        for name, tensor in zip(Entry._fields, entry, strict=True)
        if tensor is not None and name != "step"
    }
    key, numbering = 0, layout.Numbering(0, ())
    if variant.random:
        key = rounding.key_of(rule.seed, operands.structure.positions[number])
        numbering = layout.numbering(param, shard)
        strides["element"] = numbering.strides
    shape = layout.real_shape(param)
    return Member(
        number=number,
        slots=slots,
        group=group,
        clips=rule.clips,
        device=param.device,
        variant=variant,
        operands=tuple(strides),
        dims=layout.walk(shape, tuple(strides.values())),
        grad_dims=layout.walk(shape, (strides["grad"],)),
        key=key,
        numbering=numbering,
        spread=shard.spread if shard else None,
        obstacle=_obstacle(entry, dtypes),
    )


def _obstacle(entry: Entry, dtypes: list[torch.dtype]) -> str | None:
    if not all(internals.is_ordinary(tensor) for tensor in entry if tensor is not None):
        return "a tensor is not plain memory on the CPU or an NVIDIA GPU"
    for dtype in dtypes:
        if dtype not in TYPES:
            return f"there is no kernel for {dtype}"
    for moment in (entry.exp_avg_sq, entry.max_exp_avg_sq):
        if moment is not None and moment.dtype != entry.exp_avg.dtype:
            return "the moments differ in dtype"
    if entry.compensation is not None and entry.compensation.dtype != entry.param.dtype:
        return "the compensation and the parameter differ in dtype"
    return None
