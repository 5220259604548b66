"""Autocast: a flag and a dtype for each kind of device, the nesting depth, and the cache."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat, starmap
from operator import itemgetter
from typing import Any

import torch

from truefold.compat.torch_internals.state.record import Shortcut, State

_C: Any = torch._C

_WRITERS = (
    "_enter_autocast",
    "_exit_autocast",
    "wrap_with_autocast",
    "autocast_increment_nesting",
    "autocast_decrement_nesting",
    "set_autocast_enabled",
    "set_autocast_dtype",
    "set_autocast_cache_enabled",
    "set_autocast_cpu_enabled",
    "set_autocast_cpu_dtype",
    "set_autocast_gpu_dtype",
)

# The depth has no getter, but stepping it returns the new one. A single C iterator steps it up
# and down again, so no signal can land in between.
_ups = starmap(torch.autocast_increment_nesting, repeat(()))
_downs = starmap(torch.autocast_decrement_nesting, repeat(()))
_read_nesting = partial(next, map(itemgetter(1), zip(_ups, _downs, strict=False)))


def _write_nesting(depth: int) -> None:
    excess = _read_nesting() - depth
    step = torch.autocast_decrement_nesting if excess > 0 else torch.autocast_increment_nesting
    for _ in range(abs(excess)):
        step()


def _state(
    name: str,
    read: Callable[[], Any],
    write: Callable[[Any], object],
    shortcut: Shortcut | None = None,
) -> State:
    def write_and_forget(value: Any) -> None:
        write(value)
        # The cache is keyed by the weight alone: what the abandoned block put there would be
        # served after the weight has changed, or to an outer block of another dtype.
        torch.clear_autocast_cache()

    return State(f"autocast.{name}", read, write_and_forget, _WRITERS, shortcut=shortcut)


def _device_types() -> list[str]:
    """Those on which this process can have tensors. Nothing here starts a device."""
    types = ["cpu", "cuda"]
    if hasattr(_C, "_get_accelerator"):
        types.append(_C._get_accelerator().type)
    if "torch_xla" in sys.modules:
        types.append("xla")
    return [each for each in dict.fromkeys(types) if _C._is_autocast_available(each)]


def _device_states() -> Iterator[State]:
    if not hasattr(_C, "get_autocast_dtype"):
        yield _state("cpu.enabled", _C.is_autocast_cpu_enabled, _C.set_autocast_cpu_enabled)
        yield _state("cpu.dtype", _C.get_autocast_cpu_dtype, _C.set_autocast_cpu_dtype)
        yield _state("cuda.enabled", _C.is_autocast_enabled, _C.set_autocast_enabled)
        yield _state("cuda.dtype", _C.get_autocast_gpu_dtype, _C.set_autocast_gpu_dtype)
        return
    # One question instead of two. It does not cover every other kind of device.
    all_off = Shortcut(_C._is_any_autocast_enabled, False, False)
    for device in _device_types():
        yield _state(
            f"{device}.enabled",
            partial(_C.is_autocast_enabled, device),
            partial(_C.set_autocast_enabled, device),
            all_off if device in ("cpu", "cuda") else None,
        )
        yield _state(
            f"{device}.dtype",
            partial(_C.get_autocast_dtype, device),
            partial(_C.set_autocast_dtype, device),
        )


STATES = [
    *_device_states(),
    _state("nesting", _read_nesting, _write_nesting),
    _state("cache_enabled", torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
]
