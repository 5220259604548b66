"""The reduction suite, beside eager torch, Inductor and the floor.

Usage: python -m bench.reductions [--shapes=other|random] [--report=DIR]
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import statistics
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from multiprocessing.synchronize import Lock
from pathlib import Path
from typing import Any

import torch
from absl import app, flags

from bench import reduction_suite, side_by_side, table, timing
from bench.reduction_suite import Case
from truefold import compat, reductions
from truefold.compat import launcher

_SHAPES = flags.DEFINE_enum("shapes", "suite", ["suite", "other", "random"], "Which shapes.")
_SEED = flags.DEFINE_integer("seed", 1, "For the random shapes. The rule was tuned on 0.")
_INDUCTOR = flags.DEFINE_bool("inductor", True, "Also time torch.compile, which is slow to start.")
_REPORT = flags.DEFINE_string("report", None, "A folder for the summary, the plot and the CSV.")

_TIMES = "floor ours mask_and_sum eager inductor wall_ours wall_eager wall_inductor"
_COLUMNS = ["shape", "dim", "dtype", "operation", *(f"{name}_us" for name in _TIMES.split())]

_LARGE_BYTES = 64 << 20
# Below this, a call's host time can exceed its kernel's.
_SMALL_BYTES = 40 << 20
_RUNS = 7
# Each holds about 2 GB of the card.
_MOST_WORKERS = 16
_SECONDS_FOR_A_CASE = 20

Function = Callable[[torch.Tensor], Any]


@dataclass(frozen=True)
class Row:
    """Microseconds on the GPU, and for small inputs, of wall time per call."""

    case: Case
    ours: float
    mask_and_sum: float
    eager: float
    inductor: float | None
    wall: tuple[float | None, ...]
    extra_share: float

    @property
    def floor(self) -> float:
        return self.case.floor_microseconds()

    @property
    def best_peer(self) -> float:
        return min(self.eager, self.inductor or self.eager)


def _tuned_inductor(case: Case, card: Lock) -> Function:
    """Compiles beside the other workers, then takes the `card` for the call that autotunes."""
    from torch._inductor import compile as inductor

    # Dynamo keeps its guards by code object, and a call must not pay for the other cases'.
    plain = case.function(torch)
    own = types.FunctionType(plain.__code__.replace(), plain.__globals__, closure=plain.__closure__)
    with contextlib.ExitStack() as held:

        def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
            compiled = inductor(graph, inputs, {"autotune_local_cache": False})
            held.enter_context(card)
            return compiled

        function: Function = torch.compile(own, backend=backend, dynamic=False, fullgraph=True)
        function(case.tensor())
        torch.cuda.synchronize()
    return function


def _get_ready(cases: Sequence[Case], inductor: bool, card: Lock) -> Callable[[], list[Row]]:
    """Compiles a worker's `cases`. It runs a kernel only while it holds the `card`."""
    arch, compiled = launcher.device_arch(0), {}
    for case in cases:
        with card:
            x = case.tensor()
            torch.cuda.synchronize()
        reductions.precompile(case.function(), x, arch=arch)
        with compat.override(tl_reduce=False):
            reductions.precompile(case.function(), x, arch=arch)
        if inductor:
            compiled[case] = _tuned_inductor(case, card)
        torch.cuda.empty_cache()

    def measure_all() -> list[Row]:
        rows = [measure(case, compiled.get(case)) for case in cases]
        torch.cuda.empty_cache()
        return rows

    return measure_all


def measure_on_all_cores(cases: Sequence[Case], inductor: bool) -> list[Row]:
    """Workers compile together, and then each times its own cases while the others sleep."""
    workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    card = multiprocessing.get_context("spawn").Lock()
    shares = {
        f"worker {n}": functools.partial(_get_ready, cases[n::workers], inductor, card)
        for n in range(workers)
    }
    done = side_by_side.run(shares, patience=_SECONDS_FOR_A_CASE * len(cases))
    found = {row.case: row for rows in done.values() for row in rows}
    return [found[case] for case in cases if case in found]


def measure(case: Case, inductor: Function | None) -> Row:
    functions = {"ours": case.function(), "eager": case.function(torch), "inductor": inductor}
    calls = {name: functools.partial(f, case.tensor()) for name, f in functions.items() if f}
    expected = calls["eager"]()
    check = functools.partial(torch.testing.assert_close, expected=expected, rtol=0.02, atol=0.02)
    if reductions.explain(case.function(), case.tensor()).route != "gpu":
        raise RuntimeError(f"{case} does not reach our kernels")
    for call in calls.values():
        check(call())
    times = {name: timing.gpu_microseconds(call, _RUNS) for name, call in calls.items()}
    with compat.override(tl_reduce=False):
        check(calls["ours"]())
        mask_and_sum = timing.gpu_microseconds(calls["ours"], _RUNS)
    small = case.input_bytes < _SMALL_BYTES
    wall = [timing.wall_microseconds(call) if small else None for call in calls.values()]
    return Row(
        case,
        times["ours"],
        mask_and_sum,
        times["eager"],
        times.get("inductor"),
        (*wall, None)[:3],
        timing.temporary_bytes(calls["ours"]) / case.input_bytes,
    )


def summary(rows: Sequence[Row]) -> str:
    large = [row for row in rows if row.case.input_bytes >= _LARGE_BYTES]
    argmax = [row for row in rows if row.case.operation == "argmax"]

    def line(
        name: str, some: Iterable[Row], ratio: Callable[[Row], float], worst: Any
    ) -> list[Any]:
        some = list(some)
        row = worst(some, key=ratio)
        where = f"{row.case.operation}, {row.case.dtype}, {row.case.label}"
        return [name, statistics.geometric_mean(map(ratio, some)), ratio(row), where]

    lines = [
        line("time over the floor, from 64 MB", large, lambda r: r.ours / r.floor, max),
        line("speed over eager", rows, lambda r: r.eager / r.ours, min),
        line("speed over eager, argmax", argmax, lambda r: r.eager / r.ours, min),
        line("speed over the better baseline", rows, lambda r: r.best_peer / r.ours, min),
        line("time of mask-and-sum over tl.reduce", rows, lambda r: r.mask_and_sum / r.ours, max),
    ]
    if rows[0].inductor:
        lines.insert(
            3, line("speed over Inductor", rows, lambda r: (r.inductor or 0) / r.ours, min)
        )
    extra = max(row.extra_share for row in large)
    behind = sum(row.ours > 1.05 * row.best_peer for row in rows)
    return (
        table.markdown(["", "geometric mean", "worst", "at"], lines)
        + f"\n\n{behind} of {len(rows)} rows are more than 5% behind the better baseline. "
        f"Memory beyond the outputs is at most {extra:.2%} of an input from 64 MB."
    )


def cells(row: Row) -> list[object]:
    """`row` under `_COLUMNS`."""
    case = row.case
    times = (row.floor, row.ours, row.mask_and_sum, row.eager, row.inductor, *row.wall)
    return [*case.label.split(", "), case.dtype, case.operation, *times]


def plot(rows: Sequence[Row], title: str, path: Path) -> None:
    """Speed against size: the bytes that must move over the time, with the floor as a line."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True).flat
    for panel, operation in zip(panels, reduction_suite.OPERATIONS, strict=True):
        some = [row for row in rows if row.case.operation == operation]
        some.sort(key=lambda row: sum(row.case.traffic()))
        sizes = [sum(row.case.traffic()) / 1e6 for row in some]
        for name, style in {
            "floor": "k-",
            "ours": "C0o",
            "eager": "C1x",
            "inductor": "C2+",
        }.items():
            speeds = [
                mb / (getattr(row, name) or torch.nan) for mb, row in zip(sizes, some, strict=True)
            ]
            panel.semilogx(sizes, speeds, style, label=name, markersize=5, linewidth=1)
        panel.set_title(operation)
    panel.legend()
    figure.suptitle(title)
    figure.supxlabel("bytes read and written, MB")
    figure.supylabel("TB/s")
    figure.savefig(path, dpi=90)


def main(_: list[str]) -> None:
    timing.require_gpu()
    shapes = {
        "suite": reduction_suite.SHAPES,
        "other": reduction_suite.OTHER_SHAPES,
        "random": reduction_suite.random_shapes(_SEED.value),
    }
    cases = reduction_suite.cases(shapes[_SHAPES.value])
    rows = measure_on_all_cores(cases, _INDUCTOR.value)
    count = f"{len(rows)} of {len(cases)} cases"
    report = f"{timing.machine()}. Microseconds, for {count}.\n\n{summary(rows)}\n"
    print(report, table.markdown(_COLUMNS, map(cells, rows)), sep="\n")
    if _REPORT.value:
        stem = Path(_REPORT.value, f"reductions-{_SHAPES.value}")
        stem.parent.mkdir(parents=True, exist_ok=True)
        stem.with_suffix(".md").write_text(report)
        table.write_csv(_COLUMNS, map(cells, rows), stem.with_suffix(".csv"))
        plot(rows, timing.machine(), stem.with_suffix(".png"))
    if len(rows) < len(cases):
        raise SystemExit(f"only {count} were measured")


if __name__ == "__main__":
    app.run(main)
