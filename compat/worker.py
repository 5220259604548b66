"""Calls a function in a child process, which is where Triton lives.

Some Tritons abort the process on source that they dislike, some crash on import, and all are
slow to load. In a child, each of those is an exception or a one-time cost, and the user's own
process never imports Triton. Children are reused, one for each concurrent caller, and leave
when they have been idle for a while.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import pickle
import select
import subprocess
import sys
import tempfile
import traceback
from typing import IO, Any, cast

from truefold.compat import toolchain

_IDLE_SECONDS = 60
# Triton 2.0.0 can loop for ever in a layout pass. No sound compile takes a tenth of this.
_DEADLINE_SECONDS = 300
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; from truefold.compat import worker; worker.serve()"
)


class WorkerError(RuntimeError):
    """The function raised, or took its process down."""


def call(module: str, function: str, *args: object) -> Any:
    """`module.function(*args)`, computed in a child. Arguments and result are pickled."""
    settings = toolchain.settings()
    while True:
        try:
            child = _idle.pop()
        except IndexError:
            child = _Child(settings)
        if child.settings != settings:
            child.close()  # It would compile under the variables of its start.
            continue
        try:
            reply = child.ask((module, function, args))
        except BaseException:
            child.close()
            raise
        if reply is not None:
            break
        child.close()  # It left for idleness before the request came.
    _idle.append(child)
    succeeded, value = reply
    if not succeeded:
        raise WorkerError(value)
    return value


class _Child:
    def __init__(self, settings: str) -> None:
        self.settings = settings
        self._answered = False
        self._scratch = tempfile.mkdtemp(prefix="truefold-")
        self._log = os.path.join(self._scratch, "log")
        # Triton's own cache would duplicate ours, and fail in a read-only home.
        env = {**os.environ, "TRITON_CACHE_DIR": self._scratch, "CUDA_VISIBLE_DEVICES": ""}
        env.pop("TRITON_INTERPRET", None)
        # Paths of temporary files would make equal sources compile to different bytes.
        env.setdefault("TRITON_DISABLE_LINE_INFO", "1")
        # We compile side by side, and one kernel is too small to repay a pool of threads.
        env.setdefault("MLIR_DISABLE_MULTITHREADING", "1")
        with open(self._log, "ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(os.fspath, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=env,
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)

    def ask(self, request: object) -> tuple[bool, Any] | None:
        try:
            with contextlib.suppress(FileNotFoundError):
                os.truncate(self._log, 0)
            pickle.dump(request, self._requests)
            self._requests.flush()
            if not _is_readable(self._replies, _DEADLINE_SECONDS):
                raise WorkerError(f"it had not finished after {_DEADLINE_SECONDS} seconds")
            reply: tuple[bool, Any] = pickle.load(self._replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
            if status == 0 and self._answered:
                return None
            how = f"signal {-status}" if status < 0 else f"status {status}"
            raise WorkerError(f"its process ended with {how}\n{self._last_words()}") from None
        self._answered = True
        return reply if reply[0] else (False, f"{reply[1]}\n{self._last_words()}".strip())

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._requests, self._replies):
            with contextlib.suppress(OSError):
                pipe.close()
        _remove(self._scratch)

    def _last_words(self) -> str:
        try:
            with open(self._log, errors="replace") as log:
                return log.read(2000).strip()
        except OSError:
            return ""


def serve() -> None:
    """The child's loop."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever Triton prints must not land among the replies.
    requests = sys.stdin.buffer
    while _is_readable(requests, _IDLE_SECONDS):
        try:
            module, function, args = pickle.load(requests)
        except EOFError:
            break
        try:
            reply = True, getattr(importlib.import_module(module), function)(*args)
        except Exception as error:
            reply = False, _describe(error)
        pickle.dump(reply, replies)
        replies.flush()
    _remove(os.environ["TRITON_CACHE_DIR"])
    os._exit(0)  # A clean exit could only add a crash in Triton's destructors.


def _is_readable(pipe: IO[bytes], seconds: float) -> bool:
    if not hasattr(select, "poll"):
        return True
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return bool(poll.poll(1000 * seconds))


def _describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()
    return f"{text}\n{_describe(error.__cause__)}" if error.__cause__ else text


def _remove(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


_idle: list[_Child] = []


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


if hasattr(os, "register_at_fork"):
    # A forked process shares its parent's pipes, so it must start children of its own.
    os.register_at_fork(after_in_child=_idle.clear)
