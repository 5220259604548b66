"""The kernel route: a table of members, and the kernel that runs over it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from truefold import compat
from truefold.compat import routes
from truefold.optim.engine import capture
from truefold.optim.engine.operands import Scaling
from truefold.optim.engine.param_info import Member
from truefold.optim.triton_step import kernels
from truefold.optim.triton_step.tables import (
    GROUP_WORDS,
    Item,
    LiveTable,
    Row,
    Table,
    tagged_address,
)


class UpdateLaunch:
    """Steps members that share a device, their dtypes and their rounding."""

    def __init__(self, members: Sequence[Member], groups: int, live: LiveTable) -> None:
        device, geometry = members[0].device, kernels.UPDATE_GEOMETRY
        amsgrad = any(member.variant.amsgrad for member in members)
        variant = members[0].variant._replace(amsgrad=amsgrad)
        self.source = kernels.update_source(variant, geometry, not compat.features().tl_reduce)
        self._kernel = routes.load(self.source, device)
        self._live = live
        items = []
        for member in members:
            row = Row(
                grad=groups * GROUP_WORDS + member.number,
                group=member.group,
                clips=member.clips,
                key=member.key,
                origin=member.numbering.origin,
            )
            items.append(Item(row, member.dims, member.operands, member.slots))
        self.table = Table(items, geometry.chunk, device)

    def run(self, grad_norm: Tensor | None, scaling: Scaling) -> None:
        """Queues the step."""
        live = self._live
        scalars = map(live.refer_to, (grad_norm, *scaling))
        grid = (self.table.programs, 1, 1)
        self._kernel.launch(grid, *self.table.arguments(), live.address, *scalars)


class NormLaunch:
    """Sums the squares of gradients that share a device and a dtype."""

    def __init__(self, members: Sequence[Member], groups: int, live: LiveTable) -> None:
        device, geometry = members[0].device, kernels.NORM_GEOMETRY
        oldest = not compat.features().tl_reduce
        self.source = kernels.norm_source(members[0].variant.grad, geometry, oldest)
        self._kernel = routes.load(self.source, device)
        self._live = live
        items = [
            Item(Row(grad=groups * GROUP_WORDS + member.number), member.grad_dims, ("grad",))
            for member in members
        ]
        self._table = Table(items, geometry.chunk, device)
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
