"""Fine-tunes SmolLM2-135M on a text file with transformers' Trainer, and one line of truefold.

`--notruefold` leaves that line out, to compare the loss, the speed and the memory.

Usage: python -m examples.fine_tune [--text=FILE] [--steps=N] [--model=NAME] [--save=FOLDER]
"""

from __future__ import annotations

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from absl import app, flags

from examples.language_model import BadText, read_text
from truefold import hf

# The last tenth of the text is never trained on.
_HELD_OUT_PARTS = 10
_MOST_HELD_OUT_BATCHES = 4

Rows = list[dict[str, torch.Tensor]]


def split(text: bytes, tokenizer: Any, length: int) -> tuple[Rows, Rows]:
    """The text in rows of `length` tokens: those to train on, and those to hold out."""
    try:
        ids = tokenizer(text.decode(), verbose=False)["input_ids"]
    except UnicodeDecodeError as error:
        raise BadText(f"it is not UTF-8, at byte {error.start}") from None
    if len(ids) < 2 * length:
        raise BadText(f"it has {len(ids)} tokens, and two rows of {length} are needed")
    rows = [{"input_ids": x, "labels": x} for x in torch.tensor(ids).unfold(0, length, length)]
    held_out = max(len(rows) // _HELD_OUT_PARTS, 1)
    return rows[:-held_out], rows[-held_out:]


def make_trainer(model: Any, training: Rows, held_out: Rows, folder: str) -> Any:
    given = flags.FLAGS
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=given.steps,
        per_device_train_batch_size=given.batch,
        per_device_eval_batch_size=given.batch,
        learning_rate=given.lr,
        warmup_steps=given.steps // 20,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(),
        dataloader_pin_memory=torch.cuda.is_available(),
        logging_steps=max(given.steps // 10, 1),
        save_strategy="no",
        report_to="none",
    )
    held_out = held_out[: _MOST_HELD_OUT_BATCHES * given.batch]
    return transformers.Trainer(model, arguments, train_dataset=training, eval_dataset=held_out)


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise SystemExit(f"error: unexpected argument {argv[1]!r}; name a file with --text=FILE")
    given = flags.FLAGS
    logging.getLogger().setLevel(logging.WARNING)
    logging.getLogger("truefold.hf").setLevel(logging.INFO)
    try:
        text = read_text(None if given.text is None else Path(given.text))
        tokenizer = transformers.AutoTokenizer.from_pretrained(given.model)
        training, held_out = split(text, tokenizer, given.length)
        model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    except BadText as error:
        raise SystemExit(f"error: cannot train on {given.text!r}: {error}") from None
    except OSError as error:
        raise SystemExit(f"error: cannot load {given.model!r}: {error}") from None

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(model, training, held_out, folder)
        if given.truefold:
            hf.apply(trainer)
        before = trainer.evaluate()["eval_loss"]
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        seconds = trainer.train().metrics["train_runtime"]
        if torch.cuda.is_available():
            print(f"peak memory in training: {torch.cuda.max_memory_allocated() / 1e6:,.0f} MB")
        after = trainer.evaluate()["eval_loss"]
    print(f"held-out loss: {before:.4f} to {after:.4f}, in {given.steps} steps and {seconds:.1f} s")
    if given.save:
        for part in (model, tokenizer):
            part.save_pretrained(given.save)
        print(f"saved; to run it: truefold lower hf:{given.save} -o model.tfold")


if __name__ == "__main__":
    flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M", "A name on the hub, or a folder.")
    flags.DEFINE_string("text", None, "A text file. By default, Python's language reference.")
    flags.DEFINE_integer("steps", 200, "Optimizer steps.", lower_bound=1)
    flags.DEFINE_integer("batch", 8, "Rows in each step.", lower_bound=1)
    flags.DEFINE_integer("length", 512, "Tokens in a row.", lower_bound=2)
    flags.DEFINE_float("lr", 2e-5, "The peak learning rate.", lower_bound=0)
    flags.DEFINE_bool("truefold", True, "Call hf.apply.")
    flags.DEFINE_string("save", None, "Keep the model and its tokenizer in this folder.")
    flags.register_validator(
        "save", lambda path: not path or not os.path.isfile(path), "it must not name a file"
    )
    app.run(main)
