"""Top-k and sampling beside eager torch and Inductor.

Usage: python -m bench.selection [--tables=topk,fused,sample] [--report=DIR] [--toy]
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from absl import app, flags
from torch import Tensor

from bench import contest, table, timing
from truefold import reductions

_TABLES = flags.DEFINE_list("tables", ["topk", "fused", "sample"], "What to run.")
_REPORT = flags.DEFINE_string("report", None, "A folder for the summary and the CSV.")
_TOY = flags.DEFINE_bool("toy", False, "Try the benchmark out on the CPU, at a tiny size.")
_WORKERS = flags.DEFINE_integer("workers", 14, "Processes that compile.")

CONTENDERS = ("ours", "eager", "Inductor")
_HEADER = ["kind", "call", "half a copy", *CONTENDERS, "ours, wall"]


class Case(NamedTuple):
    """A table's name, the input, and the keywords of the call."""

    kind: str
    shape: tuple[int, ...]
    options: dict[str, Any]
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value}" for name, value in self.options.items())
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype} {' x '.join(map(str, self.shape))}, {options}"

    def tensor(self) -> Tensor:
        torch.manual_seed(0)
        return (torch.randn(self.shape, device=self.device) * 2).to(self.dtype)


_NUCLEUS = {"temperature": 0.8, "top_p": 0.9}
CASES = [
    Case("topk", (1, 128), {"k": 8}),
    Case("topk", (262144, 64), {"k": 2}),
    Case("topk", (65536, 128), {"k": 8}),
    Case("topk", (16384, 256), {"k": 8}, torch.float32),
    Case("topk", (16384, 1000), {"k": 5}, torch.float32),
    Case("topk", (8192, 1024), {"k": 256}),
    Case("topk", (4096, 16384), {"k": 32}, torch.float32),
    Case("topk", (1, 128256), {"k": 50}),
    Case("topk", (64, 50257), {"k": 40}, torch.float32),
    Case("topk", (1024, 151936), {"k": 50}),
    Case("topk", (256, 151936), {"k": 256}),
    Case("topk", (8, 4_000_000), {"k": 100}, torch.float32),
    Case("topk", (16384, 2048), {"k": 8, "dim": 0}),
    Case("fused", (65536, 128), {"k": 8}),
    Case("fused", (16, 256), {"k": 8}),
    Case("sample", (1, 128256), {"temperature": 0.8}),
    *(Case("sample", (rows, 128256), _NUCLEUS) for rows in (1, 64, 1024)),
    Case("sample", (1, 128256), _NUCLEUS, torch.float32),
    *(Case("sample", (rows, 128256), _NUCLEUS | {"top_k": 50}) for rows in (1, 64)),
    Case("sample", (64, 50257), {"top_p": 0.3, "min_p": 0.05}, torch.float32),
]


def router(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    weights, experts = x.float().softmax(-1).topk(k)
    return weights / weights.sum(-1, keepdim=True), experts


def filtered(
    x: Tensor, temperature: float = 1, top_k: int = 0, top_p: float = 1, min_p: float = 0
) -> tuple[Tensor, Tensor | None]:
    """The usual recipe's logits, and if it sorts them, their order."""
    x, order = x.float() / temperature, None
    if top_k or top_p < 1:
        x, order = x.sort(-1, descending=True)
    if top_k:
        x = x.masked_fill(x < x[:, top_k - 1 : top_k], -torch.inf)
    if top_p < 1:
        p = x.softmax(-1)
        x = x.masked_fill(p.cumsum(-1) - p >= top_p, -torch.inf)
    if min_p:
        x = x.masked_fill((x - x.amax(-1, keepdim=True)).exp() < min_p, -torch.inf)
    return x, order


def by_sorting(x: Tensor, **options: Any) -> Tensor:
    """It draws by a race of exponentials, as `multinomial` does after its checks."""
    x, order = filtered(x, **options)
    drawn = (x.softmax(-1) / torch.empty_like(x).exponential_()).argmax(-1, keepdim=True)
    return (drawn if order is None else order.gather(1, drawn))[:, 0]


def call_of(name: str, case: Case, x: Tensor) -> Callable[[], Any]:
    forms: dict[str, tuple[Any, Any]] = {
        "topk": (reductions.topk, lambda x, **options: torch.topk(x, **options)),
        "fused": (reductions.fuse(router), router),
        "sample": (reductions.sample, by_sorting),
    }
    function = forms[case.kind][name != "ours"]
    if name == "Inductor":
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    return functools.partial(function, x, **case.options)


def compile_once(name: str, case: Case) -> None:
    call_of(name, case, case.tensor())()


def measure(name: str, case: Case, x: Tensor) -> float:
    call = call_of(name, case, x)
    if case.kind == "sample":
        kept = filtered(x, **case.options)[0]
        floor = kept.masked_fill(kept == -torch.inf, torch.inf).amin(-1)
        drawn = x.gather(1, call()[:, None])[:, 0].float() / case.options.get("temperature", 1)
        assert (drawn >= floor - 1e-3).all(), "a token outside the filters was drawn"
    else:
        torch.testing.assert_close(call()[0], call_of("eager", case, x)()[0])
    return contest.microseconds(call, case.device, runs=7)


def row(case: Case, failed: Sequence[object]) -> list[Any]:
    x = case.tensor()
    times = [
        "failed"
        if (name, case) in failed
        else contest.cell(f"{name}, {case}", measure, name, case, x)
        for name in CONTENDERS
    ]
    floor = contest.microseconds(x.clone, case.device, runs=7) / 2
    calls = 100 if case.device == "cuda" else 1
    wall = contest.cell(str(case), timing.wall_microseconds, call_of("ours", case, x), calls, 3)
    return [case.kind, case, floor, *times, wall]


def summary(rows: Sequence[Sequence[Any]]) -> str:
    """Geometric means for each kind, then the rows that a peer wins."""
    lines = []
    for kind in dict.fromkeys(each[0] for each in rows):
        some = [each for each in rows if each[0] == kind]
        gains = [[contest.ratio(each[peer], each[3]) for each in some] for peer in (4, 5)]
        least, call = min(
            (gain or math.inf, str(each[1]))
            for over_one in gains
            for gain, each in zip(over_one, some, strict=True)
        )
        lines.append([kind, len(some), *map(contest.geometric_mean, gains), least, call])
    means = table.markdown(["", "rows", "eager / ours", "Inductor / ours", "least", "at"], lines)
    lost = [each for each in rows if contest.behind(*each[3:6])]
    return f"{means}\n\n{table.markdown(_HEADER, lost) if lost else 'No row is lost to a peer.'}"


def main(_: list[str]) -> None:
    cases = [case for case in CASES if case.kind in _TABLES.value]
    if _TOY.value:
        last = {case.kind: case for case in cases}.values()
        cases = [case._replace(shape=(8, 64), device="cpu") for case in last]
    else:
        timing.require_gpu()
    jobs = [(name, case) for name in ("ours", "Inductor") for case in cases]
    failed = contest.warm_caches(compile_once, jobs, _WORKERS.value)
    print(f"{timing.machine()}. Microseconds of the GPU; the wall time includes the host's work.")
    rows = [row(case, failed) for case in cases]
    stem = Path(_REPORT.value, "selection") if _REPORT.value else None
    table.report(summary(rows), _HEADER, rows, stem)


if __name__ == "__main__":
    app.run(main)
