"""Attention over a static cache, plugged in through transformers' attention interface."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

NAME = "truefold"

# Whether a query attends to a key, from the indices (row, head, query, key), which broadcast.
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Attention(Protocol):
    """What stands in for a model's attention during one forward pass."""

    def mask(self, function: MaskFunction, use_vmap: bool) -> Tensor: ...

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        """From [batch, heads, length, width] each, to [batch, length, heads, width]."""


_current: contextvars.ContextVar[Attention] = contextvars.ContextVar("attention")


def run(model: nn.Module, attention: Attention, tokens: Tensor, positions: Tensor | None) -> Tensor:
    """The last token's logits, [batch, vocabulary]."""
    previous = _current.set(attention)
    try:
        # With no mask, transformers would take each jump in the positions for a packed sequence.
        outputs = model(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=torch.ones_like(tokens, dtype=torch.bool),
            use_cache=False,
            logits_to_keep=1,
            return_dict=True,
        )
    finally:
        _current.reset(previous)
    logits: Tensor = outputs.logits[:, -1]
    return logits


def _mask(*, mask_function: MaskFunction, use_vmap: bool = False, **_: Any) -> Tensor:
    return _current.get().mask(mask_function, use_vmap)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    return _current.get().attend(query, key, value, attention_mask, options), None


transformers.AttentionInterface.register(NAME, _attend)
transformers.AttentionMaskInterface.register(NAME, _mask)


def evaluate_mask(function: MaskFunction, positions: Tensor, length: int) -> Tensor:
    """Which of `length` keys the tokens at `positions` see: [batch, 1, tokens, length]."""
    rows, heads, keys = (
        torch.arange(count, device=positions.device) for count in (positions.shape[0], 1, length)
    )
    return function(rows.view(-1, 1, 1, 1), heads, positions[:, None, :, None], keys)


class LayerCache(nn.Module):
    """One layer's keys and values, [max_batch, max_length, heads, width]."""

    keys: Tensor
    values: Tensor

    def __init__(self, k: Tensor, v: Tensor, max_batch: int, max_length: int) -> None:
        super().__init__()
        for name, like in (("keys", k), ("values", v)):
            empty = like.new_zeros(max_batch, max_length, like.shape[1], like.shape[3])
            self.register_buffer(name, empty, persistent=False)


class CachedAttention:
    """Stores each layer's keys and values at `positions`, and attends to all that is stored."""

    def __init__(self, caches: Sequence[LayerCache], positions: Tensor, one_token: bool) -> None:
        self._caches, self._length = iter(caches), caches[0].keys.shape[1]
        self._positions, self._one_token = positions, one_token
        self._rows = torch.arange(positions.shape[0], device=positions.device)[:, None]

    def mask(self, function: MaskFunction, use_vmap: bool) -> Tensor:
        return evaluate_mask(function, self._positions, self._length)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        cache = next(self._caches)
        k, v = self._store(cache.keys, k), self._store(cache.values, v)
        groups = q.shape[1] // k.shape[1]
        if groups > 1 and not self._one_token:
            # Given both a mask and grouped heads, torch may fall to its unfused attention.
            k, v = (x[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (k, v))
        scale, softcap, sinks = map(options.get, ("scaling", "softcap", "s_aux"))
        if softcap is not None or sinks is not None:
            return _written_out(q, k, v, mask, scale, softcap, sinks).transpose(1, 2).contiguous()
        grouped = q.shape[1] != k.shape[1]
        mixed = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=grouped)
        return mixed.transpose(1, 2).contiguous()

    def _store(self, stored: Tensor, new: Tensor) -> Tensor:
        stored[self._rows, self._positions] = new.transpose(1, 2)
        return stored[: new.shape[0]].transpose(1, 2)


def _written_out(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention with what torch's operator lacks: capped scores, or a sink for each head."""
    (batch, heads, length, width), shared = q.shape, k.shape[1]
    # The heads that share keys become rows of one product, so the cache is not copied.
    scores = (q.reshape(batch, shared, -1, width) @ k.mT).view(batch, heads, length, -1)
    scores = scores * (width**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.float().masked_fill(~mask, -math.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * torch.sigmoid(scores.logsumexp(-1, True) - sinks.view(-1, 1, 1))
    mixed = weights.to(v.dtype).view(batch, shared, -1, k.shape[2]) @ v
    return mixed.view(batch, heads, length, -1)
