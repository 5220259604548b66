"""A caller's prompts, in any of their forms, as rows of token ids that fit."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from truefold.backends.runtime.errors import InputError, brief
from truefold.backends.runtime.generation import text
from truefold.backends.runtime.generation.decoder import Config


def as_batch(given: Any) -> list[Any]:
    """A list of prompts, from one or from several."""
    given = _plain(given)
    if isinstance(given, str):
        return [given]
    if not isinstance(given, Sequence) or isinstance(given, bytes):
        raise TypeError(
            f"a prompt is token ids, text or a list of messages, got {type(given).__name__}"
        )
    items = list(map(_plain, given))
    return items if items and all(isinstance(item, Sequence) for item in items) else [items]


def is_text(prompt: Sequence[Any]) -> bool:
    return isinstance(prompt, str) or any(isinstance(item, Mapping) for item in prompt[:1])


def to_ids(prompt: Any, name: str, config: Config, new_tokens: int) -> list[int]:
    """The ids of the prompt called `name`, which must leave room for `new_tokens`."""
    ids = text.encode(prompt, config) if is_text(prompt) else token_ids(prompt, name, config)
    if not ids:
        raise InputError(f"{name} is empty, and the model needs a token to start from")
    if len(ids) + new_tokens > config.max_length:
        raise InputError(
            f"{name} does not fit: its {len(ids)} tokens and {new_tokens} more to generate are "
            f"over the {config.max_length} that the module was lowered for (max_length)"
        )
    return ids


def token_ids(values: Any, name: str, config: Config) -> list[int]:
    try:
        ids = list(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must be integer token ids, got {brief(values)}") from None
    # On a GPU, an embedding's own check would leave the process unable to use it.
    limit = config.vocab_size or 1 << 31
    if strays := [each for each in ids if not 0 <= each < limit]:
        raise InputError(f"{name} has the token {strays[0]}, and ids run from 0 to {limit - 1}")
    return ids


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value  # A tensor or an array.
