"""Contenders that get ready together, each in a process of its own, and are timed one at a time."""

from __future__ import annotations

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Hashable, Mapping
from multiprocessing.connection import Connection
from typing import Any, TypeVar

K = TypeVar("K", bound=Hashable)

# It compiles and warms up, and gives the function that measures. It must be picklable.
Contender = Callable[[], Callable[[], Any]]

_MEASURING_SECONDS = 30


def run(contenders: Mapping[K, Contender], patience: float) -> dict[K, Any]:
    """What each measured. One that fails, or is not ready in `patience` seconds, is left out."""
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + patience
    started = {}
    for key, contender in contenders.items():
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(contender, theirs))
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
    finally:
        for process, _ in started.values():
            process.kill()
    return {key: value for key, value in results.items() if value is not None}


def _serve(contender: Contender, pipe: Connection) -> None:
    try:
        measure = contender()
        pipe.send((True, "ready"))
        pipe.recv()
        pipe.send((True, measure()))
    except Exception:  # A peer's compiler can raise anything.
        pipe.send((False, traceback.format_exc()[-800:]))
