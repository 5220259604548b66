"""Takes steps, keeping the plan from one to the next. It deals with DTensors and CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from truefold.compat.torch_internals import sharding
from truefold.compat.torch_internals.sharding import Shard
from truefold.optim.engine import capture
from truefold.optim.engine.operands import Operands, densified
from truefold.optim.engine.passes import Part
from truefold.optim.engine.plan import Plan


class Stepper:
    """The steps of one set of parameters.

    Attributes:
        parts: How the last step was divided.
        grad_norm: The norm that it measured.
        captured: What CUDA graphs point into. Nothing tells when a graph is gone, so it stays.
    """

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._has_sparse = False
        self.parts: tuple[Part, ...] = ()
        self.grad_norm: Tensor | None = None
        self.captured: list[object] = []

    def step(self, operands: Operands | None, complete: Callable[[], Operands]) -> None:
        """Steps `operands` by the last plan if it fits, and else `complete()` by a new one."""
        plan, capturing = self._plan, capture.in_progress()
        # Moving a gradient is a collective. It must not happen again on a rank that replans alone.
        local_grads: dict[int, Tensor] = {}
        if operands is not None and plan is not None and not capturing:
            operands = densified(operands) if self._has_sparse else operands
            local, shards = _localize(operands, local_grads) if plan.shards else (operands, None)
            if shards == plan.shards and plan.accepts(local):
                self._run(plan, local, operands)
                return

        operands = complete()
        self._has_sparse = any(grad is not None and grad.is_sparse for grad in operands.grads)
        operands = densified(operands) if self._has_sparse else operands
        local, shards = _localize(operands, local_grads)
        if capturing:
            _check_capturable(local)
        plan = Plan(local, shards)
        self._run(plan, local, operands)
        # A graph gets a plan of its own, since a later step would replace that plan's tables.
        if capturing:
            self.captured.append(plan)
        else:
            self._plan = plan

    def _run(self, plan: Plan, local: Operands, operands: Operands) -> None:
        with torch.no_grad():
            self.grad_norm = plan.run(local)
        self.parts = plan.parts
        if plan.shards:
            plan.advance_versions(operands)


def _localize(
    operands: Operands, local_grads: dict[int, Tensor]
) -> tuple[Operands, Sequence[Shard | None] | None]:
    """`operands` with each DTensor's local part in its place, and the parameters' shards."""
    dtensor = sharding.dtensor_classes()
    structure = operands.structure
    params = operands.written[: len(structure.positions)]
    if not dtensor or not any(isinstance(param, dtensor) for param in params):
        return operands, None
    shards = [sharding.shard_of(param) if isinstance(param, dtensor) else None for param in params]

    written = []
    for tensor, owner in zip(operands.written, structure.owners(), strict=True):
        if shards[owner] and isinstance(tensor, dtensor):
            if not sharding.placed_alike(tensor, params[owner]):
                name = structure.name(owner)
                raise RuntimeError(f"cannot step {name}: its state is sharded in another way")
            tensor = sharding.local_part(tensor)
        written.append(tensor)

    grads = []
    for grad, param, shard, position in zip(
        operands.grads, params, shards, structure.positions, strict=True
    ):
        if shard and isinstance(grad, dtensor):
            if position not in local_grads:
                local_grads[position] = sharding.local_part(sharding.placed_like(grad, param))
            grad = local_grads[position]
        grads.append(grad)
    return operands._replace(written=written, grads=grads), shards


def _check_capturable(operands: Operands) -> None:
    """Refuses what a graph would silently freeze, or leave out of its replays."""
    structure = operands.structure
    for number, (grad, group) in enumerate(zip(operands.grads, structure.groups(), strict=True)):
        if grad is None:
            continue
        if not operands.written[number].is_cuda:
            raise RuntimeError(
                f"a CUDA graph cannot step {structure.name(number)}, which is on {grad.device}"
            )
        for name, value in operands.values[group].by_name(structure.configs[group].rule).items():
            if isinstance(value, Tensor) and not value.is_cuda:
                raise RuntimeError(
                    f"{name} of parameter group {group} is a tensor on {value.device}, which a "
                    "CUDA graph would read only once: put it on the GPU, or pass a float"
                )
