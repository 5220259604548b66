"""The kernel route: a table of parameters, and the kernel that runs over it."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from truefold import compat
from truefold.compat import routes
from truefold.optim.engine import capture
from truefold.optim.engine.operands import Operands, Scaling
from truefold.optim.engine.param_info import DIRECTION_DTYPE, ParamInfo
from truefold.optim.triton_step import norm_kernel, update_kernel
from truefold.optim.triton_step.tables import Item, LiveTable, Row, Table, tagged_address

_DIRECTION_BYTES = torch.finfo(DIRECTION_DTYPE).bits // 8


class UpdateLaunch:
    """One pass over parameters on one device, whose variants differ at most in their moments."""

    def __init__(self, infos: Sequence[ParamInfo], live: LiveTable) -> None:
        device, variant = infos[0].device, infos[0].variant
        kept = {name for info in infos for name in info.variant.moments}
        moments = tuple(each.name for each in variant.rule.moments if each.name in kept)
        variant = variant._replace(moments=moments)
        geometry = update_kernel.geometry_of(variant)
        inline_asm = compat.features().tl_inline_asm
        self.source = update_kernel.update_source(variant, geometry, _is_oldest(), inline_asm)
        self._kernel = routes.load(self.source, device)
        self._live = live
        items = []
        for info in infos:
            row = Row(
                grad=info.number,
                group=live.group_starts[info.group],
                clips=info.clips,
                key=info.key,
                origin=info.numbering.origin,
                direction=info.direction * _DIRECTION_BYTES,
                lr_scale=struct.unpack("q", struct.pack("d", info.lr_scale))[0],
            )
            items.append(Item(row, info.dims, info.operands, info.slots))
        self.table = Table(items, update_kernel.columns_of(variant), geometry.chunk, device)

    def run(
        self, operands: Operands, grad_norm: Tensor | None, directions: Tensor | None = None
    ) -> None:
        """Queues the pass."""
        live, scaling = self._live, operands.scaling
        self._kernel.launch(
            (self.table.programs, 1, 1),
            *self.table.arguments(),
            live.address,
            0 if directions is None else directions.data_ptr(),
            *map(live.refer_to, (grad_norm, scaling.grad_scale, scaling.found_inf)),
        )


class NormLaunch:
    """Sums the squares of gradients that share a device and a dtype."""

    def __init__(self, infos: Sequence[ParamInfo], live: LiveTable) -> None:
        device, geometry = infos[0].device, norm_kernel.GEOMETRY
        self.source = norm_kernel.norm_source(infos[0].variant.grad, geometry, _is_oldest())
        self._kernel = routes.load(self.source, device)
        self._live = live
        items = [Item(Row(grad=info.number), info.grad_dims, ("grad",), {}) for info in infos]
        self._table = Table(items, norm_kernel.COLUMNS, geometry.chunk, device)
        self._table.point_at(())
        with capture.suspended(device):
            self._partials = torch.empty(self._table.programs, dtype=torch.float64, device=device)

    def run(self, total: Tensor, root: Tensor, scaling: Scaling, *, carry: bool) -> None:
        """Queues the sum into the fp64 `total`, on top of it if `carry`, and its root."""
        programs = self._table.programs
        self._kernel.launch(
            (programs, 1, 1),
            *self._table.arguments(),
            self._live.address,
            self._partials.data_ptr(),
            total.data_ptr(),
            tagged_address(root),
            self._live.refer_to(scaling.grad_scale),
            programs,
            carry,
        )


def _is_oldest() -> bool:
    return not compat.features().tl_reduce
