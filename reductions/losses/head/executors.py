"""Three ways to run one of the head's computations: as a kernel, in torch, or only on paper."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from truefold.kernelgen.ir import torch_eval
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.reductions.eager import eligibility, plan_cache
from truefold.reductions.losses.head import chunking
from truefold.reductions.losses.head.kernels import Context, Describe, Step

Named = dict[str, Tensor]
Executor = Callable[[Describe, Context, Mapping[str, Tensor]], Named]

# torch keeps a temporary for each operation, so it takes this many elements at a time.
_ELEMENTS_IN_TORCH = 1 << 20


def by_kernel(describe: Describe, context: Context, tensors: Mapping[str, Tensor]) -> Named:
    def make() -> tuple[list[str], plan_cache.Runner]:
        step, device = _step(describe, context, tensors), _first(tensors).device
        return list(step.results), plan_cache.prepare([_in_place(step)], device)[0]

    layouts = map(eligibility.tensor_key, tensors.values())
    key = (describe, context, *tensors, *layouts, eligibility.circumstances())
    names, runner = plan_cache.recall(key, make)
    return dict(zip(names, runner(*map(Tensor.data_ptr, tensors.values())), strict=True))


def by_torch(describe: Describe, context: Context, tensors: Mapping[str, Tensor]) -> Named:
    whole = _first(tensors)
    axis = 1 if _step(describe, context, tensors).space.reduced == (0,) else 0
    size, pieces = whole.shape[axis], []
    for span in chunking.spans(0, size, max(1, _ELEMENTS_IN_TORCH // whole.shape[1 - axis])):
        part = {
            name: each.narrow(axis, span.start, span.stop - span.start)
            if each.shape[axis] > 1
            else each
            for name, each in tensors.items()
        }
        step = _step(describe, context, part)
        if step.update is not None:
            step.space.store_elements(step.update, whole.dtype)
        found = torch_eval.evaluate(step.space, list(part.values()))
        # A result may be a view of an input, which is about to change.
        pieces.append([each.clone() for each in found[: len(step.results)]])
        if step.update is not None:
            _first(part).copy_(found[-1])
    return {
        name: torch.cat(parts, axis) for name, *parts in zip(step.results, *pieces, strict=True)
    }


class Recorder:
    """Takes meta tensors, and keeps each different computation that would have run."""

    def __init__(self) -> None:
        self.computations: dict[object, Computation] = {}

    def __call__(
        self, describe: Describe, context: Context, tensors: Mapping[str, Tensor]
    ) -> Named:
        step = _step(describe, context, tensors)
        self.computations[describe, tuple(step.space.inputs)] = _in_place(step)
        return {
            name: _first(tensors).new_empty(spec.sizes, dtype=spec.dtype)
            for name, spec in zip(step.results, step.space.outputs, strict=True)
        }


def _step(describe: Describe, context: Context, tensors: Mapping[str, Tensor]) -> Step:
    step = describe({name: TensorSpec.of(each) for name, each in tensors.items()}, context)
    for value in step.results.values():
        step.space.store_rows(value, value.dtype, keepdim=True)
    return step


def _in_place(step: Step) -> Computation:
    if step.update is not None:
        step.space.store_over(0, step.update)
    return step.space


def _first(tensors: Mapping[str, Tensor]) -> Tensor:
    return next(iter(tensors.values()))
