"""The states that are known, torch's and the user's, and which of them each guard watches."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from truefold.compat.torch_internals.state.record import State
from truefold.compat.torch_internals.state.table import STATES
from truefold.frameguard.footprint import Footprint
from truefold.frameguard.plan import Plan

T = TypeVar("T")

_lock = threading.RLock()
_states: dict[str, State] = {state.name: state for state in STATES}
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
# Guards with the same states share a plan, so making a guard seldom generates code.
_plan_for = functools.lru_cache(maxsize=64)(Plan)


class Watch:
    """The plan for one footprint, kept current as states are registered and removed."""

    __slots__ = ("__weakref__", "_footprint", "plan")

    def __init__(self, footprint: Footprint) -> None:
        self._footprint = footprint
        with _lock:
            self.refresh()
            _watches.add(self)

    def refresh(self) -> None:
        self.plan = _plan_for(tuple(filter(self._footprint.covers, _states.values())))


PER_THREAD = Watch(Footprint(any_per_thread=True))
EVERYTHING = Watch(Footprint(any_per_thread=True, any_process_wide=True))


def _refresh_watches() -> None:
    _plan_for.cache_clear()
    for watch in list(_watches):
        watch.refresh()


def _equal(this: Any, that: Any) -> bool:
    if isinstance(this, torch.Tensor) and isinstance(that, torch.Tensor):
        return (this.dtype, this.device) == (that.dtype, that.device) and torch.equal(this, that)
    return bool(this == that)


def register_state(
    name: str,
    read: Callable[[], T],
    write: Callable[[T], object],
    *,
    process_wide: bool = False,
    writers: Iterable[Callable[..., Any]] = (),
    equal: Callable[[T, T], bool] = _equal,
) -> Callable[[], None]:
    """Adds a state of your own to every guard and snapshot, those made earlier included.

    Args:
        name: What reports call it. It must be new.
        read: Returns the current value, as a copy if it is mutable. It runs on every guarded
            call.
        write: Makes current a value that `read` returned. It runs only if the value changed,
            after torch's own states are back.
        process_wide: All threads share it, so a guard restores it only on request, or for a
            graph that calls one of `writers`.
        writers: The functions and operators that change it.
        equal: Compares two values. The default is `==`, and `torch.equal` for tensors.

    Returns:
        A function that removes the state again.

    >>> from truefold import frameguard
    >>> settings = {"scale": 1}
    >>> remove = frameguard.register_state(
    ...     "scale", lambda: settings["scale"], lambda value: settings.update(scale=value)
    ... )
    >>> with frameguard.restoring():
    ...     settings["scale"] = 0
    ...     1 / settings["scale"]
    Traceback (most recent call last):
    ZeroDivisionError: ...
    >>> settings
    {'scale': 1}
    >>> remove()
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"a state's name must be a non-empty string, but got {name!r}")
    writers = tuple(writers)
    roles = [("read", read), ("write", write), ("equal", equal)]
    for role, function in roles + [("each writer", writer) for writer in writers]:
        if not callable(function):
            raise TypeError(f"state {name!r}: {role} must be callable, but got {function!r}")
    # A reader that fails, or a writer that cannot be hashed, would otherwise break every guard.
    read()
    hash(writers)

    state = State(name, read, write, writers, process_wide, equal=equal)
    with _lock:
        if name in _states:
            raise ValueError(f"a state named {name!r} is already registered")
        _states[name] = state
        _refresh_watches()

    def remove() -> None:
        with _lock:
            if _states.get(name) is state:
                del _states[name]
                _refresh_watches()

    return remove
