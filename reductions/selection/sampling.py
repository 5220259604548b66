"""A draw from each row of logits, by the kernel or by torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truefold.kernelgen.errors import NoKernel
from truefold.kernelgen.ir import random, selection
from truefold.kernelgen.ir.computation import Computation, TensorSpec
from truefold.kernelgen.ir.formulas import Row
from truefold.reductions.eager import dry_run, eligibility, plan_cache
from truefold.reductions.eager.plan_cache import Runner

# Those of `selection.DRAW_SETTINGS` that are given, in that order. The temperature always is.
Settings = Mapping[str, Tensor | float]
# Where a draw's randomness comes from: a generator, torch's default one, or a seed already drawn.
Source = torch.Generator | Tensor | None

_SEED = TensorSpec((), (), torch.int64, aligned=False)
_FP32 = torch.finfo(torch.float32)


def run(logits: Tensor, settings: Settings, source: Source) -> Tensor:
    tensors = [logits]
    try:
        key: tuple[object, ...] = (describe, eligibility.tensor_key(logits), *settings)
        for value in settings.values():
            if isinstance(value, Tensor):
                tensors.append(value)
                key += (eligibility.tensor_key(value),)
            else:
                key += (value,)
        key += eligibility.circumstances()
        runner = plan_cache.recall(key, lambda: _planned(tensors, settings))
    except NoKernel as refusal:
        dry_run.report(refusal)
        return in_torch(logits, as_tensors(settings, logits.device), source)
    tensors.append(seed_from(source, logits.device))
    return runner(*map(Tensor.data_ptr, tensors))[0]


def seed_from(source: Source, device: torch.device) -> Tensor:
    """Drawn on the device, so that each replay of a CUDA graph has another."""
    if isinstance(source, Tensor):
        return source
    return torch.randint(2**63 - 1, (), device=device, **_keywords(source))


def as_tensors(settings: Settings, device: torch.device) -> dict[str, Tensor]:
    return {
        name: value
        if isinstance(value, Tensor)
        else torch.full((), value, dtype=selection.DRAW_SETTINGS[name], device=device)
        for name, value in settings.items()
    }


def describe(logits: Tensor, settings: Settings) -> Computation:
    """Its inputs are the logits, the settings that are tensors, and the seed."""
    *leading, _ = sizes = tuple(logits.shape)
    tensors = {name: v.expand(leading) for name, v in settings.items() if isinstance(v, Tensor)}
    inputs = [*map(TensorSpec.of, [logits, *tensors.values()]), _SEED]
    space = Computation("sample", sizes, (len(leading),), inputs)
    logit = space.load(0, logits.stride())
    loads = {name: space.load(n, (*tensors[name].stride(), 0)) for n, name in enumerate(tensors, 1)}
    given = {
        name: loads[name]
        if isinstance(value, Tensor)
        else space.number(value, selection.DRAW_SETTINGS[name])
        for name, value in settings.items()
    }
    seed, number = space.load(len(inputs) - 1, [0] * len(sizes)), Row(space, space.kept).position()
    row = Row(space, tuple(space.real(space.reduced)))
    space.store_rows(selection.drawn(row, logit, seed, number, given), torch.int64)
    return space


def in_torch(logits: Tensor, settings: Mapping[str, Tensor], source: Source) -> Tensor:
    """The kernel's distribution, though not its draws. Top-k and top-p sort here."""
    x, given = (
        logits.detach().double(),
        {name: v.detach()[..., None] for name, v in settings.items()},
    )
    peak, likeliest = x.max(-1, keepdim=True)
    temperature = given["temperature"].double().clamp(_FP32.tiny, 1 / _FP32.tiny)
    weights = ((x - peak) / temperature).exp()
    kept = weights
    if "top_k" in given or "top_p" in given:
        falling, order = x.sort(-1, descending=True)
        if "top_k" in given:
            k, size = given["top_k"].long(), x.shape[-1]
            last = torch.where((k > 0) & (k < size), k, size) - 1
            kept = kept.masked_fill(x < falling.gather(-1, last.expand(peak.shape)), 0)
        if "top_p" in given:
            upto, share = kept.gather(-1, order).cumsum(-1), given["top_p"]
            inside = (upto[..., :-1] < share * upto[..., -1:]) | (share >= 1)
            kept = kept.masked_fill(x < falling.gather(-1, inside.sum(-1, keepdim=True)), 0)
    if "min_p" in given:
        kept = kept.masked_fill(weights < given["min_p"].clamp(max=1), 0)
    upto = kept.cumsum(-1)
    point = _uniform(peak, source) * upto[..., -1:]
    token = ((upto > point) & (kept > 0)).to(torch.uint8).argmax(-1, keepdim=True)
    drawing = (given["temperature"] > 0) & (peak.abs() < math.inf)
    return torch.where(drawing, token, likeliest).squeeze(-1)


def _uniform(like: Tensor, source: Source) -> Tensor:
    if not isinstance(source, Tensor):
        return torch.rand(like.shape, dtype=like.dtype, device=like.device, **_keywords(source))
    upper, lower = random.uniform(source, (2, *like.shape)).double()
    return upper + lower * 2.0**-24  # type: ignore[no-any-return]


def _keywords(generator: torch.Generator | None) -> dict[str, Any]:
    return {} if generator is None else {"generator": generator}  # Dynamo traces no generator.


def _planned(tensors: list[Tensor], settings: Settings) -> Runner:
    device, logits = eligibility.admit(tensors), tensors[0]
    if logits.dtype not in selection.DRAW_TYPES:
        raise NoKernel(f"there is no kernel for logits of {logits.dtype}")
    if logits.shape[-1] > selection.MAX_CLASSES:
        raise NoKernel(f"the kernel takes rows of up to {selection.MAX_CLASSES}")
    return plan_cache.prepare([describe(logits, settings)], device)[0]
