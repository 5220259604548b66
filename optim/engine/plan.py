"""A plan: which launch takes which parameters, and the conditions under which that still holds.

A plan is made from the tensors' layouts and holds none of them. At each step it is shown the
tensors again, and compares them with what it was made for.
"""

from __future__ import annotations

import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from truefold import compat
from truefold.compat import routes
from truefold.compat.torch_internals import optimizer as internals
from truefold.compat.torch_internals.sharding import Shard
from truefold.optim import options
from truefold.optim.aten_step import step
from truefold.optim.engine.grad_norm import Norm
from truefold.optim.engine.operands import Entry, Operands, check_gradient, problem_with
from truefold.optim.engine.param_info import Member, describe
from truefold.optim.state import is_step_for
from truefold.optim.triton_step.launches import UpdateLaunch
from truefold.optim.triton_step.tables import NO_GRADIENT, LiveTable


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


class Plan:
    """Takes steps on operands that are laid out like the ones it was made from.

    Making one changes no operand, and raises every error that their layouts can cause.
    """

    def __init__(self, operands: Operands, shards: Sequence[Shard | None] | None) -> None:
        structure = self._structure = operands.structure
        self.shards = shards
        self._count = count = len(structure.groups)
        self._owners = structure.owners()
        for index, rule in enumerate(structure.rules):
            options.check_rule(rule, f"parameter group {index}")
        members = self._admit(operands)

        written = operands.written
        grads = _with_stand_ins(operands)
        self._params_fit = internals.layout_check(written[:count])
        self._state_fits = internals.layout_check(written[count:])
        self._grads_fit = internals.layout_check(grads)
        ordinary = all(map(internals.is_ordinary, (*written, *grads)))
        self._address: Callable[[Tensor], int] = Tensor.data_ptr if ordinary else _address
        self._addresses = list(map(self._address, written))
        self._aliasing = self._aliasing_of(self._addresses)
        self._pack = struct.Struct(f"{count}q").pack

        self._gpus = {member.device.index for member in members if member.device.type == "cuda"}
        self._surroundings = self._survey()
        self._assign(members)
        self._point_at(self._addresses)

    def accepts(self, operands: Operands) -> bool:
        """Whether `run` may be given `operands`. The plan follows storage that has moved."""
        params = operands.written[: self._count]
        if operands.structure != self._structure or not self._params_fit(*params):
            return False
        self._complete = self._grads_fit(*operands.grads)
        if not (self._complete or self._grads_fit(*_with_stand_ins(operands))):
            return False
        if any(operands.grads[number] is not None for number in self._left_out):
            return False
        if self._survey() != self._surroundings:
            return False
        addresses = list(map(self._address, params))
        if operands.sealed and addresses == self._param_addresses:
            return True

        state = operands.written[self._count :]
        if not self._state_fits(*state):
            return False
        addresses += map(self._address, state)
        if addresses != self._addresses:
            if self._aliasing_of(addresses) != self._aliasing:
                return False
            self._point_at(addresses)
        return True

    def run(self, operands: Operands) -> Tensor | None:
        """Steps the operands that were last accepted, or that the plan was made from.

        Returns:
            The gradients' norm, if any parameter is clipped.
        """
        values = [options.settle(each, i) for i, each in enumerate(operands.hyperparameters)]
        operands = operands._replace(hyperparameters=values)
        scaling = operands.scaling
        grad_addresses = self._gradient_addresses(operands)
        for live in self._live.values():
            live.refresh(values, grad_addresses)

        if scaling.grad_scale is not None:
            for update in self._aten:
                update.unscale(operands, scaling.grad_scale)
        grad_norm = self._norm.run(operands) if self._norm else None
        for launch in self._launches:
            launch.run(grad_norm, scaling)
        for update in self._aten:
            update.run(operands, grad_norm)
        self.advance_versions(operands)
        return grad_norm

    def advance_versions(self, operands: Operands) -> None:
        """Tells autograd which of `operands` a step wrote."""
        written, grads = operands.written, operands.grads
        if operands.sealed:
            # Nothing has saved the state, and its counters advanced once since anyone read them.
            written = written[: self._count]
        if not self._complete:
            present = [grad is not None for grad in grads]
            written = list(compress(written, map(present.__getitem__, self._owners)))
        internals.advance_versions(written)
        if operands.scaling.grad_scale is not None:
            internals.advance_versions([grad for grad in grads if grad is not None])

    def _admit(self, operands: Operands) -> list[Member]:
        """The members. A parameter that cannot be stepped is an error only if it has a gradient."""
        members, self._left_out = [], []
        for number, slots in enumerate(operands.structure.slots()):
            entry = operands.entry(slots)
            if entry.grad is not None:
                check_gradient(entry.grad)
            if (problem := problem_with(entry) or _storage_problem(entry)) is None:
                shard = self.shards[number] if self.shards else None
                members.append(describe(operands, number, slots, shard))
            elif entry.grad is None:
                self._left_out.append(number)
            else:
                raise RuntimeError(f"cannot step {operands.structure.name(number)}: {problem}")
        self._complete = all(grad is not None for grad in operands.grads)
        return members

    def _assign(self, members: list[Member]) -> None:
        """Sorts the members into launches and calls of torch's operations."""
        groups = len(self._structure.rules)
        devices = {member.device for member in members if member.obstacle is None}
        chosen = {device: routes.choose(device) for device in devices}
        self._live = {d: LiveTable(d) for d, route in chosen.items() if route.name != "aten"}
        batches: dict[Hashable, list[Member]] = defaultdict(list)
        turns: Counter[int] = Counter()
        for member in members:
            # A parameter that is listed twice is stepped twice, one step after the other.
            address = self._addresses[member.number]
            turn = turns[address] if address else 0
            turns[address] += 1
            if member.obstacle is None and member.device in self._live:
                kind: Hashable = member.variant._replace(amsgrad=False)
            else:
                kind = (member.variant, member.group, member.obstacle, step.is_fusable(member))
            batches[member.device, kind, turn].append(member)

        self._launches: list[UpdateLaunch] = []
        self._aten: list[step.AtenUpdate] = []
        parts = []
        for batch in batches.values():
            first, source = batch[0], None
            route = routes.Route("aten", first.obstacle) if first.obstacle else chosen[first.device]
            if route.name == "aten":
                self._aten.append(step.AtenUpdate(batch))
            else:
                self._launches.append(UpdateLaunch(batch, groups, self._live[first.device]))
                source = self._launches[-1].source.text
            parts.append(Part(*route, first.device, first.variant.param, len(batch), source))
        self.parts = tuple(parts)
        clipped = [member for member in members if member.clips]
        self._norm = Norm(clipped, groups, self._live) if clipped else None

    def _survey(self) -> list[object]:
        """What a plan depends on besides its operands. Its tables belong to one stream."""
        interpreting = routes.interpreting()
        # Asking for the features may probe Triton, which a step on the CPU has no need of.
        features = compat.features() if self._gpus or interpreting else None
        return [interpreting, features, *map(internals.current_stream, self._gpus)]

    def _aliasing_of(self, addresses: list[int]) -> tuple[list[int], list[int]]:
        """Which tensors have no storage, and for each parameter the last that shares its own."""
        last = {address: number for number, address in enumerate(addresses[: self._count])}
        absent = [slot for slot, address in enumerate(addresses) if not address]
        return absent, [last[address] for address in addresses[: self._count]]

    def _point_at(self, addresses: list[int]) -> None:
        # Should an upload fail, the next step sends them all again.
        self._addresses = self._param_addresses = []
        for launch in self._launches:
            launch.table.point_at(addresses)
        self._addresses, self._param_addresses = addresses, addresses[: self._count]

    def _gradient_addresses(self, operands: Operands) -> bytes:
        grads: list[Any] = operands.grads
        if self._complete:
            packed = self._pack(*map(self._address, grads))
        else:
            packed = self._pack(*[NO_GRADIENT if g is None else self._address(g) for g in grads])
        if bytes(8) in packed:
            for number, address in enumerate(memoryview(packed).cast("q")):
                if not address and _is_freed(grads[number]):
                    name = operands.structure.name(number)
                    raise RuntimeError(f"cannot step {name}: the storage of its grad was freed")
        return packed


def _with_stand_ins(operands: Operands) -> list[Tensor]:
    """The gradients, with a tensor like the usual gradient in place of each missing one."""
    pairs = zip(operands.grads, operands.written, strict=False)
    return [param.detach() if grad is None else grad for grad, param in pairs]


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if internals.is_ordinary(tensor) else 0


def _is_freed(tensor: Tensor) -> bool:
    return (
        internals.is_ordinary(tensor)
        and tensor.numel() > 0
        and not tensor.untyped_storage().nbytes()
    )


def _storage_problem(entry: Entry) -> str | None:
    for name, tensor in zip(Entry._fields, entry, strict=True):
        if tensor is not None and _is_freed(tensor):
            return f"the storage of its {name} was freed"
    if not is_step_for(entry.step, entry.param):
        return f"its step is not one float32 on {entry.param.device}"
    return None
