"""Whole training steps of real architectures under torch.compile."""

import copy

import pytest
import torch

from tests.backends import architectures
from tests.backends.compiling import compiled, fused, left, notes
from truefold import backends

pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected a call to a")

_LIBRARIES = ("addmm", "convolution", "convolution_backward", "mm", "_grouped_mm")
_OURS = ("cast_all", "draw_seeds", "increment_all", "require_in_range", "update_all")
_LANGUAGE = {"truefold::head", "embedding_dense_backward"}
_ROUTING = ("empty_like", "histc", "index_put", "scatter", "sort")
# Beyond products, attention and our own steps.
LEFT_TO_ATEN = {
    "LlamaForCausalLM": _LANGUAGE,
    "GPT2LMHeadModel": _LANGUAGE,
    "BertForMaskedLM": _LANGUAGE,
    "MixtralForCausalLM": {*_LANGUAGE, *_ROUTING},
    "ViTForImageClassification": set(),
    "ResNetForImageClassification": set(),
}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def loss_of(model, batch, autocast=False):
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        return model(**batch).loss


def gradients(function, model, *args):
    function(model, *args).backward()
    return torch.cat([each.grad.flatten().float() for each in model.parameters()])


@pytest.mark.parametrize("name", architectures.NAMES)
def test_what_stays_in_aten_and_how_close_the_gradients_are(kernel_device, name):
    exact = architectures.build(name, kernel_device, num_hidden_layers=1)
    batch, autocast = architectures.batch(name, kernel_device), "Causal" not in name
    eager, ours = (copy.deepcopy(exact).to(None if autocast else torch.bfloat16) for _ in range(2))
    fast = compiled(loss_of, fullgraph=True)
    truth = gradients(loss_of, exact, batch)
    theirs = (gradients(loss_of, eager, batch, autocast) - truth).norm()
    assert (gradients(fast, ours, batch, autocast) - truth).norm() <= 2 * theirs
    torch.testing.assert_close(
        dict(ours.named_buffers()), dict(eager.named_buffers()), rtol=0.02, atol=0.01
    )

    found = backends.explain(fast, ours, batch, autocast)
    rows = (row for graph in found.graphs for row in graph.left if "one small step" not in row.why)
    others = {row.operation for row in rows if "attention" not in row.operation}
    assert others - {*_LIBRARIES, *_OURS} == LEFT_TO_ATEN[name]


_WIDE = {"num_hidden_layers": 2, "hidden_size": 768, "num_attention_heads": 12, "vocab_size": 30522}
_WIDE |= {"intermediate_size": 3072, "num_key_value_heads": 4, "image_size": 224, "patch_size": 16}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
REAL_WIDTHS = {
    **dict.fromkeys(architectures.NAMES, _WIDE),
    "ResNetForImageClassification": {
        "embedding_size": 64,
        "hidden_sizes": [256, 512],
        "depths": [2, 1],
    },
    "Gemma2ForCausalLM": _WIDE | {"head_dim": 128},
    "Phi3ForCausalLM": _WIDE | {"pad_token_id": 0, "eos_token_id": 0},
    "Qwen3MoeForCausalLM": _WIDE | _EXPERTS,
    "T5ForConditionalGeneration": {"num_layers": 1, "decoder_start_token_id": 0},
    "ConvNextForImageClassification": {"depths": [1] * 4, "layer_scale_init_value": 1.0},
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL_WIDTHS)
def test_gradients_at_real_widths_with_and_without_cuda_graphs(kernel_device, name):
    exact = architectures.build(name, kernel_device, **REAL_WIDTHS[name])
    batch, autocast = architectures.batch(name, kernel_device, 8, 224), "Causal" not in name
    eager, ours = (copy.deepcopy(exact).to(None if autocast else torch.bfloat16) for _ in range(2))
    fast = compiled(loss_of, mode="reduce-overhead")
    truth = gradients(loss_of, exact, batch)
    theirs = (gradients(loss_of, eager, batch, autocast) - truth).norm()
    for _ in range(4):  # An ordinary call, the recording, and replays.
        ours.zero_grad()
        assert (gradients(fast, ours, batch, autocast) - truth).norm() <= 2 * theirs
    found = backends.explain(fast, ours, batch, autocast)
    assert fused(found) and "without CUDA graphs" not in notes(found)


def test_a_checkpointed_model_trains_at_any_length(kernel_device, monkeypatch):
    # Where the `kernels` package is installed, each layer sets a variable of that package's.
    option = "skip_fwd_side_effects_in_bwd_under_checkpoint"
    monkeypatch.setattr(torch._dynamo.config, option, True)
    name = "LlamaForCausalLM"
    model = architectures.build(name, kernel_device, num_hidden_layers=1, use_cache=False)
    eager = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    fast = compiled(loss_of, dynamic=True, fullgraph=True)
    for length, stance in ((5, "default"), (7, "fail_on_recompile")):
        batch = architectures.batch(name, kernel_device, length=length)
        with torch.compiler.set_stance(stance):
            got = gradients(fast, model, batch)
        torch.testing.assert_close(got, gradients(loss_of, eager, batch), rtol=1e-3, atol=1e-4)
    found = backends.explain(fast, model, batch)
    assert "checked at each new size" in notes(found) and "truefold::head" in left(found)
    assert sum("silu" in each for each in fused(found)) >= 2


def test_the_loss_follows_eagers_curve(kernel_device):
    name, curves = "GPT2LMHeadModel", []
    # From a rate of 0.01 a long run can turn chaotic: an ulp in eager's weights grows to 6%.
    steps, rate = (200, 0.002) if kernel_device.type == "cuda" else (6, 0.05)
    torch.manual_seed(0)
    batches = [architectures.batch(name, kernel_device, length=4) for _ in range(2)]
    for function in (loss_of, compiled(loss_of, fullgraph=True)):
        model = architectures.build(name, kernel_device, num_hidden_layers=1)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=rate), []
        for step in range(steps):
            optimizer.zero_grad()
            losses.append(function(model, batches[step % 2]))
            losses[-1].backward()
            optimizer.step()
        curves.append(torch.stack(losses).detach())
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
    assert curves[1][-2] < 0.95 * curves[1][0]
