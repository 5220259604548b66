"""The stack of functorch transforms: vmap, grad, jvp and functionalize."""

from __future__ import annotations

from itertools import repeat, starmap
from operator import itemgetter
from typing import Any

import torch

from truefold.compat.torch_internals.state.record import Shortcut, State, read_by_popping

_functorch: Any = torch._C._functorch
_peek = _functorch.peek_interpreter_stack
_pop = _functorch.pop_dynamic_layer_stack
_push = _functorch.push_dynamic_layer_stack

# Unlike a bare pop, these also mark the layer's tensors as dead, so that they act as plain ones.
_END = {
    "Vmap": _functorch._vmap_decrement_nesting,
    "Grad": _functorch._grad_decrement_nesting,
    "Jvp": _functorch._jvp_decrement_nesting,
    "Functionalize": _functorch._func_decrement_nesting,
}


class _Layers:
    """The transforms in force, outermost first.

    It keeps each layer itself, not just a depth, as a graph may pop one for a while.
    """

    __slots__ = ("handles", "interpreters")

    def __init__(self, interpreters: list[Any], handles: list[Any]) -> None:
        self.interpreters = interpreters
        self.handles = handles

    def kinds(self) -> list[str]:
        return [interpreter.key().name for interpreter in self.interpreters]

    def __len__(self) -> int:
        return len(self.handles)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Layers) and self.kinds() == other.kinds()

    def __repr__(self) -> str:
        return f"[{', '.join(self.kinds()).lower()}]"


_NO_LAYERS = _Layers([], [])


def _read() -> _Layers:
    top = _peek()
    if top is None:
        return _NO_LAYERS
    interpreters: list[Any] = []
    peeks = map(interpreters.append, starmap(_peek, repeat((), top.level())))
    peek_then_pop = zip(peeks, starmap(_pop, repeat(())), strict=False)
    entries = read_by_popping(map(itemgetter(slice(1, 2)), peek_then_pop), _push)
    return _Layers(interpreters[::-1], [handle for (handle,) in entries])


def _write(layers: _Layers) -> None:
    # A layer that looks like the caller's may be the caller's, so it is swapped for the saved
    # one and left alive.
    kinds = layers.kinds()
    while (top := _peek()) is not None:
        kind, level = top.key().name, top.level()
        if kinds[level - 1 : level] == [kind]:
            _pop()
        else:
            _END[kind]()
    for handle in layers.handles:
        _push(handle)


STATES = [
    State(
        "functorch.layers",
        _read,
        _write,
        writers=(
            *(
                f"_{transform}_{step}_nesting"
                for transform in ("vmap", "grad", "jvp", "func")
                for step in ("increment", "decrement")
            ),
            "enter_jvp_nesting",
            "exit_jvp_nesting",
            _pop.__name__,
            _push.__name__,
        ),
        shortcut=Shortcut(_peek, None, _NO_LAYERS),
        always_write=True,
    ),
    State(
        "functorch.requires_grad_allowed",
        _functorch.get_inplace_requires_grad_allowed,
        _functorch.set_inplace_requires_grad_allowed,
        ("set_inplace_requires_grad_allowed",),
    ),
]
