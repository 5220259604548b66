"""The fused head gives a model's own loss and gradients, or steps aside and says why."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

from tests.hf.models import VOCABULARY, tiny
from tests.hf.training import assert_same_step, batch
from truefold import hf


def pair(make):
    return hf.apply(make(), compile_layers=False), make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny("gpt2"),
        lambda: tiny("gemma2"),
        lambda: tiny("granite"),
        lambda: tiny("cohere"),
        lambda: tiny("mixtral", output_router_logits=True),
        lambda: tiny("bert", "AutoModelForMaskedLM"),
        lambda: tiny(
            "t5", "AutoModelForSeq2SeqLM", d_ff=8, dropout_rate=0.0, decoder_start_token_id=0
        ),
    ],
    ids=["tied", "capped", "divided", "multiplied", "auxiliary loss", "biased", "encoder-decoder"],
)
def test_the_loss_is_the_models_own_with_no_logits(make, caplog):
    outputs = assert_same_step(*pair(make), batch(3, 7), atol=1e-4, rtol=1e-4)
    assert outputs.logits is None and "truefold" not in caplog.text


def test_token_counts_shifted_labels_tuples_and_autocast():
    model, reference = pair(lambda: tiny("llama"))
    inputs = batch(2, 6)
    assert_same_step(model, reference, inputs | {"num_items_in_batch": torch.tensor(17)})
    assert_same_step(model, reference, inputs | {"shift_labels": batch(2, 6, seed=1)["labels"]})
    outputs = assert_same_step(model, reference, inputs | {"return_dict": False})
    assert outputs[1] is None
    with torch.autocast("cpu", torch.bfloat16):
        assert assert_same_step(model, reference, inputs, atol=0.02, rtol=0.02).logits is None


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


def masked_in_place(logits, labels):
    doubled = logits * 2
    logits[..., 0] = -9
    return flat_loss(logits, labels) + flat_loss(doubled, labels)


@pytest.mark.parametrize(
    ("loss", "reader"),
    [
        (lambda x, y: flat_loss(x[..., :-1, :].contiguous(), y[:, 1:], label_smoothing=0.1), None),
        (lambda x, y: flat_loss(x[:, 1:].to(x.device), y[:, 1:], reduction="none").sum(), None),
        (lambda x, y: flat_loss((x * 3).tanh() / 2, y, weight=torch.ones(VOCABULARY) * 2), None),
        (lambda x, y: flat_loss(x, y) + x.logsumexp(-1).square().mean(), "logsumexp"),
        (lambda x, y: flat_loss(x[..., 1:], y - (y > 0).long()), "__getitem__"),
        (lambda x, y: flat_loss(x[:, :, :-1, ...], y - (y > 0).long()), "__getitem__"),
        (lambda x, y: flat_loss(x.tanh().tanh(), y), "tanh"),
        (lambda x, y: flat_loss(x * -1, y), "mul"),
        (lambda x, y: flat_loss(x.to(torch.bfloat16).float(), y), "to"),
        (lambda x, y: F.cross_entropy(x.transpose(1, 2), y), "transpose"),
        (masked_in_place, "__setitem__"),
    ],
)
def test_any_other_reader_gets_the_real_logits(loss, reader, caplog):
    model, reference = pair(lambda: tiny("llama", num_hidden_layers=1))
    for each in (model, reference):
        each.loss_function = lambda logits, labels, *_, **__: loss(logits, labels)
    for _ in range(2):
        outputs = assert_same_step(model, reference, batch(2, 6))
    if reader is None:
        assert outputs.logits is None
    else:
        torch.testing.assert_close(outputs.logits, reference(**batch(2, 6)).logits)
        assert caplog.text.count(f"reads the logits, in `{reader}`") == 1


def test_a_hook_or_an_adapter_on_the_head_is_honoured(caplog):
    peft = pytest.importorskip("peft", reason="needs peft")
    model, reference = pair(lambda: tiny("llama"))
    for each in (model, reference):
        each.lm_head.register_forward_hook(lambda module, args, logits: logits / 3)
    assert assert_same_step(model, reference, batch(2, 6)).logits is not None
    assert "a forward hook reads its logits" in caplog.text

    def adapted():
        lora = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
        return peft.get_peft_model(tiny("llama"), lora)

    assert assert_same_step(*pair(adapted), batch(2, 6)).logits is not None
    assert "not a plain nn.Linear" in caplog.text


def test_evaluation_and_calls_with_no_labels_give_logits():
    model, reference = pair(lambda: tiny("llama"))
    ids = batch(2, 6)["input_ids"]
    torch.testing.assert_close(model(ids).logits, reference(ids).logits)
    assert model(ids, use_cache=True).past_key_values.get_seq_length() == 6
    torch.testing.assert_close(model.eval()(ids, labels=ids).logits, reference(ids).logits)


def test_an_error_leaves_the_model_whole():
    model, reference = pair(lambda: tiny("llama"))
    inputs = batch(2, 6)
    with pytest.raises((ValueError, RuntimeError)):
        model(**inputs | {"labels": inputs["labels"][:1]})
    assert assert_same_step(model, reference, inputs).logits is None


def test_a_copy_is_its_own_and_a_pickle_needs_no_truefold():
    model, reference = pair(lambda: tiny("llama"))
    twin = copy.deepcopy(hf.apply(model))
    assert assert_same_step(twin, reference, batch(2, 6)).logits is None
    assert model.lm_head.weight.grad is None
    pickled = pickle.dumps(hf.apply(tiny("llama")))
    assert b"truefold" not in pickled
    opened = pickle.loads(pickled)
    assert assert_same_step(opened, reference, batch(2, 6)).logits is not None
    assert hf.apply(opened, compile_layers=False)(**batch(2, 6)).logits is None
