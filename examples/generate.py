"""Generates text from the file that language_model.py lowers, where Triton cannot be imported.

Usage: python -m examples.generate FILE.tfold [--prompt=TEXT] [--sample=N] [--context=N]
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch
from absl import app, flags

from truefold.backends import runtime


def generate(next_byte: runtime.LoweredModule, prompt: bytes, length: int, context: int) -> bytes:
    """`prompt` and `length` more bytes, each chosen from the `context` before it."""
    tokens = torch.tensor([list(prompt)], device=next_byte.device)
    for _ in range(length):
        tokens = torch.cat([tokens, next_byte(tokens[:, -context:])], dim=1)
    return bytes(tokens[0].tolist())


def main(argv: Sequence[str]) -> None:
    if len(argv) != 2:
        raise SystemExit("error: name one .tfold file")
    given = flags.FLAGS
    prompt = given.prompt.encode(errors="surrogateescape")
    try:
        text = generate(runtime.load(argv[1]), prompt, given.sample, given.context)
    except (OSError, ValueError, runtime.BackendUnavailableError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"from the file, with no Triton: {text.decode(errors='replace')!r}")


if __name__ == "__main__":
    assert "triton" not in sys.modules
    sys.modules["triton"] = None  # type: ignore[assignment]  # `import triton` now fails.
    flags.DEFINE_string("prompt", "The ", "What the sample begins with.")
    flags.DEFINE_integer("sample", 120, "Bytes to sample.", lower_bound=0)
    flags.DEFINE_integer("context", 64, "The context that it was trained with.", lower_bound=1)
    app.run(main)
