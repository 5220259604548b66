"""The one norm of all gradients, across dtypes, devices and ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from truefold.compat.torch_internals.sharding import Spread, sum_across
from truefold.optim.aten_step import step
from truefold.optim.engine import capture
from truefold.optim.engine.operands import Operands
from truefold.optim.engine.param_info import Member
from truefold.optim.triton_step.launches import NormLaunch
from truefold.optim.triton_step.tables import LiveTable


class _Sum:
    """The squares of gradients that share a device, a route and the ranks they are spread over."""

    def __init__(self, members: list[Member], groups: int, live: LiveTable | None) -> None:
        self.device, self.spread = members[0].device, members[0].spread
        self._members = members
        by_dtype = defaultdict(list)
        for member in members:
            by_dtype[member.variant.grad].append(member)
        self.launches = [NormLaunch(same, groups, live) for same in by_dtype.values() if live]

    def run(self, operands: Operands, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The sum, and its root in `dtype` where that comes for nothing."""
        if not self.launches:
            return step.sum_of_squares(self._members, operands), None
        total = torch.empty((), dtype=torch.float64, device=self.device)
        root = torch.empty((), dtype=dtype, device=self.device)
        for index, launch in enumerate(self.launches):
            launch.run(total, root, operands.scaling, carry=index > 0)
        return total, root


class Norm:
    """Measures the gradients of the members that clip."""

    def __init__(
        self, members: Sequence[Member], groups: int, live: Mapping[torch.device, LiveTable]
    ) -> None:
        """Members take the kernel route if they can and `live` has a table for their device."""
        sums = defaultdict(list)
        for member in members:
            table = None if member.obstacle else live.get(member.device)
            sums[member.spread, member.device, table].append(member)
        self._sums = [_Sum(same, groups, table) for (_, _, table), same in sums.items()]
        devices = [each.device for each in self._sums]
        # On an accelerator if any gradient is, since the host would have to wait for those.
        self._device = next((device for device in devices if device.type != "cpu"), devices[0])
        wide = any(member.variant.grad == torch.float64 for member in members)
        self._dtype = torch.float64 if wide else torch.float32

    def run(self, operands: Operands) -> Tensor:
        """The norm of the unscaled gradients, as a new tensor."""
        results = [each.run(operands, self._dtype) for each in self._sums]
        if len(results) == 1 and self._sums[0].spread is None and results[0][1] is not None:
            return results[0][1]
        # A replicated tensor counts once, since it is summed only over the ranks that divide it.
        totals: dict[Spread | None, Tensor] = {}
        for each, (total, _) in zip(self._sums, results, strict=True):
            total = capture.moved(total, self._device, step.widest_float(self._device))
            totals[each.spread] = totals[each.spread] + total if each.spread in totals else total
        for spread, total in totals.items():
            if spread is not None:
                sum_across(total, spread)
        first, *others = totals.values()
        return sum(others, first).sqrt().to(self._dtype)
