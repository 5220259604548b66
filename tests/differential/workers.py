"""Runs jobs in several processes, any of which may crash or hang without stopping the rest."""

import contextlib
import gc
import logging
import multiprocessing
import multiprocessing.connection
import time
import traceback

# A batch takes seconds, or a minute in the interpreter on a busy machine.
_PATIENCE_SECONDS = 300


class Lost(Exception):
    """The process that had a job did not finish it."""


class OutOfTime(Exception):
    """The time limit came. The arguments are the jobs that were running."""


def results(function, jobs, count, seconds, preload=()):
    """Yields each job with `function(job)`, or with a `Lost`, as they finish.

    Workers are forked from a process that has imported `preload`, so a new one starts quickly.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(list(preload))
    jobs, deadline, busy = iter(jobs), time.monotonic() + seconds, {}

    def employ(pipe=None, process=None):
        if (job := next(jobs, None)) is None:
            return process and _dismiss(pipe, process)
        if process is None:
            pipe, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(function, theirs), daemon=True)
            process.start()
            theirs.close()
        pipe.send(job)
        busy[pipe] = (process, job, time.monotonic())
        return None

    try:
        for _ in range(count):
            employ()
        while busy:
            if time.monotonic() > deadline:
                raise OutOfTime(*(job for _, job, _ in busy.values()))
            ready = multiprocessing.connection.wait(busy, timeout=1)
            for pipe, (process, job, start) in list(busy.items()):
                if pipe not in ready and time.monotonic() - start < _PATIENCE_SECONDS:
                    continue
                result = _receive(pipe, process) if pipe in ready else Lost("it hung")
                del busy[pipe]
                if isinstance(result, Lost):
                    _dismiss(pipe, process)
                    employ()
                else:
                    employ(pipe, process)
                yield job, result
    finally:
        for pipe, (process, _, _) in busy.items():
            _dismiss(pipe, process)


def _receive(pipe, process):
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        process.join()
        return Lost(f"its process ended with status {process.exitcode}")


def _dismiss(pipe, process):
    pipe.close()
    process.join(timeout=1)
    process.kill()
    process.join()


def _serve(function, pipe):
    logging.disable(logging.ERROR)  # Tracing logs each error that a program is meant to raise.
    gc.freeze()  # Or each full collection walks all of torch, which takes as long as a batch.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            job = pipe.recv()
            try:
                result = function(job)
            except Exception:
                result = Lost(traceback.format_exc(limit=-4))
            pipe.send(result)
