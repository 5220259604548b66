"""Modes that see every operation on symbolic numbers."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Mode = TypeVar("_Mode", bound="SymDispatchMode")


class _Active(threading.local):
    modes: tuple[SymDispatchMode, ...] = ()


active = _Active()


class SymDispatchMode:
    """A context in which each operation on a symbolic number goes to `__sym_dispatch__`.

    Modes belong to the thread that entered them. The innermost is called first, and is off while
    it runs, so `func(*args, **kwargs)` passes the operation on to the next.

    >>> from truefold.symshape import ShapeEnv
    >>> class Log(SymDispatchMode):
    ...     def __sym_dispatch__(self, func, types, args, kwargs):
    ...         print(func.__name__, args)
    ...         return func(*args, **kwargs)
    >>> n = ShapeEnv().symbol("n", hint=7)
    >>> with Log():
    ...     size = 2 * n + 1
    mul (2, n)
    add (2*n, 1)
    """

    def __sym_dispatch__(
        self,
        func: Callable[..., Any],
        types: tuple[type, ...],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Returns the result of one operation, as a symbolic or a plain number.

        Args:
            func: Such as `operator.add`, `math.floor` or `sym_max`.
            types: The symbolic types among `args`, each once.
            args: `SymInt`s, `SymFloat`s, `SymBool`s and plain numbers.
            kwargs: Its keyword arguments.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define __sym_dispatch__")

    def __enter__(self: _Mode) -> _Mode:
        active.modes += (self,)
        return self

    def __exit__(self, *exception: object) -> None:
        modes = active.modes
        for index in reversed(range(len(modes))):
            if modes[index] is self:
                active.modes = modes[:index] + modes[index + 1 :]
                return
        raise RuntimeError(f"{type(self).__name__} is not active in this thread")


def call_innermost(func: Callable[..., Any], types: tuple[type, ...], args: tuple[Any, ...]) -> Any:
    modes = active.modes
    active.modes = modes[:-1]
    try:
        return modes[-1].__sym_dispatch__(func, types, args, {})
    finally:
        active.modes = modes
