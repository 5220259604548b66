"""Autograd's per-thread switches, and its saved-tensor hooks."""

from __future__ import annotations

from functools import partial
from itertools import repeat, starmap
from operator import itemgetter
from typing import Any

import torch

from truefold.compat.torch_internals.state.record import Shortcut, State, read_by_popping

_C: Any = torch._C
_push_hooks = _C._autograd._push_saved_tensors_default_hooks
_pop_hooks = _C._autograd._pop_saved_tensors_default_hooks
_top_hooks: Any = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
_read_ban = _C._autograd._saved_tensors_hooks_get_disabled_error_message
_ban = _C._autograd._saved_tensors_hooks_disable
_lift_ban = _C._autograd._saved_tensors_hooks_enable

# Inference mode sets every one of autograd's switches.
INFERENCE_WRITERS = ("_enter_inference_mode", "_exit_inference_mode")


def _write_ban(message: str | None) -> None:
    if message is None:
        _lift_ban()
    elif _top_hooks is not None and _top_hooks(True) is not None:
        _ban(message, False)  # Without the flag, torch refuses to ban hooks that are in use.
    else:
        _ban(message)


def _read_hooks() -> tuple[Any, ...]:
    # The argument asks for the hooks even while a tracer hides them.
    if _top_hooks(True) is None:
        return ()
    tops = iter(partial(_top_hooks, True), None)
    pops = map(itemgetter(0), zip(tops, starmap(_pop_hooks, repeat(())), strict=False))
    ban = _read_ban()
    try:
        _lift_ban()
        return tuple(read_by_popping(pops, _push_hooks))
    finally:
        if ban is not None:
            _ban(ban, False)


def _write_hooks(hooks: tuple[Any, ...]) -> None:
    ban = _read_ban()
    _lift_ban()
    while _top_hooks(True) is not None:
        _pop_hooks()
    for pack, unpack in hooks:
        _push_hooks(pack, unpack)
    _write_ban(ban)


def _any_hooks() -> bool:
    """All that a torch with no getter reveals: it refuses a ban while hooks are installed."""
    if _read_ban() is not None:
        return False
    try:
        _ban("")
    except RuntimeError:
        return True
    finally:
        _lift_ban()
    return False


def _write_any_hooks(installed: bool) -> None:
    if installed:
        raise RuntimeError("the hooks were removed, and this torch cannot say which they were")
    while _any_hooks():
        _pop_hooks()


def _switch(name: str, read: Any, write: Any, *writers: str) -> State:
    return State(name, read, write, (write.__name__, *writers, *INFERENCE_WRITERS))


STATES = [
    _switch(
        "grad_mode",
        _C.is_grad_enabled,
        _C._set_grad_enabled,
        "set_grad_enabled",
        "wrap_with_set_grad_enabled",
    ),
    _switch("forward_grad_mode", _C._is_fwd_grad_enabled, _C._set_fwd_grad_enabled),
    State(
        "saved_tensor_hooks",
        _read_hooks if _top_hooks else _any_hooks,
        _write_hooks if _top_hooks else _write_any_hooks,
        (_push_hooks.__name__, _pop_hooks.__name__),
        shortcut=Shortcut(partial(_top_hooks, True), None, ()) if _top_hooks else None,
    ),
    State("saved_tensor_hooks.ban", _read_ban, _write_ban, (_ban.__name__, _lift_ban.__name__)),
]
if hasattr(_C, "_is_multithreading_enabled"):
    STATES.append(
        _switch(
            "multithreaded_backward", _C._is_multithreading_enabled, _C._set_multithreading_enabled
        )
    )
