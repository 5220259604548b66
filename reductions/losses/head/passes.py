"""The forward and backward passes, and which of them makes each gradient.

A gradient that the backward pass would only scale is made early, in the forward pass, while the
logits are at hand. Any other needs them computed again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truefold.compat.torch_internals import dispatch, matmul
from truefold.kernelgen.errors import NoKernel
from truefold.reductions.eager import dry_run, eligibility, gradients
from truefold.reductions.losses.head import executors, kernels, problem
from truefold.reductions.losses.head.executors import Executor, Named
from truefold.reductions.losses.head.kernels import Context
from truefold.reductions.losses.head.problem import Head, Settings, Wanted
from truefold.reductions.losses.head.sweeps import Gradients, Shard, Sweeps

# The loss scale is not known early. In its place, this lifts a probability of 1e-8 into fp16's
# normal range, and leaves room for a gradient of 16.
_FP16_GAIN = 2.0**12
# With this z-loss, a log-sum-exp of 750 still fits that room.
_FP16_Z_LOSS = 0.01

# Of a mean, of its z-loss, and what the early gradients are still to be divided by.
DIVISORS = ("divisor", "count", "remainder")


class Forward(NamedTuple):
    """The results, the statistics that `saved_names` lists, and the early gradients."""

    results: list[Tensor]
    saved: list[Tensor]
    early: Gradients


def made_early(head: Head, settings: Settings, wanted: Wanted) -> Wanted:
    """Those of the `wanted` gradients that the forward pass makes."""
    if settings.entropy:
        return Wanted()  # Two results may be mixed in any proportion.
    # A token's own factor scales its row of the input's gradient, but not a sum over tokens.
    sums = settings.reduction != "none"
    if settings.dtype is torch.float16:
        if head.class_weight is not None or settings.z_loss > _FP16_Z_LOSS:
            return Wanted()
        # With no loss scale to go by, a sum over tokens needs the range of fp32.
        types = {each.dtype for each in head[1:3] if each is not None}
        sums = sums and types == {torch.float32} and matmul.has_fp32_output(head.input.device)
    return Wanted(wanted.input, wanted.weight and sums, wanted.bias and sums)


def saved_names(settings: Settings) -> list[str]:
    """What the backward pass needs, beyond the inputs."""
    entropy = ["entropy"] if settings.entropy else []
    means = list(DIVISORS) if settings.reduction == "mean" else []
    return ["picked", "shift", "log_sum", *entropy, *means]


def forward(
    head: Head,
    settings: Settings,
    wanted: Wanted,
    shard: Shard | None = None,
    execute: Executor | None = None,
) -> Forward:
    shard, execute = shard or _whole(head), execute or _executor(head)
    context, known, totals = Context(settings, shard.classes), _of_targets(head, settings), {}
    if head.target.is_cpu:
        check_targets(head.target, settings.ignore_index, shard.classes)
    if settings.reduction == "mean":
        totals = execute(kernels.divisors, context, known)
        totals = {name: shard.sum_over_tokens(total) for name, total in totals.items()}
        totals["remainder"] = divisor = _nonzero(totals["divisor"])
        # An unlikely target's gradient is close to `-grad`, which must round well: close to the
        # exact -1 / tokens, all of them would round the same way. In bf16, which has the range,
        # it is that quotient rounded, so that the later scaling hardly moves a gradient.
        if settings.dtype is torch.bfloat16:
            known["grad"] = divisor.reciprocal().to(settings.dtype)
            totals["remainder"] = divisor * known["grad"]
        if settings.z_loss and head.class_weight is not None:
            known["count"] = totals["count"] / divisor
    early = made_early(head, settings, wanted)
    gain = _FP16_GAIN * settings.temperature if settings.dtype is torch.float16 else 1.0
    with dispatch.without_autocast(head.input.device.type):
        known, made = Sweeps(head, settings, shard, execute, early, known, gain).run()
    known |= totals
    found = execute(kernels.losses, context, known).values()
    if settings.reduction == "none":
        results = [each.view(-1) for each in found]
    else:
        results = [shard.sum_over_tokens(each).view(()) for each in found]
    return Forward(results, [known[name] for name in saved_names(settings)], made)


def early_factor(settings: Settings, saved: Sequence[Tensor], grad: Tensor) -> Tensor:
    """What the early gradients are still to be multiplied by, as a column."""
    factor = grad.reshape(-1, 1)
    return factor / saved[-1] if settings.reduction == "mean" else factor


def late_gradients(
    head: Head,
    settings: Settings,
    wanted: Wanted,
    saved: Sequence[Tensor],
    grads: Sequence[Tensor],
    shard: Shard | None = None,
    execute: Executor | None = None,
) -> Gradients:
    """The `wanted` gradients, from logits that are computed again."""
    if not any(wanted):
        return None, None, None
    known = _of_targets(head, settings) | dict(zip(saved_names(settings), saved, strict=True))
    for name, grad in zip(("grad", "entropy_grad"), grads, strict=False):
        known[name] = grad.reshape(-1, 1)
    shard, execute = shard or _whole(head), execute or _executor(head)
    with dispatch.without_autocast(head.input.device.type):
        return Sweeps(head, settings, shard, execute, wanted, known).run()[1]


def backward(
    head: Head,
    settings: Settings,
    wanted: Wanted,
    done: Forward,
    grads: Sequence[Tensor],
    shard: Shard | None = None,
    execute: Executor | None = None,
) -> list[Tensor | None]:
    """The gradients. The early ones are scaled in place."""
    execute, factor = execute or _executor(head), early_factor(settings, done.saved, grads[0])
    for gradient in done.early:
        if gradient is not None:
            tensors = {"gradient": gradient.view(len(factor), -1), "factor": factor}
            execute(kernels.scale, Context(settings, 0), tensors)
    late = Wanted(*(want and made is None for want, made in zip(wanted, done.early, strict=True)))
    found = late_gradients(head, settings, late, done.saved, grads, shard, execute)
    return [a if b is None else b for a, b in zip(done.early, found, strict=True)]


def differentiable_gradients(
    head: Head, settings: Settings, wanted: Wanted, grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradients, by torch's operations on all the logits, so that they have gradients too."""

    def again(*tensors: Tensor) -> list[Tensor]:
        cast: list[Any] = [None if each is None else each.to(settings.dtype) for each in tensors]
        return problem.in_torch(Head._make([*cast, *head[3:]]), settings)

    return gradients.through_torch(again, head[:3], wanted, grads)


def run(head: Head, settings: Settings, shard: Shard | None = None) -> Sequence[Tensor]:
    """The results of an eager call, under autograd."""
    wanted = problem.wanted_of(head)
    if dry_run.is_inspected():
        raise _described(head, settings, wanted, shard)
    if not any(wanted):
        return forward(head, settings, wanted, shard).results
    return _Head.apply(settings, wanted, shard, *head)  # type: ignore[no-any-return, no-untyped-call]


def check_targets(target: Tensor, ignore_index: int, classes: int) -> None:
    outside = (target != ignore_index) & ((target < 0) | (target >= classes))
    if outside.any():
        raise IndexError(f"Target {target[outside][0].item()} is out of bounds.")


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: Settings, wanted: Wanted, shard: Shard | None, *tensors: Any
    ) -> tuple[Tensor, ...]:
        done = forward(Head(*tensors), settings, wanted, shard)
        ctx.settings, ctx.wanted, ctx.shard, ctx.early = settings, wanted, shard, done.early
        ctx.save_for_backward(*tensors, *done.saved)
        return tuple(each.detach() for each in done.results)  # No views, so `loss /= n` works.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        head, saved = Head(*tensors[:5]), list(tensors[5:])
        # The early gradients are given away, so a second backward pass makes them again.
        done, ctx.early = Forward([], saved, ctx.early), (None, None, None)
        if not (torch.is_grad_enabled() or _are_batched(grads)):
            found = backward(head, ctx.settings, ctx.wanted, done, grads, ctx.shard)
        elif ctx.shard is None:
            found = differentiable_gradients(head, ctx.settings, ctx.wanted, grads)
        else:
            raise RuntimeError("the gradients of a sharded head cannot be differentiated again")
        return None, None, None, *found, None, None


def _nonzero(divisor: Tensor) -> Tensor:
    """With no token counted, a mean is NaN, but its gradients are 0."""
    return divisor + (divisor == 0)


def _are_batched(grads: Sequence[Tensor]) -> bool:
    """Whether `is_grads_batched`, or the like, has wrapped the results' gradients."""
    try:
        for grad in grads:
            eligibility.address_of(grad)
    except NoKernel:
        return True
    return bool(dispatch.are_transforms_active())


def _whole(head: Head) -> Shard:
    return Shard(len(head.weight), len(head.weight))


def _executor(head: Head) -> Executor:
    try:
        eligibility.admit([each for each in head if each is not None])
    except NoKernel:
        return executors.by_torch
    return executors.by_kernel


def _of_targets(head: Head, settings: Settings) -> Named:
    known = {"target": head.target[:, None]}
    if (weights := head.class_weight) is not None:
        known["target_weight"] = weights[known["target"].clamp(0, len(weights) - 1)]
        if settings.smoothing:
            known["all_weights"] = weights.sum(dtype=settings.wide).view(1, 1)
    return known


def _described(
    head: Head, settings: Settings, wanted: Wanted, shard: Shard | None
) -> dry_run.Described:
    """The computations of both passes, found by making them on the meta device."""
    device, recorder = head.input.device, executors.Recorder()
    empty: Callable[..., Any] = functools.partial(torch.empty_strided, device="meta")
    head = Head(*(t if t is None else empty(t.shape, t.stride(), dtype=t.dtype) for t in head))  # type: ignore[arg-type]
    if shard is not None:
        shard = Shard(shard.classes, shard.widest, shard.first, shard.merge and dict)
    done = forward(head, settings, wanted, shard, recorder)
    backward(head, settings, wanted, done, done.results, shard, recorder)
    return dry_run.Described(list(recorder.computations.values()), device)
