"""The head as two torch operators, for compiled graphs. Importing this module registers them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.kernelgen.errors import NoKernel
from truefold.reductions.losses.head import passes, problem
from truefold.reductions.losses.head.problem import Head, Settings, Wanted
from truefold.reductions.transforms.registration import may_call_operators, register


def traced(head: Head, settings: Settings) -> list[Tensor]:
    """What a graph records for a call."""
    if not may_call_operators(*head) or head.input.numel() == 0 or head.weight.numel() == 0:
        raise NoKernel("the compiler takes it as torch's operations")
    wanted = list(problem.wanted_of(head))
    found: list[Tensor] = torch.ops.truefold.head(*head, wanted, *settings)
    return found[: 1 + settings.entropy]


def _arguments(args: Sequence[Any]) -> tuple[Head, Settings, Wanted]:
    return Head(*args[:5]), Settings(*args[6:]), Wanted(*args[5])


def _forward(*args: Any) -> list[Tensor]:
    """The results, then the statistics, then the early gradients."""
    done = passes.forward(*_arguments(args))
    return [*done.results, *done.saved, *(each for each in done.early if each is not None)]


def _forward_fake(*args: Any) -> list[Tensor]:
    head, settings, wanted = _arguments(args)
    tokens = head.input.shape[0]
    shapes: list[tuple[int, ...]] = [(tokens,) if settings.reduction == "none" else ()]
    shapes *= 1 + settings.entropy
    shapes += [
        (1 if name in passes.DIVISORS else tokens, 1) for name in passes.saved_names(settings)
    ]
    found = [head.input.new_empty(shape, dtype=settings.wide) for shape in shapes]
    return found + _like(head, passes.made_early(head, settings, wanted))


def _setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, ctx.settings, ctx.wanted = _arguments(inputs)
    rest = output[1 + ctx.settings.entropy :]
    ctx.mark_non_differentiable(*rest)
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:5], *rest)


def _backward(ctx: Any, given: Sequence[Tensor | None]) -> tuple[Any, ...]:
    settings, wanted, tensors = ctx.settings, ctx.wanted, ctx.saved_tensors
    count = len(passes.saved_names(settings))
    head, saved, early = Head(*tensors[:5]), tensors[5 : 5 + count], iter(tensors[5 + count :])
    shape = head.target.shape if settings.reduction == "none" else ()
    grads = [saved[0].new_zeros(shape) if g is None else g for g in given[: 1 + settings.entropy]]
    rest = [None] * (3 + len(settings))
    if torch.is_grad_enabled():
        return *passes.differentiable_gradients(head, settings, wanted, grads), *rest
    made = passes.made_early(head, settings, wanted)
    needed = [want and not done for want, done in zip(wanted, made, strict=True)]
    operator = torch.ops.truefold.head_backward
    late = iter(operator(list(saved), grads, *head, needed, *settings) if any(needed) else ())
    factor = passes.early_factor(settings, saved, grads[0])
    found = [
        _scaled(next(early), factor) if done else next(late) if need else None
        for done, need in zip(made, needed, strict=True)
    ]
    return *found, *rest


def _scaled(gradient: Tensor, factor: Tensor) -> Tensor:
    """In torch's operations, which a compiler can fuse with the gradient's next use."""
    return (gradient * (factor if gradient.dim() == 2 else factor[0])).to(gradient.dtype)


def _late(saved: Sequence[Tensor], grads: Sequence[Tensor], *args: Any) -> list[Tensor]:
    found = passes.late_gradients(*_arguments(args), saved, grads)
    return [each for each in found if each is not None]


def _late_fake(saved: Sequence[Tensor], grads: Sequence[Tensor], *args: Any) -> list[Tensor]:
    head, _, wanted = _arguments(args)
    return _like(head, wanted)


def _like(head: Head, wanted: Wanted) -> list[Tensor]:
    pairs = zip(head[:3], wanted, strict=True)
    return [each.new_empty(each.shape) for each, want in pairs if want and each is not None]


_CALL = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, "
    "bool[] wanted, ScalarType dtype, int max_scratch_bytes, str reduction, int ignore_index, "
    "float smoothing, float z_loss, float softcap, float temperature, bool entropy"
)

register("head", f"({_CALL}) -> Tensor[]", _forward, _forward_fake, _setup, _backward)
register(
    "head_backward", f"(Tensor[] saved, Tensor[] grads, {_CALL}) -> Tensor[]", _late, _late_fake
)
