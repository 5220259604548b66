"""The record of one piece of torch's ambient state. The modules beside it fill these in.

Those modules ask whether a binding exists, not which torch this is: the bindings arrived one
by one, over many releases.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import starmap
from typing import Any, NamedTuple


class Shortcut(NamedTuple):
    """Spares a guard the call of a Python reader: if `probe() is answer`, the value is `value`.

    The answer is None, a bool or 0. States that share a probe share one call of it.
    """

    probe: Callable[[], Any]
    answer: Any
    value: Any


@dataclass(frozen=True, eq=False)
class State:
    """How to read one piece of state, and how to put it back.

    Attributes:
        name: What reports call it.
        read: Returns the current value. It runs on every guarded call, so it is a bare C
            function wherever torch has one.
        write: Makes current a value that `read` returned.
        writers: The call targets that change it: callables, or names of torch's functions.
        process_wide: All threads share it.
        initial: Its value in a new process. Given for process-wide states alone, since a new
            thread shows the rest.
        equal: Compares two values.
        shortcut: A quicker way to the usual value.
        always_write: Equal values do not prove that nothing changed.
        release: Runs before any state is written, with the exception and the saved value. It
            disarms what the exception keeps alive and would change the state later.
    """

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    writers: tuple[object, ...] = ()
    process_wide: bool = False
    initial: Any = None
    equal: Callable[[Any, Any], bool] = operator.eq
    shortcut: Shortcut | None = None
    always_write: bool = False
    release: Callable[[BaseException, Any], None] | None = None


def read_by_popping(pops: Iterable[Any], push: Callable[..., object]) -> list[Any]:
    """The entries of a stack that torch lets us pop but not index, from the bottom up.

    `pops` is a lazy iterator, made of C functions, that empties the stack and yields the
    arguments of `push` for each entry. Python delivers signals at calls and loops, and there is
    neither between the two passes, so Ctrl-C cannot find the stack half empty.
    """
    entries: list[Any] = []
    pushes = starmap(push, entries)
    entries[:] = [*pops][::-1]
    _ = [*pushes]
    return entries
