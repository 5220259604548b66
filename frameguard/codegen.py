"""Writes out the code that runs on every guarded call. A loop would cost as much as the reads.

Every object is bound to a name of our making, so nothing of a user's becomes source.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from truefold.compat.torch_internals.state.dynamo import never_compile
from truefold.compat.torch_internals.state.record import State


class Source:
    """One generated function, and the objects that it names."""

    def __init__(self, **scope: Any) -> None:
        self._scope = scope
        self._probed: dict[object, str] = {}

    def values_of(self, states: Sequence[State]) -> str:
        """An expression for the tuple of the states' values."""
        return f"({''.join(f'{self._read(state)}, ' for state in states)})"

    def define(self, text: str, name: str, *, opaque: bool) -> Callable[..., Any]:
        """The function `name` of `text`. Dynamo skips it, and if `opaque`, its callees too."""
        exec(compile(text, "<frameguard>", "exec"), self._scope)
        function: Callable[..., Any] = self._scope.pop(name)
        never_compile(function, callees=opaque)
        return function

    def _name(self, value: object) -> str:
        name = f"_{len(self._scope)}"
        self._scope[name] = value
        return name

    def _call(self, function: Callable[[], Any]) -> str:
        if type(function) is partial and not function.keywords:
            return f"{self._name(function.func)}({', '.join(map(self._name, function.args))})"
        return f"{self._name(function)}()"

    def _read(self, state: State) -> str:
        if state.shortcut is None:
            return self._call(state.read)
        probe, answer, value = state.shortcut
        test = self._probed.get(probe)
        if test is None:
            variable = self._probed[probe] = f"probe{len(self._probed)}"
            test = f"({variable} := {self._call(probe)})"
        return (
            f"{self._name(value)} if {test} is {self._name(answer)} else {self._call(state.read)}"
        )
