"""transformers' own architectures, tiny and with random weights."""

import pytest
import torch

from tests.backends.decoders import byte_tokenizer

transformers = pytest.importorskip("transformers", reason="needs transformers")

VOCABULARY = 40
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_OPTIONS = {
    "bert": {
        "intermediate_size": 48,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    },
    "gemma2": _GATED | _WINDOWS | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": _GATED | _WINDOWS,
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gpt_oss": _GATED | _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": _GATED | {"logits_scaling": 4.0},
    "qwen3_moe": _GATED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": _GATED | {"sliding_window": 4},
    "mixtral": _GATED | {"num_local_experts": 4},
}


def tiny(kind, auto="AutoModelForCausalLM", seed=0, **options):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        kind, **_SIZES | _OPTIONS.get(kind, _GATED) | options
    )
    written_out = {"attn_implementation": "eager"} if kind in ("gemma2", "gpt_oss") else {}
    return getattr(transformers, auto).from_config(config, **written_out)


def tokens(batch, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (batch, length), generator=generator)


def save_with_tokenizer(folder):
    """Gives the Llama and the tokenizer of bytes that it saves."""
    from tokenizers import Tokenizer

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_buffer(byte_tokenizer()),
        eos_token="<end>",
        pad_token="<end>",
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    model = tiny("llama", vocab_size=260, num_hidden_layers=1, eos_token_id=256).eval()
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return model, tokenizer
