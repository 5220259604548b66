"""Inference mode, which has no setter: only a C++ scope object that undoes itself when freed.

A graph that throws leaves that object in its frame, and the traceback keeps the frame. When the
exception is at last dropped, the object resets autograd's switches and the dispatch keys to
what they were inside the graph. So it has to be found and disarmed as well.

The search stops at the variables of the failed calls. torch keeps no list of open scopes, and a
scope does not say when or on which thread it was entered. One in a list or an attribute may be a
caller's, and disarming that would leave inference mode on after the caller's block.
"""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.fx

from truefold.compat.torch_internals.state.autograd import INFERENCE_WRITERS
from truefold.compat.torch_internals.state.record import State

_Scope: Any = torch._C._InferenceMode


def _enter(enabled: bool) -> Any:
    scope = torch.inference_mode(enabled)
    scope.__enter__()
    return scope


def _write(enabled: bool) -> None:
    # A scope puts back what it found. The second finds the mode that we want, so leaving it
    # last sets that mode for good.
    first, second = _enter(enabled), _enter(enabled)
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)


def _frames(error: BaseException) -> Iterator[FrameType]:
    """The frames that `error`, and the exceptions chained to it, keep alive."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        each = pending.pop()
        if each is not None and id(each) not in seen:
            seen.add(id(each))
            pending += [each.__cause__, each.__context__]
            yield from (frame for frame, _ in traceback.walk_tb(each.__traceback__))


def _finished_frames(error: BaseException) -> list[FrameType]:
    # By id, since a frame that held itself would keep its callers' tensors until a collection.
    running = {
        id(frame)
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
    }
    return [
        frame
        for frame in _frames(error)
        # The variables of a module or a class outlive its frame.
        if id(frame) not in running and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    ]


def _scopes_made_in(frame: FrameType) -> Iterator[Any]:
    """The scopes in a frame's variables. One that was handed in is still somebody else's."""
    code = frame.f_code
    borrowed = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] + code.co_freevars
    for name, value in frame.f_locals.items():
        # type(), because isinstance would run the __class__ of a proxy object.
        if issubclass(type(value), torch.fx.Interpreter):
            yield from filter(_is_scope, getattr(value, "env", {}).values())
        elif _is_scope(value) and name not in borrowed:
            yield value


def _is_scope(value: object) -> bool:
    return type(value) in (_Scope, torch.inference_mode)


def _disarm(scope: Any) -> None:
    if type(scope) is _Scope:
        if hasattr(scope, "__exit__"):
            scope.__exit__(None, None, None)
        return
    for name, value in list(vars(scope).items()):
        if type(value) is _Scope:
            _disarm(value)
            if not hasattr(value, "__exit__"):
                setattr(scope, name, None)  # This torch ends a scope only by freeing it.


def _release(error: BaseException, was_enabled: bool) -> None:
    frames = _finished_frames(error)
    if error.__traceback__ and torch.is_inference_mode_enabled() and not was_enabled:
        # The frame that caught the error runs on, but it was the failed block that turned the
        # mode on.
        frames.append(error.__traceback__.tb_frame)
    if scopes := [scope for frame in frames for scope in _scopes_made_in(frame)]:
        # Each scope brings back the dispatch keys of blocks that may have ended since. The
        # enclosing scope discards all that, and the states are then written one by one.
        with torch.inference_mode():
            for scope in scopes:
                _disarm(scope)


STATES = [
    State(
        "inference_mode",
        torch.is_inference_mode_enabled,
        _write,
        INFERENCE_WRITERS,
        release=_release,
    )
]
