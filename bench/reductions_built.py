"""Fused functions and cross entropy beside their peers, and what a call costs the host.

Usage: python -m bench.reductions_built [--tables=fused,loss,tiny,enable,first]
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from absl import app, flags
from torch import Tensor

from bench import reduction_suite, table, timing
from truefold import reductions

_TABLES = flags.DEFINE_list("tables", ["fused", "loss", "tiny", "enable", "first"], "What to run.")

_FIRST_CALL = """
import sys, time, torch
x = torch.randn(1024, 1000, device="cuda")
x.sum().item()
start = time.perf_counter()
if sys.argv[1] == "ours":
    from truefold.reductions import argmax
else:
    argmax = torch.compile(lambda x, dim: x.argmax(dim))
found = argmax(x, 1).tolist()
print(time.perf_counter() - start, "triton" in sys.modules)
assert found == x.argmax(1).tolist()
"""


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * (variance + 1e-5).rsqrt() * weight + bias


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def cosine_similarity(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1) * (a.square().sum(-1) * b.square().sum(-1)).rsqrt()


def masked_mean(x: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, x, 0).sum(-1) / mask.sum(-1)


def nearest_centroid(points: Tensor, centroids: Tensor) -> Tensor:
    return (points[:, None] - centroids).square().sum(-1).argmin(-1)


def _random(*sizes: int) -> Tensor:
    return torch.randn(sizes, device="cuda", dtype=torch.bfloat16)


def _fused_cases() -> list[tuple[Callable[..., Tensor], tuple[Tensor, ...]]]:
    cases: list[tuple[Callable[..., Tensor], tuple[Tensor, ...]]] = []
    for rows, width in ((16384, 4096), (65536, 768)):
        x, weight = _random(rows, width), _random(width)
        cases += [
            (layer_norm, (x, weight, _random(width))),
            (rms_norm, (x, weight)),
            (cosine_similarity, (x, _random(rows, width))),
            (masked_mean, (x, _random(rows, width) > 0)),
        ]
    for points, centroids, width in ((262144, 256, 3), (65536, 256, 32)):
        # Small integers, so that every peer finds the same distances.
        made = [_random(count, width).float().mul(4).round() for count in (points, centroids)]
        cases.append((nearest_centroid, tuple(made)))
    return cases


def fused() -> str:
    rows = []
    for function, args in _fused_cases():
        torch.compiler.reset()
        forms = (reductions.fuse(function), torch.compile(function, dynamic=False), function)
        calls = [functools.partial(form, *args) for form in forms]
        for call in calls[:2]:
            torch.testing.assert_close(call(), calls[2](), rtol=0.05, atol=0.1)
        sizes = " and ".join(" x ".join(map(str, a.shape)) for a in args[:2] if a.dim() > 1)
        times = [timing.gpu_microseconds(call, runs=25) for call in calls]
        rows.append([function.__name__, sizes, *times, timing.temporary_bytes(calls[0])])
    return table.markdown(
        ["function", "sizes", "ours", "Inductor", "eager", "our extra bytes"], rows
    )


def loss() -> str:
    x = _random(8192, 50257).requires_grad_()
    target = torch.randint(50257, (8192,), device="cuda")

    def both_ways(function: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        found = function(x, target)
        return found, torch.autograd.grad(found, x)[0]

    forms: dict[str, Any] = {"ours": reductions.cross_entropy, "eager": F.cross_entropy}
    forms["Inductor"] = torch.compile(F.cross_entropy)
    rows = []
    for name, function in forms.items():
        call = functools.partial(both_ways, function)
        torch.testing.assert_close(call(), both_ways(F.cross_entropy), rtol=0.1, atol=1e-8)
        rows.append([name, timing.gpu_microseconds(call), timing.extra_bytes(call) / 1e6])
    return table.markdown(["8192 x 50257 bf16", "forward and backward", "peak extra MB"], rows)


def tiny() -> str:
    x, rows = torch.randn(8, 64, device="cuda"), []
    for name in reduction_suite.OPERATIONS:
        calls = [functools.partial(getattr(module, name), x, 1) for module in (reductions, torch)]
        # In turns, so that a drift in the host's speed meets both.
        turns = [[timing.wall_microseconds(call, 500, 3) for call in calls] for _ in range(7)]
        rows.append([name, *torch.tensor(turns).median(0).values.tolist()])
    return table.markdown(["8 x 64 fp32", "wall: ours", "torch"], rows)


def enable() -> str:
    rows = []
    for power in (20, 22, 23, 24, 26):
        x, times = _random(2**power // 1024, 1024), []
        for name in ("argmax", "sum", "softmax"):
            call = functools.partial(getattr(torch, name), x, 1)
            with reductions.enable(min_elements=0):
                times.append(timing.wall_microseconds(call))
            times.append(timing.wall_microseconds(call))
        rows.append([f"2^{power}", *times])
    names = [f"{name} {state}" for name in ("argmax", "sum", "softmax") for state in ("on", "off")]
    return table.markdown(["bf16 elements, wall", *names], rows)


def first() -> str:
    rows = []
    for who in ("ours", "torch.compile"):
        with tempfile.TemporaryDirectory() as folder:
            caches = ("TRUEFOLD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
            env = {**os.environ, **dict.fromkeys(caches, folder)}
            for state in ("cold", "warm"):
                command = [sys.executable, "-c", _FIRST_CALL, who]
                seconds, imported = subprocess.check_output(command, env=env, text=True).split()
                rows.append([who, state, float(seconds), imported])
    return table.markdown(["first call", "cache", "seconds", "imports Triton"], rows)


def main(_: list[str]) -> None:
    timing.require_gpu()
    tables = {each.__name__: each for each in (fused, loss, tiny, enable, first)}
    print(f"{timing.machine()}. Microseconds, unless a column says otherwise.")
    for name in _TABLES.value:
        print(f"\n{tables[name]()}", flush=True)


if __name__ == "__main__":
    app.run(main)
