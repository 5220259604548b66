"""A lowered module as the token loop sees it. docs/generation.md has the contract."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from truefold import symshape
from truefold.backends.runtime.errors import brief
from truefold.backends.runtime.module import LoweredModule, signatures
from truefold.backends.runtime.program import trees
from truefold.backends.runtime.program.signature import Signature

_UNBOUNDED = 1 << 62
_SAMPLER_ARGUMENTS = ["logits", "seed", "temperature", "top_k", "top_p"]


@dataclass(frozen=True)
class Config:
    """A module's `metadata["generation"]`."""

    max_length: int
    vocab_size: int | None = None
    stop_tokens: list[int] = field(default_factory=list)
    tokenizer: bytes | None = None
    chat_template: str | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, module: LoweredModule) -> Config:
        given = module.metadata.get("generation")
        if not isinstance(given, Mapping) or given.get("max_length") is None:
            raise ValueError(
                "the module was not lowered for generation: use hf.lower, or set "
                "metadata['generation'] = {'max_length': the length of its cache}"
            )
        present = {key: value for key, value in given.items() if value is not None}
        for key, value in present.items():
            if key not in _KINDS:
                raise ValueError(
                    f"metadata['generation'] has the key {brief(key)}; it takes {', '.join(_KINDS)}"
                )
            if not isinstance(value, _KINDS[key]):
                raise ValueError(
                    f"metadata['generation'][{key!r}] is {brief(value)}, "
                    f"expected {_KINDS[key].__name__}"
                )
        return cls(**present)


_KINDS = {
    "max_length": int,
    "vocab_size": int,
    "stop_tokens": list,
    "tokenizer": bytes,
    "chat_template": str,
    "template_variables": dict,
}


class _Method:
    """A method of `(tokens[batch, length], positions)`, and the sizes that it takes."""

    def __init__(self, signature: Signature) -> None:
        self.name, self._outputs = signature.method, signature.outputs
        leaves = signature.leaves
        plain = list(signature.positional.values()) == [None, None] and not signature.keywords
        integers = all(leaf.dtype in (torch.int32, torch.int64) for leaf in leaves)
        if not (plain and integers and [len(x.sizes) for x in leaves] in ([2, 1], [2, 2])):
            raise ValueError(
                f"to generate, {self.name} must take integer tokens[batch, length], and "
                f"positions[batch, length] or [length]; it takes ({', '.join(map(str, leaves))})"
            )
        self._dtypes = [leaf.dtype for leaf in leaves]
        self.per_row = len(leaves[1].sizes) == 2
        self.batches, self.lengths = (_range(signature, size) for size in leaves[0].sizes)

    def __call__(self, module: LoweredModule, tokens: torch.Tensor, positions: torch.Tensor) -> Any:
        """The method's first result. `positions` is [batch, length], whatever the method takes."""
        at = positions if self.per_row else positions[0]
        result = getattr(module, self.name)(tokens.to(self._dtypes[0]), at.to(self._dtypes[1]))
        leaves: list[Any] = []
        trees.flatten(self._outputs, result, "result", leaves)
        return leaves[0] if leaves else None


def _range(signature: Signature, size: Any) -> range:
    if isinstance(size, int):
        return range(size, size + 1)
    ranges = signature.symbols.env.ranges
    if str(size) not in ranges:
        raise ValueError(f"to generate, {signature.method} needs a plain Dim, and not {size}")
    low, high = ranges[symshape.free_symbols(size)[0]]
    return range(max(low or 1, 1), _UNBOUNDED if high is None else high + 1)


class Decoder:
    """Fills a module's cache, and steps it.

    Attributes:
        batches: The numbers of rows that both of its methods take.
        per_row: Each row may be at a position of its own.
        sample: The method that `export_sampler` makes, if the module has it.
    """

    def __init__(self, module: LoweredModule) -> None:
        self.module, known = module, signatures(module)
        if (decode := known.get("decode") or known.get("forward")) is None:
            raise ValueError(
                f"to generate, a module needs decode or forward; it has {', '.join(known)}"
            )
        self._decode, self._prefill = _Method(decode), _Method(known.get("prefill", decode))
        if 1 not in self._decode.lengths:
            raise ValueError(
                f"to generate, {decode.method} must take a length of 1; "
                "a dynamic one is exported as Dim(name, min=1)"
            )
        a, b = self._decode.batches, self._prefill.batches
        self.batches = range(max(a.start, b.start), min(a.stop, b.stop))
        self.per_row = self._decode.per_row
        ours = "sample" in known and list(known["sample"].positional) == _SAMPLER_ARGUMENTS
        self.sample = module.sample if ours else None

    def prefill(self, tokens: torch.Tensor) -> None:
        """Puts `tokens`, [batch, length], in the cache from position 0, in as few calls as fit."""
        (rows, length), done = tokens.shape, 0
        positions = torch.arange(length, device=tokens.device).expand(rows, -1)
        lengths = self._prefill.lengths
        while done < length:
            count = min(length - done, lengths[-1])
            method, count = (self._prefill, count) if count in lengths else (self._decode, 1)
            part = slice(done, done := done + count)
            method(self.module, tokens[:, part], positions[:, part])

    def decode(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The logits, [batch, vocabulary], of what follows `tokens`. Both are [batch, 1]."""
        logits = self._decode(self.module, tokens, positions)
        if not isinstance(logits, torch.Tensor) or logits.shape[:-1] not in (
            tokens.shape,
            tokens.shape[:1],
        ):
            got = list(logits.shape) if isinstance(logits, torch.Tensor) else brief(logits)
            raise ValueError(f"{self._decode.name} must give logits[batch, vocabulary], got {got}")
        return logits.flatten(1)
