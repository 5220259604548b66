"""The token loop over a lowered decoder. It imports `tokenizers` and jinja2 only for text."""

from truefold.backends.runtime.generation.loop import Generation, Token, generate

__all__ = ["Generation", "Token", "generate"]
