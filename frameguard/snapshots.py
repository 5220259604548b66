"""Finds leaks: the value of every state at one moment, and how two moments differ."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from truefold.compat.torch_internals.state.record import State
from truefold.compat.torch_internals.state.table import STATES
from truefold.frameguard import registry
from truefold.frameguard.plan import describe_failure, restore, unchanged


@dataclass(frozen=True)
class Change:
    """One state that differs between two snapshots."""

    name: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.name}: {self.before!r} -> {self.after!r}"


class Snapshot(Mapping[str, Any]):
    """The value of each state, by name, as one thread saw it. `snapshot` makes one."""

    def __init__(self, values: Iterable[tuple[State, Any]]) -> None:
        self._entries = {state.name: (state, value) for state, value in values}
        self._thread = threading.current_thread()

    def __getitem__(self, name: str) -> Any:
        return self._entries[name][1]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self.keys() == other.keys() and not diff(self, other)

    def __repr__(self) -> str:
        return f"Snapshot({dict(self)})"

    def restore(self) -> None:
        """Puts every state back, the process-wide ones too.

        Raises:
            RuntimeError: Another thread took the snapshot; or some states could not be
                restored, in which case all the others were.
        """
        if threading.current_thread() is not self._thread:
            raise RuntimeError(
                f"this snapshot holds the state of thread {self._thread.name!r}, "
                "and can be restored only there"
            )
        failures = restore(list(self._entries.values()))
        for _, failure in failures:
            if not isinstance(failure, Exception):
                raise failure
        if failures:
            message = "\n".join(describe_failure(*failure) for failure in failures)
            raise RuntimeError(message) from failures[0][1]


def snapshot() -> Snapshot:
    """Reads every state, per-thread and process-wide. It does not start CUDA.

    >>> from truefold import frameguard
    >>> frameguard.snapshot()["grad_mode"]
    True
    """
    plan = registry.EVERYTHING.plan
    return Snapshot(zip(plan.states, plan.read(), strict=True))


def diff(before: Snapshot, after: Snapshot | None = None) -> list[Change]:
    """The states that differ, each with both values. `after` defaults to the present.

    A state that was registered for only one of the two is left out.

    >>> import torch
    >>> from truefold import frameguard
    >>> before = frameguard.snapshot()
    >>> with torch.no_grad():
    ...     print(*frameguard.diff(before, frameguard.snapshot()))
    grad_mode: True -> False
    """
    if after is None:
        after = snapshot()
    for each in (before, after):
        if not isinstance(each, Snapshot):
            raise TypeError(f"diff compares results of snapshot(), but got {type(each).__name__}")
    return [
        Change(name, old, after[name])
        for name, (state, old) in before._entries.items()
        if name in after and not unchanged(state, old, after[name])
    ]


def pristine() -> Snapshot:
    """torch's own states as they were just after it was imported."""

    def read() -> list[tuple[State, Any]]:
        return [(state, state.initial if state.process_wide else state.read()) for state in STATES]

    # A new thread starts with the per-thread states that this one had.
    with ThreadPoolExecutor(1) as pool:
        return Snapshot(pool.submit(read).result())


def rebased(base: Snapshot, changes: Iterable[Change]) -> Snapshot:
    """`base` with `changes` accepted, and without the states that are no longer registered."""
    accepted = {change.name: change.after for change in changes}
    known = set(registry.EVERYTHING.plan.states)
    return Snapshot(
        (state, accepted.get(name, value))
        for name, (state, value) in base._entries.items()
        if state in known
    )


def release(error: BaseException) -> None:
    """Disarms whatever `error` keeps alive that would change a state when it is freed."""
    for state in registry.EVERYTHING.plan.states:
        if state.release is not None:
            state.release(error, state.read())
