"""The models of the backends' benchmarks: real architectures, with random weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim

VOCABULARY = 30_000  # Ids below this suit every model.


class Logits(torch.nn.Module):
    """A transformers model as a function of one tensor, so that no loader needs its classes."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> Any:
        return self.model(x)[0]


def _transformers(model: str, config: str, **options: Any) -> Callable[[], torch.nn.Module]:
    def build() -> torch.nn.Module:
        import transformers

        return Logits(getattr(transformers, model)(getattr(transformers, config)(**options)))

    return build


def _perceptron() -> torch.nn.Module:
    layers = [torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(64, 10))


_MODELS = {
    "perceptron": _perceptron,
    "distilgpt2": _transformers("GPT2LMHeadModel", "GPT2Config", n_layer=6, use_cache=False),
    "minilm": _transformers(
        "BertModel", "BertConfig", hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    ),
    "resnet50": _transformers("ResNetForImageClassification", "ResNetConfig", num_labels=1000),
    "gpt2": _transformers("GPT2LMHeadModel", "GPT2Config", use_cache=False),
    "bert": _transformers("BertModel", "BertConfig"),
    # 155 million parameters, with grouped-query attention.
    "llama": _transformers(
        "LlamaForCausalLM",
        "LlamaConfig",
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    ),
}


def build(name: str) -> torch.nn.Module:
    """The same weights each time."""
    torch.manual_seed(0)
    return _MODELS[name]().eval().requires_grad_(False)


def build_on_gpu(name: str) -> torch.nn.Module:
    """In bf16. Drawing the weights there is much quicker."""
    with torch.device("cuda"):
        return build(name).bfloat16()


def example(name: str, batch: int, seq: int) -> torch.Tensor:
    """An input. Only language models have a `seq`."""
    generator = torch.Generator().manual_seed(batch * seq)
    shape = {"perceptron": (batch, 64), "resnet50": (batch, 3, 224, 224)}.get(name)
    if shape:
        return torch.randn(shape, generator=generator, device="cpu")
    return torch.randint(VOCABULARY, (batch, seq), generator=generator, device="cpu")


def export(model: torch.nn.Module, x: torch.Tensor) -> torch.export.ExportedProgram:
    """The model for up to 32 sequences of up to 512 tokens, or up to 32 other inputs."""
    dims = {0: Dim("batch", min=1, max=32)}
    if not x.is_floating_point():
        dims[1] = Dim("seq", min=1, max=512)
    # torch 2.11 cannot prove a condition of Llama's on the sequence, though it always holds.
    return torch.export.export(
        model, (x,), dynamic_shapes=[dims], prefer_deferred_runtime_asserts_over_guards=True
    )
