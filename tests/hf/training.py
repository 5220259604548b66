"""Data and comparisons that the training tests share."""

import pytest
import torch

from tests.hf.models import tokens, transformers


def batch(rows, length, seed=0, device="cpu"):
    """Its last row is padded."""
    ids, mask = tokens(rows, length, seed), torch.ones(rows, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    fields = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: value.to(device) for name, value in fields.items()}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_step(model, reference, inputs, **tolerance):
    """Gives the outputs of `model`, whose loss and gradients are those of `reference`."""
    results = []
    for each in (model, reference):
        each.train().zero_grad()
        outputs = each(**inputs)
        outputs[0].backward()
        results.append(outputs)
    tolerance = tolerance or {"atol": 1e-5, "rtol": 1e-4}
    torch.testing.assert_close(results[0][0], results[1][0], **tolerance)
    torch.testing.assert_close(gradients(model), gradients(reference), **tolerance)
    return results[0]


def rows(count=16):
    """Of several lengths, so that batches differ in their shape and their number of tokens."""
    ids = [tokens(1, 5 + row * 3 % 7, row)[0] for row in range(count)]
    return [{"input_ids": row, "labels": row} for row in ids]


def collate(features):
    def padded(name, value):
        column = [each[name] for each in features]
        return torch.nn.utils.rnn.pad_sequence(column, batch_first=True, padding_value=value)

    labels = padded("labels", -100)
    return {"input_ids": padded("input_ids", 0), "labels": labels, "attention_mask": labels != -100}


def arguments(folder, kind=transformers.TrainingArguments, **options):
    defaults = {
        "max_steps": 4,
        "save_strategy": "no",
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.02,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 1e-3,  # So large that clipping shows in the weights.
        "weight_decay": 0.1,
        "max_grad_norm": 0.1,
        "use_cpu": not torch.cuda.is_available(),
        "report_to": "none",
        "disable_tqdm": True,
    }
    return kind(str(folder), **defaults | options)


def trainer(model, folder, kind=transformers.Trainer, given=None, **options):
    data = {"train_dataset": rows(), "data_collator": collate}
    return kind(model, arguments(folder, **options), **data | (given or {}))


def logged(trainer):
    """Each step's loss and gradient norm."""
    steps = [entry for entry in trainer.state.log_history if "grad_norm" in entry]
    return [float(entry[key]) for entry in steps for key in ("loss", "grad_norm")]


def assert_same_run(ours, reference, rel=1e-3):
    assert logged(ours) == pytest.approx(logged(reference), rel=rel, abs=1e-6) and logged(ours)
    states = (each.model.state_dict() for each in (ours, reference))
    torch.testing.assert_close(*states, atol=rel / 5, rtol=0)
