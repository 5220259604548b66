"""Several ways to compute one thing: compiled side by side, checked, then timed one at a time."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from bench import timing


def warm_caches(run: Callable[..., object], jobs: Sequence[Sequence[Any]], workers: int) -> None:
    """Calls `run(*job)` in other processes, which leaves what it compiles in the disk caches.

    A job that fails here fails again when it is timed, and is reported then.
    """
    if workers and jobs:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(min(workers, len(jobs)), context) as pool:
            for future in [pool.submit(run, *job) for job in jobs]:
                with contextlib.suppress(Exception):
                    future.result()


def cell(label: str, measure: Callable[..., Any], *args: Any) -> Any:
    """What `measure(*args)` gives, or a word for why it gave nothing. The rest goes to stderr."""
    try:
        return measure(*args)
    except Exception as error:
        print(f"{label}: {type(error).__name__}: {error}"[:500], file=sys.stderr)
        if isinstance(error, ImportError):
            return "not installed"
        return "disagrees" if isinstance(error, AssertionError) else "failed"


def microseconds(call: Callable[[], object], device: str, runs: int = 15) -> float:
    """The GPU's time, or on the CPU, which only tries a benchmark out, the wall's."""
    if device == "cuda":
        return timing.gpu_microseconds(call, runs)
    return timing.wall_microseconds(call, calls=1, runs=1)


def ratio(a: object, b: object) -> float | None:
    """`a / b`, if both were measured."""
    return a / b if isinstance(a, float) and isinstance(b, float) else None


def geometric_mean(values: Iterable[float | None]) -> float | None:
    logs = [math.log(each) for each in values if each]
    return math.exp(sum(logs) / len(logs)) if logs else None
