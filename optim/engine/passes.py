"""Sorts parameters into passes: launches of our kernels, and calls of torch's operations."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from truefold.compat import routes
from truefold.optim.aten_step import fused
from truefold.optim.aten_step.step import AtenUpdate
from truefold.optim.engine.operands import Structure
from truefold.optim.engine.param_info import ParamInfo
from truefold.optim.triton_step.launches import UpdateLaunch
from truefold.optim.triton_step.tables import LiveTable

Pass = UpdateLaunch | AtenUpdate


@dataclass(frozen=True)
class Part:
    """Parameters that a step takes together. On a kernel's route, a part is one launch.

    Attributes:
        route: "gpu", "interpreter" or "aten", which is torch's own operations.
        reason: Why that route.
        device: Where the parameters are.
        dtype: Their dtype, or that of their real view.
        tensors: How many there are.
        source: The Triton kernel; None on the "aten" route.
    """

    route: str
    reason: str
    device: torch.device
    dtype: torch.dtype
    tensors: int
    source: str | None = field(repr=False)


class Passes:
    """Makes the passes of one plan, and lists them.

    Attributes:
        live: The live table of each device that runs kernels.
        parts: One for each pass.
    """

    def __init__(self, structure: Structure, infos: Iterable[ParamInfo]) -> None:
        devices = {info.device for info in infos if info.obstacle is None}
        self._routes = {device: routes.choose(device) for device in devices}
        self.live = {
            device: LiveTable(device, structure)
            for device, route in self._routes.items()
            if route.name != "aten"
        }
        self.launches: list[UpdateLaunch] = []
        self.aten: list[AtenUpdate] = []
        self.parts: list[Part] = []

    def over(self, infos: Sequence[ParamInfo]) -> list[Pass]:
        """As few passes as cover `infos`, of which none may be listed twice."""
        batches: dict[Hashable, list[ParamInfo]] = defaultdict(list)
        for info in infos:
            if info.obstacle is None and info.device in self.live:
                kind: Hashable = info.variant._replace(moments=())
            else:
                kind = (info.variant, info.group, info.obstacle, fused.is_fusable(info))
            batches[info.device, kind].append(info)
        return [self._make(batch) for batch in batches.values()]

    def _make(self, batch: list[ParamInfo]) -> Pass:
        first, source = batch[0], None
        device, obstacle = first.device, first.obstacle
        route = routes.Route("aten", obstacle) if obstacle else self._routes[device]
        made: Pass
        if route.name == "aten":
            self.aten.append(made := AtenUpdate(batch))
        else:
            self.launches.append(made := UpdateLaunch(batch, self.live[device]))
            source = made.source.text
        self.parts.append(Part(*route, device, first.variant.param, len(batch), source))
        return made
