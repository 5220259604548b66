"""Recursion of any depth, for work that remembers its results."""

from __future__ import annotations

from collections.abc import Callable

# Each level takes a handful of Python's frames, of which there are a thousand by default.
_MAX_DEPTH = 40

Job = Callable[[], None]


class _TooDeep(Exception):
    def __init__(self, job: Job) -> None:
        self.job = job


class Trampoline:
    """Runs jobs that run others.

    One that lies too deep is run from the top instead. Those above it then start again, and must
    find its result where it left it.
    """

    def __init__(self) -> None:
        self._depth = 0

    def run(self, job: Job) -> None:
        if self._depth == _MAX_DEPTH:
            raise _TooDeep(job)
        if self._depth:
            self._nested(job)
            return
        pending = [job]
        while pending:
            try:
                self._nested(pending[-1])
                pending.pop()
            except _TooDeep as deeper:
                pending.append(deeper.job)

    def _nested(self, job: Job) -> None:
        self._depth += 1
        try:
            job()
        finally:
            self._depth -= 1
