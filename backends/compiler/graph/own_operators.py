"""Our own operators as ATen calls, for a file that must run where they are not defined."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from truefold.kernelgen.ir.selection import DRAW_SETTINGS
from truefold.reductions.selection import sampling


def _sample(logits: Tensor, seed: Tensor, *given: Tensor | None) -> Tensor:
    settings = {name: v for name, v in zip(DRAW_SETTINGS, given, strict=True) if v is not None}
    return sampling.in_torch(logits, settings, seed)


IN_ATEN: dict[str, Callable[..., Tensor]] = {"truefold.sample.default": _sample}
