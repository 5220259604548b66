"""A Trainer after `hf.apply` takes the steps that it would have taken without."""

import logging

import pytest
import torch

from tests.hf import training
from tests.hf.models import tiny, transformers
from tests.hf.training import assert_same_run, logged
from truefold import hf, optim

pytest.importorskip("accelerate", reason="needs Accelerate")


def ran(folder, make=lambda: tiny("llama"), applied=None, resume=None, **options):
    trainer = training.trainer(make(), folder, **options)
    if applied is not None:
        assert hf.apply(trainer, **applied) is trainer
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def inner(trainer):
    return trainer.optimizer.optimizer


UNCOMPILED = {"compile_layers": False}


def test_lora_with_checkpointing_accumulation_padding_and_evaluation(tmp_path, caplog):
    peft = pytest.importorskip("peft", reason="needs peft")

    def make():
        lora = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(tiny("llama"), lora)

    def metrics(prediction):
        return {"top": float(prediction.predictions.max())}

    given = {"eval_dataset": training.rows(4), "compute_metrics": metrics}
    options = {"make": make, "given": given, "gradient_checkpointing": True}
    with caplog.at_level(logging.INFO, "truefold.hf"):
        ours, reference = ran(tmp_path, applied={}, **options), ran(tmp_path, **options)
    for words in ("compiled 2 LlamaDecoderLayer, 1 LlamaRMSNorm", "lm_head is fused", "AdamW"):
        assert words in caplog.text
    assert "unchanged" not in caplog.text
    assert type(inner(ours)) is optim.AdamW and inner(ours).grad_norm > 0.1
    assert_same_run(ours, reference)
    scores, expected = ours.evaluate(), reference.evaluate()
    for key in ("eval_loss", "eval_top"):
        assert scores[key] == pytest.approx(expected[key], rel=1e-3)


def test_checkpoints_resume_with_truefold_or_without(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    ours = ran(tmp_path / "ours", applied=UNCOMPILED, **saving)
    reference = ran(tmp_path / "torch", **saving)
    assert_same_run(ours, reference)
    resumed = ran(tmp_path, applied=UNCOMPILED, resume=tmp_path / "ours/checkpoint-2")
    assert logged(resumed) == logged(ours)
    assert_same_run(ran(tmp_path, resume=tmp_path / "ours/checkpoint-2"), reference)
    assert_same_run(ran(tmp_path, applied=UNCOMPILED, resume=tmp_path / "torch/checkpoint-2"), ours)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours/checkpoint-4")
    torch.testing.assert_close(saved.state_dict(), ours.model.state_dict(), check_device=False)


@pytest.mark.parametrize(
    ("options", "rel"),
    [
        ({"max_grad_norm": 0}, 1e-3),
        ({"bf16": True}, 0.05),
        pytest.param({"fp16": True}, 0.05, marks=pytest.mark.gpu),
    ],
)
def test_with_no_clipping_and_in_mixed_precision(tmp_path, options, rel):
    ours = ran(tmp_path, applied=UNCOMPILED, **options)
    assert type(inner(ours)) is optim.AdamW
    assert_same_run(ours, ran(tmp_path, **options), rel)


def test_our_class_with_no_rate_takes_the_arguments(tmp_path):
    given = {"optimizer_cls_and_kwargs": (optim.AdamW, {"rounding": "stochastic"})}
    ours = ran(tmp_path, applied=UNCOMPILED, given=given)
    assert inner(ours).defaults["rounding"] == "stochastic"
    assert_same_run(ours, ran(tmp_path))


class ReadsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs)
        return outputs.loss + outputs.logits.square().mean()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kind": ReadsLogits}, "the head unchanged: ReadsLogits has its own compute_loss"),
        ({"label_smoothing_factor": 0.1}, "the head unchanged: the Trainer computes the loss"),
        ({"optim": "adafactor"}, "the optimizer unchanged: optim='adafactor' was asked for"),
    ],
)
def test_what_cannot_be_changed_is_said_and_still_trains(tmp_path, caplog, options, words):
    assert_same_run(ran(tmp_path, applied=UNCOMPILED, **options), ran(tmp_path, **options))
    assert words in caplog.text


def test_a_second_call_does_nothing_and_other_things_are_refused(tmp_path):
    trainer = hf.apply(training.trainer(tiny("llama"), tmp_path))
    before = trainer.model.forward, trainer.create_optimizer
    assert (hf.apply(trainer).model.forward, trainer.create_optimizer) == before
    with pytest.raises(TypeError, match="takes a Trainer or a model, got str"):
        hf.apply("gpt2")
    with pytest.raises(TypeError, match="a Linear holds no transformers model"):
        hf.apply(torch.nn.Linear(2, 2))
