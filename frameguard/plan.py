"""Reads a fixed list of states as fast as Python can, and puts them back with care."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from truefold.compat.torch_internals.state.dynamo import never_compile
from truefold.compat.torch_internals.state.record import State
from truefold.frameguard.codegen import Source

_log = logging.getLogger("truefold.frameguard")

Failure = tuple[State, BaseException]


class Plan:
    """Some states, in the order of restoring.

    Attributes:
        read: Returns their values, in that order.
    """

    __slots__ = ("read", "states")

    def __init__(self, states: tuple[State, ...]) -> None:
        self.states = states
        source = Source()
        text = f"def read(): return {source.values_of(states)}"
        self.read: Callable[[], tuple[Any, ...]] = source.define(text, "read", opaque=True)

    def recover(self, values: Sequence[Any], error: BaseException) -> None:
        """Restores `values` on behalf of `error`, which gets a note for each failure.

        A second Ctrl-C is no failure, and must not be lost. It is raised at the end, chained to
        `error`.
        """
        saved = list(zip(self.states, values, strict=True))
        failures = restore(saved, error)
        interrupts = [failure for _, failure in failures if not isinstance(failure, Exception)]
        if interrupts:
            failures = restore(saved, error)
        for state, failure in failures:
            note = describe_failure(state, failure)
            # The log is for callers who catch the exception and never look at it.
            _log.error(note, exc_info=failure)
            # add_note is new in Python 3.11, and fails on a frozen exception class.
            vars(error).setdefault("__notes__", []).append(note)
        if interrupts:
            raise interrupts[0]


never_compile(Plan.recover, callees=True)


def restore(saved: list[tuple[State, Any]], error: BaseException | None = None) -> list[Failure]:
    """Writes every state that differs from its saved value, and returns those that failed."""
    steps = [
        (state, partial(state.release, error, value))
        for state, value in saved
        if state.release is not None and error is not None
    ]
    steps += [(state, partial(_put_back, state, value)) for state, value in saved]
    failures: list[Failure] = []
    for state, step in steps:
        try:
            step()
        except BaseException as failure:
            failures.append((state, failure))
    return failures


def describe_failure(state: State, failure: BaseException) -> str:
    return f"frameguard could not restore {state.name}: {failure!r}"


def unchanged(state: State, before: Any, after: Any) -> bool:
    return before is after or state.equal(before, after)


def _put_back(state: State, value: Any) -> None:
    try:
        if not state.always_write and unchanged(state, value, state.read()):
            return
    except Exception:
        # Whatever made it unreadable, the saved value is the way back.
        _log.debug("could not compare %s, so it is written", state.name, exc_info=True)
    state.write(value)
