"""From logits to the next tokens, with nothing that makes the host wait.

A module's own method `sample` does it in one kernel. Failing that, torch's operations do, with no
softmax or cumsum over a whole vocabulary where it can be avoided: on a GPU, torch gives each row of
those to one block.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# The chance that every draw misses the nucleus, and the likeliest token is taken.
_ALL_MISS = 1e-6
# Past this many rows of noise, sorting costs less than drawing again.
_MAX_DRAWS = 64
_SEEDS_AT_ONCE = 256
_FP32 = torch.finfo(torch.float32)


class Sampler:
    """Applies the temperature, then `top_k`, then `top_p`, as transformers does.

    Args:
        stored: The module's method `sample`, if it has one.
    """

    def __init__(
        self,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
        device: torch.device,
        stored: Callable[..., Tensor] | None = None,
    ) -> None:
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature is 0 or more, and finite; got {temperature!r}")
        if top_k is not None and (type(top_k) is not int or top_k < 1):
            raise ValueError(f"top_k is None or a whole number from 1, got {top_k!r}")
        if top_p is not None and not 0 < top_p <= 1:
            raise ValueError(f"top_p is None, or over 0 and at most 1; got {top_p!r}")
        if seed is not None and (type(seed) is not int or not 0 <= seed < 2**64):
            raise ValueError(f"seed is None or a whole number from 0 to 2**64 - 1, got {seed!r}")
        self._temperature, self._top_k = temperature, top_k
        self._top_p = None if top_p == 1 else top_p
        if temperature:
            # torch's default generator for a GPU cannot be used while any thread records a graph.
            seed = int(torch.randint(2**62, (), device="cpu")) if seed is None else seed
            self._generator = torch.Generator(device).manual_seed(seed)
        self._stored = stored
        if stored:
            self._seeds = (
                _seeds(self._generator)
                if temperature
                else itertools.repeat(torch.zeros((), dtype=torch.int64, device=device))
            )
            self._settings = [
                torch.full((), min(temperature, _FP32.max), dtype=torch.float32, device=device),
                torch.full((), min(top_k or 0, 2**31 - 1), dtype=torch.int64, device=device),
                torch.full((), top_p or 1, dtype=torch.float32, device=device),
            ]

    def __call__(self, logits: Tensor) -> Tensor:
        """The tokens, [batch, 1], for logits of [batch, vocabulary]."""
        if self._stored:
            return self._stored(logits, next(self._seeds), *self._settings)[:, None]
        if not self._temperature:
            return logits.argmax(-1, keepdim=True)
        rows, size = logits.shape
        kept = min(self._top_k or size, size)
        if kept == size:
            if self._top_p is None:
                return self._perturbed(logits).argmax(-1, keepdim=True)
            draws = math.ceil(math.log(_ALL_MISS) / math.log1p(-self._top_p))
            if rows * draws <= _MAX_DRAWS:
                return self._by_rejection(logits, self._top_p, draws)
        values, tokens = logits.topk(kept)
        if self._top_p is not None:
            weights = self._weights(values, values[:, :1])
            mass = weights.cumsum(-1)
            outside = mass - weights > self._top_p * mass[:, -1:]
            values = values.masked_fill(outside, -math.inf)
        return tokens.gather(1, self._perturbed(values).argmax(-1, keepdim=True))

    def _by_rejection(self, logits: Tensor, top_p: float, draws: int) -> Tensor:
        """The first of several draws whose likelier tokens hold no more than `top_p` in all."""
        top, likeliest = logits.max(-1, keepdim=True)
        drawn = self._perturbed(logits[:, None].expand(-1, draws, -1)).argmax(-1)
        candidates = torch.cat([drawn, likeliest], 1)  # [batch, draws + 1]
        weights = self._weights(logits, top)
        likelier = weights[:, None] > weights.gather(1, candidates)[..., None]
        inside = (weights[:, None] * likelier).sum(-1) <= top_p * weights.sum(-1, keepdim=True)
        return candidates.gather(1, inside.view(torch.uint8).argmax(-1, keepdim=True))

    def _perturbed(self, logits: Tensor) -> Tensor:
        """`logits` with Gumbel noise, so that their argmax is a draw from their softmax."""
        noise = torch.empty(logits.shape, dtype=torch.float32, device=logits.device)
        noise.exponential_(generator=self._generator).log_()
        return torch.add(logits, noise, alpha=-self._temperature)

    def _weights(self, logits: Tensor, top: Tensor) -> Tensor:
        """The softmax, but for its divisor."""
        temperature = max(self._temperature, _FP32.tiny)
        return (logits - top.float()).div_(temperature).exp_()


def _seeds(generator: torch.Generator) -> Iterator[Tensor]:
    """A seed for each step. They are drawn many at once, which saves each step a launch."""
    while True:
        # In rows of 16 bytes, since a kernel's input is copied unless it is aligned.
        rows = torch.empty(_SEEDS_AT_ONCE, 2, dtype=torch.int64, device=generator.device)
        rows.random_(generator=generator)
        yield from (rows[index, 0] for index in range(_SEEDS_AT_ONCE))
