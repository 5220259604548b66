"""From a whole torch function to the computations of its results, laid out as eager's are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.compat.torch_internals.pytree import flatten
from truefold.compat.torch_internals.tracing import unobserved
from truefold.kernelgen.aten import autograd_checks, cutting
from truefold.kernelgen.aten.iteration_space import assemble
from truefold.kernelgen.aten.tracing import Trace
from truefold.kernelgen.errors import NoKernel, NotFusable
from truefold.kernelgen.ir import backward
from truefold.kernelgen.ir.computation import TensorSpec
from truefold.kernelgen.ir.indexing import Assembled


class Result(NamedTuple):
    """Where a tensor that the function returns comes from.

    Attributes:
        number: Among the arguments if `is_argument`, and else among the last kernel's outputs.
        expanded: The dims along which it repeats one element. The output has just that one.
    """

    number: int
    is_argument: bool
    sizes: tuple[int, ...]
    expanded: tuple[int, ...] = ()

    def taken(self, arguments: Sequence[Tensor], outputs: Sequence[Tensor]) -> Tensor:
        found = (arguments if self.is_argument else outputs)[self.number]
        return found.expand(self.sizes) if self.expanded else found


@dataclass(frozen=True)
class Traced:
    """What a function computes.

    Attributes:
        kernels: Each has the arguments, and the outputs of those before it, as its inputs.
        tracked: For each of those inputs, whether a gradient flows through it.
        reached: For each output of the last, the arguments that its gradient goes to.
        structure: That of what the function returns, whose tensors are `results`.
        is_one_output: The function returns that output as it is, and nothing else.
    """

    kernels: Sequence[Assembled]
    tracked: Sequence[bool]
    reached: Sequence[frozenset[int]]
    results: Sequence[Result]
    structure: Any
    is_one_output: bool

    @property
    def last(self) -> Assembled:
        return self.kernels[-1]

    def differentiate(
        self, grads: Sequence[TensorSpec | None], atomics: bool
    ) -> dict[int, backward.Backward]:
        """The backward pass of each kernel that has one, by its number, from the last.

        Raises:
            NoGradient: Some kernel's is left to torch.
        """
        passes: dict[int, backward.Backward] = {}
        for number, kernel in reversed(list(enumerate(self.kernels))):
            if kernel is not self.last:
                stored = len(kernel.computation.inputs)
                if not any(stored in each.inputs for each in passes.values()):
                    continue
                grads = kernel.computation.outputs
            if (found := backward.differentiate(kernel, grads, self.tracked, atomics)).inputs:
                passes[number] = found
        return passes


def trace(
    title: str,
    function: Callable[..., Any],
    specs: Sequence[TensorSpec],
    requires_grad: Sequence[bool],
    device: torch.device,
) -> Traced:
    """Runs `function` on stand-ins, in the caller's grad mode; again, if it must be cut.

    Raises:
        NotFusable: It does what no kernel can.
        NoKernel: It does what only torch can, or what torch rejects.
    """
    with contextlib.suppress(NotFusable):
        return _trace(Trace(device), title, function, specs, requires_grad)
    return _trace(Trace(device, cutting.at_reductions), title, function, specs, requires_grad)


def _trace(
    recording: Trace,
    title: str,
    function: Callable[..., Any],
    specs: Sequence[TensorSpec],
    requires_grad: Sequence[bool],
) -> Traced:
    grad_mode = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(grad_mode):
        arguments = [recording.input(*each) for each in zip(specs, requires_grad, strict=True)]
        returned = recording.run(function, *arguments)
        tensors, structure = flatten(returned)
        if not tensors or not all(isinstance(each, Tensor) for each in tensors):
            raise NotFusable(f"cannot fuse {title}: it must return a tensor, or several")
        with unobserved():
            if [each.requires_grad for each in arguments] != list(requires_grad):
                raise NoKernel("the function detaches an argument in place")
            if torch.is_grad_enabled() != grad_mode:
                raise NoKernel("the function leaves grad mode changed")
            results = _results(recording, tensors, arguments)
            outputs = recording.run(outputs_of, tensors, results)
            reached = [autograd_checks.inputs_reached(each, arguments) for each in outputs]
            if any(reached) and not grad_mode:
                raise NoKernel("the function turns grad mode on")
            kernels = _kernels(title, recording, outputs)
    is_one_output = isinstance(returned, Tensor) and not results[0].expanded
    return Traced(kernels, recording.tracked, reached, results, structure, is_one_output)


def outputs_of(tensors: Sequence[Tensor], results: Sequence[Result]) -> list[Tensor]:
    """What the last kernel stores of the `tensors` that the function returns."""
    outputs = []
    for tensor, result in zip(tensors, results, strict=True):
        for dim in result.expanded:
            tensor = tensor.narrow(dim, 0, 1)
        outputs += [] if result.is_argument else [tensor]
    return outputs


def _results(
    recording: Trace, tensors: Sequence[Tensor], arguments: Sequence[Tensor]
) -> list[Result]:
    numbers, results, count = {id(each): n for n, each in enumerate(arguments)}, [], 0
    for tensor in tensors:
        sizes = tuple(tensor.shape)
        if id(tensor) in numbers:
            results.append(Result(numbers[id(tensor)], True, sizes))
            continue
        if recording.views_an_input(tensor):
            raise NoKernel("a result is a view of an argument")
        if not tensor.numel():
            raise NoKernel("a result is empty")
        expanded = tuple(dim for dim, n in enumerate(sizes) if n > 1 and not tensor.stride(dim))
        results.append(Result(count, False, sizes, expanded))
        count += 1
    if not count:
        raise NoKernel("the function computes nothing")
    return results


def _kernels(title: str, recording: Trace, outputs: Sequence[Tensor]) -> list[Assembled]:
    lazies, buffers, stored = (
        list(map(recording.lazy, outputs)),
        recording.buffers,
        recording.stored,
    )
    layouts = [TensorSpec(tuple(each.shape), each.stride(), each.dtype) for each in outputs]
    strides = [(each.densified() if each.may_overlap() else each).strides for each in layouts]
    # What is stored is rounded, and so it must be for its other readers too.
    exact = bool(stored) or any(each.history.discontinuous for each in lazies)
    first = len(buffers) - len(stored)
    earlier = [assemble(title, buffers[:n], [each]) for n, each in enumerate(stored, first)]
    return [*earlier, assemble(title, buffers, lazies, strides, exact=exact)]
