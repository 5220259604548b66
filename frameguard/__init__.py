"""Puts torch's ambient state back when a graph throws.

An FX graph cannot say try/finally. When it raises inside vmap, no_grad or autocast, that state
stays on, and unrelated code fails later or is silently wrong.

>>> import torch
>>> from truefold import frameguard
>>> @frameguard.guarded
... def careless():
...     torch.set_grad_enabled(False)
...     raise ValueError("out of range")
>>> careless()
Traceback (most recent call last):
ValueError: out of range
>>> torch.is_grad_enabled()
True
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from truefold.frameguard.backend import wrap_backend
    from truefold.frameguard.block import restoring
    from truefold.frameguard.guard import guarded, watched_states
    from truefold.frameguard.registry import register_state
    from truefold.frameguard.snapshots import Change, Snapshot, diff, snapshot

__all__ = [
    "Change",
    "Snapshot",
    "diff",
    "guarded",
    "register_state",
    "restoring",
    "snapshot",
    "watched_states",
    "wrap_backend",
]

# Loaded on first use: the pytest plugin lives in this package, and must not import torch.
_HOMES = {
    "Change": "snapshots",
    "Snapshot": "snapshots",
    "diff": "snapshots",
    "guarded": "guard",
    "register_state": "registry",
    "restoring": "block",
    "snapshot": "snapshots",
    "watched_states": "guard",
    "wrap_backend": "backend",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"{__name__}.{_HOMES[name]}"), name
        )
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
