"""What int8 and int4 weights cost a real model in perplexity.

    python -m bench.perplexity [--model NAME_OR_FOLDER] [--text FILE]

It runs in fp32 through the reference backend, which has the triton backend's packed weights and
needs no GPU. The default text is the start of Python's own language reference.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from absl import app, flags

from bench import table
from bench.backends_models import Logits
from truefold import backends

_MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name or a folder.")
_TEXT = flags.DEFINE_string("text", None, "A UTF-8 file.")
_WINDOWS = flags.DEFINE_integer("windows", 4, "How many pieces of the text are scored.", 1)
_LENGTH = flags.DEFINE_integer("length", 256, "The tokens in each.", 2)


def main(argv: Sequence[str]) -> None:
    import transformers

    text = Path(_TEXT.value).read_text("utf-8-sig") if _TEXT.value else "\n".join(topics.values())
    ids = transformers.AutoTokenizer.from_pretrained(_MODEL.value)(text, verbose=False)["input_ids"]
    if len(ids) < (count := _WINDOWS.value * _LENGTH.value):
        raise SystemExit(f"the text has {len(ids)} tokens, and the windows need {count}")
    windows = torch.tensor(ids[:count]).view(-1, 1, _LENGTH.value)
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL.value, dtype=torch.float32)
    model.config.use_cache = False
    program = torch.export.export(Logits(model).eval().requires_grad_(False), (windows[0],))
    rows = []
    for weights in (None, "int8", "int4"):
        module = backends.lower(program, "reference", {"weights": weights})
        losses = [F.cross_entropy(module(each)[0, :-1], each[0, 1:]).item() for each in windows]
        rows.append([weights or "fp32", f"{math.exp(sum(losses) / len(losses)):.2f}"])
        del module
    print(f"{_MODEL.value}, {_WINDOWS.value} windows of {_LENGTH.value} tokens", end="\n\n")
    print(table.markdown(["weights", "perplexity"], rows))


if __name__ == "__main__":
    app.run(main)
