"""Generates text from the file that language_model.py lowers, where Triton cannot be imported.

Usage: python -m examples.generate FILE.tfold [--prompt=TEXT] [--sample=N] [--temperature=T]
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

import torch
from absl import app, flags

from truefold.backends import runtime


def generate(
    next_byte: runtime.LoweredModule,
    prompt: bytes,
    length: int,
    context: int,
    temperature: float = 0.0,
) -> bytes:
    """`prompt` and `length` more bytes, each drawn given the `context` before it."""
    tokens = torch.tensor([list(prompt)], device=next_byte.device)
    for _ in range(length):
        drawn = next_byte(tokens[:, -context:])
        if drawn.is_floating_point():  # Logits. An older file has made the choice itself.
            # With Gumbel noise, the argmax is a draw from the softmax.
            noise = torch.empty_like(drawn).exponential_().log()
            drawn = (drawn - temperature * noise).argmax(dim=-1, keepdim=True)
        tokens = torch.cat([tokens, drawn], dim=1)
    return bytes(tokens[0].tolist())


def main(argv: Sequence[str]) -> None:
    if len(argv) != 2:
        raise SystemExit("error: name one .tfold file")
    given = flags.FLAGS
    prompt = given.prompt.encode(errors="surrogateescape")
    torch.manual_seed(given.seed)
    try:
        text = generate(
            runtime.load(argv[1]), prompt, given.sample, given.context, given.temperature
        )
    except (OSError, ValueError, runtime.BackendUnavailableError) as error:
        raise SystemExit(f"error: {error}") from None
    print(f"from the file, with no Triton: {text.decode(errors='replace')!r}")


if __name__ == "__main__":
    assert "triton" not in sys.modules
    sys.modules["triton"] = None  # type: ignore[assignment]  # `import triton` now fails.
    flags.DEFINE_string("prompt", "The ", "What the sample begins with.")
    flags.DEFINE_integer("sample", 120, "Bytes to sample.", lower_bound=0)
    flags.DEFINE_integer("context", 64, "The context that it was trained with.", lower_bound=1)
    flags.DEFINE_float("temperature", 0.7, "Of the sample; 0 is greedy.", 0, 100)
    flags.DEFINE_integer("seed", 0, "Of the sample.", 0, 2**31 - 1)
    app.run(main)
