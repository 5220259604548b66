"""Reports, progress and errors as text for a terminal."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any

# Work that ends sooner than this shows nothing. In a log, lines are further apart.
_PATIENCE_SECONDS = 1.0
_LOG_SECONDS = 10.0


class Progress:
    """Shows on `stream` which stage is running, how far it is and for how long."""

    def __init__(self, stream: IO[str] | None) -> None:
        self._stream = stream
        self._live = stream is not None and stream.isatty()

    @contextlib.contextmanager
    def stage(self, doing: str) -> Iterator[Callable[[int, int], None]]:
        """A stage of work. It is given a function to tell the bytes done, and of how many."""
        start, ended, share = time.monotonic(), threading.Event(), [""]

        def tell(done: int, total: int) -> None:
            share[0] = f" {100 * done // max(total, 1)}% of {size(total)},"

        def show() -> None:
            wait = _PATIENCE_SECONDS
            while self._stream and not ended.wait(wait):
                line = printable(f"{doing}:{share[0]} {time.monotonic() - start:.0f} s")
                self._stream.write(f"\r{line}\x1b[K" if self._live else f"{line}\n")
                self._stream.flush()
                wait = 0.2 if self._live else _LOG_SECONDS

        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield tell
        finally:
            ended.set()
            thread.join()
            self.clear()

    def clear(self) -> None:
        if self._stream and self._live:
            self._stream.write("\r\x1b[K")


def size(count: int) -> str:
    """A number of bytes, in the unit that suits it."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"


def text(report: Mapping[str, Any]) -> str:
    """A report, which is JSON, as an indented outline."""
    return "\n".join(printable(line) for line in _lines(report, ""))


def one_line(error: BaseException) -> str:
    """The message of `error`, on one line."""
    if isinstance(error, OSError) and error.filename and error.strerror:
        message = f"{error.filename}: {error.strerror}"
    else:
        message = str(error) or type(error).__name__
    return printable(" ".join(message.split()))


def printable(line: str) -> str:
    """`line` with control characters spelled out, so that a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def harmless(text: str) -> str:
    """`text` with the controls that could drive a terminal spelled out. All other Unicode stays."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def _lines(value: Any, indent: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            label = key.removesuffix("_bytes") if isinstance(item, int) else key
            if _is_short(item):
                yield f"{indent}{label}: {size(item) if label != key else _scalar(item)}"
            else:
                yield f"{indent}{key}:"
                yield from _lines(item, indent + "  ")
    elif _is_short(value):
        yield indent + _scalar(value)
    else:
        for item in value:
            first, *rest = _lines(item, indent + "  ")
            yield from (f"{indent}- {first.lstrip()}", *rest)


def _is_short(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, str | int) and " " not in str(item) for item in value)
    return not (value and isinstance(value, Mapping))


def _scalar(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if value is None or value in ([], {}):
        return "none"
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
