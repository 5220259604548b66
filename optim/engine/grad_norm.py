"""The one norm of all gradients, across dtypes, devices and ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from truefold.compat.torch_internals.sharding import Spread, sum_across
from truefold.optim.aten_step import step
from truefold.optim.engine import capture
from truefold.optim.engine.operands import Operands, Scaling
from truefold.optim.engine.param_info import ParamInfo
from truefold.optim.triton_step.launches import NormLaunch
from truefold.optim.triton_step.tables import LiveTable


class _Sum:
    """The squares of gradients that share a device, a route and the ranks they are spread over."""

    def __init__(self, infos: list[ParamInfo], live: LiveTable | None) -> None:
        self.device, self.spread = infos[0].device, _spread(infos[0])
        self._infos = infos
        by_dtype = defaultdict(list)
        for info in infos:
            by_dtype[info.variant.grad].append(info)
        self.launches = [NormLaunch(same, live) for same in by_dtype.values() if live]

    def run(self, operands: Operands, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """The sum, and its root in `dtype` where that comes for nothing."""
        if not self.launches:
            return step.sum_of_squares(self._infos, operands), None
        total = torch.empty((), dtype=torch.float64, device=self.device)
        root = torch.empty((), dtype=dtype, device=self.device)
        for index, launch in enumerate(self.launches):
            launch.run(total, root, operands.scaling, carry=index > 0)
        return total, root


class Norm:
    """Measures some parameters' gradients."""

    def __init__(self, infos: Sequence[ParamInfo], live: Mapping[torch.device, LiveTable]) -> None:
        """They take the kernel route if they can and `live` has a table for their device."""
        sums = defaultdict(list)
        for info in infos:
            table = None if info.obstacle else live.get(info.device)
            sums[_spread(info), info.device, table].append(info)
        self._sums = [_Sum(same, table) for (_, _, table), same in sums.items()]
        devices = [each.device for each in self._sums]
        # On an accelerator if any gradient is, since the host would have to wait for those.
        self._device = next((device for device in devices if device.type != "cpu"), devices[0])
        wide = any(info.variant.grad == torch.float64 for info in infos)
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


def skip_unless_finite(norms: Sequence[Tensor], scaling: Scaling) -> Scaling:
    """`scaling` for a step that is skipped, and counted, unless all of `norms` are finite."""
    assert scaling.skipped is not None
    device = scaling.skipped.device
    # Zero times an infinity is a NaN.
    signs = [norm * 0 for norm in norms]
    signs += [] if scaling.found_inf is None else [scaling.found_inf.reshape(())]
    first, *others = (capture.moved(sign, device, torch.float32) for sign in signs)
    skip = sum(others, first) != 0
    scaling.skipped.add_(skip)
    return scaling._replace(found_inf=skip.float())


def _spread(info: ParamInfo) -> Spread | None:
    return info.shard.spread if info.shard else None
