"""Compiled layers give eager's gradients, on kernels, and do not compile again and again."""

import collections

import pytest
import torch

from tests.hf.models import tiny, tokens
from tests.hf.training import assert_same_step, batch, gradients
from truefold import hf


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})


def operators(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    return collections.Counter(event.name.removeprefix("aten::") for event in profile.events())


def test_checkpointed_layers_are_fused_and_share_their_graphs(kernel_device):
    model, reference = (tiny("llama", num_hidden_layers=3).to(kernel_device) for _ in range(2))
    checkpointed(hf.apply(model))
    inputs, fused = batch(2, 6, device=kernel_device), {"mean", "silu", "silu_backward"}
    assert_same_step(model, reference, inputs)
    eager = operators(lambda: reference(**inputs).loss.backward())
    deeper = hf.apply(tiny("llama", num_hidden_layers=4).to(kernel_device))
    checkpointed(deeper)
    with torch.compiler.set_stance("fail_on_recompile"):
        ours = operators(lambda: model(**inputs).loss.backward())
        deeper(**inputs)
    assert fused <= eager.keys() and not fused & ours.keys()
    assert ours["CompiledFunction"] == 2 * 3 + 1  # Each layer is run again, and the norm is not.


def test_packed_rows_of_changing_lengths_compile_twice_at_most():
    model, reference = hf.apply(tiny("qwen2")), tiny("qwen2")

    def step(*lengths):
        ids, positions = (
            tokens(1, sum(lengths)),
            torch.cat([torch.arange(n) for n in lengths])[None],
        )
        labels = ids.masked_fill(positions == 0, -100)
        inputs = {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}
        assert_same_step(model, reference, inputs)

    step(3, 4)
    step(5, 4)
    with torch.compiler.set_stance("fail_on_recompile"):
        step(2, 6, 3)
        step(9, 8)
        for mode in (False, True):  # GRPO generates in training mode.
            rows = [
                m.train(mode).generate(tokens(1, 3), max_new_tokens=3) for m in (model, reference)
            ]
            assert torch.equal(*rows)


def test_a_routers_logits_come_out_of_a_compiled_layer():
    model, reference = (
        tiny("mixtral", num_hidden_layers=1, router_aux_loss_coef=1.0) for _ in "ab"
    )
    outputs = assert_same_step(
        hf.apply(model), reference, batch(2, 6) | {"output_router_logits": True}
    )
    assert outputs.aux_loss > 0


@pytest.mark.parametrize("reentrant", [pytest.param(False, marks=pytest.mark.gpu), True])
def test_a_checkpoint_repeats_its_dropout(kernel_device, reentrant):
    """Only then does a small step along the gradient lower the loss by its norm."""
    model = hf.apply(tiny("gpt2", resid_pdrop=0.5, num_hidden_layers=1).to(kernel_device))
    checkpointed(model, reentrant)

    def loss():
        torch.manual_seed(0)
        return model(**batch(2, 6, device=kernel_device)).loss

    (before := loss()).backward()
    norm = torch.nn.utils.get_total_norm(list(gradients(model).values()))
    torch.optim.SGD(model.parameters(), lr=1e-3 / norm.item()).step()
    torch.testing.assert_close((before - loss()) / 1e-3, norm, rtol=0.05, atol=0)


@pytest.mark.gpu
def test_each_layer_replays_its_own_cuda_graphs(kernel_device, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
    model, reference = (tiny("llama", num_hidden_layers=3).to(kernel_device) for _ in range(2))
    hf.apply(model, cuda_graphs=True)
    for _ in range(4):
        replays.clear()
        assert_same_step(model, reference, batch(2, 6, device=kernel_device))
    assert len(set(replays)) == 2 * (3 + 1)  # Both passes of each layer, and of the norm.


def test_cuda_graphs_need_compiled_layers():
    with pytest.raises(ValueError, match="compile_layers is False"):
        hf.apply(tiny("llama"), compile_layers=False, cuda_graphs=True)
