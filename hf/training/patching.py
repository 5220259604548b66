"""Changes one module's `forward`, and no other of its class."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

Forward = Callable[..., Any]  # Takes the module first.

_MARK = "patched_by_truefold"  # `functools.wraps` passes it on to a wrapper around ours.


def is_patched(module: nn.Module) -> bool:
    return hasattr(module.forward, _MARK)


def current_forward(module: nn.Module) -> Forward:
    """What a call runs now, which another library may have patched before us."""
    forward = module.forward
    if isinstance(forward, types.MethodType) and forward.__self__ is module:
        return forward.__func__
    return lambda module, /, *args, **kwargs: forward(*args, **kwargs)


def set_forward(module: nn.Module, forward: Forward) -> None:
    """Makes `forward` the module's, with the old signature, by which Trainer picks its columns.

    As a bound method it follows the module into a deep copy. A pickle stores only its name, and
    so opens with the class's own `forward` and no truefold.
    """
    old = inspect.signature(module.forward)
    first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)

    def patched(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return forward(self, *args, **kwargs)

    patched.__name__ = "forward"
    signature = old.replace(parameters=[first, *old.parameters.values()])
    vars(patched).update({"__signature__": signature, _MARK: True})
    module.forward = types.MethodType(patched, module)
