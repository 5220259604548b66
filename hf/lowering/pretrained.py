"""What comes with a model's weights: its tokenizer, chat template and stop tokens."""

from __future__ import annotations

import os
from typing import Any

import torch
import transformers

from truefold.hf.lowering.probe import UnsupportedModelError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


def load_pretrained(
    name: str | os.PathLike[str], dtype: torch.dtype | None = None
) -> tuple[Any, Any]:
    """A causal language model and its tokenizer, by name on the hub or from a folder.

    No code that comes with the model is run. The tokenizer is None if a folder has none.

    Args:
        dtype: By default, the one that the model was saved in.
    """
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedModelError(
            f"{name} cannot be lowered: a {config.model_type} model is not a causal language model"
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype or "auto", trust_remote_code=False
    )
    if os.path.isdir(name) and set(os.listdir(name)).isdisjoint(_TOKENIZER_FILES):
        return model, None
    return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def generation_metadata(model: Any, tokenizer: Any, max_length: int) -> dict[str, Any]:
    """What `backends.generate` needs beside the methods."""
    stops = model.generation_config.eos_token_id
    if stops is None:
        stops = getattr(tokenizer, "eos_token_id", None)
    stops = [] if stops is None else [stops] if isinstance(stops, int) else stops
    vocab_size = model.get_input_embeddings().weight.shape[0]
    metadata = {
        "max_length": max_length,
        "vocab_size": vocab_size,
        "stop_tokens": [token for token in stops if token < vocab_size],
    }
    if tokenizer is None:
        return metadata
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UnsupportedModelError(
            f"a {type(tokenizer).__name__} cannot be stored, as it is not backed by the "
            "tokenizers library; pass tokenizer=None, and generate from token ids"
        )
    return metadata | {
        "tokenizer": tokenizer.backend_tokenizer.to_str().encode(),
        "chat_template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
        "template_variables": dict(tokenizer.special_tokens_map),
    }
