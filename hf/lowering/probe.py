"""Whether a cache of keys and values is all that a model needs to go on, and what it holds."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch
from torch import Tensor

from truefold.hf.lowering import attention

# The tensors beside q, k, v and the mask that attention is given, and that we honour or supply.
_KNOWN_TENSORS = {"cache_position", "position_ids", "s_aux"}
_TOKENS = 3


class UnsupportedModelError(ValueError):
    """`lower` cannot make a decoder of the model. The message says what is missing."""

    __module__ = "truefold.hf"


def check(model: Any, max_length: int) -> None:
    """Raises for what the model's class and configuration rule out."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        raise unsupported(model, "it is an encoder-decoder, and no cache holds an encoder's output")
    if not model.can_generate():
        raise unsupported(model, "it has no causal head; load it with AutoModelForCausalLM")
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise unsupported(model, "it takes no position_ids, so it cannot be told where a token is")
    limits = {"rotary frequencies": _fixed_rotary_length(config)}
    if getattr(config, "attn_temperature_tuning", False):  # It is read off transformers' cache.
        limits["attention temperature"] = config.floor_scale - 1
    for what, limit in limits.items():
        if max_length > limit:
            raise unsupported(model, f"its {what} would change; pass max_length={limit} or less")


def _fixed_rotary_length(config: Any) -> float:
    given = getattr(config, "rope_parameters", None) or {}
    kinds = [given, *(each for each in given.values() if isinstance(each, dict))]
    lengths = (
        each.get("original_max_position_embeddings", config.max_position_embeddings)
        for each in kinds
        if each.get("rope_type") in ("dynamic", "longrope")
    )
    return min(lengths, default=math.inf)


def cached_tensors(model: Any) -> list[tuple[Tensor, Tensor]]:
    """An example of each attention layer's keys and values, from a pass over a few tokens.

    The first token's embedding is NaN and attention gives zeros. So if anything of the last token
    is NaN, tokens meet somewhere else, as in a convolution or a recurrence.
    """
    probe, unplaced = _Probe(model), _Probe(model)
    positions = torch.arange(_TOKENS, device=model.device)[None]
    tokens = torch.zeros_like(positions)

    def poison(module: object, args: object, embedded: Tensor) -> Tensor:
        return embedded.index_fill(1, positions[0, :1], math.nan)

    with torch.no_grad(), model.get_input_embeddings().register_forward_hook(poison):
        logits = attention.run(model, probe, tokens, positions)
        attention.run(model, unplaced, tokens, None)
    if not probe.seen:
        raise unsupported(model, "its attention does not use transformers' AttentionInterface")
    if logits.isnan().any() or any(x[:, :, -1].isnan().any() for qkv in probe.seen for x in qkv):
        raise unsupported(
            model, "it has recurrent or convolutional state, and only keys and values are cached"
        )
    if not torch.equal(*(each.seen[0][1][:, :, -1] for each in (probe, unplaced))):
        raise unsupported(model, "its positions do not count from 0")
    return [(k, v) for _, k, v in probe.seen]


class _Probe:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.seen: list[tuple[Tensor, Tensor, Tensor]] = []

    def mask(self, function: attention.MaskFunction, use_vmap: bool) -> Tensor:
        if use_vmap:
            raise unsupported(self._model, "its mask is a function that cannot be exported")
        positions = torch.arange(_TOKENS, device=self._model.device)[None]
        return attention.evaluate_mask(function, positions, _TOKENS)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
        tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
        if unknown := sorted(tensors - _KNOWN_TENSORS):
            raise unsupported(self._model, f"its attention also takes {', '.join(unknown)}")
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or k.shape[2] != _TOKENS:
            raise unsupported(self._model, "it makes its own attention mask, or adds keys")
        if mask.expand(-1, -1, _TOKENS, _TOKENS).triu(1).any():
            raise unsupported(self._model, "its attention is not causal")
        self.seen.append((q, k, v))
        return q.new_zeros(1, _TOKENS, q.shape[1], v.shape[3])


def unsupported(model: Any, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{type(model).__name__} cannot be lowered: {reason}")
