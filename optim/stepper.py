"""Takes steps, keeping the plan from one to the next. It deals with DTensors and CUDA graphs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.compat.torch_internals import optimizer_sharding as sharding
from truefold.compat.torch_internals.optimizer_sharding import Shard
from truefold.optim import capture
from truefold.optim.operands import Operands
from truefold.optim.options import SCALARS
from truefold.optim.plan import Part, Plan


class Stepper:
    """The steps of one set of parameters.

    Attributes:
        parts: How the last step was divided.
        grad_norm: The norm that it measured.
        captured: What CUDA graphs point into. Nothing tells when a graph is gone, so it stays.
    """

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self.parts: tuple[Part, ...] = ()
        self.grad_norm: Tensor | None = None
        self.captured: list[object] = []

    def repeat(self, operands: Operands) -> bool:
        """Steps by the last plan and returns True, or changes nothing and returns False."""
        plan = self._plan
        if plan is None or capture.in_progress():
            return False
        local, shards = _localize(operands) if plan.shards else (operands, None)
        if shards != plan.shards or not plan.accepts(local):
            return False
        self._run(plan, local, operands)
        return True

    def start(self, operands: Operands) -> None:
        """Steps by a new plan."""
        local, shards = _localize(operands)
        capturing = capture.in_progress()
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


def _localize(operands: Operands) -> tuple[Operands, Sequence[Shard | None] | None]:
    """`operands` with each DTensor's local part in its place, and the parameters' shards."""
    dtensor = sharding.dtensor_classes()
    written, structure = operands.written, operands.structure
    params = written[: len(structure.groups)]
    if not dtensor or not any(isinstance(param, dtensor) for param in params):
        return operands, None
    shards = [sharding.shard_of(param) if isinstance(param, dtensor) else None for param in params]

    def local(tensor: Any, owner: int, *, is_written: bool) -> Any:
        if shards[owner] is None or not isinstance(tensor, dtensor):
            return tensor
        param: Any = params[owner]
        given: Any = tensor
        if is_written and given.placements != param.placements:
            raise RuntimeError(
                f"cannot step {structure.name(owner)}: it is placed as {param.placements}, "
                f"but its state as {given.placements}"
            )
        return sharding.local_part(tensor, param)

    owners = structure.owners()
    return operands._replace(
        written=[
            local(x, owner, is_written=True) for x, owner in zip(written, owners, strict=True)
        ],
        grads=[local(grad, owner, is_written=False) for owner, grad in enumerate(operands.grads)],
    ), shards


def _check_capturable(operands: Operands) -> None:
    """Refuses what a graph would silently freeze, or leave out of its replays."""
    structure = operands.structure
    for number, grad in enumerate(operands.grads):
        if grad is None:
            continue
        if not operands.written[number].is_cuda:
            raise RuntimeError(
                f"a CUDA graph cannot step {structure.name(number)}, which is on {grad.device}"
            )
        group = structure.groups[number]
        for name, value in zip(SCALARS, operands.hyperparameters[group], strict=False):
            if isinstance(value, Tensor) and not value.is_cuda:
                raise RuntimeError(
                    f"{name} of parameter group {group} is a tensor on {value.device}, which a "
                    "CUDA graph would read only once: put it on the GPU, or pass a float"
                )
