"""The states that all threads share."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from itertools import repeat, starmap
from typing import Any, NamedTuple

import torch
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from truefold.compat.torch_internals.state.record import State
from truefold.compat.versions import torch_at_least

_C: Any = torch._C


class _DualLevel(NamedTuple):
    """Python and C++ each keep the forward-AD level, and a graph moves only the second."""

    python: int
    native: int


# C++ has no getter, but it allows one level at a time: if one can be opened, none was. A single
# C iterator opens and closes it, so neither a signal nor another thread comes in between.
_open_and_close_level = map(_C._exit_dual_level, starmap(_C._enter_dual_level, repeat(())))


_NO_DUAL_LEVEL = _DualLevel(-1, -1)


def _read_dual_level() -> _DualLevel:
    level = forward_ad._current_level
    try:
        next(_open_and_close_level)
    except RuntimeError:
        return _DualLevel(level, 0)
    return _NO_DUAL_LEVEL if level == -1 else _DualLevel(level, -1)


def _write_dual_level(level: _DualLevel) -> None:
    native = _read_dual_level().native
    if native > level.native:
        _C._exit_dual_level(native)
    elif native < level.native:
        _C._enter_dual_level()
    forward_ad._current_level = level.python


def _write_jvp_nesting(depth: int) -> None:
    eager_transforms.JVP_NESTING = depth


def _write_deterministic(enabled: bool) -> None:
    warn_only = _C._get_deterministic_algorithms_warn_only()
    # The public setter also tells Inductor, which it imports to do so.
    if "torch._inductor.config" in sys.modules:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
    else:
        _C._set_deterministic_algorithms(enabled, warn_only=warn_only)


def _write_warn_only(warn_only: bool) -> None:
    _C._set_deterministic_algorithms(_C._get_deterministic_algorithms(), warn_only=warn_only)


_DETERMINISTIC_WRITERS = (
    "use_deterministic_algorithms",
    "_set_deterministic_algorithms",
    "set_deterministic_debug_mode",
)

# The first attention call on some GPUs moves cuDNN (3) to the front, once and for good. That is
# torch starting up, so the two orders count as one.
_STOCK_PRIORITIES = ([1, 2, 0, 3], [3, 1, 2, 0])


def _same_priority(this: list[int], that: list[int]) -> bool:
    return this == that or (this[:4] in _STOCK_PRIORITIES and that[:4] in _STOCK_PRIORITIES)


def _attention_states() -> Iterator[State]:
    scopes = ("_sdpa_kernel", "sdpa_kernel", "sdp_kernel")
    for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable"):
        if read := getattr(_C, f"_get_{kernel}_sdp_enabled", None):
            yield State(
                f"attention.{kernel}",
                read,
                getattr(_C, f"_set_sdp_use_{kernel}"),
                (*scopes, f"_set_sdp_use_{kernel}", f"enable_{kernel}_sdp"),
                process_wide=True,
                initial=kernel != "cudnn" or torch_at_least("2.4"),
            )
    if hasattr(_C, "_get_sdp_priority_order"):
        yield State(
            "attention.priority",
            _C._get_sdp_priority_order,
            _C._set_sdp_priority_order,
            (*scopes, "_set_sdp_priority_order"),
            process_wide=True,
            initial=[*_STOCK_PRIORITIES[0], 4],
            equal=_same_priority,
        )


STATES = [
    State(
        "forward_ad.level",
        _read_dual_level,
        _write_dual_level,
        (
            "_enter_dual_level",
            "_exit_dual_level",
            "enter_dual_level",
            "exit_dual_level",
            "dual_level",
        ),
        process_wide=True,
        initial=_NO_DUAL_LEVEL,
    ),
    State(
        "forward_ad.jvp_nesting",
        partial(getattr, eager_transforms, "JVP_NESTING"),
        _write_jvp_nesting,
        ("enter_jvp_nesting", "exit_jvp_nesting"),
        process_wide=True,
        initial=0,
    ),
    *_attention_states(),
    State(
        "default_dtype",
        torch.get_default_dtype,
        torch.set_default_dtype,
        ("set_default_dtype", "_set_default_dtype", "set_default_tensor_type"),
        process_wide=True,
        initial=torch.float32,
    ),
    State(
        "deterministic",
        _C._get_deterministic_algorithms,
        _write_deterministic,
        _DETERMINISTIC_WRITERS,
        process_wide=True,
        initial=False,
    ),
    State(
        "deterministic.warn_only",
        _C._get_deterministic_algorithms_warn_only,
        _write_warn_only,
        _DETERMINISTIC_WRITERS,
        process_wide=True,
        initial=False,
    ),
]
