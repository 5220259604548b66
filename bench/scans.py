"""The scans, beside a copy of as many bytes, eager torch and Inductor.

Usage: python -m bench.scans [--operations=cumsum,cummax] [--noinductor] [--report=DIR] [--tune]

With --tune, it times the tiles around the one that the rule picks, and no peers.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from absl import app, flags
from torch import Tensor

from bench import contest, table, timing
from truefold import reductions
from truefold.compat import compiler, launcher
from truefold.compat.kernel import KernelSource
from truefold.kernelgen.emit.scan_kernel import looks_back
from truefold.kernelgen.tiling import scan_tiles
from truefold.kernelgen.tiling.kernel_spec import Tile
from truefold.kernelgen.tiling.layout import Layout
from truefold.kernelgen.tiling.sizing import Choice, ceil_div
from truefold.reductions.inspection import kernels_of

OPERATIONS = ["cumsum", "cumprod", "cummax", "logcumsumexp", "reversed cumsum", "recurrence"]

_OPERATIONS = flags.DEFINE_list("operations", OPERATIONS, "What to run.")
_INDUCTOR = flags.DEFINE_bool("inductor", True, "Also time torch.compile, which is slow to start.")
_REPORT = flags.DEFINE_string("report", None, "A folder for the summary and the CSV.")
_TUNE = flags.DEFINE_bool("tune", False, "Time other tiles, and no peers.")
_TOY = flags.DEFINE_bool("toy", False, "Try the benchmark out on the CPU, at a tiny size.")
_WORKERS = flags.DEFINE_integer("workers", 12, "Processes that compile.")

# Sizes and a dim. Every operation runs on the first few, and cumsum on all, in two types.
COMMON = [((1 << 22, 16), 1), ((16384, 4096), 1), ((1 << 25,), 0), ((16384, 4096), 0)]
OTHERS = [
    ((600_000, 101), 1),
    ((131072, 512), 1),
    ((1024, 50257), 1),
    ((256, 151936), 1),
    ((32, 1 << 21), 1),
    ((32, 1 << 21), 0),
    ((16, 2048, 2048), 1),
    ((65536, 1001), 0),
    ((1 << 21, 16), 0),
]

_RATIOS = ["ours / copy", "eager / ours", "Inductor / ours"]
_HEADER = ["call", "copy", "ours", "eager", "Inductor", *_RATIOS]

recurrence = reductions.define(
    "recurrence",
    identity=(1.0, 0.0),
    lift=lambda ab, index: ab,
    combine=lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]),
    finalize=lambda state: state[1],
)


class Case(NamedTuple):
    operation: str
    sizes: tuple[int, ...]
    dim: int
    dtype: torch.dtype
    device: str = "cuda"

    def __str__(self) -> str:
        kind = str(self.dtype).removeprefix("torch.")
        return f"{self.operation}, {kind}, {' x '.join(map(str, self.sizes))}, dim {self.dim}"

    def inputs(self, device: str | None = None) -> list[Tensor]:
        torch.manual_seed(0)
        x = torch.randn(self.sizes, device=device or self.device)
        if self.operation == "cumprod":
            x = x.sign()
        return [x.to(self.dtype), *([x.sigmoid()] if self.operation == "recurrence" else [])]

    def in_torch(self, x: Tensor) -> Any:
        if self.operation == "reversed cumsum":  # The gradient of cumsum.
            return x.flip(self.dim).cumsum(self.dim).flip(self.dim)
        return getattr(torch, self.operation)(x, self.dim)

    def ours(self) -> Callable[..., Any]:
        if self.operation == "recurrence":
            return lambda b, a: recurrence.scan((a, b), self.dim)
        if self.operation == "reversed cumsum":
            return reductions.fuse(self.in_torch)
        return functools.partial(getattr(reductions, self.operation), dim=self.dim)

    def contenders(self, inductor: bool) -> dict[str, Callable[..., Any]]:
        found = {"ours": self.ours()}
        if self.operation != "recurrence":
            found["eager"] = self.in_torch
            if inductor:
                torch.compiler.reset()
                found["Inductor"] = torch.compile(self.in_torch, dynamic=False, fullgraph=True)
        return found

    def copy_microseconds(self) -> float:
        """A copy that reads and writes as many bytes in all."""
        more = {"cummax": 8, "recurrence": 4}.get(self.operation, 0)
        size = math.prod(self.sizes) * (2 * self.dtype.itemsize + more) // 2
        return _copy_microseconds(size, self.device)

    def check(self, inputs: Sequence[Tensor]) -> None:
        """Against torch in float32, or for the recurrence, against its own equation."""
        assert reductions.explain(self.ours(), *inputs).route == "gpu" or self.device == "cpu"
        found = self.ours()(*inputs)
        if self.operation == "recurrence":
            h, b, a = (each.movedim(self.dim, 0) for each in (found, *inputs))
            found, expected = h[1:], a[1:] * h[:-1] + b[1:]
        else:
            # Along rows, since torch takes most of a second down a long column.
            rows = inputs[0].float().movedim(self.dim, -1).contiguous()
            expected = self._replace(dim=-1).in_torch(rows)
            if self.operation == "cummax":
                found, expected = found.indices, expected.indices
            found = found.movedim(self.dim, -1)
        assert (found - expected).float().norm() <= 0.01 * expected.float().norm()


@functools.cache
def _copy_microseconds(size: int, device: str) -> float:
    return contest.microseconds(torch.zeros(size, dtype=torch.uint8, device=device).clone, device)


def _microseconds(function: Callable[..., Any], inputs: Sequence[Tensor], device: str) -> float:
    """A call that takes over a millisecond is timed only once."""
    call = functools.partial(function, *inputs)
    once = contest.microseconds(call, device, runs=1)
    return once if once > 1000 else contest.microseconds(call, device, runs=7)


def _warm(case: Case, inductor: bool) -> None:
    inputs = case.inputs()
    for name, function in case.contenders(inductor).items():
        if name != "eager":
            function(*inputs)
    torch.cuda.empty_cache()


def _row(case: Case, inductor: bool, compiles: bool) -> list[Any]:
    inputs = case.inputs()
    times: dict[str, Any] = {} if compiles else {"Inductor": "failed"}
    for name, function in case.contenders(inductor and compiles).items():
        times[name] = contest.cell(f"{case}: {name}", _microseconds, function, inputs, case.device)
    times["ours"] = contest.cell(str(case), case.check, inputs) or times["ours"]
    copy, ours = case.copy_microseconds(), times["ours"]
    peers = [times.get("eager"), times.get("Inductor")]
    ratios = [contest.ratio(ours, copy), *(contest.ratio(peer, ours) for peer in peers)]
    return [case, copy, ours, *peers, *ratios]


def summary(rows: Sequence[Sequence[Any]]) -> str:
    """Geometric means for each operation, then the rows that a peer wins."""

    def line(name: str, some: Sequence[Sequence[Any]]) -> list[Any]:
        means = [contest.geometric_mean(row[column] for row in some) for column in (-3, -2, -1)]
        worst = max(some, key=lambda row: row[-3] or 0)
        return [name, len(some), *means, worst[-3], str(worst[0]).partition(", ")[2]]

    groups: dict[str, list[Sequence[Any]]] = {}
    for row in rows:
        groups.setdefault(str(row[0]).partition(", ")[0], []).append(row)
    lines = [*(line(*each) for each in groups.items()), [*line("all", rows)[:5], None, None]]
    means = table.markdown(["", "rows", *_RATIOS, "worst / copy", "at"], lines)
    lost = [row[:5] for row in rows if contest.behind(*row[2:5])]
    losses = table.markdown(["lost", *_HEADER[1:5]], lost) if lost else "No row is lost to a peer."
    return f"{means}\n\n{losses}"


def compare(cases: Sequence[Case], inductor: bool, workers: int, report: str | None) -> None:
    failed = contest.warm_caches(_warm, [(case, inductor) for case in cases], workers)
    rows = [_row(case, inductor, (case, inductor) not in failed) for case in cases]
    table.report(summary(rows), _HEADER, rows, Path(report, "scans") if report else None)


# Factors for rows, lanes, unroll, warps and splits.
_MOVES = [
    (1, 1, 1, 1, 0.5),
    (1, 1, 1, 1, 2),
    (1, 1, 1, 2, 1),
    (1, 2, 1, 1, 1),
    (1, 0.5, 1, 1, 2),
    (1, 2, 1, 2, 0.5),
    (1, 0.5, 1, 0.5, 2),
    (1, 0.25, 1, 0.25, 4),
    (1, 4, 1, 4, 0.25),
    (1, 1, 0.5, 1, 1),
    (1, 0.5, 2, 0.5, 2),
    (0.5, 1, 1, 1, 1),
    (0.5, 1, 1, 0.5, 1),
    (0.5, 2, 1, 1, 0.5),
    (2, 1, 1, 2, 1),
    (2, 0.5, 1, 1, 2),
]


def neighbours(choice: Choice, layout: Layout) -> list[Choice]:
    """`choice`, and the valid choices one move away, splitting or not among them."""
    (tile, splits), found = choice, [choice]
    if looks_back(tile):
        two_passes = dataclasses.replace(tile, lanes=2048, warps=4, looped=True)
        return list(dict.fromkeys([choice, *_looking_back(tile, layout), (two_passes, 1024)]))
    for move in _MOVES:
        now = (tile.rows, tile.lanes, tile.unroll, tile.warps, splits if tile.split else 4)
        rows, lanes, unroll, warps, parts = (int(a * b) for a, b in zip(now, move, strict=True))
        covers = tile.looped or lanes == tile.lanes
        whole = (rows if tile.across_rows else lanes) >= tile.vector and (layout.kept or rows == 1)
        whole = whole and (not tile.peel or (rows == unroll == 1 and tile.peel <= 32 * warps))
        if min(rows, lanes, unroll, warps, parts // 2) >= 1 and warps <= 32 and covers and whole:
            moved = dataclasses.replace(tile, rows=rows, lanes=lanes, unroll=unroll, warps=warps)
            found.append((moved, parts if tile.split else 1))
    if tile.looped and tile.rows == 1 and not tile.peel and layout.length > 32768:
        found.append((Tile(1, 4096, 1, 8, tile.vector, split=True), ceil_div(layout.length, 4096)))
    if tile.looped:
        found.append((dataclasses.replace(tile, prefetch=not tile.prefetch), splits))
    if tile.looped and layout.rows >= 32 and not tile.peel:
        found.append((dataclasses.replace(tile, split=not tile.split), 1 if tile.split else 4))
    return [
        (each, parts)
        for each, parts in dict.fromkeys(found)
        if not each.split or layout.length > each.lanes * each.unroll
    ]


def _looking_back(tile: Tile, layout: Layout) -> list[Choice]:
    held = tile.lanes // tile.warps
    sizes = [(warps * each, warps) for warps in (4, 8, 16) for each in (held // 2, held, 2 * held)]
    return [
        (dataclasses.replace(tile, lanes=lanes, warps=warps), ceil_div(layout.length, lanes))
        for lanes, warps in sizes
    ]


def _fixed(choice: Choice) -> contextlib.AbstractContextManager[None]:
    return scan_tiles.using(lambda layout, work, processors: choice)


def _candidates(case: Case) -> dict[Choice, Sequence[KernelSource]]:
    choices: list[Choice] = []

    def spy(layout: Layout, work: scan_tiles.ScanWork, processors: int) -> Choice:
        choices.extend(neighbours(scan_tiles.by_size(layout, work, processors), layout))
        return choices[0]

    def sources(heuristic: contextlib.AbstractContextManager[None]) -> Sequence[KernelSource]:
        with heuristic:
            return kernels_of(case.ours(), *case.inputs("meta"))

    sources(scan_tiles.using(spy))
    return {choice: sources(_fixed(choice)) for choice in choices}


def _name(choice: Choice) -> str:
    tile, splits = choice
    sizes = f"{tile.rows}x{tile.lanes}u{tile.unroll}v{tile.vector}w{tile.warps}s{splits}"
    return sizes + "p" * tile.prefetch


def tune(cases: Sequence[Case], workers: int) -> None:
    plans = {case: _candidates(case) for case in cases}
    if workers:
        sources = {source for found in plans.values() for some in found.values() for source in some}
        with ThreadPoolExecutor(workers) as pool:
            for source in sources:
                pool.submit(compiler.compile_kernel, source, launcher.device_arch(0))
    print("A tile is rows x lanes, then unroll, vector, warps, splits, and p if it prefetches.")
    print("Times are over a copy's.")
    for case, choices in plans.items():
        copy, call = case.copy_microseconds(), functools.partial(case.ours(), *case.inputs())
        ratios = {}
        for choice in choices:
            with _fixed(choice):
                time = contest.cell(
                    f"{case}: {_name(choice)}", contest.microseconds, call, case.device, 5
                )
            ratios[_name(choice)] = contest.ratio(time, copy) or math.inf
        rule = next(iter(ratios))
        ranked = ", ".join(f"{n} {ratios[n]:.2f}" for n in sorted(ratios, key=ratios.__getitem__))
        print(f"{case}: rule {rule} {ratios[rule]:.2f}; {ranked}", flush=True)


def main(_: list[str]) -> None:
    names, workers = _OPERATIONS.value, 0 if _TOY.value else _WORKERS.value
    if unknown := set(names) - set(OPERATIONS):
        raise app.UsageError(f"unknown operations {sorted(unknown)}; there are {OPERATIONS}")
    if _TOY.value:
        cases = [Case(name, (40, 8), n % 2, torch.float32, "cpu") for n, name in enumerate(names)]
    else:
        timing.require_gpu()
        cases = [
            Case(name, sizes, dim, dtype)
            for name in names
            for sizes, dim in COMMON + (OTHERS if name == "cumsum" else [])
            for dtype in (torch.float32, torch.bfloat16)[: 1 + (name == "cumsum")]
        ]
    print(f"{timing.machine()}. Microseconds.")
    if _TUNE.value:
        tune(cases, workers)
    else:
        compare(cases, _INDUCTOR.value, workers, _REPORT.value)


if __name__ == "__main__":
    app.run(main)
