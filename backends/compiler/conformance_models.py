"""The small models of the conformance suite. Each tries one thing that backends get wrong."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

WIDTH = 8


@dataclass(frozen=True)
class Case:
    """A model whose methods all take float32 tensors of `(batch, WIDTH)`.

    Attributes:
        build: Makes the model. For several methods, a dict of models that may share parts.
        tensors: How many tensors a call takes.
        arrange: Turns those into `(args, kwargs)`.
    """

    build: Callable[[], nn.Module | dict[str, nn.Module]]
    tensors: int = 1
    arrange: Callable[..., tuple[tuple[Any, ...], dict[str, Any]]] = lambda *xs: (xs, {})


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


class _Nested(nn.Module):
    def forward(self, pair: tuple[Tensor, Tensor], *, extra: dict[str, Tensor], gain: int) -> Any:
        return {"sum": pair[0] + pair[1], "rest": [extra["z"] * gain, None, (pair[1] * pair[0],)]}


class _Running(nn.Module):
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.zeros(WIDTH))

    def forward(self, x: Tensor) -> Any:
        before = self.total.clone()
        self.total.add_(x.sum(0))
        return x + self.total, before


def _perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(), nn.Linear(16, 3))


def _tied() -> nn.Module:
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(first, nn.ReLU(), second)


def _two_methods() -> dict[str, nn.Module]:
    shared = nn.Linear(WIDTH, WIDTH)
    return {
        "encode": nn.Sequential(shared),
        "score": nn.Sequential(nn.Linear(WIDTH, WIDTH), shared),
    }


def _normalised() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.GELU(), nn.Softmax(-1))


def _branch(x: Tensor) -> Any:
    return torch.cond(x[0, 0] > 0, lambda x: x + 1, lambda x: x * 2, (x,))


CASES = {
    "perceptron": Case(_perceptron),
    "tied weights": Case(_tied),
    "two methods": Case(_two_methods),
    "nested arguments": Case(
        _Nested, 3, lambda x, y, z: (((x, y),), {"extra": {"z": z}, "gain": 3})
    ),
    "normalisation": Case(_normalised),
    "views": Case(lambda: _Function(lambda x: (x + 1).contiguous().view(-1, 2, 4).mT * 2)),
    "sizes as numbers": Case(lambda: _Function(lambda x: (x.sum(0) / x.shape[0], x.shape[0]))),
    "updated buffer": Case(_Running),
    "updated input": Case(lambda: _Function(lambda x: x.mul_(2) + 1)),
    "torch.cond": Case(lambda: _Function(_branch)),
    "sizes from data": Case(lambda: _Function(lambda x: x[x > 0] * 2)),
}
