"""Times the tiles around the one that the rule picks. This is how the rule's numbers are found.

Usage: python -m bench.reductions_tune [--operations=argmax,softmax] [--shapes=other]
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from absl import app, flags

from bench import reduction_suite, timing
from bench.reduction_suite import Case
from truefold.compat import compiler, launcher
from truefold.compat.kernel import KernelSource
from truefold.kernelgen.tiling import forcing, heuristics
from truefold.kernelgen.tiling.layout import Layout
from truefold.kernelgen.tiling.sizing import Choice
from truefold.kernelgen.tiling.workload import Workload
from truefold.reductions import inspection

_OPERATIONS = flags.DEFINE_list("operations", ["max", "var_mean", "softmax"], "What to tune.")
_DTYPES = flags.DEFINE_list("dtypes", ["bf16"], "In which types.")
_SHAPES = flags.DEFINE_enum("shapes", "suite", ["suite", "other", "all"], "On which shapes.")
_JSON = flags.DEFINE_string("json", None, "A file for every measurement.")

# Factors for rows, lanes, unroll, warps and splits.
_MOVES = [
    (1, 1, 1, 1, 0.5),
    (1, 1, 1, 1, 2),
    (1, 1, 1, 1, 4),
    (1, 0.5, 2, 0.5, 2),
    (1, 2, 0.5, 2, 0.5),
    (1, 0.5, 1, 0.5, 2),
    (1, 2, 1, 2, 0.5),
    (1, 1, 2, 1, 1),
    (1, 1, 0.5, 1, 2),
    (2, 0.5, 2, 1, 2),
    (0.5, 2, 0.5, 1, 0.5),
    (2, 0.5, 1, 1, 2),
    (0.5, 2, 1, 1, 0.5),
    (0.5, 1, 1, 1, 1),
    (2, 1, 1, 1, 1),
    (1, 1, 1, 2, 1),
    (1, 1, 1, 0.5, 1),
]


def neighbours(choice: Choice, length: int) -> list[Choice]:
    """`choice`, and the valid choices one move away."""
    tile, splits = dataclasses.replace(choice[0], fitted=False), choice[1]
    found = [choice]
    for move in _MOVES:
        now = (tile.rows, tile.lanes, tile.unroll, tile.warps, splits if tile.split else 4)
        rows, lanes, unroll, warps, parts = (int(a * b) for a, b in zip(now, move, strict=True))
        covers = tile.looped or length <= lanes * unroll <= tile.lanes * tile.unroll
        whole = (rows if tile.across_rows else lanes) >= tile.vector
        if min(rows, lanes, unroll, warps, parts) < 1 or warps > 32 or not (covers and whole):
            continue
        if tile.rows == 1 and rows > 1:
            continue
        moved = dataclasses.replace(tile, rows=rows, lanes=lanes, unroll=unroll, warps=warps)
        found.append((moved, parts if tile.split else 1))
    if not tile.looped and length > 8:
        found += [(dataclasses.replace(tile, looped=True, unroll=u), 1) for u in (2, 4, 8)]
    return list(dict.fromkeys(found))


def candidates(case: Case) -> list[Choice]:
    found: list[Choice] = []

    def spy(layout: Layout, work: Workload, processors: int) -> Choice:
        found.extend(neighbours(heuristics.by_size(layout, work, processors), layout.length))
        return found[0]

    with forcing.using(spy):
        inspection.kernels_of(case.function(), case.tensor("meta"))
    return found


def fixed(choice: Choice) -> contextlib.AbstractContextManager[None]:
    return forcing.using(lambda layout, work, processors: choice)


def tune(plans: dict[Case, list[Choice]], path: str | None) -> None:
    sources: set[KernelSource] = set()
    for case, choices in plans.items():
        for choice in choices:
            with fixed(choice):
                sources.update(inspection.kernels_of(case.function(), case.tensor("meta")))
    build = functools.partial(compiler.compile_kernel, arch=launcher.device_arch(0))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(build, sources))
    print(timing.machine())
    records = []
    for case, choices in plans.items():
        floor, call = case.floor_microseconds(), functools.partial(case.function(), case.tensor())
        ratios = {}
        for choice in choices:
            with fixed(choice):
                ratios[_name(choice)] = round(timing.gpu_microseconds(call, runs=5) / floor, 2)
        ranked = [f"{name} {ratios[name]}" for name in sorted(ratios, key=ratios.__getitem__)]
        title, rule = f"{case.operation} {case.dtype} {case.label}", _name(choices[0])
        print(f"{title}: floor {floor:.1f}; rule {rule} {ratios[rule]}; best {ranked[:2]}")
        records.append({"case": title, "floor": floor, "ratios": ratios})
    if path:
        Path(path).write_text(json.dumps(records))


def _name(choice: Choice) -> str:
    tile, splits = choice
    kind = "L" if tile.looped else "P"
    return f"{kind}{tile.rows}x{tile.lanes}u{tile.unroll}v{tile.vector}w{tile.warps}s{splits}"


def main(_: list[str]) -> None:
    timing.require_gpu()
    suite, other = reduction_suite.SHAPES, reduction_suite.OTHER_SHAPES
    shapes = {"suite": suite, "other": other, "all": suite + other}[_SHAPES.value]
    cases = reduction_suite.cases(shapes, tuple(_OPERATIONS.value))
    tune({case: candidates(case) for case in cases if case.dtype in _DTYPES.value}, _JSON.value)


if __name__ == "__main__":
    app.run(main)
