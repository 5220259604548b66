"""`hf.lower` gives transformers' logits at every step, or says what a model lacks."""

import json
import types

import pytest
import torch

from tests.hf.models import save_with_tokenizer, tiny, tokens
from truefold import backends, hf
from truefold.cli.main import main
from truefold.hf.lowering.lower import _Decoder

FAMILIES = ["llama", "qwen3", "gemma2", "gemma3_text", "mistral", "gpt2", "mixtral", "gpt_oss"]


def stepped(lowered, ids, prompt):
    """The logits after the first `prompt` tokens, and after each later one."""
    positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    steps = [lowered.prefill(ids[:, :prompt], positions[:, :prompt])]
    steps += map(lowered.decode, ids[:, prompt:].split(1, 1), positions[:, prompt:].split(1, 1))
    return torch.stack(steps, 1)


def expected(model, ids, prompt):
    with torch.no_grad():
        return model.eval()(ids).logits[:, prompt - 1 :]


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "mistral", "gpt2", "mixtral"])
def test_each_family_follows_eager_past_its_window(family):
    layers = {} if family == "gemma2" else {"num_hidden_layers": 1}
    model, ids = tiny(family, **layers), tokens(1, 16)
    lowered = hf.lower(model, backend="reference", max_length=16)
    assert model.training
    torch.testing.assert_close(stepped(lowered, ids, 6), expected(model, ids, 6), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "qwen2", "qwen3_moe", "gemma"])
def test_the_cache_serves_more_families_before_any_export(family):
    model, ids = tiny(family), tokens(2, 12)
    decoder = _Decoder(model, max_batch=3, max_length=16)
    with torch.no_grad():
        got = stepped(types.SimpleNamespace(prefill=decoder, decode=decoder), ids, 6)
    torch.testing.assert_close(got, expected(model, ids, 6), atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_family_follows_eager_on_the_gpu(family, dtype):
    model, ids = tiny(family).cuda(), tokens(2, 64).cuda()
    exact = expected(model, ids, 9)
    error = (expected(model.to(dtype), ids, 9) - exact).abs().mean()
    got = stepped(hf.lower(model, max_batch=2), ids, 9)
    assert (got - exact).abs().mean() <= 2 * error + 1e-5


def test_on_kernels(kernel_device):
    model, ids = tiny("llama", num_hidden_layers=1).to(kernel_device), tokens(1, 6)
    lowered, ids = hf.lower(model, max_length=8), ids.to(kernel_device)
    assert list(lowered.method_compile_spec) == ["prefill", "decode", "sample"]
    assert all(method["slots"] for method in lowered.processed_module["methods"].values())
    torch.testing.assert_close(stepped(lowered, ids, 4), expected(model, ids, 4), atol=1e-4, rtol=0)


def test_unequal_prompts_new_weights_and_a_file_with_no_cache(tmp_path):
    options = {"tie_word_embeddings": True, "max_position_embeddings": 4096, "eos_token_id": None}
    lowered = hf.lower(tiny("llama", **options), None, "reference", max_batch=3, max_length=9999)
    assert lowered.metadata["generation"]["max_length"] == 4096
    model = tiny("llama", seed=1, **options).eval()
    lowered.load_state_dict(model.state_dict())
    lowered.save(tmp_path / "m.tfold")
    assert (tmp_path / "m.tfold").stat().st_size < lowered.state_dict()["cache.0.keys"].nbytes / 4

    prompts, loaded = [tokens(1, n, n) for n in (7, 1, 3)], backends.load(tmp_path / "m.tfold")
    greedy = [model.generate(p, max_new_tokens=5)[0, p.shape[1] :].tolist() for p in prompts]
    for count in (1, 3):
        rows = [prompt[0] for prompt in prompts[:count]]
        assert backends.generate(loaded, rows, 5).tokens() == greedy[:count]


def truefold(*words):
    with pytest.raises(SystemExit) as stopped:
        main(["truefold", *words])
    assert not stopped.value.code


def test_from_a_folder_to_a_chat_in_two_commands(tmp_path, capsys):
    model, tokenizer = save_with_tokenizer(tmp_path / "model")
    file = str(tmp_path / "chat.tfold")
    truefold("lower", f"hf:{tmp_path / 'model'}", "-o", file, "--backend", "reference")
    capsys.readouterr()
    truefold("generate", file, "--chat", "né {{ 1 }}", "--max-new-tokens", "6", "--json")
    (result,) = json.loads(capsys.readouterr().out)["results"]
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "né {{ 1 }}"}])["input_ids"]
    greedy = model.generate(torch.tensor([prompt]), max_new_tokens=6)[0, len(prompt) :]
    assert (result["prompt_tokens"], result["tokens"]) == (len(prompt), greedy.tolist())


DYNAMIC = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32}
DYNAMIC |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 2.0}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: tiny("t5", "AutoModelForSeq2SeqLM", d_ff=8), "T5.*an encoder-decoder"),
        (lambda: tiny("llama", "AutoModel"), "no causal head"),
        (lambda: tiny("mamba"), "takes no position_ids"),
        (lambda: tiny("lfm2", layer_types=["conv", "full_attention"]), "convolutional state"),
        (lambda: tiny("openai-gpt"), "does not use transformers' AttentionInterface"),
        (lambda: tiny("bert"), "not causal"),
        (lambda: tiny("roberta", is_decoder=True), "positions do not count from 0"),
        (lambda: tiny("llama", rope_parameters=DYNAMIC), "pass max_length=32 or less"),
    ],
)
def test_an_unsupported_model_is_told_what_is_missing(make, reason):
    with pytest.raises(hf.UnsupportedModelError, match=reason):
        hf.lower(make(), backend="reference")


def test_keys_that_mix_tokens_are_state_too():
    model = tiny("llama")
    model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda _, __, k: k.cumsum(1))
    with pytest.raises(hf.UnsupportedModelError, match="convolutional state"):
        hf.lower(model, backend="reference")


def test_transformers_own_export_wrapper_is_pointed_here():
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model = tiny("llama", num_hidden_layers=1).eval()
    model.generation_config.update(use_cache=True, cache_implementation="static")
    wrapper = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=8)
    example = {"input_ids": tokens(1, 1), "cache_position": torch.tensor([0])}
    with torch.no_grad():
        program = torch.export.export(wrapper, (), example, strict=False)
    with pytest.raises(backends.LoweringError, match=r"took for a constant.*use hf\.lower"):
        backends.lower(program, "reference")


def test_bad_arguments():
    with pytest.raises(TypeError, match="takes a transformers model, got str"):
        hf.lower("gpt2")
    with pytest.raises(ValueError, match="max_batch is a whole number from 1, got 0"):
        hf.lower(tiny("gpt2"), max_batch=0)
