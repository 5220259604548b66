"""A linear layer and its loss, forward and backward, beside its bare products and its peers.

Usage: python -m bench.head [--tables=loss,scratch,log_probs] [--toy]

The peers beyond torch are the packages liger-kernel and cut-cross-entropy.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from absl import app, flags
from torch import Tensor

from bench import contest, table, timing
from truefold import reductions

_TABLES = flags.DEFINE_list("tables", ["loss", "scratch", "log_probs"], "What to run.")
_TOY = flags.DEFINE_bool("toy", False, "Try the benchmark out on the CPU, at a tiny size.")
_WORKERS = flags.DEFINE_integer("workers", 8, "Processes that compile the peers.")

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
Call = Callable[[], object]


class Case(NamedTuple):
    tokens: int
    width: int
    classes: int
    device: str = "cuda"

    def __str__(self) -> str:
        return f"{self.tokens} x {self.width} x {self.classes}"

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        torch.manual_seed(0)
        x = torch.randn(self.tokens, self.width, device=self.device)
        w = torch.randn(self.classes, self.width, device=self.device) * self.width**-0.5
        target = torch.randint(self.classes, (self.tokens,), device=self.device)
        return x.bfloat16().requires_grad_(), w.bfloat16().requires_grad_(), target


CASES = [
    Case(8192, 2048, 128256),
    Case(16384, 896, 151936),
    Case(8192, 768, 50257),
    Case(8192, 4096, 32000),
    Case(8192, 2304, 256000),
]


def eager(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, w).float(), target)


def eager_log_probs(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
    """As a policy's loss uses them: each token has a weight of its own."""
    return _weighted(F.linear(x, w).float().log_softmax(-1).gather(1, target[:, None])[:, 0])


def _weighted(log_probs: Tensor) -> Tensor:
    return (log_probs * torch.linspace(0, 1, len(log_probs), device=log_probs.device)).mean()


def _liger() -> Loss:
    from liger_kernel.transformers.fused_linear_cross_entropy import (
        LigerFusedLinearCrossEntropyLoss,
    )

    module = LigerFusedLinearCrossEntropyLoss()
    return lambda x, w, target: module(w, x, target)


def _cut_cross_entropy() -> Any:
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy


def _cut_log_probs() -> Loss:
    losses = _cut_cross_entropy()
    return lambda *args: _weighted(-losses(*args, reduction="none"))


CONTENDERS: dict[str, dict[str, Callable[[], Loss]]] = {
    "loss": {
        "ours": lambda: reductions.linear_cross_entropy,
        "eager": lambda: eager,
        "Inductor": lambda: torch.compile(eager, dynamic=False),
        "Liger": _liger,
        "Cut Cross Entropy": _cut_cross_entropy,
    },
    "log_probs": {
        "ours": lambda: lambda *args: _weighted(reductions.linear_log_probs(*args)),
        "eager": lambda: eager_log_probs,
        "Inductor": lambda: torch.compile(eager_log_probs, dynamic=False),
        "Cut Cross Entropy": _cut_log_probs,
    },
}


def step(loss: Loss, x: Tensor, w: Tensor, target: Tensor) -> list[Tensor]:
    found = loss(x, w, target)
    return [found.detach(), *torch.autograd.grad(found, [x, w])]


def compile_once(kind: str, name: str, case: Case) -> None:
    step(CONTENDERS[kind][name](), *case.tensors())


def bare_products(case: Case) -> Call:
    """The three products alone, with the vocabulary padded to 128."""
    x, w, _ = (t.detach() for t in case._replace(classes=-(-case.classes // 128) * 128).tensors())

    def products() -> object:
        logits = x @ w.t()
        return logits @ w, logits.t() @ x

    return products


def checked(make: Callable[[], Loss], tensors: Sequence[Tensor], expected: list[Tensor]) -> Call:
    call = functools.partial(step, make(), *tensors)
    for found, truth in zip(call(), expected, strict=True):
        error = (found.float() - truth.float()).norm() / truth.float().norm()
        assert error < 0.05, f"a relative error of {error:.3f}"
    return call


def milliseconds(calls: list[Call], device: str) -> dict[Call, float]:
    """The calls take turns, there and back, since the card slows down under sustained load."""
    times: dict[Call, list[float]] = {call: [] for call in calls}
    for call in calls + calls[::-1]:
        times[call].append(contest.microseconds(call, device, runs=1) / 1e3)
    return {call: statistics.mean(each) for call, each in times.items()}


def compare(contenders: dict[str, Callable[[], Loss]], plain: Loss, cases: list[Case]) -> str:
    """A row for each case. The first contender is also given as a multiple of the products."""

    def row(case: Case) -> list[object]:
        torch.compiler.reset()
        tensors, floor = case.tensors(), bare_products(case)
        expected = step(plain, *tensors)
        calls = [
            contest.cell(f"{name}, {case}", checked, make, tensors, expected)
            for name, make in contenders.items()
        ]
        times = milliseconds([floor, *filter(callable, calls)], case.device)

        def shown(call: Call) -> str:
            scratch = timing.temporary_bytes(call) if case.device == "cuda" else torch.nan
            return f"{times[call]:.1f} / {scratch / 1e6:.0f}"

        cells = [shown(each) if callable(each) else each for each in calls]
        return [times[floor], contest.ratio(times.get(calls[0]), times[floor]), *cells]

    header = ["three products, ms", f"{next(iter(contenders))} / products", *contenders]
    rows = [(case, contest.cell(str(case), row, case)) for case in cases]
    return table.markdown(
        ["tokens x width x vocabulary", *header],
        [[case, *([each] * len(header) if isinstance(each, str) else each)] for case, each in rows],
    )


def _limited(megabytes: int) -> Loss:
    return functools.partial(reductions.linear_cross_entropy, max_scratch_bytes=megabytes * 10**6)


def main(_: list[str]) -> None:
    if not _TOY.value:
        timing.require_gpu()
    cases = [Case(64, 16, 301, "cpu")] if _TOY.value else CASES
    limits: dict[str, Callable[[], Loss]] = {
        f"{limit} MB": functools.partial(_limited, limit) for limit in (960, 500, 250, 100)
    }
    tables = {
        "loss": (CONTENDERS["loss"], eager, cases),
        "scratch": (limits, eager, cases[:2]),
        "log_probs": (CONTENDERS["log_probs"], eager_log_probs, cases[:2]),
    }
    jobs = [
        (kind, name, case)
        for kind in CONTENDERS
        for name in CONTENDERS[kind]
        for case in tables[kind][2]
        if kind in _TABLES.value and name != "eager"
    ]
    contest.warm_caches(compile_once, jobs, _WORKERS.value)
    print(f"{timing.machine()}. bf16; ms / MB beyond the inputs and their gradients.")
    for name in _TABLES.value:
        print(f"\n{name}\n\n{compare(*tables[name])}", flush=True)


if __name__ == "__main__":
    app.run(main)
