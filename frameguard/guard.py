"""`guarded`: the guard as a wrapper round a function, a graph or a module."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

import torch

from truefold.frameguard.footprint import footprint_of
from truefold.frameguard.modules import guard_module, unguarded
from truefold.frameguard.registry import Watch
from truefold.frameguard.wrapper import guard_function

F = TypeVar("F", bound=Callable[..., Any])


@overload
def guarded(target: F, /, *, process_wide: bool = False) -> F: ...
@overload
def guarded(*, process_wide: bool = False) -> Callable[[F], F]: ...
def guarded(target: Any = ..., /, *, process_wide: bool = False) -> Any:
    """Wraps a function or a module, so that an exception leaves torch's state as it found it.

    The same exception goes on, with its traceback. A normal return touches nothing. For a
    GraphModule, or an exported program's module, only the states that the graph can change
    are watched.

    Args:
        target: What to wrap; it is not modified. A module gives a module of the same class
            that shares all its contents. Leave it out to get a decorator.
        process_wide: Also restore the states that all threads share. Without it they are
            restored only for a graph that is seen to write them.

    Raises:
        TypeError: `target` is async, or a generator function. Its body would run after the
            call returned, in turns with other code. Or it is a module's class, not a module.

    >>> from truefold import frameguard
    >>> @frameguard.guarded(process_wide=True)
    ... def load(path):
    ...     torch.set_default_dtype(torch.float64)
    ...     raise FileNotFoundError(path)
    >>> load("weights.pt")
    Traceback (most recent call last):
    FileNotFoundError: weights.pt
    >>> torch.get_default_dtype()
    torch.float32
    """
    if target is ...:
        return functools.partial(guarded, process_wide=process_wide)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(guarded(target.__func__, process_wide=process_wide))
    _require_plain_callable(target)
    if isinstance(target, torch.nn.Module):
        return guard_module(target, process_wide)
    return guard_function(target, Watch(footprint_of(target, process_wide=process_wide)))


def watched_states(target: Callable[..., Any], /, *, process_wide: bool = False) -> list[str]:
    """The names of the states that `guarded(target)` watches.

    >>> from truefold import frameguard
    >>> frameguard.watched_states(torch.fx.symbolic_trace(torch.nn.Linear(2, 2)))
    []
    >>> "grad_mode" in frameguard.watched_states(lambda x: x)
    True
    """
    _require_plain_callable(target)
    watch = Watch(footprint_of(unguarded(target), process_wide=process_wide))
    return [state.name for state in watch.plan.states]


def _require_plain_callable(target: object) -> None:
    if type(target).__name__ == "ExportedProgram":
        raise TypeError("an ExportedProgram cannot be called; pass its .module()")
    if isinstance(target, type) and issubclass(target, torch.nn.Module):
        raise TypeError(
            f"guarding the class {target.__name__} would cover only its constructor; "
            "guard an instance, or decorate its forward"
        )
    if not callable(target):
        raise TypeError(f"expected a function or a module, but got {type(target).__name__}")
    while isinstance(target, functools.partial):
        target = target.func
    body = target.forward if isinstance(target, torch.nn.Module) else target
    for function in (body, cast(Any, type(target)).__call__):
        if (
            inspect.iscoroutinefunction(function)
            or inspect.isgeneratorfunction(function)
            or inspect.isasyncgenfunction(function)
        ):
            raise TypeError(
                f"cannot guard {getattr(function, '__qualname__', function)}: an async function "
                "or a generator takes turns with other code, whose state a guard would "
                "overwrite; guard the plain functions that it calls"
            )
