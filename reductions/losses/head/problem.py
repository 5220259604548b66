"""What a call to the head consists of, and its meaning in torch's own operations."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from truefold.kernelgen.ir.expression import COMPUTE_TYPES


class Head(NamedTuple):
    """The tensors of a call, for N tokens of width D, and V classes."""

    input: Tensor  # [N, D]
    weight: Tensor  # [V, D]
    bias: Tensor | None  # [V]
    target: Tensor  # [N]
    class_weight: Tensor | None  # [V]


class Wanted(NamedTuple):
    """Some of the three gradients."""

    input: bool = False
    weight: bool = False
    bias: bool = False


class Settings(NamedTuple):
    """All of a call but its tensors.

    Attributes:
        dtype: The type of the products' operands, and so of the logits.
        softcap: 0 for none.
        entropy: Whether each token's entropy is a second result.
    """

    dtype: torch.dtype
    max_scratch_bytes: int
    reduction: str
    ignore_index: int = -100
    smoothing: float = 0.0
    z_loss: float = 0.0
    softcap: float = 0.0
    temperature: float = 1.0
    entropy: bool = False

    @property
    def wide(self) -> torch.dtype:
        """The type of the results, and of every sum."""
        return COMPUTE_TYPES.get(self.dtype, self.dtype)


def wanted_of(head: Head) -> Wanted:
    """The gradients that autograd may come to ask for."""
    enabled = torch.is_grad_enabled()
    return Wanted(*[enabled and each is not None and each.requires_grad for each in head[:3]])


def in_torch(head: Head, settings: Settings) -> list[Tensor]:
    """The results, from all the logits at once, under autograd.

    This also takes what only torch's signature has: probabilities as targets, and a weight of
    [V, d1, ..., dk, D].
    """
    x, weight, bias, target, class_weight = head
    flat_bias = None if bias is None else bias.flatten()
    logits = F.linear(x, weight.flatten(0, -2), flat_bias).unflatten(-1, weight.shape[:-1])
    logits = logits.to(settings.wide)
    if settings.softcap:
        logits = settings.softcap * (logits / settings.softcap).tanh()
    if settings.temperature != 1:
        logits = logits / settings.temperature
    loss = F.cross_entropy(
        logits,
        target,
        None if class_weight is None else class_weight.to(logits.dtype),
        ignore_index=settings.ignore_index,
        reduction=settings.reduction,
        label_smoothing=settings.smoothing,
    )
    if not (settings.z_loss or settings.entropy):
        return [loss]
    log_sum = logits.logsumexp(1)
    counted = (
        torch.ones_like(log_sum, dtype=torch.bool)
        if target.is_floating_point()
        else target != settings.ignore_index
    )
    if settings.entropy:
        log_probs = logits.log_softmax(1).clamp(min=torch.finfo(logits.dtype).min)
        probs = log_probs.exp()
        return [loss, -(probs * log_probs.where(probs != 0, 0)).sum(1).where(counted, 0)]
    penalty = settings.z_loss * log_sum.square().where(counted, 0)
    if settings.reduction == "none":
        return [loss + penalty]
    return [loss + penalty.sum() / (counted.sum() if settings.reduction == "mean" else 1)]
