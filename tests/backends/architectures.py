"""Tiny models of transformers' own classes, with no dropout, each with a batch that has labels."""

import pytest
import torch

_TEXT = {"vocab_size": 99, "num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4}
_DECODER = {**_TEXT, "intermediate_size": 48, "num_key_value_heads": 2}
_CONFIGS = {
    "LlamaForCausalLM": {**_DECODER, "tie_word_embeddings": True},
    "GPT2LMHeadModel": {**_TEXT, "bos_token_id": 0, "eos_token_id": 0},
    "BertForMaskedLM": {**_TEXT, "intermediate_size": 48},
    "MixtralForCausalLM": {**_DECODER, "num_local_experts": 4},
    "ViTForImageClassification": {
        **_TEXT,
        "intermediate_size": 48,
        "image_size": 16,
        "patch_size": 8,
    },
    "ResNetForImageClassification": {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]},
}
NAMES = list(_CONFIGS)


def build(name, device, **changes):
    transformers = pytest.importorskip("transformers", reason="the models are transformers'")
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    config = cls.config_class(**_CONFIGS.get(name, {}) | changes)
    chances = ("pdrop", "dropout_prob", "dropout_rate", "drop_path_rate")
    config.update({key: 0.0 for key in config.to_dict() if key.endswith(chances)})
    config.problem_type = "single_label_classification"  # Else the first call sets it.
    model = cls(config).to(device).train()
    if name == "GPT2LMHeadModel":
        model.loss_type = "ForCausalLM"  # Else it logs a warning, which breaks the graph.
    return model


def batch(name, device, rows=3, length=None):
    """`length` counts the tokens of a row, or the pixels of an image's side."""
    if "Image" in name:
        pixels = torch.randn(rows, 3, length or 16, length or 16, device=device)
        return {"pixel_values": pixels, "labels": torch.randint(2, (rows,), device=device)}
    tokens = torch.randint(99, (rows, length or 6), device=device)
    return {"input_ids": tokens, "labels": tokens.clone()}
