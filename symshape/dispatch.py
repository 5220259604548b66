"""Modes that see every operation on symbolic numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from truefold.symshape import functions
from truefold.symshape.node import SymNode, active
from truefold.symshape.wrappers import OPERATORS, Number, Symbolic, to_node, wrap_node

_Mode = TypeVar("_Mode", bound="SymDispatchMode")

# For each of SymNode's methods, the function that a mode is given in its place.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: function for name, (function, _) in OPERATORS.items()},
    "is_integer": functions.is_integer,
    "round": round,
    "sym_float": functions.sym_float,
    "sym_int": functions.sym_int,
    "sym_max": functions.sym_max,
    "sym_min": functions.sym_min,
    "sym_not": functions.sym_not,
    "sym_sqrt": functions.sym_sqrt,
}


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

    def _dispatch_nodes(self, name: str, nodes: tuple[SymNode, ...]) -> SymNode:
        """Puts a call of `SymNode`'s method `name` to `__sym_dispatch__`, in wrappers."""
        args = tuple(map(wrap_node, nodes))
        types = tuple(dict.fromkeys(type(arg) for arg in args if isinstance(arg, Symbolic)))
        result = self.__sym_dispatch__(_FUNCTIONS[name], types, args, {})
        if not isinstance(result, Number):
            raise TypeError(
                f"__sym_dispatch__ returned {type(result).__name__} for {name}, not a number"
            )
        return to_node(nodes[0], result)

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
