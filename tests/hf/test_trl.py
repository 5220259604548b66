"""TRL's trainers keep their own heads, and take the steps that they would have taken."""

import pytest
import torch

from tests.hf import training
from tests.hf.models import save_with_tokenizer
from truefold import hf, optim

trl = pytest.importorskip("trl", reason="needs TRL")
datasets = pytest.importorskip("datasets", reason="needs datasets")

WORDS = ["one", "two", "six", "ten"]


def length(completions, **_):
    return [float(len(text.encode())) for text in completions]


KINDS = {
    "SFT": ({"text": [f"{word} or {word}" for word in WORDS]}, {}, {}),
    "DPO": ({"prompt": WORDS, "chosen": [" yes"] * 4, "rejected": [" nay"] * 4}, {}, {}),
    "GRPO": (
        {"prompt": WORDS},
        {"num_generations": 2, "max_completion_length": 4},
        {"reward_funcs": length},
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_as_without(kind, tmp_path, caplog):
    columns, options, given = KINDS[kind]
    _, tokenizer = save_with_tokenizer(tmp_path / "model")
    options = options | {"max_steps": 2, "bf16": False, "gradient_accumulation_steps": 1}

    def make():
        return getattr(trl, f"{kind}Trainer")(
            str(tmp_path / "model"),
            args=training.arguments(tmp_path, getattr(trl, f"{kind}Config"), **options),
            train_dataset=datasets.Dataset.from_dict(columns),
            processing_class=tokenizer,
            **given,
        )

    ours, reference = hf.apply(make()), make()
    for trainer in (ours, reference):
        torch.manual_seed(0)
        trainer.train()
    assert f"the head unchanged: {kind}Trainer has its own compute_loss" in caplog.text
    assert type(ours.optimizer.optimizer) is optim.AdamW
    assert max(training.logged(reference)[1::2]) > 0
    training.assert_same_run(ours, reference)
