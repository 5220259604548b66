"""Trainer, Lightning and Accelerate train LoRA with our AdamW as they do with torch's.

Each run has mixed precision, gradient accumulation, clipping and a schedule. It is made three
times: with torch's AdamW and the framework's clipping, with ours, and with ours from a checkpoint.
"""

import math

import pytest
import torch

from truefold import optim
from truefold.optim.engine.state_guard import StateGuard

accelerate = pytest.importorskip("accelerate", reason="needs Accelerate")
lightning = pytest.importorskip("lightning", reason="needs Lightning")
peft = pytest.importorskip("peft", reason="needs peft")
transformers = pytest.importorskip("transformers", reason="needs transformers")

STEPS, HALFWAY, ACCUMULATED, BATCH = 8, 4, 2, 4
LR, LIMIT = 0.02, 0.05


def lora_model():
    torch.manual_seed(0)
    dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    sizes = {"vocab_size": 16, "n_positions": 12, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    lora = peft.LoraConfig(r=4, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)
    return peft.get_peft_model(transformers.GPT2LMHeadModel(config), lora)


def sequences():
    """Counting, from a different start in each row."""
    rows = (torch.arange(STEPS * ACCUMULATED * BATCH)[:, None] * 5 + torch.arange(12)) % 16
    return [{"input_ids": row, "labels": row} for row in rows]


def adamw(params, ours):
    if ours:
        return optim.AdamW(params, lr=LR, max_grad_norm=LIMIT)
    return torch.optim.AdamW(params, lr=LR, foreach=False)


def with_trainer(folder, precision, *, ours, resume=False):
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=HALFWAY,
        logging_steps=1,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        max_grad_norm=0 if ours else LIMIT,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
        disable_tqdm=True,
        **{precision: True},
    )
    kind = (optim.AdamW, {"lr": LR, "max_grad_norm": LIMIT})
    trainer = transformers.Trainer(
        lora_model(),
        arguments,
        train_dataset=sequences(),
        optimizer_cls_and_kwargs=kind if ours else (torch.optim.AdamW, {"lr": LR}),
    )
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{HALFWAY}"))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses[HALFWAY * resume :], trainer.optimizer.optimizer


class Module(lightning.LightningModule):
    def __init__(self, ours):
        super().__init__()
        self.model, self.ours, self.losses = lora_model(), ours, []

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = adamw(self.parameters(), self.ours)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def with_lightning(folder, precision, *, ours, resume=False):
    from lightning.pytorch.plugins.environments import LightningEnvironment

    module = Module(ours)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        max_epochs=2,
        devices=1,
        precision={"bf16": "bf16-mixed", "fp16": "16-mixed"}[precision],
        accumulate_grad_batches=ACCUMULATED,
        gradient_clip_val=None if ours else LIMIT,
        callbacks=[saver],
        plugins=[LightningEnvironment()],  # Or else it starts MPI to look for a cluster.
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    epoch = torch.utils.data.DataLoader(sequences()[: HALFWAY * ACCUMULATED * BATCH], BATCH)
    trainer.fit(module, epoch, ckpt_path=folder / "epoch=0.ckpt" if resume else None)
    return module.losses, trainer.optimizers[0]


def with_accelerate(folder, precision, *, ours, resume=False):
    accelerator = accelerate.Accelerator(
        mixed_precision=precision, gradient_accumulation_steps=ACCUMULATED
    )
    model = lora_model()
    optimizer = adamw(model.parameters(), ours)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(sequences(), BATCH)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    if resume:
        accelerator.load_state(folder)
        loader = accelerator.skip_first_batches(loader, HALFWAY * ACCUMULATED)
    losses = []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients and not ours:
                accelerator.clip_grad_norm_(model.parameters(), LIMIT)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        losses.append(loss.item())
        if len(losses) == HALFWAY * ACCUMULATED and not resume:
            accelerator.save_state(folder)
    return losses, optimizer.optimizer


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    # It keeps the precision in a singleton, which Trainer uses too.
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("train", [with_trainer, with_lightning, with_accelerate])
def test_it_follows_torchs_losses_and_resumes(
    kernel_device, tmp_path, monkeypatch, train, precision
):
    private, note_step = [], StateGuard.note_step
    monkeypatch.setattr(
        StateGuard, "note_step", lambda g: private.append(g.private) or note_step(g)
    )
    expected, reference = train(tmp_path / "torch", precision, ours=False)
    losses, optimizer = train(tmp_path / "ours", precision, ours=True)
    assert [part.route for part in optim.explain(optimizer)] in (["gpu"], ["interpreter"])
    assert set(private) == {True}, "the framework made the steps check the state"
    assert LIMIT < optimizer.grad_norm < math.inf
    assert losses[-1] < losses[0] - 0.05
    assert losses == pytest.approx(expected, abs=2e-3)
    # Adam's step hardly depends on the gradients' scale, so clipping shows only in the moments.
    assert second_moment(optimizer) == pytest.approx(second_moment(reference), rel=0.02)

    resumed, restored = train(tmp_path / "ours", precision, ours=True, resume=True)
    assert resumed == losses[len(losses) // 2 :]
    assert second_moment(restored) == second_moment(optimizer)
    assert {state["step"].item() for state in restored.state.values()} == {STEPS}


def second_moment(optimizer):
    return math.fsum(state["exp_avg_sq"].sum().item() for state in optimizer.state.values())
