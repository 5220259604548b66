"""The `__torch_function__` switch, and the stacks of function modes and dispatch modes."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.utils import _device, _python_dispatch

from truefold.compat.torch_internals.state.record import Shortcut, State

_C: Any = torch._C
_subclasses_enabled = _C._is_torch_function_enabled
_count_function_modes = _C._len_torch_function_stack
_count_dispatch_modes = _C._len_torch_dispatch_stack


def _all_disabled() -> bool:
    if hasattr(_C, "_is_torch_function_all_disabled"):
        return bool(_C._is_torch_function_all_disabled())
    with torch.overrides.BaseTorchFunctionMode():
        return not _C._is_torch_function_mode_enabled()


def _read_switch() -> str:
    if _subclasses_enabled():
        return "enabled"
    return "all_disabled" if _all_disabled() else "subclasses_disabled"


def _write_switch(value: str) -> None:
    if hasattr(_C, "_set_torch_function_state"):
        _C._set_torch_function_state(getattr(_C._TorchFunctionState, value.upper()))
        return
    # No setter. `disabled` finds the switch on, and puts that back after `enabled` has ended.
    enabled, disabled = _C._EnableTorchFunction(), _C.DisableTorchFunction()
    disabled.__enter__()
    del enabled
    disabled.__exit__(None, None, None)
    if value == "all_disabled":
        _C.DisableTorchFunction().__enter__()
    elif value == "subclasses_disabled":
        _C.DisableTorchFunctionSubclass().__enter__()


def _same_modes(these: tuple[Any, ...], those: tuple[Any, ...]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


class _FunctionModes(tuple[Any, ...]):
    """The stack, and which of its modes `torch.set_default_device` put there."""

    default_device: Any = None


def _default_device_slot() -> tuple[Any, str]:
    holder = torch._GLOBAL_DEVICE_CONTEXT
    if holder is None or isinstance(holder, _device.DeviceContext):
        return torch, "_GLOBAL_DEVICE_CONTEXT"
    return holder, "device_context"


_NO_FUNCTION_MODES = _FunctionModes()


def _read_function_modes() -> _FunctionModes:
    count = _count_function_modes()
    if not count:
        return _NO_FUNCTION_MODES
    modes = _FunctionModes(map(_C._get_function_stack_at, range(count)))
    modes.default_device = getattr(*_default_device_slot(), None)
    return modes


def _device_modes(modes: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(mode for mode in modes if isinstance(mode, _device.DeviceContext))


def _write_function_modes(modes: _FunctionModes) -> None:
    found = _read_function_modes()
    for _ in found:
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)
    # torch keeps the default device in two more places, which must agree with the stack.
    devices = _device_modes(modes)
    if not _same_modes(_device_modes(found), devices):
        setattr(*_default_device_slot(), modes.default_device)
        if hasattr(_device, "CURRENT_DEVICE"):
            _device.CURRENT_DEVICE = devices[-1].device if devices else None


def _read_dispatch_modes() -> tuple[Any, ...]:
    count = _count_dispatch_modes()
    return tuple(map(_C._get_dispatch_stack_at, range(count))) if count else ()


def _write_dispatch_modes(modes: tuple[Any, ...]) -> None:
    abandoned = list(_read_dispatch_modes())
    for mode in modes:
        index = next((i for i, each in enumerate(abandoned) if each is mode), None)
        if index is not None:
            del abandoned[index]
    try:
        for mode in reversed(abandoned):
            # `__enter__` sets flags beside the stack, which only `__exit__` takes back. A mode
            # that was merely pushed has none on record.
            if getattr(mode, "old_dispatch_mode_flags", True):
                mode.__exit__(None, None, None)
    finally:
        for _ in range(_count_dispatch_modes()):
            _python_dispatch._pop_mode()
        for mode in modes:
            _C._push_on_torch_dispatch_stack(mode)


STATES = [
    State(
        "torch_function",
        _read_switch,
        _write_switch,
        ("_set_torch_function_state",),
        shortcut=Shortcut(_subclasses_enabled, True, "enabled"),
    ),
    State(
        "function_modes",
        _read_function_modes,
        _write_function_modes,
        ("_push_on_torch_function_stack", "_pop_torch_function_stack", "set_default_device"),
        shortcut=Shortcut(_count_function_modes, 0, _NO_FUNCTION_MODES),
        equal=_same_modes,
    ),
    State(
        "dispatch_modes",
        _read_dispatch_modes,
        _write_dispatch_modes,
        ("_push_on_torch_dispatch_stack", "_pop_torch_dispatch_stack"),
        shortcut=Shortcut(_count_dispatch_modes, 0, ()),
        equal=_same_modes,
    ),
]
