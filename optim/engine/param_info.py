"""What a plan remembers of one parameter. It holds no tensor, so it keeps no memory alive."""

from __future__ import annotations

from typing import NamedTuple

import torch

from truefold.compat.torch_internals import optimizer as internals
from truefold.compat.torch_internals.sharding import Shard
from truefold.optim.engine import layout, rounding
from truefold.optim.engine.operands import Entry, Operands, Slots
from truefold.optim.options import NARROW_DTYPES, GroupConfig, Rounding
from truefold.optim.rules.program import Phase
from truefold.optim.rules.rule import Rule

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
DIRECTION_DTYPE = torch.bfloat16

_REAL = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}


class Variant(NamedTuple):
    """What selects the code of one pass over a parameter.

    Attributes:
        state: The moments' dtype.
        moments: Those that the pass advances.
        counts: There is a step count.
        rounding: Of the parameter; "nearest" unless it has 16 bits, and the pass writes it.
        dither_moments: The moments have 16 bits or 8, and are rounded stochastically.
    """

    rule: Rule
    param: torch.dtype
    grad: torch.dtype
    state: torch.dtype
    moments: tuple[str, ...]
    counts: bool
    rounding: Rounding = "nearest"
    dither_moments: bool = False
    phase: Phase = "whole"

    @property
    def random(self) -> bool:
        """Whether the pass draws random bits."""
        return self.dither_moments or self.rounding != "nearest"

    @property
    def quantized(self) -> bool:
        """Whether the moments have 8 bits."""
        return self.state == torch.int8

    @property
    def math(self) -> torch.dtype:
        """The dtype of the arithmetic."""
        return math_dtype(self.param)

    def tensors(self) -> dict[str, torch.dtype]:
        """The tensors of the parameter's shape that the pass reads or writes."""
        dtypes = {"param": self.param} if self.phase != "direction" else {}
        if self.phase != "apply":
            dtypes["grad"] = self.grad
        dtypes |= dict.fromkeys(self.moments, self.state)
        if self.phase != "whole":
            dtypes["direction"] = DIRECTION_DTYPE
        if self.rounding == "kahan":
            dtypes["compensation"] = self.param
        return dtypes

    def is_squared(self, moment: str) -> bool:
        """Whether `moment` averages squares."""
        return any(each.squared for each in self.rule.moments if each.name == moment)


class ParamInfo(NamedTuple):
    """One pass over one parameter. A complex tensor is described as its real view.

    Attributes:
        number: Its place in `Operands.grads`.
        operands: What the strides in `dims` belong to.
        dims: How to walk the pass's tensors together.
        grad_dims: How to walk the gradient alone.
        key: What its random bits are made from.
        shard: Where it lies in a DTensor, if it is a part of one.
        obstacle: Why no kernel can take it, if none can.
        direction: Where its direction starts in the scratch of a matrix stage, in elements.
        lr_scale: What that stage makes of its shape.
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
    shard: Shard | None
    obstacle: str | None
    direction: int = 0
    lr_scale: float = 1.0


def math_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to compute with values of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def describe(
    operands: Operands, slots: Slots, group: int, shard: Shard | None, phase: Phase
) -> ParamInfo:
    """One pass over a parameter. A missing gradient is taken to be like the parameter."""
    number, config = slots["param"], operands.structure.configs[group]
    entry = operands.entry(slots)
    param = entry["param"]
    entry.setdefault("grad", param)
    variant = _variant(entry, config, phase)
    shape, row_major = layout.real_shape(param), layout.numbering(param, None).strides
    strides = {
        name: row_major if name == "direction" else layout.real_strides(entry[name])
        for name in variant.tensors()
    }
    key, numbering = 0, layout.Numbering(0, ())
    if variant.random:
        key = rounding.key_of(config.seed, operands.structure.positions[number])
        numbering = layout.numbering(param, shard)
        strides["element"] = numbering.strides
    if variant.quantized:
        # The first operand sets the order of the walk, and blocks are in row-major order.
        strides = {"element": strides.pop("element"), **strides}
    return ParamInfo(
        number=number,
        slots=slots,
        group=group,
        clips=config.clips,
        device=param.device,
        variant=variant,
        operands=tuple(strides),
        dims=layout.walk(shape, tuple(strides.values())),
        grad_dims=layout.walk(shape, (layout.real_strides(entry["grad"]),)),
        key=key,
        numbering=numbering,
        shard=shard,
        obstacle=_obstacle(entry, config.moments),
    )


def _variant(entry: Entry, config: GroupConfig, phase: Phase) -> Variant:
    moments = () if phase == "apply" else config.moments
    names = ("param", "grad", moments[0] if moments else "param")
    param, grad, state = (_REAL.get(entry[name].dtype, entry[name].dtype) for name in names)
    rounds = entry["param"].dtype in NARROW_DTYPES and phase != "direction"
    narrow_moments = bool(moments) and state in (*NARROW_DTYPES, torch.int8)
    return Variant(
        config.rule,
        param,
        grad,
        state,
        moments,
        config.counts,
        rounding=config.rounding if rounds else "nearest",
        dither_moments=config.dither_moments and narrow_moments,
        phase=phase,
    )


def _obstacle(entry: Entry, moments: tuple[str, ...]) -> str | None:
    if not all(map(internals.is_ordinary, entry.values())):
        return "a tensor is not plain memory on the CPU or an NVIDIA GPU"
    for tensor in entry.values():
        if tensor.is_floating_point() and tensor.dtype not in KERNEL_DTYPES:
            return f"there is no kernel for {tensor.dtype}"
    if len({entry[name].dtype for name in moments}) > 1:
        return "the moments differ in dtype"
    if entry.get("compensation", entry["param"]).dtype != entry["param"].dtype:
        return "the compensation and the parameter differ in dtype"
    return None
