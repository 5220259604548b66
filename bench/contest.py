"""Several ways to compute one thing: compiled side by side, checked, then timed one at a time."""

from __future__ import annotations

import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from bench import timing


def warm_caches(
    run: Callable[..., object], jobs: Sequence[Sequence[Any]], workers: int
) -> list[Sequence[Any]]:
    """Calls `run(*job)` in other processes, which leaves what it compiles in the disk caches.

    Gives the jobs that Inductor could not compile, which would be slow to fail again. Any other
    failure is reported when the job is timed.
    """
    if not (workers and jobs):
        return []
    # Or else each process would start a pool of compilers of its own.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with ProcessPoolExecutor(min(workers, len(jobs)), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_is_beyond_inductor, run, job) for job in jobs]
    done = zip(jobs, futures, strict=True)
    return [job for job, future in done if not future.exception() and future.result()]


def _is_beyond_inductor(run: Callable[..., object], job: Sequence[Any]) -> bool:
    try:
        run(*job)
    except Exception as error:
        if type(error).__name__ == "InductorError" and "out of memory" not in str(error):
            print(f"{', '.join(map(str, job))}: {error}"[:500], file=sys.stderr)
            return True
    return False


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


def behind(ours: object, *peers: object) -> bool:
    """Whether a peer is over 2% quicker, or we have no time at all."""
    return not isinstance(ours, float) or any((ratio(ours, peer) or 0) > 1.02 for peer in peers)
