"""A Llama-style decoder in plain torch, with a static cache, for benchmarks and tests."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    """The defaults are those of Llama 3.2 1B."""

    layers: int = 16
    width: int = 2048
    heads: int = 32
    kv_heads: int = 8
    hidden: int = 8192
    vocabulary: int = 128256


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + torch.randn(width) / 10)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-5)).to(x.dtype)


class Layer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, shape: Shape, batch: int, length: int) -> None:
        super().__init__()
        width, self.head = shape.width, shape.width // shape.heads
        self.first_norm, self.second_norm = Norm(width), Norm(width)
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (
            nn.Linear(width, shape.kv_heads * self.head, bias=False) for _ in range(2)
        )
        self.gate, self.up = (nn.Linear(width, shape.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.hidden, width, bias=False)
        for name in ("keys", "values"):
            cache = torch.zeros(batch, shape.kv_heads, length, self.head)
            self.register_buffer(name, cache, persistent=False)

    def forward(
        self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, mask: Tensor
    ) -> Tensor:
        normed, batch = self.first_norm(x), x.shape[0]
        q, k, v = (
            each(normed).unflatten(-1, (-1, self.head)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        self.keys[:batch, :, positions] = _rotated(k, cos, sin)
        self.values[:batch, :, positions] = v
        mixed = F.scaled_dot_product_attention(
            _rotated(q, cos, sin), self.keys[:batch], self.values[:batch], mask, enable_gqa=True
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))  # type: ignore[no-any-return]


class Decoder(nn.Module):
    """From `tokens`, [batch, length], and their `positions`, [length], to the last one's logits."""

    cos: Tensor
    sin: Tensor

    def __init__(self, shape: Shape, batch: int, length: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(shape.vocabulary, shape.width)
        self.layers = nn.ModuleList(Layer(shape, batch, length) for _ in range(shape.layers))
        self.norm, self.head = (
            Norm(shape.width),
            nn.Linear(shape.width, shape.vocabulary, bias=False),
        )
        half = shape.width // shape.heads // 2
        speeds = 1e4 ** (-torch.arange(half).float() / half)
        angles, dtype = (
            torch.outer(torch.arange(length), speeds).repeat(1, 2),
            self.head.weight.dtype,
        )
        self.register_buffer("cos", angles.cos().to(dtype), persistent=False)
        self.register_buffer("sin", angles.sin().to(dtype), persistent=False)
        self.requires_grad_(False)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x, cos, sin = self.embed(tokens), self.cos[positions], self.sin[positions]
        mask = torch.arange(len(self.cos), device=tokens.device) <= positions[:, None]
        for layer in self.layers:
            x = layer(x, positions, cos, sin, mask)
        return self.head(self.norm(x[:, -1]))  # type: ignore[no-any-return]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin
