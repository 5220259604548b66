"""`wrap_backend`: a guard round every graph that torch.compile makes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.fx

from truefold.compat.torch_internals.state import dynamo
from truefold.compat.torch_internals.state.dynamo import Backend
from truefold.frameguard.footprint import footprint_of
from truefold.frameguard.registry import Watch
from truefold.frameguard.wrapper import guard_compiled


# Compared by value, since torch.compile recompiles when it meets an unequal backend.
@dataclass(frozen=True)
class _GuardedBackend:
    compiler: Backend
    process_wide: bool
    __name__: str = field(compare=False)

    def __call__(
        self, graph: torch.fx.GraphModule, example_inputs: Any, **options: Any
    ) -> Callable[..., Any]:
        # Read first: a compiler may rewrite the graph, and the list of inputs, in place.
        watch = Watch(footprint_of(graph, process_wide=self.process_wide))
        inputs = len(example_inputs)
        compiled = self.compiler(graph, example_inputs, **options)
        if not watch.plan.states or not callable(compiled):
            return compiled
        return dynamo.wrap_compiled(
            compiled, lambda inner: guard_compiled(inner, watch, dynamo.arity(inner, inputs))
        )

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        if reset := getattr(self.compiler, "reset", None):
            reset()


def wrap_backend(backend: str | Backend = "inductor", *, process_wide: bool = False) -> Backend:
    """A torch.compile backend that runs each graph of `backend` under a guard.

    Each guard watches only what its graph can change. A graph that changes nothing gets no
    wrapper at all. The boxed calling convention is kept, so the result also serves as
    AOTAutograd's forward or backward compiler.

    Args:
        backend: A registered name, or a callable that takes a graph and example inputs.
        process_wide: Restore the states that all threads share, even for a graph that is not
            seen to write them.

    >>> from truefold import frameguard
    >>> def lookup(table, index):
    ...     with torch.no_grad():
    ...         return table[index]
    >>> fast = torch.compile(lookup, backend=frameguard.wrap_backend("eager"))
    >>> fast(torch.ones(3), torch.tensor([7]))
    Traceback (most recent call last):
    IndexError: index 7 is out of bounds for dimension 0 with size 3
    >>> torch.is_grad_enabled()
    True
    """
    if not isinstance(backend, str) and not callable(backend):
        raise TypeError(f"expected a backend's name or a callable, but got {backend!r}")
    name = backend if isinstance(backend, str) else getattr(backend, "__name__", "backend")
    return _GuardedBackend(dynamo.lookup_backend(backend), process_wide, f"guarded_{name}")
