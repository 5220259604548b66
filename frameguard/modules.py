"""A guarded module: a second face on the same module, whose calls go through a guard.

The face is an instance of a subclass, and shares the module's `__dict__`. So `isinstance`, the
state dict, hooks, `.to()` and `.eval()` need no forwarding, and cannot drift apart.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.fx

from truefold.compat.torch_internals.state import dynamo, inert_calls
from truefold.frameguard.footprint import footprint_of
from truefold.frameguard.registry import Watch
from truefold.frameguard.wrapper import guard_function

_Module = torch.nn.Module
_UNPATCHED_CALL = _Module.__call__


class _Guard:
    """What is watched for one module, worked out again if its graph or its hooks change."""

    def __init__(self, module: torch.nn.Module, process_wide: bool) -> None:
        self.module = module
        self.call = dynamo.compilable(module)
        self.process_wide = process_wide
        self.read_module()

    def read_module(self) -> None:
        self.is_graph = inert_calls.graph_of(self.module) is not None
        self.watch = Watch(footprint_of(self.module, process_wide=self.process_wide))
        self.revision = inert_calls.revision(self.module) if self.is_graph else None
        self._forward: Any = None

    def forward(self) -> Any:
        forward = self.module.forward
        if self._forward is None or self._forward.__wrapped__ != forward:
            self._forward = guard_function(forward, self.watch)
        return self._forward


def _guard_of(face: Any) -> _Guard:
    try:
        guard: _Guard = face._frameguard
    except AttributeError:
        # Built from the class, as DataParallel's replicas and a Sequential's slices are.
        plain = object.__new__(face._frameguard_base)
        object.__setattr__(plain, "__dict__", vars(face))
        guard = _Guard(plain, face._frameguard_process_wide)
        object.__setattr__(face, "_frameguard", guard)
    if guard.is_graph and guard.revision != inert_calls.revision(guard.module):
        guard.read_module()
    return guard


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Not through `guard_function`: another frame would add a tenth to the guard's cost.
    guard = _guard_of(self)
    plan = guard.watch.plan
    values = plan.read()
    try:
        if _Module.__call__ is _UNPATCHED_CALL:
            return guard.call(*args, **kwargs)
        # FX is tracing. It looks for the callee among the submodules, and only the face is there.
        return self._frameguard_base.__call__(self, *args, **kwargs)
    except BaseException as error:
        plan.recover(values, error)
        raise


dynamo.never_compile(_call, callees=False)
dynamo.never_compile(_guard_of, callees=True)


class _Forward:
    """`forward`, guarded too. It takes precedence over one kept in the instance."""

    def __get__(self, face: Any, owner: Any) -> Any:
        return owner._frameguard_base.forward if face is None else _guard_of(face).forward()

    def __set__(self, face: Any, function: Callable[..., Any]) -> None:
        vars(face)["forward"] = function
        _guard_of(face).read_module()


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    guard = _guard_of(self)
    return guard_module, (guard.module, guard.process_wide)


def _copy(self: Any) -> torch.nn.Module:
    guard = _guard_of(self)
    return guard_module(copy.copy(guard.module), guard.process_wide)


def _deepcopy(self: Any, memo: dict[int, Any]) -> torch.nn.Module:
    guard = _guard_of(self)
    return guard_module(copy.deepcopy(guard.module, memo), guard.process_wide)


def _recompile(self: Any) -> Any:
    # GraphModule's own would write the new `forward` and `__call__` over ours.
    graph: Any = _guard_of(self).module
    return graph.recompile()


def unguarded(target: Any) -> Any:
    """The module behind a guarded one. Anything else is returned as it is."""
    return _guard_of(target).module if hasattr(type(target), "_frameguard_base") else target


def guard_module(module: torch.nn.Module, process_wide: bool) -> torch.nn.Module:
    process_wide = process_wide or getattr(type(module), "_frameguard_process_wide", False)
    module = unguarded(module)
    base = type(module)
    members = {
        "__slots__": ("_frameguard",),
        "__doc__": base.__doc__,
        "__call__": _call,
        "__copy__": _copy,
        "__deepcopy__": _deepcopy,
        "__reduce_ex__": _reduce,
        "_frameguard_base": base,
        "_frameguard_process_wide": process_wide,
        "forward": _Forward(),
    }
    if isinstance(module, torch.fx.GraphModule):
        members["recompile"] = _recompile
    metaclass: Any = type(base)
    face: torch.nn.Module = object.__new__(metaclass(base.__name__, (base,), members))
    object.__setattr__(face, "__dict__", vars(module))
    object.__setattr__(face, "_frameguard", _Guard(module, process_wide))
    return face
