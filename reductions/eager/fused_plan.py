"""A user's function, traced for one set of arguments, and its kernels forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.compat.flags import features
from truefold.compat.torch_internals import dispatch
from truefold.compat.torch_internals.pytree import flatten, unflatten
from truefold.kernelgen.aten import functions
from truefold.kernelgen.aten.functions import Traced
from truefold.kernelgen.errors import NoGradient, NoKernel
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.reductions.eager import eligibility, gradients, plan_cache
from truefold.reductions.eager.plan_cache import Runner

Function = Callable[..., Any]


class _Backward(NamedTuple):
    """The backward pass of one kernel.

    Attributes:
        kernel: Its number. It is given that kernel's inputs, and its outputs' gradients.
        inputs: For each of its outputs, the buffer whose gradient that is.
    """

    kernel: int
    runner: Runner
    inputs: tuple[int, ...]


@dataclass
class FusedPlan:
    """Call it with the function of tensors that it was made from, and tensors like those."""

    traced: Traced
    runners: Sequence[Runner]
    _backwards: dict[object, list[_Backward] | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._differentiable = any(self.traced.reached)

    def __call__(self, function: Function, tensors: Sequence[Tensor]) -> Any:
        if self._differentiable:
            outputs = _Differentiated.apply(self, function, *tensors)  # type: ignore[no-untyped-call]
        else:
            buffers = self.buffers(tensors)  # Held, so that their addresses stay theirs.
            outputs = self.runners[-1](*map(Tensor.data_ptr, buffers))
        if self.traced.is_one_output:
            return outputs[0]
        results = [each.taken(tensors, outputs) for each in self.traced.results]
        return unflatten(results, self.traced.structure)

    def buffers(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The arguments, and what all kernels but the last compute from them."""
        for runner in self.runners[:-1]:
            tensors = (*tensors, *runner(*map(Tensor.data_ptr, tensors)))
        return tensors

    def backward(
        self, buffers: Sequence[Tensor], grads: Sequence[Tensor | None]
    ) -> dict[int, Tensor] | None:
        """The gradients by fused kernels, under their arguments' numbers. None if torch must."""
        given = [grad for grad in grads if grad is not None]
        if (steps := self._steps(buffers, grads)) is None:
            return None
        found: dict[int, Tensor] = {}
        for kernel, runner, inputs in steps:
            count = len(self.traced.kernels[kernel].computation.inputs)
            seeds = given if kernel == len(self.runners) - 1 else [found.pop(count)]
            outputs = runner(*map(Tensor.data_ptr, (*buffers[:count], *seeds)))
            for number, each in zip(inputs, outputs, strict=True):
                found[number] = found[number].add_(each) if number in found else each
        for reached, grad in zip(self.traced.reached, grads, strict=True):
            for number in reached.difference(found) if grad is not None else ():
                found[number] = torch.zeros_like(buffers[number])
        return found

    def _steps(
        self, buffers: Sequence[Tensor], grads: Sequence[Tensor | None]
    ) -> list[_Backward] | None:
        if torch.is_grad_enabled():
            return None  # The gradient is to be differentiated in turn.
        try:
            device = eligibility.admit([*buffers, *(grad for grad in grads if grad is not None)])
        except NoKernel:
            return None
        # A saved-tensor hook may hand back an input with other strides.
        if list(map(TensorSpec.of, buffers)) != self.traced.last.computation.inputs:
            return None
        specs = tuple(None if grad is None else TensorSpec.of(grad) for grad in grads)
        atomics = not torch.are_deterministic_algorithms_enabled()
        key = (specs, atomics, features().fingerprint)
        if key not in self._backwards:
            try:
                passes = self.traced.differentiate(specs, atomics)
            except NoGradient:
                self._backwards[key] = None
            else:
                runners = plan_cache.prepare([each.computation for each in passes.values()], device)
                pairs = zip(passes.items(), runners, strict=True)
                self._backwards[key] = [_Backward(n, run, each.inputs) for (n, each), run in pairs]
        return self._backwards[key]


def plan(title: str, function: Function, tensors: Sequence[Tensor]) -> FusedPlan | str:
    """The plan, or why the call is torch's.

    Raises:
        NotFusable: On any device.
    """
    device = eligibility.admit(tensors, check_route=False)
    specs, flags = list(map(TensorSpec.of, tensors)), [each.requires_grad for each in tensors]
    try:
        traced = functions.trace(title, function, specs, flags, device)
        eligibility.admit(tensors)
    except NoKernel as refusal:
        return str(refusal)
    computations = [each.computation for each in traced.kernels]
    return FusedPlan(traced, plan_cache.prepare(computations, device))


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, plan: FusedPlan, function: Function, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.plan, ctx.function = plan, function
        ctx.autocast = dispatch.autocast_as_now(tensors[0].device.type)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(buffers := plan.buffers(tensors)))
        outputs = plan.runners[-1](*map(Tensor.data_ptr, buffers))
        pairs = zip(outputs, plan.traced.reached, strict=True)
        ctx.mark_non_differentiable(*(output for output, reached in pairs if not reached))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        buffers, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        tensors = buffers[: len(needed)]
        if (found := ctx.plan.backward(buffers, grads)) is not None:
            return None, None, *map(found.get, range(len(tensors)))

        def again(*inputs: Tensor) -> list[Tensor]:
            with ctx.autocast():
                return functions.outputs_of(
                    flatten(ctx.function(*inputs))[0], ctx.plan.traced.results
                )

        return None, None, *gradients.through_torch(again, tensors, needed, grads)
