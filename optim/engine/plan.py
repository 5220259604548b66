"""A plan: which launch takes which parameters, and the conditions under which that still holds.

A plan is made from the tensors' layouts and holds none of them. At each step it is shown the
tensors again, and compares them with what it was made for.
"""

from __future__ import annotations

import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from truefold import compat
from truefold.compat import routes
from truefold.compat.torch_internals import optimizer as internals
from truefold.compat.torch_internals.sharding import Shard
from truefold.optim import options
from truefold.optim.engine import matrix_batches
from truefold.optim.engine.grad_norm import Norm, skip_unless_finite
from truefold.optim.engine.operands import (
    Entry,
    Operands,
    check_gradient,
    is_step_for,
    problem_with,
)
from truefold.optim.engine.param_info import ParamInfo, describe
from truefold.optim.engine.passes import Pass, Passes
from truefold.optim.triton_step.tables import NO_GRADIENT

# The address of a tensor whose storage was freed is its bare offset, which is nearly always lower.
_LOW_ADDRESS = 1 << 36


class Plan:
    """Takes steps on operands that are laid out like the ones it was made from.

    Making one changes no operand, and raises every error that their layouts can cause.
    """

    def __init__(self, operands: Operands, shards: Sequence[Shard | None] | None) -> None:
        structure = self._structure = operands.structure
        self.shards = shards
        self._count = count = len(structure.positions)
        self._owners = structure.owners()
        self._rules = [config.rule for config in structure.configs]
        self._skips = operands.scaling.skipped is not None
        self._checked_state: object = None
        for index, config in enumerate(structure.configs):
            options.check_config(config, f"parameter group {index}")
        infos = self._admit(operands)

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
        self._grad_addresses: list[int] = []
        self._packed = b""

        self._gpus = {info.device.index for info in infos if info.device.type == "cuda"}
        self._surroundings = self._survey()
        self._assign(infos, operands)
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
        if self._survey() != self._surroundings or self._skips != (
            operands.scaling.skipped is not None
        ):
            return False
        addresses = list(map(self._address, params))
        state_is_known = operands.private is not None and operands.private is self._checked_state
        if state_is_known and addresses == self._param_addresses:
            return True

        state = operands.written[self._count :]
        if not self._state_fits(*state):
            return False
        addresses += map(self._address, state)
        if addresses != self._addresses:
            if self._aliasing_of(addresses) != self._aliasing:
                return False
            moves = zip(operands.written, addresses, self._addresses, strict=False)
            if any(_lacks_storage(tensor) for tensor, new, old in moves if new != old):
                return False
            self._point_at(addresses)
        self._checked_state = operands.private
        return True

    def run(self, operands: Operands) -> Tensor | None:
        """Steps the operands that were last accepted, or that the plan was made from.

        Returns:
            The gradients' norm, if any parameter is clipped.
        """
        values = list(map(options.settle, operands.values, self._rules, range(len(self._rules))))
        operands = operands._replace(values=values)
        grad_addresses = self._gradient_addresses(operands)
        for live in self._passes.live.values():
            live.refresh(values, grad_addresses)

        if (grad_scale := operands.scaling.grad_scale) is not None:
            for update in self._passes.aten:
                update.unscale(operands, grad_scale)
        norms = [norm.run(operands) for norm in self._norms]
        grad_norm = norms[0] if self._clips else None
        if self._skips and norms:
            operands = operands._replace(scaling=skip_unless_finite(norms, operands.scaling))
        for stage in self._stages:
            stage.run(operands, grad_norm)
        self.advance_versions(operands)
        return grad_norm

    def advance_versions(self, operands: Operands) -> None:
        """Tells autograd which of `operands` a step wrote."""
        written, grads = operands.written, operands.grads
        if operands.private is not None:
            # Autograd can have seen private state only by `StateGuard.lend`, which tells it.
            written = written[: self._count]
        if not self._complete:
            present = [grad is not None for grad in grads]
            written = list(compress(written, map(present.__getitem__, self._owners)))
        internals.advance_versions(written)
        if operands.scaling.grad_scale is not None:
            internals.advance_versions([grad for grad in grads if grad is not None])

    def _admit(self, operands: Operands) -> list[ParamInfo]:
        """Each parameter's first pass. To be unfit for a step is an error only with a gradient."""
        structure = operands.structure
        infos, self._left_out = [], []
        for group, slots in zip(structure.groups(), structure.slots(), strict=True):
            number, entry, config = slots["param"], operands.entry(slots), structure.configs[group]
            if "grad" in entry:
                check_gradient(entry["grad"], config.rule)
            if (problem := problem_with(entry, config) or _storage_problem(entry)) is None:
                shard = self.shards[number] if self.shards else None
                whole = config.rule.matrix is None
                infos.append(
                    describe(operands, slots, group, shard, "whole" if whole else "direction")
                )
            elif "grad" not in entry:
                self._left_out.append(number)
            else:
                raise RuntimeError(f"cannot step {structure.name(number)}: {problem}")
        self._complete = all(grad is not None for grad in operands.grads)
        return infos

    def _assign(self, infos: list[ParamInfo], operands: Operands) -> None:
        """Lays out the step: its norms, and then its stages."""
        # A parameter that is listed twice is stepped twice, one step after the other.
        turns: dict[int, list[ParamInfo]] = defaultdict(list)
        seen: Counter[int] = Counter()
        for info in infos:
            address = self._addresses[info.number]
            turns[seen[address] if address else 0].append(info)
            seen[address] += 1

        self._passes = passes = Passes(operands.structure, infos)
        self._stages: list[Pass | matrix_batches.MatrixBatch] = []
        for turn in turns.values():
            self._stages += passes.over([info for info in turn if info.variant.phase == "whole"])
            matrices = [info for info in turn if info.variant.phase != "whole"]
            self._stages += matrix_batches.batches(matrices, operands, passes)
        self.parts = tuple(passes.parts)

        clipped = [info for info in infos if info.clips]
        watched = [info for info in infos if self._skips and not info.clips]
        self._clips = bool(clipped)
        self._norms = [Norm(each, passes.live) for each in (clipped, watched) if each]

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
        self._addresses = self._param_addresses = [NO_GRADIENT] * len(addresses)
        for launch in self._passes.launches:
            launch.table.point_at(addresses)
        self._addresses, self._param_addresses = addresses, addresses[: self._count]

    def _gradient_addresses(self, operands: Operands) -> bytes:
        grads: list[Any] = operands.grads
        if self._complete:
            addresses = list(map(self._address, grads))
        else:
            addresses = [NO_GRADIENT if grad is None else self._address(grad) for grad in grads]
        if addresses != self._grad_addresses:
            if min(addresses) < _LOW_ADDRESS:
                for number, address in enumerate(addresses):
                    if 0 <= address < _LOW_ADDRESS and _lacks_storage(grads[number]):
                        name = operands.structure.name(number)
                        raise RuntimeError(f"cannot step {name}: the storage of its grad was freed")
            self._grad_addresses, self._packed = addresses, self._pack(*addresses)
        return self._packed


def _with_stand_ins(operands: Operands) -> list[Tensor]:
    """The gradients, with a tensor like the usual gradient in place of each missing one."""
    pairs = zip(operands.grads, operands.written, strict=False)
    return [param.detach() if grad is None else grad for grad, param in pairs]


def _address(tensor: Tensor) -> int:
    return tensor.data_ptr() if internals.is_ordinary(tensor) else 0


def _lacks_storage(tensor: Tensor) -> bool:
    """Whether `tensor`'s storage was freed, or resized so that some elements lie outside it."""
    if not internals.is_ordinary(tensor) or not tensor.numel():
        return False
    reach = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    end = (int(tensor.storage_offset()) + reach + 1) * tensor.element_size()
    return tensor.untyped_storage().nbytes() < end


def _storage_problem(entry: Entry) -> str | None:
    for name, tensor in entry.items():
        if _lacks_storage(tensor):
            return f"the storage of its {name} was freed"
    if "step" in entry and not is_step_for(entry["step"], entry["param"]):
        return f"its step is not one float32 on {entry['param'].device}"
    return None
