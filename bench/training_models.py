"""The models that bench/training_step.py trains: transformers' own, with random weights."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import torch


class Case(NamedTuple):
    """A model's class and its config, and the batch's size and length, or its images' side.

    With `autocast` the weights are fp32, and without it bf16.
    """

    architecture: str
    config: dict[str, Any]
    batch: int
    length: int
    autocast: bool

    def toy(self) -> Case:
        small = {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "vocab_size": 99,
        }
        small |= {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = self.config | small | {"image_size": 32, "hidden_sizes": [16], "depths": [1]}
        return self._replace(config=config, batch=2, length=32 if self.takes_images else 4)

    @property
    def takes_images(self) -> bool:
        return "Image" in self.architecture

    def model(self, device: str) -> Any:
        cls = getattr(importlib.import_module("transformers"), self.architecture)
        torch.manual_seed(0)
        with torch.device(device):
            model = cls(cls.config_class(**self.config))
        if self.architecture == "GPT2LMHeadModel":
            model.loss_type = "ForCausalLM"  # Else it logs a warning, which breaks any graph.
        # Else the first call sets it, and any compiler starts again in the second.
        model.config.problem_type = "single_label_classification"
        return model.train().to(torch.float32 if self.autocast else torch.bfloat16)

    def inputs(self, config: Any, device: str) -> dict[str, torch.Tensor]:
        torch.manual_seed(1)
        if self.takes_images:
            pixels = torch.randn(self.batch, 3, self.length, self.length, device=device)
            labels = torch.randint(config.num_labels, (self.batch,), device=device)
            return {"pixel_values": pixels, "labels": labels}
        tokens = torch.randint(config.vocab_size, (self.batch, self.length), device=device)
        return {"input_ids": tokens, "labels": tokens.clone()}


def _decoder(width: int, inner: int, heads: int, vocabulary: int, **more: Any) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "num_hidden_layers": 8,
        "vocab_size": vocabulary,
        "use_cache": False,
        **more,
    }


CASES = {
    # Llama 3.2 1B's width, and half of its depth.
    "Llama": Case(
        "LlamaForCausalLM",
        _decoder(2048, 8192, 32, 128256, tie_word_embeddings=True),
        2,
        2048,
        False,
    ),
    "BERT": Case("BertForMaskedLM", {}, 32, 256, True),
    "GPT-2": Case("GPT2LMHeadModel", {"use_cache": False}, 8, 1024, True),
    "ViT": Case("ViTForImageClassification", {"num_labels": 1000}, 64, 224, True),
    # Eight experts, of which each token takes two.
    "Mixtral": Case("MixtralForCausalLM", _decoder(1024, 2048, 16, 32000), 4, 2048, False),
    "ResNet-50": Case("ResNetForImageClassification", {"num_labels": 1000}, 64, 224, True),
}
