"""Top-k and sampling as torch operators, for compiled graphs. Importing this registers them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truefold.kernelgen.ir.selection import DRAW_SETTINGS
from truefold.reductions.selection import sampling, top_k
from truefold.reductions.transforms.registration import register, wants_kernels


def traced_topk(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    run: Any = torch.ops.truefold.topk if wants_kernels(x) else top_k.in_torch
    values, indices = run(x, k, dim, largest)
    return values, indices


def traced_sample(logits: Tensor, settings: sampling.Settings, source: sampling.Source) -> Tensor:
    given = sampling.as_tensors(settings, logits.device)
    if not wants_kernels(logits):
        return sampling.in_torch(logits, given, source)
    seed = sampling.seed_from(source, logits.device)
    detached = [given[name].detach() if name in given else None for name in DRAW_SETTINGS]
    token: Tensor = torch.ops.truefold.sample(logits.detach(), seed, *detached)
    return token


def _topk(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, ...]:
    return tuple(each.contiguous() for each in top_k.run(x.detach(), k, dim, largest))


def _topk_fake(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    sizes = (*x.shape[:dim], k, *x.shape[dim + 1 :])
    return x.new_empty(sizes), x.new_empty(sizes, dtype=torch.int64)


def _topk_setup(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.sizes, ctx.dim = inputs[0].shape, inputs[2]
    ctx.save_for_backward(output[1])


def _topk_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return top_k.gradient(grad, ctx.saved_tensors[0], ctx.sizes, ctx.dim), None, None, None


def _sample(logits: Tensor, seed: Tensor, *given: Tensor | None) -> Tensor:
    settings = {name: v for name, v in zip(DRAW_SETTINGS, given, strict=True) if v is not None}
    return sampling.run(logits, settings, seed).contiguous()


def _sample_fake(logits: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


register(
    "topk",
    "(Tensor x, SymInt k, int dim, bool largest) -> (Tensor, Tensor)",
    *(_topk, _topk_fake, _topk_setup, _topk_backward),
)
register(
    "sample",
    "(Tensor logits, Tensor seed, Tensor temperature, Tensor? top_k, Tensor? top_p, Tensor? min_p)"
    " -> Tensor",
    *(_sample, _sample_fake),
)
