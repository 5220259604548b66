"""Contenders that get ready together, each in a process of its own, and are timed one at a time."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping
from multiprocessing.connection import Connection
from typing import Any, TypeVar
from unittest import mock

K = TypeVar("K", bound=Hashable)

# It compiles and warms up, and gives the function that measures. It must be picklable.
Contender = Callable[[], Callable[[], Any]]

_MEASURING_SECONDS = 120
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TRUEFOLD_CACHE_DIR")


def run(contenders: Mapping[K, Contender], patience: float, cold: bool = False) -> dict[K, Any]:
    """What each measured. One that fails, or is not ready in `patience` seconds, is left out.

    With `cold`, each gets ready with empty caches and on an equal share of the cores, so that
    their times to compile can be compared.
    """
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + patience
    cores, card = sorted(os.sched_getaffinity(0)), context.RLock()
    share, started = max(1, len(cores) // len(contenders)), {}
    os.environ["OMP_NUM_THREADS"] = "1"
    caches = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    for number, (key, contender) in enumerate(contenders.items()):
        variables = {name: f"{caches.name}/{number}/{name}" for name in _CACHES if cold}
        variables["TORCHINDUCTOR_COMPILE_THREADS"] = str(share)
        own = cores[number * share % len(cores) :][:share] if cold else cores
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(contender, theirs, card, own))
        with mock.patch.dict(os.environ, variables):
            process.start()
        theirs.close()
        started[key] = process, ours

    def answer(key: K, seconds: float) -> Any:
        process, pipe = started[key]
        try:
            ok, value = pipe.recv() if pipe.poll(max(seconds, 0)) else (False, "it was too slow")
        except EOFError:
            ok, value = False, "its process ended"
        if not ok:
            print(f"{key} is left out: {value}", flush=True)
            process.kill()
        return value if ok else None

    try:
        ready = [key for key in started if answer(key, deadline - time.monotonic())]
        results = {}
        for key in ready:
            started[key][1].send("The card is free.")
            results[key] = answer(key, _MEASURING_SECONDS)
            started[key][0].kill()
    finally:
        for process, _ in started.values():
            process.kill()
        caches.cleanup()
    return {key: value for key, value in results.items() if value is not None}


def _serve(contender: Contender, pipe: Connection, card: Any, cores: Iterable[int]) -> None:
    try:
        every_core = os.sched_getaffinity(0)
        _run_on(cores)
        _autotune_in_turns(card)
        measure = contender()
        _run_on(every_core)
        pipe.send((True, "ready"))
        pipe.recv()
        pipe.send((True, measure()))
    except Exception:  # A peer's compiler can raise anything.
        pipe.send((False, traceback.format_exc()[-1500:]))


def _run_on(cores: Iterable[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def _autotune_in_turns(card: Any) -> None:
    """Two autotuners on one card would each time the other's kernels."""
    benchmarker = importlib.import_module("torch._inductor.runtime.benchmarking").benchmarker
    time_alone = benchmarker.benchmark_gpu

    def in_turn(*args: Any, **kwargs: Any) -> Any:
        with card:
            return time_alone(*args, **kwargs)

    benchmarker.benchmark_gpu = in_turn
