"""symshape beside torch's ShapeEnv, on the same operations.

    python -m bench.symshape

A run counts only if the library gave Python's answers. Each figure is a median of wall
time, with the garbage collector on, so run it on a quiet machine.
"""

from __future__ import annotations

import gc
import itertools
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from absl import app, flags
from torch._dynamo.source import ConstantSource
from torch.fx.experimental import symbolic_shapes

from bench.symshape_workloads import GROWTH, WORKLOADS, Workload
from truefold import symshape

_REPEATS = flags.DEFINE_integer("repeats", 7, "Runs behind each median.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 200, "Steps of the smaller run of each growth row.")

_CHECKS = 5000
_fresh_names = (f"size{number}" for number in itertools.count())


class Ours:
    """One environment. Sizes start at 2, as torch assumes of its own."""

    lib: Any = symshape

    def __init__(self, hints: Sequence[int]) -> None:
        self.env = symshape.ShapeEnv()
        self.sizes = [self.env.symbol(f"t{i}", hint, min=2) for i, hint in enumerate(hints)]

    def compile_guards(self) -> Callable[[dict[str, int]], bool]:
        return self.env.compile_guards()

    def checker(self) -> Callable[[dict[str, int]], bool]:
        return self.env.holds


class Torch:
    """One environment. Its symbols have new names, so torch's global caches have not met them."""

    lib: Any = torch

    def __init__(self, hints: Sequence[int]) -> None:
        self.env = symbolic_shapes.ShapeEnv(duck_shape=False)
        self.sizes: list[Any] = []
        for hint in hints:
            source = ConstantSource(next(_fresh_names))
            symbol = self.env.create_symbol(hint, source, symbolic_shapes.DimDynamic.DYNAMIC)
            self.sizes.append(self.env.create_symintnode(symbol, hint=hint, source=source))

    def compile_guards(self) -> Callable[[dict[str, int]], bool]:
        # torch's own evaluate_guards_expression parses this text at every call, which is slower.
        text = self.env.produce_guards_expression(self.sizes)
        names = dict(symbolic_shapes.SYMPY_INTERP)
        check: Callable[[dict[str, int]], bool] = eval(f"lambda L: {text}", names)
        return check

    checker = compile_guards


def seconds(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def measure(library: type[Ours | Torch], workload: Workload) -> dict[str, float]:
    def first_use() -> tuple[Ours | Torch, list[Any]]:
        made = library(workload.hints)
        return made, workload.function(made.lib, *made.sizes)

    def check_often() -> bool:
        return all(map(check, itertools.repeat(values, _CHECKS)))

    first, (made, results) = seconds(first_use)
    workload.function(made.lib, *made.sizes)
    warm, _ = seconds(workload.function, made.lib, *made.sizes)
    compiling, _ = seconds(made.compile_guards)
    check, values = made.checker(), {f"t{i}": hint for i, hint in enumerate(workload.hints)}
    checking, passed = seconds(check_often)
    hints = [size if isinstance(size, int) else size.node.hint for size in results]
    assert passed and hints == workload.function(symshape, *workload.hints)
    assert not check(dict.fromkeys(values, -1))
    return {
        "first use": first,
        "warm": warm,
        "compile guards": compiling,
        "check guards": checking / _CHECKS,
        "guards": len(made.env.guards),
    }


def import_seconds(statement: str) -> float:
    """In a new process, so that nothing it needs is loaded already."""
    code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    runs = [subprocess.check_output([sys.executable, "-c", code], env=env) for _ in range(4)]
    return statistics.median(map(float, runs[1:]))


def row(name: str, ours: float, theirs: float) -> None:
    figures = f"{ours * 1e6:12.2f} {theirs * 1e6:12.2f} {theirs / ours:8.1f}x"
    print(f"{name:32} {figures}", flush=True)


def compare() -> None:
    print(f"{'microseconds':32} {'symshape':>12} {'torch':>12} {'faster':>9}")
    for name, workload in WORKLOADS.items():
        runs: dict[type[Ours | Torch], list[dict[str, float]]] = {Ours: [], Torch: []}
        for _ in range(_REPEATS.value + 1):
            for library, figures in runs.items():
                gc.collect()
                figures.append(measure(library, workload))
        # The very first run is left out: torch's pays for modules that it imports late.
        ours, theirs = (
            {key: statistics.median(run[key] for run in figures[1:]) for key in figures[0]}
            for figures in runs.values()
        )
        for key in ("first use", "warm", "compile guards", "check guards"):
            row(f"{name}: {key}", ours[key], theirs[key])
        print(f"{name + ': guards made':32} {ours['guards']:12.0f} {theirs['guards']:12.0f}")
    everything = import_seconds("from truefold.symshape import *")
    row("import, beside sympy's", everything, import_seconds("import sympy"))


def growth() -> None:
    few, many = _STEPS.value, 10 * _STEPS.value
    print(f"\n{'microseconds, symshape':32} {f'{few} steps':>12} {f'{many} steps':>12}")
    for name, function in GROWTH.items():
        runs: dict[int, list[float]] = {few: [], many: []}
        for _ in range(_REPEATS.value):
            for steps, times in runs.items():
                gc.collect()
                times.append(seconds(function, symshape.ShapeEnv(), steps)[0])
        small, large = map(statistics.median, runs.values())
        figures = f"{small * 1e6:12.0f} {large * 1e6:12.0f} {large / small:8.1f}x"
        print(f"{name:32} {figures}", flush=True)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()


def main(_: Sequence[str]) -> None:
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {processor()}")
    # Otherwise one full collection of torch's own objects lands in whichever run it happens to.
    gc.freeze()
    compare()
    growth()


if __name__ == "__main__":
    app.run(main)
