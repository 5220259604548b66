"""Real models, lowered here and run at other sizes where there is only the runtime."""

import pytest
import safetensors.torch
import torch
from torch.export import Dim

from tests.integration.backends.deployment import run_deployed
from truefold import backends

transformers = pytest.importorskip("transformers", reason="the models come through transformers")

TEXT = {0: Dim("batch", min=1, max=32), 1: Dim("seq", min=1, max=512)}


def tokens(batch, seq):
    mask = torch.arange(seq) < torch.randint(1, seq + 1, (batch, 1))
    return {"input_ids": torch.randint(1000, 20000, (batch, seq)), "attention_mask": mask.long()}


def images(batch, _):
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", {"use_cache": False}, tokens, TEXT),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", {}, tokens, TEXT),
    "microsoft/resnet-50": ("AutoModelForImageClassification", {}, images, {0: TEXT[0]}),
}

CHECK = """
import safetensors.torch, torch
from truefold.backends import runtime

module = runtime.load("{folder}/model.tfold")
for index in range({calls}):
    inputs = safetensors.torch.load_file(f"{folder}/in{{index}}.safetensors")
    if "pixel_values" in inputs and index:
        inputs["pixel_values"] = inputs["pixel_values"].to(memory_format=torch.channels_last)
    result = {{name: x.contiguous() for name, x in module(**inputs).items()}}
    safetensors.torch.save_file(result, f"{folder}/out{{index}}.safetensors")
"""


@pytest.mark.parametrize("name", MODELS)
def test_matches_eager_in_a_process_with_only_the_runtime(name, tmp_path):
    kind, options, make_inputs, dims = MODELS[name]
    try:
        model = getattr(transformers, kind).from_pretrained(name, **options).eval()
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    torch.manual_seed(0)
    example = make_inputs(2, 9)
    program = torch.export.export(model, (), example, dynamic_shapes=dict.fromkeys(example, dims))
    file = tmp_path / "model.tfold"
    backends.lower(program, "reference").save(file)
    # GPT-2's output layer is tied to its embedding, and `parameters` counts it once.
    assert file.stat().st_size < 1.01 * sum(p.nbytes for p in model.parameters())

    calls = [make_inputs(*sizes) for sizes in [(1, 1), (3, 37), (1, 130)]]
    for index, inputs in enumerate(calls):
        safetensors.torch.save_file(inputs, tmp_path / f"in{index}.safetensors")
    run_deployed(CHECK.format(folder=tmp_path, calls=len(calls)), tmp_path)
    file.unlink()
    for index, inputs in enumerate(calls):
        with torch.no_grad():
            expected = dict(model(**inputs))
        got = safetensors.torch.load_file(tmp_path / f"out{index}.safetensors")
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
